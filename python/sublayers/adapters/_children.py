"""Per-call checks of a replaced module's input and of its activation."""

from typing import Any

from torch import Tensor, nn

from .._runtime.autograd.checkpointing import repeat_decision
from ..nn._bypass import is_base_tensor, requires_eager_fallback
from ._hook_allowlist import runs_only_forward
from .tracing.activations import get_activation_name


def get_single_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The argument of a `forward(x)`, if it satisfies `is_base_tensor`."""
    if len(args) + len(kwargs) != 1:
        return None
    x = args[0] if args else kwargs.get("x")
    return x if is_base_tensor(x) else None


def get_fusable_activation(activation: object) -> str | None:
    """The ops' name for `activation`, or None if it has to be called."""
    name = None if requires_eager_fallback() else get_activation_name(activation)
    if name is not None and isinstance(activation, nn.Module) and not runs_only_forward(activation, name):
        name = None
    return repeat_decision("fusable_activation", name, activation)
