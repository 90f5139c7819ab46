"""Quantised weights as arguments: the dequantiser, the PyTorch backend, autocast, tracing and bad input."""

import math

import pytest
import torch

import sublayers
from environment import DEVICE
from generic import require_pairs
from sublayers._ops.common.quantization import dequantize
from sublayers._runtime.dispatch import synthetic
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.builders import BF16, F16, F32
from sublayers._testing.opinfos.experts import WEIGHT_FORMATS, make_quantized_weight, make_sample
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.memory import measure_peak_bytes

OPINFO = OPINFOS["glu_experts"]


def make_arguments(
    dtype, formats=("fp8", "mxfp4"), sizes=(6, 160, 32, 8), experts=3, ranks=(8, 3), **options
):
    sample = make_sample("", dtype, sizes, experts, 2, "b_in b_down invalid", formats, ranks, **options)
    return sample.make_arguments(DEVICE)


@pytest.mark.quick
@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_every_mxfp4_byte_with_every_scale(scale_dtype):
    nibbles = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    row = torch.tensor([nibbles[half] for byte in range(256) for half in (byte % 16, byte // 16)]).double()
    multipliers = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), math.nan], dtype=torch.float64)
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    scale_codes = (torch.arange(256)[:, None] + torch.arange(16)) % 256  # differs between a row's blocks
    actual = dequantize(codes.expand(256, 256), scale_codes.to(codes).view(scale_dtype), torch.float64)
    expected = row * multipliers[scale_codes[:, torch.arange(512) // 32]]
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.quick
@pytest.mark.parametrize("weight_format", ["fp8", "fp8-e8m0", "fp8-split"])
@pytest.mark.parametrize(("N", "K"), [(400, 300), (256, 128), (2, 5)])
def test_fp8_blocks_may_be_partial(N, K, weight_format):
    values, scale = make_quantized_weight(TensorFactory(F32, DEVICE), (2, N, K), weight_format)
    rows, columns = torch.arange(N)[:, None], torch.arange(K)
    row_indices = (rows // (N // 2), rows % (N // 2) // 128) if scale.ndim == 4 else (rows // 128,)
    expected = values.float() * scale.float()[:, *row_indices, columns // 128]
    torch.testing.assert_close(dequantize(values, scale, BF16), expected.to(BF16), rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("dtype", "formats"),
    [(F16, ("mxfp4", "fp8")), (F16, ("fp8-split", "mxfp4-e8m0")), (F32, (None, "fp8-e8m0"))],
    ids=str,
)
def test_each_gradient_is_that_of_the_dequantised_weights(dtype, formats, recompute):
    arguments = make_arguments(dtype, formats, recompute=recompute)
    dense = dict(arguments)
    for name in ("w_in", "w_down"):
        if f"{name}_scale" in dense:
            dense[name] = dequantize(dense[name], dense.pop(f"{name}_scale"), dtype)
    expected, (pair,) = compute_expected(OPINFO, dense), require_pairs(OPINFO, "torch", arguments)
    for needs_grad in [None, *((name,) for name in get_float_tensors(arguments))]:
        expected.assert_close(run_pair(pair, arguments, needs_grad))


@pytest.mark.parametrize("weight_format", ["fp8", "mxfp4"])
def test_float16_gradients_are_scaled_by_a_bound_of_the_quantised_weight(weight_format):
    """`grad @ w_down` overflows before the routing weight is applied."""
    arguments = make_arguments(F16, (None, weight_format), ranks=(0, 0))
    arguments["w_down"].view(torch.uint8).fill_(0x7E if weight_format == "fp8" else 0x77)  # 448 or 6
    arguments["w_down_scale"].fill_(4 if weight_format == "fp8" else 127 + 8)
    arguments["expert_weight"].fill_(2**-10)
    arguments |= {"x": arguments["x"] / 64, "b_in": arguments["b_in"] / 64}
    grad = torch.full((6, 8), 16, dtype=F16, device=DEVICE)
    expected, (pair,) = compute_expected(OPINFO, arguments, grad), require_pairs(OPINFO, "torch", arguments)
    assert all(result.isfinite().all() for result in expected.eager.values())
    expected.assert_close(run_pair(pair, arguments, grad=grad))


@pytest.mark.parametrize("weight_format", ["fp8", "mxfp4"])
def test_pytorch_backend_dequantises_one_expert_at_a_time(weight_format):
    arguments = make_arguments(F32, (weight_format,) * 2, (16, 256, 128, 256), experts=16, ranks=(0, 0))
    with sublayers.use_backend("torch"):
        peak = measure_peak_bytes(lambda: run_fwd_bwd(OPINFO.function, arguments, ["x"]), DEVICE)
    assert peak < 3 * 256 * 256 * 4  # one expert, its table indices and the activations


@pytest.mark.quick
def test_autocast_casts_neither_weights_nor_scales_nor_adapters():
    arguments = make_arguments(F32)
    rounded = arguments | {name: arguments[name].to(BF16) for name in ("x", "b_in", "b_down")}
    with sublayers.use_backend("torch"):
        expected = run_fwd_bwd(OPINFO.function, rounded)
        actual = run_fwd_bwd(torch.autocast(DEVICE.type, BF16)(OPINFO.function), arguments)
    assert (actual["output"].dtype, actual["lora_in_b"].dtype) == (BF16, F32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


class Experts(torch.nn.Module):
    def forward(self, **arguments):
        return OPINFO.function(**arguments)


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
def test_traced_calls_train(tracer):
    arguments = make_arguments(F32, lora_scale=0.5, recompute=True)
    if tracer == "compile":
        traced = torch.compile(Experts(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        traced = torch.export.export(Experts(), (), arguments, strict=tracer != "export").module()
    with sublayers.use_backend("torch"):
        compute_expected(OPINFO, arguments).assert_close(run_fwd_bwd(traced, arguments))


def test_exported_op_rejects_a_weight_that_was_cast():
    args = OPINFO.make_args(make_arguments(BF16))
    with pytest.raises(TypeError, match=r"w_in must be torch.float8_e4m3fn or torch.uint8 if w_in_scale is"):
        OPINFO.op.exported_op(*args._replace(w_in=args.w_in.to(BF16)))


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_first_use_validation_gets_valid_inputs_of_unit_scale(weight_format):
    args = OPINFO.make_args(make_arguments(F16, (weight_format,) * 2, (6, 416, 160, 288), lora_scale=64.0))
    resized = args.get_resized_fields(lambda size: 16, synthetic._make_size_limiter(64))
    inputs = OPINFO.make_backward_inputs(args)
    inputs = synthetic.make_random_inputs(OPINFO.op.backward, inputs, resized)
    OPINFO.op.validate_exported(inputs.args)
    assert inputs.args.in_proj.shape == (3, 320, 160)
    weight = dequantize(inputs.args.w_in, inputs.args.w_in_scale, F32)
    assert 0.5 < weight.std() * 160**0.5 < 2
    for gradient in OPINFO.op.backward.torch(*inputs).values():
        assert 0.1 < gradient.float().std() < 100


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("w_in", torch.Tensor.requires_grad_, ValueError, "w_in must not require a gradient"),
        ("w_in_scale", torch.Tensor.requires_grad_, ValueError, "w_in_scale must not require a gradient"),
        ("w_in_scale", lambda scale: None, TypeError, "w_in must come with w_in_scale if it is torch.float8"),
        ("w_in_scale", lambda scale: 1.0, TypeError, "w_in_scale must be a tensor, got float"),
        (
            "w_in_scale",
            torch.Tensor.half,
            TypeError,
            "w_in_scale must be torch.float32 or .* got torch.float16",
        ),
        ("w_in_scale", lambda scale: scale.to("meta"), ValueError, "w_in_scale must be on the device of x"),
        (
            "w_in_scale",
            lambda s: s[..., :1],
            ValueError,
            r"w_in_scale must .* = \[3, 1, 2\], got \[3, 1, 1\]",
        ),
        (
            "w_in_scale",
            lambda s: s[None],
            ValueError,
            r"w_in_scale must .* = \[3, 2, 1, 2\], got \[1, 3, 1, 2\]",
        ),
        (
            "w_down",
            torch.Tensor.char,
            TypeError,
            "w_down must be .* if w_down_scale is given, got torch.int8",
        ),
        ("w_down", lambda w: w[..., None], ValueError, r"w_down must have the shape .* got \[3, 8, 16, 1\]"),
        ("w_down", lambda w: w[..., :8], ValueError, r"w_down must .* multiple of 32, got \[3, 8, 8\]"),
        (
            "w_down_scale",
            torch.Tensor.float,
            TypeError,
            "w_down_scale must be torch.uint8 or .* got torch.float32",
        ),
        ("w_down_scale", lambda s: s.mT, ValueError, r"w_down_scale must .* = \[3, 8, 1\], got \[3, 1, 8\]"),
    ],
)
def test_bad_weights_and_scales_raise(name, change, error, message):
    arguments = make_arguments(BF16, ranks=(0, 0))
    with pytest.raises(error, match=message):
        sublayers.glu_experts(**arguments | {name: change(arguments[name])})
