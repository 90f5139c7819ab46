"""A linear layer with the rounding of the FP8 recipe, emulated without FP8 arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    """`F.linear` in `precision`. Float64 inputs are never quantised, since they give the exact result."""
    if precision is None or x.dtype == torch.float64:
        return F.linear(x, weight, bias)
    return _EmulatedLinear.apply(x, weight, bias)


def round_rows(tensor: Tensor) -> Tensor:
    """The float32 values of `tensor` after rounding to E4M3, with one scale along the last axis."""
    scale = tensor.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-100) * (1 / 448)
    return (tensor * (1 / scale)).to(torch.float8_e4m3fn).float() * scale


class _EmulatedLinear(torch.autograd.Function):
    """The output and the gradient of `x` have FP8 operands. The other gradients do not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(round_rows(x), round_rows(weight), None if bias is None else bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        grad_x = F.linear(round_rows(grad), round_rows(weight.T)).to(x.dtype)
        grad, x = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        return grad_x, grad.T @ x, grad.sum(0) if ctx.needs_input_grad[2] else None
