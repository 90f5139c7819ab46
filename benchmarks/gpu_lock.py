"""An inter-process GPU lock: one process measures, while the others compile or wait."""

import contextlib
import faulthandler
import fcntl
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch._dynamo.callback import CompilationCallbackHandler
from torch._inductor.runtime.benchmarking import InductorBenchmarker, TritonBenchmarker
from triton.backends.nvidia import driver


class GpuLock:
    """A lock on `path`, which the OS releases if its holder dies. One for each process.

    A process that holds it for `timeout` seconds at a time prints its stack and exits, since a kernel that
    hangs would otherwise block all the others.
    """

    def __init__(self, path: Path, timeout: float | None) -> None:
        self._file, self._is_locked, self._timeout = path.open("a"), False, timeout

    @contextlib.contextmanager
    def hold(self, is_locked: bool = True) -> Iterator[None]:
        was_locked = self._is_locked
        self._set_locked(is_locked)
        try:
            yield
        finally:
            self._set_locked(was_locked)

    def release_during_compilation(self) -> None:
        """Triton and Dynamo release the lock to compile, and Inductor reacquires it to autotune."""
        for owner, name, is_locked in (
            (triton.compiler, "compile", False),
            # Triton 3.6 builds a launcher in C for each kernel.
            *[(driver, "compile_module_from_src", False)] * triton.__version__.startswith("3.6."),
            (InductorBenchmarker, "benchmark_gpu", True),
            (TritonBenchmarker, "benchmark_gpu", True),
        ):
            setattr(owner, name, self._wrap(getattr(owner, name), is_locked))
        # Dynamo wraps each compilation in this, backward's too. Unlike callbacks, it outlives a reset.
        install = CompilationCallbackHandler.install_callbacks

        @contextlib.contextmanager
        def install_unlocked(*arguments: Any) -> Iterator[None]:
            with self.hold(False), install(*arguments):
                yield

        CompilationCallbackHandler.install_callbacks = install_unlocked  # type: ignore[method-assign, assignment]

    def _wrap(self, function: Callable[..., Any], is_locked: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.hold(is_locked):
                return function(*args, **kwargs)

        return wrapper

    def _set_locked(self, is_locked: bool) -> None:
        if is_locked == self._is_locked:
            return
        try:
            if not is_locked and torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN)
            self._is_locked = is_locked
            if is_locked and self._timeout:
                faulthandler.dump_traceback_later(self._timeout, exit=True)
            elif self._timeout:
                faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def create_lock_file() -> Iterator[Path]:
    """Also gives the workers an empty tuning cache, so that they neither use nor replace a user's timings.

    What "auto" stores there is measured under the lock, though beside the other workers' compilers.
    """
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SUBLAYERS_CACHE_DIR"] = directory
        yield Path(directory, "gpu.lock")


@functools.cache
def get_gpu_lock(path: Path, timeout: float | None = None) -> GpuLock:
    """This process's lock. CUDA and cuBLAS are initialised without holding it."""
    lock = GpuLock(path, timeout)
    lock.release_during_compilation()
    matrix = torch.ones(64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    (matrix @ matrix).sum().item()
    return lock
