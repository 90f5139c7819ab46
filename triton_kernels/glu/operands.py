"""The operands of the CUDA and Triton launchers. Rows are contiguous. This module does not import Triton."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class GateOperands(NamedTuple):
    gate: Tensor
    up: Tensor
    postact: Tensor | None  # a launcher writes each of these three that is not None
    grad_gate: Tensor | None = None
    grad_up: Tensor | None = None
    grad: Tensor | None = None  # None in the forward pass


class InProjOperands(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]  # the gate's and the up projection's, or one that packs them
    gate_first: bool
    b_gate: Tensor | None
    b_up: Tensor | None
    gate: Tensor | None  # the outputs; `gate` and `up` are None when nothing is saved
    up: Tensor | None
    postact: Tensor
