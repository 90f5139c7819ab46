"""Qualified names of functions, and guards that detect monkey-patching of PyTorch's functions."""

import inspect
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .._runtime.autograd.checkpointing import repeat_check, repeat_decision
from .._runtime.autograd.checkpointing import state as checkpoint_state
from .._runtime.compat import NN_BUILTINS_MODULE, assume_constant_result, trace_as

Binding = tuple[object, str, object]  # Valid while `getattr(owner, name) is value`.


@assume_constant_result  # Dynamo misreads a function's `__qualname__`.
def get_qualified_name(function: object) -> str:
    """The qualified name of `function`, or "" for another callable. `functools.wraps` cannot forge it."""
    if isinstance(function, FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__qualname__}"
    if isinstance(function, BuiltinFunctionType):
        return f"{function.__module__}.{function.__name__}"
    return ""


def _check_when_compiled(bindings: tuple[Binding, ...]) -> bool:
    return all(
        repeat_check(f"{getattr(owner, '__name__', '')}.{name}", getattr(owner, name, None) is value)
        for owner, name, value in bindings
    )


@trace_as(_check_when_compiled)
def check_bindings(bindings: tuple[Binding, ...]) -> bool:
    is_valid = True
    for owner, name, value in bindings:  # A generator would cost more than the work.
        if getattr(owner, name, None) is not value:
            is_valid = False
    return repeat_decision("check_bindings", is_valid, bindings) if checkpoint_state.is_active else is_valid


def _bind_name(owner: Any, name: str, prefix: str | None = None) -> Binding:
    """Bind the original `owner.name`, even if wrapped before this import. If it is gone, checks fail."""
    function = inspect.unwrap(getattr(owner, name))
    if prefix is None:
        prefix = f"{owner.__module__}.{owner.__name__}" if isinstance(owner, type) else owner.__name__
    return owner, name, function if get_qualified_name(function) == f"{prefix}.{name}" else None


# What a call to each kind of child runs.
MODULE_BINDINGS: dict[type[nn.Module], tuple[Binding, ...]] = {
    nn.Linear: (_bind_name(nn.Linear, "forward"), _bind_name(F, "linear", NN_BUILTINS_MODULE)),
    nn.LayerNorm: (
        _bind_name(nn.LayerNorm, "forward"),
        _bind_name(F, "layer_norm"),
        _bind_name(torch, "layer_norm"),
    ),
    nn.Dropout: (_bind_name(nn.Dropout, "forward"), _bind_name(F, "dropout")),
    nn.Identity: (_bind_name(nn.Identity, "forward"),),
    nn.Sequential: (_bind_name(nn.Sequential, "forward"),),
}
# What supported attention modules call, and other libraries replace: with a kernel, or to quantise or record.
ATTENTION_BINDINGS = (
    _bind_name(F, "scaled_dot_product_attention", "torch._C._nn"),
    _bind_name(F, "softmax"),
    _bind_name(F, "dropout"),
    _bind_name(torch, "softmax"),
    _bind_name(torch, "matmul"),
    _bind_name(torch, "einsum", "torch.functional"),
)
# The functions that each activation's supported implementations, and `act(gate) * up`, call.
_GELU = _bind_name(F, "gelu", NN_BUILTINS_MODULE)
_MUL = (torch.Tensor, "__mul__", vars(torch.Tensor.__mro__[1])["__mul__"])
ACTIVATION_BINDINGS: dict[str, tuple[Binding, ...]] = {
    "silu": (_MUL, _bind_name(F, "silu")),
    "gelu": (_MUL, _GELU, _bind_name(torch, "erf")),
    "gelu_tanh": (_MUL, _GELU, _bind_name(torch, "tanh")),
    "relu": (_MUL, _bind_name(F, "relu"), _bind_name(torch, "relu")),
    "sigmoid": (_MUL, _bind_name(torch, "sigmoid")),
    "identity": (_MUL,),
    "quick_gelu": (_MUL, _bind_name(torch, "sigmoid")),
    "relu2": (
        _MUL,
        _bind_name(F, "relu"),
        _bind_name(torch, "relu"),
        _bind_name(torch, "square"),
    ),
}
