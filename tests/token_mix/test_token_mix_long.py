"""Long non-causal weights: the cuBLAS and FFT algorithms, and the saved matmul result."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import BACKENDS, DEVICE
from generic import require_pairs, warm_up
from sublayers._ops.token_mix import direct, fft
from sublayers._runtime.dispatch import selection
from sublayers._runtime.dispatch.candidates import KERNEL_DTYPES
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.token_mix import make_layer_args, make_mlp_args, make_norm_args
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.memory import measure_peak_bytes

MATMUL, MLP, GATE = (OPINFOS[name] for name in ("token_matmul", "token_mlp", "spatial_gate"))
KERNELS = [backend for backend in BACKENDS if backend != "torch"]


def make_gate_args(factory, batch, tokens, channels, **layer):
    z = factory.normal(batch, tokens, 2 * channels)
    return {"z": z, **make_layer_args(factory, tokens, **layer), **make_norm_args(factory, channels)}


@pytest.fixture
def lower_long_threshold(monkeypatch):
    """Treat 24 tokens as long, since the interpreter is slow at 1024."""
    for module in ("token_mix", "spatial_gate"):
        monkeypatch.setattr(f"sublayers._ops.{module}.args.MIN_LONG_SEQLEN", 24)


def get_candidate_names(opinfo, arguments):
    """On an H100 with backend="auto": the default of each pass, and all candidates of backward."""
    problem, gpu = opinfo.make_args(arguments).get_problem(), KNOWN_GPUS[90]
    with simulate_gpu(gpu, ("triton", "cuda")):
        ranked = [
            selection.rank_candidates(op_pass, problem, "auto", torch.device("meta"), gpu)[0]
            for op_pass in opinfo.op.passes
        ]
    return [candidates[0].name for candidates in ranked], {candidate.name for candidate in ranked[1]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tokens", "layer", "dtype", "prefix"),
    [
        (512, {}, torch.bfloat16, "triton/gate"),
        (1024, {}, torch.bfloat16, "triton/cublas"),
        (1024, {"heads": 96}, torch.bfloat16, "triton/gate"),
        (8192, {"causal": True}, torch.bfloat16, "triton/gate"),
        (8192, {"toeplitz": True}, torch.bfloat16, "triton/cublas"),
        (16384, {"toeplitz": True}, torch.bfloat16, "triton/fft"),
        (1024, {"toeplitz": True}, torch.float32, "triton/fft"),
        (65536, {"toeplitz": True, "causal": True}, torch.bfloat16, "triton/gate"),
    ],
    ids=str,
)
def test_algorithm_follows_the_cost_model(tokens, layer, dtype, prefix):
    defaults, available = get_candidate_names(
        GATE, make_gate_args(TensorFactory(dtype, "meta"), 4, tokens, 1536, **layer)
    )
    assert all(name.startswith(prefix) for name in defaults)
    assert ("triton/fft+passes" in available) == (layer == {"toeplitz": True})
    if dtype != torch.float32:
        assert "cuda/mma" in available
        assert ("cuda/fft+passes" in available) == ("triton/fft+passes" in available)


def test_long_matmul_and_long_mlp_use_cublas():
    factory = TensorFactory(torch.bfloat16, "meta")
    x = {"x": factory.normal(4, 2048, 512)}
    assert get_candidate_names(MATMUL, x | make_layer_args(factory, 2048))[0] == ["torch"] * 2
    assert get_candidate_names(MLP, x | make_mlp_args(factory, 2048, 1024))[0] == ["triton/cublas+passes"] * 2


@pytest.mark.usefixtures("lower_long_threshold")
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("kind", ["dense", "toeplitz", "no-norm", "mlp"])
def test_every_algorithm_matches_the_reference(backend, kind):
    factory, opinfo = TensorFactory(torch.float16, DEVICE), MLP if kind == "mlp" else GATE
    if kind == "mlp":
        arguments = {
            "x": factory.normal(2, 27, 16),
            **make_mlp_args(factory, 27, 35),
            **make_norm_args(factory, 16),
        }
        arguments["residual"] = True
    elif kind == "no-norm":
        arguments = {
            "z": factory.normal(2, 27, 18),
            "weight": factory.weight(27, 27),
            "gate_activation": "silu",
        }
    else:
        layer = {"toeplitz": True, "rows": 30, "heads": 2} if kind == "toeplitz" else {}
        arguments = make_gate_args(factory, 2, 27, 16, **layer) | {"extra": factory.normal(2, 27, 16)}
        arguments |= {"input_activation": "gelu", "token_mask": factory.normal(2, 27) > -1}
    expected, pairs = compute_expected(opinfo, arguments), require_pairs(opinfo, backend, arguments)
    assert f"{backend}/cublas+passes" in {pair.backward for pair in pairs}
    for pair in pairs:
        warm_up(pair, arguments)
        expected.assert_close(run_pair(pair, arguments))


@pytest.mark.usefixtures("lower_long_threshold")
def test_saved_matmul_result_is_not_recomputed():
    arguments = make_gate_args(TensorFactory(torch.float32, DEVICE), 2, 24, 8)
    with FlopCounterMode(display=False) as counter:
        run_fwd_bwd(GATE.function, arguments)
    assert counter.get_total_flops() == 3 * 2 * 24 * (2 * 24 * 8)
    for name in ("z", "weight", "bias", "norm_bias"):
        compute_expected(GATE, arguments).assert_close(run_fwd_bwd(GATE.function, arguments, [name]))

    def run_checkpointed(**inputs):
        return checkpoint(GATE.function, **inputs, use_reentrant=False)

    compute_expected(GATE, arguments).assert_close(run_fwd_bwd(run_checkpointed, arguments))


@pytest.mark.quick
@pytest.mark.usefixtures("lower_long_threshold")
def test_one_compiled_graph_supports_short_and_long_sequences():
    torch.compiler.reset()
    factory = TensorFactory(torch.float32, DEVICE)
    shared = {**make_layer_args(factory, 30, toeplitz=True), **make_norm_args(factory, 8)}
    compiled = torch.compile(sublayers.spatial_gate, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 11), ("fail_on_recompile", 27)):
        arguments = {"z": factory.normal(3, tokens, 16), **shared}
        with torch.compiler.set_stance(stance):
            compute_expected(GATE, arguments).assert_close(run_fwd_bwd(compiled, arguments))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 48, 49, 64, 65])
def test_fft_is_as_accurate_as_the_direct_matmul(tokens, dtype, monkeypatch):
    """At the boundaries of each FFT size, with several chunks of columns and a large mean."""
    monkeypatch.setattr(fft, "is_fft_faster", lambda *_: True)
    monkeypatch.setattr(fft, "_CPU_CHUNK_POINTS", 1)
    monkeypatch.setattr(direct, "matmul", None)
    factory = TensorFactory(dtype, DEVICE)
    arguments = {
        "x": factory.normal(3, tokens, 2 * 19, mean=3),
        **make_layer_args(factory, tokens, 70, 2, toeplitz=True),
    }
    with sublayers.use_backend("torch"):
        results = run_fwd_bwd(MATMUL.function, arguments)
    if dtype == torch.float64:
        torch.testing.assert_close(results, compute_expected(MATMUL, arguments).exact, rtol=1e-10, atol=1e-10)
    else:
        compute_expected(MATMUL, arguments).assert_close(results)


def test_65536_tokens_in_linear_memory():
    """The reference would need the whole matrix, so single rows and diagonals are checked."""
    factory, tokens = TensorFactory(torch.float32, DEVICE), 65536
    arguments = {
        "x": factory.normal(1, tokens, 8),
        **make_layer_args(factory, tokens, bias=False, toeplitz=True),
    }
    grad, results = factory.normal(1, tokens, 8), {}
    with sublayers.use_backend("torch"):
        peak = measure_peak_bytes(
            lambda: results.update(run_fwd_bwd(MATMUL.function, arguments, grad=grad)), DEVICE
        )
    assert peak < 16 * arguments["x"].nbytes

    x, weight, grad = arguments["x"][0].double(), arguments["weight"].double(), grad[0].double()
    for i in (0, 12345, tokens - 1):
        exact = {"output": weight[tokens - 1 - i :][:tokens] @ x, "x": weight[i:][:tokens].flip(0) @ grad}
        for name, row in exact.items():
            torch.testing.assert_close(results[name][0, i].double(), row, rtol=0, atol=1e-5)
        diagonal = (grad[: tokens - i] * x[i:]).sum()
        torch.testing.assert_close(results["weight"][tokens - 1 + i].double(), diagonal, rtol=0, atol=2e-3)


def test_long_causal_weight_does_not_use_fft(monkeypatch):
    monkeypatch.setattr(fft, "is_fft_faster", lambda *_: True)
    factory = TensorFactory(torch.float32, DEVICE)
    x, layer = factory.normal(1, 1100, 4), make_layer_args(factory, 1100, toeplitz=True, causal=True)
    changed = torch.cat([x[:, :-1], x[:, -1:] * 1e6], 1)
    with sublayers.use_backend("torch"):
        before, after = (sublayers.token_matmul(inputs, **layer)[:, :-1] for inputs in (x, changed))
    assert torch.equal(before, after)
