"""Validates each compiled kernel against PyTorch, on this GPU, before "auto" runs it on a user's data.

A launch handler looks up each kernel's hash in the validation cache. On a miss it aborts the call, and the
candidate is compared with the PyTorch backend on random inputs of at most MAX_VALIDATION_BYTES.
"""

import functools
import os
import threading
import warnings
from typing import Any, NamedTuple

import torch

from ..args import NeedsGrad, OpArgs, Problem
from ..hardware import get_gpu, is_capturing
from ..launch.hooks import Launch, set_launch_handler
from ..sizes import BucketedLength
from . import disk_cache, synthetic
from .candidates import Candidate, OpPass, PassInputs, RunCandidate, UnsupportedProblemError
from .closeness import assert_close

MAX_VALIDATION_BYTES = 256 * 2**20

_PASSED = "passed"
_MISMATCH = "disagrees with PyTorch"
# Where two roundings put a pre-activation on either side of a nonsmooth point, its gradient differs entirely.
_NONSMOOTH_RTOL = 0.05


class CandidateRejectedError(Exception):
    """The candidate does not compile, does not launch, or gives wrong results."""


class ValidationUnavailableError(Exception):
    """The candidate cannot be validated now."""


class _NotValidatedError(Exception):
    """Aborts a call. Its argument is the hash of the kernel."""


class _ValidationKey(NamedTuple):
    """Together with a kernel's hash, the key of a result in the disk cache."""

    pass_name: str
    candidate: str
    problem: tuple[Any, ...]  # without its lengths
    variant: bool | NeedsGrad
    gpu: str


_rejections: dict[_ValidationKey, str] = {}  # for this process
_validated: set[tuple[_ValidationKey, str]] = set()  # with the kernel's hash
_warned: set[tuple[str, str]] = set()
_lock = threading.RLock()


def is_enabled() -> bool:
    return os.environ.get("SUBLAYERS_VERIFY") != "0"


def run_validated(
    op_pass: OpPass, candidate: Candidate, problem: Problem, inputs: PassInputs, run: RunCandidate
) -> Any:
    """`run(candidate)`, which may launch validated kernels only."""
    device = inputs.args.device
    without_lengths = tuple([value for value in problem if type(value) is not BucketedLength])
    key = _ValidationKey(op_pass.name, candidate.name, without_lengths, inputs.variant, get_gpu(device).name)
    while key not in _rejections:
        try:
            with set_launch_handler(functools.partial(_launch_if_validated, key, is_capturing(device))):
                return run(candidate)
        except _NotValidatedError as error:
            (kernel_hash,) = error.args
        except (torch.OutOfMemoryError, ValidationUnavailableError):
            raise
        except Exception as error:  # compilers raise their own exception types
            _reject_candidate(key, _describe_failure(error))
            continue
        # Outside the except clause, whose traceback holds everything that the aborted call allocated.
        with _lock:
            result = _load_result(key, kernel_hash)
            result = result or _validate_kernel(key, kernel_hash, op_pass, candidate, inputs)
        if result != _PASSED:
            _reject_candidate(key, result)
    raise CandidateRejectedError(f"{candidate.name} {_rejections[key]}")


def _launch_if_validated(key: _ValidationKey, is_graph_capture: bool, launch: Launch) -> None:
    kernel_hash = launch.get_hash()
    if (key, kernel_hash) not in _validated:
        result = _load_result(key, kernel_hash)
        if result is None and is_graph_capture:
            raise ValidationUnavailableError(f"{key.candidate} cannot be checked while a graph is captured")
        if result != _PASSED:
            raise _NotValidatedError(kernel_hash)
        _validated.add((key, kernel_hash))
    launch.run()


def _load_result(key: _ValidationKey, kernel_hash: str) -> str | None:
    result = disk_cache.load_field((key, kernel_hash), "result")
    return result if result and (result == _PASSED or result.startswith(_MISMATCH)) else None


def _validate_kernel(
    key: _ValidationKey, kernel_hash: str, op_pass: OpPass, candidate: Candidate, inputs: PassInputs
) -> str:
    """Success is stored for every kernel that ran, and for `kernel_hash`, which resizing may replace."""
    kernel_hashes, result = {kernel_hash}, _PASSED

    def record_launch(launch: Launch) -> None:
        kernel_hashes.add(launch.get_hash())
        launch.run()

    try:
        with torch.no_grad(), set_launch_handler(record_launch):
            for index, sizes in enumerate(synthetic.get_validation_sizes(inputs.args, MAX_VALIDATION_BYTES)):
                random_inputs = synthetic.make_random_inputs(op_pass, inputs, sizes)
                if index == 0 or _supports_args(op_pass, candidate, random_inputs.args):
                    result = _compare_with_pytorch(op_pass, candidate, random_inputs)
                del random_inputs
                if result != _PASSED:
                    break
    except torch.OutOfMemoryError:
        raise ValidationUnavailableError(f"there is too little memory to check {candidate.name}") from None
    except Exception as error:
        return _describe_failure(error)  # not stored: a compiler may be installed before the next process
    # A failure is stored for the new kernel alone, since the earlier ones passed without it.
    for each in kernel_hashes if result == _PASSED else [kernel_hash]:
        disk_cache.save_entry((key, each), result=result)
    return result


def _supports_args(op_pass: OpPass, candidate: Candidate, args: OpArgs) -> bool:
    try:
        candidates = op_pass.kernels[candidate.backend](args.get_problem(), get_gpu(args.device))
    except UnsupportedProblemError:
        return False
    return any(each.name == candidate.name for each in candidates)


def _compare_with_pytorch(op_pass: OpPass, candidate: Candidate, inputs: PassInputs) -> str:
    args = inputs.args
    expected = op_pass.get_comparable_results(args, op_pass.torch(*inputs))
    actual = op_pass.get_comparable_results(args, candidate.run(*inputs))
    min_rtol = _NONSMOOTH_RTOL * args.is_nonsmooth + op_pass.get_min_rtol(args)
    try:
        assert_close(actual, expected, args.get_problem().dtype, min_rtol=min_rtol)
    except ValueError as error:
        return f"{_MISMATCH}: {error}"
    return _PASSED


def _describe_failure(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"does not compile or launch: {type(error).__name__}: {lines[-1]}"


def _reject_candidate(key: _ValidationKey, reason: str) -> None:
    _rejections[key] = reason
    if (key.pass_name, key.candidate) not in _warned:
        _warned.add((key.pass_name, key.candidate))
        warnings.warn(
            f"sublayers drops {key.candidate} for {key.pass_name} on the {key.gpu}, and runs the next "
            f"candidate. It {reason}. Please report this message, with the output of "
            "`python -m sublayers info` and `python -m sublayers check`.",
            stacklevel=2,
        )
