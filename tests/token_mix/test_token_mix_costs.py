"""Saved bytes, allocations, memory traffic and FLOPs of token mixing. Large shapes use meta tensors."""

import functools
import json
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sublayers
from environment import BACKENDS, DEVICE, ON_GPU, ROOT, assert_success, run_python
from generic import require_pairs, set_launch_hook
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.harness import run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.token_mix import make_layer_args, make_mlp_args, make_norm_args
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench import spatial_gate as gate_cases
from sublayers._tools.bench import token_mix as mix_cases
from sublayers._tools.bench.memory import measure_peak_bytes

pytestmark = pytest.mark.skipif("triton" not in BACKENDS, reason="counts the Triton kernels")

MLP, GATE = OPINFOS["token_mlp"], OPINFOS["spatial_gate"]
CASES = {
    (case.op, case.sample.name): case
    for module in (mix_cases, gate_cases)
    for case in module.get_cases(False)
}
H100 = KNOWN_GPUS[90]

parametrize_gpus = pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=lambda gpu: gpu.name)


class LaunchRecorder(TorchDispatchMode):
    """The default Triton candidates' launches for meta arguments, and the bytes of every allocation."""

    def __init__(self, opinfo, arguments, gpu, backward=True, candidate=0):
        super().__init__()
        self.kernels, self.allocations = [], []
        op_args = opinfo.make_args(arguments)
        forward_candidate, backward_candidate = (
            op_pass.kernels["triton"](op_args.get_problem(), gpu)[candidate] for op_pass in opinfo.op.passes
        )
        with pytest.MonkeyPatch.context() as patch, self:
            set_launch_hook(
                patch, lambda kernel, kernel_args: self.kernels.append((kernel.__name__, kernel_args))
            )
            output, *saved = forward_candidate.run(op_args, True)
            if backward:
                backward_candidate.run(op_args, saved, output, tuple(get_float_tensors(op_args._asdict())))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if all(returned.alias_info is None for returned in function._schema.returns):
            self.allocations += [tensor.nbytes for tensor in tree_leaves(result)]
        return result


def make_gate_args(device, batch, tokens, channels, **layer):
    factory = TensorFactory(torch.bfloat16, device)
    z = factory.normal(batch, tokens, 2 * channels)
    return {"z": z, **make_layer_args(factory, tokens, **layer), **make_norm_args(factory, channels)}


def count_saved_bytes(workload):
    """Bytes that autograd saves, apart from the inputs. Views of one storage count once."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        workload.forward()
    storages = {tensor.untyped_storage() for tensor in saved}
    return sum(
        storage.nbytes() for storage in storages - {leaf.untyped_storage() for leaf in workload.leaves}
    )


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES.values(), ids=map("-".join, CASES))
def test_forward_saves_only_inputs_and_norm_statistics(case):
    arguments = case.sample.make_arguments("meta")
    tokens = math.prod(next(iter(arguments.values())).shape[:-1])
    is_long = case.op == "spatial_gate" and not arguments["causal"] and arguments["z"].shape[1] >= 1024
    mixed_bytes = arguments["z"].nbytes // 2 if is_long else 0
    stats_bytes = 8 * tokens * ("norm_weight" in arguments)
    assert count_saved_bytes(case.implementations["sublayers"](arguments)) == stats_bytes + mixed_bytes


@pytest.mark.parametrize(
    ("op", "name", "expected_megabytes"),
    [
        ("token_mlp", "mixer-b16", 379),
        ("spatial_gate", "gmlp-s", 155),
        ("spatial_gate", "gmlp-s-gelu", 309),
        ("spatial_gate", "toeplitz-512", 202),
        ("spatial_gate", "toeplitz-8192", 336),
        ("spatial_gate", "causal-toeplitz-8192", 336),
    ],
)
def test_documented_memory_of_eager(op, name, expected_megabytes):
    case = CASES[op, name]
    assert (
        round(count_saved_bytes(case.implementations["eager"](case.sample.make_arguments("meta"))) / 1e6)
        == expected_megabytes
    )


@pytest.mark.parametrize(
    ("op", "name", "backend", "launches", "megabytes"),
    [
        ("token_mlp", "mixer-b16", "triton", [3, 5], [233, 874]),
        ("token_mlp", "mixer-b16", "cuda", [3, 9], [234, 1667]),
        ("spatial_gate", "gmlp-s", "triton", [3, 4], [386, 643]),
        ("spatial_gate", "gmlp-s", "cuda", [3, 8], [309, 1109]),
        ("spatial_gate", "gmlp-s-gelu", "triton", [3, 4], [386, 643]),
        ("spatial_gate", "toeplitz-512", "triton", [3, 9], [504, 1422]),
        ("spatial_gate", "dense-2048", "triton", [3, 6], [713, 1436]),
        ("spatial_gate", "causal-toeplitz-8192", "triton", [3, 9], [508, 1447]),
    ],
)
def test_launches_and_bytes_on_an_h100(op, name, backend, launches, megabytes, monkeypatch):
    """Forward and backward, PyTorch's launches included. A launch moves each of its tensors once."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from counting import record_launches

    op_args = OPINFOS[op].make_args(CASES[op, name].sample.make_arguments("meta"))
    output, *saved = op_args.make_empty_results(True)
    arguments = (True,), (saved, output, tuple(get_float_tensors(op_args._asdict())))
    counted = [
        record_launches(
            functools.partial(op_pass.kernels[backend](op_args.get_problem(), H100)[0].run, op_args, *rest)
        )
        for op_pass, rest in zip(OPINFOS[op].op.passes, arguments, strict=True)
    ]
    assert [*map(len, counted)] == launches
    assert [round(sum(each.bytes for each in direction) / 1e6) for direction in counted] == megabytes


