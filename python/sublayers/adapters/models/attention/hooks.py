"""Detect the hooks that must see the original's masks, position biases and attention weights."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from ...._runtime.autograd.checkpointing import repeat_check
from ...._runtime.compat import assume_constant_result, get_global_module_hooks
from ....nn._bindings import get_qualified_name
from ..._matcher import has_instance_override
from ...fingerprints.verification import get_package_name

_SHARDING_PACKAGES = ("torch", "deepspeed")  # Their hooks forward arguments and outputs unchanged.
# These hooks remain after the first `output_hidden_states`, and read weights only with `output_attentions`.
_OUTPUT_CAPTURE_PREFIX = "transformers.utils.output_capturing."
_HOOK_DICTS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_unknown_global_hook() -> bool:
    return repeat_check("has_unknown_global_hook", _contains_unknown_hook(get_global_module_hooks()))


def has_unknown_hook(module: nn.Module) -> bool:
    """Whether third-party code receives the arguments or outputs of `module`, or their gradients."""
    return repeat_check("has_unknown_hook", _has_unknown_hook(module), module)


def _has_unknown_hook(module: nn.Module) -> bool:
    state = module.__dict__
    for name in _HOOK_DICTS:
        if state[name] and _contains_unknown_hook(state[name].values()):
            return True
    # `torch.compile` assigns its wrapper's forward.
    if "_orig_mod" in state["_modules"] or not has_instance_override(module, "forward"):
        return False
    forward = state["forward"]
    if "_hf_hook" in state and "_old_forward" in state:
        if not _is_builtin_accelerate_hook(state["_hf_hook"]):
            return True
        forward = state["_old_forward"]
    return not (isinstance(forward, MethodType) and forward.__func__ is type(module).forward)


def has_unknown_hook_in_subtree(module: nn.Module | None) -> bool:
    """`has_unknown_hook` for `module` and its descendants, such as the base layer under LoRA."""
    if module is None:
        return False
    return has_unknown_hook(module) or any(map(has_unknown_hook_in_subtree, module._modules.values()))


def _contains_unknown_hook(hooks: Iterable[Any]) -> bool:
    return not all(map(_is_allowlisted_hook, hooks))


@assume_constant_result
def _is_allowlisted_hook(hook: Any) -> bool:
    while hasattr(hook, "__wrapped__"):
        hook = hook.__wrapped__
    return get_package_name(hook) in _SHARDING_PACKAGES or get_qualified_name(hook).startswith(
        _OUTPUT_CAPTURE_PREFIX
    )


def _is_builtin_accelerate_hook(hook: Any) -> bool:
    """Accelerate's built-in hooks only move tensors. A `SequentialHook` runs those in its `hooks`."""
    children = getattr(hook, "hooks", ())
    return type(hook).__module__ == "accelerate.hooks" and all(map(_is_builtin_accelerate_hook, children))
