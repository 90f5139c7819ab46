"""The cost of a feed-forward with LoRA in saved tensors, launches, memory traffic and matmuls."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import sublayers
from adapted import add_lora, cast_base_layers
from compiled_code import assert_kernels_compile
from environment import BACKENDS, DEVICE
from generic import set_launch_hook
from patching import LlamaLike, assert_same_results, make_input, patch_copy
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.memory import measure_peak_bytes

NUM_TOKENS, WIDTH, HIDDEN = 40, 16, 72

KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, DEVICE.type.upper()))

needs_triton = pytest.mark.skipif("triton" not in BACKENDS, reason="counts the Triton kernels")


def make_tokens(num_tokens=NUM_TOKENS, dtype=torch.float32):
    return make_input(num_tokens, WIDTH, device=DEVICE, dtype=dtype).requires_grad_()


def has_hidden_shape(value):
    return isinstance(value, torch.Tensor) and value.numel() == NUM_TOKENS * HIDDEN and HIDDEN in value.shape


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("options", "patching", "num_saved"),
    [({}, {}, 2), ({"lora_dropout": 0.1}, {}, 2), ({"r": 64}, {}, 2), ({}, {"recompute": True}, 0)],
    ids=str,
)
def test_forward_saves_two_hidden_tensors(options, patching, num_saved, backend):
    module, saved = cast_base_layers(add_lora(LlamaLike(WIDTH, HIDDEN), **options), torch.bfloat16), []
    sublayers.patch(module, **patching)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with sublayers.use_backend(backend), hooks:
        module(make_tokens(dtype=torch.bfloat16))
    assert [tensor.dtype for tensor in saved if has_hidden_shape(tensor)] == [torch.bfloat16] * num_saved


class WorkCounter(TorchDispatchMode):
    """Records each launch but the frozen matmuls, with its count of hidden-size tensors, inside ops too."""

    def __init__(self):
        super().__init__()
        self.launches, self.frozen_flops = [], 0

    def record_triton_launch(self, kernel, kernel_args):
        self.launches.append((kernel.__name__, sum(map(has_hidden_shape, kernel_args.values()))))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if op.namespace == "sublayers":
            with self:
                return op.redispatch(KEYS, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        read = () if name.startswith("new_") else args
        tensors = [each for each in tree_leaves((read, result)) if isinstance(each, torch.Tensor)]
        is_frozen = any(sorted(tensor.shape) == [WIDTH, HIDDEN] for tensor in tensors)
        if is_frozen and name in ("mm", "addmm"):
            self.frozen_flops += 2 * result.numel() * args[-1].shape[0]
        if not (op.is_view or "empty" in name or name in ("_unsafe_view", "set_") or is_frozen):
            self.launches.append((name, sum(map(has_hidden_shape, tensors))))
        return result


@needs_triton
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's first call also runs the first-use validation")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_step_takes_18_launches_and_8_passes(dropout, monkeypatch):
    from sublayers.triton_kernels import launch

    module = patch_copy(
        cast_base_layers(add_lora(LlamaLike(WIDTH, HIDDEN), lora_dropout=dropout), torch.bfloat16)
    )
    x, grad = make_tokens(dtype=torch.bfloat16), make_tokens(dtype=torch.bfloat16).detach()
    leaves = [x, *(parameter for parameter in module.parameters() if parameter.requires_grad)]
    work = WorkCounter()
    set_launch_hook(monkeypatch, work.record_triton_launch)
    monkeypatch.setattr(launch.interpreter, "run_kernel", lambda *_: None)
    with sublayers.use_backend("triton"), work:
        torch.autograd.grad(module(x), leaves, grad)
    assert len(work.launches) <= 18, work.launches
    assert sum(passes for _, passes in work.launches) == 8, work.launches


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"chunk_tokens": 8}], ids=str)
def test_checkpointed_step_takes_no_more_matmuls_than_peft(options):
    original = add_lora(LlamaLike(WIDTH, HIDDEN))
    module = patch_copy(original, **options)

    def count_matmuls(layer):
        with WorkCounter() as work:
            checkpoint(lambda x: x + layer(x.sin()), make_tokens(), use_reentrant=False).sum().backward()
        return work.frozen_flops / (2 * NUM_TOKENS * WIDTH * HIDDEN)

    assert (count_matmuls(module), count_matmuls(original)) == (8, 9)


@pytest.mark.parametrize("training", [True, False])
def test_peak_memory_of_the_hidden_layer_does_not_grow_with_the_tokens(training):
    def measure_peak(num_tokens, hidden):
        module, x = add_lora(LlamaLike(WIDTH, hidden)), make_tokens(num_tokens)
        sublayers.patch(module, chunk_tokens=32)
        step = (lambda: module(x).sum().backward()) if training else torch.no_grad()(lambda: module.eval()(x))
        return measure_peak_bytes(step, DEVICE)

    # At a hidden size of 1024, ten times the tokens cost under a tenth of one hidden-size tensor more.
    assert measure_peak(1280, 1024) - measure_peak(128, 1024) < 0.1 * 1280 * 1024 * 4


@pytest.mark.parametrize("adapters", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_of_300_chunks_are_summed_in_float32(adapters):
    original = cast_base_layers(add_lora().to(adapters), torch.bfloat16)
    module = copy.deepcopy(original)
    assert sublayers.patch(module, chunk_tokens=2).details == {"": "silu gate with LoRA, in chunks of 2"}
    ops = {"lora_gate": 600, "lora_gate_backward": 300}
    assert_same_results(
        module, original, make_tokens(600, torch.bfloat16), ops, autocast=torch.bfloat16, backend="torch"
    )


@needs_triton
@pytest.mark.compiles
@pytest.mark.full
@pytest.mark.parametrize("arch", [90, 120])
def test_every_sample_compiles(arch):
    assert_kernels_compile(arch, *(f"lora_gate/{each.name}" for each in OPINFOS["lora_gate"].samples))
