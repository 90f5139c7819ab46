"""Tuples of subtiles along the token axis, since a Triton tensor must have power-of-two sizes."""

from itertools import accumulate
from typing import Any

import triton
import triton.language as tl

from ..._runtime.sizes import cdiv
from ..tiles import split_subtiles

SUBTILE_M = tl.constexpr(32)


def get_subtile_bounds(seqlen: int) -> tuple[Any, ...]:
    """Bounds of up to three power-of-two subtiles that cover `seqlen`: 196 takes 128 + 64 + 16, not 256."""
    padded = cdiv(seqlen, 16) * 16
    while padded.bit_count() > 3:
        padded += 16
    sizes = [1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1]
    # A subtile is loaded into registers at once, and one of 256 tokens would spill.
    return tuple(map(tl.constexpr, accumulate([128, 128] if padded == 256 else sizes, initial=0)))


@triton.jit
def make_accumulators(NUM_ROWS: tl.constexpr, BOUNDS: tl.constexpr) -> tl.tuple:
    """A zeroed accumulator for each subtile of `get_subtile_bounds`."""
    accs: tl.tuple = ()
    for idx in tl.static_range(len(BOUNDS) - 1):
        accs += (tl.zeros((NUM_ROWS, BOUNDS[idx + 1] - BOUNDS[idx]), tl.float32),)
    return accs


@triton.jit
def split_tile(tile: tl.tensor) -> tl.tuple:
    """Split into subtiles of SUBTILE_M tokens. An epilogue over those needs fewer registers."""
    return split_subtiles(tile, (tile.shape[1] + SUBTILE_M - 1) // SUBTILE_M)
