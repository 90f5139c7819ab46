"""The replacement for an encoder whose masks and biases are quadratic in the sequence length.

It runs the original forward with those steps disabled, and passes linear-size equivalents to the layers.
Only patched layers accept these, and no hook may see them, so each call first checks every submodule on
their path.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import nn

from ...._runtime.autograd.checkpointing import is_fused_replay
from ..._matcher import UnsupportedError
from ...fingerprints.verification import VerifiedClass, verify_class
from .adapter import AttentionAdapter
from .hooks import has_unknown_global_hook, has_unknown_hook
from .packing import Packing

# The children in which FSDP1, `checkpoint_wrapper` and `torch.compile` store the module that they wrap.
_WRAPPED_CHILD_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class Submodule(NamedTuple):
    """The modules at `path` (`*` matches every child), their class, and their adapter if they are patched."""

    path: str
    class_name: str
    adapter: AttentionAdapter | None = None


class PackableCall(NamedTuple):
    """One call of an encoder that supports `unpad=True`, before its mask is read.

    Attributes:
        tokens: Its IDs or embeddings, `[B, L, ...]`.
        is_supported: Whether the fused layers support `tokens` and all arguments other than `mask`.
        prepare_padded: Returns NotImplemented, or a function that makes the call on padded tokens.
        run_packed: Makes the call on packed tokens, and returns its output in the padded layout.
    """

    tokens: Any
    mask: Any
    is_supported: bool
    prepare_padded: Callable[[], Any]
    run_packed: Callable[[Packing], Any]


@dataclass(frozen=True)
class EncoderAdapter(AttentionAdapter):
    """Its `compute` has no side effects: it returns NotImplemented, or a function that makes the call.

    If it returns a `PackableCall` instead, `packed_children` names the children that take packed tokens.
    """

    detail: str = "masks and positions in linear memory"
    submodules: Iterable[Submodule] | Callable[[Any], Iterable[Submodule]] = field(kw_only=True)
    packed_children: tuple[str, ...] = ()
    verified_specs: tuple[tuple[Submodule, VerifiedClass], ...] = ()

    def bind_module(self, module: nn.Module) -> Self:
        """Return this adapter bound to `module`. Raises if one of its submodules is unsupported."""
        verified_specs = []
        for spec in self.submodules(module) if callable(self.submodules) else self.submodules:
            verified = None
            for child in find_submodules(module, spec.path):
                verified = verify_class(child, spec.class_name) if child is not None else None
                if verified is None:
                    raise UnsupportedError(f"its {spec.path}, {type(child).__name__}, is not supported")
                if spec.adapter is not None and (reason := spec.adapter.get_unsupported_reason(child)):
                    raise UnsupportedError(f"in its {spec.path}, {reason}")
            if verified is None:
                raise UnsupportedError("it has no layers")
            verified_specs.append((spec, verified))
        return replace(self, verified_specs=tuple(verified_specs))

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = AttentionAdapter.run(self, module, *args, **kwargs)
        if isinstance(call, PackableCall):
            call = call.prepare_padded() if call.is_supported else NotImplemented
        is_eligible = call is not NotImplemented and (is_fused_replay() or not self.find_conflict(module))
        return call() if is_eligible else NotImplemented

    def describe(self, module: nn.Module, /) -> str:
        reason = self.find_conflict(module, needs_patch=False)  # `patch` visits the layers later.
        return f"nothing is fused while {reason}" if reason else AttentionAdapter.describe(self, module)

    def find_conflict(self, module: nn.Module, *, needs_patch: bool = True) -> str | None:
        if has_unknown_global_hook():
            return "all modules have a hook"
        for spec, verified in self.verified_specs:
            for wrapped in _find_wrapped(module, spec.path):
                child = unwrap_layer(wrapped)
                if not verified.check_guard(child) or _is_layer_or_wrapper_hooked(wrapped):
                    return f"its {spec.path} is replaced or has a hook"
                if (adapter := spec.adapter) is None:
                    continue
                if needs_patch and getattr(child, "_sublayers_patch", None) is None:
                    return f"its {spec.path} is not patched"
                if reason := adapter.get_unsupported_reason(child) or adapter.find_hook_conflict(child):
                    return f"in its {spec.path}, {reason}"
        return None


class Proxy:
    """A proxy that is passed as `self` to a method of `base`, with some attributes overridden."""

    def __init__(self, base: Any, **overrides: Any) -> None:
        self._base, self._overrides = base, overrides

    def __getattr__(self, name: str) -> Any:
        return self._overrides[name] if name in self._overrides else getattr(self._base, name)


def make_maskless_config(config: Any) -> Proxy:
    """transformers builds no mask for an unregistered attention implementation."""
    return Proxy(config, _attn_implementation="sublayers")


def override_kwargs(layer: Any, **overrides: Any) -> Callable[..., Any]:
    """Wrap `layer` so that `overrides` take precedence over the caller's keyword arguments."""
    return lambda *args, **kwargs: layer(*args, **{**kwargs, **overrides})


def find_submodules(module: nn.Module, path: str) -> list[Any]:
    """The modules at `path`, with None for each that is missing."""
    return [unwrap_layer(child) for child in _find_wrapped(module, path)]


def _find_wrapped(module: nn.Module, path: str) -> list[Any]:
    matches: list[Any] = [module]
    for name in path.split("."):
        children: list[Any] = []
        for parent in map(unwrap_layer, matches):
            modules: Mapping[str, Any] = {} if parent is None else parent._modules
            children += modules.values() if name == "*" else [modules.get(name)]
        matches = children
    return matches


def unwrap_layer(layer: Any) -> Any:
    """The layer inside any wrappers that forward their arguments unchanged."""
    inner = None if layer is None else get_wrapped_child(layer)
    return layer if inner is None else unwrap_layer(inner)


def get_wrapped_child(module: nn.Module) -> nn.Module | None:
    """The module to which a wrapper forwards its arguments unchanged. None if `module` is no wrapper."""
    for name in _WRAPPED_CHILD_NAMES:
        if name in module._modules:
            return module._modules[name]
    return None


def _is_layer_or_wrapper_hooked(layer: nn.Module) -> bool:
    inner = get_wrapped_child(layer)
    return has_unknown_hook(layer) or (inner is not None and _is_layer_or_wrapper_hooked(inner))
