"""The forward and backward passes that the CUDA and Triton backends share.

The feed-forward's candidates differ in two stages: from `x` to `postact`, and from the output's gradient to
those of the pre-activations. Each is one fused kernel, or cuBLAS and a gate kernel. The other matmuls always
run on cuBLAS.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.glu.operands import GateOperands, InProjOperands
from ..common.dropout import Dropout
from ..common.gating import Gating, split_gate_up
from .args import FFNArgs, GateArgs, filter_none, needs_preact_grad


def as_matrix(tensor: Tensor) -> Tensor:
    """`[rows, last axis]` with contiguous rows: a view if the strides allow one."""
    matrix = tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 or matrix.shape[1] <= 1 else matrix.contiguous()


def get_gate_up(args: GateArgs, needs_grad: NeedsGrad = ()) -> tuple[Tensor, Tensor]:
    """Return both as matrices. `gate` is the placeholder for an `up` that was not saved."""
    up = args.gate if args.get_unsaved_inputs(needs_grad) else args.up
    return split_gate_up([as_matrix(each) for each in filter_none(args.gate, up)], args.gate_first)


def compute_preacts(args: FFNArgs) -> list[Tensor]:
    x, biases = as_matrix(args.x), (args.b_gate, args.b_up)
    return [F.linear(x, weight, bias) for weight, bias in zip(args.weights, biases, strict=False)]


type GateLauncher = Callable[[GateOperands, Gating, Dropout], None]


class GatePasses(NamedTuple):
    launch_gate: GateLauncher

    def forward(self, args: GateArgs, save: bool) -> list[Tensor]:
        (postact,) = results = args.make_empty_results(save)
        self.launch_gate(GateOperands(*get_gate_up(args), as_matrix(postact)), args.gating, Dropout())
        return results

    def backward(
        self, args: GateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
    ) -> dict[str, Tensor]:
        gradients = {field: args.gate.new_empty(args.gate.shape) for field in needs_grad}
        matrices = {field: as_matrix(gradient) for field, gradient in gradients.items()}
        grad_gate, grad_up = matrices.get("gate"), matrices.get("up")
        if args.up is None:
            grad_gate, grad_up = split_gate_up([matrices["gate"]], args.gate_first)
        operands = GateOperands(*get_gate_up(args, needs_grad), None, grad_gate, grad_up, as_matrix(grad))
        self.launch_gate(operands, args.gating, Dropout())
        return gradients


class FFNPasses(NamedTuple):
    launch_gate: GateLauncher
    # As `launch_forward` or `launch_backward` of `triton_kernels.glu.ffn`, with the config bound.
    launch_fused: Callable[..., None] | None = None

    def forward(self, args: FFNArgs, save: bool) -> list[Tensor]:
        """Return `postact`, which `wrappers.py` projects down, and the pre-activations."""
        if self.launch_fused is None:
            preacts = compute_preacts(args)
            if not save and args.w_up is not None:  # in place: each element is read before it is written
                postact = preacts[0].view(*args.x.shape[:-1], args.hidden_size)
            else:
                postact = args.make_empty_postact()
            gate, up = split_gate_up(preacts, args.gate_first)
            self.launch_gate(GateOperands(gate, up, as_matrix(postact)), args.gating, args.dropout)
            return [postact, *preacts] if save else [postact]

        postact, preacts = args.make_empty_postact(), args.make_empty_preacts() if save else []
        biases = args.b_gate, args.b_up
        if args.w_up is None and args.b_gate is not None:
            biases = split_gate_up([args.b_gate], args.gate_first)
        weights = [as_matrix(weight) for weight in args.weights], args.gate_first
        gate_out, up_out = split_gate_up(preacts, args.gate_first) if save else (None, None)
        operands = InProjOperands(as_matrix(args.x), *weights, *biases, gate_out, up_out, as_matrix(postact))
        self.launch_fused(operands, args.gating, args.dropout)
        return [postact, *preacts]

    def backward(
        self, args: FFNArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
    ) -> dict[str, Tensor]:
        grad = as_matrix(grad)
        gradients = {"b_down": grad.sum(0)} if "b_down" in needs_grad else {}
        if needs_grad == ("b_down",):
            return gradients

        # Saved-tensor hooks may return other strides than forward saved.
        saved = [tensor.contiguous() for tensor in saved]
        preacts = split_gate_up(saved or compute_preacts(args), args.gate_first)
        grad_preacts: list[Any] = [
            grad.new_empty((args.num_tokens, weight.shape[0]))
            if {"x", f"w_{name}", f"b_{name}"} & {*needs_grad}
            else None
            for name, weight in zip(("gate", "up"), args.weights, strict=False)
        ]
        postact = self._compute_preact_grads(args, grad, preacts, grad_preacts, needs_grad)
        del preacts, saved  # freed, like `postact` below, before the other gradients are allocated
        if postact is not None:
            gradients["w_down"] = grad.T @ postact
        del postact

        x = as_matrix(args.x) if "w_gate" in needs_grad or "w_up" in needs_grad else None
        grad_x = None
        for name, weight in zip(("gate", "up"), args.weights, strict=False):
            grad_preact = grad_preacts.pop(0)
            if "x" in needs_grad:
                grad_x = grad_preact @ weight if grad_x is None else grad_x.addmm_(grad_preact, weight)
            if f"b_{name}" in needs_grad:
                gradients[f"b_{name}"] = grad_preact.sum(0)
            if f"w_{name}" in needs_grad:
                gradients[f"w_{name}"] = grad_preact.T @ x
        return gradients if grad_x is None else gradients | {"x": grad_x.view(args.x.shape)}

    def _compute_preact_grads(
        self, args: FFNArgs, grad: Tensor, preacts: Sequence[Tensor], grad_preacts: Any, needs_grad: NeedsGrad
    ) -> Tensor | None:
        """Write `grad_preacts`. Return the recomputed `postact` if the gradient of `w_down` is required."""
        (gate, up), options = preacts, (args.gating, args.dropout)
        postact: Tensor | None
        if not needs_preact_grad(needs_grad):
            self.launch_gate(GateOperands(gate, up, postact := grad.new_empty(gate.shape)), *options)
            return postact
        grad_halves = split_gate_up(grad_preacts, args.gate_first)
        if self.launch_fused is None:
            grad_postact = grad @ args.w_down
            # Each element is read before it is written.
            postact = grad_postact if "w_down" in needs_grad else None
            self.launch_gate(GateOperands(gate, up, postact, *grad_halves, grad_postact), *options)
        else:
            postact = grad.new_empty(gate.shape) if "w_down" in needs_grad else None
            self.launch_fused(
                as_matrix(args.w_down), GateOperands(gate, up, postact, *grad_halves, grad), *options
            )
        return postact
