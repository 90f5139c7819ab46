"""The grouped matmul: tile scheduling over the experts' rows, the main loop, and the launcher."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from ..._ops.common.quantization import get_logical_shape
from ..._runtime.sizes import cdiv
from ..launch import get_alignment, get_dot_precision, launch
from ..tiles import assume_aligned
from .configs import Tile, count_scratch_chunks
from .dequantize import launch_dequantize, load_packed_tile, make_packed_args
from .operands import ExpertWeight, Routing, Rows, is_transposed


@triton.jit
def _get_first_tile(offset: tl.tensor, expert: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The index of an expert's first M tile. Between experts, both terms grow by at least the tile count.

    So tiles are indexed without a table, for any BLOCK_M. The remaining indices are unused.
    """
    return tl.minimum(offset, offset // BLOCK_M + expert)


@triton.jit
def get_tile_coordinates(
    offsets: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_m_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the CTA's expert, its first row `off_m`, the end `m_max` of that expert's rows, and `pid_n`.

    An unused CTA has `off_m >= m_max`. Grouped ordering with GROUP_M = 8 shares operands in L2. Unless
    `first_expert` is None, the launch covers only the experts from there up to `num_experts`.
    """
    ctas_per_group = 8 * (tl.num_programs(0) // num_m_tiles)
    first_tile_m, pid_in_group = tl.program_id(0) // ctas_per_group * 8, tl.program_id(0) % ctas_per_group
    group_size_m = tl.minimum(num_m_tiles - first_tile_m, 8)
    pid_m = first_tile_m + pid_in_group % group_size_m
    if first_expert is not None:
        pid_m += _get_first_tile(tl.load(offsets + first_expert), first_expert, BLOCK_M)

    offs_e = tl.arange(0, BLOCK_E)
    first_tiles = _get_first_tile(tl.load(offsets + offs_e, offs_e < num_experts, other=0), offs_e, BLOCK_M)
    expert = tl.sum(((first_tiles <= pid_m) & (offs_e < num_experts)).to(tl.int32)) - 1
    offset, m_max = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    off_m = offset + (pid_m - _get_first_tile(offset, expert, BLOCK_M)) * BLOCK_M
    return expert, off_m, m_max, pid_in_group // group_size_m


@triton.jit
def get_row_pointers(
    matrix: tl.tensor,
    stride: tl.tensor,
    order: tl.tensor,
    offs_m: tl.tensor,
    mask_m: tl.tensor,
    TOP_K: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows `offs_m` of `Rows(matrix, TOP_K)`."""
    if TOP_K is not None:
        offs_m = (tl.load(order + offs_m, mask_m, other=0).to(tl.uint32) // TOP_K).to(tl.int32)
    return matrix + offs_m.to(tl.int64) * assume_aligned(stride, ALIGN)


@triton.jit
def matmul_expert(
    a_ptrs: tl.tensor,
    mask_m: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    expert: tl.tensor,
    first_expert: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    TRANS_B: tl.constexpr,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The rows at `a_ptrs` times `weight[expert - first_expert, offs_n].T`; see `get_weight_args`.

    For a packed weight with TRANS_B, `offs_n` must be consecutive.
    """
    offs_k = tl.arange(0, BLOCK_K)
    a_tile_ptrs = a_ptrs[:, None] + offs_k[None, :]
    BLOCK_N: tl.constexpr = offs_n.shape[0]
    IS_PACKED: tl.constexpr = not isinstance(weight, tl.tensor)
    if first_expert is not None:
        expert -= first_expert
    if not IS_PACKED:
        stride = tl.cast(assume_aligned(strides[1], ALIGN), tl.int64)
        weight += expert.to(tl.int64) * assume_aligned(strides[0], ALIGN)
        if TRANS_B:
            b_tile_ptrs = weight + offs_k[:, None] * stride + offs_n[None, :]
        else:
            b_tile_ptrs = weight + offs_n[None, :] * stride + offs_k[:, None]
    elif TRANS_B:
        off_n = assume_aligned(tl.min(offs_n), BLOCK_N)
    acc = tl.zeros((mask_m.shape[0], BLOCK_N), tl.float32)
    for k_tile in range(tl.cdiv(K, BLOCK_K)):
        off_k = k_tile * BLOCK_K
        mask_k = offs_k < assume_aligned(K, ALIGN) - off_k
        a = tl.load(a_tile_ptrs, mask_m[:, None] & mask_k[None, :], other=0.0)
        if not IS_PACKED:
            b = tl.load(b_tile_ptrs, mask_k[:, None] & mask_n[None, :], other=0.0)
            b_tile_ptrs += BLOCK_K * stride if TRANS_B else BLOCK_K
        elif TRANS_B:
            rows = off_k + offs_k[:, None]
            b = load_packed_tile(weight, expert, rows, mask_k[:, None], off_n, BLOCK_N, a.dtype, False)
        else:
            rows, mask = offs_n[:, None], mask_n[:, None]
            b = load_packed_tile(weight, expert, rows, mask, off_k, BLOCK_K, a.dtype, BLOCK_K >= 128).T
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        a_tile_ptrs += BLOCK_K
    return acc


@triton.jit
def add_bias(
    tile: tl.tensor, bias: tl.tensor, expert: tl.tensor, N: tl.tensor, offs_n: tl.tensor, mask_n: tl.tensor
) -> tl.tensor:
    if bias is not None:
        row = tl.load(bias + expert.to(tl.int64) * N + offs_n, mask_n, other=0.0)
        tile += row.to(tl.float32)[None, :]
    return tile


def launch_grouped(
    kernel: Any,
    tile: Tile,
    routing: Routing,
    source: Rows,
    operand: ExpertWeight | None,
    N: int,
    block_n: int,
    /,
    **arguments: Any,
) -> None:
    """Launch a CTA for each tile of `source @ operand[expert].T`, or of `source` if `operand` is None."""
    matrix = source.matrix
    for experts, weight in _iterate_weight_chunks(operand, tile, routing, matrix):
        weight_args = get_weight_args(weight)
        # The upper bound of `_get_first_tile`, for any routing.
        num_m_tiles = min(routing.num_rows, routing.num_rows // tile.block_m + experts.stop)
        launch(
            kernel,
            (num_m_tiles * cdiv(N, block_n),),
            matrix.device,
            source=matrix,
            **weight_args,
            order=routing.order,
            offsets=routing.offsets,
            source_stride=matrix.stride(0),
            first_expert=experts.start if tile.uses_scratch else None,
            num_experts=experts.stop,
            num_m_tiles=num_m_tiles,
            K=matrix.shape[1],
            N=N,
            **arguments,
            TOP_K=source.top_k,
            PRECISION=get_dot_precision(matrix.dtype),
            BLOCK_M=tile.block_m,
            BLOCK_N=block_n,
            BLOCK_K=tile.block_k,
            BLOCK_E=max(1 << (routing.num_experts - 1).bit_length(), 32),
            ALIGN=get_alignment(matrix.shape[1], matrix.stride(0), N, *weight_args["w_strides"]),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=tile.max_registers,
        )


def get_weight_args(operand: ExpertWeight | None) -> dict[str, Any]:
    """The kernel arguments for a weight. `w_strides` omits its unit stride, and is zero if it is packed."""
    if operand is None:
        return {"weight": None, "w_strides": (0, 0), "TRANS_B": False}
    if operand.format is not None:
        return {"weight": make_packed_args(operand), "w_strides": (0, 0), "TRANS_B": operand.transposed}
    weight, trans_b = operand.values, is_transposed(operand.values)
    if not trans_b and weight.stride(2) != 1:
        weight = weight.clone(memory_format=torch.contiguous_format)
    strides = weight.stride(0), weight.stride(2 if trans_b else 1)
    return {"weight": weight, "w_strides": strides, "TRANS_B": trans_b}


def _iterate_weight_chunks(
    operand: ExpertWeight | None, tile: Tile, routing: Routing, like: torch.Tensor
) -> Iterator[tuple[range, ExpertWeight | None]]:
    """Yield ranges of experts with their weights: all at once, or each range decoded into one scratch."""
    all_experts = range(routing.num_experts)
    if operand is None or operand.format is None or not tile.uses_scratch:
        yield all_experts, operand
        return
    _, num_rows, num_columns = get_logical_shape(operand.values)
    num_chunks = count_scratch_chunks(len(all_experts), num_rows * num_columns * like.itemsize)
    scratch = like.new_empty((cdiv(len(all_experts), num_chunks), num_rows, num_columns))
    packed = make_packed_args(operand)
    for start in all_experts[:: len(scratch)]:
        experts = all_experts[start : start + len(scratch)]
        launch_dequantize(packed, routing.offsets, experts, scratch)
        yield experts, ExpertWeight(scratch.mT if operand.transposed else scratch)
