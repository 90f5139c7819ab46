"""Weight layouts in which every tile is an aligned, unmasked, asynchronous load.

A dense weight is copied into a zero-padded matrix, because rows of 49 or 196 elements break the 16-byte
alignment that `cp.async` requires. A Toeplitz weight becomes a band: the last `band_rows` rows of the
matrix, extended past the last column. Any earlier group of rows is the same band at a larger column offset.
The copy also transposes and applies the causal mask. One launch copies all the weights of a kernel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.sizes import cdiv, round_up
from ..launch import launch
from ..tiles import assume_aligned
from .configs import Config
from .operands import Layer
from .unspecialized import decode_unspecialized, encode_unspecialized

MAX_COPY_BYTES = 64 << 20
# With 64 rows, each row of a tile starts on a cache line; with 8, on a 16-byte boundary.
_BAND_ROWS, _MIN_BAND_ROWS = 64, 8
_COPY_TILE_NUMEL = tl.constexpr(4096)


class Weight(NamedTuple):
    """W[head, i, j] is at `offset + head * head_stride + get_row_offsets(weight, i) + j * column_stride`."""

    base: Any
    offset: int
    head_stride: int
    row_stride: int
    column_stride: int
    triangle: Any  # constexpr: the nonzero part, "full", "lower" or "upper"
    band_rows: Any  # constexpr: 0 for a dense weight
    # The bounds of a weight that is read in place; None for a padded copy.
    num_rows: int | None = None
    num_columns: int | None = None


@triton.jit
def get_row_offsets(weight: Weight, offs_m: tl.tensor) -> tl.tensor:
    if weight.band_rows:
        group_start = offs_m // weight.band_rows * weight.band_rows
        offsets = (offs_m % weight.band_rows).to(tl.int64) * weight.row_stride - group_start
    else:
        offsets = offs_m.to(tl.int64) * weight.row_stride
    return offsets


class WorkItem(NamedTuple):
    source: Any
    padded: Any
    ints: Any  # encoded; `_pad_item` names them
    is_toeplitz: Any  # constexpr, as are the next two
    triangle: Any
    block_m: Any


@triton.jit
def _pad_item(item: WorkItem, ints: tl.tuple, BLOCK_M: tl.constexpr) -> None:
    """padded[head, i, j] = W[head, first_row + i, j], or zero if that is out of bounds or masked."""
    first_block, _, offset, head_stride, row_stride, column_stride = ints[:6]
    num_rows, num_columns, first_row, padded_m, padded_k = ints[6:]
    BLOCK_K: tl.constexpr = _COPY_TILE_NUMEL // BLOCK_M
    padded_k = assume_aligned(padded_k, 16)
    pid, num_k_tiles = tl.program_id(0) - first_block, tl.cdiv(padded_k, BLOCK_K)
    off_m = pid // num_k_tiles * BLOCK_M  # BLOCK_M divides padded_m, so a block spans one head
    rm = tl.arange(0, BLOCK_M)[:, None]
    offs_m = first_row + off_m % padded_m + rm
    offs_k = pid % num_k_tiles * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]

    if item.is_toeplitz:
        mask = (offs_k - offs_m < num_columns) & (offs_m - offs_k < num_rows)
    else:
        mask = (offs_m < num_rows) & (offs_k < num_columns)
    if item.triangle == "lower":
        mask &= offs_k <= offs_m
    if item.triangle == "upper":
        mask &= offs_k >= offs_m

    base = item.source + offset + (off_m // padded_m).to(tl.int64) * head_stride
    ptrs = base + offs_m.to(tl.int64) * row_stride + offs_k.to(tl.int64) * column_stride
    values = tl.load(ptrs, mask, other=0.0)
    tl.store(item.padded + (off_m + rm).to(tl.int64) * padded_k + offs_k, values, offs_k < padded_k)


@triton.jit
def pad_token_weights_kernel(items: tl.tuple, NUM_ITEMS: tl.constexpr) -> None:
    for idx in tl.static_range(NUM_ITEMS):  # Triton 3.6 has no `len` for a tuple that holds a string
        ints = decode_unspecialized(items[idx].ints)
        if (tl.program_id(0) >= ints[0]) & (tl.program_id(0) < ints[1]):
            _pad_item(items[idx], ints, items[idx].block_m)


def pad_weights(*requests: tuple[Layer, int, int]) -> list[Weight]:
    """For each (layer, tile_m, tile_k), a copy of W padded to whole tiles. Tile sizes are multiples of 16."""
    items, weights, num_blocks = [], [], 0
    for layer, tile_m, tile_k in requests:
        weight = layer.weight
        padded_m, padded_k = round_up(layer.seqlen_out, tile_m), round_up(layer.seqlen_in, tile_k)
        main_diagonal = first_row = band_rows = 0
        if layer.is_toeplitz:
            band_bytes = layer.num_heads * _BAND_ROWS * (padded_m + padded_k) * weight.itemsize
            band_rows = min(_BAND_ROWS, tile_m) if band_bytes <= MAX_COPY_BYTES else _MIN_BAND_ROWS
            main_diagonal, first_row = (layer.seqlen_in - 1) * weight.stride(1), padded_m - band_rows
            padded_m, padded_k = band_rows, padded_k + padded_m

        padded = weight.new_empty((layer.num_heads, padded_m, padded_k))
        block_m = min(padded_m & -padded_m, 32)
        first_block, num_k_tiles = num_blocks, cdiv(padded_k, _COPY_TILE_NUMEL.value // block_m)
        num_blocks += layer.num_heads * padded_m // block_m * num_k_tiles
        sizes = layer.seqlen_out, layer.seqlen_in, first_row, padded_m, padded_k
        ints = encode_unspecialized(first_block, num_blocks, main_diagonal, *layer.strides, *sizes)
        is_toeplitz, triangle, band = map(tl.constexpr, (layer.is_toeplitz, layer.triangle, band_rows))
        items.append(WorkItem(weight, padded, ints, is_toeplitz, triangle, tl.constexpr(block_m)))
        weights.append(Weight(padded, first_row, padded_m * padded_k, padded_k, 1, triangle, band))
    kernel_args = {"items": tuple(items), "NUM_ITEMS": len(items), "num_warps": 8}
    launch(pad_token_weights_kernel, (num_blocks,), weight.device, **kernel_args)
    return weights


def prepare_weights(config: Config, *layers: Layer) -> list[Weight]:
    """Like `pad_weights`, but dense weights larger than MAX_COPY_BYTES are read in place."""
    numel = sum(
        layer.num_heads * (layer.seqlen_out + config.block_m) * (layer.seqlen_in + config.block_k)
        for layer in layers
    )
    if layers[0].is_toeplitz or numel * layers[0].weight.itemsize <= MAX_COPY_BYTES:
        return pad_weights(*((layer, config.block_m, config.block_k) for layer in layers))
    return [_wrap_in_place(layer) for layer in layers]


def _wrap_in_place(layer: Layer) -> Weight:
    triangle, band_rows = tl.constexpr(layer.triangle), tl.constexpr(0)
    return Weight(layer.weight, 0, *layer.strides, triangle, band_rows, layer.seqlen_out, layer.seqlen_in)
