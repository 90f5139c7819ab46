"""A float32 tile's matmul is summed separately, so an accumulator of 2^24 absorbs none of its terms."""

import re

import pytest
import torch

from environment import assert_success, run_python
from generic import require_pairs
from matmul_probe import matmul_kernel
from sublayers._testing.harness import run_pair
from sublayers._testing.registry import OPINFOS
from sublayers.triton_kernels.launch import launch

pytestmark = pytest.mark.quick


def test_accumulate_matmul(device):
    acc = torch.full((16, 16), 2.0**24, device=device)
    launch(matmul_kernel, (1,), acc.device, acc=acc, rows=torch.ones_like(acc))
    assert acc.unique().tolist() == [2**24 + 16]


@pytest.mark.compiles
def test_the_compiled_chain_starts_from_zero():
    ptx = assert_success(run_python("tests/support/matmul_probe.py"))
    assert re.search(r"fma\.rn\.f32.*, (\S+);", ptx)[1] == "0f00000000"


def make_terms(device):
    terms = torch.zeros(80, device=device)
    terms[0], terms[64:] = 2.0**24, 1.0
    return terms


def compute_gradients(function, name, arguments, grad):
    pairs = require_pairs(OPINFOS[function], "triton", arguments)
    return {
        value for pair in pairs for value in run_pair(pair, arguments, (name,), grad)[name].flatten().tolist()
    }


def test_an_experts_weight_gradient(device):
    grad = make_terms(device)[:, None].repeat(1, 16)
    arguments = {"x": torch.ones_like(grad), "weight": grad.new_ones(1, 16, 16)}
    arguments["expert_index"] = grad.new_zeros(80, 1, dtype=torch.int64)
    assert compute_gradients("expert_linear", "weight", arguments, grad[:, None]) == {2**24 + 16}


def test_attentions_value_gradient(device):
    """With one key, every weight is one."""
    grad = make_terms(device)[None, None, :, None].repeat(1, 1, 1, 16)
    key = grad.new_zeros(1, 1, 1, 16)
    arguments = {"q": torch.zeros_like(grad), "k": key, "v": key.clone(), "r": grad.new_zeros(1, 80, 16)}
    assert compute_gradients("rel_attention", "v", arguments, grad) == {2**24 + 16}
