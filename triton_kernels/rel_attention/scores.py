"""The arithmetic on one tile of scores, which all the kernels share.

Query `a` and key `b` of a square tile use table row `row + b - a`, where `row` is that of element (0, 0). So
the tile needs the matmuls of its queries with two table tiles, `lower` (from `row - BLOCK_N`) and `upper`
(from `row`), and shifts each row by its index, as Transformer-XL does:

    rel_shift(lower, upper)[a, b] = [lower | upper][a, BLOCK_N - a + b]

One key tile's `upper` is the next one's `lower`, so the key loop adds one matmul per iteration. A tile with
BLOCK_M = 2 * BLOCK_N has two square subtiles. Scores are in base 2: `q` includes `scale * log2(e)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..dropout import make_keep_mask_from_value
from ..launch import INTERPRETED
from ..tiles import IS_COMPILED, copy_registers
from .arguments import Inputs, PackedQueries

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Dropout(NamedTuple):
    seed: tl.tensor  # the value at `Inputs.seed`; unused if that is None
    threshold: tl.tensor
    scale: tl.tensor
    q_offset: tl.tensor  # the mask's row for the head's first query


class RowStats(NamedTuple):
    """The statistics of each query in a tile that backward needs: see `preprocess.py`."""

    lse: tl.tensor
    delta: tl.tensor
    p_scale: tl.tensor
    delta_error: tl.tensor
    gates: tl.tensor


@triton.jit
def _shift_rows(left: tl.tensor, right: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """`[left | right][a, shifts[a] + b]`, for tiles BLOCK_N wide and shifts from 0 to BLOCK_N.

    A gather along the rows would compile to hundreds of warp shuffles. One from a flat tensor goes
    through shared memory, in the order of that tensor. The order here is that of a tensor core's
    accumulator, 8 x 8 fragments with neighbouring columns in one register, so that a warp stores and
    loads without bank conflicts, and at constant offsets from four addresses a thread.
    """
    BLOCK_N: tl.constexpr = left.shape[1]
    a, column_group, b = split_indices(left)
    column = shifts[:, None, None] + b
    # Not `// 8` and `% 8`: Triton 3.6 wrongly infers that `column // 8` is constant along `b`.
    index = (a // 8 * 16 * BLOCK_N + (column >> 3) * 64 + a % 8 * 8 + (column & 7)) + column_group * 64
    layout = tl.where(tl.arange(0, BLOCK_N)[None, :] >= 0, left, right)  # a constant operand has no layout
    return gather_flat(tl.permute(_join_fragments(left, right), (0, 4, 2, 1, 3, 5)), index, layout)


@triton.jit
def split_indices(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return row, `column // 8` and `column % 8` on three axes. The second is constant in each register."""
    return (
        tl.arange(0, tile.shape[0])[:, None, None],
        tl.arange(0, tile.shape[1] // 8)[None, :, None],
        tl.arange(0, 8)[None, None, :],
    )


@triton.jit
def rel_shift(lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """Each subtile is shifted separately."""
    BLOCK_N: tl.constexpr = lower.shape[1]
    return _shift_rows(lower, upper, -(tl.arange(0, lower.shape[0]) % BLOCK_N) + BLOCK_N).to(tl.float32)


@triton.jit
def rel_shift_bwd(ds_prev: tl.tensor, ds: tl.tensor) -> tl.tensor:
    """Return the gradient of the `qr` tile that two adjacent score tiles share."""
    return _shift_rows(ds_prev, ds, tl.arange(0, ds_prev.shape[0]) % ds_prev.shape[1])


@triton.jit
def rel_shift_transposed(lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """`rel_shift` with transposed operands and result."""
    BLOCK_N: tl.constexpr = lower.shape[0]
    b, column_group, a = split_indices(lower)
    row = b - a + BLOCK_N
    index = (row // 8 * 8 * BLOCK_N + row % 8 * 8 + a) + column_group * (64 - 8 * BLOCK_N)
    return gather_flat(tl.permute(_join_fragments(lower, upper), (4, 0, 2, 1, 3, 5)), index, upper).to(
        tl.float32
    )


@triton.jit
def _join_fragments(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """With the axes (row // 8, row % 8, column // 8, column % 8 // 2, first or second, column % 2)."""
    ROWS: tl.constexpr = first.shape[0] // 8
    COLUMNS: tl.constexpr = first.shape[1] // 8
    first_even, first_odd = tl.split(tl.reshape(first, (ROWS, 8, COLUMNS, 4, 2)))
    second_even, second_odd = tl.split(tl.reshape(second, (ROWS, 8, COLUMNS, 4, 2)))
    return tl.join(tl.join(first_even, second_even), tl.join(first_odd, second_odd))


@triton.jit
def gather_flat(values: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`values.flatten()[index]`"""
    flat = tl.gather(tl.reshape(values, (values.numel,)), tl.reshape(index, (index.numel,)), 0)
    # The condition is always true and compiles to nothing. It gives the result the layout of `like`.
    return tl.where(tl.arange(0, like.shape[0])[:, None] >= 0, tl.reshape(flat, like.shape), like)


@triton.jit
def select_halves(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """The top subtile of `top` and the bottom subtile of `bottom`."""
    is_top = tl.arange(0, top.shape[0])[:, None] < top.shape[1]
    if IS_COMPILED and top.dtype.primitive_bitwidth == 16:  # `where` would unpack each register
        bits = tl.broadcast_to(tl.where(is_top, -1, 0).to(tl.int16), top.shape)
        select: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xCA;"
        tile = tl.inline_asm_elementwise(select, "=r,r,r,r", [bits, top, bottom], top.dtype, True, pack=2)
    else:
        tile = tl.where(is_top, top, bottom)
    return tile


@triton.jit
def round_operand(tile: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """A float32 tile, rounded for `tl.dot`. Tensor cores truncate to TF32, which would bias every sum."""
    if PRECISION == "tf32":
        bits = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        tile = tl.where(tile == tile, bits.to(tl.float32, bitcast=True), tile)
    return tile.to(DTYPE)


@triton.jit
def pack_b16x2(tile: tl.tensor) -> tl.tensor:
    """The identity. The move keeps two 16-bit values in one register."""
    if tile.dtype.primitive_bitwidth == 16:
        tile = copy_registers(tile)
    return tile


@triton.jit
def pack_words(tile: tl.tensor) -> tl.tensor:
    """Pack a loop-carried tile into 32-bit words. ptxas would give each 16-bit value a register."""
    if tile.dtype.primitive_bitwidth == 16:
        halves = tl.reshape(tile.to(tl.uint16, bitcast=True), (tile.shape[0], tile.shape[1] // 2, 2))
        low, high = tl.split(halves)
        if IS_COMPILED:
            pack: tl.constexpr = "mov.b32 $0, {$1, $2};"
            tile = tl.inline_asm_elementwise(pack, "=r,h,h", [low, high], tl.uint32, True, pack=1)
        else:
            tile = low.to(tl.uint32) | high.to(tl.uint32) << 16
    return tile


@triton.jit
def unpack_words(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.primitive_bitwidth == 16:
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        words = tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)
    return words


@triton.jit
def break_dot_chain(tile: tl.tensor) -> tl.tensor:
    """The identity, behind a branch that is always taken and compiles to nothing.

    If one matmul feeds another, Triton gives each warp 16 whole rows, so two of Hopper's warp groups would
    compute the same 64 rows. Its analysis stops at a branch, and it then gives each warp group one half.
    """
    if IS_COMPILED and _has_two_warp_groups(tile.shape[0], tl.extra.cuda.num_warps()):
        if tl.program_id(0) >= 0:
            tile = copy_registers(tile)
    return tile


@triton.jit
def force_wgmma_wait(acc: tl.tensor) -> tl.tensor:
    """The identity. On Hopper this use makes the wgmma complete before the next iteration.

    If that iteration first loads an operand into registers, ptxas may otherwise serialize every wgmma.
    """
    if _is_hopper():
        acc = copy_registers(acc)
    return acc


@triton.constexpr_function
def _is_hopper() -> bool:
    return not INTERPRETED and tl.target_info.current_target().arch == 90


@triton.constexpr_function
def has_spare_registers(value_size: int, has_subtiles: bool) -> bool:
    """Whether forward has the registers to compute its row sums with a matmul, without spilling.

    Above a `value_size` of 64 that requires two subtiles and wgmma, whose operands stay in shared memory.
    """
    return value_size <= 64 or (has_subtiles and _is_hopper())


@triton.constexpr_function
def _has_two_warp_groups(rows: int, warps: int) -> bool:
    return (rows, warps) == (64, 8) and _is_hopper()


@triton.jit
def make_warp_uniform(scalar: tl.tensor) -> tl.tensor:
    """Broadcast a reduction's int32 result, which tells ptxas that branches on it do not diverge."""
    if IS_COMPILED:
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        scalar = tl.inline_asm_elementwise(shuffle, "=r,r", [scalar], tl.int32, is_pure=False, pack=1)
    return scalar


@triton.jit
def make_dropout_mask(
    dropout: Dropout, off_m: tl.tensor, off_n: tl.tensor, like: tl.tensor, KEY_AXIS: tl.constexpr
) -> tl.tensor:
    rows = dropout.q_offset.to(tl.int32) + off_m + tl.arange(0, like.shape[1 - KEY_AXIS])
    offs_n = off_n + tl.arange(0, like.shape[KEY_AXIS])
    return make_keep_mask_from_value(
        dropout.seed, tl.expand_dims(rows, KEY_AXIS), tl.expand_dims(offs_n, 1 - KEY_AXIS), dropout.threshold
    )


@triton.jit
def load_row_stats(packed: PackedQueries, q_offset: tl.tensor, mask: tl.tensor) -> RowStats:
    """Rows outside `mask` get an infinite `lse`, so their `p` is zero without masking."""
    rows = q_offset + tl.arange(0, mask.shape[0])
    p_scale, delta_error = tl.full(mask.shape, 1.0, tl.float32), tl.zeros(mask.shape, tl.float32)
    if packed.row_sums is not None:
        p_sum = tl.load(packed.row_sums + 2 * rows, mask, other=0.0)
        p_scale = tl.div_rn(p_scale, tl.where(p_sum == 0, 1.0, p_sum))
        delta_error = p_scale * tl.load(packed.row_sums + 2 * rows + 1, mask, other=0.0)
    gates = tl.full(mask.shape, 1.0, tl.float32)
    if packed.gates is not None:
        gates = tl.load(packed.gates + rows, mask, other=0.0)
    lse = tl.load(packed.lse + rows, mask, other=float("inf"))
    delta = tl.load(packed.delta + rows, mask, other=0.0)
    return RowStats(lse, delta, p_scale, delta_error, gates)


@triton.jit
def compute_p(scores: tl.tensor, row_stats: RowStats, KEY_AXIS: tl.constexpr) -> tl.tensor:
    p = tl.exp2(scores - tl.expand_dims(row_stats.lse, KEY_AXIS))
    return p * tl.expand_dims(row_stats.p_scale, KEY_AXIS)


@triton.jit
def compute_p_ds(
    scores: tl.tensor, dp: tl.tensor, row_stats: RowStats, inputs: Inputs, dropout: Dropout, off_m: tl.tensor,
    off_n: tl.tensor, KEY_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return `p` after dropout but before its scaling, and `ds` for scores in base e."""
    p = compute_p(scores, row_stats, KEY_AXIS)
    p_dropped = p
    if inputs.seed is not None:
        keep_mask = make_dropout_mask(dropout, off_m, off_n, scores, KEY_AXIS)
        p_dropped = tl.where(keep_mask, p, 0.0)
        dp = tl.where(keep_mask, dp, 0.0) * dropout.scale
    dp_centered = dp - tl.expand_dims(row_stats.delta, KEY_AXIS)
    return p_dropped, p * (dp_centered - tl.expand_dims(row_stats.delta_error, KEY_AXIS))
