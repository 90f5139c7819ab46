"""The experts' saved tensors, launches and FLOPs at real sizes, counted on meta tensors."""

import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE, ROOT, assert_success, run_python
from generic import set_launch_hook, skip_kernels
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._runtime.sizes import round_up
from sublayers._testing.harness import run_fwd_bwd
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.experts import make_expert_index
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import make_case
from sublayers._tools.bench.experts import run_grouped_mm
from sublayers._tools.bench.memory import measure_peak_bytes

OPINFO = OPINFOS["glu_experts"]
QWEN3, MIXTRAL = "2048x768x128x8", "4096x14336x8x2"
ALL = ("x", "w_in", "w_down", "expert_weight")


def make_meta_arguments(shape, dtype=None):
    return make_case("glu_experts", shape).sample.make_arguments("meta", dtype)


def get_default_passes(shape, arch=90, needs=ALL, dtype=None, **options):
    """Functions that run the forward and the backward candidate of "auto"."""
    gpu = KNOWN_GPUS.get(arch) or KNOWN_GPUS[100]._replace(arch=arch)
    op_args = OPINFO.make_args(make_meta_arguments(shape, dtype) | options)
    with simulate_gpu(gpu, ("triton",)):
        forward, backward = (
            selection.rank_candidates(op_pass, op_args.get_problem(), "auto", torch.device("meta"), gpu)[0][0]
            for op_pass in OPINFO.op.passes
        )
    output, *saved = op_args.make_empty_results(True)
    return lambda: forward.run(op_args, True), lambda: backward.run(op_args, saved, output, needs)


@pytest.fixture
def count(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return __import__("counting").record_launches


@pytest.fixture
def launch_log(monkeypatch):
    launches = []
    set_launch_hook(monkeypatch, lambda kernel, kernel_args: launches.append((kernel.__name__, kernel_args)))
    return launches


@pytest.mark.quick
@pytest.mark.parametrize(
    ("trained", "recompute", "megabytes"),
    [(ALL, False, 942), (ALL, True, 137), (("x", "expert_weight"), False, 808)],
)
def test_saved_bytes_at_qwen3s_sizes(trained, recompute, megabytes):
    arguments, saved = make_meta_arguments(f"32768x{QWEN3}"), []
    for name in trained:
        arguments[name].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sublayers.glu_experts(**arguments, recompute=recompute)
    assert round(sum(tensor.nbytes for tensor in saved if tensor.ndim < 3) / 1e6) == megabytes


@pytest.mark.quick
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(
    ("shape", "needs", "launches"),
    [
        (f"8192x{QWEN3}", ALL, [5, 6]),
        (f"100000x{QWEN3}", ALL, [5, 6]),
        (f"1x{QWEN3}", ALL, [3, 6]),
        (f"16x{QWEN3}", ALL, [4, 6]),
        (f"8192x{QWEN3}", ("x", "expert_weight"), [5, 4]),
        ("gptoss-8192x2880x2880x32x4", (*ALL, "b_in", "b_down"), [5, 8]),
    ],
)
def test_launches(shape, needs, launches, arch, count):
    """Meta tensors have no values, so this also shows that the host never synchronizes."""
    counted = [count(run_pass) for run_pass in get_default_passes(shape, arch, needs)]
    assert [len(each) for each in counted] == launches
    assert {each.backend for run_pass in counted for each in run_pass} == {"triton"}


@pytest.mark.quick
def test_gradient_scaling_adds_18_launches_in_float16(count):
    _, backward = get_default_passes(f"8192x{QWEN3}", dtype=torch.float16)
    backends = [each.backend for each in count(backward)]
    assert (backends.count("triton"), backends.count("torch")) == (6, 18)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("num_tokens", "arch", "num_matmuls"),
    [
        *((8192, arch, 6) for arch in (90, 100, 103, 107)),
        *((8192, arch, 0) for arch in (80, 110, 120)),
        (16, 90, 0),
    ],
)
def test_large_experts_use_grouped_mm_where_it_does_not_synchronize(num_tokens, arch, num_matmuls, count):
    counted = [each for run in get_default_passes(f"{num_tokens}x{MIXTRAL}", arch) for each in count(run)]
    assert [each.name for each in counted if each.backend == "torch"] == ["_grouped_mm"] * num_matmuls


