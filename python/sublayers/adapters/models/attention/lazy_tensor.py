"""A tensor that is computed on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._runtime import compat


def make_lazy_tensor(
    function: Callable[..., Tensor], operands: Sequence[Tensor], shape: Sequence[int]
) -> Tensor:
    """`function(*operands)`, a float32 tensor of this shape. The operands must not change afterwards.

    Until an operation reads it, it is an expanded zero. That zero carries the gradient, so that autograd
    is correct also where it handles the tensor implicitly, as in checkpoints and backward hooks.
    """
    values = [operand.detach() for operand in operands]

    def compute(inputs: Sequence[Tensor] = values) -> Tensor:
        with torch.autocast(values[0].device.type, enabled=False):
            return function(*inputs)

    result = _ZeroPlaceholder.apply(compute, values, shape, *operands).as_subclass(_LazyTensor)
    result.compute = compute
    return result


class _ZeroPlaceholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, values: list[Tensor], shape: Sequence[int], *_: Tensor) -> Tensor:
        ctx.compute, ctx.values = compute, values
        return values[0].new_zeros((), dtype=torch.float32).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("sublayers has no second derivative of the attention weights")
        inputs = [value.detach().requires_grad_() for value in ctx.values]
        with torch.enable_grad():
            result = ctx.compute(inputs)
        return None, None, None, *torch.autograd.grad(result, inputs, grad)


class _LazyTensor(Tensor):
    compute: Callable[[], Tensor]
    _result: Tensor | None = None
    _result_node: object = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = compat.tree_map_only(cls, cls._get_result, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _get_result(self) -> Tensor:
        # The result must not depend on the mode in which it is first read.
        with compat.disable_subclasses(), torch.inference_mode(False), torch.enable_grad():
            if self._result is None or self._result_node is not self.grad_fn:
                self._result, self._result_node = self.compute() + self, self.grad_fn
        return self._result
