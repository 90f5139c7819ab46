"""OpInfo: the samples, invalid inputs and mutations that the generic tests use for a function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.autograd.function import OpFunction
from .._runtime.autograd.op import Op
from .._runtime.dispatch.candidates import BackwardInputs

Arguments = dict[str, Any]


class TensorFactory:
    """Seeded random tensors of one dtype on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self.generator = None if self.device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        if self.generator is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        values = torch.randn(shape, device=self.device, generator=self.generator)
        return values.mul_(std).add_(mean).to(self.dtype)

    def weight(self, *shape: int) -> Tensor:
        """Scaled so that a matmul over its last axis preserves unit variance."""
        return self.normal(*shape, std=max(shape[-1], 1) ** -0.5)


class Sample(NamedTuple):
    name: str
    make: Callable[[TensorFactory], Arguments]  # by keyword; masks may be created on the CPU
    dtype: torch.dtype = torch.bfloat16  # an exhaustive run also uses the other two
    slow: bool = False  # interpreted only in an exhaustive run

    def make_arguments(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Arguments:
        arguments = self.make(TensorFactory(dtype or self.dtype, device))
        return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in arguments.items()}


class BadInput(NamedTuple):
    name: str
    change: Callable[[Arguments], Arguments]  # from the basic sample's arguments to those that replace them
    error: type[Exception]
    message: str  # a regular expression


class Mutation(NamedTuple):
    """A one-line bug in a Triton module, which must make some candidate fail on the basic sample."""

    module: str  # below `sublayers.triton_kernels`; it must define the kernel and its launcher
    original: str
    mutated: str
    sample: Sample | None = None  # replaces the basic sample


class Causality(NamedTuple):
    """Arguments under which a change to the last token leaves all earlier outputs unchanged."""

    sample: Sample
    token_axes: Mapping[str, int]
    output_axis: int


@dataclasses.dataclass(frozen=True, eq=False)
class OpInfo:
    function: Callable[..., Tensor]
    autograd_function: type[OpFunction]
    reference: Callable[..., Tensor]  # gets those arguments that it names, and `seed` if it names that
    basic: Sample  # small and aligned, with every tensor argument and no dropout
    samples: tuple[Sample, ...]
    reduction: Callable[[Arguments], int]  # the length of the longest reduction
    batched: tuple[str, ...]  # the arguments whose first axis is the output's first axis
    bad_inputs: tuple[BadInput, ...]
    mutations: tuple[Mutation, ...]
    causality: Causality | None = None
    cuda_mutations: tuple[Mutation, ...] = ()  # `module` is the stem of a source in csrc/
    is_empty: Callable[[Any], bool] = lambda args: False  # whether nonempty tensors still need no kernel

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def op(self) -> Op:
        return self.autograd_function.get_binding().op

    @property
    def backends(self) -> tuple[str, ...]:
        return ("torch", *self.op.forward.kernels)

    def to_positional(self, arguments: Arguments) -> list[Any]:
        """All the function's arguments, as its autograd Function takes them."""
        bound = inspect.signature(self.function).bind(**arguments)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def make_args(self, arguments: Arguments) -> Any:
        return self.op.prepare_args(
            self.autograd_function.get_binding().validate(*self.to_positional(arguments))
        )

    def make_backward_inputs(self, args: Any, results: list[Tensor] | None = None) -> BackwardInputs:
        """For all gradients, from forward's `results` or empty ones. Each output is its own gradient."""
        results = args.make_empty_results(True) if results is None else results
        layout = self.op.get_result_layout(args)
        saved = [*results[1 : layout.num_differentiable], *results[layout.first_saved :]]
        return BackwardInputs(args, saved, results[0], tuple(get_float_tensors(args._asdict())))


def concat_outputs(outputs: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """The generic tests support one output, so two are concatenated."""
    if isinstance(outputs, Tensor):
        return outputs
    return torch.cat([outputs[0], outputs[1].type_as(outputs[0])], -1)


def with_concatenated_outputs(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    return functools.wraps(function)(lambda *args, **kwargs: concat_outputs(function(*args, **kwargs)))


def get_float_tensors(arguments: Arguments) -> dict[str, Tensor]:
    """The differentiable arguments, which exclude a quantised weight and its scale."""
    scales = [name for name, value in arguments.items() if name.endswith("_scale") and torch.is_tensor(value)]
    frozen = {*scales, *(name.removesuffix("_scale") for name in scales)}
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point() and name not in frozen
    }
