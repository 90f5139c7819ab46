"""The properties of a GPU that tile choice and dispatch depend on."""

import contextlib
import functools
import math
from typing import NamedTuple

import torch

from . import compat, config

MIN_ARCH = 80

_NO_CONTEXT = contextlib.nullcontext()


class Gpu(NamedTuple):
    name: str
    arch: int  # compute capability: 90 is sm_90
    num_sms: int
    shared_bytes: int  # the most that one block may use

    @property
    def has_large_smem(self) -> bool:
        """Whether tensor cores read shared memory directly, and there is plenty of it."""
        return self.arch >= 90 and self.shared_bytes >= 227 * 1024


KNOWN_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("A100", 80, 108, 163 * 1024),
        Gpu("RTX 4090", 89, 128, 99 * 1024),
        Gpu("H100", 90, 132, 227 * 1024),
        Gpu("B200", 100, 148, 227 * 1024),
        Gpu("RTX 5090", 120, 170, 99 * 1024),
    )
}

# Few SMs, so that persistent kernels iterate even on small problems.
_SIMULATED = KNOWN_GPUS[90]._replace(name="simulated H100", num_sms=3)


def get_gpu(device: torch.device) -> Gpu:
    """The GPU behind `device`, or the simulated one where kernels are interpreted or only compiled."""
    if device.type != "cuda":
        return config.current.simulated_gpu or _SIMULATED
    return _query_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _query_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(
        properties.name,
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        getattr(properties, "shared_memory_per_block_optin", 0),  # ROCm has none, and gets no kernel
    )


def simulate_gpu(gpu: Gpu, backends: tuple[str, ...] = ()) -> contextlib.AbstractContextManager[None]:
    """Launch for CPU and meta tensors what would be launched on `gpu`. "auto" may use `backends` for them."""
    return config.override_config(simulated_gpu=gpu, simulated_backends=backends)


def is_capturing(device: torch.device) -> bool:
    """Whether launches on `device` go into a CUDA graph, so that no result can be read."""
    if device.type != "cuda":
        return False
    with set_device(device):
        return torch.cuda.is_current_stream_capturing()


def set_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """`torch.cuda.device`, without its microseconds where `device` is current already or is no GPU."""
    is_current = device.type != "cuda" or device.index == compat.get_current_device()
    return _NO_CONTEXT if is_current else torch.cuda.device(device)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts to on `device`, or None where it is off."""
    kind = device.type
    # torch 2.11 cannot compile `is_autocast_available`.
    if (kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's own setting lets matmuls of this dtype round their inputs to TF32."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_tma_addressable(*tensors: torch.Tensor) -> bool:
    """Whether each tensor starts, and steps along every axis but its dense last one, by 16 bytes."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if inner != 1 or 0 in outer or math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.itemsize) % 16:
            return False
    return True
