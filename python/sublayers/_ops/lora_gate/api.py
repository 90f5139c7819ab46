"""The hidden layer of a gated feed-forward whose projections carry LoRA. Only `nn` and `patch` call it.

The base layers run the frozen matmuls, so they may be quantised. This op computes the adapters' updates.
"""

from typing import Any

from torch import Tensor

from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op, Outputs, ResultLayout
from ..._runtime.dispatch.candidates import BackwardFunction, ForwardFunction, OpPass
from . import backend_torch, backend_triton
from .args import WEIGHTS, LoRAGateArgs, validate_lora_gate_args


def lora_gate(
    gate: Tensor,
    up: Tensor | None,
    x: Tensor | None,
    a_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    a_up: Tensor | None = None,
    b_up: Tensor | None = None,
    a_down: Tensor | None = None,
    gate_scaling: float = 1.0,
    up_scaling: float = 1.0,
    down_scaling: float = 1.0,
    lora_dropout_p: float = 0.0,
    product_dropout_p: float = 0.0,
    gate_first: bool = True,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return `act(gate) * up`, and `t`, the input of the down adapter's B projection.

    `gate` and `up` are the base layers' outputs for `x`. Saves them, `x`, and low-rank tensors for backward.
    """
    tensors = gate, up, x, a_gate, b_gate, a_up, b_up, a_down
    scalings = gate_scaling, up_scaling, down_scaling
    options = lora_dropout_p, product_dropout_p, gate_first, activation, limit, up_offset, gate_scale
    return apply_function(LoRAGateFunction, (*tensors, *scalings, *options))


def try_lora_gate(*args: Any) -> tuple[Tensor, Tensor] | None:
    """`lora_gate` of all its arguments in order, or None for invalid tensors and for subclasses."""
    return apply_function(LoRAGateFunction, args, True)


class _LoRAGateOp(Op[LoRAGateArgs]):
    def get_result_layout(self, args: LoRAGateArgs) -> ResultLayout:
        return ResultLayout(num_outputs=2, num_differentiable=2, first_saved=2)

    def trace_exported(self, args: LoRAGateArgs) -> Outputs:
        return args.run_reference()  # an exported op has one output


_FORWARD: OpPass[ForwardFunction[LoRAGateArgs]] = OpPass(
    "lora_gate.forward", backend_torch.PASSES.forward, {"triton": backend_triton.get_forward_candidates}
)
_BACKWARD: OpPass[BackwardFunction[LoRAGateArgs]] = OpPass(
    "lora_gate.backward",
    backend_torch.PASSES.backward,
    {"triton": backend_triton.get_backward_candidates},
    _FORWARD,
)
LORA_GATE_OP = register_op(_LoRAGateOp("lora_gate", LoRAGateArgs, _FORWARD, _BACKWARD))


@bind_op(LORA_GATE_OP, validate_lora_gate_args, ("gate", "up", "x", *WEIGHTS))
class LoRAGateFunction(OpFunction):
    """Gives the gradients of all its tensors. Saves them, the seed, and each adapter's `x @ a.T`.

    `x` is saved only for the gradient of `a_gate` or `a_up`.
    """
