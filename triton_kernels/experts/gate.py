"""The two grouped matmuls that gather rows in their loads and have the gate as their epilogue.

    forward:   preact = x[token] w_in[expert]^T + b_in[expert],  postact = act(gate) * up
    backward:  grad_postact = grad[token] w_down[expert],        router's partial = grad_postact . postact,
               grad_preact = routing weight * grad_postact * (the derivatives of postact)

For the hidden size N, `preact` is [rows, 2 * N], in the column order of `w_in`, and `postact` is [rows, N]. A
CTA computes one tile of one expert's rows. If `weight` is None, it loads the matmul's result from `source`.
Either way it adds `update`, the product of a LoRA adapter.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.gating import get_gating_kernel_args
from ..activations import apply_gating
from ..tiles import assume_aligned, split_columns, split_subtiles
from .configs import Tile
from .low_rank import add_low_rank, get_update_args
from .operands import ExpertWeight, GateOptions, LowRankUpdate, Routing, Rows
from .tiles import add_bias, get_row_pointers, get_tile_coordinates, launch_grouped, matmul_expert

_ELEMENTS_PER_THREAD = 16  # of a subtile; with more, the epilogue of a 128 x 128 tile spills


@triton.jit
def get_preact_columns(
    off_n: tl.tensor, N: tl.tensor, SUBTILE_N: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns of `preact` for SUBTILE_N hidden indices from `off_n` on, and their bounds mask."""
    offs_tile = tl.arange(0, 2 * SUBTILE_N)
    if INTERLEAVED:
        offs_n = 2 * off_n + offs_tile
        mask_n = offs_n < 2 * N
    else:
        offs_h = off_n + offs_tile % SUBTILE_N
        offs_n, mask_n = offs_h + offs_tile // SUBTILE_N * N, offs_h < N
    return offs_n, mask_n


@triton.jit(do_not_specialize=["first_expert", "num_experts", "num_m_tiles"])
def experts_up_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    low_rank: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    preact: tl.tensor,  # None when nothing is saved
    postact: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    source_stride: tl.tensor,
    w_strides: tl.tuple,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_m_tiles: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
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
    offs_m, hidden = off_m + tl.arange(0, BLOCK_M), assume_aligned(N, ALIGN)
    mask_m = offs_m < m_max
    offs_n, mask_n = get_preact_columns(pid_n * BLOCK_N, hidden, BLOCK_N, INTERLEAVED)
    a_ptrs = get_row_pointers(source, source_stride, order, offs_m, mask_m, TOP_K, ALIGN)
    if weight is None:
        tile = tl.load(a_ptrs[:, None] + offs_n[None, :], mask_m[:, None] & mask_n[None, :], other=0.0)
    else:
        tile = matmul_expert(
            *(a_ptrs, mask_m, weight, w_strides, expert, first_expert, offs_n, mask_n, K),
            *(BLOCK_K, TRANS_B, PRECISION, ALIGN),
        )
    tile = add_low_rank(
        tile, low_rank, factor, expert, 2 * hidden, offs_m, mask_m, offs_n, mask_n, RANK, PRECISION, ALIGN
    )
    # `postact` is computed from the rounded values, since backward has only those.
    tile = add_bias(tile, bias, expert, 2 * hidden, offs_n, mask_n).to(postact.dtype.element_ty)
    row_offsets = offs_m.to(tl.int64)[:, None] * hidden
    if preact is not None:
        tl.store(preact + 2 * row_offsets + offs_n[None, :], tile, mask_m[:, None] & mask_n[None, :])

    gate_tile, up_tile = split_columns(tile, INTERLEAVED)
    if not GATE_FIRST:
        gate_tile, up_tile = up_tile, gate_tile
    postact_tile, _, _ = apply_gating(gate_tile, up_tile, gating, ACTIVATION)
    offs_h = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(postact + row_offsets + offs_h, postact_tile.to(tile.dtype), mask_m[:, None] & (offs_h < hidden))


