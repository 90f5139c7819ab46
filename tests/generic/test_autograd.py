"""Every function as PyTorch sees it: its Function, its library ops, and tracing."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE
from generic import parametrize_backends, parametrize_opinfos, require_pairs
from sublayers._runtime.dispatch import selection
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import concat_outputs, get_float_tensors


def make_leaves(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE)
    return arguments, {name: tensor.requires_grad_() for name, tensor in get_float_tensors(arguments).items()}


@pytest.mark.quick
@parametrize_opinfos
def test_function_takes_the_arguments_in_order(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE)
    results = run_fwd_bwd(
        lambda **kwargs: concat_outputs(opinfo.autograd_function.apply(*opinfo.to_positional(kwargs))),
        arguments,
    )
    compute_expected(opinfo, arguments).assert_close(results)


@parametrize_backends
def test_candidates_return_what_the_fake_op_promises(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    op, args = opinfo.op, opinfo.make_args(arguments)
    checks = ("test_schema", "test_faketensor")
    for pair in require_pairs(opinfo, backend, arguments):
        with pair.activate():
            forward = op.schema.pack_forward(args, True, (backend, False))
            inputs = opinfo.make_backward_inputs(args, op.forward_op(*forward))
            inputs = inputs._replace(grad=make_grad_output(inputs.grad))
            torch.library.opcheck(op.forward_op, forward, test_utils=checks)
            backward = op.schema.pack_backward(inputs, (backend, False), "")
            torch.library.opcheck(op.backward_op, backward, test_utils=checks)


@parametrize_opinfos
def test_ops_pass_all_of_opcheck(opinfo):
    """In float32, since it compares compiled results with eager ones at a fixed tolerance."""
    arguments = opinfo.basic.make_arguments(DEVICE, torch.float32)
    op, args = opinfo.op, opinfo.make_args(arguments)
    floats = get_float_tensors(args._asdict())
    forward = op.schema.pack_forward(args, True, ("auto", False))
    inputs = opinfo.make_backward_inputs(args, op.forward_op(*forward))
    inputs = inputs._replace(grad=make_grad_output(inputs.grad))
    torch.library.opcheck(op.backward_op, op.schema.pack_backward(inputs, ("auto", False), ""))
    for tensor in floats.values():
        tensor.requires_grad_()
    torch.library.opcheck(op.forward_op, forward)


@pytest.mark.quick
@parametrize_opinfos
def test_function_compiles_without_a_graph_break(opinfo):
    torch.compiler.reset()
    arguments, function = opinfo.basic.make_arguments(DEVICE), opinfo.autograd_function
    compiled = torch.compile(lambda *args: function.apply(*args), fullgraph=True, backend="aot_eager")
    results = run_fwd_bwd(lambda **kwargs: concat_outputs(compiled(*opinfo.to_positional(kwargs))), arguments)
    compute_expected(opinfo, arguments).assert_close(results)


@pytest.mark.parametrize("strict", [True, False])
@parametrize_opinfos
def test_exported_program_trains(opinfo, strict):
    arguments = opinfo.basic.make_arguments(DEVICE)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    function, options = opinfo.function, {name: arguments[name] for name in arguments.keys() - tensors.keys()}

    class Layer(torch.nn.Module):
        def forward(self, kwargs):
            return function(**kwargs, **options)

    program = torch.export.export(Layer(), (tensors,), strict=strict).module()
    compute_expected(opinfo, arguments).assert_close(run_fwd_bwd(lambda **kwargs: program(kwargs), tensors))


@parametrize_opinfos
def test_output_is_no_view(opinfo):
    """Else `y += residual`, which many models do, would be rejected."""
    arguments, _ = make_leaves(opinfo)
    output = opinfo.function(**arguments)
    assert output.add_(1).grad_fn.name() == "AddBackward0"


@pytest.mark.quick
@parametrize_opinfos
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_saved_without_grad_mode(opinfo, mode, monkeypatch):
    arguments, _ = make_leaves(opinfo)
    save_flags, select = [], selection.select_and_run
    monkeypatch.setattr(
        selection, "select_and_run", lambda *args: save_flags.append(args[2].save) or select(*args)
    )
    expected = opinfo.function(**arguments)
    with mode():
        output = opinfo.function(**arguments)
    assert save_flags == [True, False]
    assert torch.equal(output, expected)


@parametrize_opinfos
def test_backward_follows_the_backend_of_its_forward(opinfo):
    arguments, _ = make_leaves(opinfo)
    with sublayers.use_backend("triton"):
        output = opinfo.function(**arguments)
    with sublayers.use_backend("torch"), enable_memory_checks() as launches:
        output.sum().backward()
    assert {name.partition("/")[0] for name in launches} == {"triton"}


@parametrize_opinfos
def test_meta_tensors_give_shapes_and_flops(opinfo):
    counts, shapes = [], []
    for device in (DEVICE, "meta"):
        with FlopCounterMode(display=False) as counter:
            arguments = opinfo.basic.make_arguments(device)
            leaves = [tensor.requires_grad_() for tensor in get_float_tensors(arguments).values()]
            output = opinfo.function(**arguments)
            shapes.append([tensor.shape for tensor in (output, *torch.autograd.grad(output.sum(), leaves))])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    assert shapes[0] == shapes[1]
