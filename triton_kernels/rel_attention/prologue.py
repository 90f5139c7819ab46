"""The prologue that the forward, dq, dkdv and dr kernels share.

Each kernel builds its `Band` itself: `chunk_size` may be None, and Triton 3.6 cannot return that in a tuple.
"""

import triton
import triton.language as tl

from .arguments import Inputs, Strides
from .masks import (
    Band,
    BlockRange,
    clear_range_unless,
    get_key_range,
    get_split_range,
    intersect_attn_bounds,
    load_query_mask,
    reduce_any,
)
from .rows import HeadOffsets, Rows, get_head_offsets, get_head_rows, make_range_mask
from .scores import Dropout
from .varlen import Tile


@triton.jit
def init_head(
    batch_head: tl.tensor, inputs: Inputs, num_heads: tl.tensor, query_length: tl.tensor,
    key_length: tl.tensor, table_length: tl.tensor, table_offset: tl.tensor, drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tuple[HeadOffsets, Dropout]:  # fmt: skip
    head = get_head_offsets(batch_head, num_heads, query_length, key_length, table_length, table_offset)
    seed = 0 if inputs.seed is None else tl.load(inputs.seed)
    return head, Dropout(seed, drop_threshold, keep_scale, head.q_offset)


@triton.jit
def init_query_tile(
    tile: Tile, m_block: tl.tensor, split_idx: tl.tensor, num_splits: tl.tensor, attn_bounds: tl.tensor,
    bounds_strides: tl.tuple, inputs: Inputs, head: HeadOffsets, band: Band,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, BlockRange]:  # fmt: skip
    """Return which queries are in bounds, which are also unmasked, and the keys of this split."""
    mask_m = make_range_mask(tile.offset, tile.query_end, BLOCK_M)
    q_mask = load_query_mask(inputs, head, band, tile.offset, BLOCK_M)
    n_range = get_key_range(inputs, head, band, tile.offset, BLOCK_M)
    n_range = intersect_attn_bounds(n_range, head, attn_bounds, bounds_strides, m_block)
    n_range = clear_range_unless(n_range, tile.is_valid if inputs.query_mask is None else reduce_any(q_mask))
    return mask_m, q_mask, get_split_range(n_range, split_idx, num_splits, BLOCK_N)


@triton.jit
def get_kv_rows(inputs: Inputs, strides: Strides, head: HeadOffsets) -> tuple[Rows, Rows]:
    k_rows = get_head_rows(inputs.k, strides.k, head.batch_idx, head.head_idx)
    return k_rows, get_head_rows(inputs.v, strides.v, head.batch_idx, head.head_idx)
