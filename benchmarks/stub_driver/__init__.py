"""Triton's real JIT and launcher on CPU tensors, over a driver that launches nothing.

It shows what a launch costs the host, and what the driver receives. Results hold no values. The process
must have neither Triton's interpreter on nor a real driver loaded.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.backends.nvidia.compiler import CUDABackend

from sublayers._runtime.hardware import KNOWN_GPUS, Gpu, simulate_gpu

STREAM = 0x57EA


class Launch(NamedTuple):
    kernel: str
    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    parameters: tuple[bytes, ...]


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


_Listener = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
_loaded: dict[int, tuple[str, list[int]]] = {}  # each function's name, and the sizes of its parameters


@contextlib.contextmanager
def activate(gpu: Gpu = KNOWN_GPUS[90], assemble: bool = True) -> Iterator[None]:
    """Inside, "auto" runs Triton's kernels for CPU tensors as it would on `gpu`, without validation.

    Unless `assemble`, compiling stops at PTX, which takes half the time; that uses a separate cache.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, SUBLAYERS_VERIFY="0"))
        if not assemble:
            stack.enter_context(mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{triton.knobs.cache.dir}-ptx"))
            stack.enter_context(mock.patch.object(CUDABackend, "make_cubin", return_value=b"no code"))
        ctypes.c_int.in_dll(_load_library(), "stub_shared_bytes").value = gpu.shared_bytes
        active = nvidia.CudaDriver()
        active.get_current_device = lambda: gpu.arch  # Triton keeps one cache of kernels for each device
        active.get_current_stream = lambda device: STREAM
        active.get_device_capability = lambda device: divmod(gpu.arch, 10)
        triton.runtime.driver.set_active(active)
        stack.enter_context(simulate_gpu(gpu, ("triton",)))
        yield


def get_launch_count() -> int:
    return ctypes.c_long.in_dll(_load_library(), "stub_launches").value


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Yields the list of launches, each as the driver gets it."""
    launches: list[Launch] = []

    def record_launch(pointer: Any, function: int, parameters: Any) -> None:
        config, (name, sizes) = pointer.contents, _loaded[function]
        values = tuple(ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes))
        shape = tuple(config.grid), tuple(config.block), config.shared_bytes
        launches.append(Launch(name, function, *shape, config.stream, values))

    listener, slot = _Listener(record_launch), ctypes.c_void_p.in_dll(_load_library(), "stub_listener")
    slot.value = ctypes.cast(listener, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        slot.value = None


@functools.cache
def _load_library() -> ctypes.CDLL:
    if torch.cuda.is_available() or triton.knobs.runtime.interpret:
        raise RuntimeError("the stub driver needs a process with no GPU and without TRITON_INTERPRET")
    directory = tempfile.TemporaryDirectory()
    path, headers = Path(directory.name, "libcuda.so.1"), Path(nvidia.__file__).with_name("include")
    flags = "-shared", "-fPIC", "-O2", f"-Wl,-soname,{path.name}", f"-I{headers}"
    subprocess.run(["cc", *flags, str(Path(__file__).with_name("libcuda.c")), "-o", str(path)], check=True)
    triton.knobs.nvidia.libcuda_path = directory.name
    triton.knobs.runtime.kernel_load_end_hook.add(_record_kernel)
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    library.directory = directory  # type: ignore[attr-defined]  # Triton links against the file for each launcher
    return library


def _record_kernel(module: int, function: int, name: str, files: dict[str, str], *_: Any) -> None:
    ptx = Path(files[f"{name}.ptx"]).read_text()
    declared = ptx.partition(f".entry {name}(")[2].partition(")")[0].split(",")
    sizes = []
    for parameter in declared:
        (bits,), count = re.findall(r"\.[busf](\d+)\b", parameter), re.findall(r"\[(\d+)\]", parameter)
        sizes.append(int(bits) // 8 * int(count[0] if count else 1))
    _loaded[function] = name, sizes
