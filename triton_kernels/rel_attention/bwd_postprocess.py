"""The last kernel of backward: converts the float32 accumulators to the gradients of the tables and biases.

    dr = ln(2) * accums.r + scale * accums.r_bias (position_bias - content_bias)
    dposition_bias = scale * sum_row accums.r_bias[row] r[row]

A table's gradient sums over the copies and heads that share it, and with `clamp` each boundary row adds its
padding rows. Block `n` computes tile `n` of each gradient, in a fixed order.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import launch
from .arguments import QueryInputs, TableAccums
from .operands import Attention, Gradients
from .position import load_bias_difference
from .preprocess import make_query_args
from .rows import pad_head_dim
from .scores import LN_2
from .table_accums import PAD_ROWS
from .tiling import get_batch_and_heads, get_strides

BLOCK_R, BLOCK_D = tl.constexpr(64), tl.constexpr(32)  # the tile of a table's gradient
BIAS_BLOCK_D = tl.constexpr(16)  # the tile of a bias's gradient
_BIAS_BLOCK_R = tl.constexpr(256)


@triton.jit(
    do_not_specialize=[
        *("num_copies", "num_heads", "table_length", "batch_size", "num_tiles"),
        *("r_batch", "r_heads", "r_key_batch", "r_key_heads", "bias_heads"),
    ]
)
def rel_attention_bwd_postprocess_kernel(
    accums: TableAccums,  # with `pad_rows` = PAD_ROWS
    bias_partials: tl.tensor,  # [B, H, num_tiles, D]
    query_inputs: QueryInputs, r: tl.tensor,
    dr: tl.tensor,  # each output is None when it is not needed
    dr_key: tl.tensor, ddistance_bias: tl.tensor,
    dcontent_bias: tl.tensor,  # contiguous, as is the next
    dposition_bias: tl.tensor, r_strides: tl.tuple, dr_strides: tl.tuple, dr_key_strides: tl.tuple,
    ddistance_bias_strides: tl.tuple, num_copies: tl.tensor, num_heads: tl.tensor, table_length: tl.tensor,
    batch_size: tl.tensor, num_tiles: tl.tensor, r_batch: tl.tensor, r_heads: tl.tensor,
    r_key_batch: tl.tensor, r_key_heads: tl.tensor, bias_heads: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, CLAMP: tl.constexpr,
) -> None:  # fmt: skip
    shape = num_copies, num_heads, table_length
    if dr is not None:
        _store_table_grad(
            dr, dr_strides, (r_batch, r_heads), accums.r, LN_2, accums.r_bias, query_inputs, scale, shape, D,
            pad_head_dim(D), CLAMP,
        )  # fmt: skip
    if dr_key is not None:
        strides = dr_key_strides
        last_row = dr_key + (table_length - 1).to(tl.int64) * strides[2]
        reversed_strides = strides[0], strides[1], -strides[2], strides[3]
        _store_table_grad(
            last_row, reversed_strides, (r_key_batch, r_key_heads), accums.r_key, scale, None, query_inputs,
            scale, shape, D, pad_head_dim(D), CLAMP,
        )  # fmt: skip
    if ddistance_bias is not None:
        _store_table_grad(
            ddistance_bias, ddistance_bias_strides, (1, bias_heads), accums.distance_bias, 1.0, None,
            query_inputs, scale, shape, 1, 1, CLAMP,
        )  # fmt: skip

    BIAS_TILES: tl.constexpr = pad_head_dim(D) // BIAS_BLOCK_D
    head_idx = (tl.program_id(0) // BIAS_TILES).to(tl.int64)
    offs_d = tl.program_id(0) % BIAS_TILES * BIAS_BLOCK_D + tl.arange(0, BIAS_BLOCK_D)
    offs_r, in_bounds = tl.arange(0, _BIAS_BLOCK_R)[:, None], offs_d[None, :] < D
    if dcontent_bias is not None and head_idx < num_heads:
        acc = tl.zeros((_BIAS_BLOCK_R, BIAS_BLOCK_D), tl.float32)
        for off_r in range(0, batch_size * num_tiles, _BIAS_BLOCK_R):
            index = off_r + offs_r
            partials = (
                bias_partials
                + ((index // num_tiles * num_heads + head_idx) * num_tiles + index % num_tiles) * D
            )
            acc += tl.load(
                partials + offs_d[None, :], (index < batch_size * num_tiles) & in_bounds, other=0.0
            )
        tl.store(dcontent_bias + head_idx * D + offs_d, tl.sum(acc, 0), offs_d < D)
    if dposition_bias is not None and head_idx < num_heads:
        acc = tl.zeros((_BIAS_BLOCK_R, BIAS_BLOCK_D), tl.float32)
        num_rows = table_length + 2 * PAD_ROWS
        for copy_idx in range(num_copies):
            accum_ptr = accums.r_bias + (copy_idx * num_heads + head_idx) * num_rows
            r_ptrs = (
                r + tl.cast(copy_idx, tl.int64) * r_strides[0] + head_idx * r_strides[1] + offs_d[None, :]
            )
            for off_r in range(0, num_rows, _BIAS_BLOCK_R):
                rows = tl.minimum(tl.maximum(off_r + offs_r - PAD_ROWS, 0), table_length - 1).to(tl.int64)
                dr_bias = tl.load(accum_ptr + off_r + offs_r, off_r + offs_r < num_rows, other=0.0)
                acc += dr_bias * tl.load(r_ptrs + rows * r_strides[2]).to(tl.float32)
        tl.store(dposition_bias + head_idx * D + offs_d, tl.sum(acc, 0) * scale, offs_d < D)


@triton.jit
def _store_table_grad(
    gradient: tl.tensor, strides: tl.tuple,
    grad_shape: tl.tuple,  # the first two sizes of `gradient`
    accum: tl.tensor, factor: tl.tensor, r_bias: tl.tensor, query_inputs: QueryInputs, scale: tl.tensor,
    shape: tl.tuple,
    D: tl.constexpr, STRIDE: tl.constexpr, CLAMP: tl.constexpr,
) -> None:  # fmt: skip
    num_copies, num_heads, length = shape
    WIDTH: tl.constexpr = 1 if STRIDE == 1 else BLOCK_D
    D_TILES: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    num_r_tiles, pid = tl.cdiv(length, BLOCK_R), tl.program_id(0)
    off_r = pid // D_TILES % num_r_tiles * BLOCK_R
    offs_d = pid % D_TILES * WIDTH + tl.arange(0, WIDTH)
    batch_idx = pid // D_TILES // num_r_tiles // grad_shape[1]
    grad_head = pid // D_TILES // num_r_tiles % grad_shape[1]
    if batch_idx < grad_shape[0]:
        acc = tl.zeros((BLOCK_R, WIDTH), tl.float32)
        pad_before, pad_after = tl.zeros_like(acc), tl.zeros_like(acc)
        for copy_idx in range(batch_idx, num_copies, grad_shape[0]):
            for head_idx in range(grad_head, num_heads, grad_shape[1]):
                start = (tl.cast(copy_idx, tl.int64) * num_heads + head_idx) * (
                    length + 2 * PAD_ROWS
                ) + PAD_ROWS
                difference = load_bias_difference(query_inputs, head_idx, offs_d, D) * scale
                acc += _load_accum(accum, factor, r_bias, difference, start + off_r, offs_d, True, STRIDE)
                if CLAMP:
                    for row in tl.static_range(0, PAD_ROWS, BLOCK_R):
                        below, above = start - PAD_ROWS + row, start + length + row
                        pad_before += _load_accum(
                            accum, factor, r_bias, difference, below, offs_d, off_r == 0, STRIDE
                        )
                        pad_after += _load_accum(
                            accum, factor, r_bias, difference, above, offs_d, off_r + BLOCK_R >= length,
                            STRIDE,
                        )  # fmt: skip

        rows = off_r + tl.arange(0, BLOCK_R)[:, None]
        if CLAMP:
            acc += tl.where(rows == 0, tl.sum(pad_before, 0)[None, :], 0.0)
            acc += tl.where(rows == length - 1, tl.sum(pad_after, 0)[None, :], 0.0)
        pointers = gradient + batch_idx.to(tl.int64) * strides[0] + grad_head.to(tl.int64) * strides[1]
        pointers += rows.to(tl.int64) * strides[2] + offs_d[None, :] * strides[3]
        tl.store(pointers, acc, (rows < length) & (offs_d[None, :] < D))


@triton.jit
def _load_accum(
    accum: tl.tensor, factor: tl.tensor, r_bias: tl.tensor, difference: tl.tensor, off_r: tl.tensor,
    offs_d: tl.tensor, is_needed: tl.tensor, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows, in_bounds = off_r + tl.arange(0, BLOCK_R)[:, None], (offs_d[None, :] < STRIDE) & is_needed
    tile = tl.load(accum + rows * STRIDE + offs_d[None, :], in_bounds, other=0.0) * factor
    if r_bias is not None:
        tile += tl.load(r_bias + rows, is_needed, other=0.0) * difference[None, :]
    return tile


def launch_postprocess(
    attention: Attention, gradients: Gradients, accums: TableAccums, partials: Tensor | None, r: Tensor | None
) -> None:
    """`partials` is the result of `compute_dkdv`, and `r` is `Inputs.r`."""
    batch_size, num_heads, _, head_size = attention.q.shape
    tables = {"dr": gradients.r, "dr_key": gradients.r_key, "ddistance_bias": gradients.distance_bias}
    grid_sizes = [
        math.prod(table.shape[:2]) * cdiv(table.shape[2], BLOCK_R.value) * cdiv(table.shape[3], BLOCK_D.value)
        for table in tables.values()
        if table is not None
    ]
    if gradients.content_bias is not None or gradients.position_bias is not None:
        grid_sizes.append(num_heads * cdiv(head_size, BIAS_BLOCK_D.value))
    (r_batch, r_heads), (r_key_batch, r_key_heads), (_, bias_heads) = map(
        get_batch_and_heads, tables.values()
    )
    launch(
        rel_attention_bwd_postprocess_kernel,
        (max(grid_sizes, default=0),),
        attention.q.device,
        accums=accums,
        bias_partials=partials,
        query_inputs=make_query_args(attention)["query_inputs"],
        r=r,
        **tables,
        dcontent_bias=gradients.content_bias,
        dposition_bias=gradients.position_bias,
        r_strides=get_strides(r),
        **{f"{name}_strides": get_strides(table) for name, table in tables.items()},
        num_copies=max((len(accum) for accum in accums if accum is not None), default=1),
        num_heads=num_heads,
        table_length=attention.table_length,
        batch_size=batch_size,
        num_tiles=0 if partials is None else partials.shape[2],
        r_batch=r_batch,
        r_heads=r_heads,
        r_key_batch=r_key_batch,
        r_key_heads=r_key_heads,
        bias_heads=bias_heads,
        scale=attention.scale,
        D=head_size,
        CLAMP=attention.clamp,
    )
