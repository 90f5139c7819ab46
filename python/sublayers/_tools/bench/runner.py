"""Checks each implementation of a case against the first, and then times it."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import config
from ..._runtime.dispatch import first_use_timing, selection, timing
from ..._runtime.dispatch.closeness import assert_close
from ..._runtime.hardware import get_gpu
from ..._runtime.launch.hooks import register_hook
from ..._testing.harness import make_grad_output
from ..._testing.opinfo import Arguments, get_float_tensors
from ..._testing.registry import OPINFOS
from .case import Case, SkipError, Workload
from .memory import is_out_of_memory, measure_peak_bytes
from .results import Row
from .roofline import compute_roofline

_MAX_HOST_BOUND_MS = 2.0  # a longer call hides the host's time


class BenchmarkEntry(NamedTuple):
    label: str
    implementation: str
    forced: dict[str, str]
    metadata: Row  # added to its row


def make_step(workload: Workload, direction: str) -> Callable[[], list[Tensor]]:
    """What is timed: it returns the output, and in training the gradients after it."""
    if direction == "forward":
        return torch.no_grad()(lambda: [workload.forward()])
    grad = make_grad_output(workload.forward())

    def run_training() -> list[Tensor]:
        output = workload.forward()
        return [output.detach(), *torch.autograd.grad(output, workload.leaves, grad)]

    return run_training


def make_entries(
    case: Case, direction: str, arguments: Arguments, candidates: bool
) -> Iterator[BenchmarkEntry]:
    """The case's implementations, and if `candidates`, sublayers with each candidate of each pass forced."""
    yield from (BenchmarkEntry(name, name, {}, {}) for name in case.implementations)
    if candidates and case.op in OPINFOS:
        opinfo = OPINFOS[case.op]
        args = opinfo.make_args({**arguments, **case.op_options})
        device, problem, is_training = args.device, args.get_problem(), direction == "train"
        variants = [is_training, *[sorted(get_float_tensors(args._asdict()))] * is_training]
        for op_pass, variant in zip(opinfo.op.passes, variants, strict=False):
            key = {"step": op_pass.name, "problem": _describe_problem(problem), "wanted": variant}
            ranked, _ = selection.rank_candidates(op_pass, problem, "auto", device, get_gpu(device))
            for rank, name in enumerate(option.name for option in ranked):
                metadata = {"candidate": name, "default": rank == 0, "key": key}
                label = f"sublayers[{op_pass.name}={name}]"
                yield BenchmarkEntry(label, "sublayers", {op_pass.name: name}, metadata)


def _describe_problem(problem: Any) -> Row:
    """As format 1 of the results holds it."""
    return json.loads(
        json.dumps(problem._asdict(), default=lambda dtype: "16 bits" if dtype.itemsize == 2 else str(dtype))
    )


def get_default_dtypes(case: Case, device: torch.device) -> tuple[torch.dtype, ...]:
    return case.dtypes or (case.sample.dtype if device.type == "cuda" else torch.float32,)


def remove_dropout(arguments: Arguments) -> Arguments:
    """Each implementation draws its own masks, so results are compared without dropout."""
    rates = [name for name, rate in arguments.items() if name.endswith("dropout_p") and rate]
    return arguments | dict.fromkeys(rates, 0.0) if rates else arguments


def measure_case(
    case: Case,
    device: torch.device,
    runs: int,
    only: Collection[str] = (),
    candidates: bool = False,
    dtype: torch.dtype | None = None,
    inspect: Callable[[Callable[[], object]], Row] | None = None,
) -> Iterator[Row]:
    """A row for each direction and entry: with metrics, or with "skipped" or "error" and a reason.

    `inspect` gets what was timed, and adds to its row.
    """
    dtype = dtype or get_default_dtypes(case, device)[0]
    names = {"op": case.op, "case": case.sample.name, "dtype": str(dtype).removeprefix("torch.")}
    failure: Row = {}
    with _record_failure(failure):
        arguments = case.sample.make_arguments(device, dtype)
    if failure:
        yield names | {"direction": case.directions[0], "implementation": "sublayers"} | failure
        return
    checked_arguments = remove_dropout(arguments)
    workload: Any
    step: Any
    for direction in case.directions:
        reference: tuple[str, list[Tensor]] | None = None
        for label, name, forced, metadata in make_entries(case, direction, arguments, candidates):
            is_selected = not only or name in only
            if not is_selected and (reference or name in case.bounds):
                continue
            row: Row = names | {"direction": direction, "implementation": label} | metadata
            with _record_failure(row), config.force_candidates(forced):
                workload = case.implementations[name](checked_arguments)
                step = make_step(workload, direction)
                if name not in case.bounds:
                    if reference:
                        assert_close(step(), reference[1], dtype, case.tolerance_scale, case.min_rtol)
                        row["checked_against"] = reference[0]
                    else:
                        reference = label, step()
                if is_selected:
                    if checked_arguments is not arguments:
                        workload = step = None
                        workload = case.implementations[name](arguments)
                        step = make_step(workload, direction)
                    row |= _measure_step(step, device, runs, lists_selections=label.startswith("sublayers"))
                    row |= inspect(step) if inspect else {}
                    if label == "sublayers" and case.has_roofline:
                        row |= compute_roofline(step, workload.leaves, workload.forward_bytes)
            workload = step = None  # or one implementation's tensors would stay allocated during the next
            if is_selected:
                yield row


def _measure_step(step: Callable[[], object], device: torch.device, runs: int, lists_selections: bool) -> Row:
    metrics: Row = timing.measure_time(step, device, runs)._asdict()
    if metrics["median_ms"] < _MAX_HOST_BOUND_MS:
        # Between CUDA events, the host's work overlaps with the flush of the cache.
        metrics["wall_ms"] = 1e3 * first_use_timing.measure_seconds(step, device, runs)
    events: list[selection.Selection] = []
    with register_hook(selection.Selection, events.append):
        metrics["peak_bytes"] = measure_peak_bytes(step, device)
    if lists_selections:
        distinct = dict.fromkeys((event.pass_name, event.candidate.name, event.reason) for event in events)
        metrics["selections"] = [
            dict(zip(("pass", "candidate", "reason"), each, strict=True)) for each in distinct
        ]
    return metrics


@contextlib.contextmanager
def _record_failure(row: Row) -> Iterator[None]:
    """One implementation's failure must not hide the others' results."""
    try:
        yield
    except SkipError as reason:
        row["skipped"] = str(reason)
    except Exception as error:
        if is_out_of_memory(error):
            row["skipped"] = "out of memory"
        else:
            row["error"] = f"{type(error).__name__}: {error}"[:1000]
