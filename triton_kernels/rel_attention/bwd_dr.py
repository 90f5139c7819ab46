"""Accumulates one table's gradient deterministically.

All score tiles on one diagonal use the same two tiles of a table. A block owns one diagonal of one head, with
BLOCK_M = BLOCK_N, and accumulates both in registers, over one sample or several packed sequences. Each
accumulator row then receives two atomic additions, from adjacent diagonals, whose order cannot change the
sum. That includes clamped diagonals, since `pad_rows` covers every distance.
"""

import triton
import triton.language as tl

from ..._runtime.sizes import cdiv
from ..launch import launch
from .arguments import UNSPECIALIZED, Inputs, KernelArgs, PackedQueries, Strides, TableAccums
from .configs import Config
from .masks import Band, apply_mask, get_key_range, load_key_mask, needs_mask
from .matmul import matmul
from .operands import Attention
from .position import compute_key_scores, load_bias_tile, load_table_tile, matmul_table, reverse_row
from .prologue import get_kv_rows, init_head
from .rows import HeadOffsets, get_packed_rows, get_tile_width, load_rows, make_range_mask
from .scores import (
    Dropout,
    break_dot_chain,
    compute_p_ds,
    load_row_stats,
    rel_shift,
    rel_shift_bwd,
    round_operand,
)
from .table_accums import accumulate_rows, accumulate_scalars, get_accum_offset, sum_columns
from .varlen import get_segment_bounds


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "first_diagonal", "num_diagonals", "num_copies", "pad_rows"])
def rel_attention_bwd_dr_kernel(
    packed: PackedQueries, accums: TableAccums,
    first_diagonal: tl.tensor,  # a diagonal is the index of a key tile minus that of a query tile
    num_diagonals: tl.tensor,
    num_copies: tl.tensor,  # B, also for a shared table; packed sequences share fewer, round-robin
    pad_rows: tl.tensor, inputs: Inputs, strides: Strides, num_heads: tl.tensor, query_length: tl.tensor,
    key_length: tl.tensor, num_sequences: tl.tensor, table_length: tl.tensor, table_offset: tl.tensor,
    left: tl.tensor, right: tl.tensor, chunk_size: tl.tensor, left_chunks: tl.tensor,
    drop_threshold: tl.tensor, keep_scale: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    pid = tl.program_id(0)
    diag_offset, batch_head = (first_diagonal + pid % num_diagonals) * BLOCK_N, pid // num_diagonals
    copy_idx = batch_head // num_heads
    if inputs.cu_seqlens is not None:
        batch_head %= num_heads
    head, dropout = init_head(
        batch_head, inputs, num_heads, query_length, key_length,
        table_length, table_offset, drop_threshold, keep_scale,
    )  # fmt: skip

    rows, scalars = tl.zeros((BLOCK_N, get_tile_width(D)), tl.float32), tl.zeros((16, BLOCK_N), tl.float32)
    state = rows, rows, scalars, scalars
    if inputs.cu_seqlens is None:
        band = Band(0, query_length, key_length, left, right, chunk_size, left_chunks)
        state = _run_mainloop(
            state, packed, accums, diag_offset, inputs, strides, head, band, dropout, D, DV, PRECISION,
            STAGES, CLAMP,
        )  # fmt: skip
    else:
        for seq_idx in range(copy_idx, num_sequences, num_copies):
            seq_start, seq_end = get_segment_bounds(inputs.cu_seqlens, num_sequences, key_length, seq_idx + 1)
            band = Band(seq_start, seq_end, seq_end, left, right, chunk_size, left_chunks)
            state = _run_mainloop(
                state, packed, accums, diag_offset, inputs, strides, head, band, dropout, D, DV, PRECISION,
                STAGES, CLAMP,
            )  # fmt: skip

    accum_offset, row = get_accum_offset(copy_idx, num_heads, head, pad_rows), table_offset + diag_offset
    for half in tl.static_range(2):
        row_shift = (1 - half) * BLOCK_N
        if accums.r is not None:
            accumulate_rows(accums.r, accum_offset, row - row_shift, state[half], D)
        if accums.r_key is not None:
            accumulate_rows(accums.r_key, accum_offset, reverse_row(head, row) - row_shift, state[half], D)
        if accums.r_bias is not None:
            accumulate_scalars(accums.r_bias, accum_offset + row - row_shift, state[2 + half])
        if accums.distance_bias is not None:
            accumulate_scalars(accums.distance_bias, accum_offset + row - row_shift, state[2 + half])


@triton.jit
def _run_mainloop(
    state: tl.tuple, packed: PackedQueries, accums: TableAccums, diag_offset: tl.tensor, inputs: Inputs,
    strides: Strides, head: HeadOffsets, band: Band, dropout: Dropout,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    lower_rows, upper_rows, lower_scalars, upper_scalars = state
    BLOCK_N: tl.constexpr = lower_rows.shape[0]
    k_rows, v_rows = get_kv_rows(inputs, strides, head)
    n_block_min = band.start + tl.maximum(diag_offset, 0)
    n_block_max = tl.minimum(band.key_length, band.query_length + diag_offset)
    if inputs.key_mask is not None:
        bounds = inputs.key_bounds + 3 * head.batch_idx
        n_block_min = tl.maximum(n_block_min, tl.load(bounds) // BLOCK_N * BLOCK_N)
        n_block_max = tl.minimum(n_block_max, tl.load(bounds + 1))
    if inputs.query_mask is not None:
        bounds = inputs.query_bounds + 3 * head.batch_idx
        n_block_min = tl.maximum(n_block_min, tl.load(bounds) // BLOCK_N * BLOCK_N + diag_offset)
        n_block_max = tl.minimum(n_block_max, tl.cdiv(tl.load(bounds + 1), BLOCK_N) * BLOCK_N + diag_offset)

    row = head.table_offset + diag_offset
    if inputs.r is not None:
        lower_tile = load_table_tile(inputs.r, strides.r, head, row - BLOCK_N, D, BLOCK_N, CLAMP)
        upper_tile = load_table_tile(inputs.r, strides.r, head, row, D, BLOCK_N, CLAMP)
    if n_block_min < n_block_max:
        tl.assume(n_block_min < n_block_max)  # or ptxas serializes the wgmmas
        for off_n in tl.range(n_block_min, n_block_max, BLOCK_N, num_stages=STAGES):
            off_m = off_n - diag_offset
            mask_m = make_range_mask(off_m, band.query_length, BLOCK_N)
            k_mask = load_key_mask(inputs, head, band, off_n, band.key_length, True, BLOCK_N)
            q = load_rows(get_packed_rows(packed.q, head.q_offset, D), off_m, mask_m, D)
            scores = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
            if inputs.r is not None:
                lower = matmul_table(q, lower_tile, inputs.r_bias, strides, head, row - BLOCK_N, PRECISION)
                upper = matmul_table(q, upper_tile, inputs.r_bias, strides, head, row, PRECISION)
                scores = rel_shift(lower, upper)
            n_range = get_key_range(inputs, head, band, off_m, BLOCK_N)
            if needs_mask(n_range, off_n, BLOCK_N) | (inputs.attn_mask is not None):
                scores = apply_mask(scores, inputs, strides, head, band, off_m, off_n)
            k = load_rows(k_rows, off_n, k_mask, D)
            if inputs.r_key is not None:
                scores += compute_key_scores(k, inputs, strides, head, row, D, PRECISION, CLAMP)
            scores = matmul(q, k.T, scores, PRECISION)
            dout = load_rows(get_packed_rows(packed.dout, head.q_offset, DV), off_m, mask_m, DV)
            dp = matmul(dout, load_rows(v_rows, off_n, k_mask, DV).T, None, PRECISION)
            row_stats = load_row_stats(packed, head.q_offset + off_m, mask_m)
            if inputs.distance_bias is not None:
                scores += row_stats.gates[:, None] * load_bias_tile(inputs, strides, head, row, scores, 1)
            ds = compute_p_ds(scores, dp, row_stats, inputs, dropout, off_m, off_n, 1)[1]
            ds = break_dot_chain(round_operand(ds, q.dtype, PRECISION))

            rhs, gates = q, tl.full((BLOCK_N,), 1.0, tl.float32)
            if accums.r_key is not None:
                rhs, ds = k, ds.T
            if accums.distance_bias is not None:
                gates = row_stats.gates
            zeros = tl.zeros_like(ds)
            ds_lower, ds_upper = rel_shift_bwd(zeros, ds), rel_shift_bwd(ds, zeros)
            lower_rows = matmul(ds_lower.T, rhs, lower_rows, PRECISION)
            upper_rows = matmul(ds_upper.T, rhs, upper_rows, PRECISION)
            lower_scalars = sum_columns(ds_lower, gates, lower_scalars, PRECISION)
            upper_scalars = sum_columns(ds_upper, gates, upper_scalars, PRECISION)
    return lower_rows, upper_rows, lower_scalars, upper_scalars


def compute_dr(config: Config, attention: Attention, args: KernelArgs) -> None:
    # Diagonal n holds the pairs with `abs(j - i - n * block_n) < block_n`.
    first = attention.min_diagonal // config.block_n
    num_diagonals = cdiv(attention.min_diagonal + attention.num_distances - 1, config.block_n) - first + 1
    launch(
        rel_attention_bwd_dr_kernel,
        (args["num_copies"] * attention.q.shape[1] * num_diagonals,),
        attention.q.device,
        first_diagonal=first,
        num_diagonals=num_diagonals,
        **args,
        **config.kernel_args,
    )
