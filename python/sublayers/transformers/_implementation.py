"""Importing this lets transformers take `experts_implementation="sublayers"`."""

from typing import Any

from torch import Tensor
from transformers.integrations import moe

from .._runtime.autograd.checkpointing import log_decisions
from .._runtime.compat import is_tracing
from ..adapters.models.experts.lora import ActiveLoRA, run_parametrized
from ..adapters.models.experts.stacked import get_decorated_forward, get_unsupported_flags, try_experts

_UNSUPPORTED_FLAGS = get_unsupported_flags(moe.use_experts_implementation)


@log_decisions
def _experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora: ActiveLoRA | None = None,
) -> Tensor:
    for name, default in _UNSUPPORTED_FLAGS.items():
        if getattr(module, name, default) != default:
            raise NotImplementedError(
                f'experts_implementation="sublayers" does not support {type(module).__name__}.{name}'
            )
    output = try_experts(module, hidden_states, top_k_index, top_k_weights, False, lora)
    if output is not None:
        return output
    if lora is not None:
        return run_parametrized(module, lora, hidden_states, top_k_index, top_k_weights)
    # The original loop supports any weights and mode, but a trace of it would hard-code one routing.
    fn = moe.batched_mm_experts_forward if is_tracing() else get_decorated_forward(type(module)).__wrapped__
    return fn(module, hidden_states, top_k_index, top_k_weights)


moe.ALL_EXPERTS_FUNCTIONS.register("sublayers", _experts_forward)
