"""Runs an op's last matmul after its autograd node has saved its tensors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd.function import EagerCall
from ..._runtime.autograd.library import detach_view


class DeferredOutput(torch.autograd.Function):
    """Computes the output after the op's node has saved its tensors, and passes its gradient to that node.

    A checkpoint's replay stops at the last save, and a Function saves when its forward returns. Backward
    never reads the output, so in a checkpoint it is computed in this second node, which a replay skips.
    """

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, run: Callable[..., Tensor], *operands: Tensor | None
    ) -> Tensor:
        ctx.num_operands = len(operands)
        return detach_view(run(*operands))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *[None] * ctx.num_operands


def make_placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Has an output's shape and dtype for autograd, and no values that are read."""
    return like.new_empty_strided(shape, (0,) * len(shape))


class DeferringCall(EagerCall):
    _saving_call: EagerCall | None = None

    def apply_deferred(self, tensors: Sequence[Tensor]) -> Tensor:
        """`apply_node` for a call with one output that saves only inputs: all of forward follows the save."""
        if self._saving_call is None:
            call, shape = copy.copy(self), self.signature.bind_args(tensors).output_shape
            call.plan, call.run_forward = None, lambda tensors: [make_placeholder(tensors[0], shape)]
            self._saving_call = call
        placeholder = EagerCall.apply_node(self._saving_call, tensors)
        detached = [tensor.detach() for tensor in tensors]
        return DeferredOutput.apply(placeholder, lambda *inputs: self.run_forward(inputs)[0], *detached)
