"""Lists launches, fills new allocations with NaN, and bounds-checks the interpreter's memory accesses."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .._runtime.launch.hooks import CudaLaunchEvent, TritonLaunchEvent, register_hook

# At its first use, `torch.device` caches the factory functions by identity. That must not see the wrappers.
with torch.device("cpu"):
    torch.empty(0)


@contextlib.contextmanager
def enable_memory_checks() -> Iterator[list[str]]:
    """Yield the list of launches, as "triton/<kernel>" or "cuda/<function>", with all checks on."""
    launches: list[str] = []
    with (
        register_hook(CudaLaunchEvent, lambda event: launches.append(f"cuda/{event.name}")),
        register_hook(TritonLaunchEvent, lambda event: launches.append(f"triton/{event.kernel.__name__}")),
        contextlib.ExitStack() as stack,
    ):
        if importlib.util.find_spec("triton"):
            from ..triton_kernels.launch import INTERPRETED

            if INTERPRETED:
                stack.enter_context(_enable_bounds_checks())
        allocators = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided")]
        for owner, name in (*allocators, (Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, _wrap_with_nan_fill(getattr(owner, name))))
        yield launches


def _wrap_with_nan_fill(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(allocate)  # launch capture identifies allocations by name
    def allocate_poisoned(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        if tensor.is_floating_point() and not tensor.is_meta:
            tensor.detach().fill_(torch.nan)
        return tensor

    return allocate_poisoned


def _get_address_ranges(argument: Any) -> Iterator[tuple[int, int]]:
    """The addresses of the first and last element of each tensor in a kernel argument."""
    if isinstance(argument, Tensor):
        if argument.numel():
            max_offset = sum(
                (size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True)
            )
            yield argument.data_ptr(), argument.data_ptr() + max_offset * argument.itemsize
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _get_address_ranges(item)
    elif hasattr(argument, "block_shape"):
        yield from _get_address_ranges(argument.base)


@contextlib.contextmanager
def _enable_bounds_checks() -> Iterator[None]:
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    nan = {tl.float16: np.float16("nan"), tl.float32: np.float32("nan"), tl.bfloat16: np.uint16(0x7FC0)}
    address_ranges: list[tuple[int, int]] = []

    def record_tensors(event: TritonLaunchEvent) -> None:
        address_ranges[:] = _get_address_ranges(tuple(event.arguments.values()))

    def check_bounds(pointers: Any, mask: Any) -> None:
        # A mask that includes a scalar comparison arrives as integers, which would index and not select.
        selected = True if mask is None else np.asarray(mask.data, bool)
        addresses = pointers.data[np.broadcast_to(selected, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(first <= low and high <= last for first, last in address_ranges):
                raise IndexError(f"an access from {low:#x} to {high:#x} is in no tensor of the launch")

    def check_load(builder: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        check_bounds(pointers, mask)
        element = pointers.get_element_ty()
        if other is None and element in nan:  # undefined on a GPU, but zero in the interpreter
            other = TensorHandle(np.full(pointers.data.shape, nan[element]), element)
        return originals["create_masked_load"](builder, pointers, mask, other, *args, **kwargs)

    def check_store(builder: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        check_bounds(pointers, mask)
        return originals["create_masked_store"](builder, pointers, value, mask, *args)

    def check_atomic_rmw(builder: Any, op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        check_bounds(pointers, mask)
        return originals["create_atomic_rmw"](builder, op, pointers, value, mask, *args)

    def check_atomic_cas(builder: Any, pointers: Any, *args: Any) -> Any:
        check_bounds(pointers, None)
        return originals["create_atomic_cas"](builder, pointers, *args)

    checked: dict[str, Any] = {
        "create_masked_load": check_load,
        "create_masked_store": check_store,
        "create_atomic_rmw": check_atomic_rmw,
        "create_atomic_cas": check_atomic_cas,
    }
    originals = {name: getattr(InterpreterBuilder, name) for name in checked}
    with register_hook(TritonLaunchEvent, record_tensors), mock.patch.multiple(InterpreterBuilder, **checked):
        yield
