"""The launch logic that the Triton and the CUDA backends share. Imports no Triton."""

import torch
from torch import Tensor

from ..._ops.common.band import Band
from ..._runtime.hardware import get_gpu
from ..._runtime.sizes import cdiv, round_up
from .operands import Attention

MAX_SPLITS = 64


def get_num_splits(attention: Attention, block_m: int, block_n: int, min_steps: int) -> int:
    """The number of blocks among which each tile of `block_m` queries splits its keys, to occupy all SMs.

    A block runs at least `min_steps` iterations of `block_n` keys, to amortize its prologue and the combine.
    """
    if attention.cu_seqlens is not None:
        return 1
    batch_size, num_heads, query_length, _ = attention.q.shape
    num_steps = cdiv(min(attention.k.shape[2], attention.num_distances + block_m), block_n)
    max_splits = (
        2 * get_gpu(attention.q.device).num_sms // (batch_size * num_heads * cdiv(query_length, block_m))
    )
    return max(min(max_splits, num_steps // min_steps, MAX_SPLITS), 1)


def count_tiles(attention: Attention, length: int, block: int) -> int:
    """The tiles of one head. For packed sequences an upper bound, since their lengths are on the device."""
    if attention.num_sequences is None:
        return cdiv(length, block)
    return length // block + attention.num_sequences + 2


def get_bounded_band(attention: Attention) -> Band:
    """The band with each side limited to the sequence length, so that it fits int32."""
    query_length, key_length = attention.q.shape[2], attention.k.shape[2]
    left, right, chunk_size, left_chunks = attention.band
    if chunk_size is not None:
        chunk_size = min(chunk_size, key_length)
        left_chunks = _clamp_bound(left_chunks, key_length // chunk_size)
    return Band(_clamp_bound(left, key_length), _clamp_bound(right, query_length), chunk_size, left_chunks)


def make_empty_mask_bounds(mask: Tensor, tile_rows: int) -> Tensor:
    """`(start, end, is_noncontiguous)` for each tile of rows: see `mask_bounds.py`."""
    batch_size, num_heads, num_rows, _ = mask.shape
    return mask.new_empty((batch_size, num_heads, cdiv(num_rows, tile_rows), 3), dtype=torch.int32)


def get_strides(tensor: Tensor | None) -> tuple[int, ...]:
    """Zero along an axis of length 1, which then broadcasts, and does not count against alignment."""
    if tensor is None:
        return 0, 0, 0, 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple([stride if size > 1 else 0 for size, stride in axes])


def get_batch_and_heads(table: Tensor | None) -> tuple[int, int]:
    return (0, 0) if table is None else (table.shape[0], table.shape[1])


def has_aligned_rows(tensor: Tensor, multiple: int, max_stride: int) -> bool:
    """Whether the rows are dense, 16-byte aligned, and a multiple of `multiple` elements long."""
    *outer, inner = get_strides(tensor)
    is_aligned = all(count % multiple == 0 for count in (*outer, tensor.shape[3]))
    return is_aligned and inner == 1 and outer[2] <= max_stride and tensor.data_ptr() % 16 == 0


def make_padded_copy(tensor: Tensor, multiple: int) -> Tensor:
    """A copy with aligned, zero-padded rows. Its cost is linear; the loads it speeds up are quadratic."""
    distinct, size = unexpand(tensor, 2), tensor.shape[3]
    copy = distinct.new_zeros((*distinct.shape[:3], round_up(size, multiple)))
    copy[..., :size].copy_(distinct)
    return copy


def unexpand(tensor: Tensor, num_axes: int | None = None) -> Tensor:
    """A view with size 1 along each axis of stride 0, or only along those among the first `num_axes`."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride()[:num_axes])]


def _clamp_bound(bound: int | None, limit: int) -> int:
    return limit if bound is None else min(bound, limit)
