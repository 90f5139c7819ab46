"""What one of peft's LoRA layers would compute if it were called now. peft is not imported."""

from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.compat import BASE_TENSOR_TYPES
from ._bindings import get_qualified_name
from ._bypass import collect_linear_parameters, get_dropout_p, has_hooks

# Each is `base_layer(x) + scaling * lora_B(lora_A(dropout(x)))`, unless the adapter has a variant.
# The layer for torchao inherits the first.
_FORWARDS = (
    "peft.tuners.lora.layer.Linear.forward",
    "peft.tuners.lora.bnb.Linear4bit.forward",
    "peft.tuners.lora.bnb.Linear8bitLt.forward",
)


class Projection(NamedTuple):
    """`base(x) + scaling * dropout(x) a^T b^T`, or without `a` just `base(x)`."""

    base: Any
    a: Tensor | None = None
    b: Tensor | None = None
    scaling: float = 1.0
    dropout_p: float = 0.0
    lora_layer: Any = None  # peft's layer around `base`, if that has been unwrapped


def unwrap_lora(layer: Any) -> Projection:
    """Split a standard LoRA layer into base and adapter. Any other layer is returned as the base."""
    opaque = Projection(layer)
    if get_qualified_name(getattr(type(layer), "forward", None)) not in _FORWARDS or has_hooks(layer):
        return opaque
    children, variants = layer._modules, layer.__dict__.get("lora_variant")
    disabled, merged = layer.disable_adapters, layer.merged
    if variants is None or (disabled and merged):  # Called, it would undo the merge.
        return opaque
    names = [name for name in layer.active_adapters if name in children["lora_A"]._modules]
    if disabled or merged or not names:
        return Projection(children["base_layer"], lora_layer=layer)

    name = names[0]
    if len(names) > 1 or name in variants:
        return opaque
    weights = collect_linear_parameters([children[key]._modules[name] for key in ("lora_A", "lora_B")])
    dropout_p, scaling = get_dropout_p(children["lora_dropout"]._modules[name]), layer.scaling[name]
    is_scalar_tensor = type(scaling) in BASE_TENSOR_TYPES and scaling.ndim == 0
    if weights is None or dropout_p is None or not (is_scalar_tensor or isinstance(scaling, int | float)):
        return opaque
    a, a_bias, b, b_bias = weights
    has_bias = a_bias is not None or b_bias is not None
    if has_bias or type(a) not in BASE_TENSOR_TYPES or type(b) not in BASE_TENSOR_TYPES:
        return opaque
    if is_scalar_tensor:  # peft's hotswapping changes it in place, and reading it would synchronise the GPU.
        b, scaling = b * scaling, 1.0
    return Projection(children["base_layer"], a, b, scaling, dropout_p, layer)
