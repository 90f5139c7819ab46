"""Splits a problem into blocks of queries for the PyTorch backend, each with its unmasked keys.

On a CPU the blocks follow the actual lengths. On other devices reading those would synchronize, so the blocks
follow only the band.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...triton_kernels.rel_attention.operands import Attention

# Backward holds four matrices of a block's size, which at this many scores take 32 MiB.
_BLOCK_SCORES = 2**21
# On a GPU each block costs tens of launches, so blocks fill the scratch limit.
_MAX_SCRATCH_BYTES = 2**26
# With fewer rows the matmuls are memory-bound; more rows waste work outside the band.
_MIN_ROWS, _MAX_ROWS = 32, 128
# Padded samples with fewer scores than this share a block, whose fixed cost outweighs their padding.
_MIN_SCORES = 2**17


class Block(NamedTuple):
    samples: slice
    heads: slice
    queries: slice
    keys: slice
    # The first key of its sequence. If it may cover several sequences, that of each query.
    start: int | Tensor

    @property
    def query_index(self) -> tuple[slice, slice, slice]:
        return self.samples, self.heads, self.queries

    @property
    def key_index(self) -> tuple[slice, slice, slice]:
        return self.samples, self.heads, self.keys


class SequenceBounds(NamedTuple):
    """For each token of a packed batch, the bounds of its sequence. They are equal if it has none."""

    starts: Tensor
    ends: Tensor

    @staticmethod
    def from_cu_seqlens(cu_seqlens: Tensor, num_tokens: int) -> "SequenceBounds":
        tokens, bounds = torch.arange(num_tokens, device=cu_seqlens.device), cu_seqlens.long().contiguous()
        following = torch.searchsorted(bounds, tokens, right=True)
        return SequenceBounds(
            bounds[(following - 1).clamp(min=0)], bounds[following.clamp(max=len(bounds) - 1)]
        )


def is_on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def iter_blocks(attention: Attention, num_matrices: int) -> Iterator[Block]:
    """The caller holds at most `num_matrices` matrices of a block's size at once."""
    max_scores = _MAX_SCRATCH_BYTES // (num_matrices * attention.k.itemsize)
    max_scores = _BLOCK_SCORES if is_on_cpu(attention.q) else max_scores
    for region in _iter_regions(attention, max_scores):
        band, offset = attention.band, attention.k.shape[2] - attention.q.shape[2]
        start = region.start
        if isinstance(start, Tensor):  # a window covers a token's keys, wherever its chunks start
            band, start = band._replace(chunk_size=None), 0
        rows, max_heads = _get_block_shape(
            attention, _get_length(region.queries), _get_length(region.keys), max_scores
        )
        for heads in _split_slice(region.heads, max_heads):
            for queries in _split_slice(region.queries, rows):
                first = start + band.get_key_start(queries.start + offset - start)
                end = start + band.get_key_end(queries.stop - 1 + offset - start, region.keys.stop - start)
                if (first := max(first, region.keys.start)) < end:
                    yield Block(region.samples, heads, queries, slice(first, end), region.start)


def iter_masks(attention: Attention, block: Block) -> Iterator[Tensor]:
    """Masks whose conjunction is True for the block's unmasked scores."""
    band, key_length, start = attention.band, attention.k.shape[2], block.start
    offset = key_length - attention.q.shape[2]

    def make_band_mask(query_starts: int | Tensor) -> Tensor:
        positions = make_indices(attention, block.queries)[:, None] + (offset - query_starts)
        return band.make_mask(positions, make_indices(attention, block.keys) - query_starts)

    if isinstance(start, Tensor):
        starts = start[block.queries, None]
        yield make_band_mask(starts) & (starts == start[block.keys])
    elif (
        start + band.get_key_start(block.queries.stop - 1 + offset - start) > block.keys.start
        or start + band.get_key_end(block.queries.start + offset - start, key_length) < block.keys.stop
    ):
        yield make_band_mask(start)
    for mask, index in (
        (attention.query_mask, (block.samples, None, block.queries, None)),
        (attention.key_mask, (block.samples, None, None, block.keys)),
    ):
        if mask is not None and not (is_on_cpu(mask) and mask[index].all()):
            yield mask[index]
    if attention.attn_mask is not None:
        yield attention.attn_mask[block[:4]]


def make_indices(attention: Attention, axis: slice) -> Tensor:
    return torch.arange(axis.start, axis.stop, device=attention.q.device)


def _iter_regions(attention: Attention, max_scores: int) -> Iterator[Block]:
    """The samples or sequences that share their blocks, without their padding."""
    (batch, heads, query_length, _), key_length = attention.q.shape, attention.k.shape[2]
    full = Block(slice(0, batch), slice(0, heads), slice(0, query_length), slice(0, key_length), 0)
    if attention.cu_seqlens is not None and not is_on_cpu(attention.cu_seqlens):
        yield full._replace(start=SequenceBounds.from_cu_seqlens(attention.cu_seqlens, key_length).starts)
    elif attention.cu_seqlens is not None:
        for tokens in _get_sequence_slices(attention.cu_seqlens, key_length, attention.max_seqlen):
            yield full._replace(queries=tokens, keys=tokens, start=tokens.start)
    else:
        num_samples = _get_block_shape(attention, query_length, key_length, max_scores)[1] // heads
        query_mask, key_mask = attention.query_mask, attention.key_mask
        if is_on_cpu(attention.q) and (query_mask is not None or key_mask is not None):
            num_samples = min(num_samples, _MIN_SCORES // (heads * query_length * key_length))
        for samples in _split_slice(full.samples, max(num_samples, 1)):
            queries = _get_mask_bounds(query_mask, samples, full.queries)
            keys = _get_mask_bounds(key_mask, samples, full.keys)
            yield full._replace(samples=samples, queries=queries, keys=keys)


def _get_sequence_slices(cu_seqlens: Tensor, num_tokens: int, max_seqlen: int) -> list[slice]:
    sequences = list(itertools.starmap(slice, itertools.pairwise(cu_seqlens.tolist())))
    for index, sequence in enumerate(sequences):
        if not 0 <= sequence.start <= sequence.stop <= num_tokens:
            raise ValueError(
                f"cu_seqlens must be nondecreasing, from 0 to at most T = {num_tokens}, "
                f"got {sequence.start} and {sequence.stop} for sequence {index}"
            )
        if _get_length(sequence) > max_seqlen:
            raise ValueError(
                f"cu_seqlens must give sequences of at most {max_seqlen} tokens, as max_seqlen and "
                f"the tables allow, got {_get_length(sequence)} for sequence {index}"
            )
    return sequences


def _get_mask_bounds(mask: Tensor | None, samples: slice, full: slice) -> slice:
    """From the first to the last token that is unmasked in any of the samples."""
    if mask is None or not is_on_cpu(mask):
        return full
    unmasked = mask[samples].any(0).nonzero()
    return slice(int(unmasked[0]), int(unmasked[-1]) + 1) if len(unmasked) else slice(0, 0)


def _get_block_shape(
    attention: Attention, num_queries: int, num_keys: int, max_scores: int
) -> tuple[int, int]:
    """The number of queries in a block, and its maximum number of heads."""
    width = max(min(num_keys, attention.num_distances + _MAX_ROWS), 1)
    rows = min(max(max_scores // width, _MIN_ROWS), _MAX_ROWS, max(num_queries, 1))
    return rows, max(max_scores // (rows * (width + rows)), 1)


def _get_length(axis: slice) -> int:
    return axis.stop - axis.start


def _split_slice(axis: slice, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, axis.stop)) for start in range(axis.start, axis.stop, step))
