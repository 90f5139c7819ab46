"""Casts as autocast does, each trainable weight once for a whole `torch.autocast` block.

Autocast keeps its own casts out of an extension's reach. Ours hang on an empty tensor that only autocast's
cache refers to, and so they go exactly when its own do.
"""

import threading
import weakref

import torch
from torch import Tensor

from .. import compat


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]]):
    """(id of a weight, dtype, grad mode) -> (the weight, its version, its cast)"""


class _Thread(threading.local):
    casts: weakref.ref[_Casts] | None = None


_thread = _Thread()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor._base is None
    if not is_weight or tensor.is_inference() or not torch.is_autocast_cache_enabled():
        return tensor.to(dtype)
    casts = None if _thread.casts is None else _thread.casts()
    if casts is None:
        casts = _new_casts(tensor.device)
    key = id(tensor), dtype, torch.is_grad_enabled()
    entry = casts.get(key)
    if entry is None or entry[1] != tensor._version:
        entry = casts[key] = tensor, tensor._version, tensor.to(dtype)
    return entry[2]


def _new_casts(device: torch.device) -> _Casts:
    casts = _Casts()
    with (
        compat.disable_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),  # so that the anchor's cast refers to it
    ):
        anchor = torch.empty((0, 0), dtype=torch.float32, device=device, requires_grad=True)
        anchor.casts = casts  # type: ignore[attr-defined]
        if compat.has_saved_tensor_hooks():  # a checkpoint would count what the product saves
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                torch.mm(anchor, anchor)
        else:
            torch.mm(anchor, anchor)
    _thread.casts = weakref.ref(casts)
    return casts
