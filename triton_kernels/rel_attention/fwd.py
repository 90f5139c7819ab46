"""output = softmax(scores) v, with an online softmax.

A block owns one query tile of one head and loops over the keys. With few queries the keys are split among
`num_splits` blocks, and a second kernel combines their partial results. Saved for backward are the output,
`lse`, and for 16-bit outputs the rounding error `out_lo`: see `preprocess.py`.
"""

import torch
import triton
import triton.language as tl

from ..launch import launch
from . import tiling
from .arguments import UNSPECIALIZED, Inputs, QueryInputs, Strides
from .configs import Config
from .mask_bounds import compute_attn_bounds
from .masks import Band, BlockRange, apply_mask, is_key_mask_noncontiguous, load_key_mask, needs_mask
from .matmul import matmul
from .operands import Attention, Results
from .position import (
    compute_clamp_terms,
    compute_key_scores,
    get_clamped_range,
    get_unclamped_range,
    init_qr,
    load_bias_tile,
    load_boundary_bias,
    load_clamp_terms,
    load_queries,
    load_table_tile,
    matmul_table,
    shift_qr,
)
from .preprocess import launch_preprocess, make_query_args
from .prologue import get_kv_rows, init_head, init_query_tile
from .rows import HeadOffsets, get_tile_width, load_rows, split_batch_head, store_strided
from .scores import (
    Dropout,
    force_wgmma_wait,
    has_spare_registers,
    make_dropout_mask,
    pack_words,
    round_operand,
    unpack_words,
)
from .tiling import get_strides
from .varlen import count_tiles, locate_tile

