"""The elementwise ops that a forward may apply inline to `postact` or to its output: scaling and dropout."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional as F

from .guards import get_by_path
from .nodes import is_number, match_call


@dataclass(frozen=True)
class ScaleOp:
    """Multiplication by a constant, or by the tensor at a path."""

    factor: float | str
    label: str

    def bind(self, module: nn.Module) -> Callable[[Tensor], Tensor] | None:
        factor = get_by_path(module, self.factor) if isinstance(self.factor, str) else self.factor
        return None if factor is None else functools.partial(operator.mul, factor)


@dataclass(frozen=True)
class DropoutOp:
    """`F.dropout`, whose `training` is a constant or the attribute at a path."""

    p: float
    training: bool | str
    label: str

    def bind(self, module: nn.Module) -> "BoundDropout":
        training = get_by_path(module, self.training) if isinstance(self.training, str) else self.training
        return BoundDropout(self.p if training else 0.0)


class BoundDropout:
    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p) if self.p else x


ElementwiseOp = ScaleOp | DropoutOp


def is_training_flag(node: Any) -> bool:
    return _get_attr_path(node).rpartition(".")[2] == "training"


def match_elementwise(node: Any) -> tuple[ElementwiseOp, Any] | None:
    """The elementwise op that computes `node`, and its input. No attribute has a name like its label."""
    if args := match_call(node, ("mul", "multiply"), "input", "other"):
        for source, factor in (args, args[::-1]):
            if is_number(factor) or (_get_attr_path(factor) and not is_training_flag(factor)):
                value = _get_attr_path(factor) or factor
                return ScaleOp(value, f"the factor {value}"), source
    if args := match_call(node, ("dropout",), "input", p=0.5, training=True, inplace=False):
        source, p, training, inplace = args
        is_mode_supported = is_training_flag(training) or type(training) is bool
        if is_number(p) and 0 <= p <= 1 and is_mode_supported and not inplace:
            mode = _get_attr_path(training) or training
            return DropoutOp(float(p), mode, f"dropout of {p} if {mode}"), source
    return None


def _get_attr_path(node: Any) -> str:
    return str(node.target) if isinstance(node, fx.Node) and node.op == "get_attr" else ""
