"""Makes an activation checkpoint's replay repeat the decisions of its forward pass.

Hooks, modes and `use_backend` select between paths that save different tensors and draw different dropout
masks, and any of them may change before backward. So each call of a module or an op in a checkpoint appends
its decisions to a log, and the n-th call of the same module or op in a replay reads the n-th entry.

The log is an attribute of PyTorch's object for that checkpoint. It is freed with the autograd graph, and is
reachable from any backward thread. A compiled graph runs no Python, so its guards log the checks that it was
traced with, and in a replay they select a graph that was traced with the same results.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from .. import compat, config

type Decisions = dict[Hashable, Any]

_LOG_ATTRIBUTE = "_sublayers_call_log"


class _ThreadState(threading.local):
    # A separate flag, since Dynamo would guard on the keys of `decisions`.
    is_active = False
    decisions: Decisions | None = None  # of the innermost module call
    seed_count = 0  # dropout seeds that ops have drawn on this thread


state = _ThreadState()
_live_checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()  # those with a log


class _CallLog:
    """The decisions of one checkpoint's calls, by module or op and in call order. It holds no tensor."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, list[Decisions]] = {}
        self.compiled_checks: dict[int, dict[str, set[bool]]] = {}  # by the ID of their subject, and name
        self._read_counts: collections.Counter[Hashable] = collections.Counter()

    def read_next(self, key: Hashable, replay_id: Hashable) -> Decisions | None:
        """None for a call that the forward pass did not log."""
        calls, index = self.calls.get(key, ()), self._read_counts[key, replay_id]
        self._read_counts[key, replay_id] = index + 1
        return calls[index] if index < len(calls) else None


def _get_log(checkpoint: Any) -> _CallLog:
    if (log := getattr(checkpoint, _LOG_ATTRIBUTE, None)) is None:
        setattr(checkpoint, _LOG_ATTRIBUTE, log := _CallLog())
        _live_checkpoints.add(checkpoint)
    return log


def find_checkpoints_of(module: object) -> list[Any]:
    """The checkpoints that have called `module` and whose autograd graph is still alive."""
    return [
        checkpoint
        for checkpoint in _live_checkpoints
        if weakref.ref(module) in (log := _get_log(checkpoint)).calls or id(module) in log.compiled_checks
    ]


def _log_call(owner: object) -> Decisions | None:
    """The decisions of this call of `owner`: empty unless it is replayed, and None outside a checkpoint."""
    key, decisions = weakref.ref(owner), None
    in_forward, replayed, replay_id = compat.find_checkpoints()
    if (log := getattr(replayed, _LOG_ATTRIBUTE, None)) is not None:
        decisions = log.read_next(key, replay_id)
    if decisions is None:
        if not in_forward:
            return None
        decisions = {}
    for checkpoint in in_forward:  # Nested checkpoints each replay the call.
        _get_log(checkpoint).calls.setdefault(key, []).append(decisions)
    return decisions


def repeat_config(function: type) -> config.GlobalConfig:
    """The configuration for this call of an op's Function: in a replay, that of the forward pass."""
    decisions = _log_call(function)
    return config.current if decisions is None else decisions.setdefault("config", config.current)


def repeat_decision[T](name: str, value: T, subject: object = None) -> T:
    """The first `value` given for `name` and `subject` in this module call, or in the call that it replays.

    Outside a checkpoint that is `value` itself. A warm path tests `state.is_active` first to skip the call.
    """
    if is_dynamo_compiling() or state.decisions is None:
        return value
    return state.decisions.setdefault((name, id(subject)), value)


def repeat_check(name: str, value: bool, subject: object = None) -> bool:
    """`repeat_decision` for a `value` that only `subject` and global state decide, also when compiled."""
    if is_dynamo_compiling():
        return evaluate_in_guard(value, repeat_compiled_check, subject, name, value)
    return value if state.decisions is None else state.decisions.setdefault((name, id(subject)), value)


def repeat_when_compiled[F: Callable[..., bool]](check: F) -> F:
    """Applies `repeat_check` to `check(subject)` in compiled graphs, at no cost to an eager call."""
    name, undecorated = check.__name__, FunctionType(check.__code__, check.__globals__)
    return compat.trace_as(lambda subject: repeat_check(name, undecorated(subject), subject))(check)


def evaluate_in_guard(default: bool, function: Callable[..., bool], subject: object, *constants: Any) -> bool:
    """`compat.evaluate_with_guard`, or `default` for a graph that no replay can disagree with."""
    may_train = torch.is_grad_enabled() or getattr(subject, "training", False) or _is_traced_in_checkpoint()
    if not may_train or compat.is_exporting():
        return default
    result = compat.evaluate_with_guard(function, subject, *constants)
    return default if result is None else result


@compat.assume_constant_result
def _is_traced_in_checkpoint() -> bool:
    return compat.may_be_in_checkpoint()


def repeat_compiled_check(subject: object, name: str, value: bool) -> bool:
    """Log `value`, or in a replay return the logged one, unless it varied within the forward pass."""
    if not compat.may_be_in_checkpoint():
        return value
    in_forward, replayed, _ = compat.find_checkpoints()
    log = getattr(replayed, _LOG_ATTRIBUTE, None)
    if log is not None and len(values := log.compiled_checks.get(id(subject), {}).get(name, ())) == 1:
        (value,) = values
    for checkpoint in in_forward:
        _get_log(checkpoint).compiled_checks.setdefault(id(subject), {}).setdefault(name, set()).add(value)
    return value


def is_fused_replay() -> bool:
    """Whether this module call replays one that was fused, and so must not fall back to the original."""
    return not is_dynamo_compiling() and state.decisions is not None and "is_fused" in state.decisions


def run_module_call(module: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, with the decisions that it takes logged or repeated for `module`.

    If it returned NotImplemented in the forward pass, so does the replay, without calling it.
    """
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    decisions = _log_call(module)
    if decisions is not None and "is_declined" in decisions:
        return NotImplemented
    outer_decisions, initial_seed_count = state.decisions, state.seed_count
    state.decisions, state.is_active = decisions, decisions is not None
    try:
        output = function(*args, **kwargs)
    finally:
        state.decisions, state.is_active = outer_decisions, outer_decisions is not None
    if decisions is None:
        return output

    seed_count = state.seed_count - initial_seed_count
    if "seed_count" not in decisions:
        decisions |= {
            "seed_count": seed_count,
            "is_declined" if output is NotImplemented else "is_fused": True,
        }
    elif seed_count != decisions["seed_count"]:
        raise RuntimeError(
            f"sublayers drew {decisions['seed_count']} dropout masks in the forward pass of a checkpointed "
            f"{type(module).__name__} and {seed_count} in its replay, so the gradients would be wrong: do "
            "not change its children, dropout rates or training mode before the backward pass"
        )
    return output


def log_decisions[F: Callable[..., Any]](forward: F) -> F:
    """Decorates a function of a module and its inputs, so that a checkpoint's replay takes the same path."""

    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compat.may_be_in_checkpoint() and not is_dynamo_compiling():
            return run_module_call(module, forward, module, *args, **kwargs)
        return forward(module, *args, **kwargs)

    # torch.compile limits recompilations per code object, so classes must not share one.
    copy = FunctionType(wrapper.__code__.replace(), globals(), closure=wrapper.__closure__)
    return cast(F, functools.wraps(forward)(copy))
