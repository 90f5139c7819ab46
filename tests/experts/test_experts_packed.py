"""The Triton kernels on block-FP8 and MXFP4 weights: decoding, both candidates, and the scratch."""

import json
from importlib.metadata import version

import pytest
import torch

from dequantization import assert_all_codes_decode, run_dequantize_kernel
from environment import DEVICE, assert_success, run_python
from generic import check_backend, require_pairs
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing.harness import compute_expected, run_pair
from sublayers._testing.opinfos.experts import make_sample
from sublayers._testing.registry import OPINFOS
from sublayers.triton_kernels.experts import configs

OPINFO = OPINFOS["glu_experts"]
# width, hidden, out; experts; top_k
GPT_OSS, QWEN3, DEEPSEEK = ((2880,) * 3, 32, 4), ((2048, 768, 2048), 128, 8), ((7168, 2048, 7168), 256, 8)


def make_arguments(sizes, experts, top_k, formats, features="", device=DEVICE, **options):
    sample = make_sample("packed", torch.float16, sizes, experts, top_k, features, formats, **options)
    return sample.make_arguments(device)


def rank_forward_candidates(model, num_tokens, weight_format, arch):
    sizes, experts, top_k = model
    arguments = make_arguments((num_tokens, *sizes), experts, top_k, (weight_format,) * 2, device="meta")
    args, gpu = OPINFO.make_args(arguments), KNOWN_GPUS[arch]
    with simulate_gpu(gpu, ("triton",)):
        return args, selection.rank_candidates(
            OPINFO.op.forward, args.get_problem(), "auto", args.device, gpu
        )[0]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("weight_format", ["fp8", "fp8-e8m0", "mxfp4"])
def test_every_code_decodes_as_in_pytorch(weight_format, dtype):
    assert_all_codes_decode(run_dequantize_kernel, weight_format, dtype, DEVICE)


@pytest.mark.parametrize("ranks", [(0, 0), pytest.param((8, 8), marks=pytest.mark.full)], ids=str)
def test_scratch_is_refilled_for_each_range_of_experts(ranks, monkeypatch):
    monkeypatch.setattr(configs, "MAX_SCRATCH_BYTES", 2 * 80 * 32 * 2)  # two experts of `w_in`
    features = "b_in b_down skew unused invalid"
    arguments = make_arguments((150, 32, 40, 72), 5, 2, ("mxfp4", "fp8"), features, ranks=ranks)
    pair = next(pair for pair in require_pairs(OPINFO, "triton", arguments) if "scratch" in pair.forward)
    events = []
    with register_hook(TritonLaunchEvent, events.append):
        compute_expected(OPINFO, arguments).assert_close(run_pair(pair, arguments))
    first_experts = [
        each.arguments["first_expert"] for each in events if "dequantize" in each.kernel.__name__
    ]
    assert first_experts == [0, 2, 4, *range(5), *range(5), 0, 2, 4]


@pytest.mark.quick
@pytest.mark.parametrize("model", [GPT_OSS, QWEN3, DEEPSEEK, ((8192, 16384, 8192), 3, 2)])
def test_scratch_is_at_most_256_mib_or_one_expert(model):
    """Meta tensors have no values, so this also shows that the host never synchronizes."""
    args, candidates = rank_forward_candidates(model, 16384, "mxfp4", 90)
    candidate = next(each for each in candidates if "scratch" in each.name)
    events = []
    with register_hook(TritonLaunchEvent, events.append):
        candidate.run(args, True)
    scratches = [each.arguments["out"] for each in events if "dequantize" in each.kernel.__name__]
    assert scratches
    assert all(scratch.nbytes <= 256 * 2**20 or len(scratch) == 1 for scratch in scratches)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "num_tokens", "arch", "expected"),
    [
        (GPT_OSS, 8192, 90, "scratch"),
        (GPT_OSS, 8192, 80, "scratch"),
        (GPT_OSS, 8192, 89, "gather"),
        (GPT_OSS, 2048, 90, "gather"),
        (DEEPSEEK, 32768, 90, "gather"),
        (GPT_OSS, 8, 90, "gemv"),
    ],
)
def test_default_candidate(model, num_tokens, arch, expected):
    _, candidates = rank_forward_candidates(model, num_tokens, "mxfp4", arch)
    assert candidates[0].name.startswith(f"triton/{expected}")


@pytest.mark.parametrize("weight_format", ["fp8", "mxfp4"])
def test_strided_values_and_misaligned_scales(weight_format):
    arguments = make_arguments((3, 96, 32, 8), 3, 2, (weight_format,) * 2)
    for name in ("w_in", "w_down"):
        scale = arguments[f"{name}_scale"]
        arguments[name] = arguments[name].mT.contiguous().mT
        arguments[f"{name}_scale"] = torch.cat([scale.flatten()[:1], scale.flatten()])[1:].view(scale.shape)
    check_backend(OPINFO, "triton", arguments)


@pytest.mark.parametrize(
    ("weight_format", "name", "byte"), [("fp8", "w_down", 0xFF), ("mxfp4", "w_down_scale", 255)]
)
def test_nan_reaches_only_the_tokens_of_its_expert(weight_format, name, byte):
    arguments = make_arguments((3, 32, 32, 8), 3, 1, (weight_format,) * 2)
    arguments["expert_index"] = torch.arange(3, device=DEVICE)[:, None]
    arguments[name].view(torch.uint8)[1, 5, 0] = byte
    for pair in require_pairs(OPINFO, "triton", arguments):
        assert run_pair(pair, arguments, ())["output"].isnan().nonzero().tolist() == [[1, 5]]


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.skipif(not version("triton").startswith("3.6"), reason="only Triton 3.6 rejected this loop")
def test_decoding_in_the_main_loop_compiles_for_sm_100():
    options = "--arch", 100, "--json", "--op", "glu_experts", "--backend", "triton"
    case = "--case=mxfp4-gptoss-512x2880x2880x32x4"
    rows = json.loads(assert_success(run_python("benchmarks/machine_code.py", *options, case)))
    assert "experts_project_kernel" in {row["kernel"] for row in rows}


@pytest.mark.full
@pytest.mark.compiles
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_every_main_loop_prefetches_values_and_scales_and_never_spills(arch):
    cases = [f"--case=mxfp4-gptoss-{tokens}x2880x2880x32x4" for tokens in (1, 8, 64, 512, 2048)]
    cases += [f"--case=fp8-{tokens}x2048x768x128x8" for tokens in (8, 2048)]
    options = "--arch", arch, "--json", "--op", "glu_experts", "--backend", "triton", *cases
    rows = json.loads(assert_success(run_python("benchmarks/machine_code.py", *options)))
    matmuls = [
        row for row in rows if {"HMMA", "HGMMA"} & {*row["loop"]} and "weight_grad" not in row["kernel"]
    ]
    assert {"experts_gemv_down_kernel", "experts_gate_backward_kernel"} <= {row["kernel"] for row in matmuls}
    for row in matmuls:
        assert "LDGSTS" in row["loop"], row
        assert not {"LDL", "STL", "LDG"} & {*row["loop"]}, row
        assert not row["wgmma_hazards"], row
        assert row["shared_bytes"] <= 99 * 1024, row
        if "gemv" in row["kernel"]:  # at most the scales are stored, never the decoded values
            assert row["loop"].get("STS", 0) <= 2, row
