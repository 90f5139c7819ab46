"""The gate, fused with every LoRA matmul that involves the hidden axis, for ranks up to BLOCK_R.

    both:      gate = base_gate + s_gate b_gate^T,  up likewise,  postact = dropout(act(gate) * up)
    forward:   writes postact;  t = mask(postact) a_down^T
    backward:  grad += down_factor * mask(grad_t a_down);  writes grad_gate and grad_up;
               grad_s = grad_gate b_gate,  grad_b_gate = grad_gate^T s_gate,  up likewise;
               grad_a_down = grad_t^T mask(postact)

For M tokens and the hidden size N, the large matrices are [M, N], each `s` and `t` is [M, rank], each `b` is
[N, rank], and `a_down` is [rank, N]. A CTA owns one split of N and one of M. Its inner loop is over M, so
reductions over M accumulate in registers. Reductions over N go to the CTA's own slice of a zeroed buffer of
partial sums, so the results are deterministic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.hardware import get_gpu
from ..._runtime.sizes import cdiv
from ..glu.gate import apply_gating_dropout
from ..launch import launch
from ..tiles import load_tile, store_tile
from . import adapters
from .adapters import DOWN_SALT, accumulate_wgrad, apply_mask, load_low_rank
from .operands import Operands

# Forward's chained matmuls are split among warps by rows, so more than two would duplicate work.
FORWARD_WARPS, BACKWARD_WARPS = 2, 4
_PARTIALS = ("t", "grad_s_gate", "grad_s_up", "grad_b_gate", "grad_b_up", "grad_a_down")


@triton.jit
def _add_partial(
    partials: tl.tensor, off_m: tl.tensor, M: tl.tensor, tile: tl.tensor, RANK: tl.constexpr
) -> None:
    """Add to this CTA's slice of `[num_n_splits, M, RANK]`. An atomic does not wait for the old value."""
    offs_m, offs_r = off_m + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * M + offs_m) * RANK + offs_r
    tl.atomic_add(partials + offsets, tile, (offs_m < M) & (offs_r < RANK), sem="relaxed")


@triton.jit
def _store_b_partial(
    partials: tl.tensor, off_n: tl.tensor, N: tl.tensor, acc: tl.tensor, RANK: tl.constexpr
) -> None:
    """Store to this CTA's slice of `[num_m_splits, N, RANK]`."""
    partial = partials + tl.program_id(1).to(tl.int64) * N * RANK
    store_tile(partial, RANK, (off_n, 0), (N, RANK), acc.T, 1, False)


