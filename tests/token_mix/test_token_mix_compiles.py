"""Triton's compiler rejects some code that its interpreter runs, so uncommon options are compiled too."""

import pytest

from compiled_code import assert_kernels_compile
from environment import BACKENDS
from sublayers._testing.registry import OPINFOS

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif("triton" not in BACKENDS, reason="compiles the Triton kernels"),
]


@pytest.mark.quick
def test_one_token_and_a_norm_without_a_bias():
    """A size of 1 is specialised to a constexpr, and Triton 3.6 mishandles None in a tuple."""
    assert_kernels_compile(90, "spatial_gate/one-token")


@pytest.mark.full
@pytest.mark.parametrize("arch", [90, 120])
@pytest.mark.parametrize("op", ["token_matmul", "token_mlp", "spatial_gate"])
def test_every_sample_compiles(op, arch):
    assert_kernels_compile(arch, *(f"{op}/{sample.name}" for sample in OPINFOS[op].samples))
