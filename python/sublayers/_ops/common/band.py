"""The band of an attention matrix that `causal`, `window` and `chunk` leave unmasked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Window = tuple[int | None, int | None]
Chunk = tuple[int, int | None]

_UNBOUNDED = 2**40


def _max(a: Any, b: Any) -> int:
    """`sym_max` keeps a trace from specialising on which is greater, but torch 2.11 rejects two ints."""
    return max(a, b) if type(a) is int and type(b) is int else torch.sym_max(a, b)


def _min(a: int, b: int) -> int:
    return -_max(-a, -b)


class Band(NamedTuple):
    """What `causal`, `window` and `chunk` leave unmasked. None is unbounded.

    A query's *position* is its index among the keys, `i + Lk - Lq`, and a distance is `position - j`.
    """

    left: int | None
    right: int | None
    chunk_size: int | None
    left_chunks: int | None

    @staticmethod
    def from_options(causal: bool, window: Window | None, chunk: Chunk | None) -> "Band":
        left, right = window or (None, None)
        chunk_size, left_chunks = chunk or (None, None)
        # Such as `sys.maxsize`, which would overflow when added to a position.
        left, right, left_chunks = (
            None if type(bound) is int and bound >= _UNBOUNDED else bound
            for bound in (left, right, left_chunks)
        )
        if type(chunk_size) is int and chunk_size > _UNBOUNDED:
            chunk_size = _UNBOUNDED
        return Band(left, 0 if causal else right, chunk_size, left_chunks)

    def make_mask(self, positions: Tensor, keys: Tensor) -> Tensor:
        mask = positions.new_ones((), dtype=torch.bool).expand(positions.shape[0], keys.shape[-1])
        if self.left is not None:
            mask = mask & (keys >= positions - self.left)
        if self.right is not None:
            mask = mask & (keys <= positions + self.right)
        if self.chunk_size is not None:
            # A position may be negative, and ONNX would round its quotient towards zero.
            mask = mask & (keys // self.chunk_size * self.chunk_size <= positions)
            if self.left_chunks is not None:
                mask = mask & (keys // self.chunk_size >= positions // self.chunk_size - self.left_chunks)
        return mask

    def get_key_start(self, position: int) -> int:
        first = 0 if self.left is None else _max(position - self.left, 0)
        if self.chunk_size is not None and self.left_chunks is not None:
            first = _max(first, (position // self.chunk_size - self.left_chunks) * self.chunk_size)
        return first

    def get_key_end(self, position: int, key_length: int) -> int:
        """One past the last unmasked key. Like `get_key_start`, it is nondecreasing in `position`."""
        end = key_length if self.right is None else _min(position + self.right + 1, key_length)
        if self.chunk_size is not None:
            end = _min(end, (position // self.chunk_size + 1) * self.chunk_size)
        return end

    def get_distance_range(self, query_length: int, key_length: int) -> tuple[int, int]:
        """The minimum and maximum unmasked distance, for lengths of at least 1."""
        first, last = key_length - query_length, key_length - 1
        if self.chunk_size is None:
            min_distance = 1 - query_length if self.right is None else _max(1 - query_length, -self.right)
            return min_distance, last if self.left is None else _min(last, self.left)
        # A chunk's first query has the minimum distance, and its last one the maximum.
        first = _max(first, 0)
        chunk_start = _min((first // self.chunk_size + 1) * self.chunk_size, last)
        chunk_end = _max(last // self.chunk_size * self.chunk_size - 1, first)
        ahead = [self.get_key_end(position, key_length) - 1 - position for position in (first, chunk_start)]
        back = [position - self.get_key_start(position) for position in (chunk_end, last)]
        return -_max(*ahead), _max(*back)
