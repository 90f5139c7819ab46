"""The terms beyond Transformer-XL's, clamped tables and masked queries."""

import random

import pytest
import torch

from attention import for_each_backend, use_deterministic
from environment import DEVICE
from generic import drop_zero_gradients, require_pairs
from sublayers._testing.harness import compute_expected, run_pair
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.rel_attention import DENSE, make_tensors
from sublayers._tools.bench import clamped_attention


def make_inputs(factory, shape, rows, terms, table_heads):
    """The CUDA kernels take only `r`."""
    batch, num_heads, query_length, _, size = shape
    tensors = make_tensors(factory, shape) | {
        "r": factory.normal(table_heads, rows, size),
        "r_key": factory.normal(table_heads, rows, size),
        "distance_bias": factory.normal(table_heads, rows),
        "bias_gate": factory.normal(batch, num_heads, query_length, mean=1),
    }
    return {"r": None} | {name: tensors[name] for name in ("q", "k", "v", *terms)}


EVERY_TERM = "r", "r_key", "distance_bias", "bias_gate", "content_bias", "position_bias"


@pytest.mark.quick
def test_reference_with_every_term_matches_explicit_loops():
    inputs = make_inputs(TensorFactory(torch.float64, "cpu"), (1, 2, 5, 8, 3), 6, EVERY_TERM, table_heads=1)
    (q,), (k,), (v,), (r,), (r_key,), (bias,), (gate,) = (inputs[name] for name in (*"qkv", *EVERY_TERM[:4]))
    expected = torch.zeros(2, 5, 3, dtype=torch.float64)
    for head in range(2):
        for i in (0, 1, 3, 4):
            content_q, position_q = (q[head, i] + inputs[name][head] for name in EVERY_TERM[4:])
            rows = [min(max(3 - (i + 3 - j), 0), 5) for j in range(8)]
            scores = [
                0.4 * (content_q @ key + position_q @ r[row] + key @ r_key[row]) + gate[head, i] * bias[row]
                for key, row in zip(k[head], rows, strict=True)
            ]
            expected[head, i] = torch.stack(scores).softmax(0) @ v[head]
    options = {"scale": 0.4, "zero_index": 3, "clamp": True, "query_mask": torch.arange(5)[None] != 2}
    for function in (DENSE.function, DENSE.reference):
        torch.testing.assert_close(function(**inputs, **options)[0], expected)


@for_each_backend
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 3)) for seed in range(90)]
)
def test_random_clamped_tables(backend, seed):
    """The tables' boundaries fall anywhere within a tile."""
    rng = random.Random(seed)
    query_length, key_length, rows = rng.randint(65, 200), rng.randint(130, 260), rng.choice([5, 64, 66, 130])
    terms = rng.choice([("r", "r_key"), ("distance_bias", "bias_gate"), EVERY_TERM])
    if backend == "cuda" or seed % 3 == 1:
        terms = "r", "content_bias", "position_bias"
    arguments = make_inputs(
        TensorFactory(torch.float16, DEVICE, seed), (1, 1, query_length, key_length, 16), rows, terms, 1
    )
    arguments |= {"clamp": True, "zero_index": rng.randrange(1, rows - 1), "causal": rng.random() < 0.3}
    for name, length in (("query_mask", query_length), ("key_mask", key_length)):
        if rng.random() < 0.5:
            first, end = rng.randint(0, length // 3), rng.randint(2 * length // 3, length)
            arguments[name] = torch.arange(length, device=DEVICE)[None].sub(first).remainder(length) < end
    expected = compute_expected(DENSE, arguments)
    with use_deterministic(seed % 4 == 0):
        results = run_pair(rng.choice(require_pairs(DENSE, backend, arguments)), arguments)
    expected.assert_close(drop_zero_gradients(DENSE, expected, results))


@pytest.mark.quick
@for_each_backend
def test_a_masked_query_gives_zeros_and_ignores_its_gradient(backend):
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (1, 1, 9, 20, 16))
    mask = arguments["query_mask"] = torch.arange(9, device=DEVICE)[None] % 4 != 1
    grad = TensorFactory(torch.bfloat16, DEVICE, 1).normal(1, 1, 9, 16)
    expected = compute_expected(DENSE, arguments, grad)
    arguments["q"], grad = (torch.where(mask[..., None], rows, torch.nan) for rows in (arguments["q"], grad))
    results = run_pair(require_pairs(DENSE, backend, arguments)[0], arguments, grad=grad)
    expected.assert_close(results)
    assert not results["output"][:, 0][~mask].any()
    assert not results["q"][:, 0][~mask].any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_huge_clamped_bias_acts_as_a_window(backend):
    arguments = make_inputs(
        TensorFactory(torch.float16, DEVICE), (1, 1, 192, 192, 16), 17, ["distance_bias"], 1
    )
    arguments["distance_bias"] = bias = arguments["distance_bias"].float()
    bias[:, [0, -1]] = -1e9
    arguments |= {"scale": 1.0, "clamp": True, "zero_index": 8}
    compute_expected(DENSE, arguments).assert_close(
        run_pair(require_pairs(DENSE, backend, arguments)[0], arguments)
    )


@pytest.mark.parametrize("name", ["deberta", "t5"])
def test_a_benchmark_table_is_constant_exactly_where_it_is_clamped(name):
    spec = clamped_attention.TABLE_SPECS[name]
    for boundary, direction in ((spec.max_distance, 1), (spec.min_distance, -1)):
        inner, *clamped = spec.bucket(boundary + direction * torch.arange(-1, 9000)).tolist()
        assert {*clamped} == {clamped[0]} != {inner}
