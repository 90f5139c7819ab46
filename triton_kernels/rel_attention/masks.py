"""The range of tiles that a block visits, which of them are full blocks, and the mask of the others.

`causal`, `window` and `chunk` leave each query an interval of keys whose bounds are nondecreasing in the
query, and each key such an interval of queries. `mask_bounds.py` reduces boolean masks to intervals.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Inputs, Strides
from .rows import HeadOffsets, make_range_mask
from .scores import make_warp_uniform


class Band(NamedTuple):
    """As `_ops.common.band.Band`, but an unbounded side is as wide as the sequences."""

    start: tl.tensor  # 0, or the offset of a packed sequence; then the next two fields are its end offset
    query_length: tl.tensor
    key_length: tl.tensor
    left: tl.tensor
    right: tl.tensor
    chunk_size: tl.tensor  # None, and `left_chunks` too, without chunks
    left_chunks: tl.tensor


class BlockRange(NamedTuple):
    """The main loop covers `[block_min, block_max)`. Tiles within `[full_min, full_max)` are full blocks.

    A full block needs no mask. Unlike flash-attention's `n_block_min`, these count tokens rather than tiles.
    """

    block_min: tl.tensor
    block_max: tl.tensor
    full_min: tl.tensor
    full_max: tl.tensor


@triton.jit
def get_key_interval(band: Band, query_idx: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    position = query_idx + band.key_length - band.query_length
    start = tl.maximum(position - band.left, band.start)
    end = tl.minimum(position + band.right + 1, band.key_length)
    if band.chunk_size is not None:
        chunk_start = _get_chunk_start(band, position)  # wrong for a negative position, which is fully masked
        start = tl.maximum(start, chunk_start - band.left_chunks * band.chunk_size)
        end = tl.where(position < 0, 0, tl.minimum(end, chunk_start + band.chunk_size))
    return start, end


@triton.jit
def get_query_interval(band: Band, key_idx: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start, end = key_idx - band.right, key_idx + band.left + 1
    if band.chunk_size is not None:
        chunk_start = _get_chunk_start(band, key_idx)
        start = tl.maximum(start, chunk_start)
        end = tl.minimum(end, chunk_start + (band.left_chunks + 1) * band.chunk_size)
    offset = band.key_length - band.query_length
    return tl.maximum(start - offset, band.start), tl.minimum(end - offset, band.query_length)


@triton.jit
def _get_chunk_start(band: Band, position: tl.tensor) -> tl.tensor:
    return band.start + (position - band.start) // band.chunk_size * band.chunk_size


@triton.jit
def get_key_range(
    inputs: Inputs, head: HeadOffsets, band: Band, off_m: tl.tensor, BLOCK_M: tl.constexpr
) -> BlockRange:
    start, full_max = get_key_interval(band, off_m)
    full_min, end = get_key_interval(band, tl.minimum(off_m + BLOCK_M, band.query_length) - 1)
    blocks = BlockRange(start, end, full_min, full_max)
    if inputs.key_mask is not None:
        blocks = intersect_bounds(blocks, inputs.key_bounds + 3 * head.batch_idx)
    return blocks


@triton.jit
def get_query_range(
    inputs: Inputs, head: HeadOffsets, band: Band, off_n: tl.tensor, BLOCK_N: tl.constexpr
) -> BlockRange:
    """Masked and out-of-bounds keys are ignored, since their results are discarded.

    Masked queries need no mask here, since their `lse` is infinite.
    """
    key_end = tl.minimum(off_n + BLOCK_N, band.key_length)
    if inputs.key_mask is not None:
        bounds = inputs.key_bounds + 3 * head.batch_idx
        off_n, key_end = tl.maximum(off_n, tl.load(bounds)), tl.minimum(key_end, tl.load(bounds + 1))
    start, full_max = get_query_interval(band, off_n)
    full_min, end = get_query_interval(band, key_end - 1)
    if inputs.query_bounds is not None:
        bounds = inputs.query_bounds + 3 * head.batch_idx
        start, end = tl.maximum(start, tl.load(bounds)), tl.minimum(end, tl.load(bounds + 1))
    return clear_range_unless(BlockRange(start, end, full_min, full_max), off_n < key_end)


@triton.jit
def clear_range_unless(blocks: BlockRange, condition: tl.tensor) -> BlockRange:
    return BlockRange(
        blocks.block_min, tl.where(condition, blocks.block_max, 0), blocks.full_min, blocks.full_max
    )


@triton.jit
def load_query_mask(
    inputs: Inputs, head: HeadOffsets, band: Band, off_m: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    mask = make_range_mask(off_m, band.query_length, BLOCK_M)
    if inputs.query_mask is not None:
        mask_ptrs = inputs.query_mask + head.batch_idx * band.query_length + off_m + tl.arange(0, BLOCK_M)
        mask &= _load_mask(mask_ptrs, mask, False)
    return mask


@triton.jit
def _load_mask(mask_ptrs: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    """Load through a one-element `tl.max`, which hides the element width from layout inference.

    If Triton traces a matmul operand back to a byte load, even through a load's mask, it uses 8-bit layouts.
    That costs shuffles in each iteration, and a second copy of `q` in shared memory.
    """
    return tl.max(tl.load(mask_ptrs, mask, other=OTHER).to(tl.int32)[:, None], 1) != 0


@triton.jit
def reduce_any(mask: tl.tensor) -> tl.tensor:
    return make_warp_uniform(tl.max(mask.to(tl.int32))) != 0


@triton.jit
def intersect_bounds(blocks: BlockRange, bounds: tl.tensor) -> BlockRange:
    start, end, is_noncontiguous = tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + 2)
    full_max = tl.where(is_noncontiguous != 0, 0, tl.minimum(blocks.full_max, end))
    block_min, block_max = tl.maximum(blocks.block_min, start), tl.minimum(blocks.block_max, end)
    return BlockRange(block_min, block_max, tl.maximum(blocks.full_min, start), full_max)


@triton.jit
def intersect_attn_bounds(
    blocks: BlockRange, head: HeadOffsets, bounds: tl.tensor, strides: tl.tuple, tile_idx: tl.tensor
) -> BlockRange:
    if bounds is not None:
        blocks = intersect_bounds(
            blocks,
            bounds + head.batch_idx * strides[0] + head.head_idx * strides[1] + tile_idx * strides[2],
        )
    return blocks


@triton.jit
def get_split_range(
    blocks: BlockRange, split_idx: tl.tensor, num_splits: tl.tensor, BLOCK_N: tl.constexpr
) -> BlockRange:
    """One of `num_splits` subranges, each a multiple of BLOCK_N long. It may be empty."""
    length = tl.cdiv(tl.maximum(blocks.block_max - blocks.block_min, 0), num_splits * BLOCK_N) * BLOCK_N
    start = blocks.block_min + split_idx * length
    end = tl.maximum(tl.minimum(blocks.block_max, start + length), start)
    return BlockRange(start, end, blocks.full_min, blocks.full_max)


@triton.jit
def needs_mask(blocks: BlockRange, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return (start < blocks.full_min) | (start + BLOCK_N > blocks.full_max)


@triton.jit
def is_key_mask_noncontiguous(inputs: Inputs, head: HeadOffsets) -> tl.tensor:
    is_noncontiguous = tl.full((), False, tl.int1)
    if inputs.key_mask is not None:
        is_noncontiguous = tl.load(inputs.key_bounds + 3 * head.batch_idx + 2) != 0
    return is_noncontiguous


@triton.jit
def load_key_mask(
    inputs: Inputs, head: HeadOffsets, band: Band, off_n: tl.tensor, end: tl.tensor,
    is_noncontiguous: tl.tensor, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """True for the unmasked keys before `end`. `key_mask` is read only if `is_noncontiguous`."""
    mask = make_range_mask(off_n, end, BLOCK_N)
    if inputs.key_mask is not None:
        mask_ptrs = inputs.key_mask + head.batch_idx * band.key_length + off_n + tl.arange(0, BLOCK_N)
        mask &= _load_mask(mask_ptrs, mask & is_noncontiguous, True)
    return mask


@triton.jit
def apply_mask(
    scores: tl.tensor, inputs: Inputs, strides: Strides, head: HeadOffsets, band: Band, off_m: tl.tensor,
    off_n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    BLOCK_N: tl.constexpr = scores.shape[1]
    offs_m = off_m + tl.arange(0, scores.shape[0])[:, None]
    start, end = get_key_interval(band, offs_m)
    mask = _make_interval_mask(start - off_n, end - off_n, BLOCK_N)
    if inputs.key_mask is not None:
        mask &= load_key_mask(inputs, head, band, off_n, band.key_length, True, BLOCK_N)[None, :]
    if inputs.attn_mask is not None:
        mask &= _load_attn_mask(inputs, strides, head, band, offs_m, off_n + tl.arange(0, BLOCK_N)[None, :])
    return tl.where(mask, scores, float("-inf"))


@triton.jit
def apply_mask_transposed(
    scores: tl.tensor, inputs: Inputs, strides: Strides, head: HeadOffsets, band: Band, off_m: tl.tensor,
    off_n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """For a tile with a row for each key, within the range of `get_query_range`."""
    BLOCK_N: tl.constexpr = scores.shape[0]
    offs_n = off_n + tl.arange(0, BLOCK_N)[:, None]
    start, end = get_query_interval(band, offs_n)
    mask = _make_interval_mask(start - off_m, end - off_m, BLOCK_N)
    if inputs.attn_mask is not None:
        mask &= _load_attn_mask(inputs, strides, head, band, off_m + tl.arange(0, BLOCK_N)[None, :], offs_n)
    return tl.where(mask, scores, float("-inf"))


@triton.jit
def _make_interval_mask(start: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """One unsigned comparison each. A thread's columns differ by constant multiples of 8."""
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    distance = (offs_n % 8 - start) + offs_n // 8 * 8
    return distance.to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)


@triton.jit
def _load_attn_mask(
    inputs: Inputs, strides: Strides, head: HeadOffsets, band: Band, offs_m: tl.tensor, offs_n: tl.tensor
) -> tl.tensor:
    mask_strides = strides.attn_mask
    mask_ptrs = inputs.attn_mask + head.batch_idx * mask_strides[0] + head.head_idx * mask_strides[1]
    in_bounds = (offs_m < band.query_length) & (offs_n < band.key_length)
    # The `where` stops these addresses, two registers each, from being hoisted out of the main loop.
    mask_ptrs += (
        tl.where(in_bounds, offs_m, 0).to(tl.int64) * mask_strides[2]
        + tl.where(in_bounds, offs_n, 0).to(tl.int64) * mask_strides[3]
    )
    return tl.load(mask_ptrs)
