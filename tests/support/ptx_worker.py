"""A process in which Triton compiles, since the tests' own process has Triton's interpreter on."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path

import pytest


@contextlib.contextmanager
def start_worker():
    """Yields a function that calls "module:function" in the worker, and returns or raises what that does."""
    from environment import ON_GPU  # which turns the interpreter on, so the worker must not import it

    if ON_GPU:
        pytest.skip("the stub driver cannot share a process with a real driver")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, _initialize_worker) as executor:
        yield lambda name, *args, **kwargs: executor.submit(_call_by_name, name, args, kwargs).result()


def _initialize_worker():
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))


def _call_by_name(name, args, kwargs):
    return pkgutil.resolve_name(name)(*args, **kwargs)
