"""`out[row] = source[row] @ weight[expert of row].T + bias[expert of row]`

A CTA computes one tile of one expert's rows. Used for the down projection and the input gradient. If
`weight` is None, it loads the matmul's result from `source`. Either way it adds `update`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..tiles import assume_aligned
from .configs import Tile
from .low_rank import add_low_rank, get_update_args
from .operands import ExpertWeight, LowRankUpdate, Routing, Rows
from .tiles import add_bias, get_row_pointers, get_tile_coordinates, launch_grouped, matmul_expert


@triton.jit(do_not_specialize=["first_expert", "num_experts", "num_m_tiles"])
def experts_project_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    low_rank: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    source_stride: tl.tensor,
    w_strides: tl.tuple,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_m_tiles: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    OUT_TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    TRANS_B: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    expert, off_m, m_max, pid_n = get_tile_coordinates(
        offsets, first_expert, num_experts, num_m_tiles, BLOCK_M, BLOCK_E
    )
    if off_m >= m_max:
        return
    offs_m, offs_n = off_m + tl.arange(0, BLOCK_M), pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < m_max, offs_n < assume_aligned(N, ALIGN)
    a_ptrs = get_row_pointers(source, source_stride, order, offs_m, mask_m, TOP_K, ALIGN)
    if weight is None:
        tile = tl.load(a_ptrs[:, None] + offs_n[None, :], mask_m[:, None] & mask_n[None, :], other=0.0)
    else:
        tile = matmul_expert(
            *(a_ptrs, mask_m, weight, w_strides, expert, first_expert, offs_n, mask_n, K),
            *(BLOCK_K, TRANS_B, PRECISION, ALIGN),
        )
    tile = add_low_rank(
        tile, low_rank, factor, expert, N, offs_m, mask_m, offs_n, mask_n, RANK, PRECISION, ALIGN
    )
    tile = add_bias(tile, bias, expert, N, offs_n, mask_n)
    out_ptrs = get_row_pointers(out, N, order, offs_m, mask_m, OUT_TOP_K, ALIGN)[:, None] + offs_n[None, :]
    tl.store(out_ptrs, tile.to(out.dtype.element_ty), mask_m[:, None] & mask_n[None, :])


def launch_project(
    tile: Tile,
    routing: Routing,
    source: Rows,
    weight: ExpertWeight | None,
    update: LowRankUpdate | None,
    bias: Tensor | None,
    out: Rows,
) -> None:
    """`out` is contiguous."""
    launch_grouped(
        experts_project_kernel,
        *(tile, routing, source, weight, out.width, tile.block_n),
        bias=None if bias is None else bias.contiguous(),
        out=out.matrix,
        **get_update_args(update),
        OUT_TOP_K=out.top_k,
    )
