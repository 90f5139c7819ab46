"""Find the gated feed-forward in a traced forward, or raise with the reason why there is none."""

import operator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import fx

from .._matcher import UnsupportedError
from .elementwise import ElementwiseOp, is_training_flag, match_elementwise
from .nodes import (
    Split,
    get_op_name,
    is_child_call,
    is_number,
    match_activation,
    match_call,
    match_clamp,
    match_half,
    match_mul,
    match_scalar_op,
    to_expression,
)
from .tracer import Branch

_SPLIT_OPS = ("chunk", "split", "tensor_split", "getitem", "glu", "size", "floordiv")
_CLAMP_OPS = ("clamp", "clip", "clamp_max")


class NoGateError(UnsupportedError):
    """The forward multiplies no two tensors, so nobody expects it to be fused."""


@dataclass(frozen=True)
class GatedPattern:
    """`outer(x + after(act(gate(h)) * up(h)))` with `h = before(x)`. Children are given by path.

    Attributes:
        projections: Gate and up, or one packed projection, or none if `x` itself is packed.
        split: How the packed tensor is split.
        gate_first: Whether the gate is the projection that is called first, or is the first half.
        activation_child: The attribute that holds the activation, if there is one.
        activation: Otherwise, the activation that the forward computes inline.
        before: The children that the input passes through first, in order.
        after: The children that `postact` passes through: dropout, norm, down projection.
        cast_for: The child in `after` whose input is cast to its weight's dtype, as in T5.
        residual: "x + y", "y + x" or "y += x", if the input is added to the result.
        outer: The children that this sum passes through.
        limit, up_offset, gate_scale: As in `glu`.
        elementwise_ops: Inline ops between the children of `after` and `outer`, which list each by `label`.
    """

    projections: tuple[str, ...]
    split: Split | None
    gate_first: bool
    activation_child: str | None
    activation: str | None
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    cast_for: str | None = None
    residual: str | None = None
    outer: tuple[str, ...] = ()
    limit: float | None = None
    up_offset: float = 0.0
    gate_scale: float = 1.0
    elementwise_ops: tuple[ElementwiseOp, ...] = ()


def match_gated(branches: list[Branch]) -> GatedPattern:
    """The one pattern that all of `branches` compute."""
    if not any(_is_gate(node) for branch in branches for node in branch.graph.nodes):
        raise NoGateError("it has no gate")
    if any(is_training_flag(condition) for branch in branches for condition in branch.conditions):
        raise UnsupportedError("its forward depends on the training mode")
    casts = {_get_cast_target(node) for branch in branches for node in branch.graph.nodes} - {None}
    cast_for = casts.pop() if len(casts) == 1 and len(branches) > 1 else None
    outcomes = {(_name_conditions(b, cast_for), any(map(_get_cast_target, b.graph.nodes))) for b in branches}
    if len(branches) > 1 and outcomes != _T5_CAST:
        raise UnsupportedError("its forward branches on its input or its weights")
    patterns = {replace(_BranchMatcher(b, cast_for).match_pattern(), cast_for=cast_for) for b in branches}
    if len(patterns) > 1:
        raise UnsupportedError("its forward branches on its input or its weights")
    return patterns.pop()


def _is_gate(node: fx.Node) -> bool:
    """Whether `node` multiplies two tensors that both come from the input."""
    if get_op_name(node) in ("mul", "imul", "mul_", "multiply"):
        return sum(map(_comes_from_input, node.all_input_nodes)) > 1
    return get_op_name(node) == "glu"


