"""Liger Kernel's class of experts, which a model gets if it is built after Liger was applied."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...._ops.experts.api import try_glu_experts
from ....nn._bindings import get_qualified_name
from ....nn._bypass import is_base_tensor, requires_eager_fallback
from ..._liger import EXPERTS_FORWARD
from ..._profitability import is_unprofitable
from .gates import FusedGate
from .lora import ActiveLoRA, add_lora_fallback, get_factors
from .stacked import Stack, get_op_arguments

_ARGUMENT_NAMES = "hidden_states", "top_k_index", "top_k_weights"
_SWIGLU = FusedGate("silu", False, None, 0.0)


def match_module(cls: type[nn.Module], recompute: bool) -> LigerReplacement | None:
    is_liger = get_qualified_name(getattr(cls, "forward", None)) == EXPERTS_FORWARD
    return LigerReplacement(recompute) if is_liger else None


@dataclass(frozen=True)
class LigerReplacement:
    """SwiGLU experts without biases. Like Liger's forward, it ignores autocast."""

    overrides_liger = accepts_lora = True

    recompute: bool

    @add_lora_fallback
    def run(self, module: Any, lora: ActiveLoRA | None, /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Any] = [*args, *[kwargs.get(name) for name in _ARGUMENT_NAMES[len(args) :]]]
        if len(args) + len(kwargs) != 3 or len(inputs) != 3:
            return NotImplemented
        (x, index, weights), w_in, w_down = inputs, module.gate_up_proj, module.down_proj
        if not all(map(is_base_tensor, (x, weights, w_in, w_down))):
            return NotImplemented
        if requires_eager_fallback() or (lora is None and is_unprofitable(module, x)):
            return NotImplemented
        stack = Stack(w_in, w_down, None, None, get_factors(lora, False))
        flat = x.flatten(0, -2).to(w_in.dtype), index.flatten(0, -2), weights.flatten(0, -2)
        with torch.autocast(x.device.type, enabled=False):
            y = try_glu_experts(*get_op_arguments(stack, _SWIGLU, *flat, self.recompute))
        return NotImplemented if y is None else y.view(x.shape).to(x.dtype)

    def describe(self, module: Any, /) -> str:
        return "fused experts"
