"""One way to time a function, for autotuning and for benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

_WARM_UP_RUNS = 2
_FLUSH_BYTES = 256 * 2**20  # twice the largest L2 cache, a B200's


class Timing(NamedTuple):
    median_ms: float
    spread_ms: float  # the interquartile range


def measure_time(function: Callable[[], object], device: torch.device, runs: int) -> Timing:
    for _ in range(_WARM_UP_RUNS):
        function()
    times = (
        _measure_gpu_times(function, device, runs)
        if device.type == "cuda"
        else _measure_cpu_times(function, runs)
    )
    lower, median, upper = statistics.quantiles(times, method="inclusive")
    return Timing(median, upper - lower)


def _measure_gpu_times(function: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    with torch.cuda.device(device):
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        for start, end in events:
            flush.zero_()
            start.record()
            function()
            end.record()
        torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _measure_cpu_times(function: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        function()
        times.append(1e3 * (time.perf_counter() - start))
    return times
