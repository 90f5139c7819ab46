"""The classes that transformers' `use_experts_implementation` decorates.

The decorator's flags say what such a class computes, so none is named here and a user's own qualifies too.
Its weights are read by attribute on each call, since LoRA and sharding swap them during the call.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._ops.experts import args
from ...._ops.experts.api import expert_linear, try_expert_linear, try_glu_experts
from ...._runtime import compat
from ...._runtime.hardware import get_autocast_dtype
from ....nn._bindings import get_qualified_name
from ....nn._bypass import has_same_device_dtype, is_base_tensor, requires_eager_fallback
from ....nn._replayable import warn_not_applied
from ..._matcher import UnsupportedError
from ..._profitability import is_unprofitable
from .gates import FusedGate, get_fused_gate
from .lora import MOE_MODULE, ActiveLoRA, LoRAFactors, add_lora_fallback, get_factors

_FLAGS = ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
# Any other is a kernel that the user has chosen.
_REPLACEABLE = (None, "auto", "eager", "batched_mm", "grouped_mm", "sublayers")


def match_module(module: nn.Module, cls: type[nn.Module], recompute: bool) -> StackedReplacement | None:
    gate = getattr(cls, "_apply_gate", None)
    forward = None if gate is None else get_decorated_forward(cls)
    if forward is None:
        return None
    if cls.forward is not forward:
        raise UnsupportedError(f"{cls.__name__} does not have the forward that transformers gives experts")
    registry = inspect.getclosurevars(forward).nonlocals["experts_interface"]
    if registry is not forward.__globals__["ALL_EXPERTS_FUNCTIONS"]:
        raise UnsupportedError(
            "its experts have functions of their own: for quantised ones, use load_quantized"
        )
    for name, default in get_unsupported_flags(forward.__globals__["use_experts_implementation"]).items():
        if getattr(module, name, default) != default:
            raise UnsupportedError(f"its experts set {name}, which is not a supported flag")
    if not getattr(module, "is_concatenated", True) and get_qualified_name(gate).startswith(MOE_MODULE):
        raise UnsupportedError("its halves are not concatenated, but it has no `_apply_gate` of its own")
    if get_qualified_name(vars(module).get("forward")).startswith("transformers.distributed."):
        raise UnsupportedError('transformers has sharded it: load it with experts_implementation="sublayers"')
    if getattr(module, "num_experts", 0) > args.MAX_EXPERTS:
        raise UnsupportedError(f"it has more than {args.MAX_EXPERTS} experts")
    return StackedReplacement(tuple(inspect.signature(forward).parameters)[1:4], recompute)


def get_decorated_forward(cls: type) -> Any:
    """The forward that the decorator has given `cls` or a base, or None."""
    forwards = (vars(base).get("forward") for base in cls.__mro__)
    return next((fn for fn in forwards if get_qualified_name(fn).startswith(f"{MOE_MODULE}.")), None)


def get_unsupported_flags(decorator: Any) -> dict[str, object]:
    """The options that a later transformers has given its decorator, with their defaults."""
    parameters = inspect.signature(decorator).parameters
    supported = "experts_class", "experts_interface", *_FLAGS
    return {name: parameter.default for name, parameter in parameters.items() if name not in supported}


@dataclass(frozen=True)
class StackedReplacement:
    overrides_liger = accepts_lora = True

    names: tuple[str, ...]  # of the forward's three arguments
    recompute: bool

    @add_lora_fallback
    def run(self, module: Any, lora: ActiveLoRA | None, /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Any] = [*args, *[kwargs.get(name) for name in self.names[len(args) :]]]
        if len(args) + len(kwargs) != 3 or len(inputs) != 3 or not is_base_tensor(inputs[0]):
            return NotImplemented
        if lora is None and is_unprofitable(module, inputs[0]):
            return NotImplemented
        output = None
        if module.config._experts_implementation in _REPLACEABLE:
            output = try_experts(module, inputs[0], inputs[1], inputs[2], self.recompute, lora)
        if output is None and self.recompute and torch.is_grad_enabled():
            warn_not_applied(None, "its experts run their original implementation")
        return NotImplemented if output is None else output

    def describe(self, module: Any, /) -> str:
        if (implementation := module.config._experts_implementation) not in _REPLACEABLE:
            return f"nothing is fused while its experts implementation is {implementation!r}"
        if has_norm(module):
            return "expert matmuls, around the original gate and norm"
        if not module.has_gate:
            return "expert matmuls, around the original activation"
        return "fused experts" if get_fused_gate(module) else "expert matmuls, around the original gate"


def try_experts(
    module: Any, x: Any, index: Any, weights: Any, recompute: bool, lora: ActiveLoRA | None
) -> Tensor | None:
    """The module's output, or None, before any child is called, for a call that the ops do not support."""
    if requires_eager_fallback() or not (is_base_tensor(x) and is_base_tensor(weights)):
        return None
    stack = _get_stack(module, lora)
    if stack is None:
        return None
    dtype, cast = stack.w_in.dtype, get_autocast_dtype(x.device)
    if cast is None:
        output = _run_experts(module, stack, x.to(dtype), index, weights, recompute)
    elif cast == dtype or _should_autocast(module, stack, weights):
        output = _run_experts(module, stack, x, index, weights, recompute)
    else:
        with torch.autocast(x.device.type, enabled=False):
            output = _run_experts(module, stack, x.to(dtype), index, weights, recompute)
    return None if output is None else output.to(x.dtype)


