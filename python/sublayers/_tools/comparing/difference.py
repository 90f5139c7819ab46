"""What one step computed, and the relative difference of two such results."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_SIZE = 2**22  # elements upcast to float64 at a time


class Results(NamedTuple):
    """On the CPU, so that they occupy no GPU memory during the next step."""

    output: Tensor
    gradients: dict[int, Tensor]  # by the parameter's index


def collect_results(run: Callable[[], Tensor], parameters: Sequence[Tensor]) -> Results:
    """Hooks record the gradients, since a step may clear them or never store them."""
    gradients: dict[int, Tensor] = {}

    def record_gradient(index: int, grad: Tensor | None) -> None:
        if grad is not None:
            copy = grad.detach().to_dense().to("cpu", copy=True)
            gradients[index] = gradients[index] + copy if index in gradients else copy

    with contextlib.ExitStack() as hooks:
        for index, parameter in enumerate(parameters):
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(functools.partial(record_gradient, index)))
        return Results(run().detach().to("cpu", copy=True), gradients)


def compute_relative_difference(actual: Mapping[int, Tensor], expected: Mapping[int, Tensor]) -> float:
    """The norm of the difference over the norm of `expected`, of all the tensors together.

    An absent tensor counts as zeros. Equal infinities, as in masked logits, do not differ; a NaN propagates.
    """
    error = norm = 0.0
    for key in actual.keys() | expected.keys():
        result = actual[key] if key in actual else torch.zeros_like(expected[key])
        reference = expected[key] if key in expected else torch.zeros_like(result)
        if result.shape != reference.shape:
            return math.inf
        dtype = torch.promote_types(reference.dtype, torch.float64)
        for a, b in zip(
            result.flatten().split(_CHUNK_SIZE), reference.flatten().split(_CHUNK_SIZE), strict=True
        ):
            a, b = a.to(dtype), b.to(dtype)
            error += (a - b).masked_fill(a == b, 0).abs().square().sum().item()
            norm += b.masked_fill(~b.isfinite(), 0).abs().square().sum().item()
    return math.sqrt(error / norm) if norm else error and error * math.inf
