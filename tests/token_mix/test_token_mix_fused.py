"""The fused backward kernels, which hold all tokens on chip, and the fallback to the unfused kernels."""

import pytest
import torch

from environment import BACKENDS, DEVICE
from generic import require_pairs
from layouts import apply_layout, make_far_rows, make_far_tokens, make_misaligned, make_padded_rows
from sublayers._runtime.hardware import KNOWN_GPUS, get_gpu, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.token_mix import make_layer_args, make_mlp_args, make_norm_args
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.skipif("triton" not in BACKENDS, reason="tests the Triton kernels")
needs_hopper = pytest.mark.skipif(get_gpu(DEVICE).arch != 90, reason="needs Hopper")

MLP, GATE = OPINFOS["token_mlp"], OPINFOS["spatial_gate"]
FUSED_MLP, FUSED_GATE = "triton/token_mlp_gradients_kernel", "triton/spatial_gate_sums_kernel"


@pytest.fixture
def factory():
    return TensorFactory(torch.float16, DEVICE)


def make_gate_args(factory, batch=2, tokens=20, channels=40, **layer):
    z = factory.normal(batch, tokens, 2 * channels, mean=0.5)
    return {"z": z, **make_layer_args(factory, tokens, **layer), **make_norm_args(factory, channels)}


def make_mlp_case(factory, channels=16, **sizes):
    x = factory.normal(2, 20, channels, mean=0.5)
    return {
        "x": x,
        **make_mlp_args(factory, 20, 24, **sizes),
        **make_norm_args(factory, channels),
        "residual": True,
    }


def check_and_get_launches(opinfo, arguments, needs_grad=None, grad=None, expected=None):
    """Compare the default candidate with the reference, and return the names of its kernels."""
    with require_pairs(opinfo, "triton", arguments)[0].activate() as launches:
        results = run_fwd_bwd(opinfo.function, arguments, needs_grad, grad)
    (expected or compute_expected(opinfo, arguments, grad)).assert_close(results)
    return launches


