"""The FP8 recipe in PyTorch: both operands of a product are E4M3, with a float32 scale for each row.

A row is the axis that the product does not reduce over, so backward quantises the transposed weight anew.
No quantised weight outlives its pass: a cache would miss updates that leave a tensor's version unchanged.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._runtime import compat
from ...triton_kernels.fp8.operands import FP8_DTYPE, MIN_AMAX, SCALE_FACTOR, Quantized

# Quantises the rows of one matrix, or of two that are concatenated along the columns.
type Quantizer = Callable[[Sequence[Tensor]], Quantized]


def quantize_rows(matrices: Sequence[Tensor]) -> Quantized:
    """The `Quantizer` in PyTorch. Rounding keeps each value within 448, so no clamp is needed."""
    if len(matrices) == 1:
        matrix = matrices[0]
    else:  # without a transposition of the 16-bit values
        matrix = torch.cat(list(matrices), 1) if matrices[0].stride(1) == 1 else _concat_transposed(matrices)
    scale = matrix.abs().amax(1).float().clamp_(min=MIN_AMAX).mul_(SCALE_FACTOR)
    scaled = matrix.to(torch.float32, copy=True).mul_(scale.reciprocal()[:, None])
    return Quantized(scaled.to(FP8_DTYPE).contiguous(), scale)


def _concat_transposed(matrices: Sequence[Tensor]) -> Tensor:
    return torch.cat([matrix.T for matrix in matrices]).T


def scaled_mm(
    a: Quantized, b: Quantized, bias: Tensor | None, dtype: torch.dtype, is_forward: bool
) -> Tensor:
    """`a @ b.T + bias` in `dtype`. Devices other than NVIDIA GPUs emulate it in float32."""
    scale_a, scale_b = a.scale[:, None], b.scale[None, :]
    if a.values.device.type in ("cuda", "meta"):
        if bias is not None:  # A copy is contiguous and aligned, unlike a view of FSDP's flat parameter.
            bias = bias.clone(memory_format=torch.contiguous_format)
        elif dtype == torch.float16:  # Without a bias, PyTorch 2.11's CUTLASS kernels write bfloat16 bits.
            bias = b.scale.new_zeros(b.scale.shape, dtype=dtype)
        # Fast accumulation keeps fewer bits of the sum, so gradients do without it.
        return compat.scaled_mm(
            a.values, b.values.T, scale_a, scale_b, bias, out_dtype=dtype, use_fast_accum=is_forward
        )
    with torch.autocast(a.values.device.type, enabled=False):
        product = (_decode_values(a.values) @ _decode_values(b.values).T).mul_(scale_b).mul_(scale_a)
    return (product if bias is None else product.add_(bias)).to(dtype)


def _decode_values(values: Tensor) -> Tensor:
    """`values.float()`, by a lookup that is four times as fast on a CPU."""
    table = torch.arange(256, dtype=torch.uint8, device=values.device).view(FP8_DTYPE).float()
    return table.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)


def compute_outputs(
    quantize: Quantizer, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    """`F.linear` of the matrix `x` with each of `weights`. `x` is quantised once."""
    operand = quantize([x])
    return [
        scaled_mm(operand, quantize([weight]), bias, x.dtype, True)
        for weight, bias in zip(weights, biases, strict=False)
    ]


def compute_input_gradient(quantize: Quantizer, grads: Quantized, weights: Sequence[Tensor]) -> Tensor:
    """The gradient of `x` in `compute_outputs`, by one product. `grads` concatenates those of the outputs."""
    return scaled_mm(grads, quantize([weight.T for weight in weights]), None, weights[0].dtype, False)
