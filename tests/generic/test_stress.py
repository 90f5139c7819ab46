"""Drawn shapes, layouts, dtypes, masks and gradients; huge batches; threads; a contended tuning cache."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import sublayers
from environment import DEVICE, ON_GPU
from generic import (
    drop_zero_gradients,
    parametrize_backends,
    parametrize_opinfos,
    require_pairs,
    set_launch_hook,
)
from layouts import make_misaligned, make_padded_rows, make_strided, make_transposed
from strategies import ARGUMENTS, SEEDED, materialize_arguments
from sublayers._runtime.dispatch import disk_cache
from sublayers._runtime.dispatch.candidates import KERNEL_DTYPES
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.harness import (
    compute_expected,
    get_candidate_pairs,
    make_grad_output,
    run_fwd_bwd,
    run_pair,
)
from sublayers._testing.opinfo import TensorFactory, get_float_tensors


def broadcast_rows(tensor):
    return tensor[:1].expand_as(tensor)


def copy_to_layout(tensor, layout):
    if layout is None or tensor.numel() == 0:
        return tensor
    return broadcast_rows(tensor) if layout is broadcast_rows else layout(tensor).copy_(tensor)


LAYOUTS = st.sampled_from([None] * 5 + [make_misaligned, make_padded_rows, make_strided, make_transposed])


def find_typical_seed(get_expected):
    """A seed, chosen from the reference alone, at which no result's tolerance is small by luck.

    In a result of a few values, eager's error is a poor sample of its rounding, and a sum may cancel.
    """

    def get_tolerances(expected):
        return [
            (expected.eager[name] - exact).norm() + torch.finfo(expected.eager[name].dtype).eps * exact.norm()
            for name, exact in expected.exact.items()
        ]

    if all(exact.count_nonzero() not in range(1, 64) for exact in get_expected(0).exact.values()):
        return 0
    drawn = torch.tensor([get_tolerances(get_expected(seed)) for seed in range(32)])
    return int((drawn / drawn.mean(0)).nan_to_num(1).amin(1).argmax())


@parametrize_backends
def test_drawn_problems(opinfo, backend, request):
    examples = int(
        os.environ.get("SUBLAYERS_TEST_EXAMPLES", 300 if request.config.getoption("--full") else 5)
    )

    @hypothesis.settings(SEEDED, max_examples=examples)
    @hypothesis.given(ARGUMENTS[opinfo.name], st.sampled_from(KERNEL_DTYPES), st.data())
    def check_problem(specs, dtype, data):
        contiguous = materialize_arguments(specs, TensorFactory(dtype, DEVICE))
        names = [name for name, value in contiguous.items() if isinstance(value, torch.Tensor)]
        layouts = {name: data.draw(LAYOUTS, label=name) for name in names}
        if not {"token_mask", "key_mask"} & {*names}:  # else one sample's padding would be another's data
            layouts[names[0]] = data.draw(st.sampled_from([layouts[names[0]]] * 4 + [broadcast_rows]))
        needs_grad = data.draw(
            st.none() | st.sets(st.sampled_from([*get_float_tensors(contiguous)])), label="needs"
        )

        def make_inputs(seed):
            values = materialize_arguments(specs, TensorFactory(dtype, DEVICE, seed))
            return values | {name: copy_to_layout(values[name], layout) for name, layout in layouts.items()}

        pairs = get_candidate_pairs(opinfo, make_inputs(0), backend, all_gpus=not ON_GPU)
        hypothesis.assume(pairs)
        pair = pairs[data.draw(st.integers(0, 59)) % len(pairs)]
        hypothesis.note(str(pair))
        inputs = make_inputs(find_typical_seed(lambda seed: compute_expected(opinfo, make_inputs(seed))))
        expected = compute_expected(opinfo, inputs)
        expected.assert_close(drop_zero_gradients(opinfo, expected, run_pair(pair, inputs, needs_grad)))

    check_problem()


def expand_batch(opinfo, arguments, size):
    """The first sample `size` times, as a view."""
    inputs = {name: arguments[name] for name in opinfo.batched if arguments.get(name) is not None}
    return arguments | {name: tensor[:1].expand(size, *tensor.shape[1:]) for name, tensor in inputs.items()}


@parametrize_opinfos
def test_batch_past_the_grid_limit_is_launched(opinfo, monkeypatch):
    """`launch` rejects a grid past CUDA's limits, also for meta tensors, on which it runs nothing."""
    grids = []
    set_launch_hook(monkeypatch, lambda kernel, inputs: grids.append(inputs["grid"]))
    op, args = opinfo.op, opinfo.make_args(expand_batch(opinfo, opinfo.basic.make_arguments("meta"), 70_000))
    backward = opinfo.make_backward_inputs(args)[1:]
    with simulate_gpu(KNOWN_GPUS[90]):
        for op_pass, rest in zip(op.passes, [(True,), backward], strict=True):
            for candidate in op_pass.kernels["triton"](args.get_problem(), KNOWN_GPUS[90]):
                grids.clear()
                candidate.run(args, *rest)
                assert grids


@pytest.mark.gpu
@parametrize_backends
def test_batch_past_the_grid_limit_is_right(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    alone, many = (expand_batch(opinfo, arguments, size) for size in (1, 70_000))
    grad = make_grad_output(opinfo.function(**alone))
    expected = compute_expected(opinfo, alone, grad)
    for pair in require_pairs(opinfo, backend, many):
        results = run_pair(pair, many, opinfo.batched, grad.expand(70_000, *grad.shape[1:]))
        expected.assert_close({name: result[-1:] for name, result in results.items()})


@parametrize_backends
def test_threads_at_once(opinfo, backend):
    problems = [opinfo.basic.make(TensorFactory(torch.bfloat16, DEVICE, seed)) for seed in range(3)]
    problems = [
        {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in problem.items()}
        for problem in problems
    ]
    with sublayers.use_backend(backend), ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(lambda arguments: run_fwd_bwd(opinfo.function, arguments), problems))
    for arguments, result in zip(problems, results, strict=True):
        compute_expected(opinfo, arguments).assert_close(result)


def access_cache(role):
    for index in range(200):
        disk_cache._entries.clear()
        if role == "corrupter":
            disk_cache._get_path("key").write_bytes(b'{"fastest": "wri' * (index % 2))
        else:
            disk_cache.save_entry("key", fastest=role)
            assert disk_cache.load_field("key", "fastest") == role
            disk_cache._entries.clear()
            assert disk_cache.load_field("key", "fastest") in ("first", "second", None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_a_cache_that_keeps_being_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path))
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=access_cache, args=[role]) for role in ("first", "second", "corrupter")
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert [*tmp_path.iterdir()] == [disk_cache._get_path("key")]