@pytest.mark.quick
def test_a_block_accumulates_several_sequences(factory):
    arguments = make_gate_args(factory, batch=1 + 2 * get_gpu(DEVICE).num_sms) | {"input_activation": "gelu"}
    mask = factory.normal(*arguments["z"].shape[:2]) > -0.7
    arguments |= {"token_mask": mask, "z": arguments["z"].masked_fill(~mask[..., None], torch.nan)}
    assert FUSED_GATE in check_and_get_launches(GATE, arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_norm_bias_far_larger_than_its_weight(dtype):
    arguments = make_gate_args(TensorFactory(dtype, DEVICE))
    arguments |= {"norm_weight": arguments["norm_weight"] / 30, "norm_bias": arguments["norm_bias"] * 100}
    assert FUSED_GATE in check_and_get_launches(GATE, arguments)


def test_gradient_constant_across_channels(factory):
    """Most of it cancels in the norm's backward."""
    arguments = make_gate_args(factory)
    arguments["z"][..., :40] += 20
    grad = factory.normal(2, 20, 1).expand(2, 20, 40)
    assert FUSED_GATE in check_and_get_launches(GATE, arguments, grad=grad)


@pytest.mark.parametrize("layout", [make_misaligned, make_padded_rows, make_far_rows, make_far_tokens])
def test_fused_gate_backward_accepts_any_layout(factory, layout):
    arguments = make_gate_args(factory) | {"extra": factory.normal(2, 20, 40)}
    fields = ("z",) if layout in (make_far_rows, make_far_tokens) else tuple(get_float_tensors(arguments))
    strided = arguments | apply_layout({name: arguments[name] for name in fields}, layout)
    assert FUSED_GATE in check_and_get_launches(GATE, strided, expected=compute_expected(GATE, arguments))


@pytest.mark.parametrize(
    "needs_grad", [("z",), ("z", "bias"), ("z", "norm_bias"), ("weight", "norm_weight")], ids=str
)
def test_fused_gate_backward_runs_only_if_z_needs_grad(factory, needs_grad):
    assert (FUSED_GATE in check_and_get_launches(GATE, make_gate_args(factory), needs_grad)) == (
        "z" in needs_grad
    )


@pytest.mark.parametrize(
    ("layer", "options"),
    [({"causal": True}, {}), ({"heads": 2}, {}), ({}, {"gate_activation": "silu"}), ({"channels": 8}, {})],
    ids=str,
)
def test_other_gates_use_the_unfused_kernels(factory, layer, options):
    assert "triton/spatial_gate_backward_kernel" in check_and_get_launches(
        GATE, make_gate_args(factory, **layer) | options
    )


@needs_hopper
@pytest.mark.parametrize(
    "needs_grad",
    [("w1", "w2"), ("w1", "w2", "b2", "norm_bias"), ("x", "w1", "w2", "b2"), ("x", "w2")],
    ids=str,
)
def test_fused_mlp_backward_runs_only_if_both_weights_need_grad(factory, needs_grad):
    assert (FUSED_MLP in check_and_get_launches(MLP, make_mlp_case(factory), needs_grad)) == (
        "w1" in needs_grad
    )


@needs_hopper
def test_inputs_unsupported_by_tma_use_the_unfused_kernels(factory):
    arguments = make_mlp_case(factory)
    misaligned = arguments | apply_layout({"x": arguments["x"]}, make_misaligned)
    for case in (misaligned, make_mlp_case(factory, channels=12), make_mlp_case(factory, heads=2)):
        assert "triton/token_mlp_hidden_backward_kernel" in check_and_get_launches(MLP, case)


@pytest.mark.parametrize(
    ("opinfo", "make_args", "kernel"),
    [pytest.param(MLP, make_mlp_case, FUSED_MLP, marks=needs_hopper), (GATE, make_gate_args, FUSED_GATE)],
    ids=["mlp", "gate"],
)
def test_autocast_uses_the_fused_kernels(factory, opinfo, make_args, kernel):
    fp16_args = make_args(factory)
    fp32_args = fp16_args | {name: tensor.float() for name, tensor in get_float_tensors(fp16_args).items()}
    with require_pairs(opinfo, "triton", fp16_args)[0].activate() as launches:
        results = run_fwd_bwd(torch.autocast(DEVICE.type, torch.float16)(opinfo.function), fp32_args)
    assert kernel in launches
    compute_expected(opinfo, fp16_args).assert_close(
        {name: result.half() for name, result in results.items()}
    )


def test_nan_does_not_propagate_to_other_sequences(factory):
    arguments = make_gate_args(factory, batch=7)
    with_nans = arguments | {
        "z": arguments["z"].index_fill(0, torch.arange(0, 7, 2, device=DEVICE), torch.nan)
    }
    with require_pairs(GATE, "triton", arguments)[0].activate():
        expected_grad, actual = (run_fwd_bwd(GATE.function, case)["z"] for case in (arguments, with_nans))
    assert torch.equal(expected_grad[1::2], actual[1::2])


def test_gate_sums_with_the_narrow_tile_of_sm_120(factory):
    """No candidate's name includes that tile, so the generic tests may not reach it."""
    arguments = make_gate_args(factory, batch=1, tokens=70)
    with simulate_gpu(KNOWN_GPUS[120]):
        pairs = require_pairs(GATE, "triton", arguments)
    pair, events = next(pair for pair in pairs if "gate_input_grad" in pair.backward), []
    with register_hook(TritonLaunchEvent, events.append):
        results = run_pair(pair, arguments)
    compute_expected(GATE, arguments).assert_close(results)
    block_sizes = {event.kernel.__name__: event.arguments.get("BLOCK_N") for event in events}
    assert block_sizes["spatial_gate_sums_kernel"] == 16
