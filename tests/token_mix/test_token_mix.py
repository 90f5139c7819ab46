"""Numerical properties of the token-mixing ops that the generic tests do not cover."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import BACKENDS, DEVICE, ON_GPU
from generic import OPINFO_BACKENDS, check_backend, require_pairs
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.token_mix import make_layer_args, make_norm_args
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench import spatial_gate as gate_cases
from sublayers._tools.bench import token_mix as mix_cases

MATMUL, MLP, GATE = (OPINFOS[name] for name in ("token_matmul", "token_mlp", "spatial_gate"))

needs_triton = pytest.mark.skipif("triton" not in BACKENDS, reason="tests the Triton kernels")


def parametrize_backends(opinfo):
    return pytest.mark.parametrize(
        "backend", [backend for owner, backend in OPINFO_BACKENDS if owner is opinfo]
    )


def get_sample_args(opinfo, name):
    return next(sample for sample in opinfo.samples if sample.name == name).make_arguments(DEVICE)


@pytest.mark.quick
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("toeplitz", [False, True])
def test_reference_matches_the_documented_formula(toeplitz, causal):
    factory, seqlen, num_heads = TensorFactory(torch.float64, "cpu"), 4, 2
    max_seqlen = 6 if toeplitz or causal else seqlen
    x, layer = (
        factory.normal(seqlen, 6),
        make_layer_args(factory, seqlen, max_seqlen, num_heads, True, toeplitz, causal),
    )
    expected = torch.zeros_like(x)
    for i, c in itertools.product(range(seqlen), range(6)):
        weight, bias = layer["weight"][c // 3], layer["bias"][c // 3]
        row = [weight[max_seqlen - 1 + j - i] if toeplitz else weight[i, j] for j in range(seqlen)]
        expected[i, c] = bias[i] + sum(row[j] * x[j, c] for j in range(i + 1 if causal else seqlen))
    torch.testing.assert_close(MATMUL.reference(x, **layer), expected)


@pytest.mark.parametrize(
    "case", [*mix_cases.get_cases(small=True), *gate_cases.get_cases(small=True)], ids=lambda case: case.op
)
@pytest.mark.parametrize("name", ["eager", "eager-bmm"])
def test_benchmarked_eager_baselines_match_the_op(case, name):
    arguments = case.sample.make_arguments(DEVICE, torch.float64)
    output = case.implementations[name](arguments).forward()
    torch.testing.assert_close(output, OPINFOS[case.op].function(**arguments))


@parametrize_backends(MATMUL)
@pytest.mark.parametrize("toeplitz", [False, True])
def test_causally_masked_weights_are_not_read(backend, toeplitz):
    factory = TensorFactory(torch.bfloat16, DEVICE)
    arguments = {
        "x": factory.normal(2, 20, 16),
        **make_layer_args(factory, 20, toeplitz=toeplitz, causal=True),
    }
    weight = arguments["weight"]
    is_masked = torch.arange(39, device=DEVICE) > 19 if toeplitz else torch.ones_like(weight).triu(1).bool()
    for pair in require_pairs(MATMUL, backend, arguments):
        results = run_pair(pair, arguments | {"weight": weight.masked_fill(is_masked, torch.nan)})
        compute_expected(MATMUL, arguments).assert_close(results)
        assert not results["weight"][is_masked].any()


@pytest.mark.quick
@parametrize_backends(GATE)
def test_padded_input_matches_unpadded_input(backend):
    """The padding of the inputs and of the output gradient is NaN."""
    factory = TensorFactory(torch.float16, DEVICE)
    shared = {**make_layer_args(factory, 24, toeplitz=True), **make_norm_args(factory, 16)}
    short = {"z": factory.normal(2, 13, 32), "extra": factory.normal(2, 13, 16), **shared}
    grad = factory.normal(2, 13, 16)

    def pad(tensor):
        return torch.nn.functional.pad(tensor, (0, 0, 0, 11), value=torch.nan)

    mask = (torch.arange(24, device=DEVICE) < 13).expand(2, 24)
    padded = shared | {"z": pad(short["z"]), "extra": pad(short["extra"]), "token_mask": mask}
    for pair in require_pairs(GATE, backend, padded):
        results = run_pair(pair, padded, grad=pad(grad))
        for name in ("output", "z", "extra"):
            results[name], padding = results[name].split([13, 11], dim=1)
            assert not padding.any()
        compute_expected(GATE, short, grad).assert_close(results)


@parametrize_backends(MLP)
def test_autocast_leaves_the_residual_stream_in_float32(backend):
    bf16_args = MLP.basic.make_arguments(DEVICE) | {"residual": True}
    fp32_args = bf16_args | {name: tensor.float() for name, tensor in get_float_tensors(bf16_args).items()}
    fp32_args["x"] = fp32_args["x"] + 1000  # bfloat16 would round this to multiples of 4

    def wrap_autocast(function):
        return torch.autocast(DEVICE.type, torch.bfloat16)(function)

    eager = run_fwd_bwd(wrap_autocast(MLP.reference), fp32_args)
    expected = compute_expected(MLP, fp32_args)._replace(eager=eager)
    for pair in require_pairs(MLP, backend, bf16_args):
        with pair.activate():
            expected.assert_close(run_fwd_bwd(wrap_autocast(MLP.function), fp32_args))


@needs_triton
@pytest.mark.parametrize("name", ["49-to-197-heads", "causal-cropped", "toeplitz-heads", "toeplitz-cropped"])
def test_weights_too_large_to_copy(name, monkeypatch):
    """A dense weight is then read in place, and a Toeplitz weight gets a band of fewer rows."""
    monkeypatch.setattr("sublayers.triton_kernels.token_mix.weights.MAX_COPY_BYTES", 0)
    check_backend(MATMUL, "triton", get_sample_args(MATMUL, name))


@needs_triton
@pytest.mark.parametrize("causal", [False, True])
def test_inline_norm_stores_normalized_v_across_row_tiles(causal):
    factory = TensorFactory(torch.bfloat16, DEVICE)
    layer = make_layer_args(factory, 140, toeplitz=True, causal=causal)
    arguments = {"z": factory.normal(1, 140, 16), **layer, **make_norm_args(factory, 8)}
    arguments["token_mask"] = torch.arange(140, device=DEVICE)[None] % 5 != 0
    with simulate_gpu(KNOWN_GPUS[100]):
        pair = require_pairs(GATE, "triton", arguments)[0]
    if ON_GPU and pair.gpu.arch == 90:
        pytest.skip("Hopper has no inline norm")
    assert pair.backward.endswith("-inline")
    compute_expected(GATE, arguments).assert_close(run_pair(pair, arguments, ("weight", "bias")))


@needs_triton
@pytest.mark.parametrize(
    ("opinfo", "name"),
    [
        (MATMUL, "toeplitz-heads"),
        pytest.param(MLP, "49-tokens-dropout", marks=pytest.mark.full),
        (MLP, "several-channel-tiles"),
        pytest.param(GATE, "causal-heads", marks=pytest.mark.full),
        (GATE, "fused-backward"),
    ],
)
def test_results_do_not_depend_on_the_order_of_blocks(opinfo, name, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    arguments = get_sample_args(opinfo, name)
    pair = require_pairs(opinfo, "triton", arguments)[0]
    first = run_pair(pair, arguments)
    if not ON_GPU:  # a GPU varies the order by itself
        set_grid_idx = InterpreterBuilder.set_grid_idx
        monkeypatch.setattr(
            InterpreterBuilder,
            "set_grid_idx",
            lambda self, x, y, z: set_grid_idx(self, self.grid_dim[0] - 1 - x, y, z),
        )
    torch.testing.assert_close(run_pair(pair, arguments), first, rtol=0, atol=0)


@pytest.mark.parametrize(("opinfo", "num_matmuls"), [(MATMUL, 3), (MLP, 7), (GATE, 4)])
def test_flop_count_includes_recomputation(opinfo, num_matmuls):
    arguments = opinfo.basic.make_arguments("meta")
    with FlopCounterMode(display=False) as counter:
        output = opinfo.function(
            **arguments | {n: t.requires_grad_() for n, t in get_float_tensors(arguments).items()}
        )
        output.backward(make_grad_output(output))
    num_rows = 24 if opinfo is GATE else 40
    assert counter.get_total_flops() == num_matmuls * 2 * num_rows * (2 * 24 * 32)


def test_one_compiled_graph_supports_every_length():
    torch.compiler.reset()
    factory = TensorFactory(torch.float32, DEVICE)
    shared = {**make_layer_args(factory, 30, toeplitz=True, causal=True), **make_norm_args(factory, 8)}
    compiled = torch.compile(sublayers.spatial_gate, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, seqlen in (("default", 11), ("fail_on_recompile", 23)):
        arguments = {"z": factory.normal(3, seqlen, 16), **shared}
        with torch.compiler.set_stance(stance):
            compute_expected(GATE, arguments).assert_close(run_fwd_bwd(compiled, arguments))
