"""The operand of an FP8 product, and the constants of its scales. This module does not import Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8_DTYPE = torch.float8_e4m3fn
# scale = max(amax, MIN_AMAX) * SCALE_FACTOR maps a row's largest magnitude to 448, the largest E4M3 value.
# The lower bound keeps 1 / scale finite for a row of zeros.
SCALE_FACTOR, MIN_AMAX = 1 / 448, 2.0**-100


class Quantized(NamedTuple):
    """The matrix `values * scale[:, None]`."""

    values: Tensor  # contiguous [M, K], in FP8_DTYPE
    scale: Tensor  # contiguous [M], in float32


def make_empty_quantized(like: Tensor, num_rows: int, num_columns: int) -> Quantized:
    return Quantized(
        like.new_empty((num_rows, num_columns), dtype=FP8_DTYPE),
        like.new_empty((num_rows,), dtype=torch.float32),
    )
