"""Reduces a boolean mask to *bounds*: for each tile of rows, `(start, end, is_noncontiguous)`.

`[start, end)` holds all unmasked columns, and `is_noncontiguous` tells whether it holds a masked element too.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .arguments import KernelArgs
from .tiling import get_strides, make_empty_mask_bounds, unexpand

BOUNDS_BLOCK = tl.constexpr(2048)  # mask elements per loop iteration


@triton.jit(do_not_specialize=["num_heads", "num_tiles", "num_rows", "num_cols"])
def rel_attention_mask_bounds_kernel(
    mask: tl.tensor,  # [B, H, num_rows, num_cols]
    bounds: tl.tensor,  # [B, H, num_tiles, 3]
    strides: tl.tuple, num_heads: tl.tensor, num_tiles: tl.tensor, num_rows: tl.tensor, num_cols: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    pid = tl.program_id(0).to(tl.int64)
    off_m = pid % num_tiles * BLOCK_M
    mask += (
        pid // num_tiles // num_heads * strides[0]
        + pid // num_tiles % num_heads * strides[1]
        + off_m * strides[2]
    )
    store_mask_bounds(
        bounds + 3 * pid, mask, strides[2], strides[3], num_rows - off_m, num_cols, BLOCK_M, BLOCK_N
    )


@triton.jit
def store_mask_bounds(
    bounds: tl.tensor, mask: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, num_rows: tl.tensor,
    num_cols: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Store the bounds of the first BLOCK_M rows of `mask`."""
    offs_m = tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
    starts = tl.zeros((BLOCK_M, BLOCK_N), tl.int32) + num_cols
    ends = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    count = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, num_cols, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[None, :]
        mask_ptrs = mask + offs_m * row_stride + offs_n.to(tl.int64) * column_stride
        is_unmasked = tl.load(mask_ptrs, (offs_m < num_rows) & (offs_n < num_cols), other=False)
        starts = tl.where(is_unmasked, tl.minimum(starts, offs_n), starts)
        ends = tl.where(is_unmasked, offs_n + 1, ends)
        count += is_unmasked.to(tl.int32)

    start_col, end_col = tl.min(starts), tl.max(ends)
    dense_count = tl.minimum(num_rows, BLOCK_M) * (end_col - start_col)
    tl.store(bounds, start_col)
    tl.store(bounds + 1, end_col)
    tl.store(bounds + 2, (tl.sum(count.to(tl.int64)) != dense_count).to(tl.int32))


def compute_attn_bounds(mask: Tensor | None, tile_rows: int) -> KernelArgs:
    """Return the kernel arguments `attn_bounds` and `bounds_strides`."""
    if mask is None:
        return {"attn_bounds": None, "bounds_strides": get_strides(None)}
    mask = unexpand(mask, 3)
    batch_size, num_heads, num_rows, num_cols = mask.shape
    bounds, block_m = make_empty_mask_bounds(mask, tile_rows), 1 if num_rows == 1 else tile_rows
    launch(
        rel_attention_mask_bounds_kernel,
        (batch_size * num_heads * bounds.shape[2],),
        mask.device,
        mask=mask,
        bounds=bounds,
        strides=get_strides(mask),
        num_heads=num_heads,
        num_tiles=bounds.shape[2],
        num_rows=num_rows,
        num_cols=num_cols,
        BLOCK_M=block_m,
        BLOCK_N=BOUNDS_BLOCK.value // block_m,
    )
    return {"attn_bounds": bounds, "bounds_strides": get_strides(bounds)}
