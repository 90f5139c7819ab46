"""Every sample and candidate of every function against float64, and mutation tests of that comparison."""

import collections

import pytest
import torch
from triton.runtime.errors import InterpreterError

from environment import BACKENDS, DEVICE, ON_GPU
from generic import (
    OPINFO_BACKENDS,
    apply_mutation,
    check_backend,
    parametrize_backends,
    parametrize_opinfos,
    warm_up,
)
from sublayers._testing.comparator import MismatchError
from sublayers._testing.harness import compute_expected, make_test_matrix, run_pair
from sublayers._testing.registry import OPINFOS


def select_cases(exhaustive):
    """By default a CPU runs each sample that is not slow, and each candidate once, preferably in float16."""
    tested_candidates = set()
    for opinfo, backend in OPINFO_BACKENDS:
        cases = list(make_test_matrix(opinfo, backend, DEVICE, exhaustive))
        first_cases = {case[0].name: case for case in reversed(cases)}
        family = opinfo.name.removesuffix("_varlen")  # which has the same kernels
        for case in sorted(cases, key=lambda case: case[1] != torch.float16):
            sample, dtype, pair = case
            candidates = {(family, dtype.itemsize, name) for name in pair.pass_names}
            is_required = case is first_cases[sample.name] or not candidates <= tested_candidates
            if exhaustive or ON_GPU or sample is opinfo.basic or (is_required and not sample.slow):
                tested_candidates |= candidates
                yield case


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        parameters = [
            pytest.param(
                sample,
                dtype,
                pair,
                id=f"{pair.opinfo.name}-{sample.name}-{str(dtype).removeprefix('torch.')}-{pair}",
                marks=[pytest.mark.quick] if sample is pair.opinfo.basic else [],
            )
            for sample, dtype, pair in select_cases(metafunc.config.getoption("--full"))
        ]
        metafunc.parametrize(("sample", "dtype", "pair"), parameters)


def test_matches_float64(sample, dtype, pair):
    """Checks the replayed plan. The other generic tests mostly check a first call."""
    arguments = sample.make_arguments(DEVICE, dtype)
    warm_up(pair, sample.make_arguments(DEVICE, dtype))
    compute_expected(pair.opinfo, arguments).assert_close(run_pair(pair, arguments))


@parametrize_backends
def test_each_candidate_of_bfloat16_also_runs_in_float16(opinfo, backend):
    pass_names = collections.defaultdict(set)
    for _, dtype, pair in make_test_matrix(opinfo, backend, DEVICE, exhaustive=False):
        pass_names[dtype] |= pair.pass_names
    assert set() < pass_names[torch.bfloat16] <= pass_names[torch.float16]


@parametrize_opinfos
def test_float64_is_computed_in_float64(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE, torch.float64)
    expected = compute_expected(opinfo, arguments)
    for sample, _, pair in make_test_matrix(opinfo, "torch", DEVICE, exhaustive=False):
        if sample is opinfo.basic:
            torch.testing.assert_close(run_pair(pair, arguments), expected.exact, rtol=1e-10, atol=1e-10)


@pytest.mark.skipif(
    ON_GPU or "triton" not in BACKENDS, reason="a mutation's overrun would corrupt a GPU's context"
)
@pytest.mark.parametrize(
    ("opinfo", "mutation"),
    [
        pytest.param(opinfo, mutation, id=f"{opinfo.name}-{index}")
        for opinfo in OPINFOS.values()
        for index, mutation in enumerate(opinfo.mutations)
    ],
)
def test_mutation_is_caught(opinfo, mutation, tmp_path):
    with apply_mutation(mutation, tmp_path), pytest.raises((MismatchError, InterpreterError)) as caught:
        check_backend(opinfo, "triton", (mutation.sample or opinfo.basic).make_arguments(DEVICE))
    assert caught.type is MismatchError or "is in no tensor" in str(caught.value)
