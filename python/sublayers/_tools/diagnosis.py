"""Finds what a machine lacks for a GPU to be used, and for Triton to compile and launch on it."""

import ctypes
import importlib.util
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from .._core.hardware import KNOWN_GPUS, describe


def missing_gpu() -> str:
    """Why PyTorch sees no GPU."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "NVIDIA's driver library, libcuda.so.1, is not found"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value // 1000 < int(torch.version.cuda.partition(".")[0]):
        return f"the driver supports CUDA {version.value // 1000}, and torch needs {torch.version.cuda}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}"
    return "the driver finds none"


def triton_faults() -> Iterator[str]:
    """What would stop Triton at its first launch, when it builds a C extension against the driver."""
    if importlib.util.find_spec("triton") is None:
        return
    from triton import knobs

    if (chosen := os.environ.get("CC")) is not None and not shutil.which(chosen):
        yield f"CC names {chosen!r}, which is no program: Triton needs a C compiler for its launcher"
    elif chosen is None and not (shutil.which("gcc") or shutil.which("clang")):
        yield "there is no C compiler for Triton's launcher: install gcc or clang, or set CC"
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        yield f"the Python headers are missing ({header}): install python3-dev or python3-devel"
    if not _finds_libcuda(knobs.nvidia.libcuda_path):
        yield "Triton does not find libcuda.so.1: install NVIDIA's driver, or set TRITON_LIBCUDA_PATH"
    if fault := _probe_ptxas():
        yield fault
    if fault := _cache_fault(Path(knobs.cache.dir)):
        yield f"Triton's cache, {knobs.cache.dir}, {fault}: set TRITON_CACHE_DIR"


def _probe_ptxas() -> str | None:
    """Triton ships two binaries, and selects one by architecture. Without a GPU, both are probed."""
    from triton.backends.nvidia.compiler import get_ptxas

    for arch in [describe(torch.device("cuda")).arch] if torch.cuda.is_available() else KNOWN_GPUS:
        try:
            get_ptxas(arch)  # It runs the binary.
        except (RuntimeError, OSError) as error:
            return (
                f"Triton's assembler for sm_{arch} does not run ({error}): reinstall Triton, or set "
                "TRITON_PTXAS_PATH for ptxas and TRITON_PTXAS_BLACKWELL_PATH for ptxas-blackwell"
            )
    return None


def _finds_libcuda(chosen: str | None) -> bool:
    if chosen:
        return Path(chosen, "libcuda.so.1").exists()
    try:
        ctypes.CDLL("libcuda.so.1")  # The loader looks where Triton does: ldconfig and LD_LIBRARY_PATH.
    except OSError:
        return False
    return True


def _cache_fault(folder: Path) -> str | None:
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return "is on a file system mounted noexec" if os.statvfs(existing).f_flag & os.ST_NOEXEC else None
