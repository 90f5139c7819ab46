"""Loads and stores tiles of whole rows of `[B, H, length, D]` tensors. A tile's width is a power of two."""

from typing import NamedTuple

import triton
import triton.language as tl

ROW_ALIGNMENT = 16  # in elements


@triton.constexpr_function
def pad_head_dim(size: int) -> int:
    """The row size that a main loop reads: see `Rows`."""
    return -(-size // 16) * 16  # ROW_ALIGNMENT


@triton.constexpr_function
def get_tile_width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


class HeadOffsets(NamedTuple):
    batch_idx: tl.tensor
    head_idx: tl.tensor
    q_offset: tl.tensor  # the index of the head's first query among all B * H * Lq
    k_offset: tl.tensor
    table_length: tl.tensor
    table_offset: tl.tensor


@triton.jit
def get_head_offsets(
    index: tl.tensor, num_heads: tl.tensor, query_length: tl.tensor, key_length: tl.tensor,
    table_length: tl.tensor, table_offset: tl.tensor,
) -> HeadOffsets:  # fmt: skip
    """`index` is in `[0, B * H)`. The offsets are int64, since strides multiply them."""
    batch_idx, head_idx = split_batch_head(index, num_heads)
    index_i64 = index.to(tl.int64)
    return HeadOffsets(
        batch_idx, head_idx, index_i64 * query_length, index_i64 * key_length, table_length, table_offset
    )


class Rows(NamedTuple):
    """One head's rows for a main loop: dense, aligned to 16 elements, and zero up to `pad_head_dim(D)`."""

    start: tl.tensor
    stride: tl.tensor  # small enough for 32-bit offsets within a tile


@triton.jit
def get_head_rows(tensor: tl.tensor, strides: tl.tuple, batch_idx: tl.tensor, head_idx: tl.tensor) -> Rows:
    return Rows(tensor + batch_idx * strides[0] + head_idx * strides[1], strides[2])


@triton.jit
def get_packed_rows(tensor: tl.tensor, first_row: tl.tensor, D: tl.constexpr) -> Rows:
    """Rows of a contiguous scratch buffer."""
    return Rows(tensor + first_row * pad_head_dim(D), tl.full((), pad_head_dim(D), tl.int32))


@triton.jit
def load_rows(rows: Rows, start: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Load the rows from `start` on, and zeros where `mask` is False."""
    pointers, in_bounds = _get_row_pointers(rows, start, mask, D)
    return tl.load(pointers, in_bounds, other=0.0)


@triton.jit
def load_clamped_rows(
    rows: Rows, start: tl.tensor, length: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load the rows from `start` on, with each index clamped to `[0, length)`."""
    clamped = tl.minimum(tl.maximum(start, 0), length - 1)
    offsets = tl.minimum(tl.maximum(start + tl.arange(0, BLOCK), 0), length - 1) - clamped
    offs_d = tl.arange(0, get_tile_width(D))[None, :]
    pointers = (
        rows.start + tl.cast(clamped, tl.int64) * rows.stride + (offsets[:, None] * rows.stride + offs_d)
    )
    return tl.load(pointers, offs_d < pad_head_dim(D), other=0.0)


@triton.jit
def store_rows(rows: Rows, start: tl.tensor, mask: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    pointers, in_bounds = _get_row_pointers(rows, start, mask, D)
    tl.store(pointers, tile, in_bounds)


@triton.jit
def atomic_add_rows(rows: Rows, start: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    pointers, in_bounds = _get_row_pointers(rows, start, tl.full((tile.shape[0],), True, tl.int1), D)
    tl.atomic_add(pointers, tile, in_bounds, sem="relaxed")


@triton.jit
def make_range_mask(start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """True for those of the BLOCK indices from `start`, which may be negative, that are in `[0, end)`."""
    indices = tl.arange(0, BLOCK)  # split in two terms, as in `_get_row_pointers`
    return ((start + indices % 16) + indices // 16 * 16).to(tl.uint32) < end.to(tl.uint32)


@triton.jit
def _get_row_pointers(
    rows: Rows, start: tl.tensor, mask: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offs_d = tl.arange(0, get_tile_width(D))[None, :]
    # A block moves 2 KB at a time, so a thread's rows are ROW_STEP apart. As its first address plus
    # constants, their addresses take two registers in all rather than two each.
    ROW_STEP: tl.constexpr = 2048 * 8 // rows.start.dtype.element_ty.primitive_bitwidth // get_tile_width(D)
    indices = tl.arange(0, mask.shape[0])[:, None]
    pointers = (
        rows.start + tl.cast(start, tl.int64) * rows.stride + (indices % ROW_STEP * rows.stride + offs_d)
    )
    in_bounds = mask[:, None]
    if pad_head_dim(D) < get_tile_width(D):
        in_bounds &= offs_d < pad_head_dim(D)
    return pointers + indices // ROW_STEP * ROW_STEP * rows.stride, in_bounds


# Outside the main loops a tensor may have any strides. `offsets` is (batch_idx, head_idx, first row).


@triton.jit
def load_strided(
    tensor: tl.tensor, strides: tl.tuple, offsets: tl.tuple, mask: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    pointers, in_bounds = _get_strided_pointers(tensor, strides, offsets, mask, D)
    return tl.load(pointers, in_bounds, other=0.0).to(tl.float32)


@triton.jit
def store_strided(
    tensor: tl.tensor, strides: tl.tuple, offsets: tl.tuple, mask: tl.tensor, tile: tl.tensor,
    D: tl.constexpr,
) -> None:  # fmt: skip
    pointers, in_bounds = _get_strided_pointers(tensor, strides, offsets, mask, D)
    tl.store(pointers, tile.to(tensor.dtype.element_ty), in_bounds)


@triton.jit
def _get_strided_pointers(
    tensor: tl.tensor, strides: tl.tuple, offsets: tl.tuple, mask: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = (offsets[2] + tl.arange(0, mask.shape[0])[:, None]).to(tl.int64)
    offs_d = tl.arange(0, get_tile_width(D))[None, :]
    start = tensor + offsets[0] * strides[0] + offsets[1] * strides[1]
    return start + rows * strides[2] + offs_d.to(tl.int64) * strides[3], mask[:, None] & (offs_d < D)


@triton.jit
def load_vector(vectors: tl.tensor, head_idx: tl.tensor, offs_d: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """From a contiguous `[H, D]`, or zeros if that is None."""
    vector = tl.zeros(offs_d.shape, tl.float32)
    if vectors is not None:
        vector = tl.load(vectors + head_idx * D + offs_d, offs_d < D, other=0.0).to(tl.float32)
    return vector


@triton.jit
def split_batch_head(index: tl.tensor, num_heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In 64 bits, since strides multiply them."""
    return (index // num_heads).to(tl.int64), (index % num_heads).to(tl.int64)
