"""TorchScript, ONNX, forward-mode derivatives and function modes: a patched layer runs as it is written."""

import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import speech_hosts
import sublayers
from patching import OpCounter, randomise, sample
from stacks import (
    LENGTH,
    MODULES,
    PATCHED,
    WIDTH,
    Model,
    Subject,
    assert_close,
    batch,
    each,
    llama,
    on_kernels,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


class UsesItsScope(nn.Module):
    """TorchScript looks `F` up in the globals of the forward, and takes `Final` from the class."""

    shift: torch.jit.Final[int]

    def __init__(self):
        super().__init__()
        self.shift = 0
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def timm_block(name, **layers):
    timm = pytest.importorskip("timm")
    options = {option: getattr(timm.layers, layer) for option, layer in layers.items()}
    return getattr(timm.models.mlp_mixer, name)(WIDTH, LENGTH, **options)


def xlnet(_):
    transformers = pytest.importorskip("transformers")
    config = transformers.XLNetConfig(
        vocab_size=4, d_model=WIDTH, n_layer=1, n_head=2, d_inner=8, dropout=0.0
    )
    return transformers.XLNetModel(config)


def table(x):
    return torch.cat((x[:1], x[1:2, 1:]), 1)


def padding(x):
    return x[..., 0] > 1


NEMO = "nemo.collections.asr.parts.submodules.multi_head_attention"
TRANSDUCER = "espnet2.asr_transducer.encoder.modules.attention"
SCRIPTABLE = {
    "own feed-forward": Subject(lambda _: UsesItsScope()),
    "mixer": PATCHED["mixer"],
    "gmixer": Subject(lambda _: timm_block("MixerBlock", mlp_layer="GluMlp")),
    "resmlp": Subject(lambda _: timm_block("ResBlock")),
    "gmlp": PATCHED["gmlp"],
}
ADAPTERS = SCRIPTABLE | {
    "llama": Subject(lambda _: llama().model.layers[0].mlp),
    "g-mlp-pytorch": Subject(
        lambda _: pytest.importorskip("g_mlp_pytorch").gMLPBlock(
            dim=WIDTH, dim_ff=32, seq_len=LENGTH, heads=2
        )
    ),
    "parakeet": PATCHED["parakeet"],
    "xlnet": Subject(xlnet, lambda model, x: model(inputs_embeds=x, attention_mask=(~padding(x)).float())[0]),
    "speechbrain": Subject(
        lambda _: speech_hosts.load("speechbrain.nnet.attention").RelPosMHAXL(WIDTH, 2),
        lambda module, x: module(x, x, x, table(x), padding(x))[0],
    ),
    "nemo": Subject(
        lambda _: speech_hosts.load(NEMO).RelPositionMultiHeadAttention(2, WIDTH, 0.0, None, None),
        lambda module, x: module(x, x, x, padding(x)[:, None], table(x)),
    ),
    "espnet": Subject(
        lambda _: speech_hosts.load(TRANSDUCER).RelPositionMultiHeadedAttention(2, WIDTH),
        lambda module, x: module(x, x, x, table(x), padding(x)),
    ),
}


def fused_pair(subject):
    """A model that does run our ops, and its twin."""
    model, original = (twin.eval() for twin in subject.pair())
    with sublayers.use_backend("torch"), OpCounter() as counter:
        model(batch())
    assert counter.counts
    return model, original


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.torchscript
@each(ADAPTERS | MODULES)
def test_traced_model_is_saved_and_serves_other_inputs(subject):
    model, original = fused_pair(subject)
    traced = reloaded(torch.jit.trace(model, batch(), check_trace=False))
    assert "sublayers::" not in str(traced.inlined_graph)
    is_ours = subject in MODULES.values()
    x = batch(3, 22 if subject.any_length else LENGTH) if is_ours else batch().flip(0)
    assert_close(traced(x), original(x))


@pytest.mark.torchscript
@each(SCRIPTABLE)
def test_scripted_model_is_saved_and_the_model_stays_patched(subject):
    model, original = fused_pair(subject)
    parent = nn.Sequential(model.inner)
    assert torch.equal(reloaded(torch.jit.script(parent))(batch()), torch.jit.script(original.inner)(batch()))
    with on_kernels():
        parent(batch())


def assert_same_in_onnx(subject, path, **options):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    pytest.importorskip("onnxscript")
    (model, original), x = fused_pair(subject), batch().flip(0)
    torch.onnx.export(model, (batch(),), path, input_names=["x"], opset_version=18, **options)
    (output,) = evaluator(str(path)).run(None, {"x": x.cpu().numpy()})
    assert_close(torch.tensor(output), original(x).cpu())


# This exporter fails on the `as_strided` of ESPnet's own forward.
@each({name: subject for name, subject in (ADAPTERS | MODULES).items() if name != "espnet"})
def test_onnx_by_tracing(subject, tmp_path):
    assert_same_in_onnx(subject, tmp_path / "model.onnx", dynamo=False)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name not in ("llama", "gmlp", "RelativeAttention")))
        for name in ADAPTERS | MODULES
    ],
)
def test_onnx_by_export(name, tmp_path):
    options = {"dynamo": True, "external_data": False, "verbose": False}
    assert_same_in_onnx((ADAPTERS | MODULES)[name], tmp_path / "model.onnx", **options)


def tangent(model):
    with forward_ad.dual_level(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return forward_ad.unpack_dual(model(forward_ad.make_dual(batch(), batch().flip(0)))).tangent


@pytest.mark.quick
@each(ADAPTERS)
def test_forward_mode_derivative_is_the_originals(subject):
    model, original = fused_pair(subject)
    with sublayers.use_backend("triton"):
        assert torch.equal(tangent(model), tangent(original))


class RoundsProducts(TorchFunctionMode):
    """As a simulation of low precision does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        products = ("linear", "matmul", "einsum", "scaled_dot_product_attention")
        return result.mul(4).round() / 4 if function.__name__ in products else result


@pytest.mark.quick
@each(ADAPTERS)
def test_a_function_mode_sees_the_original_and_a_default_device_costs_no_fusion(subject):
    (model, original), x = fused_pair(subject), batch()
    with sublayers.use_backend("triton"), RoundsProducts():
        rounded = model(x)
        assert torch.equal(rounded, original(x))
    with on_kernels(), torch.device(x.device):
        assert not torch.allclose(model(x), rounded, atol=1e-2)


@pytest.mark.torchscript
@pytest.mark.parametrize("name", ["gmlp_ti16", "amlp_base", "txl_enwik8_base", "sandwich"])
def test_our_models_are_traced(name, device):
    sizes = {"width": 8, "hidden": 12} | ({"order": "sf"} if name == "sandwich" else {"depth": 1})
    if name == "gmlp_ti16":
        sizes, x = sizes | {"image_size": 4, "patch_size": 2}, sample(2, 2, 3, 4, 4, device=device)
    else:
        sizes |= {"vocab_size": 8} | ({} if name == "amlp_base" else {"heads": 2})
        x = sample(2, 2, 6, device=device).mul(100).long() % 8
    model = randomise(sublayers.models.create(name, device=device, **sizes)).eval()
    logits = Model(model, (lambda model, x: model(x)[0]) if "txl" in name else nn.Module.__call__)
    with torch.no_grad():
        assert_close(reloaded(torch.jit.trace(logits, x[0]))(x[1]), logits(x[1]))
