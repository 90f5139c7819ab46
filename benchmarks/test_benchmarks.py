"""The cases of `python -m sublayers bench`, under pytest-benchmark: `pytest benchmarks`."""

import pytest
import torch

from sublayers._runtime.dispatch.closeness import assert_close
from sublayers._tools.bench.case import SkipError
from sublayers._tools.bench.cases import get_all_cases
from sublayers._tools.bench.memory import measure_peak_bytes
from sublayers._tools.bench.runner import make_step, remove_dropout
from sublayers._tools.cli.info import get_default_device, get_environment

DEVICE = get_default_device()
ON_GPU = DEVICE.type == "cuda"
HARDWARE = get_environment()["gpu"] or "CPU figures"

RUNS = [
    pytest.param(case, direction, name, id=f"{case.op}-{case.sample.name}-{direction}-{name}")
    for case in get_all_cases(small=not ON_GPU)
    for direction in case.directions
    for name in case.implementations
]


@pytest.mark.parametrize(("case", "direction", "name"), RUNS)
def test_speed(benchmark, case, direction, name):
    dtype = case.sample.dtype if ON_GPU else torch.float32
    arguments = case.sample.make_arguments(DEVICE, dtype)
    try:
        step = make_step(case.implementations[name](arguments), direction)
        step()
    except (SkipError, torch.OutOfMemoryError) as reason:
        pytest.skip(str(reason))
    if name not in case.bounds:
        # Compared with sublayers, which fits in memory where eager may not. The eager run thus checks it.
        results = [
            make_step(case.implementations[each](remove_dropout(arguments)), direction)()
            for each in (name, "sublayers")
        ]
        assert_close(*results, dtype, case.tolerance_scale, 2 * case.min_rtol)  # Both may be in FP8.

    def run_synchronized():
        step()
        if ON_GPU:
            torch.cuda.synchronize()

    benchmark.group = f"{case.op} {case.sample.name} {direction} ({HARDWARE})"
    benchmark.extra_info.update(hardware=HARDWARE, peak_bytes=measure_peak_bytes(step, DEVICE))
    benchmark.pedantic(run_synchronized, rounds=20, warmup_rounds=2)
