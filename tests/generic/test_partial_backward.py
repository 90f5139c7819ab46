"""`autograd.grad` and `backward(inputs=...)` compute only the gradients that they ask for."""

import copy
import functools

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE
from generic import parametrize_backends, parametrize_opinfos, require_pairs
from patching import make_input
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import get_float_tensors
from sublayers._testing.registry import OPINFOS

MATMUL_FLOPS = 2 * 10 * 16 * 32  # of one projection of `make_feed_forward`


def run_forward(function, arguments, requires_grad):
    leaves = {name: arguments[name].detach().requires_grad_() for name in requires_grad}
    return function(**arguments | leaves), leaves


def compute_gradients(output, leaves, names):
    inputs = [leaves[name] for name in names]
    gradients = torch.autograd.grad(output, inputs, make_grad_output(output), retain_graph=True)
    return dict(zip(names, gradients, strict=True))


def count_flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


def make_feed_forward(**options):
    torch.manual_seed(0)
    return sublayers.nn.GLUFeedForward(16, 32, device=DEVICE, **options)


@pytest.mark.quick
@parametrize_opinfos
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_each_gradient_alone_is_accurate(opinfo, is_checkpointed):
    """With one input frozen, others may be unsaved. Their placeholders hold NaN here, so a read shows."""
    arguments = opinfo.basic.make_arguments(DEVICE, torch.float32)
    names, expected = list(get_float_tensors(arguments)), compute_expected(opinfo, arguments)
    function = opinfo.function
    if is_checkpointed:
        function = functools.partial(checkpoint, function, use_reentrant=False)
    for frozen in [None, *names[: 0 if is_checkpointed else None]]:
        with sublayers.use_backend("torch"), enable_memory_checks():
            output, leaves = run_forward(function, arguments, [name for name in names if name != frozen])
            for name in leaves:
                expected.assert_close(compute_gradients(output, leaves, [name]))


@pytest.mark.quick
@parametrize_opinfos
def test_flops_are_those_of_frozen_inputs(opinfo):
    arguments = opinfo.basic.make_arguments("meta")
    output, leaves = run_forward(opinfo.function, arguments, get_float_tensors(arguments))
    for name in leaves:
        expected = count_flops(compute_gradients, *run_forward(opinfo.function, arguments, [name]), [name])
        assert count_flops(compute_gradients, output, leaves, [name]) == expected, name


def check_split_backward(opinfo, backend):
    """Return the launches for the first input's gradient and for the others', as frozen inputs give them."""
    arguments = opinfo.basic.make_arguments(DEVICE)
    names, expected = list(get_float_tensors(arguments)), compute_expected(opinfo, arguments)
    with require_pairs(opinfo, backend, arguments)[0].activate() as launches:

        def list_launches(output, leaves, requested):
            launches.clear()
            expected.assert_close(compute_gradients(output, leaves, requested))
            return list(launches)

        output, leaves = run_forward(opinfo.function, arguments, names)
        passes = []
        for requested in filter(None, (names[:1], names[1:])):
            passes.append(list_launches(output, leaves, requested))
            assert passes[-1] == list_launches(*run_forward(opinfo.function, arguments, requested), requested)
    return passes


def test_input_gradient_launches_no_weight_kernel():
    input_launches, weight_launches = check_split_backward(OPINFOS["token_matmul"], "triton")
    assert input_launches
    assert weight_launches
    assert set(input_launches).isdisjoint(weight_launches)


@pytest.mark.full
@parametrize_backends
def test_launches_are_those_of_frozen_inputs(opinfo, backend):
    assert any(check_split_backward(opinfo, backend)) == (backend != "torch")


@pytest.mark.quick
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_zero_bubble_schedule_computes_each_gradient_once(is_checkpointed):
    layers = [make_feed_forward(), make_feed_forward()]
    model = torch.nn.Sequential(*layers)
    reference, x = copy.deepcopy(model), make_input(10, 16, device=DEVICE).requires_grad_()
    expected = torch.autograd.grad(reference(x).square().sum(), [x, *reference.parameters()])
    hidden = x.clone()  # FlopCounterMode rejects a leaf as a module's input under `autograd.grad`
    output = checkpoint(model, hidden, use_reentrant=False) if is_checkpointed else model(hidden)

    with FlopCounterMode(display=False) as input_pass:
        (grad_x,), groups = stage_backward_input([output.square().sum()], None, [x], model.parameters())
    assert all(weight.grad is None for weight in model.parameters())
    with FlopCounterMode(display=False) as weight_pass:
        stage_backward_weight(model.parameters(), groups)

    torch.testing.assert_close([grad_x, *(weight.grad for weight in model.parameters())], list(expected))
    backward_op = torch.ops.sublayers.glu_ffn_backward
    flops = [counter.get_flop_counts()["Global"][backward_op] for counter in (input_pass, weight_pass)]
    # Both passes multiply the output's gradient by `w_down`.
    assert flops == [len(layers) * 3 * MATMUL_FLOPS, len(layers) * 4 * MATMUL_FLOPS]


@pytest.mark.parametrize("is_exported", [False, True])
def test_backward_with_inputs_skips_the_other_gradients(is_exported):
    layer, x = make_feed_forward(), make_input(10, 16, device=DEVICE).requires_grad_()
    module = torch.export.export(layer, (x,)).module() if is_exported else layer
    output = module(x)
    loss = output.sum()
    for inputs, matmul_count in (([x], 3), ([module.down_proj.weight], 1), ([output], 0), (None, 6)):
        assert count_flops(loss.backward, inputs=inputs, retain_graph=True) == matmul_count * MATMUL_FLOPS


def test_warm_calls_alternate_between_sets_of_gradients():
    layer, x = make_feed_forward(), make_input(10, 16, device=DEVICE).requires_grad_()
    leaves = {"x": x, **dict(layer.named_parameters())}
    expected = compute_gradients(layer(x), leaves, list(leaves))
    for names in 3 * [["x"], ["up_proj.weight"], ["gate_proj.weight"], list(leaves)]:
        actual = compute_gradients(layer(x), leaves, names)
        torch.testing.assert_close(actual, {name: expected[name] for name in names})


def test_reentrant_checkpoint_computes_all_gradients():
    layer, x = make_feed_forward(), make_input(10, 16, device=DEVICE).requires_grad_()
    leaves = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x).sum(), leaves)
    checkpoint(layer, x, use_reentrant=True).sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))


def test_subclass_gets_all_gradients():
    class DoubledGLU(sublayers.GLUFunction):
        @staticmethod
        def backward(ctx, grad):
            grad_gate, grad_up, *others = sublayers.GLUFunction.backward(ctx, grad)
            return 2 * grad_gate, 2 * grad_up, *others

    arguments = dict(zip(("gate", "up"), make_input(2, 10, 16, device=DEVICE), strict=True))
    output, leaves = run_forward(lambda gate, up: DoubledGLU.apply(gate, up, "silu"), arguments, arguments)
    expected = 2 * run_fwd_bwd(sublayers.glu, arguments)["gate"]
    torch.testing.assert_close(compute_gradients(output, leaves, ["gate"])["gate"], expected)
