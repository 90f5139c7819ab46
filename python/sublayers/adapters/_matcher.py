"""The protocols of an adapter, and class introspection. `_registry.py` lists the matchers."""

import inspect
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from .._runtime import checks

# Attributes of a patched class.
ORIGINAL_CLASS_ATTR = "_sublayers_original"
FUSED_FORWARD_ATTR = "_sublayers_forward"


def get_unparametrized_class(module: nn.Module) -> type[nn.Module]:
    """The class of `module`, beneath the one that `torch.nn.utils.parametrize` derives for it alone."""
    cls = type(module)
    return cls.__bases__[0] if cls.__module__ == "torch.nn.utils.parametrize" else cls


def get_original_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` has when it is neither patched nor parametrised."""
    cls = get_unparametrized_class(module)
    return getattr(cls, ORIGINAL_CLASS_ATTR, cls)


def get_original_forward(module: nn.Module) -> Any:
    """The forward that the class of `module` has, or would have if it were not patched."""
    cls = type(module)
    is_fused = cls.forward is getattr(cls, FUSED_FORWARD_ATTR, None)
    return (getattr(cls, ORIGINAL_CLASS_ATTR) if is_fused else cls).forward


def has_instance_override(module: nn.Module, name: str) -> bool:
    """Whether the instance has an attribute `name` that shadows a method of its class."""
    getattr(module, name, None)  # Dynamo guards this read against a later assignment, but not the test below.
    return name in module.__dict__


def is_same_forward(a: object, b: object) -> bool:
    """A method that wrapt decorates, as NeMo's are, is a new object each time that it is read."""
    return a is b or getattr(a, "_self_parent", a) is getattr(b, "_self_parent", b)


def get_forward_owner(cls: type[nn.Module]) -> type:
    """The base class of `cls` that defines its forward.

    FSDP swaps a module's class for a subclass, whose forward another library may wrap.
    """
    forwards = {
        base: inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)
    }
    used = next(iter(forwards.values()))
    return [base for base, forward in forwards.items() if forward is used][-1]


def get_forward_owner_name(cls: type[nn.Module]) -> str:
    """The qualified name of `get_forward_owner(cls)`."""
    owner = get_forward_owner(cls)
    return f"{owner.__module__}.{owner.__qualname__}"


class UnsupportedError(Exception):
    """A module cannot be patched. The message is the reason that the report shows."""


@dataclass(frozen=True)
class Options:
    """The keywords of `patch`. Pickles store them by name, so a new one needs a default."""

    recompute: bool = False
    chunk_tokens: int | None = None
    unpad: bool = False
    precision: str | None = None

    def __post_init__(self) -> None:
        checks.check_bool("recompute", self.recompute)
        checks.check_chunk_tokens(self.chunk_tokens)
        checks.check_bool("unpad", self.unpad)
        checks.check_precision(self.precision)


class Replacement(Protocol):
    """Replaces one module's forward.

    It stores names and constants, never a module or a tensor: copies and replicas share it.
    """

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the forward, or return NotImplemented to fall back to the original.

        Fall back before calling any child, or that child runs twice.
        """

    def describe(self, module: nn.Module, /) -> str:
        """Describe briefly what a call would fuse in the module's current state."""


class Matcher(Protocol):
    """Matches the modules that compute one kind of layer."""

    def __call__(self, module: nn.Module, cls: type[nn.Module], options: Options, /) -> Replacement | None:
        """Match `module`, whose unpatched class is `cls`, without changing it.

        Return None for an unrelated module. Raise UnsupportedError for one that a user might
        expect to see patched.
        """
