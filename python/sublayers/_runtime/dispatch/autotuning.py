"""Times all the candidates of a problem on random inputs."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..args import NeedsGrad, Problem
from ..hardware import is_capturing
from . import disk_cache, synthetic, timing
from .candidates import Candidate, OpPass, PassInputs
from .closeness import assert_close

AUTOTUNED = "measured fastest"  # the stored reason, which tells a result of `autotune` from one of first use
_NUM_RUNS = 7


class TuningKey(NamedTuple):
    pass_name: str
    backend: str
    problem: Problem
    variant: bool | NeedsGrad
    gpu: str
    default: str  # the candidate that leads the built-in order, which depends on the available backends


def tune_pass(key: TuningKey, candidates: Sequence[Candidate], op_pass: OpPass, inputs: PassInputs) -> bool:
    """Store the fastest correct candidate. False if nothing can be timed now."""
    if is_capturing(inputs.args.device):
        return False
    try:
        milliseconds = _time_candidates(candidates, op_pass, synthetic.make_random_inputs(op_pass, inputs))
    except torch.OutOfMemoryError:
        warnings.warn(f"autotune has too little memory to measure {op_pass.name}", stacklevel=2)
        return False
    if not milliseconds:
        raise RuntimeError(f"autotune dropped every candidate of {op_pass.name} for {key.problem}")
    fastest = min(milliseconds, key=milliseconds.__getitem__)
    disk_cache.save_entry(key, fastest=fastest, reason=AUTOTUNED, milliseconds=milliseconds)
    return True


def _time_candidates(
    candidates: Sequence[Candidate], op_pass: OpPass, inputs: PassInputs
) -> dict[str, float]:
    args, milliseconds = inputs.args, {}
    expected = op_pass.get_comparable_results(args, op_pass.torch(*inputs))
    dtype, min_rtol = args.get_problem().dtype, op_pass.get_min_rtol(args)
    for candidate in candidates:
        run = functools.partial(candidate.run, *inputs)
        try:
            assert_close(op_pass.get_comparable_results(args, run()), expected, dtype, min_rtol=min_rtol)
            milliseconds[candidate.name] = timing.measure_time(run, args.device, _NUM_RUNS).median_ms
        except torch.OutOfMemoryError:
            raise  # the comparison and the cache flush allocate too, so the candidate may not be the cause
        except Exception as error:  # compilers raise their own exception types
            warnings.warn(f"autotune drops {candidate.name} for {op_pass.name}: {error}", stacklevel=2)
    return milliseconds
