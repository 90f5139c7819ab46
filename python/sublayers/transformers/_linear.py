"""A dense linear layer with a block-FP8 weight, which is dequantised in each pass and never saved so."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.common.quantization import dequantize
from .._runtime.hardware import get_autocast_dtype
from ..adapters.models.experts.packed import PackedModule


class PackedLinear(PackedModule, nn.Linear):
    """With a `group_count`, it is DeepSeek-V4's block-diagonal layer of inputs `[..., groups, in]`."""

    weight_names = ("weight",)
    compute_dtype = torch.float32  # peft gives adapters this dtype, and otherwise that of `weight`.

    def __init__(self, weight: Tensor, scale: Tensor, bias: Any, group_count: int | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight, self.weight_scale_inv = nn.Parameter(weight, False), nn.Parameter(scale, False)
        self.bias, self.group_count = bias, group_count

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad or self.weight_scale_inv.requires_grad:
            raise ValueError(
                "weight and weight_scale_inv must not require a gradient, since a quantised weight is "
                "frozen: call requires_grad_(False), and train a LoRA adapter"
            )
        dtype = get_autocast_dtype(input.device) or input.dtype
        output = _PackedMatmul.apply(input.to(dtype), *self.get_operands("weight"), self.group_count)
        if self.bias is None:
            return output
        return output + self.bias.to(dtype).view(output.shape[-1 if self.group_count is None else -2 :])


class _PackedMatmul(torch.autograd.Function):
    """Saves only the packed weight, and gives only the gradient of `x`."""

    @staticmethod
    def forward(x: Tensor, values: Tensor, scale: Tensor, group_count: int | None) -> Tensor:
        return _multiply_dequantized(x, values, scale, group_count, is_backward=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.group_count = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scale = ctx.saved_tensors
        return _multiply_dequantized(grad, values, scale, ctx.group_count, is_backward=True), None, None, None


def _multiply_dequantized(
    x: Tensor, values: Tensor, scale: Tensor, group_count: int | None, is_backward: bool
) -> Tensor:
    weight = dequantize(values, scale, x.dtype).view(group_count or 1, -1, values.shape[1])
    weight = weight if is_backward else weight.mT
    return x @ weight[0] if group_count is None else torch.einsum("...gi,gio->...go", x, weight)
