"""Whether a backend can run on a device at all."""

import functools
import importlib.util

import torch

from .. import compat, config
from ..hardware import MIN_ARCH, get_gpu
from ..launch import extension


def has_kernels(x: torch.Tensor) -> bool:
    """False where "auto" would run PyTorch for any call on the device of `x`, and none is forced."""
    current = config.current
    if current.backend != "auto" or current.simulated_backends:
        return True
    return x.is_cuda and (torch.compiler.is_compiling() or _has_kernels(x.get_device()))


@functools.cache
def _has_kernels(index: int) -> bool:
    return any(
        get_unsupported_reason(backend, torch.device("cuda", index)) is None for backend in ("triton", "cuda")
    )


def get_unsupported_reason(backend: str, device: torch.device) -> str | None:
    """Why the kernels of `backend` cannot run on `device`, or None if they can."""
    if device.type == "cuda":
        if torch.version.hip:
            return "the kernels are written for NVIDIA GPUs, and this is a ROCm build of PyTorch"
        gpu = get_gpu(device)
        if gpu.arch < MIN_ARCH:
            return f"the kernels need sm_{MIN_ARCH} or newer, and {gpu.name} is sm_{gpu.arch}"
    elif backend in config.current.simulated_backends:
        return None
    if backend != "triton":
        return extension.get_unsupported_reason(device)
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" or (device.type == "cpu" and compat.is_triton_interpreted()):
        return None
    return (
        f"Triton kernels need CUDA tensors, got tensors on {device}; to interpret them on the CPU, "
        "set TRITON_INTERPRET=1 before Python starts"
    )
