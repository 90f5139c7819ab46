"""The replacement for one third-party attention class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...._runtime.autograd.checkpointing import is_fused_replay
from ....nn._bindings import ATTENTION_BINDINGS, check_bindings
from .hooks import has_unknown_global_hook, has_unknown_hook, has_unknown_hook_in_subtree

PADDING_ONLY = "padding mask in linear memory"


@dataclass(frozen=True)
class AttentionAdapter:
    """A `Replacement` for one class.

    Attributes:
        compute: Takes the arguments of the class's forward, and may return NotImplemented.
        get_unsupported_reason: Why no call can be fused in the module's current state, or None.
        exposes_weights: Whether the original returns or stores the attention weights unconditionally.
        altered_children: The children that `compute` calls with other arguments than the original does.
    """

    compute: Callable[..., Any]
    get_unsupported_reason: Callable[[Any], str | None] = lambda _: None
    detail: str = "relative attention"
    exposes_weights: Callable[[Any], bool] | None = None
    altered_children: tuple[str, ...] = ()

    def find_hook_conflict(self, module: nn.Module) -> str | None:
        """Describe a hook that could distinguish `compute` from the original forward, or return None."""
        exposes_weights = self.exposes_weights is not None and self.exposes_weights(module)
        if (exposes_weights or self.altered_children) and has_unknown_global_hook():
            return "all modules have a hook"
        if exposes_weights and has_unknown_hook(module):
            return "it has a hook, which may read the attention weights"
        for name in self.altered_children:
            if has_unknown_hook_in_subtree(module._modules.get(name)):
                return f"its {name} has a hook"
        return None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        reason = self.get_unsupported_reason(module) or self.find_hook_conflict(module)
        if (reason or not check_bindings(ATTENTION_BINDINGS)) and not is_fused_replay():
            return NotImplemented
        return self.compute(module, *args, **kwargs)

    def describe(self, module: nn.Module, /) -> str:
        for owner, name, function in ATTENTION_BINDINGS:
            if getattr(owner, name) is not function:
                return f"nothing is fused while PyTorch's {name} is replaced"
        conflict = self.find_hook_conflict(module)
        return self.detail if conflict is None else f"nothing is fused while {conflict}"


@dataclass(frozen=True)
class LayerAdapter(AttentionAdapter):
    """For a module that is fused only if its encoder passes a `MaskSpec`: see `GuardedAttention`."""

    detail: str = "relative attention, when its encoder is fused"

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented
