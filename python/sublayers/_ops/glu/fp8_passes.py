"""The passes of the feed-forward with FP8 products. The gradients of the weights stay in 16 bits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.fp8.operands import Quantized, make_empty_quantized
from ...triton_kernels.glu.operands import GateOperands
from ..common.dropout import Dropout
from ..common.gating import Gating, split_gate_up
from ..fp8.recipe import Quantizer, compute_input_gradient, compute_outputs
from .args import FFNArgs, needs_preact_grad
from .passes import GateLauncher, as_matrix

# A `GateLauncher` that also writes FP8: `postact` in forward, and both pre-activations' gradients in
# backward. Its last argument says whether the gate's gradient is the left half.
type QuantizingGateLauncher = Callable[[GateOperands, Gating, Dropout, Quantized, bool], None]


class FP8Passes(NamedTuple):
    """With or without `launch_fused`, the gate's results are rounded to 16 bits and then quantised."""

    quantize: Quantizer
    launch_gate: GateLauncher
    launch_fused: QuantizingGateLauncher | None = None

    def forward(self, args: FFNArgs, save: bool) -> list[Tensor]:
        """Return the quantised `postact` and `w_down` for `wrappers.py`, and the pre-activations."""
        preacts = self._compute_preacts(args)
        postact = self._compute_postact(args, preacts, is_in_place=not save and args.w_up is not None)
        saved, preacts = preacts if save else [], []
        return [*postact, *self.quantize([args.w_down]), *saved]

    def backward(
        self, args: FFNArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
    ) -> dict[str, Tensor]:
        grad = as_matrix(grad)
        gradients = {"b_down": grad.sum(0)} if "b_down" in needs_grad else {}
        if needs_grad == ("b_down",):
            return gradients

        # Saved-tensor hooks may return other strides than forward saved.
        preacts = [tensor.contiguous() for tensor in saved] or self._compute_preacts(args)
        gate, up = split_gate_up(preacts, args.gate_first)
        if not needs_preact_grad(needs_grad):
            postact = grad.new_empty(gate.shape)
            self.launch_gate(GateOperands(gate, up, postact), args.gating, args.dropout)
            return gradients | {"w_down": grad.T @ postact}

        is_fused = self.launch_fused is not None and "x" in needs_grad
        names = ("gate", "up")[: len(preacts)]
        grad_preacts: list[Any] = [
            grad.new_empty(preacts[0].shape)
            if {f"w_{name}", f"b_{name}"} & {*needs_grad} or ("x" in needs_grad and not is_fused)
            else None
            for name in names
        ]
        grad_halves: list[Any] = [None, None] if all(each is None for each in grad_preacts) else grad_preacts
        grad_postact = compute_input_gradient(self.quantize, self.quantize([grad]), [args.w_down])
        # Each element of `grad_postact` is read before `postact` overwrites it.
        operands = GateOperands(
            gate,
            up,
            grad_postact if "w_down" in needs_grad else None,
            *split_gate_up(grad_halves, args.gate_first),
            grad_postact,
        )
        quantized = None
        if self.launch_fused is not None and is_fused:
            quantized = make_empty_quantized(grad, args.num_tokens, 2 * args.hidden_size)
            self.launch_fused(operands, args.gating, args.dropout, quantized, args.gate_first)
        else:
            self.launch_gate(operands, args.gating, args.dropout)
        if "w_down" in needs_grad:
            gradients["w_down"] = grad.T @ grad_postact
        del preacts, saved, gate, up, operands, grad_postact, grad_halves  # before the next allocations

        if "x" in needs_grad:
            grad_x = compute_input_gradient(
                self.quantize, quantized or self.quantize(grad_preacts), args.weights
            )
            gradients["x"], quantized = grad_x.view(args.x.shape), None
        x = as_matrix(args.x) if "w_gate" in needs_grad or "w_up" in needs_grad else None
        for name in names:
            grad_preact = grad_preacts.pop(0)
            if f"b_{name}" in needs_grad:
                gradients[f"b_{name}"] = grad_preact.sum(0)
            if f"w_{name}" in needs_grad:
                gradients[f"w_{name}"] = grad_preact.T @ x
        return gradients

    def _compute_preacts(self, args: FFNArgs) -> list[Tensor]:
        return compute_outputs(self.quantize, as_matrix(args.x), args.weights, (args.b_gate, args.b_up))

    def _compute_postact(self, args: FFNArgs, preacts: list[Tensor], is_in_place: bool) -> Quantized:
        gate, up = split_gate_up(preacts, args.gate_first)
        if self.launch_fused is None:
            postact = gate if is_in_place else gate.new_empty(gate.shape)
            self.launch_gate(GateOperands(gate, up, postact), args.gating, args.dropout)
            return self.quantize([postact])
        quantized = make_empty_quantized(gate, *gate.shape)
        self.launch_fused(GateOperands(gate, up, None), args.gating, args.dropout, quantized, True)
        return quantized
