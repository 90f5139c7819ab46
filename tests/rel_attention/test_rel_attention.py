"""What relative attention computes beyond its OpInfo's samples: random bands, dropout, determinism."""

import functools
import itertools
import random
import sys

import pytest
import torch

import sublayers
from attention import for_each_backend, use_deterministic
from environment import BACKENDS, DEVICE
from generic import check_backend, drop_zero_gradients, require_pairs
from sublayers._ops.common.band import Band
from sublayers._ops.rel_attention import torch_blocks
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.rel_attention import make_tensors
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench import clamped_attention
from sublayers._tools.bench import rel_attention as bench
from sublayers._tools.bench.case import wrap_function

OPINFO = OPINFOS["rel_attention"]
SAMPLES = {sample.name: sample for sample in OPINFO.samples}

needs_triton = pytest.mark.skipif("triton" not in BACKENDS, reason="runs the Triton kernels")


@pytest.mark.quick
def test_reference_matches_explicit_loops():
    """The reference shares `Band` with the backends under test; this shares nothing."""
    inputs = make_tensors(TensorFactory(torch.float64, "cpu"), (1, 1, 5, 8, 3), rows=14)
    q, k, v, r = (inputs[name].flatten(0, -2) for name in "qkvr")
    expected = torch.zeros(5, 3, dtype=torch.float64)
    for i in range(5):
        unmasked = [j for j in range(8) if -1 <= i + 3 - j <= 4 and 0 <= (i + 3) // 2 - j // 2 <= 2]
        content_q, position_q = q[i] + inputs["content_bias"][0], q[i] + inputs["position_bias"][0]
        scores = torch.stack([content_q @ k[j] + position_q @ r[9 - (i + 3 - j)] for j in unmasked])
        expected[i] = (scores / 3**0.5).softmax(0) @ v[unmasked]
    for function in (OPINFO.function, OPINFO.reference):
        torch.testing.assert_close(
            function(**inputs, window=(4, 1), chunk=(2, 2), zero_index=9)[0, 0], expected
        )


@pytest.mark.quick
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "cuda"])
@pytest.mark.parametrize(("queries", "keys", "rows"), [(5, 70, 74), (40, 130, 9), (3, 530, 9)])
def test_float32_weights_sum_to_one_in_backward(backend, queries, keys, rows):
    """Equal scores are exact at any size, but their log-sum-exp is rounded by a fraction of that size."""
    inputs = make_tensors(TensorFactory(torch.float32, DEVICE), (1, 1, queries, keys, 16))
    arguments = {"q": 0 * inputs["q"], "k": inputs["k"], "v": inputs["v"], "r": None}
    arguments |= {"distance_bias": inputs["q"].new_full((1, rows), 1000), "clamp": True, "zero_index": 4}
    for pair in require_pairs(OPINFO, backend, arguments):
        for needs_grad in (("v",), ("q", "v")):
            compute_expected(OPINFO, arguments).assert_close(run_pair(pair, arguments, needs_grad))


def test_the_table_needs_exactly_the_unmasked_distances():
    bounds, chunks = (None, 0, 2, 9), (None, (1, 0), (3, 0), (3, 1), (4, None), (9, 0))
    for query_length, key_length, left, right, chunk in itertools.product(
        (1, 4, 7), (1, 5, 8), bounds, bounds, chunks
    ):
        band, positions = (
            Band.from_options(False, (left, right), chunk),
            torch.arange(key_length - query_length, key_length)[:, None],
        )
        distances = (positions - torch.arange(key_length))[
            band.make_mask(positions, torch.arange(key_length))
        ]
        assert band.get_distance_range(query_length, key_length) == (distances.min(), distances.max()), (
            query_length,
            key_length,
            band,
        )


def make_random_arguments(seed):
    """With the shortest table allowed, so that reading an extra row is out of bounds."""
    rng = random.Random(seed)
    query_length, key_length = rng.randint(1, 140), rng.randint(2, 200)
    window = rng.choice([None, rng.randint(1, 150)]), rng.choice([None, 0, rng.randint(1, 80)])
    chunk = rng.choice([None, (rng.randint(2, 70), rng.choice([None, 0, 1, 3]))])
    min_distance, max_distance = Band.from_options(False, window, chunk).get_distance_range(
        query_length, key_length
    )
    factory = TensorFactory(torch.bfloat16, DEVICE, seed)
    arguments = make_tensors(
        factory, (1, 1, query_length, key_length, 16), rows=max_distance - min_distance + 1
    )
    arguments |= {"window": window, "chunk": chunk, "zero_index": max_distance}
    if seed % 2:
        indices = torch.arange(key_length, device=DEVICE)[None]
        arguments["key_mask"] = (indices >= rng.randint(0, key_length // 3)) & (
            indices < rng.randint(key_length // 2, key_length)
        )
    if seed % 3 == 0:
        arguments["attn_mask"] = (factory.normal(query_length, key_length) > -1).triu(rng.randint(-140, 0))
    return arguments


@for_each_backend
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(150)]
)
def test_random_bands_and_masks(backend, seed):
    arguments = make_random_arguments(seed)
    expected = compute_expected(OPINFO, arguments)
    with use_deterministic(seed % 4 == 0):
        results = run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments)
    expected.assert_close(drop_zero_gradients(OPINFO, expected, results))


