"""The hidden layer of a gated feed-forward whose projections carry LoRA. Only `nn` and `patch` call it.

The base layers do the frozen products, so they may be quantised. This op does what the adapters add.
"""

from typing import Any

from torch import Tensor

from ..._core.candidates import Step
from ..._core.function import Declaration, OpFunction, forward, run
from ..._core.op import Op
from . import spec, torch, triton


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
    """The product, and `t`, which the down adapter's second matrix takes.

    `gate` and `up` are the base layers' outputs for `x`. Backward keeps them, `x`, and tensors of the rank's
    size.
    """
    tensors, scalings = (
        (gate, up, x, a_gate, b_gate, a_up, b_up, a_down),
        (gate_scaling, up_scaling, down_scaling),
    )
    options = lora_dropout_p, product_dropout_p, gate_first, activation, limit, up_offset, gate_scale
    return run(LoRAGateFunction, (*tensors, *scalings, *options))


def try_lora_gate(*args: Any) -> tuple[Tensor, Tensor] | None:
    """`lora_gate` of all its arguments in order, or None for subclasses and for tensors that it refuses."""
    return run(LoRAGateFunction, args, True)


_FORWARD = Step("lora_gate.forward", torch.PASSES.forward, {"triton": triton.forward})
_BACKWARD = Step("lora_gate.backward", torch.PASSES.backward, {"triton": triton.backward}, _FORWARD)
_OP = Op("lora_gate", spec.Call, _FORWARD, _BACKWARD, two_outputs=True)


class LoRAGateFunction(OpFunction):
    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_OP, spec.check, ("gate", "up", "x", *spec.WEIGHTS))

    @staticmethod
    def forward(*ctx_and_args: Any) -> tuple[Tensor, Tensor]:
        return forward(LoRAGateFunction, *ctx_and_args)
