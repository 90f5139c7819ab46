"""The inline PTX that decodes packed weights, which the interpreter does not run."""

import pytest
import torch

pytestmark = pytest.mark.compiles


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weight_format", ["fp8", pytest.param("fp8-e8m0", marks=pytest.mark.full), "mxfp4"])
def test_every_code_decodes_as_in_pytorch(call_in_worker, weight_format, dtype):
    call_in_worker("ptx_probes:check_all_codes_decode", weight_format, dtype)


@pytest.mark.quick
def test_gemv_forward_and_grouped_backward_on_mxfp4_match_float64(call_in_worker):
    kernels = call_in_worker("ptx_cases:check_sample", "glu_experts", "mxfp4-decode", 90)
    expected = {f"experts_{name}_kernel" for name in ("gemv_up", "gemv_down", "gate_backward", "project")}
    assert expected <= {kernel.partition("(")[0] for kernel in kernels}
