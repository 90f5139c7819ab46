"""Shared by the LoRA kernels: low-rank tiles, the adapters' dropout, and kernel arguments."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.dropout import Dropout, get_dropout_kernel_args, get_threshold
from ..._ops.common.gating import get_gating_kernel_args
from ..dropout import make_keep_mask_from_value
from ..launch import get_alignment, get_dot_precision, get_row_strides
from ..tiles import load_tile
from .operands import Operands

# XORed into the seed to give each adapter its own dropout mask, as in the reference.
GATE_SALT, UP_SALT, DOWN_SALT = (tl.constexpr(index << 60) for index in (1, 2, 3))
# Below 64 rows `tl.dot` is `mma.sync` on every GPU, which rules out the register hazard of `wgmma`.
FUSED_BLOCK_M = 32
_TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@triton.jit
def apply_mask(
    tile: tl.tensor, tile_offset: tl.tuple, seed: tl.tensor, drop_threshold: tl.tensor, SALT: tl.constexpr
) -> tl.tensor:
    """An adapter's dropout, without the keep scale, which is part of its factor. `seed` is a value."""
    if seed is not None:
        offs_m = tile_offset[0] + tl.arange(0, tile.shape[0])[:, None]
        offs_n = tile_offset[1] + tl.arange(0, tile.shape[1])[None, :]
        keep_mask = make_keep_mask_from_value(seed ^ SALT, offs_m, offs_n, drop_threshold)
        tile = tl.where(keep_mask, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def load_low_rank(
    matrix: tl.tensor,
    off_m: tl.tensor,
    M: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """Load a `[BLOCK_M, BLOCK_R]` tile of a contiguous `[M, RANK]` matrix."""
    return load_tile(matrix, RANK, (off_m, 0), (M, RANK), BLOCK_M, BLOCK_R, 1, False)


@triton.jit
def accumulate_wgrad(
    acc: tl.tensor,
    tile: tl.tensor,
    low_rank: tl.tensor,
    off_m: tl.tensor,
    M: tl.tensor,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return `acc + low_rank^T tile`, reduced over the tile's rows.

    `low_rank` is loaded again, transposed: Triton does not pipeline a load that is used in both layouts.
    """
    offs_r, offs_m = tl.arange(0, acc.shape[0])[:, None], off_m + tl.arange(0, tile.shape[0])[None, :]
    pointers = low_rank + offs_m.to(tl.int64) * RANK + offs_r
    transposed = tl.load(pointers, (offs_m < M) & (offs_r < RANK), other=0.0)
    return tl.dot(transposed, tile, acc, PRECISION)


def get_mask_args(lora_dropout: Dropout) -> dict[str, Any]:
    return {"lora_seed": lora_dropout.seed, "lora_threshold": get_threshold(lora_dropout.p)}


def get_adapter_args(operands: Operands) -> dict[str, Any]:
    """Float32 matmuls with 16-bit activations need only the range of float32, so they use tensor cores."""
    dtype = operands.gate.dtype
    precision = get_dot_precision(dtype) if operands.rank_dtype == dtype else "tf32x3"
    return {"M": len(operands.gate), "PRECISION": precision, **get_mask_args(operands.lora_dropout)}


def get_fused_block_n(operands: Operands) -> int:
    return 128 // operands.rank_dtype.itemsize


def get_fused_num_stages(operands: Operands) -> int:
    """A third float32 stage would not fit in 99 KB of shared memory."""
    return 2 if operands.rank_dtype == torch.float32 else 3


def get_fused_tile_args(operands: Operands) -> dict[str, Any]:
    return {
        "BLOCK_M": FUSED_BLOCK_M,
        "BLOCK_N": get_fused_block_n(operands),
        "BLOCK_R": 16 if max(operands.ranks) <= 16 else 32,
        "RANK_DTYPE": _TRITON_DTYPES[operands.rank_dtype],
    }


def get_gate_args(
    operands: Operands, s: Sequence[Tensor], b: Sequence[Tensor], matrices: dict[str, Tensor | None]
) -> dict[str, Any]:
    """The arguments of both gate kernels. `s` and `b` hold a contiguous tensor for each adapter."""
    matrices = dict.fromkeys(("grad", "grad_gate", "grad_up", "postact")) | matrices
    matrices |= {"gate": operands.gate, "up": operands.up}
    strides, names = get_row_strides(matrices), [adapter.name for adapter in operands.adapters]
    s_gate, s_up = operands.get_halves(dict(zip(names, s, strict=True)), None)
    b_gate, b_up = operands.get_halves(dict(zip(names, b, strict=True)), 0)
    N, (gate_rank, up_rank, down_rank) = operands.gate.shape[1], operands.ranks
    return {
        **matrices | strides,
        **{"s_gate": s_gate, "s_up": s_up, "b_gate": b_gate, "b_up": b_up, "N": N},
        **get_adapter_args(operands),
        **get_dropout_kernel_args(operands.dropout),
        **get_gating_kernel_args(operands.gating),
        "GATE_RANK": gate_rank,
        "UP_RANK": gate_rank if operands.is_packed else up_rank,
        "DOWN_RANK": down_rank,
        "ALIGN": get_alignment(N, *strides.values()),
    }
