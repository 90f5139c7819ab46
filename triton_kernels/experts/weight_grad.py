"""The gradients of the experts' weights and biases: `a^T b`, and column sums, over each expert's rows.

A CTA computes one tile of one expert's gradient, with that expert's rows as K. There are no atomics, and an
expert without rows gets zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import get_alignment, get_dot_precision, launch
from ..tiles import accumulate_matmul, assume_aligned
from .configs import Tile
from .operands import Routing, Rows
from .tiles import get_row_pointers

_BIAS_BLOCK_K, _BIAS_BLOCK_N = 64, 64
_MAX_ZERO_CTAS, _ZERO_BLOCK = 64, 4096


@triton.jit
def experts_weight_grad_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,  # [num_experts, M, N]
    order: tl.tensor,
    offsets: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    A_TOP_K: tl.constexpr,
    B_TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    expert, num_m_tiles, num_n_tiles = tl.program_id(1), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # Grouped ordering with GROUP_M = 8 shares operands in L2.
    first_tile_m = tl.program_id(0) // (8 * num_n_tiles) * 8
    pid_in_group = tl.program_id(0) % (8 * num_n_tiles)
    group_size_m = tl.minimum(num_m_tiles - first_tile_m, 8)
    offs_m = (first_tile_m + pid_in_group % group_size_m) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_in_group // group_size_m * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < assume_aligned(M, ALIGN), offs_n < assume_aligned(N, ALIGN)

    k_min, k_max = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for off_k in range(k_min, k_max, BLOCK_K):
        offs_k = off_k + tl.arange(0, BLOCK_K)
        mask_k = offs_k < k_max
        a_ptrs = get_row_pointers(a, a_stride, order, offs_k, mask_k, A_TOP_K, ALIGN)
        b_ptrs = get_row_pointers(b, b_stride, order, offs_k, mask_k, B_TOP_K, ALIGN)
        # Before sm_90, a gathered tile that is transposed after its load is not loaded asynchronously.
        acc = accumulate_matmul(
            acc,
            tl.load(a_ptrs[None, :] + offs_m[:, None], mask_k[None, :] & mask_m[:, None], other=0.0),
            tl.load(b_ptrs[:, None] + offs_n[None, :], mask_k[:, None] & mask_n[None, :], other=0.0),
            PRECISION,
        )
    # On sm_100 a loop's first MMA clears the accumulator, so an empty loop may leave it undefined.
    acc = tl.where(k_min < k_max, acc, 0.0)
    out += (expert.to(tl.int64) * M + offs_m[:, None]) * assume_aligned(N, ALIGN)
    tl.store(out + offs_n[None, :], acc.to(out.dtype.element_ty), mask_m[:, None] & mask_n[None, :])


@triton.jit
def experts_bias_grad_kernel(
    source: tl.tensor,
    expert_weight: tl.tensor,  # scales the rows, unless it is None
    out: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    stride: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    expert, offs_n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n, k_max = offs_n < assume_aligned(N, ALIGN), tl.load(offsets + expert + 1)
    acc = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for off_k in range(tl.load(offsets + expert), k_max, BLOCK_K):
        offs_k = off_k + tl.arange(0, BLOCK_K)
        mask_k = offs_k < k_max
        row_ptrs = get_row_pointers(source, stride, order, offs_k, mask_k, TOP_K, ALIGN)
        tile = tl.load(row_ptrs[:, None] + offs_n[None, :], mask_k[:, None] & mask_n[None, :], other=0.0)
        tile = tile.to(tl.float32)
        if expert_weight is not None:
            assignments = tl.load(order + offs_k, mask_k, other=0)
            tile *= tl.load(expert_weight + assignments, mask_k, other=0.0).to(tl.float32)[:, None]
        acc += tile
    tl.store(out + expert.to(tl.int64) * N + offs_n, tl.sum(acc, 0).to(out.dtype.element_ty), mask_n)


@triton.jit
def experts_zero_unused_kernel(
    out: tl.tensor, offsets: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    expert = tl.program_id(1)
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        for block_index in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            offs = tl.cast(block_index, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + expert.to(tl.int64) * size + offs, 0.0, offs < size)


def launch_weight_grad(tile: Tile, routing: Routing, a: Rows, b: Rows, out: Tensor) -> None:
    """`out` is contiguous."""
    num_experts, M, N = out.shape
    strides = a.matrix.stride(0), b.matrix.stride(0)
    launch(
        experts_weight_grad_kernel,
        (cdiv(M, tile.block_m) * cdiv(N, tile.block_n), num_experts),
        out.device,
        a=a.matrix,
        b=b.matrix,
        out=out,
        order=routing.order,
        offsets=routing.offsets,
        a_stride=strides[0],
        b_stride=strides[1],
        M=M,
        N=N,
        A_TOP_K=a.top_k,
        B_TOP_K=b.top_k,
        PRECISION=get_dot_precision(a.matrix.dtype),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        ALIGN=get_alignment(M, N, *strides),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def launch_zero_unused(routing: Routing, out: Tensor) -> None:
    """Zero the gradient of each expert without rows. `out` is contiguous."""
    num_experts, M, N = out.shape
    grid = min(cdiv(M * N, _ZERO_BLOCK), _MAX_ZERO_CTAS), num_experts
    arguments = {"out": out, "offsets": routing.offsets, "size": M * N}
    launch(experts_zero_unused_kernel, grid, out.device, **arguments, BLOCK=_ZERO_BLOCK)


def launch_bias_grad(routing: Routing, source: Rows, expert_weight: Tensor | None, out: Tensor) -> None:
    (num_experts, N), stride = out.shape, source.matrix.stride(0)
    launch(
        experts_bias_grad_kernel,
        (cdiv(N, _BIAS_BLOCK_N), num_experts),
        out.device,
        source=source.matrix,
        expert_weight=None if expert_weight is None else expert_weight.contiguous(),
        out=out,
        order=routing.order,
        offsets=routing.offsets,
        stride=stride,
        N=N,
        TOP_K=source.top_k,
        BLOCK_K=_BIAS_BLOCK_K,
        BLOCK_N=_BIAS_BLOCK_N,
        ALIGN=get_alignment(N, stride),
    )