@parametrize_gpus
@pytest.mark.parametrize(
    ("tokens", "channels", "hidden"),
    [(49, 512, 256), (196, 512, 256), (49, 768, 384), (196, 768, 384), (196, 1024, 512), (256, 1280, 640)],
)
def test_hidden_layer_stays_on_chip_at_the_papers_sizes(gpu, tokens, channels, hidden):
    factory = TensorFactory(torch.bfloat16, "meta")
    x = factory.normal(256, tokens, channels)
    arguments = {"x": x, **make_mlp_args(factory, tokens, hidden), **make_norm_args(factory, channels)}
    forward = LaunchRecorder(MLP, arguments | {"residual": True, "dropout_p": 0.1}, gpu, backward=False)
    assert forward.kernels[-1][0] == "token_mlp_kernel"
    assert x.nbytes < sum(forward.allocations) < 1.03 * x.nbytes  # the output, statistics and padded weights


def test_weights_beyond_int32_offsets_use_the_unfused_kernels():
    factory = TensorFactory(torch.bfloat16, "meta")
    arguments = {"x": factory.normal(1, 256, 8), **make_mlp_args(factory, 256, 2**23 + 1)}
    forward = LaunchRecorder(MLP, arguments, H100, backward=False)
    assert [name for name, _ in forward.kernels] == ["token_matmul_kernel"] * 2


def test_bias_gradient_is_not_rounded_to_tf32(request):
    """The interpreter does not round, so this checks that the kernel is not asked for the bias gradient."""
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    kernels = LaunchRecorder(MLP, MLP.basic.make_arguments("meta", torch.float32), H100).kernels
    bias_partials = [
        kernel_args["bias_partials"] for name, kernel_args in kernels if name == "dense_weight_grad_kernel"
    ]
    assert bias_partials == [None, None]


@pytest.mark.parametrize("causal", [False, True])
def test_toeplitz_kernels_allocate_in_proportion_to_the_length(causal):
    """With so few channels, a matrix would be hundreds of times the size of z."""
    for tokens in (4096, 65536):
        arguments = make_gate_args("meta", 1, tokens, 64, toeplitz=True, causal=causal)
        direct = LaunchRecorder(GATE, arguments, H100, candidate=0 if causal else 1)
        assert "toeplitz_weight_grad_kernel" in dict(direct.kernels)
        assert sum(direct.allocations) < 7 * arguments["z"].nbytes


