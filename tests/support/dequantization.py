"""An exhaustive check of the kernels' decoding, for the interpreter, a GPU and the PTX simulator."""

import torch

from sublayers._ops.common.quantization import dequantize
from sublayers.triton_kernels.experts.dequantize import launch_dequantize, make_packed_args
from sublayers.triton_kernels.experts.operands import ExpertWeight


def run_dequantize_kernel(values, scale, dtype):
    weight = ExpertWeight(values, scale)
    out = torch.empty(weight.shape, dtype=dtype, device=values.device)
    offsets = torch.arange(len(values) + 1, dtype=torch.int32, device=values.device)
    launch_dequantize(make_packed_args(weight), offsets, range(len(values)), out)
    return out


def make_all_codes(weight_format, dtype):
    """Every byte under each of several scales: NaN, and the extremes with which no code overflows `dtype`."""
    is_fp8 = weight_format.startswith("fp8")
    if dtype == torch.float16:
        exponents = [103, 115, 127, 134 if is_fp8 else 140, 255]
    else:
        exponents = [0, 1, 115, 127, 246 if is_fp8 else 252, 255]
    scale = torch.tensor(exponents, dtype=torch.uint8)
    values = torch.arange(256, dtype=torch.uint8).repeat(1, len(scale), 1)
    if not is_fp8:
        return values, scale[None, :, None].repeat(1, 1, 16)
    scale = scale.view(torch.float8_e8m0fnu)
    if weight_format == "fp8":
        scale = torch.cat([scale.float(), torch.tensor([0.0, 1.0038, 1.3333, 1.999, -0.0123, 3.1e-4])])
    values = values[0, 0].view(2, 128).repeat(1, 1, len(scale))
    return values.view(torch.float8_e4m3fn), scale[None, None]


def assert_all_codes_decode(run_kernel, weight_format, dtype, device):
    values, scale = make_all_codes(weight_format, dtype)
    actual = run_kernel(values.to(device), scale.to(device), dtype).cpu()
    if weight_format != "fp8":
        torch.testing.assert_close(actual, dequantize(values, scale, dtype), rtol=0, atol=0, equal_nan=True)
        return
    # The two 16-bit terms of a float32 scale add a few hundredths to the half ulp of the final rounding.
    info = torch.finfo(dtype)
    expected, tolerances = dequantize(values, scale, torch.float64), {"rtol": 0.52 * info.eps}
    tolerances["atol"] = 2 * info.smallest_normal * info.eps
    torch.testing.assert_close(actual.double(), expected, equal_nan=True, **tolerances)
