"""The position terms of a score tile. `row = table_offset + off_n - off_m` is its first element's table row.

One copy of the queries serves both of their matmuls, since

    (q + position_bias) . r = (q + content_bias) . r + (position_bias - content_bias) . r

and the last term, `r_bias`, is one scalar for each table row. `r_key` is stored in reverse row order, which
makes it to the keys what `r` is to the queries. In each iteration a block multiplies the tile that it owns by
one new tile of its table, and the tile that it streams by two tiles of the other.

With `clamp`, the main loop has three subranges. In the first and the last (`side` 0 and 1), a tile uses only
one boundary row of the tables, so its *clamp terms* are one scalar for each query and one for each key.
"""

import triton
import triton.language as tl

from .arguments import Inputs, QueryInputs, Strides
from .masks import BlockRange
from .matmul import copy_operand, matmul
from .rows import (
    HeadOffsets,
    get_head_rows,
    get_tile_width,
    load_clamped_rows,
    load_rows,
    load_strided,
    load_vector,
    make_range_mask,
)
from .scores import (
    LOG2_E,
    break_dot_chain,
    gather_flat,
    pack_b16x2,
    rel_shift,
    rel_shift_transposed,
    round_operand,
    select_halves,
    split_indices,
)


@triton.jit
def reverse_row(head: HeadOffsets, row: tl.tensor) -> tl.tensor:
    return head.table_length - 1 - row


