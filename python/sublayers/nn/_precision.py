"""Whether a feed-forward's projections allow FP8, which reads their weights and never calls them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.fp8 import precision as fp8
from .._ops.fp8.api import try_fp8_linear
from .._runtime import config
from .._runtime.autograd.checkpointing import repeat_decision
from .._runtime.launch import hooks
from ._bypass import get_linear_parameters, has_hooks


class FP8FallbackEvent(NamedTuple):
    """Tells hooks that a module's children or input keep a call out of FP8."""

    reason: str


def warn_fp8_not_applied(reason: str) -> None:
    """Warn once in a process, or raise if a backend is forced."""
    if not torch.compiler.is_compiling() and hooks.registered:
        hooks.notify_hooks(FP8FallbackEvent(reason))
    fp8.warn_not_applied(reason, repeat_decision("backend", config.current.backend))


def find_fp8_restriction(bases: Sequence[Any]) -> str | None:
    """Why one of `bases` has to be called, or None if all are unmodified linear layers."""
    for base in bases:
        if get_linear_parameters(base) is not None:
            continue
        cls = type(base)
        if cls is not torch.nn.Linear:
            return f"a projection is a {cls.__module__}.{cls.__name__}, and not an nn.Linear"
        if has_hooks(base):
            return "a projection has a hook, which FP8 would bypass"
        return f"a projection has a quantised or sharded weight, a {type(base.weight).__name__}"
    return None


def get_ffn_sizes(bases: Sequence[Any]) -> tuple[int, int, int]:
    """The input, hidden and output sizes of linear layers, of which the last is the down projection."""
    out_features, hidden_features = bases[-1].weight.shape
    return bases[0].weight.shape[1], hidden_features, out_features


def apply_bases(bases: Sequence[Any], x: Tensor, precision: str | None) -> list[Tensor]:
    """The output of each of one or two layers. In FP8 they share one quantisation of `x`."""
    if precision is not None:
        outputs = try_fp8_linear(x, *[tensor for base in bases for tensor in (base.weight, base.bias)])
        if outputs is not None:  # Otherwise a tensor is invalid, and the layer raises its own error.
            return [outputs] if len(bases) == 1 else list(outputs)
    return [base(x) for base in bases]
