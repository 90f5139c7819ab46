"""peft's LoRA on stacked weights (`target_parameters`), without forming `W + BA`. peft is not imported.

peft wraps the experts once for each weight, and a wrapper parametrises its weight for the time of a call. A
patched wrapper instead adds itself to the keyword `lora` of that call, so that hooks between the two still
run. The experts then read the factors, or fall back to peft's parametrisation.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....nn._bindings import get_qualified_name
from ..._matcher import FUSED_FORWARD_ATTR, get_original_class, has_instance_override, is_same_forward

MOE_MODULE = "transformers.integrations.moe"
WEIGHT_NAMES = "gate_up_proj", "up_proj", "down_proj"
_WRAPPER_FORWARD = "peft.tuners.lora.layer.ParamWrapper.forward"


@dataclass(frozen=True)
class ActiveLoRA:
    """The wrappers of one call. It is no tuple, since Accelerate moves the modules in a tuple argument."""

    wrappers: tuple[Any, ...]


class LoRAFactors(NamedTuple):
    """The keywords of `glu_experts`."""

    lora_in: tuple[Tensor, Tensor] | None = None
    lora_down: tuple[Tensor, Tensor] | None = None
    lora_scale: float = 1.0


def get_factors(lora: ActiveLoRA | None, is_transposed: bool) -> LoRAFactors:
    """The active adapters of each weight, concatenated along the rank."""
    if lora is None:
        return LoRAFactors()
    terms = [
        (wrapper.parameter_name == "down_proj", *wrapper.get_delta_factors(name))
        for wrapper in lora.wrappers
        for name in wrapper.active_adapters
        if name in wrapper.lora_A
    ]
    scalings = [term[3] for term in terms]
    is_shared = all(isinstance(scaling, int | float) and scaling == scalings[0] for scaling in scalings)
    pairs: tuple[list[Any], list[Any]] = [], []
    for is_down, left, right, scaling in terms:  # `left @ right` has the layout of the stored weight.
        a, b = (left.mT, right.mT) if is_transposed else (right, left)
        pairs[is_down].append((a, b if is_shared else b * scaling))
    lora_in, lora_down = map(_concatenate_pairs, pairs)
    return LoRAFactors(lora_in, lora_down, float(scalings[0]) if terms and is_shared else 1.0)


def _concatenate_pairs(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor] | None:
    if len(pairs) < 2:
        return pairs[0] if pairs else None
    return torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 2)


def call_base_layer(wrapper: Any, /, *args: Any, lora: ActiveLoRA | None = None, **kwargs: Any) -> Any:
    wrappers = (wrapper,) if lora is None else (*lora.wrappers, wrapper)
    return wrapper.base_layer(*args, lora=ActiveLoRA(wrappers), **kwargs)


def run_parametrized(module: nn.Module, lora: ActiveLoRA, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of `module` on `W + BA`, as peft's wrappers would run it."""
    with contextlib.ExitStack() as stack:
        for wrapper in lora.wrappers:
            stack.enter_context(wrapper._activate_lora(wrapper.active_adapters))
        return type(module).forward(module, *args, **kwargs)


def add_lora_fallback(run: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `run` of a Replacement that takes `lora`, which the original forward does not."""

    @functools.wraps(run)
    def run_or_fall_back(self: Any, module: Any, /, *args: Any, lora: Any = None, **kwargs: Any) -> Any:
        output = run(self, module, lora, *args, **kwargs)
        if output is NotImplemented and lora is not None:
            return run_parametrized(module, lora, *args, **kwargs)
        return output

    return run_or_fall_back


def is_wrapper(module: Any) -> bool:
    return get_qualified_name(getattr(type(module), "forward", None)) == _WRAPPER_FORWARD


def is_weight_wrapper(module: Any) -> bool:
    return (
        is_wrapper(module) and module.parameter_name in WEIGHT_NAMES and hasattr(module, "get_delta_factors")
    )


def unwrap_experts(module: Any) -> list[Any]:
    """The wrappers from `module` inwards, and then the experts."""
    layers = [module]
    while is_wrapper(layers[-1]):
        layers.append(layers[-1].base_layer)
    return layers


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the instance has its own forward, other than that of Accelerate's `device_map`."""
    hook = module.__dict__.get("_hf_hook")
    return has_instance_override(module, "forward") and type(hook).__name__ != "AlignDevicesHook"


def accepts_lora(experts: Any) -> bool:
    """Whether the forward of the class of `experts` takes the keyword `lora` now."""
    forward, patch = type(experts).forward, getattr(experts, "_sublayers_patch", None)
    if patch is None:
        is_decorated = get_qualified_name(forward).startswith(f"{MOE_MODULE}.")
        return is_decorated and experts.config._experts_implementation == "sublayers"
    return (
        getattr(patch.replacement, "accepts_lora", False)
        and forward is getattr(type(experts), FUSED_FORWARD_ATTR)
        and is_same_forward(forward.__wrapped__, get_original_class(experts).forward)
    )


@dataclass(frozen=True)
class WrapperReplacement:
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module.disable_adapters or module.merged or "adapter_names" in kwargs:
            return NotImplemented
        layers = unwrap_experts(module.base_layer)
        if any(map(has_replaced_forward, layers)) or not accepts_lora(layers[-1]):
            return NotImplemented
        return call_base_layer(module, *args, **kwargs)

    def describe(self, module: Any, /) -> str:
        return "LoRA inside the fused experts"
