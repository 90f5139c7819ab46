"""The passes with PyTorch's low-rank matmuls, around a backend's gate and dropout."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..glu.passes import as_matrix
from .args import LoRAGateArgs

_UPCAST_CHUNK_SIZE = 256  # tokens converted to float32 at a time, on a CPU


class UnfusedPasses(NamedTuple):
    """The callbacks take and return matrices. The low-rank ones have `args.rank_dtype`."""

    # (args, matrix, salt) -> the matrix, zeroed by that adapter's dropout mask
    apply_mask: Callable[[LoRAGateArgs, Tensor, int], Tensor]
    # (args, each adapter's s) -> postact, and postact after the down adapter's dropout mask
    run_gate_forward: Callable[[LoRAGateArgs, Sequence[Tensor]], tuple[Tensor, Tensor | None]]
    # (args, each s, grad, grad_t times its factor, whether to return the masked postact) -> the gradients
    # of `args.gate` and, unless that is packed, `args.up`; and the masked postact
    run_gate_backward: Callable[
        [LoRAGateArgs, Sequence[Tensor], Tensor, Tensor, bool], tuple[list[Tensor], Tensor | None]
    ]

    def forward(self, args: LoRAGateArgs, save: bool) -> list[Tensor]:
        dtype = args.rank_dtype
        all_s = [_matmul_scaled(self._mask_x(args, a.salt), a.a.to(dtype).T, a.factor) for a in args.adapters]
        postact, masked = self.run_gate_forward(args, all_s)
        if masked is None or args.a_down is None:
            t = postact.new_empty((args.num_tokens, 0), dtype=dtype)
        else:
            t = _matmul_scaled(masked.to(dtype), args.a_down.to(dtype).T, args.down_factor)
        t = t.view(*args.gate.shape[:-1], t.shape[1])
        return [postact.view(args.output_shape), t, *(all_s if save else ())]

    def backward(
        self, args: LoRAGateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
    ) -> dict[str, Tensor]:
        dtype, gradients = args.rank_dtype, {}
        grad_t = (as_matrix(saved[0]) * args.down_factor).contiguous()
        all_s = [s.contiguous() for s in saved[1:]]
        grad_preacts, postact = self.run_gate_backward(
            args, all_s, as_matrix(grad), grad_t, "a_down" in needs_grad
        )
        if postact is not None:
            gradients["a_down"] = _compute_weight_grad(grad_t, postact.to(dtype), args.a_down)
        del postact
        gradients |= dict(zip(("gate", "up"), grad_preacts, strict=False))
        for adapter, s in zip(args.adapters, all_s, strict=True):
            name, a, b, factor, salt = adapter
            grad_half = gradients[name].to(dtype)
            if f"b_{name}" in needs_grad:
                gradients[f"b_{name}"] = _compute_weight_grad(grad_half, s, b)
            if adapter.needs_grad_s(needs_grad):
                grad_s = _matmul_scaled(grad_half, b.to(dtype), factor)
            if f"a_{name}" in needs_grad:
                gradients[f"a_{name}"] = _compute_weight_grad(grad_s, self._mask_x(args, salt), a)
            if "x" in needs_grad:
                term = self._apply_dropout_mask(args, grad_s @ a.to(dtype), salt)
                gradients["x"] = gradients["x"].add_(term) if "x" in gradients else term
        inputs = {field: getattr(args, field) for field in needs_grad}
        return {field: gradients[field].to(like.dtype).view(like.shape) for field, like in inputs.items()}

    def _mask_x(self, args: LoRAGateArgs, salt: int) -> Tensor:
        assert args.x is not None
        return self._apply_dropout_mask(args, as_matrix(args.x), salt).to(args.rank_dtype)

    def _apply_dropout_mask(self, args: LoRAGateArgs, matrix: Tensor, salt: int) -> Tensor:
        return self.apply_mask(args, matrix, salt) if args.lora_dropout_p > 0 else matrix


def _matmul_scaled(a: Tensor, b: Tensor, factor: float) -> Tensor:
    """`factor * a @ b`, rounded once."""
    return a.new_empty((a.shape[0], b.shape[1])).addmm_(a, b, beta=0, alpha=factor)


def _compute_weight_grad(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    """`a.T @ b` as the gradient of `weight`. That of a float32 one is not rounded to 16 bits."""
    if weight.dtype != torch.float32 or a.dtype == torch.float32:
        return a.T @ b
    if a.device.type in ("cuda", "meta"):
        return torch.mm(a.T, b, out_dtype=torch.float32)
    acc = a.new_zeros((a.shape[1], b.shape[1]), dtype=torch.float32)
    for a_chunk, b_chunk in zip(a.split(_UPCAST_CHUNK_SIZE), b.split(_UPCAST_CHUNK_SIZE), strict=True):
        acc.addmm_(a_chunk.float().T, b_chunk.float())
    return acc
