"""Loads of block-FP8 and MXFP4 weights, decoded to the activations' dtype.

sm_80 has no FP8 type, so values arrive as bytes. Moving a value's exponent and mantissa to the low end of a
wider float's exponent field gives that value times a power of two, subnormals included. One multiplication
undoes that power, and another applies the scale. In 16 bits, PTX does so for two values in each register. In
float16 it rounds the scale to that range, which holds any scale whose block's largest code does not overflow.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.quantization import get_logical_shape, has_split_scale
from ..._runtime.sizes import cdiv
from ..launch import INTERPRETED, get_alignment, launch
from ..tiles import assume_aligned
from .operands import ExpertWeight

_HAS_PTX = tl.constexpr(not INTERPRETED)
_BLOCK_ROWS, _BLOCK_COLUMNS = 64, 128


class PackedArgs(NamedTuple):
    """A packed weight as one kernel argument."""

    data: tl.tensor  # uint8
    scales: tl.tensor  # float32, or E8M0 as uint8
    strides: tl.tuple
    scale_strides: tl.tuple  # of the experts and the rows
    num_columns: tl.tensor  # of the stored matrix, in values
    split_row: tl.tensor  # where FP8's blocks start anew, or the number of rows
    IS_FP8: tl.constexpr
    ALIGN: tl.constexpr


def _make_mxfp4_ptx(dtype: str, mantissa_bits: int, unbias: int) -> str:
    """From 4 bytes ($4) and their scales ($5 to $8) to 4 pairs. `unbias` has the bits of a power of two."""
    shift = mantissa_bits - 1
    lines = ["and.b32 low, $4, 0x0F0F0F0F", "shr.u32 high, $4, 4", "and.b32 high, high, 0x0F0F0F0F"]
    lines += [f"mov.b32 unbias, {unbias * 0x10001:#x}", "mov.b32 zero, 0x80008000"]
    for byte in range(4):
        lines += [
            f"prmt.b32 pair, low, high, {0x8480 + 0x101 * byte:#x}",  # a nibble in each half
            # A shift, and an addend that carries the sign up to bit 15.
            f"mad.lo.u32 pair, pair, {1 << shift}, {(0x8000 - (8 << shift)) * 0x10001:#x}",
            f"and.b32 pair, pair, {(0x8000 | 7 << shift) * 0x10001:#x}",
            f"fma.rn.{dtype} pair, pair, unbias, zero",
            f"fma.rn.{dtype} out{byte}, pair, ${5 + byte}, zero",
        ]
    lines += [f"mov.b32 ${byte}, out{byte}" for byte in range(4)]
    return "{ .reg .b32 low, high, unbias, zero, pair, out0, out1, out2, out3; " + "; ".join(lines) + "; }"


def _make_fp8_ptx(dtype: str, mantissa_bits: int, unbias: int) -> str:
    """From 4 bytes ($2) and the two terms of their scales ($3, $4 and $5, $6) to 2 pairs."""
    shift = mantissa_bits - 3
    lines = [f"mov.b32 unbias, {unbias * 0x10001:#x}", "mov.b32 zero, 0x80008000"]
    for half, selector in enumerate((0x9180, 0xB3A2)):
        lines += [
            f"prmt.b32 pair, $2, $2, {selector:#x}",  # a sign-extended byte in each half
            f"shl.b32 pair, pair, {shift}",
            f"and.b32 pair, pair, {(0x8000 | 0x7F << shift) * 0x10001:#x}",
            # Only NaN, 127, exceeds 126.5. Its borrow sets the remaining bits of the exponent.
            f"sub.u32 term, {(253 << shift - 1) * 0x10001:#x}, pair",
            f"lop3.b32 pair, pair, term, {(0x8000 - (128 << shift)) * 0x10001:#x}, 0xF8",  # a | b & c
            *[f"fma.rn.{dtype} pair, pair, unbias, zero"] * bool(unbias),
            f"fma.rn.{dtype} term, pair, ${5 + half}, zero",
            f"fma.rn.{dtype} out{half}, pair, ${3 + half}, term",
        ]
    lines += ["mov.b32 $0, out0", "mov.b32 $1, out1"]
    return "{ .reg .b32 unbias, zero, pair, term, out0, out1; " + "; ".join(lines) + "; }"


_MXFP4_TO_BF16 = tl.constexpr(_make_mxfp4_ptx("bf16x2", 7, 0x7E80))  # 2^126
_MXFP4_TO_FP16 = tl.constexpr(_make_mxfp4_ptx("f16x2", 10, 0x7400))  # 2^14
_FP8_TO_BF16 = tl.constexpr(_make_fp8_ptx("bf16x2", 7, 0x7B80))  # 2^120
_FP8_TO_FP16 = tl.constexpr(_make_fp8_ptx("f16x2", 10, 0))  # its 2^8 is in the scale


@triton.constexpr_function
def _is_decoding_pure(in_registers: bool) -> bool:
    """Impure PTX stays out of the operand's layout. Triton 3.6 cannot pipeline it around `tcgen05.mma`."""
    return in_registers or 100 <= tl.target_info.current_target().arch < 120


