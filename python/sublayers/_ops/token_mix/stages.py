"""The interface between the passes of token mixing and its backends."""

from collections.abc import Callable, Sequence
from typing import Concatenate, Protocol

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.token_mix.operands import (
    MLP,
    Gate,
    GateBackward,
    GateGradients,
    HiddenGradients,
    Layer,
    Source,
)

type OptionalPair = tuple[Tensor | None, Tensor | None]
# A pass of an op, which takes a backend's stages as its first argument.
type StagedPass[**Inputs, Results] = Callable[Concatenate[Stages, Inputs], Results]


class Stages(Protocol):
    """The steps that a backend implements. A returned activation is contiguous, or is one of the arguments.

    Given `eps`, a method computes the statistics of `source.norm` and writes them to its `stats`; the other
    methods read them. Under autocast, `source.x` and the norm's parameters may be float32.

    A `fused_` method replaces several others. If it returns None it has launched nothing, and those run.
    """

    def normalize(
        self, source: Source, dtype: torch.dtype, eps: float | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Evaluate `source` as `dtype`. `out` is not written if `source.is_identity`."""

    def normalize_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor | None, residual: Tensor | None, needs_norm: bool
    ) -> Tensor | None:
        """Write `grad_x`, adding `residual`. Return the norm's partials, `[num_partials, 2, channels]`."""

    def matmul(self, x: Tensor, layer: Layer, out: Tensor | None = None) -> Tensor:
        """W x + bias."""

    def compute_weight_grads(
        self, grad: Tensor, x: Tensor | None, layer: Layer, needs_bias_grad: bool
    ) -> OptionalPair:
        """Partials of the weight (unless `x` is None) and the bias, in any dtype and strides."""

    def mlp_forward(self, source: Source, eps: float, mlp: MLP, residual: bool) -> Tensor:
        """The output of `token_mlp`, in the dtype of `x` if `residual`, and otherwise of the weights."""

    def hidden_backward(
        self, grad: Tensor, x: Tensor, mlp: MLP, return_postact: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From the normalised `x`, return `grad_preact` and optionally the recomputed hidden layer."""

    def gate_forward(self, mixed: Tensor, layer: Layer, gate: Gate) -> Tensor:
        """The output of `spatial_gate`, from `mixed` = W v, which excludes the bias."""

    def gate_backward(
        self, backward: GateBackward, mixed: Tensor, layer: Layer, gate: Gate, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Write `grad_u`. Return `grad_preact`, in `out` if that is given, and the bias's partials."""

    def sum_partials(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Reduce up to six `[num_partials, heads, rows, columns]`, each into its contiguous output."""

    def allocate_operand(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        """An empty tensor in the layout that `compute_weight_grads` prefers, or None for any layout."""
        return None

    def fused_hidden_backward(
        self, grad: Tensor, source: Source, mlp: MLP, needs_grad_preact: bool
    ) -> HiddenGradients | None:
        """`normalize`, `hidden_backward` and `compute_weight_grads`, without the gradient of b2."""
        return None

    def fused_residual_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor, residual: Tensor, needs_norm: bool
    ) -> OptionalPair | None:
        """`normalize_backward`, and the partials of a single-head bias whose gradient is `residual`."""
        return None

    def fused_gate_forward(self, source: Source, eps: float, layer: Layer, gate: Gate) -> Tensor | None:
        """`normalize`, `matmul` and `gate_forward`."""
        return None

    def fused_gate_weight_backward(
        self, backward: GateBackward, source: Source, layer: Layer, gate: Gate
    ) -> GateGradients | None:
        """`normalize`, `matmul`, `gate_backward` and `compute_weight_grads`."""
        return None

    def fused_gate_input_backward(
        self, grad: Tensor, source: Source, layer: Layer, gate: Gate, grad_z: Tensor, needs_grad: NeedsGrad
    ) -> GateGradients | None:
        """The entire backward pass; writes `grad_z`. Returns `grad_preact` only for the field "extra"."""
        return None