@pytest.mark.parametrize(
    ("num_tokens", "block_m"), [(9, 16), (256, 16), (1024, 64), (8192, 128), (100_000, 128)]
)
def test_tiles_fit_the_rows_of_an_expert_and_fill_the_gpu(num_tokens, block_m, launch_log):
    get_default_passes(f"{num_tokens}x{QWEN3}")[0]()
    matmuls = [kernel_args for _, kernel_args in launch_log if "PRECISION" in kernel_args]
    assert [kernel_args["BLOCK_M"] for kernel_args in matmuls] == [block_m, block_m]
    assert all(kernel_args["grid"][0] >= KNOWN_GPUS[90].num_sms for kernel_args in matmuls)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("skew", [0.0, 3.0])
def test_padding_adds_under_15_percent_to_the_arithmetic(skew, arch, launch_log):
    counts = make_expert_index(TensorFactory(torch.float32, "cpu"), 8192, 128, 8, skew).flatten().bincount()
    for run_pass in get_default_passes(f"8192x{QWEN3}", arch):
        run_pass()

    issued = 0
    for name, kernel_args in launch_log:
        if "PRECISION" in kernel_args:
            axes = "MNK" if name == "experts_weight_grad_kernel" else "KNM"  # the last is an expert's rows
            area = math.prod(round_up(kernel_args[axis], kernel_args[f"BLOCK_{axis}"]) for axis in axes[:2])
            area *= 2 if name == "experts_up_kernel" else 1
            issued += area * round_up(counts, kernel_args[f"BLOCK_{axes[2]}"]).sum().item()
    ratio = issued / (3 * 8192 * 8 * 3 * 2048 * 768)
    print(f"{ratio:.3f}")
    assert 1 < ratio <= 1.15


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("needs", "num_matmuls"),
    [(ALL, 6), (("x",), 3), (("w_down",), 1), (("w_in",), 3), (("expert_weight",), 1)],
)
def test_only_required_gradients_are_computed(needs, num_matmuls, recompute):
    """Compares the FLOPs that run, in units of the down projection, with the op's FLOP formula."""
    arguments = make_case("glu_experts", "10x8x16x3x2").sample.make_arguments(DEVICE) | {
        "recompute": recompute
    }
    expected, op_args = (num_matmuls + 2 * recompute) * 2 * 20 * 8 * 16, OPINFO.make_args(arguments)
    output, *saved = OPINFO.op.forward.torch(op_args, True)
    with FlopCounterMode(display=False) as counter:
        assert OPINFO.op.backward.torch(op_args, saved, output, needs).keys() == {*needs}
    assert counter.get_total_flops() == op_args.count_backward_flops(needs) == expected


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
def test_peak_memory_is_below_that_of_grouped_mm(backend, is_training):
    case = make_case("glu_experts", "512x64x24x16x8")
    arguments = case.sample.make_arguments(DEVICE)
    needs = tuple(get_float_tensors(arguments)) if is_training else ()

    with sublayers.use_backend(backend), skip_kernels():
        actual, expected = (
            measure_peak_bytes(lambda f=function: run_fwd_bwd(f, arguments, needs), DEVICE)
            for function in (sublayers.glu_experts, run_grouped_mm)
        )
    assert actual < expected


@pytest.mark.full
@pytest.mark.compiles
@pytest.mark.parametrize(("arch", "opcodes"), [(80, {"HMMA"}), (90, {"HGMMA", "HMMA"})])
def test_every_main_loop_is_pipelined_and_never_spills(arch, opcodes):
    """The generic test covers the first case. Under 64 rows Hopper has only the older instruction."""
    shapes = [
        f"{num_tokens}x{sizes}" for num_tokens in (16, 1024, 8192) for sizes in (QWEN3, "2880x2880x32x4")
    ]
    cases = [word for shape in shapes for word in ("--case", "gptoss-" * ("2880" in shape) + shape)]
    options = "--arch", arch, "--json", "--op", "glu_experts", "--backend", "triton", "--all", *cases
    rows = json.loads(assert_success(run_python("benchmarks/machine_code.py", *options)))
    names = {f"experts_{name}_kernel" for name in ("up", "project", "gate_backward", "weight_grad")}
    matmuls = [row for row in rows if row["kernel"] in names and "grouped" not in row["candidate"]]
    assert {row["kernel"] for row in matmuls} == names
    for row in matmuls:
        assert opcodes & {*row["loop"]}, row
        assert "LDGSTS" in row["loop"], row
        assert not {"LDL", "STL", "LDG"} & {*row["loop"]}, row
        assert not row["wgmma_hazards"], row
