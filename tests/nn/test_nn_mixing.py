"""TokenMixingMLP and SpatialGatingUnit, against the same modules in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sublayers
from patching import (
    OpCounter,
    assert_same_results,
    make_input,
    randomize_parameters,
    run_forward_backward,
    with_backward_ops,
)
from sublayers._ops.spatial_gate.reference import spatial_gate
from sublayers.nn import SpatialGatingUnit, TokenMixingMLP

TOKENS, CHANNELS = 9, 16


class TokenHalf(nn.Module):
    def __init__(self, norm, residual=True):
        super().__init__()
        self.norm, self.mlp, self.residual = norm, TokenMixingMLP(TOKENS, 20), residual
        self.fused = True

    def forward(self, x):
        if self.fused:
            return self.mlp(x, norm=self.norm, residual=self.residual)
        normed = x if self.norm is None else self.norm(x)
        mixed = self.mlp.fc2(F.gelu(self.mlp.fc1(normed.mT))).mT
        return x + mixed if self.residual else mixed


class Gate(nn.Module):
    def __init__(self, lengths=None, **options):
        super().__init__()
        self.unit = SpatialGatingUnit(2 * CHANNELS, TOKENS, input_activation="gelu", **options)
        self.lengths, self.fused = lengths, True

    def forward(self, z):
        unit, positions = self.unit, torch.arange(z.shape[1], device=z.device)
        x = None if unit.attention is None else z[..., :6]
        mask = self.lengths and positions < torch.tensor(self.lengths, device=z.device)[:, None]
        if self.fused:
            return unit(z, x, token_mask=mask)
        extra = None
        if x is not None:
            q, k, v = unit.attention.qkv_proj(x).chunk(3, -1)
            scores = q @ k.mT / q.shape[-1] ** 0.5
            if unit.proj.causal:
                scores = scores.masked_fill(positions > positions[:, None], -torch.inf)
            if mask is not None:
                scores = scores.masked_fill(~mask[:, None], -torch.inf)
            extra = unit.attention.out_proj(scores.softmax(-1) @ v)
        return spatial_gate(
            z,
            unit.proj.weight,
            unit.proj.bias,
            norm_weight=unit.norm.weight,
            norm_bias=unit.norm.bias,
            eps=unit.norm.eps,
            toeplitz=unit.proj.toeplitz,
            causal=unit.proj.causal,
            token_mask=mask,
            extra=extra,
            input_activation="gelu",
            gate_activation=unit.gate_activation,
        )


def make_module_pair(module, device):
    reference = copy.deepcopy(randomize_parameters(module).to(device))
    reference.fused = False
    return module, reference


@pytest.mark.parametrize(
    ("norm", "residual"),
    [
        pytest.param(nn.LayerNorm(CHANNELS, eps=0.1), True, id="LayerNorm", marks=pytest.mark.quick),
        pytest.param(nn.RMSNorm(CHANNELS, eps=1e-6), True, id="RMSNorm"),
        pytest.param(nn.LayerNorm(CHANNELS, elementwise_affine=False), False, id="no affine"),
        pytest.param(nn.LayerNorm((TOKENS, CHANNELS)), False, id="norm over tokens too"),
        pytest.param(None, False, id="no norm"),
    ],
)
def test_token_mlp_is_one_op(norm, residual, device):
    module, reference = make_module_pair(TokenHalf(norm, residual), device)
    assert_same_results(
        module, reference, make_input(3, TOKENS, CHANNELS, device=device), with_backward_ops(token_mlp=1)
    )


@pytest.mark.parametrize(
    ("child", "expected"), [("norm", with_backward_ops(token_mlp=1)), ("mlp.fc1", {}), ("mlp.fc2", {})]
)
def test_token_mlp_calls_a_hooked_child(child, expected, device):
    module = TokenHalf(nn.LayerNorm(CHANNELS))
    module.get_submodule(child).register_forward_hook(lambda _, __, output: 2 * output)
    module, reference = make_module_pair(module, device)
    assert_same_results(module, reference, make_input(3, TOKENS, CHANNELS, device=device), expected)


def test_token_mlp_drops_out_only_in_training(device):
    mlp, x = TokenMixingMLP(TOKENS, 20, dropout_p=0.5, device=device), make_input(TOKENS, 8, device=device)
    assert not torch.equal(mlp(x), mlp(x))
    torch.testing.assert_close(mlp.eval()(x), mlp.fc2(F.gelu(mlp.fc1(x.mT))).mT, atol=1e-5, rtol=1e-5)


GATES = {
    "dense": ({"eps": 0.1}, TOKENS),
    "heads and an activation": ({"heads": 2, "gate_activation": "silu"}, TOKENS),
    "short Toeplitz with padding": ({"toeplitz": True, "lengths": [7, 2, 5]}, 7),
    "attention": ({"attention_features": 6, "attention_size": 16}, TOKENS),
    "short causal attention": ({"attention_features": 6, "attention_size": 16, "causal": True}, 5),
}


@pytest.mark.quick
@pytest.mark.parametrize(("options", "tokens"), GATES.values(), ids=GATES)
def test_gate_is_one_op(options, tokens, device):
    module, reference = make_module_pair(Gate(**options), device)
    if module.unit.attention is not None:  # Softmax cancels the key bias: that gradient is noise.
        for gate in (module, reference):
            gate.unit.attention.qkv_proj.bias.requires_grad_(False)
    assert_same_results(
        module,
        reference,
        make_input(3, tokens, 2 * CHANNELS, device=device),
        with_backward_ops(spatial_gate=1),
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("hooked", [None, "norm", "proj"])
def test_padding_reaches_nothing_on_any_path(hooked, causal, device):
    module, reference = make_module_pair(
        Gate([9, 1, 4], toeplitz=True, causal=causal, attention_features=6), device
    )
    calls = []
    if hooked:
        module.unit.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(hooked))
    z = make_input(3, TOKENS, 2 * CHANNELS, device=device, dtype=torch.float64)
    expected = run_forward_backward(reference.double(), z)
    z[1, 1:] = z[2, 4:] = torch.nan
    torch.testing.assert_close(run_forward_backward(module.double(), z), expected)
    assert calls == ([hooked] if hooked else [])


def test_gate_starts_as_the_identity_on_its_first_half(device):
    unit = SpatialGatingUnit(32, TOKENS, toeplitz=True, device="meta").to_empty(device=device)
    unit.reset_parameters()
    z = make_input(2, TOKENS, 32, device=device)
    torch.testing.assert_close(unit(z), z[..., :16], atol=1e-4, rtol=1e-4)


def test_token_mlp_starts_with_lecun_weights():
    torch.manual_seed(0)
    mlp = TokenMixingMLP(196, 384)
    for layer in (mlp.fc1, mlp.fc2):
        assert layer.weight.var().item() * layer.in_features == pytest.approx(1, abs=0.03)
        assert not layer.bias.any()


@pytest.mark.parametrize(
    "make", [lambda: TokenHalf(nn.LayerNorm(2 * CHANNELS)), lambda: Gate(attention_features=6)]
)
def test_autocast_keeps_one_op_and_the_autocast_dtype(make, device):
    module, reference = make_module_pair(make(), device)
    x = make_input(3, TOKENS, 2 * CHANNELS, device=device)
    with torch.autocast(device.type, torch.bfloat16), sublayers.use_backend("torch"), OpCounter() as counter:
        output = module(x)
    assert counter.counts.total() == 1
    assert output.dtype == (torch.float32 if isinstance(module, TokenHalf) else torch.bfloat16)
    assert (output - reference(x)).norm() < 4 * torch.finfo(torch.bfloat16).eps * output.norm()


Z = torch.zeros(2, TOKENS, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TokenMixingMLP(0, 4), ValueError, "tokens must be a positive integer, got 0"),
        (lambda: TokenMixingMLP(5, 4)(Z), ValueError, r"\[\.\.\., 5, channels\], got \[2, 9, 8\]"),
        (lambda: TokenMixingMLP(TOKENS, 4)(Z.double()), TypeError, "fc1.weight must have the dtype of x"),
        (lambda: TokenMixingMLP(TOKENS, 4)(Z, norm=True), TypeError, "norm must be a module"),
        (lambda: SpatialGatingUnit(7, TOKENS), ValueError, r"multiple of 2 \* heads = 2, got 7"),
        (lambda: SpatialGatingUnit(8, TOKENS, heads=3), ValueError, r"multiple of 2 \* heads = 6, got 8"),
        (lambda: SpatialGatingUnit(6, TOKENS)(Z), ValueError, r"\[\.\.\., tokens, 6\], got \[2, 9, 8\]"),
        (lambda: SpatialGatingUnit(8, 5, toeplitz=True)(Z), ValueError, "at most 5 tokens.*got 9"),
        (lambda: SpatialGatingUnit(8, TOKENS)(Z.double()), TypeError, "proj.weight must have the dtype of z"),
        (lambda: SpatialGatingUnit(8, TOKENS)(Z, Z), ValueError, "x must be None"),
        (
            lambda: SpatialGatingUnit(8, TOKENS, attention_features=3)(Z),
            TypeError,
            "x must be a tensor, .* attention_features",
        ),
        (lambda: SpatialGatingUnit(8, TOKENS, attention_features=3)(Z, Z), ValueError, r"\[2, 9, 3\]"),
        (
            lambda: SpatialGatingUnit(8, TOKENS)(Z, token_mask=Z[..., 0]),
            TypeError,
            "token_mask must be torch.bool",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
