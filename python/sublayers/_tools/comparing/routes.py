"""Finds out, for each module, what one step really ran and why.

A hook on a module can itself switch fusion off, so none is set: an op belongs to the innermost module on the
Python stack, and its backward to the module that its autograd context was made under.
"""

import collections
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.autograd.function import FunctionCtx

from ..._core import choice, settings
from ...adapters import PatchReport
from ...adapters._watching import ORIGINAL, watching_calls

NO_OP = "no fused op of its own"
_NO_MODULE = "(outside the modules' own code)"
_OWNER = "_sublayers_module"  # on an autograd context


def trace_routes(model: nn.Module, report: PatchReport, run: Callable[[], object]) -> dict[str, str]:
    """Run one step of the patched `model`. The parts of a route are joined by " | "."""
    names = {id(module): name for name, module in model.named_modules()}
    calls: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    ops: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def on_call(module: nn.Module, outcome: str) -> None:
        calls[names.get(id(module), _NO_MODULE)][outcome] += 1

    def on_event(event: object) -> None:
        if isinstance(event, choice.Choice):
            ops[_owner(event.step, names)][f"{event.step} ran {event.candidate}: {event.reason}"] = None

    with watching_calls(model, on_call), settings.watching(on_event):
        run()

    routes = {}
    for name in (*names.values(), _NO_MODULE):
        if name in calls or name in ops:
            outcomes = calls.get(name, collections.Counter())
            is_original = all(outcome.startswith(ORIGINAL) for outcome in outcomes)
            steps = list(ops.get(name, ())) or ([] if is_original else [NO_OP])
            routes[name] = " | ".join([*_counted(outcomes), *steps])
        elif name in report.patched:
            routes[name] = _why_not_called(name, [*calls.keys() & ops.keys()])
        elif name in report.skipped:
            routes[name] = f"{ORIGINAL}patch skipped it: {report.skipped[name]}"
    return routes


def _counted(outcomes: dict[str, int]) -> list[str]:
    total = sum(outcomes.values())
    return [
        f"in {count} of {total} calls, {text}" if count < total else text for text, count in outcomes.items()
    ]


def _why_not_called(name: str, fused: list[str]) -> str:
    if around := [other for other in fused if name.startswith(f"{other}.")]:
        return f"not called itself: it is a part of {max(around, key=len)}, which is fused"
    return "not called: the step does not reach it, or only inside a compiled graph"


def _owner(step: str, names: dict[int, str]) -> str:
    context = None
    for variables in _variables_outward():
        if context is None:
            context = next(
                (value for value in variables.values() if issubclass(type(value), FunctionCtx)), None
            )
            if context is not None and step.endswith(".backward"):
                return getattr(context, _OWNER, _NO_MODULE)
        if (name := names.get(id(variables.get("self")))) is not None:
            if context is not None:
                setattr(context, _OWNER, name)
            return name
    return _NO_MODULE


def _variables_outward() -> Iterator[Mapping[str, Any]]:
    """Those of each frame that led to the event, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame.f_locals
        frame = frame.f_back
