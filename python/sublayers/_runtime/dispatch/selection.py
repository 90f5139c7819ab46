"""Selects the candidate of a pass, and runs it for the first time."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .. import config
from ..args import Problem
from ..config import BackendConfig
from ..hardware import Gpu, get_gpu, is_capturing
from ..launch import plan_cache
from . import autotuning, backends, disk_cache, first_use_timing, validation
from .candidates import (
    KERNEL_DTYPES,
    Candidate,
    OpPass,
    PassInputs,
    Priority,
    RunCandidate,
    UnsupportedProblemError,
)


class Selection(NamedTuple):
    """Hooks receive this after every run of a pass."""

    pass_name: str
    candidate: Candidate
    reason: str
    is_cacheable: bool = True  # if false, the next call selects again


class _Order(NamedTuple):
    """The candidates of a problem, in the order in which they are tried."""

    candidates: tuple[Candidate, ...]
    reason: str
    is_final: bool = True  # if false, it may differ at the next call


# All the lengths of a problem share an entry, so a new length selects nothing.
_orders: dict[Hashable, _Order] = {}
# For a backward pass whose forward ran behind the dispatcher, which returns only tensors.
_last_forward_backends: dict[tuple[OpPass, str, Problem, torch.device], str] = {}


def select_and_run(
    op_pass: OpPass,
    backend_config: BackendConfig,
    inputs: PassInputs,
    forward_backend: str = "",
    make_warm_call: first_use_timing.MakeWarmCall | None = None,
    run: RunCandidate | None = None,
) -> tuple[Selection, Any]:
    run = run or (lambda candidate: candidate.run(*inputs))
    problem, device, backend = inputs.args.get_problem(), inputs.args.device, backend_config.backend
    if forced_name := dict(config.current.forced_candidates).get(op_pass.name):
        candidates, _ = rank_candidates(op_pass, problem, backend, device, get_gpu(device))
        if (forced := _find_candidate(forced_name, candidates)) is None:
            message = f"{forced_name} is not a candidate of {op_pass.name} for this problem"
            raise UnsupportedProblemError(message)
        return Selection(op_pass.name, forced, "forced by name"), run(forced)
    if op_pass.forward is not None and not forward_backend:
        forward_backend = _last_forward_backends.get((op_pass.forward, backend, problem, device), "")

    settings = backend_config, config.current, torch.are_deterministic_algorithms_enabled()
    key = op_pass, settings, problem, inputs.variant, device, forward_backend
    if (order := _orders.get(key)) is None:
        order = _make_order(op_pass, backend_config, inputs, forward_backend, make_warm_call)
        if order.is_final:
            _orders[key] = order
    if op_pass.torch_synchronizes and order.candidates[0].name == "torch" and order.candidates[1:]:
        order = _avoid_synchronization(order, device)
    selection, results = _run_first_valid(op_pass, order, backend == "auto", problem, inputs, run)
    if op_pass.forward is None and inputs.variant:  # only a pass that saves has a backward
        _last_forward_backends[op_pass, backend, problem, device] = selection.candidate.backend
    return selection, results


def _make_order(
    op_pass: OpPass,
    backend_config: BackendConfig,
    inputs: PassInputs,
    forward_backend: str,
    make_warm_call: first_use_timing.MakeWarmCall | None,
) -> _Order:
    """The built-in order, with the stored or newly measured fastest candidate moved to the front."""
    (backend, autotune), problem, device = backend_config, inputs.args.get_problem(), inputs.args.device
    candidates, reason = rank_candidates(op_pass, problem, backend, device, get_gpu(device))
    if forward_backend:
        candidates = tuple(
            each for each in candidates if op_pass.is_compatible(each.backend, forward_backend)
        )
    is_reproducible = torch.are_deterministic_algorithms_enabled() or not config.current.measures
    if len(candidates) == 1 or (is_reproducible and not autotune):
        return _Order(candidates, reason)

    key = autotuning.TuningKey(
        op_pass.name, backend, problem, inputs.variant, get_gpu(device).name, candidates[0].name
    )
    is_stored, is_final = _find_candidate(disk_cache.load_field(key, "fastest"), candidates) is not None, True
    if autotune and not (is_stored and disk_cache.load_field(key, "reason") == autotuning.AUTOTUNED):
        if is_final := autotuning.tune_pass(key, candidates, op_pass, inputs):
            _orders.clear()  # so that calls outside `autotune` use the result too
            plan_cache.clear()
    elif not is_stored and backend == "auto" and make_warm_call is not None:
        is_final = first_use_timing.time_default(key, candidates, op_pass, inputs, make_warm_call)

    if (fastest := _find_candidate(disk_cache.load_field(key, "fastest"), candidates)) is not None:
        candidates = fastest, *(each for each in candidates if each is not fastest)
        reason = disk_cache.load_field(key, "reason") or reason
    return _Order(candidates, reason, is_final)


def _avoid_synchronization(order: _Order, device: torch.device) -> _Order:
    """Moves PyTorch to the end during graph capture. Any later call may be captured, so none is cached."""
    (pytorch, *kernels), reason = order.candidates, "PyTorch's candidate would synchronize in a CUDA graph"
    return (
        _Order((*kernels, pytorch), reason, False) if is_capturing(device) else order._replace(is_final=False)
    )


def _run_first_valid(
    op_pass: OpPass, order: _Order, validates: bool, problem: Problem, inputs: PassInputs, run: RunCandidate
) -> tuple[Selection, Any]:
    candidates, reason, is_cacheable = order
    for candidate in candidates:
        if candidate.name == "torch" or not validates or not validation.is_enabled():
            break
        try:
            results = validation.run_validated(op_pass, candidate, problem, inputs, run)
        except validation.CandidateRejectedError as error:
            reason = str(error)
        except validation.ValidationUnavailableError as error:
            candidate, reason, is_cacheable = Candidate("torch", op_pass.torch), str(error), False
            break
        else:
            return Selection(op_pass.name, candidate, reason, is_cacheable), results
    return Selection(op_pass.name, candidate, reason, is_cacheable), run(candidate)


def rank_candidates(
    op_pass: OpPass, problem: Problem, backend: str, device: torch.device, gpu: Gpu
) -> tuple[tuple[Candidate, ...], str]:
    """The candidates that `backend` allows, the default first, and the reason for that default."""
    return _rank_candidates(op_pass, problem, backend, device, gpu, config.current.simulated_backends)


@functools.lru_cache(maxsize=4096)
def _rank_candidates(
    op_pass: OpPass,
    problem: Problem,
    backend: str,
    device: torch.device,
    gpu: Gpu,
    simulated: tuple[str, ...],
) -> tuple[tuple[Candidate, ...], str]:
    pytorch = Candidate("torch", op_pass.torch, Priority.PYTORCH, uses_library=True)
    if backend == "torch":
        return (pytorch,), "forced"
    if backend != "auto":
        try:
            return _sort_by_priority(_get_kernel_candidates(op_pass, problem, backend, device, gpu)), "forced"
        except UnsupportedProblemError as error:
            message = f"the {backend!r} backend cannot run {op_pass.name}: {error}"
            raise UnsupportedProblemError(message) from None
    if device.type != "cuda" and not simulated:
        return (pytorch,), "the tensors are not on a GPU"

    candidates, limits = [pytorch], []
    for name in op_pass.kernels:
        try:
            if device.type == "cuda" or name in simulated:
                candidates += _get_kernel_candidates(op_pass, problem, name, device, gpu)
        except UnsupportedProblemError as error:
            limits.append(f"{name}: {error}")
    return _sort_by_priority(candidates), "; ".join([f"the default on sm_{gpu.arch}", *limits])


def _get_kernel_candidates(
    op_pass: OpPass, problem: Problem, backend: str, device: torch.device, gpu: Gpu
) -> list[Candidate]:
    if backend not in op_pass.kernels:
        raise UnsupportedProblemError("it has no kernel for this op")
    if reason := backends.get_unsupported_reason(backend, device):
        raise UnsupportedProblemError(reason)
    if problem.dtype not in KERNEL_DTYPES:
        raise UnsupportedProblemError(f"the kernels take float16, bfloat16 and float32, got {problem.dtype}")
    return list(op_pass.kernels[backend](problem, gpu))


def _sort_by_priority(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: -candidate.priority))


def _find_candidate(name: str | None, candidates: Sequence[Candidate]) -> Candidate | None:
    return next((candidate for candidate in candidates if candidate.name == name), None)
