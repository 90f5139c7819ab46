"""Argument checks that the commands share."""

import argparse

from .._runtime.dispatch.candidates import KERNEL_DTYPES

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in KERNEL_DTYPES}


class UsageError(Exception):
    """A command cannot run with these arguments. The message is printed as one line."""


def check_minimums(options: argparse.Namespace, **minimums: int) -> None:
    for name, minimum in minimums.items():
        if (value := getattr(options, name)) is not None and value < minimum:
            raise UsageError(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}")
