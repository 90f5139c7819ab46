"""The kinds of bug that users of other kernel libraries have reported, ruled out for every candidate.

Kinds that belong to one op (fully masked rows, a short sequence, overflow before scaling) are among
its opinfo's samples and bad inputs, and those of modules are in the modules' tests.
"""

import pytest
import torch

from environment import DEVICE, ON_GPU
from generic import check_backend, parametrize_backends, require_pairs
from layouts import (
    apply_layout,
    make_far_rows,
    make_far_tokens,
    make_misaligned,
    make_padded_rows,
    make_strided,
    make_transposed,
)
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import get_float_tensors


@parametrize_backends
@pytest.mark.parametrize("layout", [make_misaligned, make_padded_rows, make_strided, make_transposed])
def test_strides_and_alignment(opinfo, backend, layout):
    arguments = opinfo.basic.make_arguments(DEVICE)
    grad = make_grad_output(compute_expected(opinfo, arguments).eager["output"])
    check_backend(opinfo, backend, apply_layout(arguments, layout), layout(grad).copy_(grad))


@parametrize_backends
@pytest.mark.parametrize("layout", [make_far_rows, make_far_tokens])
def test_offsets_past_32_bits(opinfo, backend, layout):
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    # A GPU has no untouched memory, so there one tensor is tested at a time.
    groups = [[name] for name in get_float_tensors(arguments)] if ON_GPU else [opinfo.batched]
    for names in groups:
        far = arguments | apply_layout({name: arguments.get(name) for name in names}, layout)
        for pair in require_pairs(opinfo, backend, far):
            expected.assert_close(run_pair(pair, far))
        del far
        torch.cuda.empty_cache()  # other test processes need these gigabytes too


@parametrize_backends
def test_gradient_with_zero_strides(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    output = compute_expected(opinfo, arguments).eager["output"]
    check_backend(opinfo, backend, arguments, output.new_ones(()).expand_as(output))


@parametrize_backends
def test_backward_twice_and_nothing_overwritten(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in get_float_tensors(arguments).items()}
    for pair in require_pairs(opinfo, backend, arguments):
        with pair.activate():
            output = opinfo.function(**(arguments | leaves))
            grad = make_grad_output(output)
            for _ in range(2):
                gradients = torch.autograd.grad(output, list(leaves.values()), grad, retain_graph=True)
                expected.assert_close({"output": output, **dict(zip(leaves, gradients, strict=True))})
        assert torch.equal(grad, make_grad_output(output))
        assert all(torch.equal(leaf, arguments[name]) for name, leaf in leaves.items())


@parametrize_backends
def test_only_one_input_needs_a_gradient(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    for pair in require_pairs(opinfo, backend, arguments):
        for needs_grad in [(), *((name,) for name in get_float_tensors(arguments))]:
            expected.assert_close(run_pair(pair, arguments, needs_grad))


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_backward_outside_the_block(opinfo, backend, dtype):
    rounded = opinfo.basic.make_arguments(DEVICE, dtype)
    fp32_arguments = rounded | {name: tensor.float() for name, tensor in get_float_tensors(rounded).items()}

    def run_with_autocast(**arguments):
        with torch.autocast(DEVICE.type, dtype):
            return opinfo.function(**arguments)

    with require_pairs(opinfo, backend, rounded)[-1].activate():
        results = run_fwd_bwd(run_with_autocast, fp32_arguments)
    assert results["output"].dtype == dtype
    assert {gradient.dtype for name, gradient in results.items() if name != "output"} == {torch.float32}
    compute_expected(opinfo, rounded).assert_close(
        {name: result.to(dtype) for name, result in results.items()}
    )


@parametrize_backends
def test_other_samples_of_the_batch_do_not_matter(opinfo, backend):
    if not opinfo.batched:
        pytest.skip("it has no batch axis")
    arguments = opinfo.basic.make_arguments(DEVICE)
    batched = {name: arguments[name] for name in opinfo.batched if arguments.get(name) is not None}
    alone = arguments | {name: tensor[:1] for name, tensor in batched.items()}
    among_nans = arguments | {
        name: torch.cat([tensor[:1], tensor[1:] * torch.nan])
        for name, tensor in get_float_tensors(batched).items()
    }
    grad = make_grad_output(compute_expected(opinfo, arguments).eager["output"])
    expected = compute_expected(opinfo, alone, grad[:1])
    for pair in require_pairs(opinfo, backend, among_nans):
        results = run_pair(pair, among_nans, opinfo.batched, grad)
        expected.assert_close({name: result[:1] for name, result in results.items()})


@parametrize_backends
def test_empty_batch(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    empty = {name: arguments[name][:0] for name in opinfo.batched if arguments.get(name) is not None}
    for _ in range(3):  # selected, captured and replayed
        check_backend(opinfo, backend, arguments | empty)


@parametrize_backends
def test_the_future_does_not_leak(opinfo, backend):
    if opinfo.causality is None:
        pytest.skip("every output depends on every token")
    sample, token_axes, output_axis = opinfo.causality
    arguments = sample.make_arguments(DEVICE)
    changed = arguments | {name: arguments[name].clone() for name in token_axes}
    for name, axis in token_axes.items():
        changed[name].select(axis, -1).mul_(-3).add_(5)
    for pair in require_pairs(opinfo, backend, arguments):
        before, after = (
            run_pair(pair, inputs, ())["output"].movedim(output_axis, 0) for inputs in (arguments, changed)
        )
        assert torch.equal(before[:-1], after[:-1])
        assert not torch.equal(before[-1], after[-1])


@parametrize_backends
def test_deterministic_when_asked(opinfo, backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    torch.use_deterministic_algorithms(True)
    try:
        for pair in require_pairs(opinfo, backend, arguments):
            first = run_pair(pair, arguments)
            expected.assert_close(first)
            if ON_GPU:  # elsewhere blocks run in one order anyway
                torch.testing.assert_close(run_pair(pair, arguments), first, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@parametrize_backends
def test_side_stream(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    for pair in require_pairs(opinfo, backend, arguments):
        run_pair(pair, arguments)  # compiles
        late = arguments | {name: tensor * torch.nan for name, tensor in get_float_tensors(arguments).items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the NaNs
            for name, tensor in get_float_tensors(late).items():
                tensor.copy_(arguments[name])
            expected.assert_close(run_pair(pair, late))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_backends
def test_gpu_that_is_not_current(opinfo, backend):
    check_backend(opinfo, backend, opinfo.basic.make_arguments("cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@parametrize_backends
def test_cuda_graph_replay(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    expected = compute_expected(opinfo, arguments)
    grad = make_grad_output(expected.eager["output"])
    for pair in require_pairs(opinfo, backend, arguments):
        run_pair(pair, arguments)  # compiles
        leaves = {
            name: (tensor * 0).requires_grad_() for name, tensor in get_float_tensors(arguments).items()
        }
        graph = torch.cuda.CUDAGraph()
        with pair.activate(), torch.cuda.graph(graph):
            output = opinfo.function(**(arguments | leaves))
            gradients = torch.autograd.grad(output, list(leaves.values()), grad)
        for name, leaf in leaves.items():
            leaf.detach().copy_(arguments[name])
        graph.replay()
        expected.assert_close({"output": output, **dict(zip(leaves, gradients, strict=True))})
