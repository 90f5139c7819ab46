"""Helpers for the tests of training stacks: a small model around each op, and checks that kernels ran."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import environment
import sublayers
from patching import make_input, randomize_parameters
from sublayers._testing.memory_checks import enable_memory_checks

WIDTH, LENGTH = 16, 9


class Model(nn.Module):
    """Makes any model a function of one tensor."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class ModelCase(NamedTuple):
    make: Callable[[float], nn.Module]  # from a rate of dropout, which only the op applies
    call: Callable = lambda module, x: module(x)
    has_dynamic_length: bool = True
    blocks: tuple[str, ...] = ("",)  # where FSDP shards and checkpoints wrap
    linears: tuple[str, ...] = ()  # what LoRA adapts

    def build_original(self, dropout_p=0.0):
        return randomize_parameters(Model(self.make(dropout_p), self.call)).to(environment.DEVICE)

    def build_pair(self, dropout_p=0.0):
        """A model to run on the kernels, and its unpatched reference, to run on PyTorch."""
        original = self.build_original(dropout_p)
        model = copy.deepcopy(original)
        sublayers.patch(model)
        return model, original


def build_llama(dropout_p=0.0, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, **options))


def build_parakeet(dropout_p):
    transformers = pytest.importorskip("transformers")
    config = transformers.ParakeetEncoderConfig(
        **{"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8},
        **{"num_mel_bins": WIDTH, "subsampling_factor": 2, "subsampling_conv_channels": 2},
        **{"dropout": 0.0, "layerdrop": 0.0, "activation_dropout": 0.0, "attention_dropout": dropout_p},
    )
    encoder = transformers.ParakeetEncoder(config)
    encoder.layers[0].conv.norm = nn.Identity()  # A batch norm would tie the samples together.
    return encoder


def call_with_padding(encoder, x):
    mask = (torch.arange(x.shape[1], device=x.device) < x.shape[1] - 2).expand(x.shape[:2])
    return encoder(x, mask.long()).last_hidden_state[:, :-1]


def build_mixer(dropout_p):
    block = pytest.importorskip("timm.models.mlp_mixer").MixerBlock(WIDTH, LENGTH)
    block.mlp_tokens.drop1.p = dropout_p
    return block


def build_gmlp(dropout_p):
    return pytest.importorskip("timm.models.mlp_mixer").SpatialGatingBlock(WIDTH, LENGTH)


MODULES = {
    "SwiGLU": ModelCase(
        lambda p: sublayers.nn.SwiGLU(WIDTH, 24, bias=True, dropout_p=p), linears=("up_proj", "down_proj")
    ),
    "TokenMixingMLP": ModelCase(
        lambda p: sublayers.nn.TokenMixingMLP(LENGTH, 12, dropout_p=p),
        lambda module, x: module(x, residual=True),
        has_dynamic_length=False,
    ),
    "SpatialGatingUnit": ModelCase(
        lambda p: sublayers.nn.SpatialGatingUnit(WIDTH, 40, toeplitz=True, causal=True),
        lambda module, x: module(x, token_mask=x[..., 0] < 1),
    ),
    "RelativeAttention": ModelCase(
        lambda p: sublayers.nn.RelativeAttention(WIDTH, 1, causal=True, window=(12, 0), dropout_p=p),
        lambda module, x: module(x, x[:, 2:].flip(1)),
        linears=("q_proj", "r_proj"),
    ),
}
PATCHED = {
    "llama": ModelCase(
        build_llama,
        lambda model, x: model(inputs_embeds=x, use_cache=False).logits,
        blocks=("model.layers.0.mlp", "model.layers.0"),
        linears=("gate_proj", "q_proj"),
    ),
    "mixer": ModelCase(build_mixer, has_dynamic_length=False, linears=("mlp_channels.fc1",)),
    "gmlp": ModelCase(
        build_gmlp, has_dynamic_length=False, blocks=("mlp_channels", ""), linears=("fc1", "fc2")
    ),
    "parakeet": ModelCase(
        build_parakeet,
        call_with_padding,
        blocks=("layers.0.self_attn", "layers.0", ""),
        linears=("v_proj", "relative_k_proj"),
    ),
}
MODEL_CASES = MODULES | PATCHED


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def make_batch(size=2, length=LENGTH):
    return make_input(size, length, WIDTH, device=environment.DEVICE)


def compute_loss(output):
    return output.float().sin().sum()


def run_step(model, x, run=None):
    """The output and all gradients, by `backward`, as a training loop gets them."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(0)
    output = (model if run is None else run)(x)
    compute_loss(output).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), "input": x.grad, **gradients}


_backends = ["triton"]  # The last is under test.


@contextlib.contextmanager
def set_tested_backend(backend):
    _backends.append(backend)
    try:
        yield
    finally:
        _backends.pop()


def parametrize_tested_backend(test=None, *, slow=False):
    """Runs a test on Triton, and on what users get. On a CPU a `slow` one does that only with --full."""
    if test is None:
        return functools.partial(parametrize_tested_backend, slow=slow)
    auto = pytest.param("auto", marks=[pytest.mark.full] * (slow and not environment.ON_GPU))
    test = pytest.mark.usefixtures("backend_under_test")(test)
    return pytest.mark.parametrize("backend_under_test", ["triton", auto], indirect=True)(test)


def use_tested_backend():
    return sublayers.use_backend(_backends[-1])


@contextlib.contextmanager
def expect_kernels():
    """Yields the names of the kernels that the block launches. Only "auto" is free to launch none."""
    with use_tested_backend(), enable_memory_checks() as launches:
        yield launches
    assert launches or _backends[-1] == "auto", "no kernel ran"


def use_pytorch():
    return sublayers.use_backend("torch")


def assert_close(actual, expected):
    """For float32 results of order 1 to 100, a few layers deep."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_step(model, original, x, run=None):
    with expect_kernels():
        actual = run_step(model, x, run)
    with use_pytorch():
        assert_close(actual, run_step(original, x))
