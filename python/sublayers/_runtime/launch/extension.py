"""Loads the compiled extension, and finds out whether it can run on a device."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .. import compat
from ..hardware import get_gpu
from . import hooks
from .codegen import LaunchCodegen


@functools.cache
def load_extension() -> ModuleType:
    return importlib.import_module("sublayers._C")


@functools.cache
def get_unsupported_reason(device: torch.device) -> str | None:
    """Why the extension cannot run on `device`, or None if it can."""
    try:
        extension = load_extension()
    except ModuleNotFoundError:
        return "the package was installed without its CUDA extension; reinstall it with nvcc on the PATH"
    except ImportError as error:
        return _warn_once(f"the CUDA extension does not load ({error})")
    if device.type != extension.device_type:
        return f"CUDA kernels need CUDA tensors, got tensors on {device}"
    if failure := extension.probe(device.index or 0):
        gpu = get_gpu(device)
        toolkit = (
            " and a CUDA toolkit no newer than the driver" if "Driver" in failure or "Ptx" in failure else ""
        )
        return _warn_once(
            f"the CUDA extension, built with CUDA {extension.cuda_version} for {extension.architectures}, "
            f"cannot run on the {gpu.name} ({failure}). Build one that can with "
            f"`make wheel ARCH={gpu.arch / 10}`{toolkit}"
        )
    return None


def launch_kernel(name: str, device: torch.device, *arguments: object) -> None:
    """Call a function of the extension on PyTorch's current stream of `device`.

    Arguments are tensors, None, numbers, bools and tuples of them. Only here does a tensor become its
    address, and None a null pointer, so that a launch can be captured and repeated on other tensors.
    """
    hooks.submit_launch(_CudaLaunch(name, device, arguments))


class _CudaLaunch(NamedTuple):
    name: str
    device: torch.device
    arguments: tuple[Any, ...]

    def get_hash(self) -> str:
        return f"{self.name} in {_get_build_id()}"

    def run(self) -> None:
        hooks.notify_hooks(hooks.CudaLaunchEvent(self.name))
        if self.device.type != "meta":
            index = self.device.index
            stream = 0 if index is None else compat.get_raw_stream(index)
            getattr(load_extension(), self.name)(
                *_convert_pointers(self.arguments, torch.Tensor.data_ptr), index or 0, stream
            )

    def emit(self, codegen: LaunchCodegen) -> None:
        bind, index = codegen.add_constant, self.device.index
        stream = "0" if index is None else f"{bind(compat.get_raw_stream)}({bind(index)})"
        values = _convert_pointers(self.arguments, lambda tensor: tensor)
        arguments = "".join(f"{codegen.format_value(value)[1]}, " for value in values)
        module, event = bind(hooks), bind(hooks.CudaLaunchEvent(self.name))
        codegen.add_line(f"if {module}.registered: {module}.notify_hooks({event})")
        codegen.add_line(
            f"{bind(getattr(load_extension(), self.name))}({arguments}{bind(index or 0)}, {stream})"
        )


def _convert_pointers(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with each tensor converted, and 0 for each None."""
    if isinstance(value, tuple):
        return tuple([_convert_pointers(item, convert) for item in value])
    if isinstance(value, torch.Tensor):
        return convert(value)
    return 0 if value is None else value


@functools.cache
def _get_build_id() -> str:
    """Tells one build of the extension from another."""
    status = os.stat(str(load_extension().__file__))
    return f"the build of {status.st_size} bytes at {status.st_mtime_ns}"


@functools.cache  # once, however many such GPUs there are
def _warn_once(reason: str) -> str:
    warnings.warn(f"sublayers continues with its Triton kernels: {reason}", stacklevel=2)
    return reason
