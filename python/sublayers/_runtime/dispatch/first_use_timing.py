"""Times the default candidate beside one alternative at a problem's first use, on the call's own tensors.

The alternative to a fused kernel is the best library candidate, and the reverse. Candidates change no input
and take their dropout seed as one, so extra runs have no effect on the caller.
"""

import contextlib
import functools
import logging
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import compat
from ..hardware import get_gpu, is_capturing
from ..launch.hooks import suspend_hooks
from . import disk_cache, validation
from .autotuning import TuningKey
from .candidates import Candidate, ForwardInputs, OpPass, PassInputs

logger = logging.getLogger("sublayers")

# Runs the candidate once, and returns what a later call would run, with the same time on the host.
MakeWarmCall = Callable[[Candidate], Callable[[], object]]

MAX_PROBLEM_SECONDS = 0.5
MAX_PROCESS_SECONDS = 5.0
MIN_GAIN = 0.1  # of the default's time
_NUM_UNTIMED_RUNS = 2  # one that validates, and one that captures
_MAX_RUN_SECONDS = MAX_PROBLEM_SECONDS / (2 * (_NUM_UNTIMED_RUNS + 1))
# By item size, the FLOPs per second of one SM on the slowest supported GPU.
_MIN_SM_FLOPS = {2: 7e11, 4: 1.7e11}
_NUM_SAMPLES = 7
# Short calls run back to back for this long, so that the synchronisation is a small part of a sample.
_SAMPLE_SECONDS = 1e-3

_spent_seconds = 0.0
_lock = threading.RLock()  # threads that timed at once would measure each other


def time_default(
    key: TuningKey,
    candidates: Sequence[Candidate],
    op_pass: OpPass,
    inputs: PassInputs,
    make_warm_call: MakeWarmCall,
) -> bool:
    """Store the faster of the two, where timing is allowed. False if a later call should try again."""
    args = inputs.args
    if not is_timed_device(args.device) or _is_distributed() or _spent_seconds >= MAX_PROCESS_SECONDS:
        return True
    # An empty call shares its problem with calls of one token, and does not represent them.
    if 0 in args.output_shape or is_capturing(args.device):
        return False
    min_flops = get_gpu(args.device).num_sms * _MIN_SM_FLOPS[key.problem.dtype.itemsize]
    flops = args.count_flops() * (1 if isinstance(inputs, ForwardInputs) else 2)
    if flops > min_flops * _MAX_RUN_SECONDS or compat.is_profiling():  # a profiler slows down each launch
        return True
    try:
        with _lock, suspend_hooks():
            if disk_cache.load_field(key, "fastest") not in [each.name for each in candidates]:
                _time_pair(key, candidates, op_pass, inputs, make_warm_call)
    except Exception as error:  # the call itself may still succeed, for example with its memory alone
        logger.info("%s keeps its built-in order, since timing failed: %s", op_pass.name, repr(error))
    return True


def is_timed_device(device: torch.device) -> bool:
    return device.type == "cuda"


def measure_seconds(call: Callable[[], object], device: torch.device, num_runs: int) -> float:
    """The mean wall time of a run, which includes the host's."""
    # Not the whole device: other streams may be copying data, or capturing a graph.
    is_cuda = device.type == "cuda"
    synchronize = torch.cuda.current_stream(device).synchronize if is_cuda else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(num_runs):
        call()
    synchronize()
    return (time.perf_counter() - start) / num_runs


def _is_distributed() -> bool:
    """Ranks would time beside each other's collectives, and the slowest would delay them all."""
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _time_pair(
    key: TuningKey,
    candidates: Sequence[Candidate],
    op_pass: OpPass,
    inputs: PassInputs,
    make_warm_call: MakeWarmCall,
) -> None:
    find_valid = functools.partial(_find_valid, op_pass, inputs)
    if (default := find_valid(candidates)) is None:
        return
    others = [each for each in candidates if each.uses_library != default.uses_library]
    # A kernel backend's library candidate fuses more than PyTorch's, whatever their priorities.
    if (other := find_valid(sorted(others, key=lambda each: each.name == "torch")[:1])) is None:
        return
    default_call = make_warm_call(default)
    with _Timeout() if other.name == "torch" else contextlib.nullcontext():
        other_call = make_warm_call(other)
    samples = _collect_samples([default_call, other_call], inputs.args.device)
    _store_faster(key, dict(zip((default.name, other.name), samples, strict=True)))


class _Timeout(TorchFunctionMode):
    """Aborts PyTorch's candidate, whose loops can take far longer than its FLOPs suggest."""

    def __init__(self) -> None:
        super().__init__()
        self._seconds = 2 * _MAX_RUN_SECONDS  # it runs once less than a kernel, and loads its modules now
        self._deadline = time.perf_counter() + self._seconds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        global _spent_seconds
        if time.perf_counter() > self._deadline:
            _spent_seconds += self._seconds
            raise TimeoutError(f"one run of PyTorch's candidate takes over {self._seconds:.2f} s")
        return func(*args, **(kwargs or {}))


def _find_valid(op_pass: OpPass, inputs: PassInputs, candidates: Sequence[Candidate]) -> Candidate | None:
    problem = inputs.args.get_problem()
    for candidate in candidates:
        try:
            if candidate.name != "torch" and validation.is_enabled():
                validation.run_validated(op_pass, candidate, problem, inputs, lambda each: each.run(*inputs))
        except validation.CandidateRejectedError:
            continue
        return candidate
    return None


def _collect_samples(calls: Sequence[Callable[[], object]], device: torch.device) -> list[list[float]]:
    """Seconds for one run of each call. The calls alternate, so that a change of clock rate affects both."""
    global _spent_seconds
    samples = [[measure_seconds(call, device, 1)] for call in calls]
    counts = [max(1, int(_SAMPLE_SECONDS / max(first, 1e-6))) for (first,) in samples]
    spent = (1 + _NUM_UNTIMED_RUNS) * sum(first for (first,) in samples)
    round_seconds = sum(count * first for count, (first,) in zip(counts, samples, strict=True))
    budget = min(MAX_PROBLEM_SECONDS, MAX_PROCESS_SECONDS - _spent_seconds)
    _spent_seconds += spent
    for _ in range(min(_NUM_SAMPLES, int((budget - spent) / max(round_seconds, 1e-6)))):
        for call, count, times in zip(calls, counts, samples, strict=True):
            times.append(measure_seconds(call, device, count))
        _spent_seconds += round_seconds
        if min(samples[1]) > 2 * max(samples[0]):  # the default has won, whatever the noise
            break
    return [times[1:] or times for times in samples]


def _store_faster(key: TuningKey, samples: dict[str, list[float]]) -> None:
    """`samples` has the default first."""
    (default, default_time), (other, other_time) = [(n, statistics.median(s)) for n, s in samples.items()]
    spread = max(map(_compute_interquartile_range, samples.values()))
    if default_time - other_time > max(MIN_GAIN * default_time, spread):
        fastest = other
        reason = f"measured {default_time / other_time:.2f}x as fast as the default, {default}"
    else:
        fastest = default
        reason = f"the default, measured {other_time / default_time:.2f}x as fast as {other}"
    milliseconds = {default: 1e3 * default_time, other: 1e3 * other_time}
    disk_cache.save_entry(key, "fastest", fastest=fastest, reason=reason, milliseconds=milliseconds)


def _compute_interquartile_range(times: list[float]) -> float:
    if len(times) == 1:
        return 0.0
    lower, _, upper = statistics.quantiles(times, method="inclusive")
    return upper - lower
