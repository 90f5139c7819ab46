"""The PyTorch backend as it runs on a GPU, where it is the library candidate."""

from unittest import mock

import pytest
import torch.nn.functional as F

import sublayers
from environment import DEVICE
from generic import check_backend
from sublayers._ops.rel_attention import backend_torch, torch_blocks
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.registry import OPINFOS

OPINFO = OPINFOS["rel_attention"]
SAMPLES = {sample.name: sample for sample in OPINFO.samples}


@pytest.fixture
def sdpa(monkeypatch):
    """Selects the GPU's path with several blocks for each sample, and counts the calls of SDPA."""
    for module in (torch_blocks, backend_torch):
        monkeypatch.setattr(module, "is_on_cpu", lambda tensor: False)
    monkeypatch.setattr(torch_blocks, "_MAX_SCRATCH_BYTES", 2**16)
    monkeypatch.setattr(F, "scaled_dot_product_attention", mock.Mock(wraps=F.scaled_dot_product_attention))
    return F.scaled_dot_product_attention


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "uses_sdpa"),
    [
        *((name, True) for name in ("two-sided-64", "nan-in-masked-keys", "masked-queries", "deberta")),
        *((name, True) for name in ("wavlm", "shaw", "no-table", "offset-4-sigma-float32", "enformer")),
        *((name, False) for name in ("dropout", "causal-41", "documents", "head-of-one")),
    ],
)
def test_sdpa_serves_only_inference_with_padding_masks(name, uses_sdpa, sdpa):
    arguments = SAMPLES[name].make_arguments(DEVICE) | ({"dropout_p": 0.0} if uses_sdpa else {})
    check_backend(OPINFO, "torch", arguments)
    assert not sdpa.called
    with sublayers.use_backend("torch"):
        results = run_fwd_bwd(OPINFO.function, arguments, ())
    assert sdpa.called == uses_sdpa
    compute_expected(OPINFO, arguments).assert_close(results)
