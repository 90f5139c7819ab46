"""The definition of a benchmark case."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.fp8.precision import resolve_precision
from ..._testing.opinfo import Arguments, Sample, get_float_tensors

DIRECTIONS = ("forward", "train")
_FP8_RTOL = 0.08


class Workload(NamedTuple):
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]  # training computes their gradients; every implementation has the same ones
    forward_bytes: int | None = None  # what forward reads, where that is not the leaves


Implementation = Callable[[Arguments], Workload]


class SkipError(Exception):
    """An implementation is not installed, or does not cover a case."""


class Case(NamedTuple):
    op: str  # a public function's name, whose arguments the sample makes, or else a model's
    sample: Sample
    # Always "sublayers". The first that runs is the reference for the others, so "eager" comes first.
    implementations: Mapping[str, Implementation]
    directions: tuple[str, ...] = DIRECTIONS
    bounds: tuple[str, ...] = ()  # implementations that compute something else, and only bound the time
    tolerance_scale: float = 1  # multiplies the tolerance of a single op
    dtypes: tuple[torch.dtype, ...] = ()  # it is timed in each; if empty, in the device's default
    has_roofline: bool = True
    min_rtol: float = 0  # a lower bound on the tolerance, for results that differ by more than rounding
    op_options: Mapping[
        str, Any
    ] = {}  # the keywords that only "sublayers" passes, which select its candidates


class ShapeFormat(NamedTuple):
    """The grammar of a case name such as "causal-16x2048x1536", and the factory for such cases."""

    axes: tuple[str, ...]
    make: Callable[..., Case]  # takes a size for each axis, and True by keyword for each option given
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "".join(f"[{option}-]" for option in self.options) + "x".join(map(str.upper, self.axes))


def import_baseline(module: str, tensor: Tensor) -> Any:
    """The module of an optional library of GPU kernels, which is to run on `tensor`."""
    package = module.partition(".")[0]
    if not tensor.is_cuda:
        raise SkipError(f"{package} needs a GPU")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SkipError(f"{package} cannot be imported: {error}") from error


def check_16_bits(package: str, tensor: Tensor) -> None:
    if tensor.itemsize != 2:
        raise SkipError(f"{package} needs float16 or bfloat16")


def make_fp8_case(
    case: Case, sizes: Sequence[int], fused: Implementation, baselines: Mapping[str, Implementation]
) -> Case:
    """`case` with `fused`, in FP8, as "sublayers". `sizes` is (input, hidden, output)."""

    def prepare(arguments: Arguments) -> Workload:
        if resolve_precision("fp8", arguments["x"], sizes) is None:
            raise SkipError("this call would not run in FP8; SUBLAYERS_BACKEND=triton skips the size rule")
        return fused(arguments)

    own = {"sublayers": prepare, "sublayers-16-bit": case.implementations["sublayers"]}
    return case._replace(
        sample=case.sample._replace(name=f"fp8-{case.sample.name}"),
        implementations={**case.implementations, **own, **baselines},
        dtypes=(torch.bfloat16,),
        has_roofline=False,  # which assumes the rate of 16-bit matmuls
        min_rtol=_FP8_RTOL,
    )


def make_ragged_lengths(batch: int, max_length: int) -> list[int]:
    """Lengths that rise evenly to `max_length`."""
    return [-(-max_length * number // batch) for number in range(1, batch + 1)]


def make_ragged_mask(batch: int, max_length: int) -> Tensor:
    return torch.arange(max_length) < torch.tensor(make_ragged_lengths(batch, max_length))[:, None]


def wrap_function(function: Callable[..., Tensor]) -> Implementation:
    def prepare(arguments: Arguments) -> Workload:
        leaves = {
            name: tensor.detach().requires_grad_() for name, tensor in get_float_tensors(arguments).items()
        }
        inputs = arguments | leaves
        return Workload(lambda: function(**inputs), list(leaves.values()))

    return prepare


def wrap_compiled(function: Callable[..., Tensor]) -> Implementation:
    def prepare(arguments: Arguments) -> Workload:
        torch.compiler.reset()  # or, after a few cases, the recompile limit would leave it eager
        return wrap_function(torch.compile(function, fullgraph=True, dynamic=False))(arguments)

    return prepare
