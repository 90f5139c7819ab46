"""What an earlier release stored still opens, and gives that release's outputs and gradients.

tests/support/released.py wrote each directory: 0.1.0 at commit b3a38e3, and 0.2.0 at 0ef913d.
Never regenerate their files.
"""

from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import released
import sublayers
from environment import DEVICE
from stacks import assert_close, on_kernels

DIRECTORY = Path(__file__).parent
MODULES = [f"{release}/{name}" for release, names in released.CASES_BY_RELEASE.items() for name in names]
PROGRAMS = ["0.1.0/program", "0.2.0/program", "0.2.0/program-added-in-0.2.0"]
pytestmark = pytest.mark.quick


def load(path):
    return torch.load(path, DEVICE, weights_only=False)


def results(module, call):
    return released.results(module, lambda module, x: call(module, x.to(DEVICE)))


@pytest.mark.parametrize("case", MODULES)
def test_pickled_module_and_state_dict(case):
    name = Path(case).name
    build, call = released.CASES[name]
    fresh = build().to(DEVICE).eval()  # First, as it imports the library that the pickle names.
    stored = load(DIRECTORY / f"{case}.pt")
    fresh.load_state_dict(stored["state dict"])
    assert_close(results(fresh, call), stored["results"])

    module, original_class = stored["module"], type(fresh)
    if name.startswith("patched"):
        # Equal launches show that the pickle kept every patched module, and the options of `patch`.
        sublayers.patch(fresh, **released.PATCH_OPTIONS.get(name, {}))
        with on_kernels() as expected_launches:
            results(fresh, call)
        with on_kernels() as launches:
            assert_close(results(module, call), stored["results"])
        assert launches == expected_launches
    else:
        assert_close(results(module, call), stored["results"])
    sublayers.unpatch(module)
    assert type(module) is original_class


@pytest.mark.parametrize("release", released.CASES_BY_RELEASE)
@torch.no_grad()
def test_pickled_cache_streams_on(release):
    stored = load(DIRECTORY / release / "cache.pt")
    assert_close(stored["module"](released.sample().to(DEVICE), cache=stored["cache"]), stored["output"])
    assert stored["cache"].length == 4


@pytest.mark.parametrize("case", PROGRAMS)
def test_exported_program_with_every_function(case):
    program = torch.export.load(DIRECTORY / f"{case}.pt2")
    assert sum("sublayers" in str(node.target) for node in program.graph.nodes) == 8
    module = move_to_device_pass(program, DEVICE).module()
    expected = load(DIRECTORY / f"{case}.pt")
    assert_close(results(module, lambda module, x: module(x)), expected)
    with on_kernels():
        assert_close(results(module, lambda module, x: module(x)), expected)
