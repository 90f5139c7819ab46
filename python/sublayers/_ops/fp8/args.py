"""The arguments of the FP8 linear layers, and their validation."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, NeedsGrad, Resize, Vector, Weight
from ..._runtime.sizes import resize_batch, round_to_bucket
from .precision import FP8_ALIGNMENT


class FP8LinearProblem(NamedTuple):
    dtype: torch.dtype
    tokens: int
    width: int
    out: int
    num_outputs: int


class FP8LinearArgs(NamedTuple):
    """One linear layer, or two of one shape on the same input. Each gives an output."""

    x: Activation
    weight: Weight
    bias: Vector | None
    second_weight: Weight | None
    second_bias: Vector | None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.weight.shape[0]

    @property
    def weights(self) -> list[Tensor]:
        return [self.weight] if self.second_weight is None else [self.weight, self.second_weight]

    def get_problem(self) -> FP8LinearProblem:
        tokens, (out, width) = round_to_bucket(math.prod(self.x.shape[:-1])), self.weight.shape
        return FP8LinearProblem(self.x.dtype, tokens, width, out, len(self.weights))

    def make_empty_results(self, save: bool) -> list[Tensor]:
        return [self.x.new_empty(self.output_shape) for _ in self.weights]

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        saved = ["weight", "second_weight"] if "x" in needs_grad else []
        if "weight" in needs_grad or "second_weight" in needs_grad:
            saved += ["x"]
        return tuple(field for field in self._fields if field not in saved)

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return ()

    def get_linear_operands(self) -> tuple[str, ...]:
        return self._fields

    def count_flops(self) -> int:
        return 2 * self.x.numel() * self.weight.shape[0] * len(self.weights)

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        num_weight_grads = ("weight" in needs_grad) + ("second_weight" in needs_grad)
        weight_flops = 2 * self.x.numel() * self.weight.shape[0] * num_weight_grads
        return self.count_flops() * ("x" in needs_grad) + weight_flops

    def run_reference(self) -> Tensor | tuple[Tensor, ...]:
        y = F.linear(self.x, self.weight, self.bias)
        return (
            y if self.second_weight is None else (y, F.linear(self.x, self.second_weight, self.second_bias))
        )

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        # The kernel that holds a row is selected by its length, so the longer axis keeps its size.
        out, width = self.weight.shape
        out, width = (out, length(width)) if out > width else (length(out), width)
        shapes = (*resize_batch(self.x.shape[:-1], batch), width), *[(out, width), (out,)] * 2
        return {
            field: shape
            for field, shape, tensor in zip(self._fields, shapes, self, strict=True)
            if tensor is not None
        }


def validate_fp8_linear_args(
    x: Any, weight: Any, bias: Any = None, second_weight: Any = None, second_bias: Any = None
) -> FP8LinearArgs:
    optional = {"bias": bias, "second_weight": second_weight, "second_bias": second_bias}
    checks.check_float_tensors({"x": x, "weight": weight}, optional)
    checks.check_ndim("x", x, "[..., width]", min_ndim=1)
    checks.check_ndim("weight", weight, "[out, width]", min_ndim=2, max_ndim=2)
    checks.check_shape("weight", weight, (weight.shape[0], x.shape[-1]), "[out, width]")
    if any(size == 0 or size % FP8_ALIGNMENT != 0 for size in weight.shape):
        raise ValueError(
            f"the sizes of weight must be positive multiples of {FP8_ALIGNMENT}, got {list(weight.shape)}"
        )
    checks.check_shape("second_weight", second_weight, weight.shape, "weight.shape")
    checks.check_shape("bias", bias, weight.shape[:1], "[out]")
    checks.check_shape("second_bias", second_bias, weight.shape[:1], "[out]")
    if second_weight is None and second_bias is not None:
        raise ValueError("second_bias must be None without second_weight")
    return FP8LinearArgs(x, weight, bias, second_weight, second_bias)
