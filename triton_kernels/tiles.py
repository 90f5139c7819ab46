"""Tile loads and stores for row-major matrices (TMA or pointers), matmul accumulation and layout hints."""

import triton
import triton.language as tl

from .launch import INTERPRETED

IS_COMPILED = tl.constexpr(not INTERPRETED)  # the interpreter has no inline assembly


@triton.jit
def assume_aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Return `size`, a multiple of ALIGN, in a form from which the compiler infers that divisibility.

    Triton specializes only on multiples of 16, so it would not vectorize accesses to a row of 3420.
    """
    return size // ALIGN * ALIGN


@triton.jit
def load_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    tile_offset: tl.tuple,
    shape: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Load the tile at `tile_offset` of a matrix of `shape`. Out-of-bounds elements are zero."""
    if TMA:
        tile = matrix.load([tile_offset[0], tile_offset[1]])
    else:
        offsets, mask = _get_offsets_and_mask(stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN)
        tile = tl.load(matrix + offsets, mask, other=0.0)
    return tile


@triton.jit
def store_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    tile_offset: tl.tuple,
    shape: tl.tuple,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    if TMA:
        matrix.store([tile_offset[0], tile_offset[1]], tile.to(matrix.dtype))
    else:
        offsets, mask = _get_offsets_and_mask(stride, tile_offset, shape, tile.shape[0], tile.shape[1], ALIGN)
        tl.store(matrix + offsets, tile.to(matrix.dtype.element_ty), mask)


@triton.jit
def accumulate_matmul(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b`. Without tensor cores, `tl.dot` would round `acc` again with each term."""
    if a.dtype == tl.float32 and PRECISION == "ieee":
        # Triton would fold an addition back into the accumulator of `tl.dot`.
        acc = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    return acc


@triton.jit
def split_columns(tile: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """Return the even and odd columns, or the left and right halves. No data moves between threads."""
    if INTERLEAVED:
        pairs = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2)
    else:
        pairs = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1)
    return tl.split(pairs)


@triton.jit
def split_subtiles(tile: tl.tensor, NUM_SUBTILES: tl.constexpr) -> tl.tuple:
    """Split the columns into NUM_SUBTILES (a power of two) equal subtiles, from left to right."""
    if NUM_SUBTILES == 1:
        subtiles = (tile,)
    else:
        left, right = split_columns(tile, False)
        subtiles = split_subtiles(left, NUM_SUBTILES // 2) + split_subtiles(right, NUM_SUBTILES // 2)
    return subtiles


@triton.jit
def match_layout(tile: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """Return the float32 `tile` in the register layout of `reference`, at no cost in instructions.

    Otherwise Triton computes their common subexpressions twice, once in each layout.
    """
    if IS_COMPILED:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [tile, reference], tl.float32, True, 1)
    return tile


@triton.jit
def copy_registers(tile: tl.tensor) -> tl.tensor:
    """Copy `tile` to a new, packed SSA value, with a move that is opaque to LLVM and that ptxas removes.

    Triton does not pipeline a loop that yields an iter_arg.
    """
    if IS_COMPILED:
        PACK: tl.constexpr = 32 // tile.dtype.primitive_bitwidth
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, True, PACK)
    return tile


@triton.jit
def _get_offsets_and_mask(
    stride: tl.tensor,
    tile_offset: tl.tuple,
    shape: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    offs_m = tile_offset[0] + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tile_offset[1] + tl.arange(0, BLOCK_N)[None, :]
    offsets = offs_m.to(tl.int64) * assume_aligned(stride, ALIGN) + offs_n
    return offsets, (offs_m < shape[0]) & (offs_n < assume_aligned(shape[1], ALIGN))