@for_each_backend
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_queries_with_one_unmasked_key_give_their_scores_no_gradient(backend, dropout_p):
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (2, 1, 60, 60, 64))
    arguments |= {"attn_mask": torch.eye(60, dtype=torch.bool, device=DEVICE), "dropout_p": dropout_p}
    expected, results = (
        compute_expected(OPINFO, arguments),
        run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments),
    )
    nonzero_results = drop_zero_gradients(OPINFO, expected, results)
    assert nonzero_results.keys() == {"output", "v"}
    expected.assert_close(nonzero_results)


@for_each_backend
@pytest.mark.parametrize("value_size", [16, 128])
def test_values_that_are_all_the_same_give_the_scores_no_gradient(backend, value_size):
    """The weights' rounding to 16 bits must cancel in the output, or backward multiplies it by the keys."""
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (1, 1, 20, 70, 16))
    arguments["v"] = torch.full((1, 1, 70, value_size), 4.0, dtype=torch.bfloat16, device=DEVICE)
    results = run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments)
    assert results["q"].abs().max() < 1e-4


@for_each_backend
@pytest.mark.parametrize("huge", [2**31 - 1, 2**31, 2**40 - 1, sys.maxsize, 2**64])
def test_a_bound_past_every_key_is_no_bound(backend, huge):
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (1, 1, 7, 9, 16))
    for inputs, equivalent in [
        ({"window": (2, huge)}, {"window": (2, None)}),
        ({"window": (huge, 1)}, {"window": (None, 1)}),
        ({"chunk": (3, huge)}, {"chunk": (3, None)}),
        ({"chunk": (huge, huge)}, {}),
    ]:
        bounded = arguments | inputs
        compute_expected(OPINFO, arguments | equivalent).assert_close(
            run_pair(require_pairs(OPINFO, backend, bounded)[0], bounded)
        )


@pytest.mark.parametrize(
    "name", ["chunk", "dropout", "xlnet", "nan-in-left-padding", "mask-of-queries", "every-term", "wavlm"]
)
def test_torch_backend_in_many_small_blocks(name, monkeypatch):
    for constant, value in (("_BLOCK_SCORES", 64), ("_MIN_ROWS", 7)):
        monkeypatch.setattr(torch_blocks, constant, value)
    check_backend(OPINFO, "torch", SAMPLES[name].make_arguments(DEVICE))


@needs_triton
@pytest.mark.parametrize("backends", [("torch", "triton"), ("triton", "torch")], ids="-".join)
def test_the_passes_may_run_on_different_backends(backends):
    arguments = SAMPLES["dropout"].make_arguments(DEVICE)
    op = OPINFO.op

    class Mixed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *leaves):
            ctx.args = OPINFO.make_args(arguments)
            ctx.results = op.forward_op(*op.schema.pack_forward(ctx.args, True, (backends[0], False)))
            return ctx.results[0].clone()

        @staticmethod
        def backward(ctx, grad):
            needs_grad, config = ctx.args._fields[:6], (backends[1], False)
            inputs = ctx.args, ctx.results, grad, needs_grad
            return tuple(op.backward_op(*op.schema.pack_backward(inputs, config, "")))

    results = run_fwd_bwd(lambda **inputs: Mixed.apply(*OPINFO.to_positional(inputs)[:6]), arguments)
    compute_expected(OPINFO, arguments).assert_close(results)


@pytest.mark.quick
@for_each_backend
def test_padding_gets_no_gradient_and_empty_rows_are_zero(backend):
    arguments = SAMPLES["nan-in-left-padding"].make_arguments(DEVICE)
    results = run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments)
    for name in ("output", "q", "k", "v"):
        assert not results[name].transpose(1, 2)[~arguments["key_mask"]].any(), name
    assert all(result.isfinite().all() for result in results.values())


@for_each_backend
def test_cached_keys_give_the_outputs_of_the_full_sequence(backend):
    dtype = torch.float16 if backend == "cuda" else torch.float32
    full = make_tensors(TensorFactory(dtype, DEVICE), (1, 1, 70, 70, 16), rows=70) | {"causal": True}
    segment = full | {"q": full["q"][:, :, 45:]}
    first, second = (
        run_pair(require_pairs(OPINFO, backend, inputs)[0], inputs, ())["output"]
        for inputs in (full, segment)
    )
    torch.testing.assert_close(second, first[:, :, 45:])


