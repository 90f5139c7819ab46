"""The paths and limits that only the CUDA kernels of token mixing have."""

import pytest
import torch

from environment import BACKENDS, DEVICE
from generic import check_backend, require_pairs
from sublayers._runtime.dispatch.candidates import UnsupportedProblemError
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.token_mix import make_layer_args, make_mlp_args, make_norm_args
from sublayers._testing.registry import OPINFOS

MATMUL, MLP, GATE = (OPINFOS[name] for name in ("token_matmul", "token_mlp", "spatial_gate"))

needs_cuda = pytest.mark.skipif("cuda" not in BACKENDS, reason="runs on a GPU or in the emulator")


@pytest.fixture
def factory():
    return TensorFactory(torch.float16, DEVICE)


@needs_cuda
@pytest.mark.parametrize("opinfo", [MATMUL, MLP], ids=["causal", "dropout"])
def test_weight_too_large_to_pack_is_packed_in_bands(opinfo, factory, monkeypatch):
    monkeypatch.setattr("sublayers._ops.token_mix.backend_cuda.MAX_PACKED_BYTES", 0)
    if opinfo is MATMUL:
        arguments = {"x": factory.normal(1, 140, 16), **make_layer_args(factory, 140, heads=2, causal=True)}
    else:
        arguments = {
            "x": factory.normal(2, 9, 2 * 5),
            **make_mlp_args(factory, 9, 140, outputs=257, heads=2),
            "dropout_p": 0.5,
        }
    check_backend(opinfo, "cuda", arguments)
    with require_pairs(opinfo, "cuda", arguments)[0].activate() as launches:
        opinfo.function(**arguments)
    assert launches.count("cuda/token_matmul") == (2 if opinfo is MATMUL else 5)


@needs_cuda
@pytest.mark.parametrize("toeplitz", [False, True])
def test_inline_norm_skips_masked_tokens(toeplitz, factory):
    """With more iterations than the pipeline has stages, with heads that are padded to whole chunks."""
    mask = torch.arange(2 * 140, device=DEVICE).view(2, 140) % 11 != 4
    z = factory.normal(2, 140, 2 * 2 * 5, mean=100).masked_fill(~mask[..., None], torch.nan)
    layer = make_layer_args(factory, 140, heads=2, toeplitz=toeplitz)
    check_backend(GATE, "cuda", {"z": z, "token_mask": mask, **layer, **make_norm_args(factory, 2 * 5)})


@needs_cuda
def test_norm_of_rows_in_segments_sums_over_several_groups(factory):
    """Two segments, the last of them partial, and more groups of rows than backward has blocks."""
    arguments = {
        "z": factory.normal(1, 9, 2 * 4101),
        "weight": factory.weight(9, 9),
        **make_norm_args(factory, 4101),
    }
    arguments["input_activation"] = "silu"
    check_backend(GATE, "cuda", arguments)


@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [
        ((2, 8, 8), torch.float32, "take float16 and bfloat16, got torch.float32"),
        ((2**28, 8, 8), torch.float16, r"2\^30 tokens in a batch"),
        ((1, 8, 2**30 + 8), torch.float16, r"2\^30 channels"),
    ],
)
def test_errors_name_the_exceeded_limit(shape, dtype, limit):
    factory = TensorFactory(dtype, "meta")
    problem = MATMUL.make_args({"x": factory.normal(*shape), "weight": factory.weight(8, 8)}).get_problem()
    for op_pass in MATMUL.op.passes:
        with pytest.raises(UnsupportedProblemError, match=limit):
            op_pass.kernels["cuda"](problem, KNOWN_GPUS[90])
