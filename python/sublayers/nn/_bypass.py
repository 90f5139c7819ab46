"""Whether a child module may be bypassed.

A fused op reads a child's weights and never calls it, which would silently skip LoRA, quantisation,
hooks and sharding. All of these can arrive after a model is built or patched, so these checks
run on every call. They must stay cheap and traceable by torch.compile. A checkpoint's replay gets
the results of its forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._runtime import checks, compat, hardware
from .._runtime.autograd.checkpointing import repeat_check, repeat_decision, repeat_when_compiled
from .._runtime.autograd.checkpointing import state as checkpoint_state
from ._bindings import ACTIVATION_BINDINGS, MODULE_BINDINGS, Binding, check_bindings, get_qualified_name

(_, _, _LINEAR_FORWARD), (_, _, _LINEAR) = MODULE_BINDINGS[nn.Linear]


def _is_call_overridden() -> bool:
    call = nn.Module.__call__
    return (
        compat.may_override_modules()
        and (compat.in_forward_ad() or compat.is_tracing() or compat.has_third_party_function_mode())
    ) or (call is not compat.MODULE_CALL and not get_qualified_name(call).startswith("torch.fx."))


def _requires_fallback_when_compiled(bindings: tuple[Binding, ...] = ()) -> bool:
    return repeat_check("is_call_overridden", _is_call_overridden()) or not check_bindings(bindings)


@compat.trace_as(_requires_fallback_when_compiled)
def requires_eager_fallback(bindings: tuple[Binding, ...] = ()) -> bool:
    """Whether a layer must run as it is written, whatever its children and the backend.

    That is so under `torch.jit.trace`, ONNX export and forward-mode differentiation, which the fused
    ops do not serve, and under a function mode, a `Module.__call__` or a replaced one of `bindings`, which
    may change any result.
    """
    may_be_overridden = compat.may_override_modules() or nn.Module.__call__ is not compat.MODULE_CALL
    required = may_be_overridden and _is_call_overridden()
    for owner, name, value in bindings:  # inlines `check_bindings`
        if getattr(owner, name, None) is not value:
            required = True
    return repeat_decision("eager_fallback", required, bindings) if checkpoint_state.is_active else required


@repeat_when_compiled
def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs anything besides its class's forward.

    Dynamo guards the read of `forward` against a later assignment, but not the test of `__dict__`.
    """
    state = module.__dict__
    is_hooked = bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or (getattr(module, "forward", None) is not None and "forward" in state)
        or type(module).__call__ is not nn.Module.__call__
        or compat.has_global_module_hooks()
    )
    return repeat_decision("has_hooks", is_hooked, module) if checkpoint_state.is_active else is_hooked


def is_unhooked(module: Any, cls: type[nn.Module]) -> bool:
    """Whether `module` is exactly a `cls`, and nothing hooks, replaces or overrides its call."""
    return (
        type(module) is cls
        and not has_hooks(module)
        and check_bindings(MODULE_BINDINGS.get(cls, ()))
        and not requires_eager_fallback()
    )


def is_original_activation(name: str) -> bool:
    """Whether the functions that compute the activation `name` are still PyTorch's originals."""
    return check_bindings(ACTIVATION_BINDINGS[name])


def is_base_tensor(value: object) -> bool:
    """Whether `value` is a dense floating-point tensor, and no subclass such as DTensor."""
    return (
        type(value) in compat.BASE_TENSOR_TYPES
        and isinstance(value, Tensor)
        and value.dtype in checks.FLOAT_DTYPES
        and value.layout == torch.strided
        and not value.is_nested
    )


def get_linear_parameters(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of `module` if calling it is just `F.linear` on them, else None."""
    if not is_unhooked(module, nn.Linear):
        return None
    weight, bias = module.weight, module.bias
    if is_base_tensor(weight) and (bias is None or is_base_tensor(bias)):
        return weight, bias
    return None


def _collect_when_compiled(modules: Sequence[Any]) -> list[Any] | None:
    are_unhooked = all(is_unhooked(module, nn.Linear) for module in modules)
    return [tensor for module in modules for tensor in (module.weight, module.bias)] if are_unhooked else None


@compat.trace_as(_collect_when_compiled)
def collect_linear_parameters(modules: Sequence[Any]) -> list[Any] | None:
    """The weight and the bias of each module in turn, if all are unhooked `nn.Linear`s.

    This inlines `is_unhooked` for a feed-forward's warm path. The caller checks `requires_eager_fallback`,
    and the op validates the tensors.
    """
    linear = nn.Linear
    are_all_hooked = (
        linear.forward is not _LINEAR_FORWARD
        or F.linear is not _LINEAR
        or linear.__call__ is not nn.Module.__call__
        or compat.has_global_module_hooks()
    )
    in_checkpoint = checkpoint_state.is_active
    tensors: list[Any] = []
    for module in modules:
        if type(module) is not linear:
            return None
        state = module.__dict__
        is_hooked = bool(
            are_all_hooked
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or (getattr(module, "forward", None) is not None and "forward" in state)
        )
        if repeat_decision("is_linear_hooked", is_hooked, module) if in_checkpoint else is_hooked:
            return None
        parameters = state["_parameters"]
        if "weight" in parameters and "bias" in parameters and "weight" not in state and "bias" not in state:
            tensors += (parameters["weight"], parameters["bias"])
        else:  # FSDP and DataParallel replace the parameters with tensor attributes.
            tensors += (module.weight, module.bias)
    return tensors


def get_dropout_p(dropout: Any) -> float | None:
    """The drop probability of `dropout` in its current mode, or None if it has to be called."""
    if is_unhooked(dropout, nn.Dropout):
        return float(dropout.p) if dropout.training else 0.0
    return 0.0 if is_unhooked(dropout, nn.Identity) else None


def is_training_call(module: nn.Module, x: Tensor | None, is_grad_enabled: bool) -> bool:
    """Whether autograd records a call of `module` on `x`, or a child applies dropout.

    A reentrant checkpoint's forward pass requires no gradient, but selects the path for its replay. Under
    `torch.compile` it cannot be recognised, and must still draw the mask that its replay will.
    """
    if (x is not None and x.requires_grad) if is_grad_enabled else checkpoint_state.is_active:
        return True
    for child in module._modules.values():
        if child is None:
            continue
        state = child.__dict__
        if type(child) is nn.Dropout and state["training"] and state["p"] > 0:
            return True
        if is_grad_enabled:
            for parameter in state["_parameters"].values():
                if parameter is not None and parameter.requires_grad:
                    return True
        if state["_modules"] and is_training_call(child, None, is_grad_enabled):
            return True
    return False


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which an op would receive `tensor`."""
    cast = hardware.get_autocast_dtype(tensor.device)
    return tensor.dtype if cast is None or tensor.dtype == torch.float64 else cast


def has_same_device_dtype(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    """Whether `x` and `parameters` are on one device and, after any autocast, of one dtype."""
    device, dtype = x.device, get_compute_dtype(x)
    for parameter in parameters:
        if parameter is not None and (
            parameter.device != device
            or (parameter.dtype != x.dtype and get_compute_dtype(parameter) != dtype)
        ):
            return False
    return True