@for_each_backend
def test_masked_table_rows_are_not_read(backend):
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (1, 1, 70, 70, 16)) | {"window": (5, 3)}
    expected, table = compute_expected(OPINFO, arguments), torch.full_like(arguments["r"], torch.nan)
    table[:, 64:73] = arguments["r"][:, 64:73]
    expected.assert_close(run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments | {"r": table}))


@needs_triton
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name not in ("window-44", "every-term")))
        for name in ("window-44", "dropout", "xlnet", "documents", "nan-in-left-padding", "every-term")
    ],
)
def test_deterministic_gradients_do_not_depend_on_the_order_of_blocks(name, monkeypatch):
    """A GPU varies the order by itself. The interpreter is made to run its second pass backwards."""
    from triton.runtime.interpreter import InterpreterBuilder

    arguments = SAMPLES[name].make_arguments(DEVICE)
    pair, set_index = require_pairs(OPINFO, "triton", arguments)[0], InterpreterBuilder.set_grid_idx

    def set_reversed_index(builder, x, y, z):
        set_index(builder, builder.grid_dim[0] - 1 - x, y, z)

    with use_deterministic():
        first = run_pair(pair, arguments)
        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", set_reversed_index)
        torch.testing.assert_close(run_pair(pair, arguments), first, rtol=0, atol=0)
    compute_expected(OPINFO, arguments).assert_close(first)


@needs_triton
@pytest.mark.parametrize("name", ["causal-41", "offset-4-sigma-float32"])
def test_tf32_is_as_accurate_as_float16(name, request):
    """Both have ten mantissa bits. A CPU has no TF32, so eager float16 sets the bound."""
    fp16_arguments = SAMPLES[name].make_arguments(DEVICE, torch.float16)
    arguments = fp16_arguments | {
        field: tensor.float() for field, tensor in get_float_tensors(fp16_arguments).items()
    }
    expected = compute_expected(OPINFO, fp16_arguments)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    results = run_pair(require_pairs(OPINFO, "triton", arguments)[0], arguments)
    expected.assert_close({field: result.half() for field, result in results.items()})


@for_each_backend
@pytest.mark.parametrize(
    ("name", "independent_results"),
    [("k", ("output", "k", "v", "r")), ("v", ("q", "k", "r")), ("r", ())],
    ids=["k", "v", "r"],
)
def test_float16_with_a_shared_offset_of_200(backend, name, independent_results):
    """The offset multiplies rounding errors, in eager too. `independent_results` must not suffer from it."""
    arguments = make_tensors(TensorFactory(torch.float16, DEVICE), (1, 2, 60, 120, 64))
    arguments[name] += 200
    results = run_pair(require_pairs(OPINFO, backend, arguments)[0], arguments)
    compute_expected(OPINFO, arguments).assert_close(results)
    without_offset = compute_expected(OPINFO, arguments | {name: arguments[name] - 200})
    for result_name in independent_results:
        without_offset.assert_close({result_name: results[result_name]})


@needs_triton
def test_a_head_size_above_the_limit_is_unsupported_by_triton_and_falls_back():
    arguments = make_tensors(TensorFactory(torch.bfloat16, DEVICE), (1, 1, 3, 3, 16), value_size=257)
    with (
        sublayers.use_backend("triton"),
        pytest.raises(RuntimeError, match="up to 256, got D = 16 and Dv = 257"),
    ):
        OPINFO.function(**arguments)
    compute_expected(OPINFO, arguments).assert_close(run_fwd_bwd(OPINFO.function, arguments))


@needs_triton
def test_two_large_float32_tables_fall_back_where_shared_memory_is_small():
    arguments = make_tensors(TensorFactory(torch.float32, DEVICE), (1, 1, 3, 3, 129))
    arguments["r_key"] = arguments["r"].flip(-1)
    with simulate_gpu(KNOWN_GPUS[120], ("triton",)):
        with sublayers.use_backend("triton"), pytest.raises(RuntimeError, match="up to 128, got 129"):
            OPINFO.function(**arguments)
        compute_expected(OPINFO, arguments).assert_close(run_fwd_bwd(OPINFO.function, arguments))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("case", bench.get_cases(small=True), ids=lambda case: case.sample.name)
def test_the_flex_attention_baseline_computes_this_function(case):
    """The benchmark skips it without a GPU, but uncompiled its forward runs anywhere."""
    arguments = case.sample.make_arguments(DEVICE, torch.float32)
    if spec := clamped_attention.TABLE_SPECS.get(case.sample.name.partition("-")[0]):
        flex = clamped_attention.prepare_learned_tables(
            wrap_function(clamped_attention.run_flex), spec, arguments
        )
    else:
        flex = wrap_function(bench.make_flex(arguments))(arguments)
    actual = case.implementations["sublayers"](arguments)
    with torch.no_grad():
        for leaf in flex.leaves:
            leaf.requires_grad_(False)
        torch.testing.assert_close(flex.forward(), actual.forward())
