"""Connects the simulator to the stub CUDA driver, so that Triton's own launcher supplies the parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import standin
from sublayers.triton_kernels import launch

from .executor import run_kernel
from .parser import Kernel, parse_kernel

_ptx_paths: dict[int, Path] = {}  # by function handle


@contextlib.contextmanager
def simulate_launches(
    gpu: Any, edit_ptx: Callable[[str], str] | None = None
) -> Iterator[list[tuple[Any, dict[str, Any]]]]:
    """Compiles our Triton launches on CPU tensors for `gpu`, and executes their PTX.

    Yields a list that gains the JIT function and the arguments of each launch that has run to completion.
    `edit_ptx` lets a test insert a bug.
    """
    requested, completed = [], []

    def simulate_launch(launch_metadata: Any) -> None:
        driver_launch, (jit_function, arguments) = driver_launches.pop(), requested.pop()
        path = _ptx_paths[driver_launch.function]
        address_ranges = list(_get_address_ranges(tuple(arguments.values())))
        try:
            grid, shared_bytes = driver_launch.grid, driver_launch.shared_bytes
            run_kernel(
                _load_kernel(path, edit_ptx), grid, shared_bytes, driver_launch.parameters, address_ranges
            )
        except Exception as error:
            error.add_note(f"in {path}")
            raise
        completed.append((jit_function, arguments))

    observers = [*launch.observers, lambda *request: requested.append(request)]
    with (
        standin.driver(gpu, assemble=False),
        standin.listening() as driver_launches,
        mock.patch.object(launch, "observers", observers),
        # The driver's listener is a ctypes callback, which cannot raise. This hook runs right after it.
        _add_hook(triton.knobs.runtime.launch_exit_hook, simulate_launch),
        _add_hook(triton.knobs.runtime.kernel_load_end_hook, _record_ptx_path),
    ):
        yield completed


@contextlib.contextmanager
def _add_hook(hook_chain: Any, hook: Any) -> Iterator[None]:
    hook_chain.add(hook)
    try:
        yield
    finally:
        hook_chain.remove(hook)


def _record_ptx_path(module: int, function: int, name: str, files: dict[str, str], *_: Any) -> None:
    _ptx_paths[function] = Path(files[f"{name}.ptx"])


@functools.lru_cache(maxsize=32)
def _load_kernel(path: Path, edit_ptx: Callable[[str], str] | None) -> Kernel:
    ptx = path.read_text()
    return parse_kernel(edit_ptx(ptx) if edit_ptx else ptx)


def _get_address_ranges(argument: Any) -> Iterator[tuple[int, int]]:
    """Yields the half-open range of each tensor in a kernel argument."""
    if isinstance(argument, TensorDescriptor):
        yield from _get_address_ranges(argument.base)
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _get_address_ranges(item)
    elif isinstance(argument, torch.Tensor) and argument.numel():
        last_index = sum(
            (size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True)
        )
        yield argument.data_ptr(), argument.data_ptr() + (last_index + 1) * argument.itemsize
