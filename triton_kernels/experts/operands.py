"""The operands that the experts' Triton and PyTorch stages share. This module does not import Triton.

An *assignment* is one top-k choice of one token, with the index `token * top_k + k`. A stable sort by expert
gives the *rows*. Assignments with an out-of-range expert come last; their rows are neither written nor read.
"""

from typing import NamedTuple

from torch import Tensor

from ..._ops.common.gating import Gating
from ..._ops.common.quantization import get_format, get_logical_shape

RANK_ALIGNMENT = 8  # An adapter's rank is padded with zeros to a multiple of this, for 16-byte loads.


class Routing(NamedTuple):
    """All int32."""

    order: Tensor  # [rows]: the assignment of each row
    position: Tensor  # [tokens, top_k]: the row of each assignment, or -1 if it is out of range
    offsets: Tensor  # [experts + 1]: the first row of each expert, and the end of the last one's

    @property
    def num_rows(self) -> int:
        return self.order.shape[0]

    @property
    def num_experts(self) -> int:
        return self.offsets.shape[0] - 1


class Rows(NamedTuple):
    """Row `r` is `matrix[order[r] // top_k]`, or `matrix[r]` if `top_k` is None."""

    matrix: Tensor  # contiguous along its last axis
    top_k: int | None = None

    @property
    def width(self) -> int:
        return self.matrix.shape[1]


class LowRankUpdate(NamedTuple):
    """Adds `rows[r] @ factor[expert]` to row `r` of a matmul. Both are contiguous, in the source's dtype."""

    rows: Tensor  # [rows, padded rank]: the source times the adapter's other factor
    factor: Tensor  # [experts, padded rank, N]


class ExpertWeight(NamedTuple):
    """The right operand of `source @ weight[expert].T`, with the logical shape `[experts, N, K]`."""

    values: Tensor  # as stored if it is quantised; otherwise `[experts, N, K]` with any strides
    scale: Tensor | None = None  # of quantised values
    transposed: bool = False  # whether quantised values store `[experts, K, N]`
    update: LowRankUpdate | None = None

    @property
    def format(self) -> str | None:
        return get_format(self.values)

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, N, K = get_logical_shape(self.values)
        return (experts, K, N) if self.transposed else (experts, N, K)

    def transpose(self) -> "ExpertWeight":
        """The operand of the input's gradient, without the update."""
        if self.scale is None:
            return ExpertWeight(self.values.mT)
        return ExpertWeight(self.values, self.scale, not self.transposed)


class GateOptions(NamedTuple):
    gating: Gating
    gate_first: bool
    interleaved: bool


class OutputFlags(NamedTuple):
    """Which outputs of the gate's backward stage are required."""

    grad_preact: bool
    weighted: bool  # `postact` times its routing weight
    postact: bool
    partials: bool  # [num_partials, rows]; their sum is the routing weight's gradient, without `b_down`


def is_transposed(weight: Tensor) -> bool:
    """Whether a stack of matrices is contiguous along its middle axis, and not its last."""
    return weight.stride(1) == 1 and weight.stride(2) != 1
