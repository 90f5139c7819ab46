"""The two third-party hooks that do not change what a child computes.

DeepSpeed's ZeRO-3 hooks every module, to gather parameters that an activation does not have. With
`use_kernels=True`, transformers assigns the hub's kernel to an activation's `forward`. Both are matched by
the identity of their code, and neither library is imported.
"""

import sys
from types import MethodType
from typing import Any

import torch
from torch import nn

from .._runtime import compat
from .._runtime.autograd.checkpointing import repeat_check
from ..nn._bindings import get_qualified_name
from ..nn._bypass import has_hooks

_ZERO3_HOOKS = "deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload."
_NVTX_WRAPPER = "deepspeed.utils.nvtx.instrument_w_nvtx.<locals>.wrapped_fn"
_HUB_REPOSITORY = "kernels-community/activation"
_HUB_LAYERS = {"silu": ("Silu",), "gelu": ("Gelu",), "gelu_tanh": ("GeluTanh", "NewGELU", "FastGELU")}


def runs_only_forward(module: nn.Module, activation: str | None = None) -> bool:
    """Whether calling `module` computes just what its class's forward does, which may be `activation`."""
    if not has_hooks(module):
        return True
    return repeat_check("has_only_allowed_hooks", _has_only_allowed_hooks(module, activation), module)


def _has_only_allowed_hooks(module: nn.Module, activation: str | None) -> bool:
    if type(module).__call__ is not nn.Module.__call__ or compat.has_global_module_hooks():
        return False
    state = module.__dict__
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return False
    gathers = state["_parameters"] or state.get("_z3_leaf")  # A leaf gathers for its children.
    if (state["_forward_hooks"] or state["_forward_pre_hooks"]) and (gathers or has_forward_hook(module)):
        return False
    forward = state.get("forward")
    return forward is None or (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and (forward.__func__ is type(module).forward or _is_hub_kernel(forward.__func__, activation))
    )


def has_forward_hook(module: nn.Module) -> bool:
    """Whether `module` has a forward hook that is not ZeRO-3's."""
    state, is_hooked = module.__dict__, False
    for hook in (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values()):
        is_hooked = is_hooked or torch.compiler.is_dynamo_compiling() or not _is_zero3_hook(hook)
    return repeat_check("has_forward_hook", is_hooked, module)


def _is_zero3_hook(hook: Any) -> bool:
    name = get_qualified_name(hook)
    if name == _NVTX_WRAPPER:
        return _is_zero3_hook(hook.__closure__[hook.__code__.co_freevars.index("func")].cell_contents)
    if name.startswith(compat.COMPILER_WRAPPERS_MODULE):  # `torch.compiler.disable`
        return _is_zero3_hook(getattr(hook, "__wrapped__", None))
    return name.startswith(_ZERO3_HOOKS)


@compat.assume_constant_result
def _is_hub_kernel(forward: object, activation: str | None) -> bool:
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    for kernel in loaded:
        if kernel.repo_info is not None and kernel.repo_info.repo_id == _HUB_REPOSITORY:
            for name in _HUB_LAYERS.get(activation or "", ()):
                if getattr(getattr(kernel.module.layers, name, None), "forward", None) is forward:
                    return True
    return False
