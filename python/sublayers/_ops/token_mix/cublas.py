"""`Stages` whose matmuls use cuBLAS or cuFFT, and whose norm, gate and reductions use a backend's kernels."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...triton_kernels.token_mix.operands import MLP, Source
from ..common.dropout import apply_dropout
from .backend_torch import TorchStages
from .stages import Stages


def _delegate_method(method: str) -> Any:
    return property(lambda stages: getattr(stages.backend_stages, method))


@dataclasses.dataclass(frozen=True)
class CublasStages(TorchStages):
    backend_stages: Stages = dataclasses.field(kw_only=True)

    normalize = _delegate_method("normalize")
    normalize_backward = _delegate_method("normalize_backward")
    gate_forward = _delegate_method("gate_forward")
    gate_backward = _delegate_method("gate_backward")
    sum_partials = _delegate_method("sum_partials")

    def hidden_backward(
        self, grad: Tensor, x: Tensor, mlp: MLP, return_postact: bool
    ) -> tuple[Tensor, Tensor | None]:
        fc1, fc2, activation, dropout = mlp
        preact = Source(self.matmul(x, fc1), activation=activation)
        grad_preact = self.allocate_operand(preact.x, x.dtype)
        grad_hidden = apply_dropout(self.matmul(grad, fc2.transpose()), *dropout)
        self.normalize_backward(grad_hidden, preact, grad_preact, None, False)
        del grad_hidden
        if not return_postact:
            return grad_preact, None
        postact = self.normalize(preact, x.dtype, out=self.allocate_operand(preact.x, x.dtype))
        return grad_preact, apply_dropout(postact, *dropout)

    def allocate_operand(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """With tokens outermost, the reduction over sequences and channels is a single matmul."""
        batch, tokens, channels = like.shape
        return like.new_empty((tokens, batch, channels), dtype=dtype).transpose(0, 1)
