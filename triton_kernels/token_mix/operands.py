"""The operands of token mixing, shared by all backends. This module does not import Triton.

Activations are `[batch, tokens, channels]` with a channel stride of 1. Weights have any strides, and a mask
is a contiguous `[batch, tokens]`. A parameter's gradient is returned as partial sums along axis 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops.common.dropout import Dropout
from ..._runtime.args import NeedsGrad


class Layer(NamedTuple):
    """y = W x + bias along the token axis, with both parameters cropped to the sequence length."""

    weight: Tensor  # dense [heads, seqlen_out, seqlen_in], or Toeplitz [heads, 2 * seqlen - 1]
    bias: Tensor | None = None  # contiguous [heads, seqlen_out]
    is_causal: bool = False
    is_transposed: bool = False  # apply W^T, with the causal mask transposed too

    @property
    def num_heads(self) -> int:
        return self.weight.shape[0]

    @property
    def is_toeplitz(self) -> bool:
        return self.weight.ndim == 2

    @property
    def seqlen_in(self) -> int:
        return self._get_size(1 if self.is_transposed else 2)

    @property
    def seqlen_out(self) -> int:
        return self._get_size(2 if self.is_transposed else 1)

    @property
    def triangle(self) -> str:
        """The nonzero part of the matrix."""
        if not self.is_causal:
            return "full"
        return "upper" if self.is_transposed else "lower"

    @property
    def strides(self) -> tuple[int, int, int]:
        """The head, row and column strides. A Toeplitz matrix has a negative row stride."""
        head, column = self.weight.stride(0), self.weight.stride(-1)
        row = -column if self.is_toeplitz else self.weight.stride(1)
        return (head, column, row) if self.is_transposed else (head, row, column)

    def drop_bias(self) -> "Layer":
        return self._replace(bias=None)

    def transpose(self) -> "Layer":
        """The layer that maps the gradient of y to the gradient of x."""
        return Layer(self.weight, None, self.is_causal, not self.is_transposed)

    def allocate_output(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An empty y for `x`, by default in the weight's dtype."""
        return x.new_empty((len(x), self.seqlen_out, x.shape[2]), dtype=dtype or self.weight.dtype)

    def compute_bias_grad(self, grad: Tensor) -> Tensor:
        """`[batch, heads, seqlen_out]`: one partial sum per sequence."""
        per_head = grad.unflatten(2, (self.num_heads, grad.shape[2] // self.num_heads))
        return per_head.sum(3, dtype=get_accum_dtype(grad.dtype)).mT

    def _get_size(self, axis: int) -> int:
        return (self.weight.shape[1] + 1) // 2 if self.is_toeplitz else self.weight.shape[axis]


class Norm(NamedTuple):
    """LayerNorm over channels. Its tensors are contiguous."""

    stats: Tensor  # [batch, tokens, 2]: mean and rstd, both zero for a masked token
    weight: Tensor
    bias: Tensor | None


class Source(NamedTuple):
    """The input of a layer: mask(norm(activation(mask(x))))."""

    x: Tensor
    norm: Norm | None = None
    activation: str = "identity"
    mask: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        return self.norm is None and self.activation == "identity" and self.mask is None


class Gate(NamedTuple):
    """The epilogue of gMLP's layer: mask(input_activation(u) * activation(y + extra))."""

    u: Tensor
    extra: Tensor | None
    mask: Tensor | None
    input_activation: str
    activation: str


class GateBackward(NamedTuple):
    grad: Tensor  # of the gate's output
    grad_u: Tensor | None  # written, unless it is None
    needs_grad: NeedsGrad


class MLP(NamedTuple):
    """fc2(dropout(activation(fc1(x))))"""

    fc1: Layer
    fc2: Layer
    activation: str
    dropout: Dropout


class HiddenGradients(NamedTuple):
    grad_preact: Tensor | None
    w1: Tensor | None
    b1: Tensor | None
    w2: Tensor | None
    b2: Tensor | None = None


class GateGradients(NamedTuple):
    grad_preact: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    norm: Tensor | None = None


def get_accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of statistics and reductions."""
    return torch.float64 if dtype == torch.float64 else torch.float32
