"""Computes dq and dgate, and accumulates the gradients of `r` and `distance_bias`:

    dq = scale * (ds k + ds_unshifted r),    dr = scale * ds_unshifted^T (q + position_bias)

where `ds_unshifted` is `ds` with a column for each table row instead of each key. A block owns one query tile
of one head, or one split of its keys, and loops over the keys as forward does. A tile of `ds_unshifted` needs
two adjacent tiles of `ds`, so it lags by one iteration for each subtile. All blocks use the same table rows,
so they accumulate atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .arguments import UNSPECIALIZED, Inputs, KernelArgs, PackedQueries, Strides, TableAccums
from .configs import Config
from .mask_bounds import compute_attn_bounds
from .masks import Band, BlockRange, apply_mask, is_key_mask_noncontiguous, load_key_mask, needs_mask
from .matmul import matmul
from .operands import Attention, Gradients
from .position import (
    compute_key_scores,
    get_boundary_row,
    get_clamped_range,
    get_unclamped_range,
    init_qr,
    load_bias_tile,
    load_boundary_bias,
    load_clamp_terms,
    load_table_row,
    load_table_tile,
    matmul_table,
    shift_qr,
)
from .prologue import get_kv_rows, init_head, init_query_tile
from .rows import HeadOffsets, get_packed_rows, get_tile_width, load_rows, store_strided
from .scores import (
    LN_2,
    Dropout,
    break_dot_chain,
    compute_p,
    compute_p_ds,
    load_row_stats,
    pack_words,
    rel_shift_bwd,
    round_operand,
    select_halves,
    unpack_words,
)
from .table_accums import (
    PAD_ROWS,
    accumulate_row,
    accumulate_scalars,
    accumulate_table_grad,
    get_accum_offset,
    sum_columns,
)
from .tiling import get_strides
from .varlen import count_tiles, locate_tile


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "num_splits", "num_copies"])
def rel_attention_bwd_dq_kernel(
    packed: PackedQueries,
    accums: TableAccums,  # each output is None when it is not needed
    dq_ptr: tl.tensor,  # [B * num_splits, H, Lq, D]
    dgate_ptr: tl.tensor,  # [B * num_splits, H, Lq, 1]
    row_sum_partials: tl.tensor,  # [B * H * Lq, num_splits, 2]: partial sums of `PackedQueries.row_sums`
    attn_bounds: tl.tensor, dq_strides: tl.tuple, dgate_strides: tl.tuple, bounds_strides: tl.tuple,
    scale: tl.tensor, num_splits: tl.tensor,
    num_copies: tl.tensor,  # of `accums`: 1 or B
    inputs: Inputs, strides: Strides, num_heads: tl.tensor, query_length: tl.tensor, key_length: tl.tensor,
    num_sequences: tl.tensor, table_length: tl.tensor, table_offset: tl.tensor,
    left: tl.tensor, right: tl.tensor, chunk_size: tl.tensor, left_chunks: tl.tensor,
    drop_threshold: tl.tensor, keep_scale: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    num_tiles, pid = count_tiles(query_length, num_sequences, BLOCK_M), tl.program_id(0)
    m_block = num_tiles - 1 - pid % num_tiles  # longest first, for causal attention
    tile = locate_tile(m_block, inputs.cu_seqlens, num_sequences, query_length, key_length, BLOCK_M)
    if inputs.cu_seqlens is not None and tile.offset >= tile.key_end:
        return
    off_m, split_idx = tile.offset, pid // num_tiles % num_splits
    head, dropout = init_head(
        pid // num_tiles // num_splits, inputs, num_heads, query_length, key_length,
        table_length, table_offset, drop_threshold, keep_scale,
    )  # fmt: skip
    band = Band(tile.seq_start, tile.query_end, tile.key_end, left, right, chunk_size, left_chunks)
    mask_m, q_mask, n_range = init_query_tile(
        tile, m_block, split_idx, num_splits, attn_bounds, bounds_strides, inputs, head, band, BLOCK_M,
        BLOCK_N,
    )  # fmt: skip
    accum_offset = get_accum_offset(head.batch_idx % num_copies, num_heads, head, PAD_ROWS)

    q_tiles = (
        load_rows(get_packed_rows(packed.q, head.q_offset, D), off_m, mask_m, D),
        load_rows(get_packed_rows(packed.dout, head.q_offset, DV), off_m, mask_m, DV),
        load_row_stats(packed, head.q_offset + off_m, mask_m),
    )
    dq = tl.zeros((BLOCK_M, get_tile_width(D)), tl.float32)
    dgate, ds_sum = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    p_sum = tl.zeros((BLOCK_M,), tl.float32)
    n_block_min, n_block_max = n_range.block_min, n_range.block_max
    if CLAMP:
        n_block_min, n_block_max = get_unclamped_range(
            n_range, head, table_offset + n_range.block_min - off_m, BLOCK_M, BLOCK_N
        )
        for side in range(2):
            subrange = get_clamped_range(n_range, n_block_min, n_block_max, side)
            if subrange[0] < subrange[1]:
                clamp_terms = load_clamp_terms(packed.clamp_terms, head.q_offset + off_m, side, mask_m)
                dq, p_sum, dclamp = _run_clamped_loop(
                    dq, p_sum, q_tiles, clamp_terms, side, off_m, subrange, n_range, inputs, strides, head,
                    band, dropout, D, DV, PRECISION, STAGES, BLOCK_N,
                )  # fmt: skip
                ds_sum += dclamp
                row = get_boundary_row(head, side)
                if inputs.r is not None:
                    dq += dclamp[:, None] * load_table_row(inputs.r, strides.r, head, row, D)
                if dgate_ptr is not None:
                    dgate += dclamp * load_boundary_bias(
                        inputs.distance_bias, strides.distance_bias, head, side
                    )
                if accums.r is not None:  # reloaded: keeping `q` live would take registers from the loops
                    q = load_rows(get_packed_rows(packed.q, head.q_offset, D), off_m, q_mask, D)
                    accumulate_row(accums.r, accum_offset + row, dclamp, q, D)
                if accums.r_bias is not None:
                    tl.atomic_add(accums.r_bias + accum_offset + row, tl.sum(dclamp), sem="relaxed")
                if accums.distance_bias is not None:
                    tl.atomic_add(
                        accums.distance_bias + accum_offset + row,
                        tl.sum(dclamp * q_tiles[2].gates),
                        sem="relaxed",
                    )
    dq, dgate, p_sum, ds_sum = _run_mainloop(
        (dq, dgate, p_sum, ds_sum), q_tiles, accums, accum_offset, off_m, (n_block_min, n_block_max), n_range,
        inputs, strides, head, band, dropout, D, DV, PRECISION, STAGES, CLAMP, BLOCK_N,
    )  # fmt: skip

    offsets = head.batch_idx * num_splits + split_idx, head.head_idx, off_m
    if row_sum_partials is not None:
        partial_ptrs = row_sum_partials + 2 * (
            (head.q_offset + off_m + tl.arange(0, BLOCK_M)) * num_splits + split_idx
        )
        tl.store(partial_ptrs, p_sum, mask_m)
        tl.store(partial_ptrs + 1, ds_sum, mask_m)
    if dq_ptr is not None:
        store_strided(dq_ptr, dq_strides, offsets, mask_m, dq * scale, D)
    if dgate_ptr is not None:
        store_strided(dgate_ptr, dgate_strides, offsets, mask_m, dgate[:, None] * LN_2, 1)


@triton.jit
def _run_mainloop(
    state: tl.tuple, q_tiles: tl.tuple, accums: TableAccums, accum_offset: tl.tensor, off_m: tl.tensor,
    subrange: tl.tuple, n_range: BlockRange, inputs: Inputs, strides: Strides, head: HeadOffsets, band: Band,
    dropout: Dropout,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    dq, dgate, p_sum, ds_sum = state
    q, dout, row_stats = q_tiles
    n_block_min, n_block_max = subrange
    BLOCK_M: tl.constexpr = q.shape[0]
    HAS_SHIFT: tl.constexpr = inputs.r is not None or accums.distance_bias is not None
    # Carrying the tile of `r` across iterations takes registers, but frees shared memory for a third stage.
    REUSE_TILE: tl.constexpr = inputs.r is not None and BLOCK_M == BLOCK_N and STAGES > 2
    k_rows, v_rows = get_kv_rows(inputs, strides, head)
    is_noncontiguous = is_key_mask_noncontiguous(inputs, head)

    first_row = head.table_offset + n_block_min - off_m
    lower, qr_prev = init_qr(q, inputs, strides, head, first_row, D, PRECISION, BLOCK_N, CLAMP)
    lower = break_dot_chain(lower)
    ds_prev = tl.zeros((BLOCK_M, BLOCK_N), q.dtype)
    # With two subtiles, the bottom one lags in `qr` and the top one in `ds_unshifted`: `carry` holds both.
    carry = select_halves(ds_prev, qr_prev) if BLOCK_M > BLOCK_N else ds_prev
    lower_words, ds_prev_words, carry_words = pack_words(lower), pack_words(ds_prev), pack_words(carry)
    if REUSE_TILE:
        prev_tile = pack_words(
            load_table_tile(inputs.r, strides.r, head, first_row - BLOCK_N, D, BLOCK_N, CLAMP)
        )
    for off_n in tl.range(n_block_min, n_block_max, BLOCK_N, num_stages=STAGES):
        row = head.table_offset + off_n - off_m
        k_mask = load_key_mask(inputs, head, band, off_n, n_block_max, is_noncontiguous, BLOCK_N)
        scores, carry = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), unpack_words(carry_words, q.dtype)
        if inputs.r is not None:
            tile = load_table_tile(inputs.r, strides.r, head, row, D, BLOCK_N, CLAMP)
            qr = matmul_table(q, tile, inputs.r_bias, strides, head, row, PRECISION)
            scores, upper = shift_qr(unpack_words(lower_words, q.dtype), carry, qr)
            lower_words = pack_words(upper)
            if BLOCK_M > BLOCK_N:
                carry = select_halves(carry, qr)
        if needs_mask(n_range, off_n, BLOCK_N):  # before loading `k`, which would occupy registers
            scores = apply_mask(scores, inputs, strides, head, band, off_m, off_n)
        k, v = load_rows(k_rows, off_n, k_mask, D), load_rows(v_rows, off_n, k_mask, DV)
        if inputs.r_key is not None:
            scores += compute_key_scores(k, inputs, strides, head, row, D, PRECISION, CLAMP)
        scores = matmul(q, k.T, scores, PRECISION)
        if inputs.distance_bias is not None:
            bias = load_bias_tile(inputs, strides, head, row, scores, 1)
            scores += row_stats.gates[:, None] * bias
        dp = matmul(dout, v.T, None, PRECISION)
        ds = compute_p_ds(scores, dp, row_stats, inputs, dropout, off_m, off_n, 1)[1]
        p_sum += tl.sum(compute_p(scores, row_stats, 1), 1)
        ds_sum += tl.sum(ds, 1)
        if inputs.distance_bias is not None:
            dgate += tl.sum(ds * bias, 1)
        ds = break_dot_chain(round_operand(ds, q.dtype, PRECISION))
        dq = break_dot_chain(matmul(ds, k, dq, PRECISION))
        if HAS_SHIFT:
            ds_unshifted = rel_shift_bwd(unpack_words(ds_prev_words, q.dtype), ds)
            if BLOCK_M > BLOCK_N:
                ds_unshifted, carry = select_halves(carry, ds_unshifted), select_halves(ds_unshifted, carry)
                carry_words = pack_words(carry)
            if REUSE_TILE:
                dq = matmul(ds_unshifted, unpack_words(prev_tile, q.dtype), dq, PRECISION)
                prev_tile = pack_words(tile)
            else:
                dq = _add_position_dq(
                    dq, ds_unshifted, row - BLOCK_M, inputs, strides, head, D, PRECISION, CLAMP
                )
            _accumulate_table_grads(accums, accum_offset, row - BLOCK_M, ds_unshifted, q_tiles, D, PRECISION)
            ds_prev_words = pack_words(ds)

    if HAS_SHIFT and n_block_min < n_block_max:
        row = first_row + tl.cdiv(n_block_max - n_block_min, BLOCK_N) * BLOCK_N - BLOCK_M
        ds_prev, carry = unpack_words(ds_prev_words, q.dtype), unpack_words(carry_words, q.dtype)
        ds_last = rel_shift_bwd(ds_prev, tl.zeros_like(ds_prev))
        for shift in tl.static_range(0, BLOCK_M, BLOCK_N):
            ds_tail = ds_last
            if BLOCK_M > BLOCK_N:
                ds_tail = (
                    select_halves(ds_last, tl.zeros_like(ds_last)) if shift else select_halves(carry, ds_last)
                )
            dq = _add_position_dq(dq, ds_tail, row + shift, inputs, strides, head, D, PRECISION, CLAMP)
            _accumulate_table_grads(accums, accum_offset, row + shift, ds_tail, q_tiles, D, PRECISION)
    return dq, dgate, p_sum, ds_sum


@triton.jit
def _add_position_dq(
    dq: tl.tensor, ds_unshifted: tl.tensor, row: tl.tensor, inputs: Inputs, strides: Strides,
    head: HeadOffsets, D: tl.constexpr, PRECISION: tl.constexpr, CLAMP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if inputs.r is not None:
        tile = load_table_tile(inputs.r, strides.r, head, row, D, ds_unshifted.shape[1], CLAMP)
        dq = matmul(ds_unshifted, tile, dq, PRECISION)
    return dq


@triton.jit
def _accumulate_table_grads(
    accums: TableAccums, offset: tl.tensor, row: tl.tensor, ds_unshifted: tl.tensor, q_tiles: tl.tuple,
    D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    q, gates, zeros = q_tiles[0], q_tiles[2].gates, tl.zeros((16, ds_unshifted.shape[1]), tl.float32)
    if accums.r_bias is not None:
        ones = tl.full(gates.shape, 1.0, tl.float32)
        accumulate_scalars(accums.r_bias, offset + row, sum_columns(ds_unshifted, ones, zeros, PRECISION))
    if accums.distance_bias is not None:
        accumulate_scalars(
            accums.distance_bias, offset + row, sum_columns(ds_unshifted, gates, zeros, PRECISION)
        )
    if accums.r is not None:
        accumulate_table_grad(accums.r, offset, row, ds_unshifted, q, D, PRECISION)


@triton.jit
def _run_clamped_loop(
    dq: tl.tensor, p_sum: tl.tensor, q_tiles: tl.tuple, clamp_terms: tl.tensor, side: tl.tensor,
    off_m: tl.tensor, subrange: tl.tuple, n_range: BlockRange, inputs: Inputs, strides: Strides,
    head: HeadOffsets, band: Band, dropout: Dropout,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Accumulate `dq` and `p_sum` over the keys of `subrange`; also return the gradient of `clamp_terms`."""
    q, dout, row_stats = q_tiles
    k_rows, v_rows = get_kv_rows(inputs, strides, head)
    is_noncontiguous, dclamp = is_key_mask_noncontiguous(inputs, head), tl.zeros_like(clamp_terms)
    tl.assume(subrange[0] < subrange[1])  # or ptxas serializes the wgmmas
    for off_n in tl.range(subrange[0], subrange[1], BLOCK_N, num_stages=STAGES):
        k_mask = load_key_mask(inputs, head, band, off_n, subrange[1], is_noncontiguous, BLOCK_N)
        scores = tl.broadcast_to(clamp_terms[:, None], (q.shape[0], BLOCK_N))
        if inputs.r_key is not None:
            scores += load_clamp_terms(inputs.key_clamp_terms, head.k_offset + off_n, side, k_mask)[None, :]
        if needs_mask(n_range, off_n, BLOCK_N):
            scores = apply_mask(scores, inputs, strides, head, band, off_m, off_n)
        k, v = load_rows(k_rows, off_n, k_mask, D), load_rows(v_rows, off_n, k_mask, DV)
        scores = matmul(q, k.T, scores, PRECISION)
        dp = matmul(dout, v.T, None, PRECISION)
        ds = compute_p_ds(scores, dp, row_stats, inputs, dropout, off_m, off_n, 1)[1]
        p_sum += tl.sum(compute_p(scores, row_stats, 1), 1)
        dclamp += tl.sum(ds, 1)
        dq = matmul(break_dot_chain(round_operand(ds, q.dtype, PRECISION)), k, dq, PRECISION)
    return dq, p_sum, dclamp


