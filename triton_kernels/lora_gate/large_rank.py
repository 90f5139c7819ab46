"""The gate with the low-rank updates for any rank, and the adapters' dropout. cuBLAS runs the other matmuls.

The equations are those of gate.py, without its reductions over M and N. A CTA computes one tile.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.dropout import Dropout
from ..._runtime.sizes import cdiv
from ..glu.gate import apply_gating_dropout
from ..launch import get_alignment, launch
from ..tiles import load_tile, store_tile
from .adapters import DOWN_SALT, apply_mask, get_gate_args, get_mask_args
from .operands import Operands

_BLOCK_M, _MASK_BLOCK_M, _BLOCK_N = 64, 16, 128


@triton.jit
def _compute_update(
    low_rank: tl.tensor,
    weight: tl.tensor,
    tile_offset: tl.tuple,
    shape: tl.tuple,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """A tile of `low_rank weight^T`, from contiguous `[M, RANK]` and `[N, RANK]`."""
    update = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for off_r in range(0, RANK, BLOCK_R):
        a = load_tile(low_rank, RANK, (tile_offset[0], off_r), (shape[0], RANK), BLOCK_M, BLOCK_R, 1, False)
        b = load_tile(weight, RANK, (tile_offset[1], off_r), (shape[1], RANK), BLOCK_N, BLOCK_R, 1, False)
        update = tl.dot(a, b.T, update, PRECISION)
    return update


@triton.jit(do_not_specialize=["M", "drop_threshold", "lora_threshold"])
def lora_large_rank_gate_kernel(
    grad: tl.tensor,  # None in the forward pass
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,  # each output is None when it is not needed, and each input without its adapter
    grad_up: tl.tensor,
    postact: tl.tensor,
    masked: tl.tensor,  # `postact` after the down adapter's dropout
    grad_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    postact_stride: tl.tensor,
    masked_stride: tl.tensor,
    s_gate: tl.tensor,
    s_up: tl.tensor,
    grad_t: tl.tensor,  # multiplied by the down adapter's factor
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,  # transposed
    M: tl.tensor,
    N: tl.tensor,
    lora_seed: tl.tensor,
    lora_threshold: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    DOWN_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    key = None if lora_seed is None else tl.load(lora_seed)
    num_n_tiles = tl.cdiv(N, BLOCK_N)
    tile_offset = tl.program_id(0) // num_n_tiles * BLOCK_M, tl.program_id(0) % num_n_tiles * BLOCK_N
    shape = M, N
    # Loaded first, so that their latency overlaps with the matmuls.
    gate_tile = load_tile(gate, gate_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
    up_tile = load_tile(up, up_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
    if grad is not None:
        grad_tile = load_tile(grad, grad_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False)
    if b_gate is not None:
        update = _compute_update(
            s_gate, b_gate, tile_offset, shape, GATE_RANK, BLOCK_R, PRECISION, BLOCK_M, BLOCK_N
        )
        gate_tile = (gate_tile.to(tl.float32) + update).to(gate_tile.dtype)
    if b_up is not None:
        update = _compute_update(
            s_up, b_up, tile_offset, shape, UP_RANK, BLOCK_R, PRECISION, BLOCK_M, BLOCK_N
        )
        up_tile = (up_tile.to(tl.float32) + update).to(up_tile.dtype)
    if grad is not None:
        grad_tile = grad_tile.to(tl.float32)
        if a_down is not None:
            update = _compute_update(
                grad_t, a_down, tile_offset, shape, DOWN_RANK, BLOCK_R, PRECISION, BLOCK_M, BLOCK_N
            )
            grad_tile += apply_mask(update, tile_offset, key, lora_threshold, DOWN_SALT)

    postact_tile, dout_dgate, dout_dup = apply_gating_dropout(
        gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
    )
    if grad_gate is not None:
        store_tile(grad_gate, grad_gate_stride, tile_offset, shape, grad_tile * dout_dgate, ALIGN, False)
    if grad_up is not None:
        store_tile(grad_up, grad_up_stride, tile_offset, shape, grad_tile * dout_dup, ALIGN, False)
    if postact is not None:
        store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN, False)
    if masked is not None:
        postact_tile = apply_mask(postact_tile, tile_offset, key, lora_threshold, DOWN_SALT)
        store_tile(masked, masked_stride, tile_offset, shape, postact_tile, ALIGN, False)


@triton.jit(do_not_specialize=["M", "lora_threshold"])
def lora_mask_kernel(
    source: tl.tensor,
    target: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    lora_seed: tl.tensor,
    lora_threshold: tl.tensor,
    SALT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    num_n_tiles = tl.cdiv(N, BLOCK_N)
    tile_offset = tl.program_id(0) // num_n_tiles * BLOCK_M, tl.program_id(0) % num_n_tiles * BLOCK_N
    tile = load_tile(source, source_stride, tile_offset, (M, N), BLOCK_M, BLOCK_N, ALIGN, False)
    tile = apply_mask(tile, tile_offset, tl.load(lora_seed), lora_threshold, SALT)
    store_tile(target, target_stride, tile_offset, (M, N), tile, ALIGN, False)


def launch_gate(
    operands: Operands, s: Sequence[Tensor], grad_t: Tensor | None, **matrices: Tensor | None
) -> None:
    (M, N), dtype = operands.gate.shape, operands.rank_dtype
    a_down = None if grad_t is None or operands.a_down is None else operands.a_down.T.to(dtype).contiguous()
    launch(
        lora_large_rank_gate_kernel,
        (cdiv(M, _BLOCK_M) * cdiv(N, _BLOCK_N),),
        operands.gate.device,
        **get_gate_args(operands, s, [each.b.to(dtype).contiguous() for each in operands.adapters], matrices),
        grad_t=None if a_down is None else grad_t,
        a_down=a_down,
        BLOCK_R=64 // dtype.itemsize,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        num_warps=8,
        num_stages=3,
    )


def launch_mask(source: Tensor, target: Tensor, lora_dropout: Dropout, salt: int) -> None:
    (M, N), stride = source.shape, source.stride(0)
    launch(
        lora_mask_kernel,
        (cdiv(M, _MASK_BLOCK_M) * cdiv(N, _BLOCK_N),),
        source.device,
        **{"source": source, "target": target, "source_stride": stride, "target_stride": N, "M": M, "N": N},
        **get_mask_args(lora_dropout),
        SALT=salt,
        BLOCK_M=_MASK_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        ALIGN=get_alignment(N, stride),
    )
