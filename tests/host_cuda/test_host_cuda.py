"""Runs the CUDA kernels' source in the emulator, under the sanitizers, and tests the emulator itself."""

import subprocess

import pytest

import host_build
from environment import HOST_EXTENSION, ON_GPU, ROOT, assert_success, run_python

pytestmark = pytest.mark.skipif(
    ON_GPU or HOST_EXTENSION is not None or host_build.NVCC is None,
    reason="needs the CUDA toolkit's headers, and a GPU runs the kernels itself",
)

GENERIC_TESTS = (
    "generic/test_accuracy.py",
    "generic/test_edge_cases.py",
    "generic/test_autograd.py",
    "host_cuda/test_host_kernels.py",
    "rel_attention/test_rel_attention.py",
    "rel_attention/test_rel_attention_cuda.py",
    "rel_attention/test_rel_attention_packed.py",
    "rel_attention/test_rel_attention_terms.py",
    "token_mix/test_token_mix.py",
    "token_mix/test_token_mix_cuda.py",
    "token_mix/test_token_mix_long.py",
)


@pytest.mark.parametrize("functions", ["glu", "rel_attention", "token_ or spatial_gate"])
def test_generic_tests_pass(functions, request):
    full_options = ["--full", "tests/generic/test_stress.py"] if request.config.getoption("--full") else []
    paths = [f"tests/{name}" for name in GENERIC_TESTS]
    variables = host_build.get_environment(host_build.build_target("extension"))
    selection = ["-k", f"cuda and ({functions})", "-p", "no:cacheprovider"]
    # A sanitizer ends the process, which would lose captured output.
    process = run_python(
        "-m", "pytest", "-q", "--capture=sys", *selection, *full_options, *paths, **variables
    )
    assert " passed" in assert_success(process)


WITHOUT_TRITON = """
import sys

import torch
from environment import DEVICE, HOST_EXTENSION, load_extension

sys.modules["triton"] = None
from generic import check_backend
from sublayers._testing.registry import OPINFOS

sys.modules["sublayers._C"] = load_extension(HOST_EXTENSION)
for opinfo in OPINFOS.values():
    if "cuda" in opinfo.op.forward.kernels:
        check_backend(opinfo, "cuda", opinfo.basic.make_arguments(DEVICE, torch.bfloat16))
"""


def test_every_cuda_function_trains_without_triton():
    variables = host_build.get_environment(host_build.build_target("extension"))
    assert_success(run_python("-c", WITHOUT_TRITON, cwd=ROOT / "tests/support", **variables))


def run_buggy_kernel(bug):
    return subprocess.run([host_build.build_target("buggy_kernel"), bug], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("global overrun", "heap-buffer-overflow"),
        ("misaligned load", "misaligned address"),
        ("misaligned copy", "cp.async: misaligned global address"),
        ("shared overrun", "out-of-bounds shared memory access"),
        ("direct access", "SEGV"),
        ("missing wait", "pending cp.async"),
        ("unfinished copy", "still in flight"),
        ("missing barrier", "data race with an earlier write"),
        ("missing warp barrier", "data race with an earlier write"),
        ("early overwrite", "data race with an earlier read"),
        ("divergent barrier", "not all threads reach"),
        ("divergent warp", "not all threads reach"),
    ],
)
def test_emulator_reports_bug(bug, message):
    process = run_buggy_kernel(bug)
    assert process.returncode != 0
    assert message in process.stderr


@pytest.mark.parametrize(("bug", "max_ways"), [("none", 1), ("no swizzle", 8)])
def test_emulator_counts_bank_conflicts(bug, max_ways):
    result, _, report = assert_success(run_buggy_kernel(bug)).partition("\n")
    assert float(result) == 16 * 0.5 * 0.5
    assert max(stats.actual / stats.ideal for stats in host_build.parse_bank_report(report)) == max_ways


@pytest.mark.full
def test_fragment_layouts_match_cute(tmp_path):
    headers = ROOT / "build" / "headers" / "cutlass_library" / "source" / "include"
    if not headers.exists():
        pytest.skip("`make test` fetches CuTe's headers")
    source, program = host_build.EMULATOR / "compare_with_cute.cpp", tmp_path / "compare_with_cute"
    subprocess.run([*host_build.get_compiler_command(), f"-I{headers}", source, "-o", program], check=True)
    assert subprocess.check_output([program], text=True) == f"{32 * (2 * 16 + 2 * 8)} matches, 0 mismatches\n"
