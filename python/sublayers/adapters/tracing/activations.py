"""Maps a third-party activation module or function to the ops' name for it."""

import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from ..._runtime.compat import NN_BUILTINS_MODULE
from ...nn._bindings import get_qualified_name
from ...nn._bypass import is_original_activation

_GELU_BY_APPROXIMATION = {"none": "gelu", "tanh": "gelu_tanh"}
_GELU_FUNCTION = f"{NN_BUILTINS_MODULE}.gelu"
_GELU_MODULE = "torch.nn.modules.activation.GELU.forward"
# Keyed by qualified name, so that no library is imported, and so that neither a subclass
# that overrides forward nor a wrapper is mistaken for the original.
_NAMES = {
    "torch.nn.functional.silu": "silu",
    _GELU_FUNCTION: "gelu",
    "torch.nn.functional.relu": "relu",
    "torch.relu": "relu",
    "torch.nn.functional.sigmoid": "sigmoid",
    "torch.sigmoid": "sigmoid",
    "torch.nn.modules.activation.SiLU.forward": "silu",
    "torch.nn.modules.activation.ReLU.forward": "relu",
    "torch.nn.modules.activation.Sigmoid.forward": "sigmoid",
    "torch.nn.modules.linear.Identity.forward": "identity",
    "transformers.activations.SiLUActivation.forward": "silu",
    "transformers.activations.NewGELUActivation.forward": "gelu_tanh",
    "transformers.activations.FastGELUActivation.forward": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation.forward": "gelu_tanh",
    "transformers.activations.QuickGELUActivation.forward": "quick_gelu",
    "transformers.activations.ReLUSquaredActivation.forward": "relu2",
    "transformers.activations.LinearActivation.forward": "identity",
    "transformers.activations.GELUActivation._gelu_python": "gelu",
    "transformers.activations.GELUTanh._gelu_tanh_python": "gelu_tanh",
    "timm.layers.activations.Swish.forward": "silu",
    "timm.layers.activations.Sigmoid.forward": "sigmoid",
    "timm.layers.activations.GELU.forward": "gelu",
    "timm.layers.activations.GELUTanh.forward": "gelu_tanh",
    "timm.layers.activations.QuickGELU.forward": "quick_gelu",
    "diffusers.models.activations.FP32SiLU.forward": "silu",  # The kernels compute in float32 too.
}
# These only call `self.act`.
_DELEGATES = ("transformers.activations.GELUActivation.forward", "transformers.activations.GELUTanh.forward")


def get_activation_name(activation: object) -> str | None:
    """The ops' name for what `activation` computes now, or None if unsupported. Ignores hooks."""
    name = _lookup_name(activation)
    return name if name is not None and is_original_activation(name) else None


@dataclass(frozen=True)
class ActivationGuard:
    """Any module with this `forward`, and with `value` in its `attribute`, computes `name`."""

    name: str
    forward: object
    attribute: str
    value: object

    @staticmethod
    def from_module(activation: Any) -> "ActivationGuard | None":
        name = get_activation_name(activation)
        if name is None or not isinstance(activation, nn.Module):
            return None
        forward = type(activation).forward
        attribute = "approximate" if get_qualified_name(forward) == _GELU_MODULE else "act"
        value = vars(activation).get(attribute)
        if isinstance(value, MethodType) or (value is None and get_qualified_name(forward) not in _NAMES):
            return None
        return ActivationGuard(name, forward, attribute, value)


def _lookup_name(activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        # A TorchScript class has no forward.
        forward = get_qualified_name(getattr(type(activation), "forward", None))
        if forward == _GELU_MODULE:
            return _GELU_BY_APPROXIMATION.get(str(activation.approximate))
        if forward in _DELEGATES:
            return None if isinstance(activation.act, nn.Module) else _lookup_name(activation.act)
        return _NAMES.get(forward)
    if isinstance(activation, functools.partial):
        if get_qualified_name(activation.func) == _GELU_FUNCTION and not activation.args:
            return _GELU_BY_APPROXIMATION.get(activation.keywords.get("approximate", "none"))
        return None
    function = activation.__func__ if isinstance(activation, MethodType) else activation
    return _NAMES.get(get_qualified_name(function))
