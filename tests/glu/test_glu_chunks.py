"""`chunk_tokens`, and the padding of a hidden size that is not aligned."""

import functools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE
from patching import FUSED, LlamaLike, assert_same_results, make_input, patch_copy
from sublayers._ops.glu import reference
from sublayers._tools.bench.memory import measure_peak_bytes

pytestmark = pytest.mark.quick


def make_swiglu(original, **options):
    weight = original.up_proj.weight
    module = sublayers.nn.SwiGLU(*weight.T.shape, bias=True, device=DEVICE, dtype=weight.dtype, **options)
    module.load_state_dict(original.state_dict())
    return module


patched_and_swiglu = pytest.mark.parametrize("fuse", [patch_copy, make_swiglu])


@patched_and_swiglu
def test_gradients_of_400_chunks_are_within_tolerance(fuse):
    original = LlamaLike().to(DEVICE, torch.bfloat16)
    module = pickle.loads(pickle.dumps(fuse(original, chunk_tokens=3)))
    x = make_input(2, 599, 16, device=DEVICE, dtype=torch.bfloat16)
    assert_same_results(module, original, x, FUSED, backend="torch")


@patched_and_swiglu
@pytest.mark.parametrize("training", [True, False])
def test_peak_memory_of_the_hidden_layer_does_not_grow_with_the_tokens(fuse, training):
    module = fuse(LlamaLike(16, 1024).to(DEVICE), chunk_tokens=32)

    def measure_peak(num_tokens):
        module.zero_grad()
        x = make_input(num_tokens, 16, device=DEVICE).requires_grad_()
        step = (lambda: module(x).sum().backward()) if training else torch.no_grad()(lambda: module(x))
        return measure_peak_bytes(step, DEVICE)

    assert (
        measure_peak(1280) - measure_peak(128) <= 3 * 1280 * 16 * 4
    )  # the output, its gradient and the input's


@pytest.mark.parametrize(("checkpointed", "eager"), [(True, 11), (False, 9)])
def test_step_takes_11_matmuls(checkpointed, eager):
    linears = [child for child in LlamaLike().to(DEVICE).children() if isinstance(child, torch.nn.Linear)]
    weights, x = [linear.weight for linear in linears], make_input(40, 16, device=DEVICE).requires_grad_()

    def count_matmuls(function):
        def block(x):
            return x + function(x.sin(), *weights)

        with FlopCounterMode(display=False) as counter:
            (checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)).sum().backward()
        return counter.get_total_flops() / (2 * 40 * 16 * 24)

    assert count_matmuls(functools.partial(sublayers.glu_ffn, chunk_tokens=7)) == 11
    assert count_matmuls(reference.glu_ffn) == eager


@patched_and_swiglu
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_chunk_tokens_raises(fuse, value, error):
    with pytest.raises(error, match=f"chunk_tokens must be .* got {value}"):
        fuse(LlamaLike(), chunk_tokens=value)


def test_module_takes_the_gates_options_with_and_without_gradients():
    original, x = LlamaLike().to(DEVICE), make_input(7, 16, device=DEVICE)
    module = make_swiglu(original, limit=0.5, up_offset=1.0, gate_scale=2.0)
    gate, up = (2 * original.gate_proj(x)).clamp(max=0.5), original.up_proj(x).clamp(-0.5, 0.5)
    expected = original.down_proj(original.act(gate) * (up + 1))
    torch.testing.assert_close([module(x), torch.no_grad()(module)(x)], [expected] * 2)
    assert "limit=0.5, up_offset=1.0, gate_scale=2.0" in repr(module)


def test_every_matmul_is_aligned_at_a_hidden_size_of_3420():
    def make_tensor(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=0.1).requires_grad_()

    inputs = make_tensor(512, 16), make_tensor(3420, 16), make_tensor(3420, 16), make_tensor(16, 3420)
    with sublayers.use_backend("torch"), torch.profiler.profile(record_shapes=True) as profiler:
        sublayers.glu_ffn(*inputs).sum().backward()
    matmuls = [
        event for event in profiler.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")
    ]
    assert len(matmuls) >= 7
    assert not [size for event in matmuls for shape in event.input_shapes for size in shape if size % 8]
