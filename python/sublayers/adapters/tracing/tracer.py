"""Trace a module's forward symbolically.

The forward runs with proxies for `self` and for its globals, so it has no side effects and no untracked
inputs: operations on its input become a torch.fx graph, each attribute, global and helper that it uses
becomes a guard, both branches of each data-dependent condition are traced, and anything else raises
UnsupportedError. `torch.fx.symbolic_trace` is unsuitable: it specialises on attributes without
guards, runs side effects on the real module and patches `nn.Module` for every thread meanwhile.
"""

import dis
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from ..._runtime.compat import NN_BUILTINS_MODULE, TENSOR_METHODS_MODULE
from ...nn._bindings import Binding, get_qualified_name
from .._liger import get_liger_formula
from .._matcher import UnsupportedError, get_original_class
from .guards import AttributeGuard, ContainerGuard, Guard, InlinedChildGuard, MethodGuard, Signature

_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype)
_NAMESPACES = (torch, nn, nn.functional)
_OP_MODULES = ("torch", "torch.functional", "torch.nn.functional", NN_BUILTINS_MODULE)
_BUILTINS = {"len": len, "range": range, "enumerate": enumerate, "zip": zip, "float": float}
_MAX_CONDITIONS = 4
_MAX_NODES = 64
# Instructions whose effect a proxy would discard or not observe.
_UNTRACEABLE_OPCODES = {
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "assigns to a global",
    "STORE_DEREF": "assigns to an enclosed variable",
    "STORE_SUBSCR": "assigns to an item",
    "STORE_SLICE": "assigns to an item",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a try or with block",
    "FORMAT_VALUE": "formats a string",
    "FORMAT_SIMPLE": "formats a string",
    "FORMAT_WITH_SPEC": "formats a string",
}
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")  # Python 3.15 loads None and bools with the second.


@dataclass
class Branch:
    """One path through a forward, taken when each node in `conditions` has that truth value."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    conditions: dict[fx.Node, bool] = field(default_factory=dict)


@dataclass
class Trace:
    """Every branch of a forward, which is all that it does while `guards` and `bindings` hold."""

    signature: Signature
    branches: list[Branch] = field(default_factory=list)
    guards: dict[Guard, None] = field(default_factory=dict)
    bindings: dict[tuple[int, str], Binding] = field(default_factory=dict)


def trace_forward(module: nn.Module, should_inline: Callable[[nn.Module], bool]) -> Trace:
    """The unpatched forward of `module`, as the module is now, on one tensor.

    Methods and Python functions are inlined, and so are the children that `should_inline` accepts. A call
    of any other child, or of a function stored in an attribute, is a `call_module` node.
    """
    forward = _get_forward(module)
    trace = Trace(Signature.from_function(forward))
    pending: list[list[bool]] = [[]]
    while pending:
        forced = pending.pop()
        branch = _Tracer(trace, forced, should_inline).run(forward, module)
        conditions = list(branch.conditions.values())
        pending += [[*conditions[:i], True] for i in range(len(forced), len(conditions))]
        trace.branches.append(branch)
    return trace


def _raise_unsupported(reason: str) -> NoReturn:
    raise UnsupportedError(f"its forward {reason}")


def _get_forward(module: nn.Module) -> FunctionType:
    forward = inspect.getattr_static(get_original_class(module), "forward")
    if not isinstance(forward, FunctionType) or hasattr(forward, "__wrapped__"):
        _raise_unsupported("is decorated, or is not a Python function")
    return forward


@functools.lru_cache(maxsize=1024)
def _find_untraceable_code(code: CodeType) -> str | None:
    if any(inspect.iscode(constant) for constant in code.co_consts):
        return "defines an inner function or a comprehension"
    for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _UNTRACEABLE_OPCODES:
            return _UNTRACEABLE_OPCODES[instruction.opname]
        # `is` cannot be overloaded, so `x.dtype is torch.half` would silently be false.
        if instruction.opname == "IS_OP" and previous.opname not in _CONSTANT_LOADS:
            return "compares objects by identity"
        if instruction.opname == "IS_OP" and type(previous.argval) is bool and "training" in code.co_names:
            return "depends on the training mode"
    return None


class _TensorProxy(fx.Proxy):
    """A tensor, or something read from one."""

    __hash__ = None  # type: ignore[assignment]  # Or `x.dtype in {...}` would silently be false.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = getattr(Tensor, name, None)
        if callable(method):
            if not (
                isinstance(method, MethodDescriptorType)
                or get_qualified_name(method).startswith(TENSOR_METHODS_MODULE)
            ):
                _raise_unsupported(f"uses Tensor.{name}, which has been replaced")
            assert isinstance(self.tracer, _Tracer)
            self.tracer.record_binding(Tensor, name)
            return super().__getattr__(name)
        # torch.fx is lazy here, and would leave no trace of `x.grad_fn is None`.
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    # torch.fx would record `x += y` as a sum, which has another dtype and leaves `x` as it was.
    def __iadd__(self, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})

    def __imul__(self, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", operator.imul, (self, other), {})


def _make_proxy(
    label: str, read: Callable[[str], Any] | None, call: Callable[..., Any], **dunders: Any
) -> Any:
    """An object that can only have its attributes read, be called, and run `dunders`."""

    def reject_use(*_: object) -> NoReturn:
        _raise_unsupported(f"depends on {label}")

    methods = {
        "__getattribute__": (lambda _, name: read(name)) if read else reject_use,
        "__call__": staticmethod(call),
        "__bool__": reject_use,
        "__eq__": reject_use,
    }
    return type(label, (), methods | {name: staticmethod(method) for name, method in dunders.items()})()


class _Scope(dict[str, Any]):
    """Globals that are looked up when they are read, so that a branch not taken may name anything."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


