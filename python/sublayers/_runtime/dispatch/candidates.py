"""The contract between the runtime and an op's backends.

A *pass* is one direction of an op. A *candidate* implements a pass with one backend and one kernel config.
All forward candidates of an op save the same tensors, and no candidate writes to its inputs. A kernel
candidate is captured once and then replayed (`launch/capture.py`), so its control flow may depend on shapes,
strides, dtypes, addresses modulo 16 and options, but never on a tensor's values.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..args import NeedsGrad, OpArgs
from ..hardware import Gpu

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Returns the outputs, followed by the tensors for backward if `save` is true.
type ForwardFunction[Args] = Callable[[Args, bool], list[Tensor]]
# Returns the gradient of each field in `needs_grad`.
type BackwardFunction[Args] = Callable[[Args, Sequence[Tensor], Tensor, NeedsGrad], dict[str, Tensor]]


class ForwardInputs(NamedTuple):
    """The arguments of a `ForwardFunction`."""

    args: OpArgs
    save: bool

    @property
    def variant(self) -> bool:
        """What specialises kernels, apart from the problem."""
        return self.save

    def order_results(self, results: list[Tensor]) -> list[Tensor]:
        return results


class BackwardInputs(NamedTuple):
    """The arguments of a `BackwardFunction`."""

    args: OpArgs
    saved: Sequence[Tensor]
    grad: Tensor
    needs_grad: NeedsGrad

    @property
    def variant(self) -> NeedsGrad:
        return self.needs_grad

    def order_results(self, gradients: dict[str, Tensor]) -> list[Tensor]:
        return [gradients[field] for field in self.needs_grad]


PassInputs = ForwardInputs | BackwardInputs


class UnsupportedProblemError(RuntimeError):
    """A backend cannot run a problem; the message names the limit."""


class Priority(enum.IntEnum):
    """The default is the first candidate of the highest priority."""

    LOW = -1  # runs only if measured to be the fastest, or if its backend is forced
    PYTORCH = 0
    NORMAL = 1
    HIGH = 2


class Candidate[Function: Callable[..., Any]](NamedTuple):
    name: str  # "torch", or "<backend>/<config>"
    run: Function
    priority: Priority = Priority.NORMAL
    uses_library: bool = False  # whether its matmuls are those of cuBLAS or `grouped_mm`, or it is PyTorch's

    @property
    def backend(self) -> str:
        return self.name.partition("/")[0]


# Runs a candidate on the inputs of one call.
type RunCandidate = Callable[[Candidate], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class OpPass[Function: Callable[..., Any]]:
    name: str  # "<op>.forward" or "<op>.backward"
    torch: Function  # uses PyTorch alone, and supports every problem
    # For each backend, a function that lists its candidates or raises UnsupportedProblemError. It is called
    # only if the backend is available, so it imports its kernels itself.
    kernels: Mapping[str, Callable[[Any, Gpu], Sequence[Candidate[Function]]]]
    forward: "OpPass | None" = None  # set on a backward pass
    torch_synchronizes: ClassVar[bool] = False  # if so, a kernel replaces `torch` in a CUDA graph

    def get_comparable_results(self, args: Any, results: Any) -> Any:
        """The part of a candidate's results that must be close to another candidate's."""
        return results

    def get_min_rtol(self, args: Any) -> float:
        """How far two correct candidates may differ, if that is more than their dtype's rounding."""
        return 0.0

    def is_compatible(self, backend: str, forward_backend: str) -> bool:
        """Whether this backward pass may run on `backend` after forward ran on `forward_backend`."""
        return True

    def add_wrappers(self, *wrappers: Callable[..., Any]) -> "OpPass[Function]":
        """A copy whose candidates run as `wrapper(run, *inputs)`. The first wrapper is the outermost."""

        def wrap_function(run: Any) -> Any:
            return functools.reduce(lambda inner, outer: functools.partial(outer, inner), wrappers[::-1], run)

        def wrap_candidates(get_candidates: Any, problem: Any, gpu: Gpu) -> list[Candidate[Function]]:
            return [each._replace(run=wrap_function(each.run)) for each in get_candidates(problem, gpu)]

        kernels = {name: functools.partial(wrap_candidates, each) for name, each in self.kernels.items()}
        return dataclasses.replace(self, torch=wrap_function(self.torch), kernels=kernels)
