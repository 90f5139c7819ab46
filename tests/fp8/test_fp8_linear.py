"""The FP8 linear layers that surround `lora_gate`, alone and inside the op for chunks."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import BACKENDS, DEVICE
from fp8_support import assert_relative_errors, count_products, requires_fp8
from sublayers._ops.fp8 import reference
from sublayers._ops.fp8.api import FP8_LINEAR_OP, try_fp8_linear
from sublayers._ops.fp8.args import FP8LinearArgs
from sublayers._ops.lora_gate.api import lora_gate
from sublayers._ops.lora_gate.chunked import chunked_lora_ffn
from sublayers._runtime.dispatch.candidates import BackwardInputs
from sublayers._testing.harness import run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory

pytestmark = requires_fp8

# The quantised operands are the emulation's, so only the order of the sums differs.
RTOL = 2e-3


def make_arguments(num_layers):
    factory = TensorFactory(torch.float16, DEVICE)
    arguments = {"x": factory.normal(2, 3, 32), "weight": factory.weight(48, 32), "bias": factory.normal(48)}
    second = {"second_weight": factory.weight(48, 32), "second_bias": factory.normal(48)}
    return arguments | second if num_layers == 2 else arguments


def run_layers(**arguments):
    outputs = try_fp8_linear(*arguments.values())
    return torch.cat(outputs, -1) if len(arguments) == 5 else outputs


def emulate_layers(**arguments):
    x, *parameters = arguments.values()
    return reference.linear(x, torch.cat(parameters[::2]), torch.cat(parameters[1::2]), "fp8")


@pytest.mark.quick
@pytest.mark.parametrize("backend", [name for name in ("torch", "triton") if name in BACKENDS])
@pytest.mark.parametrize("num_layers", [1, 2])
def test_selected_captured_and_replayed_calls_match_the_emulation(backend, num_layers):
    arguments = make_arguments(num_layers)
    expected = run_fwd_bwd(emulate_layers, arguments)
    for needs_grad in (None, None, None, (), ("x",), ("weight", "second_bias")):
        with sublayers.use_backend(backend), enable_memory_checks() as launches:
            assert_relative_errors(run_fwd_bwd(run_layers, arguments, needs_grad), expected, RTOL)
        assert bool(launches) == (backend == "triton")


@pytest.mark.parametrize("num_layers", [1, 2])
def test_compiled_layers_match_the_emulation(num_layers):
    torch.compiler.reset()
    arguments, compiled = (
        make_arguments(num_layers),
        torch.compile(run_layers, fullgraph=True, backend="aot_eager"),
    )
    assert_relative_errors(run_fwd_bwd(compiled, arguments), run_fwd_bwd(emulate_layers, arguments), RTOL)


def test_results_are_those_of_the_fake_op_and_flops_are_counted():
    arguments, config = make_arguments(2), ("auto", False)
    args, schema = FP8LinearArgs(**arguments), FP8_LINEAR_OP.schema
    grad, second_grad = FP8_LINEAR_OP.forward_op(*schema.pack_forward(args, True, config))
    backward = schema.pack_backward(BackwardInputs(args, [second_grad], grad, args._fields), config, "")
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        FP8_LINEAR_OP.forward_op, schema.pack_forward(args, True, config), test_utils=checks
    )
    torch.library.opcheck(FP8_LINEAR_OP.backward_op, backward, test_utils=checks)
    with FlopCounterMode(display=False) as counter:
        run_fwd_bwd(run_layers, arguments)
    assert counter.get_total_flops() == 3 * 2 * 6 * 32 * 96


def test_a_frozen_layer_saves_only_its_weight_and_a_replay_skips_its_product():
    x, weight, bias = make_arguments(1).values()
    output = try_fp8_linear(x.requires_grad_(), weight, bias)
    (saved,) = output.grad_fn.saved_tensors
    assert saved is weight
    with count_products() as products, sublayers.use_backend("torch"):
        checkpoint(try_fp8_linear, x, weight, bias, use_reentrant=False).sum().backward()
    assert products.call_count == 2
    assert torch.equal(x.grad, torch.autograd.grad(output.sum(), x)[0])


def test_invalid_tensors_give_none():
    x, weight, bias = make_arguments(1).values()
    assert try_fp8_linear(x, weight[:40], bias[:40]) is None
    assert try_fp8_linear(x, weight, bias, weight[:32], None) is None
    assert try_fp8_linear(x, weight.float(), None) is None


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_op_for_chunks_matches_the_layers_around_lora_gate(is_packed):
    factory, adapters = TensorFactory(torch.float16, DEVICE), TensorFactory(torch.float32, DEVICE, seed=1)
    rows = 96 if is_packed else 48
    up = [None, None] if is_packed else [factory.weight(rows, 32), None]
    bases = [factory.weight(rows, 32), factory.normal(rows), *up, factory.weight(32, 48), factory.normal(32)]
    arguments = {
        "x": factory.normal(11, 32),
        "a_gate": adapters.weight(4, 32),
        "b_gate": adapters.weight(rows, 4),
    }
    arguments |= {"a_down": adapters.weight(4, 48), "b_down": adapters.weight(32, 4)}
    options = 0.5, 1.0, 0.5, 0.1, 0.0, not is_packed, "silu", None, 0.0, 1.0

    def run_chunked(x, a_gate, b_gate, a_down, b_down):
        return chunked_lora_ffn(
            x, bases, [a_gate, b_gate, None, None, a_down, b_down], 4, 0.1, options, "fp8"
        )

    def run_unchunked(x, a_gate, b_gate, a_down, b_down):
        preacts = (try_fp8_linear(x, *bases[:2]), None) if is_packed else try_fp8_linear(x, *bases[:4])
        postact, t = lora_gate(*preacts, x, a_gate, b_gate, None, None, a_down, *options)
        return (try_fp8_linear(postact, *bases[4:]) + t @ b_down.T).half()

    with sublayers.use_backend("torch"), count_products() as products:
        results = run_fwd_bwd(run_chunked, arguments)
        assert products.call_count == 3 * (5 if is_packed else 7)
        assert_relative_errors(results, run_fwd_bwd(run_unchunked, arguments), RTOL)
