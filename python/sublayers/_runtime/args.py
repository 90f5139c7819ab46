"""The contract for an op's validated arguments: a NamedTuple whose tensor fields are annotated with roles."""

import enum
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Protocol

import torch
from torch import Tensor

NeedsGrad = tuple[str, ...]  # the fields whose gradients are required
Resize = Callable[[int], int]


class Role(enum.Enum):
    ACTIVATION = enum.auto()
    WEIGHT = enum.auto()  # a matmul reduces over its last axis
    VECTOR = enum.auto()  # a bias, or a norm's parameter
    MASK = enum.auto()
    INDEX = enum.auto()  # int32 or int64; requires `IndexArgs`
    SCALE = enum.auto()  # of a quantised weight, and like it never cast; requires `QuantizedArgs`
    SEED = enum.auto()  # drawn by the runtime if `dropout_p` is above zero; requires `DropoutArgs`

    @property
    def is_float(self) -> bool:
        return self in (Role.ACTIVATION, Role.WEIGHT, Role.VECTOR)


Activation = Annotated[Tensor, Role.ACTIVATION]
Weight = Annotated[Tensor, Role.WEIGHT]
Vector = Annotated[Tensor, Role.VECTOR]
Mask = Annotated[Tensor, Role.MASK]
Index = Annotated[Tensor, Role.INDEX]
Scale = Annotated[Tensor, Role.SCALE]
Seed = Annotated[Tensor, Role.SEED]


class Problem(Protocol):
    """A NamedTuple of everything that the selection of a candidate may depend on."""

    @property
    def dtype(self) -> torch.dtype: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __hash__(self) -> int: ...


class OpArgs(Protocol):
    """Its first field is a tensor that is never None."""

    @property
    def _fields(self) -> tuple[str, ...]: ...
    def __iter__(self) -> Iterator[Any]: ...

    @property
    def device(self) -> torch.device: ...
    @property
    def output_shape(self) -> tuple[int, ...]: ...
    @property
    def is_nonsmooth(self) -> bool:
        """Whether a gradient jumps somewhere, as ReLU's does, so that rounding can change it entirely."""

    def get_problem(self) -> Problem: ...

    def make_empty_results(self, save: bool) -> list[Tensor]:
        """The results of forward, with the strides that every candidate must return."""

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        """The fields whose values backward does not read."""

    def get_fp32_inputs(self) -> tuple[str, ...]:
        """The fields that autocast leaves in float32."""

    def get_linear_operands(self) -> tuple[str, ...]:
        """The fields that an eager layer passes to `F.linear`, whose casts autocast caches."""

    def count_flops(self) -> int: ...
    def count_backward_flops(self, needs_grad: NeedsGrad) -> int: ...
    def run_reference(self) -> Tensor | tuple[Tensor, ...]: ...

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        """The fields that change if validation resizes the call, with shapes for tensors. None stays None."""


class DropoutArgs(Protocol):
    @property
    def dropout_p(self) -> float: ...


class IndexArgs(Protocol):
    def make_random_index(self, field: str, generator: torch.Generator) -> Tensor:
        """Valid values for the index `field`, in its shape."""


class QuantizedArgs(Protocol):
    def make_random_quantized(self, field: str, generator: torch.Generator) -> Tensor:
        """Values for the quantised weight or the scale `field`, in its shape and dtype."""


@functools.cache
def get_roles(args_type: type) -> dict[str, Role]:
    """The role of each tensor field, in order."""
    return {
        field: option.__metadata__[0]
        for field, hint in typing.get_type_hints(args_type, include_extras=True).items()
        for option in (hint, *typing.get_args(hint))
        if typing.get_origin(option) is Annotated
    }


def replace_fields[Args: OpArgs](args: Args, changes: dict[str, Any]) -> Args:
    """`args._replace(**changes)` in a form that Dynamo traces."""
    return type(args)(*[changes.get(field, getattr(args, field)) for field in args._fields])


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """A seed from PyTorch's generator. It stays on the device, so each replay of a CUDA graph redraws it."""
    return torch.randint(2**63 - 1, (1,), device=device) if dropout_p > 0 else None
