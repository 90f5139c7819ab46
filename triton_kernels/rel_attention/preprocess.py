"""The first kernel of each pass. It has several independent tasks, and block `n` does tile `n` of each.

It fills the last fields of `Inputs`. For backward it also zeroes the accumulators, fills `PackedQueries`, and
computes

    delta[i] = sum_j p[i, j] * dp[i, j] = dout[i] . output[i]

An error in `delta` reaches dq multiplied by the mean key. If the values have a nonzero mean, as trained ones
do, rounding the output to 16 bits is such an error, so `out_lo` is added back. In float32 without TF32, the
rounding of `delta` itself matters, and that of `lse` scales a whole row of `p`. So `bwd_dq.compute_row_sums`
first sums each row of `ds` and of `p`, which are 0 and 1 in exact arithmetic. Later kernels correct `delta`
with the sum of `ds`, and divide `p` by its own sum.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.dropout import get_dropout_kernel_args
from ..._runtime.sizes import cdiv, round_up
from ..launch import launch
from . import tiling
from .arguments import Inputs, KernelArgs, PackedQueries, QueryInputs, Strides
from .mask_bounds import BOUNDS_BLOCK, store_mask_bounds
from .matmul import get_matmul_precision
from .operands import Attention, Results
from .position import (
    compute_clamp_terms,
    compute_r_bias,
    get_boundary_row,
    load_boundary_bias,
    load_queries,
    load_table_row,
)
from .rows import (
    ROW_ALIGNMENT,
    get_head_offsets,
    get_head_rows,
    get_packed_rows,
    load_strided,
    make_range_mask,
    split_batch_head,
    store_rows,
    store_strided,
)
from .scores import LOG2_E, round_operand
from .tiling import get_batch_and_heads, get_strides, unexpand

BLOCK_M = tl.constexpr(16)  # rows of the queries, the keys or a table per block
CLEAR_BLOCK = tl.constexpr(2048)  # accumulator elements that a block zeroes
_MAX_ROW_STRIDE = 2**23  # 32-bit offsets cover a tile of 128 such rows


@triton.jit(
    do_not_specialize=[
        *("batch_size", "num_heads", "query_length", "key_length", "table_length", "table_offset"),
        *("r_batch", "r_key_batch", "r_key_heads", "bias_heads", "num_clear_blocks"),
    ]
)
def rel_attention_preprocess_kernel(
    query_inputs: QueryInputs,
    r_key: tl.tensor,  # these two are the op's inputs, which `inputs` holds converted
    distance_bias: tl.tensor, inputs: Inputs,
    packed: PackedQueries,  # None in forward, as are the next four
    dout: tl.tensor, output: tl.tensor, out_lo: tl.tensor,
    accums: tl.tensor,  # the flat buffer of `TableAccums`
    strides: Strides, q_strides: tl.tuple, gate_strides: tl.tuple, r_key_strides: tl.tuple,
    bias_strides: tl.tuple, dout_strides: tl.tuple, output_strides: tl.tuple, out_lo_strides: tl.tuple,
    batch_size: tl.tensor, num_heads: tl.tensor, query_length: tl.tensor, key_length: tl.tensor,
    table_length: tl.tensor, table_offset: tl.tensor, r_batch: tl.tensor, r_key_batch: tl.tensor,
    r_key_heads: tl.tensor, bias_heads: tl.tensor, num_clear_blocks: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, CONVERT_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    pid, pid_i64 = tl.program_id(0), tl.program_id(0).to(tl.int64)
    DTYPE: tl.constexpr = query_inputs.q.dtype.element_ty
    if accums is not None and pid < num_clear_blocks:
        tl.store(
            accums + pid_i64 * CLEAR_BLOCK + tl.arange(0, CLEAR_BLOCK), tl.zeros((CLEAR_BLOCK,), tl.float32)
        )
    if inputs.key_bounds is not None and pid < batch_size:
        mask_ptrs = inputs.key_mask + pid_i64 * key_length
        store_mask_bounds(inputs.key_bounds + 3 * pid_i64, mask_ptrs, 0, 1, 1, key_length, 1, BOUNDS_BLOCK)
    if inputs.query_bounds is not None and pid < batch_size:
        mask_ptrs = inputs.query_mask + pid_i64 * query_length
        store_mask_bounds(
            inputs.query_bounds + 3 * pid_i64, mask_ptrs, 0, 1, 1, query_length, 1, BOUNDS_BLOCK
        )

    if inputs.r_bias is not None:
        offsets, mask = _locate_rows(num_heads, table_length)
        if offsets[0] < r_batch:
            terms = compute_r_bias(
                load_strided(inputs.r, strides.r, offsets, mask, D), query_inputs, offsets[1], scale, D
            )
            r_bias_ptr = inputs.r_bias + offsets[0] * strides.r_bias[0] + offsets[1] * strides.r_bias[1]
            tl.store(r_bias_ptr + offsets[2] + tl.arange(0, BLOCK_M), terms, mask)

    if r_key is not None:
        offsets, mask = _locate_rows(r_key_heads, table_length)
        if offsets[0] < r_key_batch:
            last_row = r_key + (table_length - 1).to(tl.int64) * r_key_strides[2]
            reversed_strides = r_key_strides[0], r_key_strides[1], -r_key_strides[2], r_key_strides[3]
            rows = load_strided(last_row, reversed_strides, offsets, mask, D)
            rows = round_operand(rows * (scale * LOG2_E), DTYPE, PRECISION)
            store_rows(
                get_head_rows(inputs.r_key, strides.r_key, offsets[0], offsets[1]), offsets[2], mask, rows, D
            )

    if CONVERT_BIAS:
        offsets, mask = _locate_rows(bias_heads, table_length)
        if offsets[0] == 0:
            bias = load_strided(distance_bias, bias_strides, offsets, mask, 1)
            store_strided(inputs.distance_bias, strides.distance_bias, offsets, mask, bias, 1)

    if inputs.key_clamp_terms is not None:
        offsets, mask = _locate_rows(num_heads, key_length)
        if offsets[0] < batch_size:
            index = offsets[0] * num_heads + offsets[1]
            head = get_head_offsets(index, num_heads, query_length, key_length, table_length, table_offset)
            k = load_strided(inputs.k, strides.k, offsets, mask, D)
            clamp_terms = inputs.key_clamp_terms + 2 * (head.k_offset + offsets[2] + tl.arange(0, BLOCK_M))
            for side in tl.static_range(2):
                boundary = load_table_row(r_key, r_key_strides, head, get_boundary_row(head, side), D)
                boundary = round_operand(boundary * (scale * LOG2_E), DTYPE, PRECISION).to(tl.float32)
                tl.store(clamp_terms + side, tl.sum(k * boundary, 1).to(DTYPE).to(tl.float32), mask)

    if dout is not None:  # Triton 3.6 cannot compare `packed`, a tuple that holds None, with None
        offsets, mask = _locate_rows(num_heads, query_length)
        if offsets[0] < batch_size:
            index = offsets[0] * num_heads + offsets[1]
            head = get_head_offsets(index, num_heads, query_length, key_length, table_length, table_offset)
            offs_m = head.q_offset + offsets[2] + tl.arange(0, BLOCK_M)
            # A fully masked row has p = 0, which a NaN in `q` or `dout` must not turn into NaN.
            q_mask = tl.load(packed.lse + offs_m, mask, other=float("inf")) != float("inf")
            q, gates = load_queries(
                query_inputs, q_strides, gate_strides, offsets, q_mask, scale, D, PRECISION
            )
            store_rows(get_packed_rows(packed.q, head.q_offset, D), offsets[2], mask, q, D)
            if packed.gates is not None:
                tl.store(packed.gates + offs_m, gates, mask)
            if packed.clamp_terms is not None:
                for side in tl.static_range(2):
                    terms = compute_clamp_terms(q, query_inputs, inputs, strides, head, side, scale, D)
                    if distance_bias is not None:
                        terms += gates * load_boundary_bias(distance_bias, bias_strides, head, side)
                    tl.store(packed.clamp_terms + 2 * offs_m + side, terms, mask)

            dout_tile = round_operand(load_strided(dout, dout_strides, offsets, q_mask, DV), DTYPE, PRECISION)
            store_rows(get_packed_rows(packed.dout, head.q_offset, DV), offsets[2], mask, dout_tile, DV)
            out = load_strided(output, output_strides, offsets, mask, DV)
            if out_lo is not None:
                out += load_strided(out_lo, out_lo_strides, offsets, mask, DV)
            tl.store(packed.delta + offs_m, tl.sum(dout_tile.to(tl.float32) * out, 1), mask)


@triton.jit
def _locate_rows(num_heads: tl.tensor, length: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """Return the offsets of the block's rows in a tensor `[any, num_heads, length, D]`, and their mask."""
    num_tiles, pid = tl.cdiv(length, BLOCK_M), tl.program_id(0)
    batch_idx, head_idx = split_batch_head(pid // num_tiles, num_heads)
    off_m = pid % num_tiles * BLOCK_M
    return (batch_idx, head_idx, off_m), make_range_mask(off_m, length, BLOCK_M)


def launch_preprocess(
    attention: Attention,
    results: Results | None = None,
    dout: Tensor | None = None,
    accums: Tensor | None = None,
) -> KernelArgs:
    """Return the arguments that the main kernels share. Only backward passes the last three parameters."""
    batch_size, num_heads, query_length, head_size = attention.q.shape
    key_length, value_size = attention.v.shape[2:]
    dropout = get_dropout_kernel_args(attention.dropout)
    inputs = _make_inputs(attention, dropout.pop("seed"), is_backward=results is not None)
    common = {
        "inputs": inputs,
        "strides": Strides(
            *map(_get_mainloop_strides, (inputs.k, inputs.v, inputs.r, inputs.r_key)),
            *map(get_strides, (inputs.r_bias, inputs.distance_bias, inputs.attn_mask)),
        ),
        "num_heads": num_heads,
        "query_length": query_length,
        "key_length": key_length,
        "table_length": attention.table_length,
        "table_offset": attention.table_offset,
        "D": head_size,
        "DV": value_size,
        "PRECISION": get_matmul_precision(attention.q.dtype, max(head_size, value_size)),
    }
    packed = None if results is None else _make_packed_queries(attention, results)
    output, _, out_lo = results or (None, None, None)

    converted_bias = None if inputs.distance_bias is attention.distance_bias else inputs.distance_bias
    shapes = [table.shape[:3] for table in (inputs.r_bias, inputs.r_key, converted_bias) if table is not None]
    shapes += [(batch_size, num_heads, key_length)] * (inputs.key_clamp_terms is not None)
    shapes += [(batch_size, num_heads, query_length)] * (packed is not None)
    shapes += [(batch_size, 1, 1)] * (inputs.key_bounds is not None)
    grid_sizes = [math.prod(shape[:2]) * cdiv(shape[2], BLOCK_M.value) for shape in shapes]
    num_clear_blocks = 0 if accums is None else accums.numel() // CLEAR_BLOCK.value
    r_key_batch, r_key_heads = get_batch_and_heads(inputs.r_key)
    launch(
        rel_attention_preprocess_kernel,
        (max([num_clear_blocks, *grid_sizes]),),
        attention.q.device,
        **make_query_args(attention),
        r_key=attention.r_key,
        distance_bias=attention.distance_bias,
        packed=packed,
        dout=dout,
        output=output,
        out_lo=out_lo,
        accums=accums,
        r_key_strides=get_strides(attention.r_key),
        bias_strides=get_strides(attention.distance_bias),
        dout_strides=get_strides(dout),
        output_strides=get_strides(output),
        out_lo_strides=get_strides(out_lo),
        batch_size=batch_size,
        r_batch=get_batch_and_heads(inputs.r_bias)[0],
        r_key_batch=r_key_batch,
        r_key_heads=r_key_heads,
        bias_heads=get_batch_and_heads(converted_bias)[1],
        num_clear_blocks=num_clear_blocks,
        **common,
        CONVERT_BIAS=converted_bias is not None,
    )
    common |= {"num_sequences": attention.num_sequences, "CLAMP": attention.clamp}
    common |= tiling.get_bounded_band(attention)._asdict() | dropout
    return common if packed is None else common | {"packed": packed}


def make_query_args(attention: Attention) -> KernelArgs:
    biases = _make_contiguous(attention.content_bias), _make_contiguous(attention.position_bias)
    return {
        "query_inputs": QueryInputs(attention.q, *biases, attention.bias_gate),
        "q_strides": get_strides(attention.q),
        "gate_strides": get_strides(attention.bias_gate),
        "scale": attention.scale,
    }


def has_r_bias(attention: Attention) -> bool:
    has_bias = attention.content_bias is not None or attention.position_bias is not None
    return has_bias and attention.r is not None


def _make_inputs(attention: Attention, seed: Tensor | None, is_backward: bool) -> Inputs:
    q, r, bias = attention.q, attention.r, attention.distance_bias
    batch_size, num_heads, _, head_size = q.shape
    # Rounded up, so that the strides' alignment does not depend on the length.
    num_rows = round_up(attention.table_length, ROW_ALIGNMENT)
    r_key = r_bias = key_clamp_terms = None
    if r is not None and has_r_bias(attention):
        r_bias = q.new_empty((len(unexpand(r, 1)), num_heads, num_rows, 1), dtype=torch.float32)
    if attention.r_key is not None:
        r_key = q.new_empty((*unexpand(attention.r_key, 2).shape[:3], round_up(head_size, ROW_ALIGNMENT)))
    if attention.r_key is not None and attention.clamp:
        key_clamp_terms = q.new_empty((*attention.k.shape[:3], 2), dtype=torch.float32)
    if bias is not None and (bias.dtype != torch.float32 or get_strides(bias)[2] > 1 or not bias.stride(2)):
        bias = q.new_empty((1, unexpand(bias, 2).shape[1], num_rows, 1), dtype=torch.float32)

    def make_bounds(mask: Tensor | None) -> Tensor | None:
        return None if mask is None else q.new_empty((batch_size, 3), dtype=torch.int32)

    return Inputs(
        k=_ensure_aligned(attention.k),
        v=_ensure_aligned(attention.v),
        r=None if r is None else _ensure_aligned(r),
        distance_bias=bias,
        query_mask=_make_contiguous(attention.query_mask),
        key_mask=_make_contiguous(attention.key_mask),
        attn_mask=attention.attn_mask,
        cu_seqlens=_make_contiguous(attention.cu_seqlens),
        seed=seed,
        r_key=r_key,
        r_bias=r_bias,
        key_clamp_terms=key_clamp_terms,
        query_bounds=make_bounds(attention.query_mask) if is_backward else None,
        key_bounds=make_bounds(attention.key_mask),
    )


def _make_packed_queries(attention: Attention, results: Results) -> PackedQueries:
    q, num_rows = attention.q, math.prod(attention.q.shape[:3])
    return PackedQueries(
        q=q.new_empty((num_rows, round_up(q.shape[3], ROW_ALIGNMENT))),
        dout=q.new_empty((num_rows, round_up(attention.v.shape[3], ROW_ALIGNMENT))),
        lse=_make_contiguous(results.lse),  # saved-tensor hooks may change strides
        delta=q.new_empty(num_rows, dtype=torch.float32),
        gates=None if attention.bias_gate is None else q.new_empty(num_rows, dtype=torch.float32),
        clamp_terms=q.new_empty((num_rows, 2), dtype=torch.float32) if attention.clamp else None,
    )


def _make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _ensure_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy with the layout that `rows.Rows` requires."""
    batch_stride, _, row_stride, _ = get_strides(tensor)
    # In an [L, B, ...] layout each batch size would recompile: see `_get_mainloop_strides`.
    if tiling.has_aligned_rows(tensor, ROW_ALIGNMENT, _MAX_ROW_STRIDE) and not 0 < batch_stride < row_stride:
        return tensor
    return tiling.make_padded_copy(tensor, ROW_ALIGNMENT)


def _get_mainloop_strides(tensor: Tensor | None) -> tuple[Any, ...]:
    """The row stride is constant for a model. As a constexpr it saves two registers for each load."""
    batch_stride, head_stride, row_stride, column_stride = get_strides(tensor)
    if tensor is not None and tensor.shape[2] == 1:
        row_stride = tensor.shape[3]
    return batch_stride, head_stride, tl.constexpr(row_stride), column_stride
