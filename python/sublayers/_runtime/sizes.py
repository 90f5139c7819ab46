"""Integer arithmetic on sizes."""

import math
from collections.abc import Callable, Sequence


def cdiv(length: int, tile: int) -> int:
    """`triton.cdiv` needs Triton, and takes microseconds."""
    return -(-length // tile)


def round_up(length: int, tile: int) -> int:
    return cdiv(length, tile) * tile


class BucketedLength(int):
    """A length in a problem. It selects a candidate, but specialises no kernel."""


def round_to_bucket(length: int) -> int:
    """The next power of two, so that lengths that vary from batch to batch share a few problems."""
    return BucketedLength(1 << max(length - 1, 0).bit_length())


def resize_batch(leading: Sequence[int], batch: Callable[[int], int]) -> tuple[int, ...]:
    """A shape with as many axes as `leading` and `batch(prod(leading))` elements."""
    return (*[1] * (len(leading) - 1), batch(math.prod(leading))) if leading else ()
