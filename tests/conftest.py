import gc
import os
import sys
from unittest import mock

import pytest
import torch

import environment


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every option with every other, and the slow tests")
    parser.addoption("--function", help="only the generic tests of this public function")


def pytest_configure(config):
    if environment.HOST_EXTENSION:
        sys.modules["sublayers._C"] = environment.load_extension(environment.HOST_EXTENSION)
    if config.getoption("numprocesses", None):
        # For the workers and their subprocesses, whose idle OpenMP and OpenBLAS threads would spin.
        os.environ["OMP_NUM_THREADS"] = "1"
    if not environment.ON_GPU:
        # Without its device, each of these formats a stack trace at every `torch.manual_seed`.
        for device_module in (torch.cuda, torch.xpu, torch.mtia):
            device_module.manual_seed_all = lambda seed: None


def pytest_collection_finish():
    gc.freeze()  # a full collection would otherwise traverse every imported library


def pytest_unconfigure():
    gc.unfreeze()  # at exit, nanobind would report Triton's frozen types as leaks


def get_function_name(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    opinfo = parameters["pair"].opinfo if "pair" in parameters else parameters.get("opinfo")
    return getattr(opinfo, "name", None)


def pytest_itemcollected(item):
    if item.get_closest_marker("torchscript"):
        item.add_marker(pytest.mark.quick)
        reason = f"torch {torch.__version__} has no torch.jit.script; make test-oldest runs this test"
        item.add_marker(pytest.mark.skipif(not hasattr(torch.jit, "script"), reason=reason))


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if item.get_closest_marker("full") and not config.getoption("--full"):
            return False
        return config.getoption("--function") in (None, get_function_name(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    for item in items:
        if item.get_closest_marker("gpu") and not environment.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _fuse_small_calls():
    """The tests' models are tiny, so on a GPU they would run their original forward."""
    from sublayers.adapters import _profitability

    with mock.patch.multiple(_profitability, _MAX_LAUNCH_BOUND_PAIRS=-1, _MAX_LAUNCH_BOUND_PREACTS=-1):
        yield


@pytest.fixture(autouse=True)
def _clear_plans():
    """A plan would outlive the constants that a test patches."""
    from sublayers._runtime.dispatch import selection, validation
    from sublayers._runtime.launch import plan_cache

    plan_cache.clear()
    selection._orders.clear()
    validation._validated.clear()


@pytest.fixture(autouse=True)
def _reset_issued_warnings():
    """A warning that is issued once in a process would otherwise reach only the first test."""
    from sublayers._ops.fp8 import precision
    from sublayers.nn import _replayable

    _replayable._issued_warnings.clear()
    precision._issued_warnings.clear()


@pytest.fixture(autouse=bool(environment.HOST_EXTENSION))
def _check_bank_conflicts():
    """On the emulator, only a line that explains why with "// bank conflicts:" may have any."""
    import host_build

    host_build.pop_bank_report()
    yield
    assert not [row for row in host_build.pop_bank_report() if row.actual > row.ideal and not row.is_allowed]


@pytest.fixture
def device():
    return environment.DEVICE
