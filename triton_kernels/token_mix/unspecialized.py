"""Integers for kernels that take a tuple of work items.

Triton specialises on integers that are 1 or a multiple of 16, and `do_not_specialize` does not apply inside a
tuple. Encoded as odd numbers other than 1, a new sequence length or batch size causes no recompilation.
"""

import triton
import triton.language as tl


def encode_unspecialized(*values: int) -> tuple[int, ...]:
    return tuple(4 * value + 3 for value in values)


@triton.jit
def decode_unspecialized(encoded: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for index in tl.static_range(len(encoded)):
        values += (encoded[index] >> 2,)
    return values