class Stack(NamedTuple):
    """The stacked parameters, in the ops' layout."""

    w_in: Tensor
    w_down: Tensor
    b_in: Tensor | None
    b_down: Tensor | None
    factors: LoRAFactors
    w_in_scale: Tensor | None = None
    w_down_scale: Tensor | None = None


def _get_stack(module: Any, lora: ActiveLoRA | None) -> Stack | None:
    """None unless all satisfy `is_base_tensor`."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    weights = [getattr(module, first), module.down_proj]
    biases = [getattr(module, f"{first}_bias"), module.down_proj_bias] if module.has_bias else []
    if not all(is_base_tensor(tensor) for tensor in weights + biases):
        return None
    factors = get_factors(lora, module.is_transposed)
    w_in, w_down = (weight.mT if module.is_transposed else weight for weight in weights)
    b_in, b_down = biases or (None, None)
    return Stack(w_in, w_down, b_in, b_down, factors)


def _should_autocast(module: Any, stack: Stack, weights: Tensor) -> bool:
    """Whether autocast's copy of all experts is smaller than the op's saving. `grouped_mm` makes no copy."""
    if not (module.training or torch.is_grad_enabled()):
        return False
    if module.config._experts_implementation in ("eager", "batched_mm") or compat.is_exporting():
        return True
    bytes_saved_per_row = 4 * (stack.w_in.shape[1] + stack.w_down.shape[1])
    return weights.numel() * bytes_saved_per_row >= 2 * (stack.w_in.numel() + stack.w_down.numel())


def _run_experts(
    module: Any, stack: Stack, x: Tensor, index: Any, weights: Tensor, recompute: bool
) -> Tensor | None:
    gate = get_fused_gate(module) if module.has_gate and not has_norm(module) else None
    if gate is not None:
        return try_glu_experts(*get_op_arguments(stack, gate, x, index, weights, recompute))

    if not has_same_device_dtype(x, stack[:4]):
        return None
    lora_in, lora_down, lora_scale = stack.factors
    preact = try_expert_linear(x, stack.w_in, index, stack.b_in, None, *(lora_in or (None, None)), lora_scale)
    if preact is None:
        return None
    if recompute and torch.is_grad_enabled():
        warn_not_applied(None, "its experts have a gate, activation or norm that is not fused")
    activate = module._apply_gate if module.has_gate else module.act_fn
    postact = activate(preact.flatten(0, 1)).to(preact.dtype)
    del preact
    rows = expert_linear(
        postact, stack.w_down, index.reshape(-1, 1), stack.b_down, lora=lora_down, lora_scale=lora_scale
    ).flatten(0, 1)
    del postact
    clamped_index = index.clamp(0, stack.w_down.shape[0] - 1)
    if has_norm(module):
        rows = module._apply_post_expert_norm(rows, clamped_index.flatten())
    weights = weights if weights.dtype == x.dtype else weights.float()
    return _combine_rows(rows.unflatten(0, index.shape), weights.masked_fill(clamped_index != index, 0))


def get_op_arguments(
    stack: Stack, gate: FusedGate, x: Tensor, index: Any, weights: Tensor, recompute: bool
) -> tuple[Any, ...]:
    """The arguments of `GLUExpertsFunction`."""
    weights = weights if weights.dtype == x.dtype else weights.float()
    # Under float16 autocast the original applies the routing weights in float32, in both directions.
    float32_output = x.dtype == torch.float32 and get_autocast_dtype(x.device) == torch.float16
    lora_in, lora_down, lora_scale = stack.factors
    return (
        *(x, stack.w_in, stack.w_down, index, weights, stack.b_in, stack.b_down),
        *(
            gate.activation,
            True,
            gate.interleaved,
            gate.limit,
            gate.up_offset,
            recompute,
            1.0,
            float32_output,
        ),
        *(stack.w_in_scale, stack.w_down_scale),
        *(*(lora_in or (None, None)), *(lora_down or (None, None)), lora_scale),
    )


def has_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # transformers 5.17 lacks the flag


def _combine_rows(rows: Tensor, weights: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return (rows * weights.unsqueeze(2)).sum(1)
    # One top-k rank at a time, or float32 weights would make float32 copies of all rows, in both directions.
    total = rows.new_zeros((), dtype=torch.promote_types(rows.dtype, torch.float32)).expand_as(rows[:, 0])
    for rank_rows, weight in zip(rows.unbind(1), weights.unbind(1), strict=True):
        total = total.addcmul(rank_rows, weight.unsqueeze(1))
    return total
