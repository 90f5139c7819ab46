"""Constructors of the samples and invalid inputs that the OpInfos list."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..opinfo import Arguments, BadInput, Sample

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def sample_builder(make_arguments: Callable[..., Arguments]) -> Callable[..., Sample]:
    """Turn a function of `(factory, ...)` into one of `(name, dtype, ..., slow=False)` for its Sample."""

    def make_sample(name: str, dtype: torch.dtype, *args: Any, slow: bool = False, **kwargs: Any) -> Sample:
        return Sample(name, lambda factory: make_arguments(factory, *args, **kwargs), dtype, slow)

    return make_sample


def set_value(name: str, value: Any, error: type[Exception], message: str) -> BadInput:
    return BadInput(f"{name}={value!r}", lambda arguments: {name: value}, error, message)


def map_input(
    name: str, label: str, change: Callable[[Tensor], Any], message: str, error: type[Exception] = ValueError
) -> BadInput:
    """Replace the tensor `name` by `change` of it. The error must match "<name> must <message>"."""
    message = f"{name} must {message}"
    return BadInput(f"{name}-{label}", lambda arguments: {name: change(arguments[name])}, error, message)


def shorten_axis(name: str, axis: int, layout: str) -> BadInput:
    message = f"have the shape {layout}"
    return map_input(name, f"axis{axis}", lambda x: x.narrow(axis, 1, x.shape[axis] - 1), message)
