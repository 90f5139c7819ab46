"""Keeps a patched feed-forward in effect where Liger Kernel binds its own forward to the instance.

Liger's forward becomes the fallback, and `unpatch` binds it again. Liger is not imported.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ..nn._bindings import get_qualified_name

LIGER_FORWARD_ATTR = "_sublayers_liger_forward"  # On the instance: an unbound function.

EXPERTS_FORWARD = "liger_kernel.transformers.swiglu.LigerExperts.forward"
_FORWARDS = (
    EXPERTS_FORWARD,
    "liger_kernel.transformers.geglu.LigerGEGLUMLP.forward",
    "liger_kernel.transformers.swiglu.LigerBlockSparseTop2MLP.forward",
    "liger_kernel.transformers.swiglu.LigerFalconH1SwiGLUMLP.forward",
    "liger_kernel.transformers.swiglu.LigerHunyuanV1SwiGLUMLP.forward",
    "liger_kernel.transformers.swiglu.LigerPhi3SwiGLUMLP.forward",
    "liger_kernel.transformers.swiglu.LigerQwen3MoeSwiGLUMLP.forward",
    "liger_kernel.transformers.swiglu.LigerSwiGLUMLP.forward",
)


def get_liger_formula(cls: type) -> Callable[..., Any] | None:
    """What `cls.apply` computes, as a function of `F` and its arguments, if it is one of Liger's gates."""
    return {
        "liger_kernel.ops.swiglu.LigerSiLUMulFunction": _compute_swiglu,
        "liger_kernel.ops.geglu.LigerGELUMulFunction": _compute_geglu,
    }.get(f"{cls.__module__}.{cls.__qualname__}")


def _compute_swiglu(functional: Any, gate: Any, up: Any, gate_scale: float = 1.0, scale: float = 1.0) -> Any:
    postact = functional.silu(gate if gate_scale == 1 else gate * gate_scale) * up
    return postact if scale == 1 else postact * scale


def _compute_geglu(functional: Any, gate: Any, up: Any) -> Any:
    return functional.gelu(gate, approximate="tanh") * up


def is_liger_forward(forward: object, module: object) -> bool:
    """Whether `forward` is one of Liger's feed-forward functions, bound to `module`."""
    return (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and get_qualified_name(forward.__func__) in _FORWARDS
    )


def get_forward_attribute(module: nn.Module) -> str:
    """The attribute with the module's own forward. Accelerate's device hooks wrap `_old_forward`."""
    state = vars(module)
    forward = state.get("forward")
    is_wrapped = isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if is_wrapped and "_old_forward" in state else "forward"


def override_liger(module: nn.Module) -> None:
    """Replace Liger's forward on a patched `module`, now and whenever Liger binds it later."""
    if type(vars(module)) is dict:
        object.__setattr__(module, "__dict__", _InstanceDict(vars(module)))
    if is_liger_forward(forward := vars(module).get(get_forward_attribute(module)), module):
        _store_fallback(forward)


def restore_liger(module: nn.Module) -> None:
    """Undo `override_liger`, after the original class has been restored."""
    if type(vars(module)) is _InstanceDict:
        object.__setattr__(module, "__dict__", dict(vars(module)))
    state, name = vars(module), get_forward_attribute(module)
    function = state.pop(LIGER_FORWARD_ATTR, None)
    if function is not None and getattr(module, name) == MethodType(type(module).forward, module):
        state[name] = MethodType(function, module)


def _store_fallback(forward: Any) -> None:
    module = forward.__self__
    vars(module)[LIGER_FORWARD_ATTR] = forward.__func__
    if get_forward_attribute(module) == "forward":
        vars(module).pop("forward", None)
    else:
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


class _InstanceDict(dict[str, Any]):
    """Liger assigns to `module.__dict__["forward"]`, which no `__setattr__` sees.

    Intercepting that assignment adds nothing to a call, unlike a descriptor or an overridden `__call__`.
    """

    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "forward" and isinstance(value, MethodType) and is_liger_forward(value, value.__self__):
            _store_fallback(value)
        else:
            super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
