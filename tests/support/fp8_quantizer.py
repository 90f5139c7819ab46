"""Compares the quantisation kernels with PyTorch, bit for bit. The PTX worker imports this too."""

import torch

from sublayers._ops.fp8 import recipe
from sublayers._testing.opinfo import TensorFactory
from sublayers.triton_kernels.fp8 import quantize

# The columns of a matrix, the number of matrices, and the view that gives each its layout.
QUANTIZER_CASES = {
    "rows": (1040, 1, lambda matrix: matrix),
    "two-rows": (272, 2, lambda matrix: matrix),
    "misaligned": (272, 1, lambda matrix: torch.nn.functional.pad(matrix, (1, 2))[:, 1:-2]),
    "strided": (272, 1, lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2]),
    "short-rows": (48, 2, lambda matrix: matrix),
    "two-transposed": (144, 2, lambda matrix: matrix.repeat(18, 1).T.contiguous().T),
}


def make_quantizer_inputs(name, dtype, device):
    """Rows of normal values, zeros, subnormals, huge values, one outlier, NaN and infinity."""
    num_columns, num_matrices, apply_layout = QUANTIZER_CASES[name]
    matrix, limits = TensorFactory(dtype, device).normal(8, num_columns * num_matrices), torch.finfo(dtype)
    matrix[1], matrix[2], matrix[3] = 0, matrix[2] * limits.tiny / 4, matrix[3] * (limits.max / 8)
    matrix[4, -1], matrix[5, -3], matrix[6, 2] = -3000, torch.nan, -torch.inf
    return [apply_layout(each) for each in matrix.chunk(num_matrices, 1)]


def assert_quantizers_agree(matrices):
    actual, expected = quantize.quantize_rows(matrices), recipe.quantize_rows(matrices)
    assert actual.values.is_contiguous()
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(actual.scale, expected.scale, **exact)
    torch.testing.assert_close(actual.values.float(), expected.values.float(), **exact)
