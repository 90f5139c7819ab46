"""Parameters and helpers that the generic tests share."""

import contextlib
import importlib
from pathlib import Path
from unittest import mock

import pytest

from environment import BACKENDS, ON_GPU
from sublayers._runtime.launch import capture, extension, hooks
from sublayers._testing.harness import compute_expected, get_candidate_pairs, run_fwd_bwd, run_pair
from sublayers._testing.registry import OPINFOS

OPINFO_BACKENDS = [
    (opinfo, backend) for opinfo in OPINFOS.values() for backend in opinfo.backends if backend in BACKENDS
]

parametrize_opinfos = pytest.mark.parametrize("opinfo", OPINFOS.values(), ids=OPINFOS)
parametrize_backends = pytest.mark.parametrize(
    ("opinfo", "backend"),
    OPINFO_BACKENDS,
    ids=[f"{opinfo.name}-{backend}" for opinfo, backend in OPINFO_BACKENDS],
)


def require_pairs(opinfo, backend, arguments):
    pairs = get_candidate_pairs(opinfo, arguments, backend)
    assert pairs, f"{backend} has no candidate for these arguments"
    return pairs


def check_backend(opinfo, backend, arguments, grad=None):
    """Every candidate of the backend gives the reference's output and gradients."""
    expected = compute_expected(opinfo, arguments, grad)
    for pair in require_pairs(opinfo, backend, arguments):
        expected.assert_close(run_pair(pair, arguments, grad=grad))


@contextlib.contextmanager
def skip_kernels():
    """Skips the slow part of a call on a CPU. A plan that is captured meanwhile still runs its kernels."""
    from sublayers.triton_kernels import launch  # one test imports this file without Triton

    with contextlib.ExitStack() as stack:
        for launch_type in () if ON_GPU else (launch.TritonLaunch, extension._CudaLaunch):
            stack.enter_context(mock.patch.object(launch_type, "run"))
        yield


@contextlib.contextmanager
def apply_mutation(mutation, directory):
    module = importlib.import_module(f"sublayers.triton_kernels.{mutation.module}")
    source = Path(module.__file__).read_text()
    assert mutation.original in source
    mutant = directory / "mutant.py"  # Triton reads a kernel's source from its file
    mutant.write_text(source.replace(mutation.original, mutation.mutated))
    original = dict(vars(module))
    exec(compile(mutant.read_text(), str(mutant), "exec"), vars(module))
    try:
        yield
    finally:
        vars(module).update(original)


def set_launch_hook(monkeypatch, hook):
    """Call `hook(kernel, arguments)` before each Triton launch, replacing any other hook."""
    monkeypatch.setattr(hooks, "registered", [(hooks.TritonLaunchEvent, lambda event: hook(*event))])


def warm_up(pair, arguments):
    """After these two calls, the next one of the same signature replays a plan."""
    patch_logger = mock.patch.object(capture.logger, "info")
    with pair.activate(), skip_kernels(), patch_logger as log_info:
        for _ in range(2 * (pair.backend != "torch")):
            run_fwd_bwd(pair.opinfo.function, arguments)
    assert not log_info.called, log_info.call_args


def drop_zero_gradients(opinfo, expected, results):
    """The results that the comparator can check; the others are checked here.

    If no query has two unmasked keys, every gradient but that of `v` is exactly zero, in eager too, and
    the comparator allows no error. The kernels subtract two roundings of one sum there. For unit inputs,
    whose gradients are otherwise near 1, that must leave less than one rounding of 1 to float16.
    """
    if not opinfo.name.startswith("rel_attention") or expected.exact["q"].any():
        return results
    for name in results.keys() - {"output", "v"}:
        assert not expected.exact[name].any(), name
        assert (results[name].abs() < 2**-11).all(), name
    return {name: results[name] for name in results.keys() & {"output", "v"}}
