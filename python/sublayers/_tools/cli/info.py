"""Show versions, the GPU, the architectures built, and why a backend would fail."""

import argparse
import contextlib
import importlib.metadata
import platform
from typing import Any

import torch

from ..._runtime.dispatch import backends, disk_cache
from ..._runtime.hardware import get_gpu
from ..._runtime.launch import extension
from .. import diagnosis

NO_GPU_NOTICE = "No GPU: these are CPU figures, and say nothing about the kernels."


def get_default_device() -> torch.device:
    return torch.device(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")


def get_environment() -> dict[str, Any]:
    """What a measurement depends on. "gpu" is None where there is none."""
    device = get_default_device()
    gpu = get_gpu(device) if device.type == "cuda" else None
    environment: dict[str, Any] = {
        "device": device.type,
        "gpu": gpu.name if gpu else None,
        "architecture": f"sm_{gpu.arch}" if gpu else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in ("sublayers", "triton", "liger-kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            environment[package] = importlib.metadata.version(package)
    return environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> int:
    environment = get_environment()
    if environment["gpu"] is None:
        environment["no gpu because"] = diagnosis.explain_missing_gpu()
    try:
        module = extension.load_extension()
        environment["built for"] = f"{module.architectures}, with CUDA {module.cuda_version}"
    except ImportError:
        environment["built for"] = None
    environment["backend torch"] = "available"
    setup_errors = list(diagnosis.find_triton_setup_errors())
    for backend in ("triton", "cuda"):
        reason = backends.get_unsupported_reason(backend, get_default_device())
        if backend == "triton" and environment["gpu"] and setup_errors:
            reason = reason or "it would fail at its first launch"
        environment[f"backend {backend}"] = f"unavailable: {reason}" if reason else "available"
    environment["tuning cache"] = disk_cache.get_cache_directory()
    for name, value in environment.items():
        print(f"{name:<16}{'none' if value is None else value}")
    for message in setup_errors:
        print(f"{'triton on a gpu':<16}{message}")
    return 0
