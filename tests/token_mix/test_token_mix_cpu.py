"""CPU-specific paths of the PyTorch backend, which keep a patched model from being slower on a CPU."""

import math

import pytest
import torch

import sublayers
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.token_mix import make_layer_args, make_norm_args
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.memory import measure_peak_bytes

GATE = OPINFOS["spatial_gate"]


@pytest.fixture(autouse=True)
def use_torch_on_one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with sublayers.use_backend("torch"):
        yield


def make_gate_args(factory, *shape, **layer):
    *batch_shape, tokens, channels = shape
    z = factory.normal(*batch_shape, tokens, 2 * channels, mean=0.5)
    return {"z": z, **make_layer_args(factory, tokens, **layer), **make_norm_args(factory, channels)}


def get_input_shapes(name, profile):
    return [event.input_shapes[0] for event in profile.events() if event.name == name]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("needs_grad", [None, ("weight",), ("extra", "norm_bias")], ids=str)
@pytest.mark.parametrize(
    ("layer", "extra"),
    [
        ({}, (3, 3, 12, 16)),
        ({"causal": True, "heads": 2, "rows": 14}, (16,)),
        ({"toeplitz": True}, (3, 1, 1)),
    ],
    ids=["dense", "causal", "toeplitz"],
)
def test_chunked_batch_matches_the_reference(layer, extra, needs_grad, dtype, monkeypatch):
    monkeypatch.setattr("sublayers._ops.spatial_gate.backend_torch._CHUNK_NUMEL_PER_THREAD", 2 * 12 * 32)
    factory = TensorFactory(dtype, "cpu")
    arguments, mask = make_gate_args(factory, 3, 3, 12, 16, **layer), factory.normal(3, 3, 12) > -1
    arguments["z"].masked_fill_(~mask[..., None], torch.nan)
    arguments |= {"token_mask": mask, "extra": factory.normal(*extra), "input_activation": "sigmoid"}
    with enable_memory_checks(), torch.profiler.profile(record_shapes=True) as profile:
        results = run_fwd_bwd(GATE.function, arguments, needs_grad)
    assert [shape[0] for shape in get_input_shapes("aten::native_layer_norm", profile)] == [2, 2, 2, 2, 1]
    compute_expected(GATE, arguments).assert_close(results)


def test_gmlp_activates_once_in_each_direction():
    arguments = make_gate_args(TensorFactory(torch.float32, "cpu"), 6, 196, 768) | {
        "input_activation": "gelu"
    }
    with torch.profiler.profile(record_shapes=True) as profile:
        run_fwd_bwd(GATE.function, arguments)
    assert sum(map(math.prod, get_input_shapes("aten::gelu", profile))) == 2 * arguments["z"].numel()


def test_temporaries_of_gmlp_do_not_grow_with_the_batch():
    def measure_temporaries(batch):
        factory = TensorFactory(torch.float32, "cpu")
        arguments, grad = make_gate_args(factory, batch, 196, 768), factory.normal(batch, 196, 768)
        peak = measure_peak_bytes(lambda: run_fwd_bwd(GATE.function, arguments, grad=grad), grad.device)
        return peak - arguments["z"].nbytes - grad.nbytes

    assert measure_temporaries(18) < 1.1 * measure_temporaries(9)


@pytest.mark.parametrize(("channels", "aten_op"), [(8, "aten::addmm"), (64, "aten::baddbmm")])
def test_batch_is_folded_into_one_matmul_for_few_channels(channels, aten_op):
    factory = TensorFactory(torch.float32, "cpu")
    with torch.profiler.profile() as profile:
        sublayers.token_matmul(factory.normal(16, 20, channels), **make_layer_args(factory, 20))
    (op,) = (event for event in profile.events() if event.name == "sublayers::token_matmul")
    assert [child.name for child in op.cpu_children if child.name.endswith("mm")] == [aten_op]