@pytest.mark.parametrize(("tokens", "algorithm"), [(8192, "cublas"), (65536, "fft")])
def test_scratch_of_a_long_toeplitz_weight_is_capped(tokens, algorithm):
    arguments = make_gate_args("meta", 1, tokens, 2048, toeplitz=True)
    assert GATE.op.forward.kernels["triton"](GATE.make_args(arguments).get_problem(), H100)[0].name.count(
        algorithm
    )
    activations = {arguments["z"].nbytes, arguments["z"].nbytes // 2}
    assert max({*LaunchRecorder(GATE, arguments, H100).allocations} - activations) <= 64 << 20


def test_toeplitz_band_has_fewer_rows_with_many_heads():
    arguments = make_gate_args("meta", 1, 8192, 1536, toeplitz=True, heads=96)
    assert max(LaunchRecorder(GATE, arguments, H100).allocations) == arguments["z"].nbytes


def test_toeplitz_memory_is_linear_in_pytorch_too():
    def measure_peak(tokens):
        arguments = make_gate_args(DEVICE, 1, tokens, 8, toeplitz=True)
        with sublayers.use_backend("torch"):
            run_fwd_bwd(GATE.function, arguments)  # cuBLAS allocates its workspace at first use
            return measure_peak_bytes(lambda: run_fwd_bwd(GATE.function, arguments), DEVICE)

    assert measure_peak(2048) < 2.2 * measure_peak(1024)


@parametrize_gpus
@pytest.mark.parametrize("case", CASES.values(), ids=map("-".join, CASES))
def test_weight_gradients_fill_the_gpu(case, gpu, monkeypatch):
    blocks = []
    monkeypatch.setattr(
        "sublayers.triton_kernels.token_mix.weight_grad.launch",
        lambda _, grid, *rest, **kwargs: blocks.append(grid[0]),
    )
    kernels = LaunchRecorder(OPINFOS[case.op], case.sample.make_arguments("meta"), gpu).kernels
    fused = [
        kernel_args["grid"][0]
        for name, kernel_args in kernels
        if name.endswith(("_gradients_kernel", "_sums_kernel"))
    ]
    assert (
        blocks
        or fused
        or OPINFOS[case.op].make_args(case.sample.make_arguments("meta")).get_problem().is_long
    )
    assert all(count > 1.8 * gpu.num_sms for count in blocks)
    assert all(count > 0.75 * gpu.num_sms for count in fused)  # each of these blocks occupies a whole SM


@pytest.mark.parametrize("toeplitz", [False, True])
def test_causal_kernels_do_not_read_the_tiles_above_the_diagonal(toeplitz):
    """Multiplying them by zero would propagate the NaNs."""
    arguments = make_gate_args(DEVICE, 1, 256, 8, toeplitz=toeplitz, causal=True)
    late_nan = arguments["z"].index_fill(1, torch.tensor([255], device=DEVICE), torch.nan)
    early_nan = torch.ones_like(late_nan[..., :8]).index_fill(1, torch.tensor([0], device=DEVICE), torch.nan)
    for pair in require_pairs(GATE, "triton", arguments):
        assert run_pair(pair, arguments | {"z": late_nan}, ())["output"][:, :128].isfinite().all()
        assert run_pair(pair, arguments, ("z",), early_nan)["z"][:, 128:].isfinite().all()


@pytest.mark.skipif(ON_GPU, reason="counts in the interpreter")
@pytest.mark.parametrize("toeplitz", [False, True])
def test_causal_multiplies_only_the_lower_tiles(toeplitz, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    mac_counts, dot = [], InterpreterBuilder.create_dot

    def count_dot(builder, lhs, rhs, *rest):
        mac_counts.append(lhs.data.size * rhs.data.shape[1])
        return dot(builder, lhs, rhs, *rest)

    def count_macs(causal):
        arguments = make_gate_args(DEVICE, 1, 512, 8, toeplitz=toeplitz, causal=causal, bias=False)
        del arguments["norm_weight"], arguments["norm_bias"]
        mac_counts.clear()
        run_pair(require_pairs(GATE, "triton", arguments)[0], arguments)
        return sum(mac_counts)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", count_dot)
    assert count_macs(causal=True) / count_macs(causal=False) == 10 / 16  # of 4 x 4 tiles


@pytest.mark.full
def test_hopper_overlaps_the_wgmma_instructions_of_the_mlp():
    """When ptxas serialises them, it fences each with two WARPGROUP instructions."""
    options = ["--arch", 90, "--op", "token_mlp", "--case", "mixer-b16", "--backend", "triton", "--json"]
    rows = json.loads(assert_success(run_python("benchmarks/machine_code.py", *options)))
    loops = [loop for row in rows for loop in row["loops"] if "HGMMA" in loop]
    assert loops
    assert all(loop["WARPGROUP"] < 2 * loop["HGMMA"] for loop in loops), loops