@triton.jit(do_not_specialize=["M", "rows_per_split", "tiles_per_split", "drop_threshold", "lora_threshold"])
def lora_gate_kernel(
    grad: tl.tensor,  # None in the forward pass
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,  # each output is None when it is not needed, and each input without its adapter
    grad_up: tl.tensor,
    postact: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    postact_stride: tl.tensor,
    s_gate: tl.tensor,
    s_up: tl.tensor,
    grad_t: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,
    t: tl.tensor,  # this and the next five are float32 partial sums
    grad_s_gate: tl.tensor,
    grad_s_up: tl.tensor,
    grad_b_gate: tl.tensor,
    grad_b_up: tl.tensor,
    grad_a_down: tl.tensor,
    down_factor: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    rows_per_split: tl.tensor,
    tiles_per_split: tl.tensor,
    lora_seed: tl.tensor,
    lora_threshold: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    DOWN_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    RANK_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    key = None if lora_seed is None else tl.load(lora_seed)
    shape, down_shape = (M, N), (DOWN_RANK, N)
    n_tile_min, m_min = tl.program_id(0) * tiles_per_split, tl.program_id(1) * rows_per_split
    m_max = m_min + tl.minimum(rows_per_split, M - m_min)
    for n_tile in range(n_tile_min, tl.minimum(n_tile_min + tiles_per_split, tl.cdiv(N, BLOCK_N))):
        off_n = n_tile * BLOCK_N
        if b_gate is not None:
            bg_tile = load_low_rank(b_gate, off_n, N, GATE_RANK, BLOCK_N, BLOCK_R).to(RANK_DTYPE)
        if b_up is not None:
            bu_tile = load_low_rank(b_up, off_n, N, UP_RANK, BLOCK_N, BLOCK_R).to(RANK_DTYPE)
        if a_down is not None:
            a_tile = load_tile(a_down, N, (0, off_n), down_shape, BLOCK_R, BLOCK_N, ALIGN, False)
            a_tile = a_tile.to(RANK_DTYPE)
        acc_gate = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
        acc_up = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
        acc_down = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)

        for off_m in tl.range(m_min, m_max, BLOCK_M, num_stages=NUM_STAGES):
            tile_offset = off_m, off_n
            gate_tile = load_tile(gate, gate_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
            up_tile = load_tile(up, up_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
            if b_gate is not None:
                s_tile = load_low_rank(s_gate, off_m, M, GATE_RANK, BLOCK_M, BLOCK_R)
                gate_tile = tl.dot(s_tile, bg_tile.T, gate_tile.to(tl.float32), PRECISION).to(gate_tile.dtype)
            if b_up is not None:
                s_tile = load_low_rank(s_up, off_m, M, UP_RANK, BLOCK_M, BLOCK_R)
                up_tile = tl.dot(s_tile, bu_tile.T, up_tile.to(tl.float32), PRECISION).to(up_tile.dtype)
            postact_tile, dout_dgate, dout_dup = apply_gating_dropout(
                gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
            )
            masked = apply_mask(postact_tile, tile_offset, key, lora_threshold, DOWN_SALT).to(RANK_DTYPE)

            if grad is None:
                store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN, False)
                if a_down is not None:
                    _add_partial(t, off_m, M, tl.dot(masked, a_tile.T, None, PRECISION), DOWN_RANK)
            else:
                grad_tile = load_tile(grad, grad_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
                grad_tile = grad_tile.to(tl.float32)
                if a_down is not None:
                    t_tile = load_low_rank(grad_t, off_m, M, DOWN_RANK, BLOCK_M, BLOCK_R)
                    update = tl.dot(t_tile, a_tile, None, PRECISION)
                    grad_tile += down_factor * apply_mask(update, tile_offset, key, lora_threshold, DOWN_SALT)
                    if grad_a_down is not None:
                        acc_down = accumulate_wgrad(acc_down, masked, grad_t, off_m, M, DOWN_RANK, PRECISION)
                dgate, dup = grad_tile * dout_dgate, grad_tile * dout_dup
                if grad_gate is not None:
                    store_tile(grad_gate, grad_gate_stride, tile_offset, shape, dgate, ALIGN, False)
                if grad_up is not None:
                    store_tile(grad_up, grad_up_stride, tile_offset, shape, dup, ALIGN, False)

                dgate, dup = dgate.to(RANK_DTYPE), dup.to(RANK_DTYPE)
                if grad_s_gate is not None:
                    grad_s = tl.dot(dgate, bg_tile, None, PRECISION)
                    _add_partial(grad_s_gate, off_m, M, grad_s, GATE_RANK)
                if grad_s_up is not None:
                    _add_partial(grad_s_up, off_m, M, tl.dot(dup, bu_tile, None, PRECISION), UP_RANK)
                if grad_b_gate is not None:
                    acc_gate = accumulate_wgrad(acc_gate, dgate, s_gate, off_m, M, GATE_RANK, PRECISION)
                if grad_b_up is not None:
                    acc_up = accumulate_wgrad(acc_up, dup, s_up, off_m, M, UP_RANK, PRECISION)

        if grad_b_gate is not None:
            _store_b_partial(grad_b_gate, off_n, N, acc_gate, GATE_RANK)
        if grad_b_up is not None:
            _store_b_partial(grad_b_up, off_n, N, acc_up, UP_RANK)
        if grad_a_down is not None:
            partial = grad_a_down + tl.program_id(1).to(tl.int64) * N * DOWN_RANK
            store_tile(partial, N, (0, off_n), down_shape, acc_down, ALIGN, False)


class Grid(NamedTuple):
    num_n_splits: int
    num_m_splits: int
    tiles_per_split: int
    rows_per_split: int
    num_warps: int


def get_grid(operands: Operands, num_warps: int) -> Grid:
    """8 warps per SM, the most that its registers allow, in the shape with the fewest partial sums."""
    (M, N), block_m = operands.gate.shape, adapters.FUSED_BLOCK_M
    num_ctas = 8 // num_warps * get_gpu(operands.gate.device).num_sms
    num_n_tiles, num_m_tiles = max(cdiv(N, adapters.get_fused_block_n(operands)), 1), max(cdiv(M, block_m), 1)
    n_splits = max(math.isqrt(3 * num_ctas * N // (2 * num_m_tiles * block_m)), num_ctas // num_m_tiles, 1)
    n_tiles_per_split = cdiv(num_n_tiles, min(n_splits, num_ctas))
    num_n_splits = cdiv(num_n_tiles, n_tiles_per_split)
    m_tiles_per_split = cdiv(num_m_tiles, num_ctas // num_n_splits)
    num_m_splits = cdiv(num_m_tiles, m_tiles_per_split)
    return Grid(num_n_splits, num_m_splits, n_tiles_per_split, m_tiles_per_split * block_m, num_warps)


def launch_gate(
    operands: Operands,
    grid: Grid,
    s: Sequence[Tensor],
    grad_t: Tensor | None,
    partials: dict[str, Tensor | None],
    **matrices: Tensor | None,
) -> None:
    launch(
        lora_gate_kernel,
        (grid.num_n_splits, grid.num_m_splits),
        operands.gate.device,
        **adapters.get_gate_args(operands, s, [each.b.contiguous() for each in operands.adapters], matrices),
        **dict.fromkeys(_PARTIALS) | partials,
        grad_t=grad_t,
        a_down=None if operands.a_down is None else operands.a_down.contiguous(),
        down_factor=operands.down_factor,
        rows_per_split=grid.rows_per_split,
        tiles_per_split=grid.tiles_per_split,
        **adapters.get_fused_tile_args(operands),
        NUM_STAGES=adapters.get_fused_num_stages(operands),
        num_warps=grid.num_warps,
    )
