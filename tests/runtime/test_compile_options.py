"""Our kernels are compiled with explicit options, and other kernels with Triton's defaults."""

import pytest

from environment import BENCHMARKS_PATH, ON_GPU, assert_success, run_python

pytestmark = [
    pytest.mark.quick,
    pytest.mark.compiles,
    pytest.mark.skipif(ON_GPU, reason="the stub driver cannot share a process with a real driver"),
]

SCRIPT = """
import json, os, warnings
from pathlib import Path
import torch, triton
import stub_driver, sublayers

def print_fp_fusion(module, function, name, files, *_):
    print(name, json.loads(Path(files[f"{name}.json"]).read_text())["enable_fp_fusion"])

@triton.jit
def user_kernel(pointer):
    pass

with stub_driver.activate(assemble=False), sublayers.use_backend("triton"):
    triton.knobs.runtime.kernel_load_end_hook.add(print_fp_fusion)
    x = torch.zeros(4, 32)
    with warnings.catch_warnings(action="error"):
        sublayers.glu(x, x)
    user_kernel[(1,)](x)
    print(os.environ.get("TRITON_DEFAULT_FP_FUSION"))
"""


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    path = tmp_path / "script.py"  # `triton.jit` reads the source from a file.
    path.write_text(SCRIPT)
    return lambda **variables: assert_success(
        run_python(path, PYTHONPATH=BENCHMARKS_PATH, **variables)
    ).splitlines()


def test_kernels_compile_with_warnings_as_errors(run_script):
    library_kernel, _, variable = run_script()
    assert (library_kernel, variable) == ("glu_kernel True", "None")


def test_the_fp_fusion_default_applies_only_to_user_kernels(run_script):
    assert run_script(TRITON_DEFAULT_FP_FUSION="0") == ["glu_kernel True", "user_kernel False", "0"]