@triton.jit
def _repeat_columns(tile: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """Repeat each element of `tile` along the last axis, up to the shape of `reference`."""
    COUNT: tl.constexpr = reference.numel // tile.numel
    repeated, _ = tl.broadcast(tl.expand_dims(tile, -1), tl.arange(0, COUNT))
    return repeated.reshape(reference.shape)


@triton.jit
def _decode_minifloat(bits: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS
    bits = bits.to(tl.int32)
    moved = (bits >> WIDTH << 31) | ((bits & (2**WIDTH - 1)) << (23 - MANTISSA_BITS))
    return moved.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT_BITS - 1))


@triton.jit
def _decode_mxfp4(
    values: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, IN_REGISTERS: tl.constexpr
) -> tl.tensor:
    if _HAS_PTX and tl.float32 != DTYPE:
        scales = scales.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
        pairs = tl.inline_asm_elementwise(
            _MXFP4_TO_BF16 if tl.bfloat16 == DTYPE else _MXFP4_TO_FP16,
            "=r,=r,=r,=r,r,r,r,r,r",
            [values, _repeat_columns(scales, values)],
            tl.uint32,
            _is_decoding_pure(IN_REGISTERS),
            4,
        )
        even = pairs.to(tl.uint16).to(DTYPE, bitcast=True)
        odd = (pairs >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        scales = _repeat_columns(scales, values)
        even = (_decode_minifloat(values & 15, 2, 1) * scales).to(DTYPE)
        odd = (_decode_minifloat(values >> 4, 2, 1) * scales).to(DTYPE)
    return tl.interleave(even, odd)


@triton.jit
def _decode_fp8(
    values: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, IN_REGISTERS: tl.constexpr
) -> tl.tensor:
    if _HAS_PTX and tl.float32 != DTYPE:
        if tl.float16 == DTYPE:
            scales *= 256.0
        # Two terms, since one rounded scale would bias all values of its block alike.
        high = scales.to(DTYPE)
        low = (scales - high.to(tl.float32)).to(DTYPE)
        tile = tl.inline_asm_elementwise(
            _FP8_TO_BF16 if tl.bfloat16 == DTYPE else _FP8_TO_FP16,
            "=r,=r,r,r,r,r,r",
            [values, _repeat_columns(high, values), _repeat_columns(low, values)],
            DTYPE.value,
            _is_decoding_pure(IN_REGISTERS),
            4,
        )
    else:
        tile = tl.where((values & 127) == 127, float("nan"), _decode_minifloat(values, 4, 3))
        tile = (tile * _repeat_columns(scales, values)).to(DTYPE)
    return tile


@triton.jit
def _decode_e8m0(exponents: tl.tensor) -> tl.tensor:
    scales = tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)  # 0 is subnormal
    return tl.fma(scales, 0.0, scales)  # turns the infinity of 255 into NaN


