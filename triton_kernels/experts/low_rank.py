"""A LoRA adapter in the grouped matmuls: its second product is one more step of their accumulators."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import launch
from ..tiles import assume_aligned
from .configs import Tile
from .operands import LowRankUpdate, Routing

_MIN_BLOCK_R, _MAX_BLOCK_R = 16, 64  # of the products whose result has the rank as an axis
_SCALE_BLOCK = 1024


@triton.jit
def add_low_rank(
    tile: tl.tensor,
    rows: tl.tensor,  # the tensors of a `LowRankUpdate`
    factor: tl.tensor,
    expert: tl.tensor,
    N: tl.tensor,
    offs_m: tl.tensor,
    mask_m: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    RANK: tl.constexpr,  # 0 without an update
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """`tile + rows[offs_m] @ factor[expert][:, offs_n]`"""
    if RANK > 0:
        offs_r, stride = tl.arange(0, 16), tl.cast(assume_aligned(N, ALIGN), tl.int64)
        row_ptrs = rows + offs_m.to(tl.int64)[:, None] * RANK + offs_r[None, :]
        factor_ptrs = factor + (expert * RANK + offs_r[:, None]) * stride + offs_n[None, :]
        tile = tile.to(tl.float32)
        for off_r in range(0, RANK, 16):  # the shortest step, since the accumulator leaves few registers
            mask_r = offs_r < assume_aligned(RANK - off_r, 8)
            row_tile = tl.load(row_ptrs + off_r, mask_m[:, None] & mask_r[None, :], other=0.0)
            factor_tile = tl.load(factor_ptrs + off_r * stride, mask_r[:, None] & mask_n[None, :], other=0.0)
            tile = tl.dot(row_tile, factor_tile, tile, input_precision=PRECISION)
    return tile


@triton.jit(do_not_specialize=["num_rows"])
def experts_scale_rows_kernel(
    rows: tl.tensor,
    expert_weight: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offs_m = offs // RANK
    mask = offs_m < num_rows
    scale = tl.load(expert_weight + tl.load(order + offs_m, mask, other=0), mask).to(tl.float32)
    tl.store(out + offs, (tl.load(rows + offs, mask).to(tl.float32) * scale).to(out.dtype.element_ty), mask)


def launch_scale_rows(routing: Routing, rows: Tensor, expert_weight: Tensor, out: Tensor) -> None:
    """`rows` and `out` are contiguous."""
    launch(
        experts_scale_rows_kernel,
        (cdiv(rows.numel(), _SCALE_BLOCK),),
        out.device,
        rows=rows,
        expert_weight=expert_weight.contiguous(),
        order=routing.order,
        out=out,
        num_rows=routing.num_rows,
        RANK=rows.shape[1],
        BLOCK=_SCALE_BLOCK,
    )


def get_update_args(update: LowRankUpdate | None) -> dict[str, Any]:
    """The kernel arguments for `add_low_rank`."""
    if update is None:
        return {"low_rank": None, "factor": None, "RANK": 0}
    return {"low_rank": update.rows, "factor": update.factor, "RANK": update.rows.shape[1]}


def get_project_tile(tile: Tile, rank: int) -> Tile:
    """For a product with `rank` columns. It is memory-bound, so small tiles fill the GPU."""
    return Tile(min(tile.block_m, 64), _get_block_r(rank), tile.block_k, 4, 4)


def get_gradient_tile(rank: int, itemsize: int) -> Tile:
    """For a weight gradient with `rank` rows."""
    return Tile(_get_block_r(rank), 128, 64 // itemsize, 4, 5)


def _get_block_r(rank: int) -> int:
    return min(max(triton.next_power_of_2(rank), _MIN_BLOCK_R), _MAX_BLOCK_R)