class _Globals:
    """The globals of a function that no imported module owns, as attributes."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Runs a forward once. Branch conditions get the `forced` values in order, and then False."""

    def __init__(self, trace: Trace, forced: list[bool], should_inline: Callable[[nn.Module], bool]) -> None:
        self._branch = Branch()
        super().__init__(self._branch.graph)
        self._trace = trace
        self._forced = forced
        self._should_inline = should_inline
        self._unused: set[str] = set()

    def run(self, forward: FunctionType, module: nn.Module) -> Branch:
        try:
            x = self.create_proxy("placeholder", "x", (), {})
            output = self._inline_call(forward, self._wrap_attribute("", module), x)
            self.graph.output(self.create_arg(output))
        except Exception as error:  # Third-party code may use an operation that a proxy lacks.
            if any(self._branch.conditions.values()):
                raise UnsupportedError("its forward branches on its input") from error
            if isinstance(error, UnsupportedError):
                raise
            raise UnsupportedError("its forward could not be traced") from error
        if self._unused:  # Perhaps compared with None, which no AttributeGuard would record.
            _raise_unsupported(f"depends on self.{min(self._unused)}")
        return self._branch

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if len(self.graph.nodes) > _MAX_NODES:
            _raise_unsupported("is too long to trace")
        return _TensorProxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        conditions = self._branch.conditions
        if obj.node not in conditions:
            if len(conditions) == _MAX_CONDITIONS:
                _raise_unsupported("branches on its input")
            conditions[obj.node] = len(conditions) < len(self._forced) and self._forced[len(conditions)]
        return conditions[obj.node]

    def create_arg(self, a: Any) -> Any:
        return "Tensor" if a is Tensor else super().create_arg(a)

    def record_binding(self, owner: object, name: str) -> Any:
        """`getattr(owner, name)`, recorded as a binding that must not change."""
        value = getattr(owner, name)
        self._trace.bindings[id(owner), name] = (owner, name, value)
        return value

    def _add_guard(self, guard: Guard) -> None:
        self._trace.guards[guard] = None

    def _inline_call(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Call a copy of `function` that can reach proxies and constants only."""
        code = function.__code__
        if (effect := _find_untraceable_code(code)) is not None:
            _raise_unsupported(effect)
        closure = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name == "__class__":
                _raise_unsupported("extends its parent class's")
            if type(cell.cell_contents) in _CONSTANT_TYPES:  # No guard would see it change.
                _raise_unsupported(f"depends on {name}")
            closure.append(CellType(self._wrap_value(name, cell.cell_contents)))
        scope = _Scope(functools.partial(self._wrap_global, function))
        copy = FunctionType(code, scope, closure=tuple(closure))
        copy.__defaults__ = tuple(self._wrap_value("a default", v) for v in function.__defaults__ or ())
        copy.__kwdefaults__ = {k: self._wrap_value(k, v) for k, v in (function.__kwdefaults__ or {}).items()}
        return copy(*args, **kwargs)

    def _wrap_global(self, function: FunctionType, name: str) -> Any:
        if name not in function.__globals__:
            if name == "isinstance":
                return self._wrap_op(name, isinstance)
            return _BUILTINS.get(name) or _raise_unsupported(f"depends on {name}")
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        owner = module if getattr(module, "__dict__", None) is function.__globals__ else _Globals(function)
        return self._wrap_value(name, self.record_binding(owner, name))

    def _wrap_value(self, label: str, value: Any) -> Any:
        """The proxy or constant for a global, a member of PyTorch or a default."""
        if value is Tensor or type(value) in _CONSTANT_TYPES:
            return value
        if isinstance(value, ModuleType) and value in _NAMESPACES:
            return _make_proxy(
                label,
                lambda name: self._wrap_value(f"{label}.{name}", self.record_binding(value, name)),
                _raise_unsupported,
            )
        if isinstance(value, type) and (formula := get_liger_formula(value)) is not None:
            self.record_binding(value, "forward")
            apply = functools.partial(formula, self._wrap_value("F", nn.functional))
            return _make_proxy(label, {"apply": apply}.__getitem__, _raise_unsupported)
        if get_qualified_name(value).rpartition(".")[0] in _OP_MODULES:
            return self._wrap_op(label, value)
        if isinstance(value, FunctionType) and not get_qualified_name(value).startswith("torch."):
            return _make_proxy(label, None, functools.partial(self._inline_call, value))
        _raise_unsupported(f"depends on {label}")

    def _wrap_op(self, label: str, function: Callable[..., Any]) -> Any:
        return _make_proxy(
            label, None, lambda *args, **kwargs: self.create_proxy("call_function", function, args, kwargs)
        )

    def _wrap_attribute(self, path: str, value: Any) -> Any:
        """The proxy or constant for the module, or for its attribute at `path`."""
        if type(value) in _CONSTANT_TYPES:
            self._add_guard(AttributeGuard(path, value))
            return value
        if isinstance(value, Tensor):
            return self.create_proxy("get_attr", path, (), {})
        if path:
            self._unused.add(path)
        as_list = {}
        if isinstance(value, nn.ModuleList | nn.Sequential):
            as_list = {
                "__iter__": lambda: iter(self._wrap_children(path, value, slice(None))),
                "__len__": lambda: len(self._get_child_names(path, value)),
                "__getitem__": lambda index: self._wrap_children(path, value, index),
            }
        return _make_proxy(
            f"self.{path}" if path else "self",
            functools.partial(self._trace_read, path, value),
            functools.partial(self._trace_call, path, value),
            **as_list,
        )

    def _trace_read(self, path: str, owner: Any, name: str) -> Any:
        self._unused.discard(path)
        target = f"{path}.{name}" if path else name
        # The mode changes from call to call, and a quantised layer's weight may be anything.
        if name == "training" or (path and name == "weight"):
            return self.create_proxy("get_attr", target, (), {})
        if isinstance(owner, nn.Module) and name not in vars(owner):
            member = inspect.getattr_static(type(owner), name, None)
            if isinstance(member, property):  # Reading a parametrised tensor can change the module.
                _raise_unsupported(f"depends on self.{target}")
            if isinstance(member, FunctionType | staticmethod):
                return self._wrap_method(path, owner, name)
        return self._wrap_attribute(target, getattr(owner, name))

    def _wrap_method(self, path: str, owner: nn.Module, name: str) -> Any:
        function = getattr(type(owner), name)
        self._add_guard(MethodGuard(path, name, function))
        callee = self._wrap_value(f"self.{name}", function)
        if not isinstance(getattr(owner, name), MethodType):
            return callee
        return _make_proxy(f"self.{name}", None, functools.partial(callee, self._wrap_self(path, owner)))

    def _wrap_self(self, path: str, module: nn.Module) -> Any:
        proxy = self._wrap_attribute(path, module)
        self._unused.discard(path)
        return proxy

    def _trace_call(self, path: str, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._unused.discard(path)
        if not path or isinstance(callee, MethodType):
            _raise_unsupported(f"calls self.{path}" if path else "calls itself")
        if not isinstance(callee, nn.Module) or not self._should_inline(callee):
            return self.create_proxy("call_module", path, args, kwargs)
        forward = _get_forward(callee)
        self._add_guard(InlinedChildGuard(path, forward))
        return self._inline_call(forward, self._wrap_self(path, callee), *args, **kwargs)

    def _get_child_names(self, path: str, container: nn.Module) -> tuple[str, ...]:
        self._unused.discard(path)
        for method in ("__iter__", "__len__", "__getitem__"):
            function = inspect.unwrap(getattr(type(container), method))
            if not get_qualified_name(function).startswith("torch.nn."):
                _raise_unsupported(f"depends on {type(container).__name__}.{method}")
        names = tuple(container._modules)
        self._add_guard(ContainerGuard(path, names))
        return names

    def _wrap_children(self, path: str, container: nn.Module, index: int | slice) -> Any:
        selected = self._get_child_names(path, container)[index]
        if isinstance(selected, str):
            return self._trace_read(path, container, selected)
        return [self._trace_read(path, container, name) for name in selected]
