"""Argument checks that the ops share. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .hardware import get_autocast_dtype

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_float_tensors(
    required: dict[str, Any], optional: dict[str, Any] | None = None, may_be_float32: Sequence[str] = ()
) -> None:
    """The tensors must be on one device, and have one dtype once autocast has cast them."""
    reference_name = next(iter(required))
    device = _check_dense_tensor(reference_name, required[reference_name]).device
    autocast, common = get_autocast_dtype(device), None
    for name, value in (required | (optional or {})).items():
        if value is None and name not in required:
            continue
        dtype = _check_dense_tensor(name, value).dtype
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")
        _check_same_device(name, value, reference_name, device)
        if dtype == torch.float32 and name in may_be_float32:
            continue
        if autocast is not None and dtype != torch.float64:
            dtype = autocast
        if common is not None and dtype != common:
            raise TypeError(f"{name} must have the dtype of {reference_name}, {common}, got {dtype}")
        common = dtype


def check_tensor(name: str, value: Any, reference_name: str, reference: Tensor) -> None:
    _check_same_device(name, _check_dense_tensor(name, value), reference_name, reference.device)


def check_mask(name: str, value: Any, reference_name: str, reference: Tensor) -> None:
    if value is None:
        return
    if _check_dense_tensor(name, value).dtype != torch.bool:
        raise TypeError(f"{name} must be torch.bool, with True meaning keep, got {value.dtype}")
    _check_same_device(name, value, reference_name, reference.device)


def check_index(name: str, value: Any, reference_name: str, reference: Tensor) -> None:
    if _check_dense_tensor(name, value).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be torch.int32 or torch.int64, got {value.dtype}")
    _check_same_device(name, value, reference_name, reference.device)


def check_ndim(name: str, tensor: Tensor, layout: str, min_ndim: int, max_ndim: int | None = None) -> None:
    if tensor.ndim < min_ndim or (max_ndim is not None and tensor.ndim > max_ndim):
        raise ValueError(f"{name} must have the shape {layout}, got {list(tensor.shape)}")


def check_shape(name: str, tensor: Tensor | None, expected: Sequence[int], layout: str) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(expected):
        raise ValueError(f"{name} must have the shape {layout} = {list(expected)}, got {list(tensor.shape)}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number from 0 to 1, got {value!r}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
    return float(value)


def check_precision(value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or value != "fp8"):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"precision must be None or 'fp8', got {value!r}")
    return value


def check_chunk_tokens(value: Any) -> Any:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | torch.SymInt)):
        raise TypeError(f"chunk_tokens must be an integer or None, got {value!r}")
    if value is not None and value < 1:
        raise ValueError(f"chunk_tokens must be at least 1, got {value!r}")
    return value


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def is_dtensor(value: object) -> bool:
    """Known by an attribute, since importing the class takes a second."""
    return isinstance(value, Tensor) and hasattr(type(value), "device_mesh")


def check_finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value!r}")
    return float(value)


def _check_dense_tensor(name: str, value: Any) -> Tensor:
    if type(value) is not Tensor and type(value) is not torch.nn.Parameter:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if is_dtensor(value):
            raise TypeError(
                f"{name} must be a local tensor, got a DTensor: sublayers' functions do not communicate. "
                "Parallelise the children of a module, or pass to_local() or full_tensor()"
            )
    if value.is_nested or value.layout != torch.strided:
        actual = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {actual}")
    return value


def _check_same_device(name: str, tensor: Tensor, reference_name: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the device of {reference_name}, {device}, got {tensor.device}")
