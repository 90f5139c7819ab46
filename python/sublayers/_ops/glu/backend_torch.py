"""Both ops in PyTorch alone. They work in place, so without FP8 the peak never exceeds the reference's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.glu.operands import GateOperands
from ..common.dropout import Dropout, apply_drop_mask_, make_drop_mask
from ..common.gating import (
    Gating,
    activate_gate,
    clamp_up,
    compute_gate_gradient,
    compute_postact,
    compute_up_gradient,
    mask_up_gradient,
    split_gate_up,
)
from ..fp8.recipe import quantize_rows
from .args import FFNArgs, GateArgs, needs_preact_grad
from .fp8_passes import FP8Passes
from .passes import as_matrix, compute_preacts, get_gate_up


def run_gate_forward(args: GateArgs, save: bool) -> list[Tensor]:
    return [compute_postact(*get_gate_up(args), args.gating).view(args.output_shape)]


def run_gate_backward(
    args: GateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    (gate, up), grad, gradients = get_gate_up(args, needs_grad), as_matrix(grad), {}
    if "gate" in needs_grad:
        gradients["gate"] = compute_gate_gradient(grad, gate, up, args.gating).contiguous()
    if args.up is None:
        packed = gate.new_empty((gate.shape[0], args.gate.shape[-1]))
        grad_gate, grad_up = split_gate_up([packed], args.gate_first)
        grad_gate.copy_(gradients.pop("gate"))
        mask_up_gradient(torch.mul(activate_gate(gate, args.gating), grad, out=grad_up), up, args.gating)
        gradients["gate"] = packed
    elif "up" in needs_grad:
        gradients["up"] = compute_up_gradient(grad, gate, up, args.gating)
    return {field: gradient.view(args.gate.shape) for field, gradient in gradients.items()}


def _compute_gate(operands: GateOperands, gating: Gating, dropout: Dropout) -> None:
    """A `GateLauncher`. It overwrites `grad`."""
    gate, up, postact, grad_gate, grad_up, grad = operands
    drop_mask = make_drop_mask(gate, dropout)
    if grad is not None:
        apply_drop_mask_(grad, drop_mask, dropout.p)
        if grad_up is not None:
            grad_up.copy_(compute_up_gradient(grad, gate, up, gating))
        if grad_gate is not None:
            grad_gate.copy_(compute_gate_gradient(grad, gate, up, gating, in_place=True))
    if postact is not None:
        postact.copy_(apply_drop_mask_(compute_postact(gate, up, gating), drop_mask, dropout.p))


_FP8_PASSES = FP8Passes(quantize_rows, _compute_gate)


def run_ffn_forward(args: FFNArgs, save: bool) -> list[Tensor]:
    if args.precision is not None:
        return _FP8_PASSES.forward(args, save)
    if save or args.w_up is None:
        preacts = compute_preacts(args)
        postact = compute_postact(*split_gate_up(preacts, args.gate_first), args.gating)
    else:  # free `gate` before `up` is allocated
        x, preacts = as_matrix(args.x), []
        postact = activate_gate(F.linear(x, args.w_gate, args.b_gate), args.gating)
        postact.mul_(clamp_up(F.linear(x, args.w_up, args.b_up), args.limit, args.up_offset))
    saved, preacts = preacts if save else [], []
    postact = apply_drop_mask_(postact, make_drop_mask(postact, args.dropout), args.dropout_p)
    return [postact.view(*args.x.shape[:-1], postact.shape[1]), *saved]


def run_ffn_backward(
    args: FFNArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    if args.precision is not None:
        return _FP8_PASSES.backward(args, saved, grad, needs_grad)
    grad = as_matrix(grad)
    gradients = {"b_down": grad.sum(0)} if "b_down" in needs_grad else {}
    if needs_grad == ("b_down",):
        return gradients
    gate, up = split_gate_up(saved or compute_preacts(args), args.gate_first)
    drop_mask = make_drop_mask(gate, args.dropout)
    if "w_down" in needs_grad:
        gradients["w_down"] = grad.T @ apply_drop_mask_(
            compute_postact(gate, up, args.gating), drop_mask, args.dropout_p
        )
    if not needs_preact_grad(needs_grad):
        return gradients

    # The gradient of one half is freed before that of the other is allocated.
    grad_postact = apply_drop_mask_(grad @ args.w_down, drop_mask, args.dropout_p)
    in_proj = _InProjGradients(args, needs_grad, gradients)
    if in_proj.is_required("up"):
        in_proj.accumulate("up", compute_up_gradient(grad_postact, gate, up, args.gating))
    if in_proj.is_required("gate"):
        grad_postact = compute_gate_gradient(grad_postact, gate, up, args.gating, in_place=True)
        del gate, up
        in_proj.accumulate("gate", grad_postact)
    return gradients


class _InProjGradients:
    """Backward of the gate and up projections, one half at a time. Writes to `gradients`."""

    def __init__(self, args: FFNArgs, needs_grad: NeedsGrad, gradients: dict[str, Tensor]) -> None:
        self.args, self.needs_grad, self.gradients = args, needs_grad, gradients

    def is_required(self, half: str) -> bool:
        return bool({"x", self._get_field("w", half), self._get_field("b", half)} & {*self.needs_grad})

    def accumulate(self, half: str, grad: Tensor) -> None:
        args, gradients = self.args, self.gradients
        if "x" in self.needs_grad:
            weight = self._get_half(getattr(args, self._get_field("w", half)), half)
            if "x" in gradients:
                as_matrix(gradients["x"]).addmm_(grad, weight)
            else:
                gradients["x"] = (grad @ weight).view(args.x.shape)
        if (field := self._get_field("b", half)) in self.needs_grad:
            torch.sum(grad, 0, out=self._get_output(field, half))
        if (field := self._get_field("w", half)) in self.needs_grad:
            torch.mm(grad.T, as_matrix(args.x), out=self._get_output(field, half))

    def _get_field(self, kind: str, half: str) -> str:
        return f"{kind}_{'gate' if self.args.w_up is None else half}"

    def _get_output(self, field: str, half: str) -> Tensor:
        if field not in self.gradients:
            parameter = getattr(self.args, field)
            self.gradients[field] = parameter.new_empty(parameter.shape)
        return self._get_half(self.gradients[field], half)

    def _get_half(self, tensor: Tensor, half: str) -> Tensor:
        if self.args.w_up is not None:
            return tensor
        return split_gate_up([tensor], self.args.gate_first, dim=0)[half == "up"]
