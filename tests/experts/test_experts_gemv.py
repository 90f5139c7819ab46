"""The two GEMV kernels for a few tokens: their results, the bytes that they read, and who reaches them."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import sublayers
from environment import DEVICE, ON_GPU
from generic import require_pairs
from mixtures import make_input_ids, make_mixture
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import KNOWN_GPUS, get_gpu, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing.harness import compute_expected, run_pair
from sublayers._testing.opinfos.experts import make_sample
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import make_case

OPINFO = OPINFOS["glu_experts"]
KERNELS = ["experts_gemv_up_kernel", "experts_gemv_down_kernel"]
GPT_OSS = {"activation": "quick_gelu", "interleaved": True, "limit": 2.0, "up_offset": 1.0}


def make_arguments(sizes, experts, top_k, features="", weight_format=None, device=DEVICE, **options):
    formats = weight_format, weight_format
    sample = make_sample("gemv", torch.float16, sizes, experts, top_k, features, formats, **options)
    return sample.make_arguments(device)


def run_gemv(arguments):
    pair, events = require_pairs(OPINFO, "triton", arguments)[0], []
    with register_hook(TritonLaunchEvent, events.append):
        results = run_pair(pair, arguments, ())
    assert [event.kernel.__name__ for event in events] == KERNELS
    return results


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (((8, 264, 24, 40), 12, 3, "b_in b_down invalid float32"), {"gate_first": False, "gate_scale": 0.5}),
        (((3, 136, 40, 72), 3, 2, "b_in b_down transposed unused"), GPT_OSS),
        (((2, 16, 264, 24), 3, 1, "b_down transposed int32"), {"activation": "relu2"}),
        (((2, 16, 8, 8), 20, 11, "b_down unused"), {"interleaved": True, "gate_first": False}),
        (((1, 544, 32, 24), 4, 4, "", "mxfp4-e8m0"), {}),
        (((5, 520, 136, 136), 3, 2, "b_in", "fp8-e8m0"), GPT_OSS),
    ],
)
def test_matches_float64(problem, options):
    arguments = make_arguments(*problem, **options)
    compute_expected(OPINFO, arguments).assert_close(run_gemv(arguments))


def test_output_is_zero_if_no_index_is_in_range():
    arguments = make_arguments((2, 32, 32, 8), 2, 2, "b_down", "mxfp4")
    arguments["expert_index"] = torch.tensor([[-1, 2], [2**32, -(2**63)]], device=DEVICE)
    assert not run_gemv(arguments)["output"].any()


@pytest.mark.skipif(ON_GPU, reason="counts the interpreter's loads")
@pytest.mark.parametrize("weight_format", [None, "fp8", "mxfp4"])
def test_each_chosen_expert_is_read_once(weight_format):
    """A GEMV for each assignment would read four times as much. A load counts its distinct addresses."""
    arguments = make_arguments((8, 256, 32, 32), 5, 2, "unused", weight_format)
    tensors = [tensor for name, tensor in arguments.items() if name.startswith("w_")]
    load, num_bytes = InterpreterBuilder.create_masked_load, 0

    def count_bytes(builder, pointers, mask, *args, **kwargs):
        nonlocal num_bytes
        addresses = np.unique(pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)])
        for tensor in tensors:
            is_inside = (addresses >= tensor.data_ptr()) & (addresses < tensor.data_ptr() + tensor.nbytes)
            num_bytes += is_inside.sum() * pointers.get_element_ty().primitive_bitwidth // 8
        return load(builder, pointers, mask, *args, **kwargs)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", count_bytes):
        run_gemv(arguments)
    expected = len(arguments["expert_index"].unique()) * sum(tensor[0].nbytes for tensor in tensors)
    assert expected <= num_bytes <= 1.1 * expected


@pytest.mark.quick
@pytest.mark.parametrize("num_tokens", [1, 8])
@pytest.mark.parametrize(
    ("sizes", "problem", "bytes_per_value"),
    [
        ((2048, 768, 2048), (128, 8), 2),
        ((2048, 768, 2048), (128, 8, "", "fp8"), 1),
        ((2880, 2880, 2880), (32, 4, "transposed"), 2),
        ((2880, 2880, 2880), (32, 4, "", "mxfp4"), 1 / 2),
        ((4096, 14336, 4096), (8, 2), 2),
    ],
)
def test_default_keeps_enough_bytes_in_flight_for_an_h100(sizes, problem, bytes_per_value, num_tokens):
    """By Little's law, 75% of 3 TB/s at a latency of 700 ns needs 1.6 MB."""
    args = OPINFO.make_args(make_arguments((num_tokens, *sizes), *problem, device="meta"))
    gpu, events = KNOWN_GPUS[90], []
    with simulate_gpu(gpu, ("triton",)), register_hook(TritonLaunchEvent, events.append):
        candidates, _ = selection.rank_candidates(
            OPINFO.op.forward, args.get_problem(), "auto", args.device, gpu
        )
        candidates[0].run(args, False)
    assert [event.kernel.__name__ for event in events] == KERNELS
    for rows_per_column, (_, launch) in zip((2, 1), events, strict=True):
        num_ctas = min(math.prod(launch["grid"]), 2 * gpu.num_sms)
        stage_values = launch["NUM_WARPS"] * rows_per_column * launch["BLOCK_N"] * launch["BLOCK_K"]
        # Of the `num_stages - 1` buffers, one is being multiplied.
        assert num_ctas * (launch["num_stages"] - 2) * stage_values * bytes_per_value > 1.6e6


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss", pytest.param("llama4_text", marks=pytest.mark.full)]
)
def test_generate_reaches_the_kernels(name):
    original = make_mixture(name).to(DEVICE, torch.float16).eval()
    model, ids, events = copy.deepcopy(original), make_input_ids(DEVICE, batch=2, length=5), []
    sublayers.patch(model)
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    options["attention_mask"] = torch.ones_like(ids)
    with simulate_gpu(get_gpu(DEVICE), ("triton",)), register_hook(TritonLaunchEvent, events.append):
        actual = model.generate(ids, **options)
    assert [event.kernel.__name__ for event in events if "experts" in event.kernel.__name__][-2:] == KERNELS
    torch.testing.assert_close(actual.logits, original.generate(ids, **options).logits, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("gptoss-2x16x8x9x2", "batched_mm"),
        ("mxfp4-gptoss-2x32x32x9x2", "unpacked"),
        ("fp8-2x16x8x9x2", "grouped_mm"),
    ],
)
def test_benchmark_validates_the_kernels_and_counts_only_chosen_experts(name, baseline):
    case, events = make_case("glu_experts", name), []
    arguments = case.sample.make_arguments(DEVICE, torch.float16)
    arguments["expert_index"] = torch.tensor([[0, 4], [4, 7]], device=DEVICE)
    workload = case.implementations["sublayers"](arguments)
    with simulate_gpu(get_gpu(DEVICE), ("triton",)), register_hook(selection.Selection, events.append):
        actual = workload.forward()
    assert events[-1].candidate.name == "triton/gemv" or ON_GPU  # where timing decides
    torch.testing.assert_close(
        actual, case.implementations[baseline](arguments).forward(), rtol=0.01, atol=0.01
    )
    stack_bytes = sum(value.nbytes for key, value in arguments.items() if key.startswith(("w_", "b_")))
    assert workload.forward_bytes == arguments["x"].nbytes + stack_bytes // 3
