"""Match single operations in a traced graph, however their arguments were passed."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from ...nn._bindings import get_qualified_name
from .activations import get_activation_name

_ALIASES = {"self": "input", "tensor": "input", "split_size_or_sections": "split_size", "sections": "chunks"}
_SWISH_BY_SCALE = {1: "silu", 1.702: "quick_gelu"}  # x * sigmoid(scale * x)


def get_op_name(node: Any) -> str | None:
    """The name of the function, operator or method that `node` calls."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return None
    return node.target if isinstance(node.target, str) else get_qualified_name(node.target).rpartition(".")[2]


def match_call(node: Any, operations: tuple[str, ...], *names: str, **defaults: Any) -> list[Any] | None:
    """The values of `names` and then `defaults`, if `node` is one of `operations` and is given no other."""
    order = (*names, *defaults)
    if get_op_name(node) not in operations or len(node.args) > len(order):
        return None
    args = defaults | dict(zip(order, node.args, strict=False))
    args |= {_ALIASES.get(name, name): value for name, value in node.kwargs.items()}
    return [args[name] for name in order] if args.keys() == set(order) else None


def to_expression(value: Any) -> Any:
    """A size, a dtype or a branch condition as nested tuples, which compare by what is computed."""
    if isinstance(value, fx.Node) and value.op == "get_attr":
        return (value.target,)
    if get_op_name(value) not in ("getattr", "getitem", "size", "floordiv", "isinstance", "ne"):
        return value
    return (value.target, *map(to_expression, value.args), *value.kwargs.items())


def is_child_call(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1 and not node.kwargs


def match_mul(node: Any) -> list[Any] | None:
    return match_call(node, ("mul", "imul", "mul_", "multiply"), "input", "other")


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def match_scalar_op(node: Any, *operations: str) -> tuple[Any, float] | None:
    """The tensor and the constant that `node` combines by one of `operations`, which commute."""
    if args := match_call(node, operations, "input", "other"):
        for tensor, number in (args, args[::-1]):
            if is_number(number):
                return tensor, number
    return None


def match_clamp(node: Any) -> tuple[Any, Any, Any] | None:
    """The tensor that `node` clamps, and the two bounds."""
    if args := match_call(node, ("clamp_max",), "input", "max"):
        return args[0], None, args[1]
    args = match_call(node, ("clamp", "clip"), "input", min=None, max=None)
    return None if args is None else (args[0], args[1], args[2])


def match_activation(node: Any) -> tuple[str, Any] | None:
    """The ops' name for the activation that `node` computes by functions and methods, and its input."""
    if args := match_call(node, ("mul", "multiply"), "input", "other"):
        for x, other in (args, args[::-1]):
            name, inner = _match_activation_call(other) or (None, None)
            scaled = match_scalar_op(inner, "mul", "multiply") or (inner, 1)
            if name == "sigmoid" and scaled[0] is x and scaled[1] in _SWISH_BY_SCALE:
                return _SWISH_BY_SCALE[scaled[1]], x
    power = match_call(node, ("square", "pow"), "input", exponent=2)
    if power and is_number(power[1]) and power[1] == 2:
        name, inner = _match_activation_call(power[0]) or (None, None)
        return ("relu2", inner) if name == "relu" else None
    return _match_activation_call(node)


def _match_activation_call(node: Any) -> tuple[str, Any] | None:
    name = None
    if args := match_call(node, ("gelu",), "input", approximate="none"):
        name = get_activation_name(functools.partial(node.target, approximate=args[1]))
    elif args := match_call(node, ("silu", "relu", "sigmoid"), "input", inplace=False):
        name = node.target if node.op == "call_method" else get_activation_name(node.target)
    return (name, args[0]) if name and args else None


@dataclass(frozen=True)
class Split:
    """How a forward splits a tensor: by "chunk", "glu", "split" or "slice", at `size` or in the middle."""

    kind: str
    dim: int
    size: int | None = None

    def halves_last_axis(self, ndim: int, width: int) -> bool:
        return self.dim in (-1, ndim - 1) and width == 2 * (width // 2 if self.size is None else self.size)

    def apply(self, z: Tensor) -> tuple[Tensor, ...]:
        if self.kind in ("chunk", "glu"):
            return z.chunk(2, self.dim)
        size = z.size(self.dim) // 2 if self.size is None else self.size
        return z.split(size, self.dim)[:2] if self.kind == "split" else z.tensor_split([size], self.dim)


def match_half(node: Any) -> tuple[Any, Split, int] | None:
    """The tensor of which `node` is one of two chunks, how it was split, and the chunk's index."""
    args = match_call(node, ("getitem",), "input", "index")
    if args is None:
        return None
    source, index = args
    if isinstance(index, tuple):
        return _match_slice(source, index)
    if type(index) is not int or index not in (0, 1):
        return None
    if (args := match_call(source, ("chunk", "tensor_split"), "input", "chunks", dim=0)) and args[1] == 2:
        return (args[0], Split("chunk", args[2]), index) if type(args[2]) is int else None
    if args := match_call(source, ("split",), "input", "split_size", dim=0):
        z, size, dim = args
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        if is_pair and to_expression(size[0]) == to_expression(size[1]):
            size = size[0]
        return _match_split_at(z, "split", dim, size, index)
    return None


def _match_slice(z: Any, index: tuple[Any, ...]) -> tuple[Any, Split, int] | None:
    *leading, last = index or (None,)
    if not isinstance(last, slice) or last.step is not None:
        return None
    if leading != [...] and any(axis != slice(None) for axis in leading):
        return None
    dim = -1 if leading == [...] else len(leading)
    if last.start in (None, 0):
        return _match_split_at(z, "slice", dim, last.stop, 0)
    return _match_split_at(z, "slice", dim, last.start, 1) if last.stop is None else None


def _match_split_at(z: Any, kind: str, dim: Any, size: Any, index: int) -> tuple[Any, Split, int] | None:
    if type(dim) is not int:
        return None
    if type(size) is int and size > 0:
        return z, Split(kind, dim, size), index
    z_expression = to_expression(z)
    widths = [
        ("size", z_expression, dim),
        ("size", z_expression, ("dim", dim)),
        (operator.getitem, ("size", z_expression), dim),
        (operator.getitem, (getattr, z_expression, "shape"), dim),
    ]
    is_middle = to_expression(size) in [(operator.floordiv, width, 2) for width in widths]
    return (z, Split(kind, dim), index) if is_middle else None
