"""Attention's matmuls. With PRECISION "bf16x6", float32 operands are multiplied as six bfloat16 products.

Tensor cores truncate their accumulator. The products of two bfloat16 values are short enough to lose little
to that, whereas "tf32x3" has two to three times the error of a float32 matmul. Triton's own "bf16x6" converts
each value with a slow scalar instruction, and rounds `a @ b` and `b.T @ a.T` differently.
"""

import torch
import triton
import triton.language as tl

from ..launch import get_dot_precision
from ..tiles import IS_COMPILED, accumulate_matmul, copy_registers

MAX_SPLIT_HEAD_DIM = 128  # the bfloat16 parts of wider rows exceed 99 KB of shared memory


def get_matmul_precision(dtype: torch.dtype, head_dim: int) -> str:
    precision = get_dot_precision(dtype)
    is_split = dtype == torch.float32 and precision == "ieee" and head_dim <= MAX_SPLIT_HEAD_DIM
    return "bf16x6" if is_split else precision


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `a @ b`, plus `acc` unless that is None."""
    if PRECISION == "bf16x6":
        result = _matmul_bf16x6(a, b)
        if acc is not None:
            result += acc
    elif acc is None:
        result = tl.dot(a, b, input_precision=PRECISION)
    else:
        result = accumulate_matmul(acc, a, b, PRECISION)
    return result


@triton.jit
def copy_operand(tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The identity, for a matmul ahead of a main loop that also multiplies `tile`.

    If both shared its bfloat16 parts, Triton would keep those in registers rather than in shared memory.
    """
    if PRECISION == "bf16x6":
        tile = copy_registers(tile)
    return tile


@triton.jit
def _matmul_bf16x6(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The three products that are omitted are below float32's rounding.

    The order of the sum is symmetric in `a` and `b`, since backward's kernels must compute the same scores.
    """
    a_high, a_middle, a_low = _split_bf16(a)
    b_high, b_middle, b_low = _split_bf16(b)
    acc = _add_product(_add_product(None, a_low, b_high), a_middle, b_high)
    acc += _add_product(_add_product(None, a_high, b_low), a_high, b_middle)
    acc = _add_product(acc, a_middle, b_middle)
    # The lower parts of an infinity are NaN. The last product alone decides which results are finite.
    return _add_product(tl.where(acc == acc, acc, 0.0), a_high, b_high)


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The compiler ignores the precision of 16-bit operands. It makes the interpreter truncate `acc`."""
    return tl.dot(a, b, acc, input_precision="bf16x6")


@triton.jit
def _split_bf16(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return three bfloat16 tiles, the largest first, whose sum is `tile`."""
    high, residual = _round_to_bf16(tile)
    middle, residual = _round_to_bf16(residual)
    return _keep_layout(high), _keep_layout(middle), _keep_layout(_round_to_bf16(residual)[0])


@triton.jit
def _keep_layout(tile: tl.tensor) -> tl.tensor:
    """The identity, behind a branch that is always taken and compiles to nothing.

    Otherwise Triton moves the split after the conversion to an operand's layout, where warps repeat it.
    """
    if IS_COMPILED:
        if tl.program_id(0) >= 0:
            tile = copy_registers(tile)
    return tile


@triton.jit
def _round_to_bf16(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the nearest bfloat16 values and the float32 residuals. One instruction converts two values."""
    if IS_COMPILED:
        pack: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        rounded = tl.inline_asm_elementwise(pack, "=r,r,r", [tile], tl.bfloat16, is_pure=True, pack=2)
        upcast = tl.inline_asm_elementwise(unpack, "=r,=r,r", [rounded], tl.float32, is_pure=True, pack=2)
        # Without ".rn", ptxas may fuse this with the multiplication that made `tile`, in one pass only.
        subtract: tl.constexpr = "sub.rn.f32 $0, $1, $2;"
        residual = tl.inline_asm_elementwise(subtract, "=f,f,f", [tile, upcast], tl.float32, True, pack=1)
    else:
        rounded = tile.to(tl.bfloat16)
        residual = tile - rounded.to(tl.float32)
    return rounded, residual
