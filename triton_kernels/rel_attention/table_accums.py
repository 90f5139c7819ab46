"""Atomic additions to `arguments.TableAccums`."""

import triton
import triton.language as tl

from .matmul import matmul
from .rows import HeadOffsets, atomic_add_rows, get_packed_rows, get_tile_width, pad_head_dim
from .scores import round_operand

PAD_ROWS = tl.constexpr(192)  # exceeds how far a 128 x 64 tile that uses any table row extends past the table


@triton.jit
def get_accum_offset(
    copy_idx: tl.tensor, num_heads: tl.tensor, head: HeadOffsets, pad_rows: tl.tensor
) -> tl.tensor:
    """The accumulator row that holds row 0 of the head's table."""
    return (copy_idx * num_heads + head.head_idx) * (head.table_length + 2 * pad_rows) + pad_rows


@triton.jit
def accumulate_rows(
    accum: tl.tensor, offset: tl.tensor, row: tl.tensor, tile: tl.tensor, D: tl.constexpr
) -> None:
    atomic_add_rows(get_packed_rows(accum, offset, D), row, tile, D)


@triton.jit
def accumulate_table_grad(
    accum: tl.tensor, offset: tl.tensor, row: tl.tensor, ds_unshifted: tl.tensor, rhs: tl.tensor,
    D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Add `ds_unshifted.T @ rhs`."""
    if PRECISION == "bf16x6":  # the last matmul's shape decides how Triton divides all of them among warps
        gradient = matmul(ds_unshifted.T, rhs, None, PRECISION)
    else:  # as the left operand, `ds_unshifted` would be loaded into registers
        gradient = matmul(rhs.T, ds_unshifted, None, PRECISION).T
    accumulate_rows(accum, offset, row, gradient, D)


@triton.jit
def accumulate_row(
    accum: tl.tensor, row: tl.tensor, weights: tl.tensor, tile: tl.tensor, D: tl.constexpr
) -> None:
    """Adds `weights @ tile`."""
    offs_d, total = tl.arange(0, get_tile_width(D)), tl.sum(weights[:, None] * tile.to(tl.float32), 0)
    tl.atomic_add(accum + row * pad_head_dim(D) + offs_d, total, offs_d < D, sem="relaxed")


@triton.jit
def sum_columns(tile: tl.tensor, weights: tl.tensor, accum: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Add `weights @ tile` to each of the 16 rows of `accum`, with a matmul that reuses `tile`'s layout."""
    repeated = tl.broadcast_to(round_operand(weights, tile.dtype, PRECISION)[None, :], (16, tile.shape[0]))
    return matmul(repeated, tile, accum, PRECISION)


@triton.jit
def accumulate_scalars(accum: tl.tensor, row: tl.tensor, repeated: tl.tensor) -> None:
    """`repeated` comes from `sum_columns`."""
    tl.atomic_add(accum + row + tl.arange(0, repeated.shape[1]), tl.max(repeated, 0), sem="relaxed")
