"""Maps a tile index to a tile of a sequence.

Packed sequences are segments of one long sample, and keep its token indices. The padding before the first and
after the last sequence are segments too, which attend to nothing. The tiles of segment `n` start at index
`start // BLOCK + n`, so a grid has at most one empty tile per segment, and the host reads no lengths.
For any values in `cu_seqlens`, a segment is within bounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .scores import make_warp_uniform

_FAN_OUT = tl.constexpr(128)


class Tile(NamedTuple):
    offset: tl.tensor  # its first query or key
    seq_start: tl.tensor
    query_end: tl.tensor
    key_end: tl.tensor
    is_valid: tl.tensor  # False in padding


@triton.jit
def count_tiles(length: tl.tensor, num_seqs: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, BLOCK) if num_seqs is None else length // BLOCK + num_seqs + 2


@triton.jit
def locate_tile(
    tile_idx: tl.tensor, cu_seqlens: tl.tensor, num_seqs: tl.tensor, query_length: tl.tensor,
    key_length: tl.tensor, BLOCK: tl.constexpr,
) -> Tile:  # fmt: skip
    if cu_seqlens is None:
        start, is_valid = tl.full((), 0, tl.int32), tl.full((), True, tl.int1)
        tile = Tile(tile_idx * BLOCK, start, query_length, key_length, is_valid)
    else:
        segment, stride = tl.full((), 0, tl.int32), num_seqs + 2
        while stride > 1:
            stride = tl.cdiv(stride, _FAN_OUT)
            segments = segment + tl.arange(0, _FAN_OUT) * stride
            starts = _load_segment_start(cu_seqlens, num_seqs, key_length, segments)
            is_reached = starts // BLOCK + segments <= tile_idx
            segment = make_warp_uniform(
                tl.max(tl.where(is_reached & (segments < num_seqs + 2), segments, segment))
            )
        start, end = get_segment_bounds(cu_seqlens, num_seqs, key_length, segment)
        local_idx = tl.minimum(tile_idx - start // BLOCK - segment, tl.cdiv(end - start, BLOCK))
        offset = start + local_idx * BLOCK
        tile = Tile(offset, start, end, end, (offset < end) & (segment > 0) & (segment <= num_seqs))
    return tile


@triton.jit
def get_segment_bounds(
    cu_seqlens: tl.tensor, num_seqs: tl.tensor, num_tokens: tl.tensor, segment: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence `b` is segment `b + 1`."""
    start = _load_segment_start(cu_seqlens, num_seqs, num_tokens, segment)
    return start, tl.maximum(_load_segment_start(cu_seqlens, num_seqs, num_tokens, segment + 1), start)


@triton.jit
def _load_segment_start(
    cu_seqlens: tl.tensor, num_seqs: tl.tensor, num_tokens: tl.tensor, segment: tl.tensor
) -> tl.tensor:
    start = tl.load(cu_seqlens + segment - 1, (segment > 0) & (segment <= num_seqs + 1), other=0)
    return tl.where(
        segment > num_seqs + 1, num_tokens, tl.minimum(tl.maximum(start, 0), num_tokens).to(tl.int32)
    )
