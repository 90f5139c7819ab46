"""Generates a function of tensors as straight-line Python.

Its arguments, and the tensors that its lines create, are the local variables `t0`, `t1` and so on. Any other
tensor is a view of one of them, and costs nothing until a line needs it as an object. Every other value is a
default argument `c0`, `c1`, so that the source contains no value, and all lengths share one code object.
"""

import builtins
import functools
import re
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class CaptureError(Exception):
    """The captured code did something that generated code cannot repeat."""


_SCALAR_TYPES = frozenset((bool, int, float, str, type(None)))
_GLOBALS = {"torch": torch, "__builtins__": builtins}

type Expressions = tuple[str, str]  # for one value: with its tensors, and with their addresses instead


class _Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class LaunchCodegen:
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self._lines: list[str] = []
        self._constants: list[Any] = []
        self._num_variables = 0
        # By id, and weakly: a capture must not raise the peak memory.
        self._variables: dict[int, tuple[weakref.ref[Tensor], _Variable]] = {}
        self._arguments = [self.add_variable(tensor) for tensor in arguments]

    def add_line(self, line: str) -> None:
        self._lines.append(line)

    def add_variable(self, tensor: Tensor) -> str:
        """A new name, to which a line must assign `tensor`."""
        name = f"t{self._num_variables}"
        self._num_variables += 1
        variable = _Variable(name, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        self._variables[id(tensor)] = weakref.ref(tensor), variable
        return name

    def add_view(self, tensor: Tensor, base: Tensor) -> None:
        self._variables[id(tensor)] = weakref.ref(tensor), self._get_variable(base)

    def add_constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def format_tensor(self, tensor: Tensor) -> str:
        name, shape, strides, start = self._get_variable(tensor)
        layout, offset = (tensor.shape, tensor.stride()), tensor.storage_offset() - start
        if layout == (shape, strides) and not offset:
            return name
        offset_argument = f", {name}.storage_offset() + {self.add_constant(offset)}" if offset else ""
        return f"{name}.as_strided(*{self.add_constant(layout)}{offset_argument})"

    def format_address(self, tensor: Tensor) -> str:
        if not tensor.numel():  # what `data_ptr` returns, wherever the view starts
            return "0"
        variable = self._get_variable(tensor)
        offset = (tensor.storage_offset() - variable.offset) * tensor.itemsize
        return f"{variable.name}.data_ptr()" + (f" + {self.add_constant(offset)}" if offset else "")

    def format_value(self, value: Any) -> Expressions:
        """`value` may hold tensors in tuples and lists."""
        if type(value) not in _SCALAR_TYPES:
            if isinstance(value, Tensor):
                return self.format_tensor(value), self.format_address(value)
            if isinstance(value, (tuple, list)) and find_tensors(value):
                as_tensors, as_addresses = map(", ".join, zip(*map(self.format_value, value), strict=True))
                if isinstance(value, list):
                    return f"[{as_tensors}]", f"[{as_addresses}]"
                constructor = self.add_constant(type(value)) if hasattr(value, "_fields") else ""
                return f"{constructor}({as_tensors},)", f"({as_addresses},)"
        name = self.add_constant(value)
        return name, name

    def build_function(self, results: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        lines = *self._lines, f"return [{', '.join(map(self.format_tensor, results))}]"
        code = _compile_function(len(self._arguments), len(self._constants), lines)
        # Python compiles closure variables in quadratic time, and specialises a code object for one set of
        # globals. Default arguments have neither cost.
        return types.FunctionType(code, _GLOBALS, argdefs=tuple(self._constants))

    def _get_variable(self, tensor: Tensor) -> _Variable:
        reference, variable = self._variables.get(id(tensor), (None, None))
        if reference is None or variable is None or reference() is not tensor:
            raise CaptureError("it uses a tensor that derives from none of its arguments")
        return variable


def find_tensors(value: Any) -> list[Tensor]:
    if not isinstance(value, (tuple, list)):
        return [value] if isinstance(value, Tensor) else []
    return [tensor for item in value if type(item) not in _SCALAR_TYPES for tensor in find_tensors(item)]


def _insert_deletions(lines: Sequence[str]) -> list[str]:
    """Free each variable after its last use. A line may be a whole `if` statement."""
    last_use = {name: index for index, line in enumerate(lines) for name in re.findall(r"\bt\d+\b", line)}
    dead: list[list[str]] = [[] for _ in lines]
    for name, index in last_use.items():
        dead[index].append(name)
    result = []
    for index, line in enumerate(lines):
        result += line.split("\n")
        if index < len(lines) - 1 and dead[index]:
            result.append(f"del {', '.join(dead[index])}")
    return result


@functools.lru_cache(maxsize=512)
def _compile_function(num_arguments: int, num_constants: int, lines: tuple[str, ...]) -> types.CodeType:
    parameters = [*map("t{}".format, range(num_arguments)), *map("c{}".format, range(num_constants))]
    source = "\n    ".join([f"def replay({', '.join(parameters)}):", *_insert_deletions(lines)])
    namespace: dict[str, Any] = {}
    exec(compile(source, "<sublayers plan>", "exec"), namespace)
    return namespace["replay"].__code__