def _comes_from_input(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending and pending[-1].op != "placeholder":
        sources = [source for source in pending.pop().all_input_nodes if source not in seen]
        seen.update(sources)
        pending += sources
    return bool(pending)


# The only branching that is supported: T5's branch conditions, and whether it then casts.
_T5_CAST = {
    ((("is a tensor", False),), False),
    ((("is a tensor", True), ("dtype differs", False)), False),
    ((("is a tensor", True), ("dtype differs", True), ("is not int8", False)), False),
    ((("is a tensor", True), ("dtype differs", True), ("is not int8", True)), True),
}


def _make_dtype_expression(child: str | None) -> tuple[Any, ...]:
    return (getattr, (f"{child}.weight",), "dtype")


def _get_cast_target(node: fx.Node) -> str | None:
    """The child that `node` calls, if its input is first cast to the dtype of that child's weight."""
    cast = match_call(node.args[0], ("to",), "input", "dtype") if is_child_call(node) else None
    path = str(node.target)
    return path if cast and to_expression(cast[1]) == _make_dtype_expression(path) else None


def _name_conditions(branch: Branch, cast_for: str | None) -> tuple[tuple[str, bool], ...]:
    """The branch's conditions by their names in `_T5_CAST`, each with its value."""
    if cast_for is None:
        return ()
    named = [
        ((isinstance, (f"{cast_for}.weight",), "Tensor"), "is a tensor"),
        ((operator.ne, _make_dtype_expression(cast_for), torch.int8), "is not int8"),
    ]
    for node in branch.graph.nodes:
        if is_child_call(node) and node.target == cast_for:
            hidden = node.args[0].args[0] if _get_cast_target(node) else node.args[0]
            dtype = (getattr, to_expression(hidden), "dtype")
            named.append(((operator.ne, dtype, _make_dtype_expression(cast_for)), "dtype differs"))
    return tuple(
        (next((name for expected, name in named if expected == to_expression(node)), "other"), value)
        for node, value in branch.conditions.items()
    )


class _BranchMatcher:
    """Matches one branch from its output to its input. Every node must be accounted for."""

    def __init__(self, branch: Branch, cast_for: str | None) -> None:
        self._branch = branch
        self._cast_for = cast_for
        self._nodes = list(branch.graph.nodes)
        self._input, self._output = self._nodes[0], self._nodes[-1].args[0]
        self._ops: list[ElementwiseOp] = []

    def match_pattern(self) -> GatedPattern:
        if not isinstance(self._output, fx.Node):
            raise UnsupportedError("its forward does not return one tensor")
        # A result that nothing uses was computed for its side effect.
        if any(not node.users and node not in self._branch.conditions for node in self._nodes[:-1]):
            self._raise_unsupported()
        outer, node = self._match_chain(self._output)
        residual, node = self._match_residual(node)
        after, node = self._match_chain(node)
        if residual is None:
            after, outer = outer, ()
        gate, source = self._match_gate(node)
        ops = tuple(self._ops)
        before, source = self._match_chain(source)
        if source is not self._input or len(self._ops) > len(ops) or self._cast_for not in (None, *after):
            self._raise_unsupported()
        if gate.split is not None and before:
            gate, before = replace(gate, projections=before[-1:]), before[:-1]
        if not gate.projections and any(map(_is_in_place, self._nodes)):
            raise UnsupportedError("its forward overwrites its input")
        return replace(gate, before=before, after=after, residual=residual, outer=outer, elementwise_ops=ops)

    def _match_chain(self, node: Any) -> tuple[tuple[str, ...], Any]:
        """The children and elementwise ops applied in sequence to give `node`, and the first one's input."""
        names: list[str] = []
        while True:
            if is_child_call(node):
                names.insert(0, node.target)
                is_cast = self._cast_for is not None and _get_cast_target(node) == self._cast_for
                node = node.args[0].args[0] if is_cast else node.args[0]
            elif matched := match_elementwise(node):
                op, node = matched
                names.insert(0, op.label)
                self._ops.append(op)
            else:
                return tuple(names), node

    def _match_residual(self, node: Any) -> tuple[str | None, Any]:
        """The form in which `node` adds the input to something, if it does, and that other term."""
        if terms := match_call(node, ("add", "iadd", "add_"), "input", "other"):
            if terms[1] is self._input:
                return "y + x" if get_op_name(node) == "add" else "y += x", terms[0]
            if terms[0] is self._input and get_op_name(node) == "add":
                return "x + y", terms[1]
        return None, node

    def _match_gate(self, node: Any) -> tuple[GatedPattern, Any]:
        """The gate that gives `node`, and its packed input or the input of its two projections."""
        if (glu := match_call(node, ("glu",), "input", dim=-1)) and type(glu[1]) is int:
            return GatedPattern((), Split("glu", glu[1]), False, None, "sigmoid"), glu[0]
        first, second = match_mul(node) or self._raise_unsupported()
        candidates: list[tuple[Any, Any, str | None, str | None]] = [(first, second, None, "identity")]
        for activated, up in ((first, second), (second, first)):
            if matched := match_activation(activated):
                candidates.append((matched[1], up, None, matched[0]))
            elif is_child_call(activated):
                candidates.append((activated.args[0], up, activated.target, None))
        for gate, up, child, name in candidates:
            gate, up, bounds = _match_gating_options(gate, up)
            if is_child_call(gate) and is_child_call(up) and gate is not up and gate.args[0] is up.args[0]:
                gate_first = self._nodes.index(gate) < self._nodes.index(up)
                return GatedPattern(
                    (gate.target, up.target), None, gate_first, child, name, **bounds
                ), gate.args[0]
            one, other = match_half(gate), match_half(up)
            if one and other and one[:2] == other[:2] and one[2] != other[2]:
                return GatedPattern((), one[1], one[2] == 0, child, name, **bounds), one[0]
        self._raise_unsupported()

    def _raise_unsupported(self) -> NoReturn:
        for node in self._nodes:
            name = get_op_name(node)
            if name is None or name in _SPLIT_OPS or match_activation(node) or self._match_residual(node)[0]:
                continue
            if match_elementwise(node) or match_scalar_op(node, "add"):
                continue
            if name in _CLAMP_OPS:
                raise UnsupportedError("its forward does not clamp the gate from above and up on both sides")
            if match_mul(node):
                if not _is_gate(node):
                    raise UnsupportedError("its forward scales by a further factor")
            elif name != "getattr":
                raise UnsupportedError(f"its forward uses {name}, which is not fused")
            elif not node.users:
                raise UnsupportedError(f"its forward depends on a tensor's {node.args[1]}")
        raise UnsupportedError("its forward is not of the form act(gate(x)) * up(x)")


def _match_gating_options(gate: Any, up: Any) -> tuple[Any, Any, dict[str, Any]]:
    """`gate` and `up` before `limit`, `up_offset` and `gate_scale` were applied, and those options."""
    up, up_offset = match_scalar_op(up, "add") or (up, 0.0)
    limit, gate_clamp, up_clamp = None, match_clamp(gate), match_clamp(up)
    cap = gate_clamp[2] if gate_clamp and is_number(gate_clamp[2]) else 0
    if gate_clamp and up_clamp and cap > 0 and gate_clamp[1:] + up_clamp[1:] == (None, cap, -cap, cap):
        gate, up, limit = gate_clamp[0], up_clamp[0], float(cap)
    gate, gate_scale = match_scalar_op(gate, "mul", "multiply") or (gate, 1.0)
    return gate, up, {"limit": limit, "up_offset": float(up_offset), "gate_scale": float(gate_scale)}


def _is_in_place(node: fx.Node) -> bool:
    activation = match_call(node, ("silu", "relu"), "input", inplace=False)
    return get_op_name(node) in ("imul", "mul_") or bool(activation and activation[1])
