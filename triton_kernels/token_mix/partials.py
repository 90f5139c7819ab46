"""Reduces the partial sums of all parameter gradients of a backward pass, and casts them, in one launch.

A block owns BLOCK_N columns of one row of one gradient, and sums its partials in a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import launch
from .unspecialized import decode_unspecialized, encode_unspecialized

# A weight has few partials and long rows; a bias may have one partial per sequence.
_SMALL_K = 32
_SMALL_K_TILE, _LARGE_K_TILE = (8, 256), (64, 32)  # BLOCK_K partials by BLOCK_N columns


class WorkItem(NamedTuple):
    partials: Any  # [num_partials, heads, rows, columns]
    out: Any  # contiguous [heads, rows, columns]
    ints: Any  # encoded; `_reduce_item` names them


@triton.jit
def _reduce_item(item: WorkItem, ints: tl.tuple, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    first_block, _, num_partials, M, N, partial_stride, head_stride, row_stride, col_stride = ints
    num_n_tiles = tl.cdiv(N, BLOCK_N)
    row = ((tl.program_id(0) - first_block) // num_n_tiles).to(tl.int64)
    offs_n = (tl.program_id(0) - first_block) % num_n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    ptrs = item.partials + row // M * head_stride + row % M * row_stride + offs_n.to(tl.int64) * col_stride
    acc = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for off_k in range(0, num_partials, BLOCK_K):
        offs_k = (off_k + tl.arange(0, BLOCK_K)).to(tl.int64)[:, None]
        mask = (offs_k < num_partials) & (offs_n < N)[None, :]
        acc += tl.load(ptrs[None, :] + offs_k * partial_stride, mask, other=0.0).to(tl.float32)
    tl.store(item.out + row * N + offs_n, tl.sum(acc, 0).to(item.out.dtype.element_ty), offs_n < N)


@triton.jit
def token_sum_partials_kernel(items: tl.tuple, SMALL_K: tl.constexpr, TILES: tl.constexpr) -> None:
    for idx in tl.static_range(len(items)):
        ints = decode_unspecialized(items[idx].ints)
        if (tl.program_id(0) >= ints[0]) & (tl.program_id(0) < ints[1]):
            if ints[2] <= SMALL_K:
                _reduce_item(items[idx], ints, TILES[0][0], TILES[0][1])
            else:
                _reduce_item(items[idx], ints, TILES[1][0], TILES[1][1])


def sum_partials(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    items, num_blocks = [], 0
    for partials, out in pairs:
        num_partials, num_heads, M, N = partials.shape
        block_n = (_SMALL_K_TILE if num_partials <= _SMALL_K else _LARGE_K_TILE)[1]
        first_block, num_blocks = num_blocks, num_blocks + num_heads * M * cdiv(N, block_n)
        ints = encode_unspecialized(first_block, num_blocks, num_partials, M, N, *partials.stride())
        items.append(WorkItem(partials, out, ints))
    tiles = tuple(tuple(map(tl.constexpr, tile)) for tile in (_SMALL_K_TILE, _LARGE_K_TILE))
    options = {"SMALL_K": _SMALL_K, "TILES": tiles, "num_warps": 4}
    launch(token_sum_partials_kernel, (num_blocks,), pairs[0][0].device, items=tuple(items), **options)
