"""The gate alone: postact = dropout(act(gate) * up), on [M, N] matrices with contiguous rows.

One CTA computes one tile. Backward reads the saved `gate` and `up`, and can recompute `postact`.
"""

import triton
import triton.language as tl

from ..._ops.common.dropout import Dropout, get_dropout_kernel_args
from ..._ops.common.gating import Gating, get_gating_kernel_args
from ..._runtime.sizes import cdiv
from ..activations import apply_gating
from ..dropout import make_keep_mask
from ..launch import get_alignment, get_row_strides, launch
from ..tiles import load_tile, store_tile
from .operands import GateOperands

# With 4 warps, each thread has two 16-byte loads of each 16-bit input in flight.
_TILE_ELEMENTS = 2048
_NUM_WARPS = 4


@triton.jit
def apply_gating_dropout(
    gate: tl.tensor,
    up: tl.tensor,
    tile_offset: tl.tuple,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`apply_gating`, with dropout applied to all three results."""
    postact, dout_dgate, dout_dup = apply_gating(gate, up, gating, ACTIVATION)
    if seed is not None:
        offs_m = tile_offset[0] + tl.arange(0, gate.shape[0])[:, None]
        offs_n = tile_offset[1] + tl.arange(0, gate.shape[1])[None, :]
        scale = tl.where(make_keep_mask(seed, offs_m, offs_n, drop_threshold), keep_scale, 0.0)
        postact, dout_dgate, dout_dup = postact * scale, dout_dgate * scale, dout_dup * scale
    return postact, dout_dgate, dout_dup


@triton.jit(do_not_specialize=["M", "drop_threshold"])
def glu_kernel(
    grad: tl.tensor,  # None in the forward pass
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,  # each output is None when it is not needed
    grad_up: tl.tensor,
    postact: tl.tensor,
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    postact_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tile_id, num_n_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(N, BLOCK_N)
    tile_offset, shape = (tile_id // num_n_tiles * BLOCK_M, tile_id % num_n_tiles * BLOCK_N), (M, N)
    gate_tile = load_tile(gate, gate_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
    up_tile = load_tile(up, up_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
    if grad is not None:
        grad_tile = load_tile(grad, grad_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False).to(
            tl.float32
        )
    postact_tile, dout_dgate, dout_dup = apply_gating_dropout(
        gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
    )
    if grad_gate is not None:
        store_tile(grad_gate, grad_gate_stride, tile_offset, shape, grad_tile * dout_dgate, ALIGN, False)
    if grad_up is not None:
        store_tile(grad_up, grad_up_stride, tile_offset, shape, grad_tile * dout_dup, ALIGN, False)
    if postact is not None:
        if grad is not None:
            tl.debug_barrier()  # `postact` may alias `grad`, which other threads may still be reading
        store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN, False)


def launch_gate(operands: GateOperands, gating: Gating, dropout: Dropout) -> None:
    gate, matrices = operands.gate, operands._asdict()
    M, N = gate.shape
    strides = get_row_strides(matrices)
    is_contiguous = all(matrix is None or matrix.stride(0) == N for matrix in matrices.values())
    if is_contiguous and dropout.seed is None and N % 8 and M * N < 2**30:
        # Only dropout needs 2D coordinates, and the flattened length is often aligned when N is not.
        M, N, strides = 1, M * N, dict.fromkeys(strides, 0)
    # Narrow tiles leave few threads idle at the end of a row, and 256 bytes still coalesce.
    block_n = _TILE_ELEMENTS if M == 1 else 128
    block_m = _TILE_ELEMENTS // block_n
    launch(
        glu_kernel,
        (cdiv(M, block_m) * cdiv(N, block_n),),
        gate.device,
        **matrices,
        **strides,
        M=M,
        N=N,
        **get_dropout_kernel_args(dropout),
        **get_gating_kernel_args(gating),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        ALIGN=get_alignment(N, *strides.values()),
        num_warps=_NUM_WARPS,
    )
