"""The exact key of a call, and the bounded cache of what is decided for each key. Neither holds a tensor."""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, get_autocast_dtype, is_autocast_enabled, is_grad_enabled
from torch.nn import Parameter

from .. import config
from ..compat import get_fp32_precision, is_any_autocast_enabled

MAX_ENTRIES = 2048

_SCALARS = frozenset((bool, int, float, str, type(None)))
_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
get_entry = _entries.get  # for a warm call, to which `get_or_make` would add a frame
# The passes whose newest plan has run twice. `dispatch/plan.py` captures their next plan at its first run.
recurring_passes: set[Hashable] = set()


class _Entry(Protocol):
    @property
    def device(self) -> torch.device: ...


def clear() -> None:
    _entries.clear()
    recurring_passes.clear()


def get_or_make[Entry: _Entry | None](key: Hashable | None, make: Callable[..., Entry], *args: Any) -> Entry:
    """The entry under `key`, or else `make(*args)`, which is stored unless it or `key` is None."""
    if (cached := _entries.get(key)) is not None:
        return cached
    entry = make(*args)
    # A key holds the autocast state of the CPU and of CUDA, so it is exact only on those.
    if key is not None and entry is not None and entry.device.type in ("cpu", "cuda"):
        _entries[key] = entry
        if len(_entries) > MAX_ENTRIES:
            _entries.popitem(last=False)  # the oldest: tracking each use would cost more than a new plan
    return entry


def make_key(owner: Hashable, arguments: Iterable[Any]) -> Hashable | None:
    """Everything that validation or a plan may depend on, or None if a kernel cannot read a tensor."""
    may_autocast = is_any_autocast_enabled()  # faster than the test of one device
    key: list[Any] = [
        owner,
        config.current,
        is_grad_enabled(),
        may_autocast and is_autocast_enabled("cuda") and get_autocast_dtype("cuda"),
        may_autocast and is_autocast_enabled("cpu") and get_autocast_dtype("cpu"),
        get_fp32_precision("cuda", "matmul"),
        torch.are_deterministic_algorithms_enabled(),
    ]
    for value in arguments:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind is Parameter or kind is Tensor:
            try:
                address = value.data_ptr()
                # Meta tensors, and zeros without memory, have no address. Nor need an empty one.
                if (not address and (value.is_meta or value.numel())) or value.is_neg():
                    return None
                key.append(
                    (
                        value.shape,
                        value.stride(),
                        value.dtype,
                        value.device,
                        value.requires_grad,
                        address & 15,
                    )
                )
            except RuntimeError:  # sparse, nested or wrapped
                return None
        elif kind in _SCALARS:
            key.append((kind, value))  # True, 1 and 1.0 are equal, but not equally valid
        elif (kind is tuple or kind is list) and _SCALARS.issuperset(map(type, value)):
            key.append((tuple, *value, *map(type, value)))
        else:
            return None
    return tuple(key)