@triton.jit
def _load_halves(
    row_ptrs: tl.tensor,
    mask_m: tl.tensor,
    off_n: tl.tensor,
    hidden: tl.tensor,
    SUBTILE_N: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    if INTERLEAVED:
        offs_n = 2 * off_n + tl.arange(0, 2 * SUBTILE_N)[None, :]
        tile = tl.load(row_ptrs + offs_n, mask_m & (offs_n < 2 * hidden), other=0.0)
        first, second = split_columns(tile, True)
    else:
        offs_h = off_n + tl.arange(0, SUBTILE_N)[None, :]
        first = tl.load(row_ptrs + offs_h, mask_m & (offs_h < hidden), other=0.0)
        second = tl.load(row_ptrs + hidden + offs_h, mask_m & (offs_h < hidden), other=0.0)
    return first, second


@triton.jit
def _store_halves(
    row_ptrs: tl.tensor,
    mask_m: tl.tensor,
    off_n: tl.tensor,
    hidden: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> None:
    first, second = first.to(row_ptrs.dtype.element_ty), second.to(row_ptrs.dtype.element_ty)
    if INTERLEAVED:
        offs_n = 2 * off_n + tl.arange(0, 2 * first.shape[1])[None, :]
        pairs = tl.join(first, second).reshape(first.shape[0], 2 * first.shape[1])
        tl.store(row_ptrs + offs_n, pairs, mask_m & (offs_n < 2 * hidden))
    else:
        offs_h = off_n + tl.arange(0, first.shape[1])[None, :]
        tl.store(row_ptrs + offs_h, first, mask_m & (offs_h < hidden))
        tl.store(row_ptrs + hidden + offs_h, second, mask_m & (offs_h < hidden))


@triton.jit(do_not_specialize=["first_expert", "num_experts", "num_m_tiles", "num_rows"])
def experts_gate_backward_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    low_rank: tl.tensor,
    factor: tl.tensor,
    preact: tl.tensor,
    expert_weight: tl.tensor,
    grad_preact: tl.tensor,  # each output is None when it is not needed
    weighted: tl.tensor,  # `postact` times its routing weight
    postact: tl.tensor,
    partials: tl.tensor,  # [num_n_tiles, num_rows]
    order: tl.tensor,
    offsets: tl.tensor,
    source_stride: tl.tensor,
    w_strides: tl.tuple,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    num_m_tiles: tl.tensor,
    num_rows: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    TRANS_B: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ALIGN: tl.constexpr,
    NUM_SUBTILES: tl.constexpr,
) -> None:
    expert, off_m, m_max, pid_n = get_tile_coordinates(
        offsets, first_expert, num_experts, num_m_tiles, BLOCK_M, BLOCK_E
    )
    if off_m >= m_max:
        return
    offs_m, offs_n = off_m + tl.arange(0, BLOCK_M), pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    hidden = assume_aligned(N, ALIGN)
    mask_m, mask_n = offs_m < m_max, offs_n < hidden
    a_ptrs = get_row_pointers(source, source_stride, order, offs_m, mask_m, TOP_K, ALIGN)
    if weight is None:
        tile = tl.load(a_ptrs[:, None] + offs_n[None, :], mask_m[:, None] & mask_n[None, :], other=0.0)
    else:
        tile = matmul_expert(
            *(a_ptrs, mask_m, weight, w_strides, expert, first_expert, offs_n, mask_n, K),
            *(BLOCK_K, TRANS_B, PRECISION, ALIGN),
        )
    tile = add_low_rank(
        tile, low_rank, factor, expert, hidden, offs_m, mask_m, offs_n, mask_n, RANK, PRECISION, ALIGN
    )

    # Rounding and subtiling leave enough registers for a second CTA to overlap with this epilogue.
    subtiles = split_subtiles(tile.to(preact.dtype.element_ty), NUM_SUBTILES)
    SUBTILE_N: tl.constexpr = BLOCK_N // NUM_SUBTILES
    scale = tl.load(expert_weight + tl.load(order + offs_m, mask_m, other=0), mask_m, other=0.0)
    scale = scale.to(tl.float32)[:, None]
    row_offsets, partial = offs_m.to(tl.int64)[:, None] * hidden, tl.zeros((BLOCK_M,), tl.float32)
    prefetched = _load_halves(
        preact + 2 * row_offsets, mask_m[:, None], pid_n * BLOCK_N, hidden, SUBTILE_N, INTERLEAVED
    )
    for index in tl.static_range(NUM_SUBTILES):
        off_n = pid_n * BLOCK_N + index * SUBTILE_N
        gate_tile, up_tile = prefetched
        if index + 1 < NUM_SUBTILES:  # Prefetch, since the compiler hoists no load above a store.
            prefetched = _load_halves(
                preact + 2 * row_offsets, mask_m[:, None], off_n + SUBTILE_N, hidden, SUBTILE_N, INTERLEAVED
            )
        if not GATE_FIRST:
            gate_tile, up_tile = up_tile, gate_tile
        postact_tile, dout_dfirst, dout_dsecond = apply_gating(gate_tile, up_tile, gating, ACTIVATION)
        if not GATE_FIRST:
            dout_dfirst, dout_dsecond = dout_dsecond, dout_dfirst
        grad_postact = subtiles[index].to(tl.float32)
        partial += tl.sum(grad_postact * postact_tile, 1)
        # With one store at the end, ptxas defers all these sums, and spills their terms.
        if partials is not None and (index % 2 == 1 or index + 1 == NUM_SUBTILES):
            tl.store(partials + pid_n.to(tl.int64) * num_rows + offs_m, partial, mask_m)
        if weighted is not None:
            offs_h = off_n + tl.arange(0, SUBTILE_N)[None, :]
            out_ptrs = weighted + row_offsets + offs_h
            tl.store(out_ptrs, (scale * postact_tile).to(up_tile.dtype), mask_m[:, None] & (offs_h < hidden))
        if postact is not None:
            offs_h = off_n + tl.arange(0, SUBTILE_N)[None, :]
            out_ptrs = postact + row_offsets + offs_h
            tl.store(out_ptrs, postact_tile.to(up_tile.dtype), mask_m[:, None] & (offs_h < hidden))
        if grad_preact is not None:
            grad_tile = scale * grad_postact
            out_ptrs, mask = grad_preact + 2 * row_offsets, mask_m[:, None]
            dfirst, dsecond = grad_tile * dout_dfirst, grad_tile * dout_dsecond
            _store_halves(out_ptrs, mask, off_n, hidden, dfirst, dsecond, INTERLEAVED)


def launch_forward(
    tile: Tile,
    routing: Routing,
    source: Rows,
    weight: ExpertWeight | None,
    update: LowRankUpdate | None,
    bias: Tensor | None,
    gate: GateOptions,
    preact: Tensor | None,
    postact: Tensor,
) -> None:
    launch_grouped(
        experts_up_kernel,
        *(tile, routing, source, weight, postact.shape[1], tile.block_n // 2),
        bias=None if bias is None else bias.contiguous(),
        preact=preact,
        postact=postact,
        **get_update_args(update),
        **get_gate_args(gate),
    )


def launch_backward(
    tile: Tile,
    routing: Routing,
    source: Rows,
    weight: ExpertWeight | None,
    update: LowRankUpdate | None,
    gate: GateOptions,
    preact: Tensor,
    expert_weight: Tensor,
    **outputs: Tensor | None,
) -> None:
    """`weight` is `w_down.mT`, and `outputs` are the kernel's four outputs."""
    launch_grouped(
        experts_gate_backward_kernel,
        *(tile, routing, source, weight, preact.shape[1] // 2, tile.block_n),
        preact=preact,
        expert_weight=expert_weight.contiguous(),
        num_rows=routing.num_rows,
        **outputs,
        **get_update_args(update),
        **get_gate_args(gate),
        NUM_SUBTILES=max(tile.block_m * tile.block_n // (32 * tile.num_warps * _ELEMENTS_PER_THREAD), 1),
    )


def get_gate_args(gate: GateOptions) -> dict[str, Any]:
    layout = {"GATE_FIRST": gate.gate_first, "INTERLEAVED": gate.interleaved}
    return get_gating_kernel_args(gate.gating) | layout
