"""Computes dk and dv, and accumulates the gradients of the content bias and `r_key`:

    dv = p^T dout,    dk = scale * (ds^T (q + content_bias) + ds_unshifted r_key)
    dcontent_bias = scale * sum_j (sum_i ds[i, j]) k[j],    dr_key = scale * ds_unshifted^T k

A block owns one key tile of one head and loops over the queries, with BLOCK_M = BLOCK_N. Its tiles are
transposed, with a row for each key, so that they enter the next matmul directly from registers. It treats
`r_key` as `bwd_dq.py` treats `r`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from . import tiling
from .arguments import UNSPECIALIZED, Inputs, KernelArgs, PackedQueries, Strides, TableAccums
from .configs import Config
from .mask_bounds import compute_attn_bounds
from .masks import (
    Band,
    BlockRange,
    apply_mask_transposed,
    clear_range_unless,
    get_query_range,
    intersect_attn_bounds,
    load_key_mask,
    needs_mask,
)
from .matmul import copy_operand, matmul
from .operands import Attention, Gradients
from .position import (
    compute_position_scores_t,
    get_boundary_row,
    get_clamped_range,
    get_unclamped_range,
    load_bias_tile,
    load_clamp_terms,
    load_table_row,
    load_table_tile,
    matmul_table,
    reverse_row,
)
from .prologue import init_head
from .rows import (
    HeadOffsets,
    get_head_rows,
    get_packed_rows,
    get_tile_width,
    load_rows,
    load_strided,
    make_range_mask,
    store_strided,
)
from .scores import (
    LN_2,
    Dropout,
    break_dot_chain,
    compute_p_ds,
    load_row_stats,
    pack_words,
    rel_shift,
    rel_shift_bwd,
    round_operand,
    unpack_words,
)
from .table_accums import PAD_ROWS, accumulate_row, accumulate_table_grad, get_accum_offset
from .tiling import get_strides
from .varlen import count_tiles, locate_tile


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "num_copies"])
def rel_attention_bwd_dkdv_kernel(
    packed: PackedQueries,
    accums: TableAccums,  # each output is None when it is not needed
    dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    bias_partials: tl.tensor,  # [B, H, num_tiles, D], float32: partial sums of dcontent_bias
    attn_bounds: tl.tensor, dk_strides: tl.tuple, dv_strides: tl.tuple, bounds_strides: tl.tuple,
    scale: tl.tensor,
    num_copies: tl.tensor,  # of `accums`: 1 or B
    inputs: Inputs, strides: Strides, num_heads: tl.tensor, query_length: tl.tensor, key_length: tl.tensor,
    num_sequences: tl.tensor, table_length: tl.tensor, table_offset: tl.tensor,
    left: tl.tensor, right: tl.tensor, chunk_size: tl.tensor, left_chunks: tl.tensor,
    drop_threshold: tl.tensor, keep_scale: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    num_tiles, pid = count_tiles(key_length, num_sequences, BLOCK_N), tl.program_id(0)
    tile = locate_tile(pid % num_tiles, inputs.cu_seqlens, num_sequences, query_length, key_length, BLOCK_N)
    if inputs.cu_seqlens is not None and tile.offset >= tile.key_end:
        if bias_partials is not None:
            _store_partial(bias_partials, tl.zeros((get_tile_width(D),), tl.float32), D)
        return
    off_n = tile.offset
    head, dropout = init_head(
        pid // num_tiles, inputs, num_heads, query_length, key_length,
        table_length, table_offset, drop_threshold, keep_scale,
    )  # fmt: skip
    band = Band(tile.seq_start, tile.query_end, tile.key_end, left, right, chunk_size, left_chunks)
    k_mask = load_key_mask(inputs, head, band, off_n, tile.key_end, True, BLOCK_N) & tile.is_valid
    m_range = clear_range_unless(get_query_range(inputs, head, band, off_n, BLOCK_N), tile.is_valid)
    m_range = intersect_attn_bounds(m_range, head, attn_bounds, bounds_strides, pid % num_tiles)
    accum_offset = get_accum_offset(head.batch_idx % num_copies, num_heads, head, PAD_ROWS)
    offsets = head.batch_idx, head.head_idx, off_n

    kv_tiles = (
        load_rows(get_head_rows(inputs.k, strides.k, head.batch_idx, head.head_idx), off_n, k_mask, D),
        load_rows(get_head_rows(inputs.v, strides.v, head.batch_idx, head.head_idx), off_n, k_mask, DV),
        k_mask,
    )
    dk = tl.zeros((BLOCK_N, get_tile_width(D)), tl.float32)
    dv = tl.zeros((BLOCK_N, get_tile_width(DV)), tl.float32)
    ds_sum = tl.zeros((BLOCK_N,), tl.float32)
    m_block_min, m_block_max = m_range.block_min, m_range.block_max
    # `k` is reloaded below: keeping it live would take registers from the loops.
    if CLAMP:
        m_block_min, m_block_max = get_unclamped_range(
            m_range, head, reverse_row(head, table_offset + off_n - m_range.block_min), BLOCK_N, BLOCK_N,
        )  # fmt: skip
        for side in range(2):
            subrange = get_clamped_range(m_range, m_block_min, m_block_max, side)
            dk, dv, range_ds_sum = _run_mainloop(
                dk, dv, kv_tiles, packed, accums, accum_offset, 1 - side, off_n, subrange, m_range, inputs,
                strides, head, band, dropout, D, DV, PRECISION, STAGES, CLAMP,
            )  # fmt: skip
            range_ds_sum = tl.where(k_mask, range_ds_sum, 0.0)
            ds_sum += range_ds_sum
            if inputs.r_key is not None and subrange[0] < subrange[1]:
                row = get_boundary_row(head, side)
                dk += range_ds_sum[:, None] * load_table_row(inputs.r_key, strides.r_key, head, row, D)
                if accums.r_key is not None:
                    accumulate_row(
                        accums.r_key, accum_offset + row, range_ds_sum,
                        load_strided(inputs.k, strides.k, offsets, k_mask, D), D,
                    )  # fmt: skip
    dk, dv, range_ds_sum = _run_mainloop(
        dk, dv, kv_tiles, packed, accums, accum_offset, None, off_n, (m_block_min, m_block_max), m_range,
        inputs, strides, head, band, dropout, D, DV, PRECISION, STAGES, CLAMP,
    )  # fmt: skip

    mask_n = make_range_mask(off_n, tile.key_end, BLOCK_N)
    if dv_ptr is not None:
        dv_scaled = tl.where(k_mask[:, None], dv * keep_scale, 0.0)
        store_strided(dv_ptr, dv_strides, offsets, mask_n, dv_scaled, DV)
    if dk_ptr is not None:
        store_strided(dk_ptr, dk_strides, offsets, mask_n, tl.where(k_mask[:, None], dk * LN_2, 0.0), D)
    if bias_partials is not None:
        range_ds_sum = tl.where(k_mask, (ds_sum + range_ds_sum) * scale, 0.0)
        partial = tl.sum(load_strided(inputs.k, strides.k, offsets, k_mask, D) * range_ds_sum[:, None], 0)
        _store_partial(bias_partials, partial, D)


@triton.jit
def _store_partial(bias_partials: tl.tensor, partial: tl.tensor, D: tl.constexpr) -> None:
    offs_d = tl.arange(0, get_tile_width(D))
    tl.store(bias_partials + tl.program_id(0).to(tl.int64) * D + offs_d, partial, offs_d < D)


@triton.jit
def _run_mainloop(
    dk: tl.tensor, dv: tl.tensor, kv_tiles: tl.tuple, packed: PackedQueries, accums: TableAccums,
    accum_offset: tl.tensor,
    side: tl.tensor,  # 0 or 1, for the tables in their original order; None unless `subrange` is clamped
    off_n: tl.tensor, subrange: tl.tuple, m_range: BlockRange, inputs: Inputs, strides: Strides,
    head: HeadOffsets, band: Band, dropout: Dropout,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Accumulate `dk` and `dv` over the queries of `subrange`; also return each key's sum of `ds`."""
    k, v, k_mask = kv_tiles
    m_block_min, m_block_max = subrange
    BLOCK_N: tl.constexpr = k.shape[0]
    HAS_R: tl.constexpr = side is None and inputs.r is not None
    HAS_R_KEY: tl.constexpr = side is None and inputs.r_key is not None
    REUSE_TILE: tl.constexpr = HAS_R and STAGES > 2  # carry the tile of `r` across iterations
    # Hoisted out of the loop, the bfloat16 parts of `k` and `v` would spill.
    IS_SPLIT: tl.constexpr = PRECISION == "bf16x6"
    ds_sum = tl.zeros((BLOCK_N,), tl.float32)
    if m_block_min < m_block_max:
        tl.assume(m_block_min < m_block_max)  # or ptxas serializes the wgmmas
        first_row = reverse_row(head, head.table_offset + off_n - m_block_min)
        if REUSE_TILE:
            prev_tile = pack_words(
                load_table_tile(
                    inputs.r, strides.r, head, head.table_offset + off_n - m_block_min, D, BLOCK_N, CLAMP
                )
            )
        if HAS_R_KEY:
            tile = load_table_tile(inputs.r_key, strides.r_key, head, first_row - BLOCK_N, D, BLOCK_N, CLAMP)
            lower = matmul_table(copy_operand(k, PRECISION), tile, None, strides, head, first_row, PRECISION)
            lower_words = pack_words(break_dot_chain(lower))
            ds_prev_words = pack_words(tl.zeros((BLOCK_N, BLOCK_N), k.dtype))
        if side is not None and inputs.r_key is not None:
            key_clamp_terms = load_clamp_terms(inputs.key_clamp_terms, head.k_offset + off_n, side, k_mask)
        for off_m in tl.range(m_block_min, m_block_max, BLOCK_N, num_stages=STAGES, disable_licm=IS_SPLIT):
            row, mask_m = head.table_offset + off_n - off_m, make_range_mask(off_m, m_block_max, BLOCK_N)
            q = load_rows(get_packed_rows(packed.q, head.q_offset, D), off_m, mask_m, D)
            scores = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
            if HAS_R:
                lower_tile = load_table_tile(inputs.r, strides.r, head, row - BLOCK_N, D, BLOCK_N, CLAMP)
                if REUSE_TILE:
                    upper_tile, prev_tile = unpack_words(prev_tile, q.dtype), pack_words(lower_tile)
                else:
                    upper_tile = load_table_tile(inputs.r, strides.r, head, row, D, BLOCK_N, CLAMP)
                scores = compute_position_scores_t(
                    q, lower_tile, upper_tile, inputs.r_bias, strides, head, row, PRECISION
                )
            if HAS_R_KEY:
                key_row = reverse_row(head, row)
                new_tile = load_table_tile(inputs.r_key, strides.r_key, head, key_row, D, BLOCK_N, CLAMP)
                upper = matmul_table(k, new_tile, None, strides, head, key_row, PRECISION)
                scores += rel_shift(unpack_words(lower_words, k.dtype), upper)
                lower_words = pack_words(upper)
            if side is not None:
                scores += load_clamp_terms(packed.clamp_terms, head.q_offset + off_m, side, mask_m)[None, :]
                if inputs.r_key is not None:
                    scores += key_clamp_terms[:, None]
            if needs_mask(m_range, off_m, BLOCK_N):
                scores = apply_mask_transposed(scores, inputs, strides, head, band, off_m, off_n)
            if HAS_R and not REUSE_TILE and not IS_SPLIT:
                # Without wgmma a load stays in registers for all its uses. The redundant mask defeats CSE.
                q = load_rows(
                    get_packed_rows(packed.q, head.q_offset, D), off_m, mask_m & (off_m < m_block_max), D
                )
            scores = matmul(k, q.T, scores, PRECISION)
            dout = load_rows(get_packed_rows(packed.dout, head.q_offset, DV), off_m, mask_m, DV)
            dp = matmul(v, dout.T, None, PRECISION)
            row_stats = load_row_stats(packed, head.q_offset + off_m, mask_m)
            if side is None and inputs.distance_bias is not None:
                scores += row_stats.gates[None, :] * load_bias_tile(inputs, strides, head, row, scores, 0)
            p, ds = compute_p_ds(scores, dp, row_stats, inputs, dropout, off_m, off_n, 0)
            ds_sum += tl.sum(ds, 1)
            if HAS_R_KEY:  # a masked key's `ds` may be infinite, and dr_key sums over the keys
                ds = tl.where(k_mask[:, None], ds, 0.0)
            p = break_dot_chain(round_operand(p, k.dtype, PRECISION))
            ds = break_dot_chain(round_operand(ds, k.dtype, PRECISION))
            dv = matmul(p, dout, dv, PRECISION)
            dk = matmul(ds, q, dk, PRECISION)
            if HAS_R_KEY:
                ds_unshifted = rel_shift_bwd(unpack_words(ds_prev_words, k.dtype), ds)
                dk = _add_position_dk(
                    break_dot_chain(dk), ds_unshifted, k, accums, accum_offset, key_row - BLOCK_N, inputs,
                    strides, head, D, PRECISION, CLAMP,
                )  # fmt: skip
                ds_prev_words = pack_words(ds)
        if HAS_R_KEY:
            ds_prev = unpack_words(ds_prev_words, k.dtype)
            ds_last = rel_shift_bwd(ds_prev, tl.zeros_like(ds_prev))
            last_row = first_row + (tl.cdiv(m_block_max - m_block_min, BLOCK_N) - 1) * BLOCK_N
            dk = _add_position_dk(
                dk, ds_last, k, accums, accum_offset, last_row, inputs, strides, head, D, PRECISION, CLAMP
            )
    return dk, dv, ds_sum