@triton.jit
def load_table_tile(
    table: tl.tensor, strides: tl.tuple, head: HeadOffsets, row: tl.tensor, D: tl.constexpr,
    BLOCK_N: tl.constexpr, CLAMP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Without CLAMP, rows outside the table are zero; all their distances are masked."""
    rows = get_head_rows(table, strides, head.batch_idx, head.head_idx)
    if CLAMP:
        tile = load_clamped_rows(rows, row, head.table_length, D, BLOCK_N)
    else:
        tile = load_rows(rows, row, make_range_mask(row, head.table_length, BLOCK_N), D)
    return tile


@triton.jit
def load_table_row(
    table: tl.tensor, strides: tl.tuple, head: HeadOffsets, row: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Load one row, as `[1, tile width]` in float32."""
    return load_strided(table, strides, (head.batch_idx, head.head_idx, row), tl.full((1,), True, tl.int1), D)


@triton.jit
def _load_scalars(table: tl.tensor, strides: tl.tuple, head: HeadOffsets, rows: tl.tensor) -> tl.tensor:
    """Load from a table of scalars. A row outside it is clamped or masked, so its index is clamped."""
    clamped = tl.minimum(tl.maximum(rows, 0), head.table_length - 1)
    return tl.load(table + head.batch_idx * strides[0] + head.head_idx * strides[1] + clamped)


@triton.jit
def matmul_table(
    rows: tl.tensor, tile: tl.tensor, r_bias: tl.tensor, strides: Strides, head: HeadOffsets, row: tl.tensor,
    PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """`rows @ tile.T` in their dtype, as in eager PyTorch, which halves the traffic of `rel_shift`."""
    if TRANSPOSED:
        acc = matmul(tile, rows.T, None, PRECISION)
    else:
        acc = matmul(rows, tile.T, None, PRECISION)
    if r_bias is not None:
        terms = _load_scalars(r_bias, strides.r_bias, head, row + tl.arange(0, tile.shape[0]))
        acc += terms[:, None] if TRANSPOSED else terms[None, :]
    return pack_b16x2(acc.to(rows.dtype))


@triton.jit
def init_qr(
    q: tl.tensor, inputs: Inputs, strides: Strides, head: HeadOffsets, row: tl.tensor, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, CLAMP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the initial `lower` and `qr_prev` of `shift_qr`, for a key loop from table row `row`."""
    lower = tl.zeros((q.shape[0], BLOCK_N), q.dtype)
    qr_prev = lower
    if inputs.r is not None:
        q = copy_operand(q, PRECISION)
        tile = load_table_tile(inputs.r, strides.r, head, row - BLOCK_N, D, BLOCK_N, CLAMP)
        qr_prev = matmul_table(q, tile, inputs.r_bias, strides, head, row - BLOCK_N, PRECISION)
        lower = qr_prev
        if q.shape[0] > BLOCK_N:
            tile = load_table_tile(inputs.r, strides.r, head, row - 2 * BLOCK_N, D, BLOCK_N, CLAMP)
            qr_prev2 = matmul_table(q, tile, inputs.r_bias, strides, head, row - 2 * BLOCK_N, PRECISION)
            lower = select_halves(qr_prev, qr_prev2)
    return lower, qr_prev


@triton.jit
def shift_qr(lower: tl.tensor, qr_prev: tl.tensor, qr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this iteration's position scores and the next one's `lower`. `qr_prev` is the previous `qr`.

    If BLOCK_M = 2 * BLOCK_N, the bottom subtile uses each table tile one iteration after the top subtile.
    """
    upper = select_halves(qr, qr_prev) if qr.shape[0] > qr.shape[1] else qr
    return rel_shift(lower, upper), upper


@triton.jit
def compute_position_scores_t(
    rows: tl.tensor, lower_tile: tl.tensor, upper_tile: tl.tensor, r_bias: tl.tensor, strides: Strides,
    head: HeadOffsets, row: tl.tensor, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The position scores of `rows` and their table, transposed: a column for each of `rows`."""
    lower = matmul_table(rows, lower_tile, r_bias, strides, head, row - rows.shape[0], PRECISION, True)
    upper = matmul_table(rows, upper_tile, r_bias, strides, head, row, PRECISION, True)
    return rel_shift_transposed(lower, upper)


@triton.jit
def compute_key_scores(
    k: tl.tensor, inputs: Inputs, strides: Strides, head: HeadOffsets, row: tl.tensor, D: tl.constexpr,
    PRECISION: tl.constexpr, CLAMP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`k . r_key`, for a square tile with a row for each query."""
    BLOCK_N: tl.constexpr = k.shape[0]
    key_row = reverse_row(head, row)
    lower_tile = load_table_tile(inputs.r_key, strides.r_key, head, key_row - BLOCK_N, D, BLOCK_N, CLAMP)
    upper_tile = load_table_tile(inputs.r_key, strides.r_key, head, key_row, D, BLOCK_N, CLAMP)
    return break_dot_chain(
        compute_position_scores_t(k, lower_tile, upper_tile, None, strides, head, key_row, PRECISION)
    )


@triton.jit
def load_bias_tile(
    inputs: Inputs, strides: Strides, head: HeadOffsets, row: tl.tensor, like: tl.tensor,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`distance_bias` for a tile of scores, from one load of a value for each diagonal."""
    BLOCK_M: tl.constexpr = like.shape[0]
    diagonals = _load_scalars(
        inputs.distance_bias, strides.distance_bias, head, row - BLOCK_M + tl.arange(0, 2 * BLOCK_M)
    )
    rows, column_group, col = split_indices(like)
    index = (
        (col - rows + BLOCK_M) + column_group * 8
        if KEY_AXIS == 1
        else (rows - col + BLOCK_M) - column_group * 8
    )
    return gather_flat(diagonals * LOG2_E, index, like)


@triton.jit
def get_unclamped_range(
    blocks: BlockRange, head: HeadOffsets, row: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The middle subrange of `blocks`. `row` is the table row of its first tile, and increases."""
    num_before = tl.maximum(1 - row, 0) // BLOCK_N
    num_through = tl.cdiv(tl.maximum(head.table_length + BLOCK_M - 2 - row, 0), BLOCK_N)
    start = tl.minimum(blocks.block_min + num_before * BLOCK_N, blocks.block_max)
    return start, tl.maximum(tl.minimum(blocks.block_min + num_through * BLOCK_N, blocks.block_max), start)


@triton.jit
def get_clamped_range(
    blocks: BlockRange, start: tl.tensor, end: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The subrange of `blocks` before `start`, or on `side` 1 the one from `end`."""
    return tl.where(side == 0, blocks.block_min, end), tl.where(side == 0, start, blocks.block_max)


@triton.jit
def get_boundary_row(head: HeadOffsets, side: tl.tensor) -> tl.tensor:
    return side * (head.table_length - 1)


@triton.jit
def load_boundary_bias(
    distance_bias: tl.tensor, strides: tl.tuple, head: HeadOffsets, side: tl.tensor
) -> tl.tensor:
    row = get_boundary_row(head, side).to(tl.int64)
    return tl.load(distance_bias + head.head_idx * strides[1] + row * strides[2]).to(tl.float32) * LOG2_E


@triton.jit
def load_bias_difference(
    query_inputs: QueryInputs, head_idx: tl.tensor, offs_d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    position_bias = load_vector(query_inputs.position_bias, head_idx, offs_d, D)
    return position_bias - load_vector(query_inputs.content_bias, head_idx, offs_d, D)


@triton.jit
def compute_r_bias(
    rows: tl.tensor, query_inputs: QueryInputs, head_idx: tl.tensor, scale: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    difference = load_bias_difference(query_inputs, head_idx, tl.arange(0, get_tile_width(D)), D)
    return tl.sum(rows * (difference * (scale * LOG2_E))[None, :], 1)


@triton.jit
def compute_clamp_terms(
    q: tl.tensor, query_inputs: QueryInputs, inputs: Inputs, strides: Strides, head: HeadOffsets,
    side: tl.tensor, scale: tl.tensor, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`q . r` for a boundary row, rounded as in `matmul_table`: kernels differ in the tiles they clamp."""
    terms = tl.zeros((q.shape[0],), tl.float32)
    if inputs.r is not None:
        boundary = load_table_row(inputs.r, strides.r, head, get_boundary_row(head, side), D)
        terms = tl.sum(q.to(tl.float32) * boundary, 1)
        terms += compute_r_bias(boundary, query_inputs, head.head_idx, scale, D)
        terms = terms.to(q.dtype).to(tl.float32)
    return terms


@triton.jit
def load_clamp_terms(
    clamp_terms: tl.tensor, row_offset: tl.tensor, side: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(clamp_terms + 2 * row_offset + side + 2 * tl.arange(0, mask.shape[0]), mask, other=0.0)


@triton.jit
def load_queries(
    query_inputs: QueryInputs, q_strides: tl.tuple, gate_strides: tl.tuple, offsets: tl.tuple,
    mask: tl.tensor, scale: tl.tensor, D: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return `scale * log2(e) * (q + content_bias)` and the gates. Rows outside `mask` are not read."""
    q = load_strided(query_inputs.q, q_strides, offsets, mask, D)
    if query_inputs.content_bias is not None:
        q += load_vector(query_inputs.content_bias, offsets[1], tl.arange(0, get_tile_width(D)), D)[None, :]
    gates = tl.full(mask.shape, 1.0, tl.float32)
    if query_inputs.bias_gate is not None:
        rows = (offsets[2] + tl.arange(0, mask.shape[0])).to(tl.int64)
        gate_ptr = query_inputs.bias_gate + offsets[0] * gate_strides[0] + offsets[1] * gate_strides[1]
        gates = tl.load(gate_ptr + rows * gate_strides[2], mask, other=0.0).to(tl.float32)
    return round_operand(q * (scale * LOG2_E), query_inputs.q.dtype.element_ty, PRECISION), gates
