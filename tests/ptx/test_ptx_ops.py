"""The PTX that Triton emits for each op, executed by the simulator and compared with float64."""

import re

import pytest

from environment import ROOT
from sublayers._ops.fp8.precision import MIN_FP8_ARCH
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.compiles

ARCHS = (80, 90)
# Without --full, each op runs one sample: the basic one on sm_90, unless it is listed here. Between them they
# execute mma.sync, cp.async, wgmma and TMA.
QUICK_CASES = {
    "glu": ("basic", 80),
    "glu_ffn": ("silu-tiles", 90),
    "glu_ffn_packed": ("basic", 80),
    "lora_gate": ("tiles", 90),
    "glu_experts": ("tiles", 90),
    "expert_linear": ("basic", 80),
    "token_mlp": ("basic", 80),
    "rel_attention_varlen": ("basic", 80),
}


@pytest.mark.parametrize("op_name", OPINFOS)
def test_quick_case_matches_float64(call_in_worker, op_name):
    assert call_in_worker("ptx_cases:check_sample", op_name, *QUICK_CASES.get(op_name, ("basic", 90)))


@pytest.mark.full
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("op_name", "sample_name"),
    [
        (op_name, sample_name)
        for op_name, opinfo in OPINFOS.items()
        for sample_name in ["basic", *(sample.name for sample in opinfo.samples if not sample.slow)]
    ],
)
def test_sample_matches_float64(call_in_worker, op_name, sample_name, arch):
    """`check_sample` also fails if a sample that is not empty launches no kernel."""
    if op_name.startswith("glu_ffn") and sample_name.startswith("fp8") and arch < MIN_FP8_ARCH:
        pytest.skip("this architecture has no FP8")
    call_in_worker("ptx_cases:check_sample", op_name, sample_name, arch)


@pytest.mark.full
@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fp8_kernels_quantize_as_pytorch_does(call_in_worker, dtype, arch):
    assert len(call_in_worker("ptx_cases:check_fp8_quantizer", dtype, arch)) == 4


@pytest.mark.full
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("op_name", OPINFOS)
def test_every_default_kernel_is_executed_and_matches_float64(call_in_worker, op_name, arch):
    default_kernels = call_in_worker("ptx_cases:get_default_specializations", op_name, arch)
    executed_kernels = call_in_worker("ptx_cases:check_default_kernels", op_name, arch)
    assert default_kernels
    assert not default_kernels.keys() - executed_kernels


@pytest.mark.quick
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("op_name", OPINFOS)
def test_reduced_shapes_launch_every_default_kernel(call_in_worker, op_name, arch):
    """A new default that the test above would miss fails here too, without --full."""
    missing_kernels = call_in_worker("ptx_cases:get_unplanned_kernels", op_name, arch)
    assert not missing_kernels, "add a shape to ptx_cases.REDUCED_SHAPES"


def test_every_kernel_in_the_source_is_launched_by_a_simulated_case(call_in_worker):
    sources = "".join(path.read_text() for path in (ROOT / "triton_kernels").rglob("*.py"))
    defined_names = set(re.findall(r"@triton\.jit[^:]*?def (\w+_kernel)\(", sources))
    assert call_in_worker("ptx_cases:get_launched_kernel_names", ARCHS) == defined_names
