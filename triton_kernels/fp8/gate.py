"""The gate of glu/gate.py, which also writes the FP8 operand of the next product and its row scales.

That operand is `postact` in forward, and the gradients of `gate` and `up` side by side in backward. A scale
needs its whole row, so one CTA computes one row and holds it in registers. It holds the values rounded to 16
bits, which halves those registers, and gives the results of the separate kernels.
"""

# A kernel's tuples grow at compile time.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from ..._ops.common.dropout import Dropout, get_dropout_kernel_args
from ..._ops.common.gating import Gating, get_gating_kernel_args
from ..glu.gate import apply_gating_dropout
from ..glu.operands import GateOperands
from ..launch import get_alignment, get_row_strides, launch
from ..tiles import copy_registers, load_tile, store_tile
from .operands import Quantized
from .quantize import get_row_config, store_quantized_row

_MAX_WARPS = 16
_NUM_STAGES = tl.constexpr(2)
# The most values of a row that a CTA can hold, and the most for which the default options do not spill.
MAX_ROW_ELEMENTS, MAX_UNSPILLED_ELEMENTS = 2**16, 2**15


@triton.jit
def _round_and_pack(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Without the copy, the compiler would hold each 16-bit value in a register of its own."""
    return copy_registers(tile.to(DTYPE))


@triton.jit(do_not_specialize=["drop_threshold"])
def glu_fp8_kernel(
    grad: tl.tensor,  # None in the forward pass
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,  # each 16-bit output is None when it is not needed
    grad_up: tl.tensor,
    postact: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    postact_stride: tl.tensor,
    N: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    shape, gate_blocks, up_blocks, grad_blocks, left, right = (row + 1, N), (), (), (), (), ()
    for index in tl.static_range(NUM_BLOCKS):
        # The compiler cannot move a load above a store, so the next blocks are loaded first.
        for ahead in tl.static_range(len(gate_blocks), min(index + _NUM_STAGES, NUM_BLOCKS)):
            offset = row, ahead * BLOCK_N
            gate_blocks += (load_tile(gate, gate_stride, offset, shape, 1, BLOCK_N, ALIGN, False),)
            up_blocks += (load_tile(up, up_stride, offset, shape, 1, BLOCK_N, ALIGN, False),)
            if grad is not None:
                grad_blocks += (load_tile(grad, grad_stride, offset, shape, 1, BLOCK_N, ALIGN, False),)
        tile_offset, gate_tile, up_tile = (row, index * BLOCK_N), gate_blocks[index], up_blocks[index]
        postact_tile, dout_dgate, dout_dup = apply_gating_dropout(
            gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
        )
        if grad is None:
            if index == NUM_BLOCKS - 1:  # the gate of the padding's zeros need not be zero
                postact_tile = tl.where(
                    tile_offset[1] + tl.arange(0, BLOCK_N)[None, :] < N, postact_tile, 0.0
                )
            left += (_round_and_pack(postact_tile, gate_tile.dtype),)
        else:
            grad_tile = grad_blocks[index].to(tl.float32)
            dgate = _round_and_pack(grad_tile * dout_dgate, gate_tile.dtype)
            dup = _round_and_pack(grad_tile * dout_dup, gate_tile.dtype)
            if GATE_FIRST:
                left, right = left + (dgate,), right + (dup,)  # noqa: RUF005
            else:
                left, right = left + (dup,), right + (dgate,)  # noqa: RUF005
            if grad_gate is not None:
                store_tile(grad_gate, grad_gate_stride, tile_offset, shape, dgate, ALIGN, False)
            if grad_up is not None:
                store_tile(grad_up, grad_up_stride, tile_offset, shape, dup, ALIGN, False)
            if postact is not None:
                tl.debug_barrier()  # `postact` may alias `grad`, which other threads may still be reading
                store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN, False)
    store_quantized_row(values, scales, row, N, left, right, ALIGN)


def launch_gate(
    operands: GateOperands, gating: Gating, dropout: Dropout, quantized: Quantized, gate_first: bool
) -> None:
    (M, N), matrices = operands.gate.shape, operands._asdict()
    strides = get_row_strides(matrices)
    launch(
        glu_fp8_kernel,
        (M,),
        operands.gate.device,
        **matrices,
        values=quantized.values,
        scales=quantized.scale,
        **strides,
        N=N,
        **get_dropout_kernel_args(dropout),
        **get_gating_kernel_args(gating),
        GATE_FIRST=gate_first,
        ALIGN=get_alignment(N, *strides.values()),
        **get_row_config(N, 1 if operands.grad is None else 2, _MAX_WARPS),
    )