# The initial `row_max`. With -inf, subtracting it from a masked score would give NaN.
_EMPTY_MAX = tl.constexpr(-3.0e38)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "num_splits", "max_seqlen"])
def rel_attention_fwd_kernel(
    query_inputs: QueryInputs, output: tl.tensor,
    lse: tl.tensor,  # None, as is `out_lo`, when nothing is saved
    out_lo: tl.tensor,
    partials: tl.tensor,  # [B, H, Lq, num_splits, Dv + 2] for the combine kernel, or None
    attn_bounds: tl.tensor, q_strides: tl.tuple, gate_strides: tl.tuple, output_strides: tl.tuple,
    bounds_strides: tl.tuple, scale: tl.tensor, num_splits: tl.tensor,
    max_seqlen: tl.tensor,  # a packed sequence with more tokens gives NaN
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

    offsets = head.batch_idx, head.head_idx, off_m
    q, gates = load_queries(query_inputs, q_strides, gate_strides, offsets, q_mask, scale, D, PRECISION)
    # With dropout, or without spare registers, the matmul in `_add_row_sums` would spill.
    HAS_SPARE_REGISTERS: tl.constexpr = inputs.seed is None and has_spare_registers(DV, BLOCK_M > BLOCK_N)
    SUM_WIDTH: tl.constexpr = 16 if HAS_SPARE_REGISTERS and q.dtype != tl.float32 else 1
    state = (
        tl.full((BLOCK_M,), _EMPTY_MAX, tl.float32),
        tl.zeros((BLOCK_M, SUM_WIDTH), tl.float32),
        tl.zeros((BLOCK_M, get_tile_width(DV)), tl.float32),
    )
    n_block_min, n_block_max = n_range.block_min, n_range.block_max
    if CLAMP:
        n_block_min, n_block_max = get_unclamped_range(
            n_range, head, table_offset + n_range.block_min - off_m, BLOCK_M, BLOCK_N
        )
        # Unrolled: Triton would carry `state` around a loop in several layouts, and compute each.
        for side in tl.static_range(2):
            clamp_terms = compute_clamp_terms(q, query_inputs, inputs, strides, head, side, scale, D)
            if inputs.distance_bias is not None:
                clamp_terms += gates * load_boundary_bias(
                    inputs.distance_bias, strides.distance_bias, head, side
                )
            subrange = get_clamped_range(n_range, n_block_min, n_block_max, side)
            state = _run_mainloop(
                state, q, clamp_terms, side, off_m, subrange, n_range, inputs, strides, head, band, dropout,
                D, DV, PRECISION, STAGES, CLAMP, BLOCK_N,
            )  # fmt: skip
    row_max, row_sum, acc = _run_mainloop(
        state, q, gates, None, off_m, (n_block_min, n_block_max), n_range, inputs, strides, head, band,
        dropout, D, DV, PRECISION, STAGES, CLAMP, BLOCK_N,
    )  # fmt: skip

    row_sum, acc = tl.max(row_sum, 1), acc * keep_scale
    if inputs.query_mask is not None:
        row_sum = tl.where(q_mask, row_sum, 0.0)
    if inputs.cu_seqlens is not None:
        acc = tl.where(tile.key_end - tile.seq_start > max_seqlen, float("nan"), acc)
    if partials is None:
        _store_output(
            output, lse, out_lo, output_strides, offsets, head.q_offset, mask_m, row_max, row_sum, acc, DV
        )
    else:
        offs_m = head.q_offset + off_m + tl.arange(0, BLOCK_M)
        partial_ptrs = partials + (offs_m * num_splits + split_idx) * (DV + 2)
        offs_d = tl.arange(0, get_tile_width(DV))[None, :]
        tl.store(partial_ptrs[:, None] + offs_d, acc, mask_m[:, None] & (offs_d < DV))
        tl.store(partial_ptrs + DV, row_max, mask_m)
        tl.store(partial_ptrs + DV + 1, row_sum, mask_m)


@triton.jit
def _run_mainloop(
    state: tl.tuple, q: tl.tensor,
    query_terms: tl.tensor,  # the gates, or in a clamped subrange the queries' clamp terms
    side: tl.tensor,  # 0 or 1; None unless `subrange` is clamped
    off_m: tl.tensor, subrange: tl.tuple, n_range: BlockRange, inputs: Inputs, strides: Strides,
    head: HeadOffsets, band: Band, dropout: Dropout,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CLAMP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Update `(row_max, row_sum, acc)` by online softmax over the keys of `subrange`."""
    row_max, row_sum, acc = state
    n_block_min, n_block_max = subrange
    k_rows, v_rows = get_kv_rows(inputs, strides, head)
    is_noncontiguous = is_key_mask_noncontiguous(inputs, head)
    if side is None:
        lower, qr_prev = init_qr(
            q, inputs, strides, head, head.table_offset + n_block_min - off_m, D, PRECISION, BLOCK_N, CLAMP
        )
        lower_words, qr_prev_words = pack_words(lower), pack_words(qr_prev)
    if n_block_min < n_block_max:
        tl.assume(n_block_min < n_block_max)  # or ptxas serializes the wgmmas
        for off_n in tl.range(n_block_min, n_block_max, BLOCK_N, num_stages=STAGES):
            row = head.table_offset + off_n - off_m
            k_mask = load_key_mask(inputs, head, band, off_n, n_block_max, is_noncontiguous, BLOCK_N)
            scores = tl.zeros((q.shape[0], BLOCK_N), tl.float32)
            if side is None and inputs.r is not None:
                tile = load_table_tile(inputs.r, strides.r, head, row, D, BLOCK_N, CLAMP)
                qr = matmul_table(q, tile, inputs.r_bias, strides, head, row, PRECISION)
                scores, upper = shift_qr(
                    unpack_words(lower_words, q.dtype), unpack_words(qr_prev_words, q.dtype), qr
                )
                lower_words, qr_prev_words = pack_words(upper), pack_words(qr)
            if side is not None and inputs.r_key is not None:
                key_clamp_terms = load_clamp_terms(
                    inputs.key_clamp_terms, head.k_offset + off_n, side, k_mask
                )
                scores = query_terms[:, None] + key_clamp_terms[None, :]
            k = load_rows(k_rows, off_n, k_mask, D)
            scores = matmul(q, k.T, scores, PRECISION)
            if side is None:
                if inputs.r_key is not None:
                    scores += compute_key_scores(k, inputs, strides, head, row, D, PRECISION, CLAMP)
                if inputs.distance_bias is not None:
                    scores += query_terms[:, None] * load_bias_tile(inputs, strides, head, row, scores, 1)
            if needs_mask(n_range, off_n, BLOCK_N):
                scores = apply_mask(scores, inputs, strides, head, band, off_m, off_n)

            if side is not None and inputs.r_key is None:  # a per-row constant changes only `row_max`
                tile_max = tl.max(scores, 1)
                new_max = tl.maximum(row_max, tile_max + query_terms)
                shift = tl.maximum(new_max - query_terms, tile_max)  # the sum may round `tile_max` away
            else:
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                shift = new_max
            p, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(row_max - new_max)
            p = round_operand(p, q.dtype, PRECISION)
            row_max, row_sum = new_max, _add_row_sums(row_sum * rescale[:, None], p)
            if inputs.seed is not None:
                p = tl.where(make_dropout_mask(dropout, off_m, off_n, p, 1), p, 0.0)
            v = load_rows(v_rows, off_n, k_mask, DV)
            acc = matmul(p, v, acc * rescale[:, None], PRECISION)
            if CLAMP or inputs.r_bias is None:
                acc = force_wgmma_wait(acc)
    return row_max, row_sum, acc


@triton.jit
def _add_row_sums(row_sum: tl.tensor, p: tl.tensor) -> tl.tensor:
    """Add `p`'s row sums to each column of `row_sum`. Summing the rounded `p` keeps the mean of `v` exact.

    A matmul with ones avoids unpacking a 16-bit `p`, which would lengthen the loop by a tenth.
    """
    if row_sum.shape[1] == 1:
        row_sum += tl.sum(p.to(tl.float32), 1, keep_dims=True)
    else:
        row_sum = tl.dot(p, tl.full((p.shape[1], row_sum.shape[1]), 1.0, p.dtype), row_sum)
    return row_sum


@triton.jit(do_not_specialize=["num_heads", "query_length", "num_splits"])
def rel_attention_fwd_combine_kernel(
    partials: tl.tensor, output: tl.tensor, lse: tl.tensor, out_lo: tl.tensor, output_strides: tl.tuple,
    num_heads: tl.tensor, query_length: tl.tensor, num_splits: tl.tensor,
    DV: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A block owns one query."""
    row = tl.program_id(0)
    batch_idx, head_idx = split_batch_head(row // query_length, num_heads)
    off_m, split_mask = row % query_length, tl.arange(0, MAX_SPLITS) < num_splits
    partial_ptrs = partials + (row.to(tl.int64) * num_splits + tl.arange(0, MAX_SPLITS)) * (DV + 2)
    offs_d = tl.arange(0, get_tile_width(DV))[None, :]
    acc = tl.load(partial_ptrs[:, None] + offs_d, split_mask[:, None] & (offs_d < DV), other=0.0)
    row_max = tl.load(partial_ptrs + DV, split_mask, other=_EMPTY_MAX)
    row_sum = tl.load(partial_ptrs + DV + 1, split_mask, other=0.0)

    combined_max = tl.max(row_max, 0, keep_dims=True)
    rescale = tl.exp2(row_max - combined_max)
    combined_sum = tl.sum(row_sum * rescale, 0, keep_dims=True)
    combined_acc = tl.sum(acc * rescale[:, None], 0, keep_dims=True)
    offsets, mask_m = (batch_idx, head_idx, off_m), tl.full((1,), True, tl.int1)
    _store_output(
        output, lse, out_lo, output_strides, offsets, row - off_m, mask_m, combined_max, combined_sum,
        combined_acc, DV,
    )  # fmt: skip


@triton.jit
def _store_output(
    output: tl.tensor, lse: tl.tensor, out_lo: tl.tensor, output_strides: tl.tuple, offsets: tl.tuple,
    q_offset: tl.tensor, mask_m: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor,
    DV: tl.constexpr,
) -> None:  # fmt: skip
    out = tl.where(row_sum[:, None] == 0, 0.0, acc * (1 / row_sum)[:, None])
    store_strided(output, output_strides, offsets, mask_m, out, DV)
    if lse is not None:
        offs_m = q_offset + offsets[2] + tl.arange(0, mask_m.shape[0])
        tl.store(lse + offs_m, tl.where(row_sum == 0, float("inf"), row_max + tl.log2(row_sum)), mask_m)
    if out_lo is not None:
        residual = out - out.to(output.dtype.element_ty).to(tl.float32)
        store_strided(out_lo, output_strides, offsets, mask_m, residual, DV)


def launch_forward(config: Config, attention: Attention, results: Results) -> None:
    q, (batch_size, num_heads, query_length, value_size) = attention.q, results.output.shape
    num_tiles, num_splits = config.get_query_grid(attention)
    partials = None
    if num_splits > 1:
        partials = q.new_empty((*q.shape[:3], num_splits, value_size + 2), dtype=torch.float32)
    output_args = results._asdict() | {"output_strides": get_strides(results.output)}
    output_args |= {"partials": partials, "num_splits": num_splits}
    launch(
        rel_attention_fwd_kernel,
        (num_tiles * num_splits,),
        q.device,
        **make_query_args(attention),
        **output_args,
        max_seqlen=attention.max_seqlen,
        **compute_attn_bounds(attention.attn_mask, config.block_m),
        **launch_preprocess(attention),
        **config.kernel_args,
        BLOCK_M=config.block_m,
    )
    if num_splits > 1:
        launch(
            rel_attention_fwd_combine_kernel,
            (batch_size * num_heads * query_length,),
            q.device,
            **output_args,
            num_heads=num_heads,
            query_length=query_length,
            DV=value_size,
            MAX_SPLITS=tiling.MAX_SPLITS,
        )