@triton.jit
def _load_bytes(
    base: tl.tensor,
    row_offsets: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> tl.tensor:
    """COUNT bytes of each row from `first` on, as aligned words, since narrower loads are synchronous."""
    offs = (row_offsets.to(tl.int32) & 3) + tl.arange(0, COUNT)
    word_ptrs = base.to(tl.pointer_type(tl.int32)) + (row_offsets >> 2)
    if IN_REGISTERS:
        # Triton 3.9 moves a computation into a matmul operand's layout only if all its inputs are loads. This
        # load reads nothing, and leaves the loop, since `first` is a multiple of 4.
        tl.static_assert(COUNT % 4 == 0)
        shifts = tl.load(word_ptrs + offs, row_offsets >= 2**62, other=(offs & 3) * 8)
    else:
        shifts = ((first + offs) & 3) * 8
    return (tl.load(word_ptrs + ((first + offs) >> 2), mask, other=0) >> shifts) & 255


@triton.jit
def load_packed_tile(
    weight: PackedArgs,
    expert: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    first_column: tl.tensor,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> tl.tensor:
    """The stored matrix at `[expert, rows, first_column : first_column + BLOCK]`, with zeros out of bounds.

    The four arguments from `expert` on broadcast to a shape whose last axis is 1, and BLOCK divides
    `first_column`. IN_REGISTERS lets each warp decode the operand that it multiplies, from a BLOCK of 128 on.
    Otherwise the CTA decodes the tile once, into shared memory.
    """
    expert, num_columns = expert.to(tl.int64), assume_aligned(weight.num_columns, weight.ALIGN)
    row_ptrs = weight.data + expert * assume_aligned(weight.strides[0], weight.ALIGN)
    row_ptrs += rows.to(tl.int64) * assume_aligned(weight.strides[1], weight.ALIGN)
    if weight.IS_FP8:
        offs = first_column + tl.arange(0, BLOCK)
        values = tl.load(
            row_ptrs + offs.to(tl.int64) * weight.strides[2], mask & (offs < num_columns), other=0
        )
        rows = tl.where(rows < weight.split_row, rows, rows + (-weight.split_row & 127))
        scale_ptrs = weight.scales + expert * weight.scale_strides[0] + rows // 128 * weight.scale_strides[1]
        offs = first_column // 128 + tl.arange(0, (BLOCK + 127) // 128)
        scales = tl.load(scale_ptrs + offs, mask & (offs * 128 < num_columns), other=0)
        if scales.dtype != tl.float32:
            scales = _decode_e8m0(scales)
        tile = _decode_fp8(values, scales, DTYPE, IN_REGISTERS)
    else:
        offs = first_column // 2 + tl.arange(0, BLOCK // 2)
        values = tl.load(
            row_ptrs + offs.to(tl.int64) * weight.strides[2], mask & (offs < num_columns // 32 * 16), other=0
        )
        row_offsets = expert * weight.scale_strides[0] + rows.to(tl.int64) * weight.scale_strides[1]
        mask &= first_column + tl.arange(0, BLOCK // 32) * 32 < num_columns
        exponents = _load_bytes(
            weight.scales, row_offsets, first_column // 32, mask, BLOCK // 32, IN_REGISTERS
        )
        tile = _decode_mxfp4(values, _decode_e8m0(exponents), DTYPE, IN_REGISTERS)
    return tile


@triton.jit(do_not_specialize=["first_expert"])
def experts_dequantize_kernel(
    weight: PackedArgs,
    offsets: tl.tensor,
    out: tl.tensor,
    first_expert: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    expert = first_expert + tl.program_id(1)
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        return
    num_columns = assume_aligned(weight.num_columns, weight.ALIGN)
    num_column_tiles = tl.cdiv(num_columns, BLOCK_COLUMNS)
    rows = tl.program_id(0) // num_column_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first_column = tl.program_id(0) % num_column_tiles * BLOCK_COLUMNS
    tile = load_packed_tile(
        weight, expert, rows, rows < num_rows, first_column, BLOCK_COLUMNS, out.dtype.element_ty, False
    )
    columns = first_column + tl.arange(0, BLOCK_COLUMNS)
    out_ptrs = out + (tl.program_id(1).to(tl.int64) * num_rows + rows) * num_columns + columns
    tl.store(out_ptrs, tile, (rows < num_rows) & (columns < num_columns))


def make_packed_args(weight: ExpertWeight) -> PackedArgs:
    values, scale = weight.values, weight.scale
    assert scale is not None
    _, num_rows, num_columns = get_logical_shape(values)
    scale_strides = scale.numel() // len(scale), scale.shape[-1]
    split_row = num_rows // 2 if has_split_scale(values, scale) else num_rows
    values, scale = (
        each if each.dtype in (torch.uint8, torch.float32) else each.view(torch.uint8)
        for each in (values, scale)
    )
    scale = scale.contiguous()
    if weight.format == "mxfp4" and (scale.data_ptr() % 4 or scale.numel() % 4):
        scale = F.pad(scale.flatten(), (0, 4))  # for the word loads of `_load_bytes`
    return PackedArgs(
        *(values, scale, values.stride(), scale_strides, num_columns, split_row),
        IS_FP8=tl.constexpr(weight.format == "fp8"),
        ALIGN=tl.constexpr(get_alignment(num_columns, *values.stride()[:2])),
    )


def launch_dequantize(weight: PackedArgs, offsets: Tensor, experts: range, out: Tensor) -> None:
    """Write those of `experts` that have rows to the contiguous `out[expert - experts.start]`, as stored."""
    _, num_rows, num_columns = out.shape
    launch(
        experts_dequantize_kernel,
        (cdiv(num_rows, _BLOCK_ROWS) * cdiv(num_columns, _BLOCK_COLUMNS), len(experts)),
        out.device,
        weight=weight,
        offsets=offsets,
        out=out,
        first_expert=experts.start,
        num_rows=num_rows,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )
