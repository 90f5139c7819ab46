"""Quantises the rows of 16-bit matrices to E4M3, bit for bit as `_ops/fp8/recipe.py` does.

In a row-major matrix, a CTA holds one row in registers, so that it reads it once. A column-major one, such as
a transposed weight, takes two kernels over tiles: one finds each row's largest magnitude, and one quantises.
So do rows that are too long for a CTA's registers, or too short for one warp.
Magnitudes are compared as the integers of their bits, in which order NaN is the largest.
"""

# A kernel's tuples grow at compile time.
# mypy: disable-error-code="assignment, var-annotated"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import INTERPRETED, get_alignment, launch
from ..tiles import load_tile, store_tile
from . import operands
from .operands import Quantized, make_empty_quantized

_SCALE_FACTOR, _MIN_AMAX = tl.constexpr(operands.SCALE_FACTOR), tl.constexpr(operands.MIN_AMAX)
_HAS_PTX = tl.constexpr(not INTERPRETED)
_ROUND_FOUR = tl.constexpr(
    """{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
    }"""
)
_WARP_ELEMENTS = 256  # a warp's part of a block: one 16-byte load for each thread
_MAX_HELD_BLOCKS = 8  # 32 registers of a thread
_MIN_WARPS, _MAX_WARPS = 4, 32
MAX_HELD_ELEMENTS = _MAX_HELD_BLOCKS * _MAX_WARPS * _WARP_ELEMENTS
_TILE_SIZE, _TILE_WARPS = 128, 8


@triton.jit
def get_magnitude_bits(tile: tl.tensor) -> tl.tensor:
    return tile.to(tl.int16, bitcast=True) & 0x7FFF


@triton.jit
def compute_scale(amax_bits: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scale and its reciprocal, from the bits of the largest magnitude in DTYPE."""
    amax = amax_bits.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    scale = tl.where(amax < _MIN_AMAX, _MIN_AMAX, amax) * _SCALE_FACTOR  # unlike a maximum, this keeps NaN
    return scale, tl.div_rn(1.0, scale)


@triton.jit
def _round_to_e4m3(tile: tl.tensor) -> tl.tensor:
    """Round float32 values once. For sm_89, Triton 3.6's own cast would truncate them to float16 first."""
    if _HAS_PTX:
        tile = tl.inline_asm_elementwise(_ROUND_FOUR, "=r,r,r,r,r", [tile], tl.int8, True, 4)
    return tile.to(tl.float8e4nv, bitcast=_HAS_PTX)


@triton.jit
def store_quantized_row(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    N: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    ALIGN: tl.constexpr,
) -> None:
    """Quantise a row of `N` or, with `right`, `2 * N` columns. The tuples hold zero-padded blocks."""
    blocks = left + right
    magnitudes = get_magnitude_bits(blocks[0])
    for index in tl.static_range(1, len(blocks)):
        magnitudes = tl.maximum(magnitudes, get_magnitude_bits(blocks[index]))
    scale, inverse = compute_scale(tl.max(magnitudes.to(tl.int32)), blocks[0].dtype)
    tl.store(scales + row, scale)
    stride = N * (len(blocks) // len(left))
    for index in tl.static_range(len(blocks)):
        tile_offset = row, index % len(left) * blocks[0].shape[1]
        if tile_offset[1] < N:
            half, scaled = (
                values + index // len(left) * N,
                _round_to_e4m3(blocks[index].to(tl.float32) * inverse),
            )
            store_tile(half, stride, tile_offset, (row + 1, N), scaled, ALIGN, False)


@triton.jit
def _load_row(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    N: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    blocks = ()
    for index in tl.static_range(NUM_BLOCKS):
        blocks += (load_tile(matrix, stride, (row, index * BLOCK_N), (row + 1, N), 1, BLOCK_N, ALIGN, False),)
    return blocks


@triton.jit
def quantize_rows_kernel(
    left: tl.tensor,
    right: tl.tensor,  # None, or N more columns
    values: tl.tensor,
    scales: tl.tensor,
    left_stride: tl.tensor,
    right_stride: tl.tensor,
    N: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    left_blocks = _load_row(left, left_stride, row, N, NUM_BLOCKS, BLOCK_N, ALIGN)
    if right is None:
        store_quantized_row(values, scales, row, N, left_blocks, (), ALIGN)
    else:
        right_blocks = _load_row(right, right_stride, row, N, NUM_BLOCKS, BLOCK_N, ALIGN)
        store_quantized_row(values, scales, row, N, left_blocks, right_blocks, ALIGN)


@triton.jit
def _load_source_tile(
    source: tl.tensor,
    stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this CTA's tile of an `[M, N]` matrix, which may be stored as `[N, M]`, and its offsets."""
    num_m_tiles = tl.cdiv(M, BLOCK)
    off_m, off_n = tl.program_id(0) % num_m_tiles * BLOCK, tl.program_id(0) // num_m_tiles * BLOCK
    if IS_TRANSPOSED:
        tile = load_tile(source, stride, (off_n, off_m), (N, M), BLOCK, BLOCK, ALIGN, False).T
    else:
        tile = load_tile(source, stride, (off_m, off_n), (M, N), BLOCK, BLOCK, ALIGN, False)
    return tile, off_m, off_n


@triton.jit
def row_amax_kernel(
    source: tl.tensor,
    amax_bits: tl.tensor,  # zeroed int32. The order of the atomics does not change a maximum.
    stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tile, off_m, _ = _load_source_tile(source, stride, M, N, IS_TRANSPOSED, BLOCK, ALIGN)
    offs_m = off_m + tl.arange(0, BLOCK)
    tl.atomic_max(amax_bits + offs_m, tl.max(get_magnitude_bits(tile).to(tl.int32), 1), offs_m < M, "relaxed")


@triton.jit
def quantize_tiles_kernel(
    source: tl.tensor,
    amax_bits: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    values_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tile, off_m, off_n = _load_source_tile(source, stride, M, N, IS_TRANSPOSED, BLOCK, ALIGN)
    offs_m = off_m + tl.arange(0, BLOCK)
    scale, inverse = compute_scale(tl.load(amax_bits + offs_m, offs_m < M, other=0), tile.dtype)
    tl.store(scales + offs_m, scale, (offs_m < M) & (off_n == 0))
    scaled = _round_to_e4m3(tile.to(tl.float32) * inverse[:, None])
    store_tile(values, values_stride, (off_m, off_n), (M, N), scaled, ALIGN, False)


def get_row_config(N: int, num_matrices: int, max_warps: int = _MAX_WARPS) -> dict[str, Any]:
    """The fewest warps whose registers hold a row of each matrix."""
    num_warps = _MIN_WARPS
    while num_warps < max_warps and num_matrices * cdiv(N, num_warps * _WARP_ELEMENTS) > _MAX_HELD_BLOCKS:
        num_warps *= 2
    block_n = num_warps * _WARP_ELEMENTS
    return {"NUM_BLOCKS": cdiv(N, block_n), "BLOCK_N": block_n, "num_warps": num_warps}


def quantize_rows(matrices: Sequence[Tensor]) -> Quantized:
    """The `Quantizer` of `_ops/fp8/recipe.py`, for one matrix or two of one shape."""
    (M, N), device = matrices[0].shape, matrices[0].device
    result = make_empty_quantized(matrices[0], M, N * len(matrices))
    is_transposed = all(each.stride(0) == 1 and each.stride(1) != 1 for each in matrices)
    if not is_transposed:
        matrices = [each if each.stride(1) == 1 else each.contiguous() for each in matrices]
    if is_transposed or not _WARP_ELEMENTS <= N <= MAX_HELD_ELEMENTS // len(matrices):
        _quantize_tiles(matrices, result, is_transposed)
        return result
    strides = matrices[0].stride(0), matrices[-1].stride(0)
    launch(
        quantize_rows_kernel,
        (M,),
        device,
        left=matrices[0],
        right=matrices[1] if len(matrices) == 2 else None,
        values=result.values,
        scales=result.scale,
        left_stride=strides[0],
        right_stride=strides[1],
        N=N,
        ALIGN=get_alignment(N, *strides),
        # With all blocks, one compiled kernel serves many lengths, and so validation's shorter rows too.
        **get_row_config(N, len(matrices)) | {"NUM_BLOCKS": _MAX_HELD_BLOCKS // len(matrices)},
    )
    return result


def _quantize_tiles(matrices: Sequence[Tensor], result: Quantized, is_transposed: bool) -> None:
    (M, N), device = matrices[0].shape, matrices[0].device
    grid, amax_bits = (
        (cdiv(M, _TILE_SIZE) * cdiv(N, _TILE_SIZE),),
        result.scale.new_zeros(M, dtype=torch.int32),
    )
    strides = [matrix.stride(1 if is_transposed else 0) for matrix in matrices]
    shared = {
        **{"amax_bits": amax_bits, "M": M, "N": N, "IS_TRANSPOSED": is_transposed, "BLOCK": _TILE_SIZE},
        **{"ALIGN": get_alignment(M if is_transposed else N, N, *strides), "num_warps": _TILE_WARPS},
    }
    for matrix, stride in zip(matrices, strides, strict=True):
        launch(row_amax_kernel, grid, device, source=matrix, stride=stride, **shared)
    for matrix, stride, values in zip(matrices, strides, result.values.split(N, 1), strict=True):
        outputs = {"values": values, "values_stride": values.stride(0), "scales": result.scale}
        launch(quantize_tiles_kernel, grid, device, source=matrix, stride=stride, **outputs, **shared)
