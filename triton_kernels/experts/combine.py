"""Permutations between tokens and rows. Each token gathers and sums its rows in float32, without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import get_alignment, launch
from ..tiles import assume_aligned
from .operands import Routing, Rows
from .tiles import get_row_pointers

_COMBINE_BLOCK_M, _GATHER_BLOCK_M, _BLOCK_N = 8, 16, 256
_ROUTER_BLOCK_M, _ROUTER_BLOCK_N = 64, 64


@triton.jit(do_not_specialize=["num_rows"])
def experts_gather_kernel(
    source: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    num_rows: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    num_n_tiles = tl.cdiv(N, BLOCK_N)
    offs_m = tl.program_id(0) // num_n_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) % num_n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < num_rows)[:, None] & (offs_n < assume_aligned(N, ALIGN))
    row_ptrs = get_row_pointers(source, stride, order, offs_m, offs_m < num_rows, TOP_K, ALIGN)
    tile = tl.load(row_ptrs[:, None] + offs_n, mask)
    tl.store(out + offs_m.to(tl.int64)[:, None] * assume_aligned(N, ALIGN) + offs_n, tile, mask)


@triton.jit(do_not_specialize=["M"])
def experts_combine_kernel(
    source: tl.tensor,
    expert_weight: tl.tensor,  # None for an unweighted sum
    position: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    num_n_tiles, stride = tl.cdiv(N, BLOCK_N), assume_aligned(N, ALIGN)
    offs_m = tl.program_id(0) // num_n_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(0) % num_n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.range(TOP_K, loop_unroll_factor=4):
        assignment = offs_m.to(tl.int64) * TOP_K + k
        row = tl.load(position + assignment, offs_m < M, other=-1)
        row_ptrs = source + row.to(tl.int64) * stride
        tile = tl.load(row_ptrs + offs_n, (row >= 0) & (offs_n < stride), other=0.0).to(tl.float32)
        if expert_weight is not None:
            tile *= tl.load(expert_weight + assignment, row >= 0, other=0.0).to(tl.float32)
        acc += tile
    out_ptrs = out + offs_m.to(tl.int64) * stride + offs_n
    tl.store(out_ptrs, acc.to(out.dtype.element_ty), (offs_m < M) & (offs_n < stride))


@triton.jit(do_not_specialize=["num_rows", "num_partials"])
def experts_router_grad_kernel(
    partials: tl.tensor,  # [num_partials, num_rows]
    position: tl.tensor,
    grad: tl.tensor,
    bias: tl.tensor,  # None, and `index` too, without `b_down`
    index: tl.tensor,
    out: tl.tensor,
    grad_stride: tl.tensor,
    num_rows: tl.tensor,
    num_partials: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """`grad[token] . (the expert's output)`, from its partial sums over the hidden axis and the bias term."""
    assignment = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.load(position + assignment, assignment < num_rows, other=-1)
    acc, partial_ptrs = tl.zeros((BLOCK_M,), tl.float32), partials + row
    for _ in range(num_partials):
        acc += tl.load(partial_ptrs, row >= 0, other=0.0)
        partial_ptrs += num_rows
    if bias is not None:
        expert = tl.load(index + assignment, row >= 0, other=0).to(tl.int64)
        bias_ptrs = bias + expert[:, None] * assume_aligned(N, ALIGN)
        grad_ptrs = grad + (assignment // TOP_K).to(tl.int64)[:, None] * assume_aligned(grad_stride, ALIGN)
        acc_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for n_tile in range(tl.cdiv(N, BLOCK_N)):
            offs_n = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            mask = (row >= 0)[:, None] & (offs_n < assume_aligned(N, ALIGN))
            bias_tile = tl.load(bias_ptrs + offs_n, mask, other=0.0).to(tl.float32)
            acc_bias += tl.load(grad_ptrs + offs_n, mask, other=0.0).to(tl.float32) * bias_tile
        acc += tl.sum(acc_bias, 1)
    tl.store(out + assignment, acc.to(out.dtype.element_ty), assignment < num_rows)


def launch_gather(routing: Routing, source: Rows, out: Tensor) -> None:
    """For matmuls that cannot gather in their loads."""
    (num_rows, N), stride = out.shape, source.matrix.stride(0)
    launch(
        experts_gather_kernel,
        (cdiv(num_rows, _GATHER_BLOCK_M) * cdiv(N, _BLOCK_N),),
        out.device,
        source=source.matrix,
        order=routing.order,
        out=out,
        stride=stride,
        num_rows=num_rows,
        N=N,
        TOP_K=source.top_k,
        BLOCK_M=_GATHER_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        ALIGN=get_alignment(N, stride),
    )


def launch_combine(routing: Routing, source: Tensor, expert_weight: Tensor | None, out: Tensor) -> None:
    """`source` and `out` are contiguous."""
    M, N = out.shape
    launch(
        experts_combine_kernel,
        (cdiv(M, _COMBINE_BLOCK_M) * cdiv(N, _BLOCK_N),),
        out.device,
        source=source,
        expert_weight=None if expert_weight is None else expert_weight.contiguous(),
        position=routing.position,
        out=out,
        M=M,
        N=N,
        TOP_K=routing.position.shape[1],
        BLOCK_M=_COMBINE_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        ALIGN=get_alignment(N),
    )


def launch_router_grad(
    routing: Routing, partials: Tensor, grad: Tensor, bias: Tensor | None, index: Tensor, out: Tensor
) -> None:
    launch(
        experts_router_grad_kernel,
        (cdiv(routing.num_rows, _ROUTER_BLOCK_M),),
        out.device,
        partials=partials,
        position=routing.position,
        grad=None if bias is None else grad,
        bias=None if bias is None else bias.contiguous(),
        index=None if bias is None else index.contiguous(),
        out=out,
        grad_stride=grad.stride(0),
        num_rows=routing.num_rows,
        num_partials=partials.shape[0],
        N=grad.shape[1],
        TOP_K=routing.position.shape[1],
        BLOCK_M=_ROUTER_BLOCK_M,
        BLOCK_N=_ROUTER_BLOCK_N,
        ALIGN=get_alignment(grad.shape[1], grad.stride(0)),
    )
