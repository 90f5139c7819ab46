"""Whether a feed-forward's children may be called again in backward, and on chunks of the tokens."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._runtime import compat
from .._runtime.autograd.checkpointing import repeat_check
from ._bypass import has_hooks

_TOKENWISE_CLASSES = nn.Dropout, nn.Identity, nn.ModuleDict, nn.ModuleList, nn.Sequential
_TOKENWISE_NAME = re.compile("Linear|RMSNorm|LayerNorm$|Conv1D$")  # transformers' Conv1D is a linear layer.

EAGER_FALLBACK_REASON = "a tracer, forward-mode AD, a function mode or a replaced PyTorch function is active"

_issued_warnings: set[str] = set()  # Python's own registry is reset by every change of a warning filter.


class Restriction(NamedTuple):
    """Why chunking is unsafe, and whether recomputing all tokens at once is still safe."""

    reason: str
    can_recompute: bool


def find_restriction(children: Sequence[tuple[str, Any]]) -> Restriction | None:
    """The strictest restriction by `children`, which are (path, module), or by their descendants."""
    strictest = None
    for path, child in children:
        if not isinstance(child, nn.Module):
            return Restriction(f"{path} is not a module, and may have state", False)
        for name, module in child.named_modules(prefix=path):
            restriction = _get_restriction(name, module)
            if restriction is not None and not restriction.can_recompute:
                return restriction
            strictest = restriction if strictest is None else strictest
    return strictest


def _get_restriction(name: str, module: nn.Module) -> Restriction | None:
    state = module.__dict__
    if isinstance(module, nn.ParameterDict | nn.ParameterList):  # They override `__call__`, to raise.
        return None
    if is_fsdp_class(type(module)):
        # Ranks with different token counts would issue different numbers of collectives, and hang.
        return Restriction(f"FSDP wraps {name} by itself, and would gather it for each chunk", True)
    if has_hooks(module) and not repeat_check("has_only_device_hook", _has_only_device_hook(module), module):
        return Restriction(f"{name} has a hook, which would run again on parts of the input", False)
    if state.get("merged_adapters") and state.get("_disable_adapters"):
        return Restriction(f"this call unmerges the adapters of {name}", False)
    if "_dora_cache" in state and torch.compiler.is_compiling():
        return Restriction("DoRA clears a cache on each call, which a compiled checkpoint forbids", False)
    if isinstance(module, nn.LayerNorm) and len(module.normalized_shape) > 1:
        return Restriction(f"{name} normalises over several dimensions", True)
    if _is_tokenwise_class(type(module)) or "in_features" in state:
        return None
    if state["_buffers"]:
        return Restriction(f"{name} has buffers, which each call may update", False)
    return Restriction(f"{name} is not known to act on each token alone", True)


def _has_only_device_hook(module: nn.Module) -> bool:
    """Accelerate's `device_map` replaces the forward with one that only moves tensors."""
    state = module.__dict__
    return type(state.get("_hf_hook")).__name__ == "AlignDevicesHook" and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or compat.has_global_module_hooks()
    )


@compat.assume_constant_result
def is_fsdp_class(cls: type) -> bool:
    return any(base.__module__.startswith("torch.distributed.fsdp.") for base in cls.__mro__)


@compat.assume_constant_result
def _is_tokenwise_class(cls: type) -> bool:
    """peft's layers act on each token alone if their base layer does."""
    return (
        cls in _TOKENWISE_CLASSES
        or cls.__module__.startswith("peft.")
        or _TOKENWISE_NAME.search(cls.__name__) is not None
    )


@compat.assume_constant_result  # Dynamo then warns while it traces, without a graph break.
def warn_not_applied(chunk_tokens: int | None, reason: str, is_recomputed: bool = False) -> None:
    """Warn, once in a process, that `chunk_tokens` is dropped, or `recompute` if that is None."""
    option = "recompute=True" if chunk_tokens is None else f"chunk_tokens={chunk_tokens}"
    message = f"sublayers does not apply {option} to a feed-forward, since {reason}"
    if is_recomputed:
        message += ". It recomputes all tokens at once instead"
    if message not in _issued_warnings:
        _issued_warnings.add(message)
        warnings.warn(message, stacklevel=2)
