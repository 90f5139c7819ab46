"""The mask of _ops/common/dropout.py, generated per tile."""

import triton
import triton.language as tl


@triton.jit
def make_keep_mask(
    seed: tl.tensor, rows: tl.tensor, columns: tl.tensor, drop_threshold: tl.tensor
) -> tl.tensor:
    """True where dropout keeps an element. `seed` points to an int64; `rows` and `columns` broadcast."""
    return make_keep_mask_from_value(tl.load(seed), rows, columns, drop_threshold)


@triton.jit
def make_keep_mask_from_value(
    seed_value: tl.tensor, rows: tl.tensor, columns: tl.tensor, drop_threshold: tl.tensor
) -> tl.tensor:
    """Takes the loaded seed, so that the load can be hoisted out of a loop."""
    row_keys = _mix_bits(rows.to(tl.uint32) + seed_value.to(tl.uint32))
    column_keys = _mix_bits(columns.to(tl.uint32) + (seed_value >> 32).to(tl.uint32))
    return (_mix_bits(row_keys + column_keys) >> 8).to(tl.int32) >= drop_threshold


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
