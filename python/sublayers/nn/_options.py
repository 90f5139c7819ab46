"""Checks of the options that the modules' constructors share."""

from .._runtime.checks import FLOAT_DTYPES


def check_size(name: str, value: object, min_value: int = 1) -> int:
    expected = "a positive integer" if min_value == 1 else f"an integer of at least {min_value}"
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    if value < min_value:
        raise ValueError(f"{name} must be {expected}, got {value}")
    return value


def check_float_dtype(dtype: object) -> None:
    if dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"dtype must be torch.float16, bfloat16, float32 or float64, got {dtype!r}")
