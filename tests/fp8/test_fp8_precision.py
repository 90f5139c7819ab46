"""When a call with `precision="fp8"` runs in FP8, and what it says when it does not."""

import warnings
from unittest import mock

import pytest
import torch

import sublayers
from environment import DEVICE, ON_GPU
from fp8_support import count_products, make_ffn_arguments, requires_fp8
from sublayers._ops.fp8 import precision, recipe
from sublayers._runtime.hardware import KNOWN_GPUS, get_gpu, simulate_gpu

pytestmark = pytest.mark.quick
fail_on_warning = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("num_tokens", "sizes", "chunk_tokens", "uses_fp8"),
    [
        (2048, (2048, 2048, 2048), None, True),
        (2047, (4096, 14336, 4096), None, False),
        (4096, (1024, 1024, 1024), None, True),
        (4095, (2032, 8192, 4096), None, False),
        (2**16, (4096, 1008, 4096), None, False),
        (2**16, (4096, 4096, 1008), None, False),
        (8192, (4096, 14336, 4096), 2048, True),
        (8192, (4096, 14336, 4096), 2047, False),
        (2047, (4096, 14336, 4096), 4096, False),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.filterwarnings("ignore:sublayers does not apply")
def test_the_size_rule(num_tokens, sizes, chunk_tokens, uses_fp8, requires_grad):
    width, hidden, out = sizes
    shapes = (1, num_tokens, width), (hidden, width), (hidden, width), (out, hidden)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    with mock.patch.object(precision, "is_large_enough", wraps=precision.is_large_enough) as rule:
        y = sublayers.glu_ffn(
            *[tensor.requires_grad_(requires_grad) for tensor in tensors],
            chunk_tokens=chunk_tokens,
            precision="fp8",
        )
    assert rule.called
    assert precision.resolve_precision("fp8", tensors[0], sizes, chunk_tokens) == (
        "fp8" if uses_fp8 else None
    )
    if requires_grad:
        assert y.grad_fn.signature.options[-1] == ("fp8" if uses_fp8 else None)


@fail_on_warning
def test_only_a_layer_that_can_never_gain_warns():
    x, sizes = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta"), (4096, 14336, 4096)
    assert precision.resolve_precision("fp8", x, sizes) is None
    with pytest.warns(UserWarning, match="each size is at least 1024, got 576"):
        precision.resolve_precision("fp8", x, (4096, 14336, 576))
    with pytest.warns(UserWarning, match="chunk_tokens=512 is too few"):
        precision.resolve_precision("fp8", x, sizes, 512)


@requires_fp8
@pytest.mark.filterwarnings("ignore:sublayers does not apply")
def test_a_small_call_gets_16_bits_unless_a_backend_is_forced():
    arguments = make_ffn_arguments()
    with count_products() as products:
        precision.get_device_unsupported_reason(DEVICE, torch.bfloat16, "auto")  # probes a GPU
        products.reset_mock()
        assert torch.equal(
            sublayers.glu_ffn(**arguments), sublayers.glu_ffn(**arguments | {"precision": None})
        )
        assert products.call_count == 0
        with sublayers.use_backend("torch"):
            sublayers.glu_ffn(**arguments)
        assert products.call_count == 3


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("options", "gpu", "reason"),
    [
        ({"width": 40}, None, "its input size must be a positive multiple of 16, got 40"),
        ({"hidden": 0}, None, "its hidden size must be a positive multiple of 16, got 0"),
        ({"dtype": torch.float32}, None, "it must run in bfloat16 or float16, .* got torch.float32"),
        pytest.param(
            {},
            KNOWN_GPUS[80],
            "FP8 needs sm_89 or newer, and A100 is sm_80",
            marks=pytest.mark.skipif(ON_GPU, reason="simulates a GPU"),
        ),
    ],
    ids=["indivisible", "empty", "float32", "sm_80"],
)
@fail_on_warning
def test_an_unsupported_call_warns_once_and_a_forced_one_raises(options, gpu, reason, is_compiled):
    torch.compiler.reset()
    compiled = torch.compile(sublayers.glu_ffn, fullgraph=True, dynamic=True, backend="eager")
    function, arguments = compiled if is_compiled else sublayers.glu_ffn, make_ffn_arguments(**options)
    with simulate_gpu(gpu or get_gpu(DEVICE)):
        with pytest.warns(
            UserWarning, match=f'does not apply precision="fp8" to a feed-forward, since {reason}'
        ):
            output = function(**arguments)
        assert torch.equal(output, sublayers.glu_ffn(**arguments | {"precision": None}))
        sublayers.glu_ffn(**arguments | {"x": arguments["x"][:5]})  # a second warning would be an error
        with (
            sublayers.use_backend("torch"),
            pytest.raises(RuntimeError, match=f"'torch' backend .* {reason}"),
        ):
            sublayers.glu_ffn(**arguments)


@requires_fp8
def test_the_cuda_backend_raises():
    with (
        simulate_gpu(get_gpu(DEVICE), ("cuda",)),
        sublayers.use_backend("cuda"),
        pytest.raises(RuntimeError, match=r"""'cuda' backend .* no kernel for precision="fp8\""""),
    ):
        sublayers.glu_ffn(**make_ffn_arguments())


def test_a_gpu_whose_product_fails_is_reported():
    with mock.patch.object(torch, "_scaled_mm", side_effect=RuntimeError("not built")):
        reason = precision._probe_scaled_mm.__wrapped__(torch.device("meta"), torch.float16)
    assert reason == "PyTorch has no rowwise FP8 product for torch.float16 on this GPU: not built"


def test_a_gpu_whose_product_is_wrong_is_reported():
    probe, scaled_mm = precision._probe_scaled_mm.__wrapped__, recipe.scaled_mm
    assert probe(torch.device("cpu"), torch.float16) is None
    with mock.patch.object(
        recipe, "scaled_mm", lambda *args: scaled_mm(*args).bfloat16().view(torch.float16)
    ):
        assert "gives wrong values" in probe(torch.device("cpu"), torch.float16)


def test_each_float16_product_has_a_bias():
    operand = recipe.quantize_rows([torch.empty(16, 32, device="meta")])
    with count_products(torch, "_scaled_mm") as products:
        recipe.scaled_mm(operand, operand, None, torch.float16, False)
    bias = products.call_args.args[4]
    assert (bias.shape, bias.dtype) == ((16,), torch.float16)


@pytest.mark.parametrize(
    ("arch", "version", "is_supported"), [(89, "2.11.0", False), (89, "2.12.0", True), (90, "2.11.0", True)]
)
def test_sm_89_needs_pytorch_2_12(arch, version, is_supported, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(precision, "get_gpu", lambda device: KNOWN_GPUS[arch])
    monkeypatch.setattr(precision, "_probe_scaled_mm", lambda device, dtype: None)
    reason = precision.get_device_unsupported_reason(torch.device("cuda", 0), torch.bfloat16, "torch")
    assert reason == (None if is_supported else "on sm_89 it needs PyTorch 2.12 or newer, got 2.11.0")


@pytest.mark.torchscript
def test_a_trace_warns_that_it_has_16_bits():
    arguments = make_ffn_arguments()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.jit.trace(
            lambda x: sublayers.glu_ffn(**arguments | {"x": x}), arguments["x"], check_trace=False
        )
    assert any("since torch.jit.trace or an ONNX export is active" in str(each.message) for each in caught)
