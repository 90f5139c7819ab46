"""The passes of the FP8 linear layers, around a backend's quantiser."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..glu.passes import as_matrix
from .args import FP8LinearArgs
from .recipe import Quantizer, compute_input_gradient, compute_outputs


class LinearPasses(NamedTuple):
    quantize: Quantizer

    def forward(self, args: FP8LinearArgs, save: bool) -> list[Tensor]:
        outputs = compute_outputs(
            self.quantize, as_matrix(args.x), args.weights, (args.bias, args.second_bias)
        )
        return [output.view(args.output_shape) for output in outputs]

    def backward(
        self, args: FP8LinearArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
    ) -> dict[str, Tensor]:
        """`saved` holds the gradient of the second output."""
        grads, gradients = [as_matrix(each) for each in (grad, *saved)], {}
        if "x" in needs_grad:
            grad_x = compute_input_gradient(self.quantize, self.quantize(grads), args.weights)
            gradients["x"] = grad_x.view(args.x.shape)
        for prefix, grad_output in zip(("", "second_"), grads, strict=False):
            if f"{prefix}weight" in needs_grad:
                gradients[f"{prefix}weight"] = grad_output.T @ as_matrix(args.x)
            if f"{prefix}bias" in needs_grad:
                gradients[f"{prefix}bias"] = grad_output.sum(0)
        return gradients
