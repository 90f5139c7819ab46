"""Attention's compiled relative shifts, whose index arithmetic Triton 3.6 miscompiles in some spellings."""

from importlib.metadata import version

import numpy as np
import pytest

from ptx_worker import start_worker
from sublayers._tools.comparator import Mismatch

pytestmark = [pytest.mark.quick, pytest.mark.compiles]

IS_TRITON_3_6 = version("triton").startswith("3.6.")
SQUARE_SHAPES = [(32, 32), (64, 64)]


def shift_by_formula(shift_name, first, second):
    if shift_name == "rel_shift_transposed":
        return shift_by_formula("rel_shift", first.T, second.T).T
    (rows, columns), block_size = np.indices(first.shape), first.shape[1]
    shifts = rows % block_size if shift_name == "rel_shift_bwd" else block_size - rows % block_size
    return np.hstack([first, second])[rows, shifts + columns]


@pytest.mark.parametrize(
    ("shift_name", "shape"),
    [
        *((name, shape) for name in ("rel_shift", "rel_shift_bwd") for shape in [*SQUARE_SHAPES, (128, 64)]),
        *(("rel_shift_transposed", shape) for shape in SQUARE_SHAPES),
    ],
    ids=str,
)
def test_compiled_shift_matches_formula(call_in_worker, shift_name, shape):
    first, second = np.arange(2 * np.prod(shape), dtype=np.float32).reshape(2, *shape)
    actual = call_in_worker("ptx_probes:shift_tiles", shift_name, first, second)
    np.testing.assert_array_equal(actual, shift_by_formula(shift_name, first, second))


def check_attention_shifted_by_division():
    with start_worker() as call_in_worker:
        call_in_worker("ptx_probes:check_attention_shifted_by_division")


@pytest.mark.skipif(not IS_TRITON_3_6, reason="the miscompilation is Triton 3.6's")
def test_shift_that_triton_3_6_miscompiles_is_detected():
    with pytest.raises(Mismatch, match="output: the maximum error"):
        check_attention_shifted_by_division()


@pytest.mark.full
@pytest.mark.skipif(IS_TRITON_3_6, reason="Triton 3.6 miscompiles it")
def test_same_shift_is_correct_on_newer_triton():
    """So the failure above comes from the compiler, not from the shift's source."""
    check_attention_shifted_by_division()
