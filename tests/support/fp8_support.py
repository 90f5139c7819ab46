"""Inputs, candidates and tolerances of the FP8 tests."""

from unittest import mock

import pytest
import torch

from environment import BACKENDS, DEVICE
from sublayers._ops.fp8 import precision, recipe
from sublayers._runtime.hardware import get_gpu
from sublayers._testing import comparator
from sublayers._testing.harness import CandidatePair, run_pair
from sublayers._testing.opinfo import TensorFactory

EXACT_RTOL, EMULATION_RTOL = 0.08, comparator.EMULATION_RTOL  # in L2 norm; the recipe errs by up to 0.07
CANDIDATES = ["torch", *(["triton/fp8-fused", "triton/fp8-separate"] if "triton" in BACKENDS else [])]

requires_fp8 = pytest.mark.skipif(
    precision.get_device_unsupported_reason(DEVICE, torch.bfloat16, "torch") is not None, reason="needs FP8"
)


def make_ffn_arguments(
    dtype=torch.bfloat16, *, num_tokens=12, width=32, hidden=48, has_bias=True, device=DEVICE, **options
):
    """Those of `glu_ffn`, or with `gate_first` those of `glu_ffn_packed`."""
    factory = TensorFactory(dtype, device)
    names = {"in": 2 * hidden} if "gate_first" in options else {"gate": hidden, "up": hidden}
    shapes = {name: (size, width) for name, size in names.items()} | {"down": (width, hidden)}
    return {
        **{f"w_{name}": factory.weight(*shape) for name, shape in shapes.items()},
        **{f"b_{name}": factory.normal(shape[0], std=0.2) for name, shape in shapes.items() if has_bias},
        **{"x": factory.normal(num_tokens, width), "precision": "fp8", **options},
    }


def run_candidate(opinfo, name, arguments, needs_grad=None, grad=None):
    """Both passes on that candidate, with the memory checks and the proof that its kernels ran."""
    pair = CandidatePair(opinfo, name.partition("/")[0], name, name, get_gpu(DEVICE))
    return run_pair(pair, arguments, needs_grad, grad)


def assert_relative_errors(results, expected, rtol):
    errors = {
        name: ((result.double() - expected[name]).norm() / expected[name].double().norm()).item()
        for name, result in results.items()
    }
    assert all(error <= rtol for error in errors.values()), f"the relative errors {errors} exceed {rtol}"
    return errors


def count_products(owner=recipe, name="scaled_mm"):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def get_row_counts(products):
    """The rows of each product that the spy of `count_products` has seen."""
    return [len(call.args[0].values) for call in products.call_args_list]
