"""The mask description that an encoder passes to its layers instead of a dense mask."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._ops.common.band import Band, Chunk, Window
from ...._runtime.compat import BASE_TENSOR_TYPES
from ...fingerprints.verification import GuardedReplacement
from .packing import Packing

# The keyword that carries a `MaskSpec` through an encoder that also uses its own mask argument.
MASK_KWARG = "sublayers_mask_spec"


class MaskSpec(NamedTuple):
    """The keys that each query attends to, as arguments of `rel_attention`.

    It is a named tuple so that Accelerate and FSDP move its tensors with a layer's other arguments.

    Attributes:
        has_key: Broadcasts to `[B, H, Lq]`. A query for which it is False gets the mean of all values.
            If it is None, a fully masked query gets the op's zeros.
        packing: The layers receive packed tokens, and each attends to its own sample. No other field is set.
    """

    key_mask: Tensor | None = None
    causal: bool = False
    chunk: Chunk | None = None
    attn_mask: Tensor | None = None
    window: Window | None = None
    query_mask: Tensor | None = None
    has_key: Tensor | None = None
    packing: Packing | None = None

    def add_mean_fallback(self, query_length: int) -> Self:
        """Set `has_key`, for an original that masks with a finite number such as `finfo.min`.

        That number absorbs the scores, so the softmax of a fully masked row is uniform over all keys.
        An `attn_mask` must include the other masks, and a `query_mask` must equal `key_mask`.
        """
        assert self.window is None
        if self.attn_mask is not None:
            return self._replace(has_key=self.attn_mask.any(-1))
        if self.key_mask is None:
            return self
        if self.query_mask is not None:
            has_key = self.query_mask
        elif self.chunk is not None:
            has_key = has_key_in_chunks(self.key_mask, *self.chunk)
        elif self.causal:
            has_key = self.key_mask.cumsum(1)[:, self.key_mask.shape[1] - query_length :] > 0
        else:
            has_key = self.key_mask.any(1, keepdim=True)
        return self._replace(has_key=has_key[:, None])

    def to_dense(self, query_length: int, key_length: int, device: torch.device) -> Tensor:
        """The equivalent 4D boolean mask."""
        keys = torch.arange(key_length, device=device)
        band = Band.from_options(self.causal, self.window, self.chunk)
        mask = band.make_mask(keys[key_length - query_length :, None], keys)[None, None]
        if self.key_mask is not None:
            mask = mask & self.key_mask[:, None, None]
        if self.query_mask is not None:
            mask = mask & self.query_mask[:, None, :, None]
        return mask if self.attn_mask is None else mask & self.attn_mask


def has_key_in_chunks(mask: Tensor, size: int, left_chunks: int | None) -> Tensor:
    """`[B, L]`: whether each query has an unmasked key in chunked self-attention."""
    length = mask.shape[1]
    chunks, prefix_sums = torch.arange(length, device=mask.device) // size, F.pad(mask.cumsum(1), (1, 0))
    starts = chunks * 0 if left_chunks is None else ((chunks - left_chunks) * size).clamp(min=0)
    return prefix_sums[:, starts] < prefix_sums[:, ((chunks + 1) * size).clamp(max=length)]


class GuardedAttention(GuardedReplacement):
    """The replacement for a layer that accepts a `MaskSpec`, which its original forward does not.

    Its encoder has checked all guards by then, and a checkpoint's replay must take the same path.
    """

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, MaskSpec):
                return self.inner.compute(module, *args, **kwargs)  # type: ignore[attr-defined]
        return GuardedReplacement.run(self, module, *args, **kwargs)


def is_padding_mask(mask: Any, batch: int, length: int) -> bool:
    """Whether `mask` is None, or has one value for each token."""
    return mask is None or (type(mask) in BASE_TENSOR_TYPES and tuple(mask.shape) == (batch, length))


def is_dense_mask(mask: Any, shape: tuple[int, int, int, int]) -> bool:
    """Whether `mask` is 4D, and broadcasts to `shape`, `[B, H, Lq, Lk]`."""
    if type(mask) not in BASE_TENSOR_TYPES or mask.ndim != 4:
        return False
    return all(size == 1 or size == full_size for size, full_size in zip(mask.shape, shape, strict=True))


def to_bool_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else mask.to(x.device, torch.bool)