@triton.jit
def _add_position_dk(
    dk: tl.tensor, ds_unshifted: tl.tensor, k: tl.tensor, accums: TableAccums, accum_offset: tl.tensor,
    row: tl.tensor, inputs: Inputs, strides: Strides, head: HeadOffsets,
    D: tl.constexpr, PRECISION: tl.constexpr, CLAMP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if accums.r_key is not None:
        accumulate_table_grad(accums.r_key, accum_offset, row, ds_unshifted, k, D, PRECISION)
    tile = load_table_tile(inputs.r_key, strides.r_key, head, row, D, k.shape[0], CLAMP)
    return matmul(ds_unshifted, tile, dk, PRECISION)


def compute_dkdv(
    config: Config, attention: Attention, args: KernelArgs, gradients: Gradients
) -> Tensor | None:
    """Return each block's partial sum of the content bias's gradient."""
    k, mask = attention.k, attention.attn_mask
    batch_size, num_heads, key_length, head_size = k.shape
    num_tiles, partials = tiling.count_tiles(attention, key_length, config.block_n), None
    if gradients.content_bias is not None:
        partials = k.new_empty((batch_size, num_heads, num_tiles, head_size), dtype=torch.float32)
    launch(
        rel_attention_bwd_dkdv_kernel,
        (batch_size * num_heads * num_tiles,),
        k.device,
        dk_ptr=gradients.k,
        dv_ptr=gradients.v,
        bias_partials=partials,
        dk_strides=get_strides(gradients.k),
        dv_strides=get_strides(gradients.v),
        scale=attention.scale,
        **compute_attn_bounds(None if mask is None else mask.mT, config.block_n),
        **args,
        **config.kernel_args,
    )
    return partials