def compute_dq(config: Config, attention: Attention, args: KernelArgs, gradients: Gradients) -> None:
    num_splits = config.get_query_grid(attention)[1]
    outputs = {"dq_ptr": gradients.q, "dgate_ptr": gradients.bias_gate}
    partials = {
        name: gradient.new_empty((len(gradient), num_splits, *gradient.shape[1:]), dtype=torch.float32)
        for name, gradient in outputs.items()
        if gradient is not None and num_splits > 1
    }
    _launch_dq(config, attention, args | outputs | {name: partials[name].flatten(0, 1) for name in partials})
    for name, gradient in outputs.items():
        if gradient is not None and name in partials:
            gradient.copy_(partials[name].sum(1))


def compute_row_sums(config: Config, attention: Attention, args: KernelArgs) -> Tensor:
    """Return `PackedQueries.row_sums`."""
    partials = attention.q.new_empty((*attention.q.shape[:3], config.get_query_grid(attention)[1], 2))
    _launch_dq(config, attention, args | {"row_sum_partials": partials, "accums": TableAccums()})
    return partials.sum(-2)


def _launch_dq(config: Config, attention: Attention, args: KernelArgs) -> None:
    """Compute those of the kernel's outputs that `args` holds."""
    num_tiles, num_splits = config.get_query_grid(attention)
    launch(
        rel_attention_bwd_dq_kernel,
        (num_tiles * num_splits,),
        attention.q.device,
        **dict.fromkeys(("dq_ptr", "dgate_ptr", "row_sum_partials")) | args,
        dq_strides=get_strides(args.get("dq_ptr")),
        dgate_strides=get_strides(args.get("dgate_ptr")),
        scale=attention.scale,
        num_splits=num_splits,
        **compute_attn_bounds(attention.attn_mask, config.block_m),
        **config.kernel_args,
        BLOCK_M=config.block_m,
    )
