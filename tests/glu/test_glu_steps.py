"""The feed-forward and the eager layer in training steps: checkpoints, autocast and frozen weights."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE
from generic import skip_kernels
from sublayers._testing.opinfo import TensorFactory
from sublayers._tools.bench.memory import measure_peak_bytes

pytestmark = pytest.mark.quick


def run_eager(x, w_gate, w_up, w_down):
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def make_inputs(num_tokens=8, width=16, hidden=32, trainable=True):
    factory = TensorFactory(torch.float32, DEVICE)
    weights = factory.weight(hidden, width), factory.weight(hidden, width), factory.weight(width, hidden)
    return factory.normal(num_tokens, width).requires_grad_(), *(w.requires_grad_(trainable) for w in weights)


def wrap_in_checkpoint(layer):
    return lambda *inputs: checkpoint(lambda x, *w: x + layer(x.sin(), *w), *inputs, use_reentrant=False)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_checkpointed_step_takes_11_matmuls_like_eager(backend, compiled):
    def run_step(layer):
        inputs, run = make_inputs(), wrap_in_checkpoint(layer)
        if compiled:
            torch.compiler.reset()
            run = torch.compile(run, backend="aot_eager", fullgraph=True)
            run(*inputs).sum().backward()
        with torch.profiler.profile(with_flops=True) as profiler:
            gradients = torch.autograd.grad(run(*inputs).square().sum(), inputs)
        return gradients, sum(
            event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profiler.events()
        )

    expected, _ = run_step(run_eager)
    with sublayers.use_backend(backend):  # in float32, every matmul is PyTorch's
        torch.testing.assert_close(run_step(sublayers.glu_ffn), (expected, 11), rtol=1e-4, atol=1e-4)


def test_flop_counter_matches_eager_under_a_checkpoint():
    def count_flops(layer):
        with FlopCounterMode(display=False) as counter:
            wrap_in_checkpoint(layer)(*make_inputs()).sum().backward()
        return counter.get_total_flops()

    assert count_flops(sublayers.glu_ffn) == count_flops(run_eager) == 11 * 2 * 8 * 16 * 32


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_layer_called_30_times_under_autocast_has_at_most_eager_peak_memory(backend):
    x, *weights = make_inputs(num_tokens=2, width=128, hidden=256)

    def forward(layer):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return [layer(x, *weights) for _ in range(30)]

    with sublayers.use_backend(backend), skip_kernels():
        actual, expected = (
            measure_peak_bytes(lambda f=layer: forward(f), DEVICE) for layer in (sublayers.glu_ffn, run_eager)
        )
    assert actual <= expected


def test_shared_casts_follow_the_weights_and_end_with_the_block():
    x, *weights = make_inputs()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        once = torch.autograd.grad(sublayers.glu_ffn(x, *weights).sum(), weights)
        twice = torch.autograd.grad(sum(sublayers.glu_ffn(x, *weights).sum() for _ in range(2)), weights)
    torch.testing.assert_close(twice, tuple(2 * gradient for gradient in once), rtol=0, atol=0)
    weights[2].data.zero_()  # as some optimisers do; this does not increment the version counter
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert not sublayers.glu_ffn(x, *weights).any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_frozen_layer_does_not_save_its_input(backend):
    def compute_gradient(layer):
        x, *weights = make_inputs(trainable=False)
        h = x.clone()
        h += layer(h, *weights)
        return torch.autograd.grad(h.square().sum(), x)

    with sublayers.use_backend(backend):
        for _ in range(3):
            torch.testing.assert_close(
                compute_gradient(sublayers.glu_ffn), compute_gradient(run_eager), rtol=1e-4, atol=1e-4
            )
