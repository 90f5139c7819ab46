"""The dropout mask that every backend generates: a function of a seed and two logical coordinates.

With all arithmetic modulo 2^32, `low` and `high` the halves of the 64-bit seed, and `mix` the
finaliser of MurmurHash3:

    bits = mix(mix(row + low) + mix(column + high))
    keep = (bits >> 8) >= round(p * 2^24)

A kernel computes the two inner mixes once per row and column of a tile, and the outer one per element.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Dropout(NamedTuple):
    p: float = 0.0
    seed: Tensor | None = None  # None turns dropout off


def make_row_seeds(seed: Tensor, rows: range) -> Tensor:
    """`[len(rows), 2]`, whose `[i, :1]` is the seed whose mask at row 0 is that of `seed` at `rows[i]`.

    The second column is padding: all seeds have the same alignment, so one compiled kernel serves them.
    """
    low = (seed + torch.arange(rows.start, rows.stop, rows.step, device=seed.device)) & (2**32 - 1)
    return (low | (seed & -(2**32)))[:, None].repeat(1, 2)


def get_threshold(p: float) -> int:
    return round(p * 2**24)


def get_keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def get_dropout_kernel_args(dropout: Dropout) -> dict[str, Any]:
    """The arguments of a Triton kernel with dropout. A `seed` of None turns it off at compile time."""
    return {
        "seed": dropout.seed,
        "drop_threshold": get_threshold(dropout.p),
        "keep_scale": get_keep_scale(dropout.p),
    }


def make_keep_mask(seed: Tensor, rows: Tensor, columns: Tensor, p: float) -> Tensor:
    """True where an element survives. `rows` and `columns` are integer and broadcast together."""
    row_keys = _mix_bits(rows.int() + seed[0].int())
    column_keys = _mix_bits(columns.int() + (seed[0] >> 32).int())
    return _shift_right(_mix_bits(row_keys + column_keys), 8) >= get_threshold(p)


def apply_dropout(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    """Dropout whose columns are the last axis of `x` and whose rows are the other axes, flattened."""
    if seed is None:
        return x
    rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)
    columns = torch.arange(x.shape[-1], device=x.device)
    return torch.where(make_keep_mask(seed, rows, columns, p), x * get_keep_scale(p), 0)


def make_drop_mask(matrix: Tensor, dropout: Dropout) -> Tensor | None:
    """True where `dropout` zeroes `matrix`. Chunked, since the hash needs several int32 per element."""
    if dropout.seed is None:
        return None
    drop_mask = torch.empty_like(matrix, dtype=torch.bool)
    rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape)
    num_chunks = min(16, 1 + matrix.numel() // 2**14)
    for chunk, indices in zip(drop_mask.tensor_split(num_chunks), rows.tensor_split(num_chunks), strict=True):
        torch.logical_not(make_keep_mask(dropout.seed, indices[:, None], columns, dropout.p), out=chunk)
    return drop_mask


def apply_drop_mask_(matrix: Tensor, drop_mask: Tensor | None, p: float) -> Tensor:
    return matrix if drop_mask is None else matrix.mul_(get_keep_scale(p)).masked_fill_(drop_mask, 0)


def _mix_bits(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 16)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ _shift_right(bits, 13)) * (0xC2B2AE35 - 2**32)
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Tensor, num_bits: int) -> Tensor:
    """A logical right shift; PyTorch has little arithmetic for uint32."""
    return (bits >> num_bits) & ((1 << (32 - num_bits)) - 1)
