"""Which forwards count as a gated feed-forward."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sublayers
from custom_forwards import (
    SUPPORTED,
    Halves,
    Projected,
    build_module,
    run_ffn,
    with_activation,
    with_bounds,
    with_early_return,
    with_split,
)
from patching import (
    FUSED,
    GATE_ALONE,
    LlamaLike,
    assert_same_results,
    make_input,
    patch_copy,
    randomize_parameters,
)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("forward", "ops"), SUPPORTED.values(), ids=SUPPORTED)
def test_supported_pattern_is_fused(forward, ops, device):
    original = build_module(forward).to(device)
    assert_same_results(patch_copy(original), original, make_input(7, 16, device=device), ops)


def clamp_in_place(self, x):
    gate = self.gate_proj(x)
    gate.clamp_(max=7)
    return self.down_proj(self.act(gate) * self.up_proj(x))


def store_postact(self, x):
    self.postact = self.act(self.gate_proj(x)) * self.up_proj(x)
    return self.down_proj(self.postact)


def call_observer(self, x):
    self.optional(x)
    return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def catch_errors(self, x):
    try:
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))
    except RuntimeError:
        return x


def split_tokens(self, x):
    gate, up = self.packed(x).chunk(2)
    return self.down_proj(self.act(gate) * up)


def overwrite_input(self, x):
    x += run_ffn(self, x)
    return x


UNSUPPORTED = {
    "residual into the input": (overwrite_input, "iadd"),
    "scaled residual": (lambda s, x: torch.add(x, run_ffn(s, x), alpha=2), "add"),
    "postact into a buffer": (lambda s, x: torch.mul(s.gate_proj(x), s.up_proj(x), out=x), "mul"),
    "child by keyword": (lambda s, x: s.down_proj(s.act(s.gate_proj(input=x)) * s.up_proj(x)), "form"),
    "uneven split": (with_split(lambda s, z: z.split(47, -1)), "last dimension"),
    "overlapping slices": (with_split(lambda s, z: (z[..., :24], z[..., 23:47])), "form"),
    "interleaved slices": (with_split(lambda s, z: (z[..., ::2], z[..., 1::2])), "form"),
    "one half twice": (with_split(lambda s, z: (z[..., :24], z[..., :24])), "form"),
    "thirds": (with_split(lambda s, z: z.chunk(3, -1)), "form"),
    "scaled up": (lambda s, x: s.down_proj(s.act(s.gate_proj(x)) * (s.scale * s.up_proj(x))), "form"),
    "scaled input": (lambda s, x: run_ffn(s, x * s.scale), "form"),
    "scale for each unit": (with_bounds(lambda s, g, u: (g * s.norm.weight, u)), "form"),
    "two limits": (with_bounds(lambda s, g, u: (g.clamp(max=1), u.clamp(-2, 2))), "clamp"),
    "gate clamped on both sides": (with_bounds(lambda s, g, u: (g.clamp(-1, 1), u.clamp(-1, 1))), "clamp"),
    "scale after the clamp": (with_bounds(lambda s, g, u: (2 * g.clamp(max=1), u.clamp(-1, 1))), "clamp"),
    "offset before the clamp": (with_bounds(lambda s, g, u: (g.clamp(max=1), (u + 1).clamp(-1, 1))), "clamp"),
    "offset gate": (with_bounds(lambda s, g, u: (g + 1, u)), "form"),
    "another sigmoid scale": (with_activation(lambda g: g * torch.sigmoid(1.5 * g)), "form"),
    "cube": (with_activation(lambda g: F.relu(g) ** 3), "pow"),
    "mode by identity": (
        lambda s, x: x if (t := s.training) is True else F.dropout(run_ffn(s, x), 0.5, t),
        "mode",
    ),
    "clamp": (lambda s, x: s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(x).clamp(max=1e4)), "clamp"),
    "clamp in place": (clamp_in_place, "clamp_"),
    "dropout in place": (lambda s, x: F.dropout(run_ffn(s, x), 0.1, inplace=True), "dropout"),
    "cast": (lambda s, x: s.down_proj((s.act(s.gate_proj(x)) * s.up_proj(x)).to(x.dtype)), "uses to"),
    "two inputs": (lambda s, x: s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(s.norm_in(x))), "form"),
    "two activations": (lambda s, x: s.down_proj(s.act(s.gate_proj(x)) * s.act(s.up_proj(x))), "form"),
    "other activation": (lambda s, x: s.down_proj(F.mish(s.gate_proj(x)) * s.up_proj(x)), "mish"),
    "tuple": (lambda s, x: (s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(x)), None), "one tensor"),
    "second argument": (lambda s, x, mask: x, "other arguments"),
    "decorator": (torch.no_grad()(run_ffn), "decorated"),
    "partial": (functools.partialmethod(run_ffn), "decorated"),
    "side effect": (store_postact, "assigns"),
    "observer": (call_observer, "form"),
    "try": (catch_errors, "try"),
    "wrong dimension": (split_tokens, "last dimension"),
    "training": (with_early_return("not s.training"), "training mode"),
    "global object": (with_early_return("pytest.flag"), "depends on pytest"),
    "grad mode": (with_early_return("torch.is_grad_enabled()"), "form|branches"),
    "shape": (with_early_return("x.shape[0] > 4096"), "branches"),
    "dtype by identity": (with_early_return("x.dtype is torch.float16"), "identity"),
    "dtype in a set": (with_early_return("x.dtype in {torch.float16}"), "could not be traced"),
    "tensor attribute": (with_early_return("x.grad_fn is None"), "grad_fn"),
    "child is None": (with_early_return("s.optional is None"), "depends on self.optional"),
}


@pytest.mark.parametrize(("forward", "reason"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_anything_else_is_skipped_with_a_reason(forward, reason):
    module = build_module(forward)
    cls, attributes = type(module), set(vars(module))
    report = sublayers.patch(module)
    assert "" not in report.patched
    assert any(word in report.skipped[""] for word in reason.split("|")), report
    assert type(module) is cls
    assert set(vars(module)) == attributes


def test_subclass_is_matched_only_while_it_inherits_forward():
    class Inherits(LlamaLike):
        pass

    class Overrides(LlamaLike):
        def forward(self, x):
            return 2 * super().forward(x)

    report = sublayers.patch(nn.Sequential(Inherits(), Overrides()))
    assert report.patched == ["0"]
    assert "parent class" in report.skipped["1"]


def test_subclass_of_an_activation_is_not_its_parent():
    class SiLU(nn.SiLU):
        def forward(self, x):
            return 2 * super().forward(x)

    module = LlamaLike()
    module.act = SiLU()
    assert "activation" in sublayers.patch(module).skipped[""]


def test_forward_replaced_on_the_instance_is_skipped():
    module = LlamaLike()
    module.forward = torch.tanh
    assert sublayers.patch(module).skipped == {"": "its forward was replaced on the instance"}
    assert module.forward is torch.tanh


def test_child_removed_after_patching_takes_the_other_branch(device):
    def forward(self, x):
        postact = self.act(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(postact if self.norm is None else self.norm(postact))

    original = build_module(forward).to(device)
    module, x = patch_copy(original), make_input(7, 16, device=device)
    module.norm = original.norm = None
    assert_same_results(module, original, x, {})
    assert_same_results(copy.deepcopy(module), original, x, FUSED)


def test_module_without_a_gate_is_not_reported():
    class UngatedMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj, self.down_proj = nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.down_proj(F.gelu(self.up_proj(x))) * 0.5

    class DroppingMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj, self.down_proj = nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.down_proj(F.dropout(self.up_proj(x), 0.1, self.training))

    report = sublayers.patch(nn.Sequential(UngatedMLP(), DroppingMLP(), nn.GLU()))
    assert (report.patched, report.skipped) == ([], {})


def test_gate_that_is_skipped_is_named():
    class ClampedGLU(nn.Module):
        def forward(self, z):
            gate, up = z.chunk(2, -1)
            return F.silu(gate.clamp(max=7)) * up

    report = sublayers.patch(nn.Sequential(nn.Linear(4, 16), ClampedGLU(), nn.Linear(8, 4)))
    assert report.skipped == {"1": "its forward does not clamp the gate from above and up on both sides"}


@pytest.mark.parametrize("gate", [nn.GLU, Halves])
def test_sequential_is_fused_while_its_children_are_unchanged(gate, device):
    layers = nn.LayerNorm(16), nn.Linear(16, 48), gate(), nn.Dropout(0.0), nn.Linear(24, 16)
    original, x = randomize_parameters(nn.Sequential(*layers)).to(device), make_input(7, 16, device=device)
    module = copy.deepcopy(original)
    assert sublayers.patch(module).patched == [""]
    assert_same_results(copy.deepcopy(module), original, x, FUSED)
    assert torch.equal(module[:2](x), original[:2](x))
    assert_same_results(module.append(nn.Tanh()), original.append(nn.Tanh()), x, {})


def test_gate_is_fused_by_itself_where_its_parent_is_not(device):
    original = build_module(lambda s, x: 2 - s.down_proj(s.halves(s.packed(x)))).to(device)
    assert_same_results(patch_copy(original), original, make_input(7, 16, device=device), GATE_ALONE)


def test_inline_dropout_follows_the_mode(device):
    def forward(self, x):
        postact = self.act(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(F.dropout(postact, 0.5, training=self.training))

    original, x = build_module(forward).to(device), make_input(7, 16, device=device)
    module = patch_copy(original)
    swiglu = sublayers.nn.SwiGLU(16, 24, bias=True, dropout_p=0.5, device=device)
    swiglu.load_state_dict(original.state_dict(), strict=False)
    for call in (lambda m: m(x), torch.no_grad()(lambda m: m(x))):
        dropped, expected = (torch.manual_seed(0) and call(each) for each in (module, swiglu))
        torch.testing.assert_close(dropped, expected)
    assert_same_results(module.eval(), original.eval(), x, FUSED)


def test_block_leaves_a_complete_feed_forward_to_its_child():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp, self.net = LlamaLike(), nn.Sequential(Projected(), nn.Linear(24, 16))

        def forward(self, x):
            return x + self.mlp(self.net(x))

    report = sublayers.patch(Block())
    assert (report.patched, report.skipped) == (["mlp", "net"], {})


def test_sublayers_modules_are_not_reported():
    report = sublayers.patch(sublayers.nn.SwiGLU(4, 8))
    assert (report.patched, report.skipped) == ([], {})
