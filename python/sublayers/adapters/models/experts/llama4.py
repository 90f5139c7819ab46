"""Llama-4's mixture, whose router scales an expert's input and not its output.

The original sends every token through every expert, scaled by zero for those not selected. Without biases
those give zeros, so only the selected ones are computed here. The mixture still calls its experts, with
their indices as one more argument, since LoRA's wrappers act only on that call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...._ops.experts.api import glu_experts
from ...._runtime import compat
from ...._runtime.autograd.checkpointing import is_fused_replay, repeat_check
from ....nn._bindings import get_qualified_name
from ....nn._bypass import is_base_tensor
from ....nn._mixing import is_op_compatible
from ..._children import get_fusable_activation
from ..._matcher import Replacement, UnsupportedError
from ...fingerprints.verification import GuardedReplacement, VerifiedClass, verify_child_class, verify_class
from .lora import ActiveLoRA, add_lora_fallback, get_factors, has_replaced_forward, unwrap_experts

LLAMA4_MOE = "transformers.models.llama4.modeling_llama4.Llama4TextMoe"
LLAMA4_ROUTER = "transformers.models.llama4.modeling_llama4.Llama4Router"
LLAMA4_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
_OUTPUT_CAPTURE = "transformers.utils.output_capturing."


def match_module(module: nn.Module, recompute: bool) -> Replacement | None:
    verified = verify_class(module, LLAMA4_MOE, LLAMA4_EXPERTS)
    if verified is None:
        return None
    if verified.name == LLAMA4_EXPERTS:
        return ExpertsReplacement(recompute)
    experts = verify_class(unwrap_experts(module.experts)[-1], LLAMA4_EXPERTS)
    if experts is None:
        raise UnsupportedError(f"its experts, {type(module.experts).__name__}, are not a supported class")
    router = verify_child_class(module, "router", LLAMA4_ROUTER)
    return GuardedReplacement(verified, MixtureReplacement(router, experts))


@dataclass(frozen=True)
class ExpertsReplacement:
    """Only `MixtureReplacement` passes an index, and only after checking that the op supports the call."""

    accepts_lora = True

    recompute: bool

    @add_lora_fallback
    def run(
        self,
        module: Any,
        lora: ActiveLoRA | None,
        /,
        *args: Any,
        expert_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if expert_index is None:
            return NotImplemented
        return glu_experts(
            args[0],
            module.gate_up_proj.mT,
            module.down_proj.mT,
            expert_index,
            torch.ones_like(expert_index, dtype=torch.float32),
            activation=get_fusable_activation(module.act_fn) or "",
            recompute=self.recompute,
            **get_factors(lora, True)._asdict(),
        )

    def describe(self, module: Any, /) -> str:
        return "fused experts, for a patched mixture"


@dataclass(frozen=True)
class MixtureReplacement:
    """It runs without kernels too, since it skips all experts that were not selected."""

    router: VerifiedClass
    experts: VerifiedClass

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if len(args) + len(kwargs) != 1 or x is None or not is_base_tensor(x):
            return NotImplemented
        if self._get_unsupported_reason(module) and not is_fused_replay():
            return NotImplemented
        experts = unwrap_experts(module.experts)[-1]
        if getattr(experts, "_sublayers_patch", None) is None:  # they alone may have been unpatched
            return NotImplemented
        weights = experts.gate_up_proj, experts.down_proj
        if not is_op_compatible(x, weights):
            return NotImplemented

        x = x.reshape(-1, module.hidden_dim)
        all_scores, logits = module.router(x)
        scores, index = all_scores.topk(module.router.top_k)
        rows = (x.unsqueeze(1) * scores.unsqueeze(2)).flatten(0, 1)
        routed = module.experts(rows, expert_index=index.reshape(-1, 1))
        del rows
        if scores.shape[1] > 1:
            routed = routed.unflatten(0, scores.shape).sum(1)
        return module.shared_expert(x).add_(routed), logits

    def describe(self, module: Any, /) -> str:
        reason = self._get_unsupported_reason(module)
        return f"nothing is fused while {reason}" if reason else "only the selected experts run"

    def _get_unsupported_reason(self, module: Any) -> str | None:
        # Only the verified router is guaranteed to leave at most `top_k` scores above zero.
        if not (self.router.check_guard(module.router) and _has_only_allowed_hooks(module.router)):
            return "its router is hooked, wrapped or replaced"
        layers = unwrap_experts(module.experts)
        if not (self.experts.check_guard(layers[-1]) and all(map(_has_only_allowed_hooks, layers))):
            return "its experts are hooked, wrapped or replaced"
        if get_fusable_activation(layers[-1].act_fn) is None:
            return "its experts' activation is hooked, or not one that is fused"
        return None


def _has_only_allowed_hooks(module: nn.Module) -> bool:
    """Whether the only hooks are transformers' output capture and Accelerate's `device_map`."""
    state = module.__dict__
    is_allowed = (
        not has_replaced_forward(module)
        and not (state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"])
        and all(
            get_qualified_name(hook).startswith(_OUTPUT_CAPTURE) for hook in state["_forward_hooks"].values()
        )
        and not compat.has_global_module_hooks()
    )
    return repeat_check("has_only_output_capture", is_allowed, module)
