"""Guards: the assumptions of a traced forward, which each call checks.

A path names an attribute of the patched module, with dots: "config.limit" or "net.0.proj".
"""

import dis
import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from .._hook_allowlist import runs_only_forward
from .._matcher import UnsupportedError, get_original_forward, has_instance_override

_ANY = object()


def get_by_path(module: nn.Module, path: str, default: object = None) -> Any:
    """The attribute at `path`, without the cost of `Module.__getattr__` for children."""
    value: Any = module
    for name in path.split(".") if path else ():
        if isinstance(value, nn.Module) and name in value._modules and name not in value.__dict__:
            value = value._modules[name]
        else:
            value = getattr(value, name, default)
    return value


@dataclass(frozen=True)
class AttributeGuard:
    """An attribute that the forward read, and its value then."""

    path: str
    value: object

    def check_guard(self, module: nn.Module) -> bool:
        current = get_by_path(module, self.path, _ANY)
        return type(current) is type(self.value) and current == self.value


@dataclass(frozen=True)
class MethodGuard:
    """A method of the module at `path` that the forward called."""

    path: str
    name: str
    function: FunctionType

    def check_guard(self, module: nn.Module) -> bool:
        owner = get_by_path(module, self.path)
        function = getattr(type(owner), self.name, None)
        return function is self.function and not has_instance_override(owner, self.name)


@dataclass(frozen=True)
class InlinedChildGuard:
    """A child whose forward was inlined into its parent's trace, and is therefore not called."""

    path: str
    forward: FunctionType

    def check_guard(self, module: nn.Module) -> bool:
        child = get_by_path(module, self.path)
        return (
            isinstance(child, nn.Module)
            and not isinstance(child, ScriptModule)
            and get_original_forward(child) is self.forward
            and runs_only_forward(child)
        )


@dataclass(frozen=True)
class ContainerGuard:
    """The names in a `ModuleList` or `Sequential` that the forward iterated over."""

    path: str
    names: tuple[str, ...]

    def check_guard(self, module: nn.Module) -> bool:
        container = get_by_path(module, self.path)
        return isinstance(container, nn.Module) and tuple(container._modules.keys()) == self.names


Guard = AttributeGuard | MethodGuard | InlinedChildGuard | ContainerGuard


@dataclass(frozen=True)
class Signature:
    """Which calls of a forward mean the same as a call with its first argument alone.

    Attributes:
        positional: The names of the positional parameters, the input first.
        defaults: For each optional parameter its default, or `_ANY` if the forward ignores it.
        ignores_keywords: Whether it has a `**kwargs` that it never reads.
    """

    positional: tuple[str, ...]
    defaults: dict[str, object]
    ignores_keywords: bool

    @staticmethod
    def from_function(forward: FunctionType) -> "Signature":
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        positional = tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY)
        if not positional or any(p.default is p.empty for p in named[1:]):
            raise UnsupportedError("its forward needs other arguments than one tensor")
        used: set[str] = set()
        for instruction in dis.get_instructions(forward):
            if instruction.opcode in (*dis.haslocal, *dis.hasfree):
                names = instruction.argval  # From Python 3.13, one instruction may load two.
                used.update(names if isinstance(names, tuple) else (names,))
        return Signature(
            positional,
            {p.name: p.default if p.name in used else _ANY for p in named[1:]},
            any(p.kind is p.VAR_KEYWORD and p.name not in used for p in parameters),
        )

    def get_single_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The input of such a call, or None."""
        arguments = dict(zip(self.positional, args, strict=False))
        arguments.update(kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return None
        x = arguments.pop(self.positional[0], None)
        for name, value in arguments.items():
            if name not in self.defaults:
                if not self.ignores_keywords:
                    return None
            elif self.defaults[name] is not _ANY and value is not self.defaults[name]:
                return None
        return x
