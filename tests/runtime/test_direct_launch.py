"""The direct launch, which the interpreter never runs, under Triton's real launcher and a stub driver."""

import re

import pytest

from environment import BENCHMARKS_PATH, ON_GPU, ROOT, assert_success, run_python

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stub driver cannot share a process with a real driver")


def run_with_stub_driver(*arguments):
    return run_python(*arguments, PYTHONPATH=BENCHMARKS_PATH)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "extent", [pytest.param("each", marks=pytest.mark.quick), pytest.param("all", marks=pytest.mark.full)]
)
def test_every_kernel_gets_the_arguments_of_tritons_own_launcher(extent):
    sources = "".join(path.read_text() for path in (ROOT / "triton_kernels").rglob("*.py"))
    compared = assert_success(run_with_stub_driver("tests/support/direct_launch.py", extent))
    assert {*compared.split()} == {*re.findall(r"@triton\.jit[^:]*?def (\w+_kernel)\(", sources)}


def test_a_wrong_address_in_a_plan_is_caught():
    process = run_with_stub_driver("tests/support/direct_launch.py", "mutated", "glu_packed")
    assert "AssertionError: the launches differ" in process.stderr


def test_host_time_fails_if_a_row_launches_nothing():
    process = run_python("benchmarks/host_time.py", "--row", "glu", "--runs", 1, SUBLAYERS_BACKEND="torch")
    assert process.returncode == 1
    assert "glu launched no kernel" in process.stderr
