"""A gated feed-forward costs no more than the layer it replaces: in Python calls, and without kernels."""

import functools
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import environment
import sublayers
from patching import LlamaLike, OpCounter, make_input, patch_copy
from sublayers._runtime.autograd import function
from sublayers._tools.bench.memory import measure_peak_bytes

pytestmark = pytest.mark.quick

on_cpu = pytest.mark.skipif(environment.ON_GPU, reason="needs a device without kernels")


class Llama(LlamaLike):
    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Packed(nn.Module):
    def __init__(self, width=16, hidden=24):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


def copy_to_swiglu(original):
    weight = original.up_proj.weight
    module = sublayers.nn.SwiGLU(*weight.T.shape, bias=True, device=weight.device)
    module.load_state_dict(original.state_dict())
    return module


parametrize_fuse = pytest.mark.parametrize("fuse", [patch_copy, copy_to_swiglu])
parametrize_layer = pytest.mark.parametrize(
    ("cls", "fuse"), [(Llama, patch_copy), (Packed, patch_copy), (Llama, copy_to_swiglu)]
)


@pytest.fixture
def original(device):
    return LlamaLike().to(device)


@pytest.fixture
def x(device):
    return make_input(2, 5, 16, device=device)


def trace_python_calls(module, x):
    """The code of each Python function that a warm call runs."""
    calls = []
    for _ in range(2):
        module(x)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        module(x)
    finally:
        sys.setprofile(None)
    return calls


@parametrize_layer
@pytest.mark.parametrize("training", [False, True])
def test_few_python_calls_precede_the_function(cls, fuse, training, x):
    module = fuse(cls().to(x.device))
    with sublayers.use_backend("torch"), torch.set_grad_enabled(training):
        calls = trace_python_calls(module, x)
    before = [code.co_name for code in calls[: calls.index(function.apply_function.__code__)]]
    assert len(before) <= 14, before  # Three of them are `Module.__call__` and `forward`.


@on_cpu
@parametrize_layer
def test_inference_without_kernels_adds_few_python_calls(cls, fuse, x):
    original = cls()
    module = fuse(original)
    with torch.no_grad():
        assert len(trace_python_calls(module, x)) <= len(trace_python_calls(original, x)) + 4
        assert torch.equal(module(x), original(x))


@on_cpu
@parametrize_layer
@pytest.mark.parametrize("state", ["prefill", "training", "frozen", "hooked"])
def test_peak_without_kernels_is_at_most_the_originals(cls, fuse, state):
    original = cls(32, 128).requires_grad_(state != "frozen")

    def measure_peak(module):
        x = make_input(512, 32, device="cpu").requires_grad_()
        if state == "hooked":
            module.down_proj.register_forward_hook(lambda *_: None)
        if state == "prefill":
            return measure_peak_bytes(lambda: torch.no_grad()(module)(x), x.device)
        return measure_peak_bytes(lambda: module(x).sum().backward(), x.device)

    assert measure_peak(fuse(original)) <= measure_peak(original)


@on_cpu
@parametrize_fuse
@pytest.mark.parametrize(
    ("grad_mode", "trained", "backend", "fused"),
    [
        (False, ("x", "up_proj"), "auto", False),
        (True, (), "auto", False),
        (True, ("x",), "auto", True),
        (True, ("down_proj",), "auto", True),
        (False, (), "triton", True),
        (False, (), "torch", True),
    ],
)
def test_cpu_fuses_only_for_a_gradient_or_a_forced_backend(
    fuse, grad_mode, trained, backend, fused, original, x
):
    module = fuse(original).requires_grad_(False)
    for name in trained:
        (x if name == "x" else getattr(module, name)).requires_grad_()
    with torch.set_grad_enabled(grad_mode), sublayers.use_backend(backend), OpCounter() as counter:
        torch.testing.assert_close(module(x), original(x))
    assert counter.counts == ({"glu_ffn": 1} if fused else {})


@parametrize_fuse
def test_reentrant_checkpoint_draws_one_mask_in_both_passes(fuse, original, x):
    original.drop.p = 0.5
    module, outcomes = fuse(original), []
    module.dropout_p = 0.5
    for call in (lambda m, x: m(x), functools.partial(checkpoint, use_reentrant=True)):
        torch.manual_seed(0)
        output = call(module, x.requires_grad_())
        output.square().sum().backward()
        outcomes.append((output, x.grad))
        x.grad = None
    torch.testing.assert_close(*outcomes)
