"""patch on timm's gated feed-forwards."""

import pytest
from torch import nn

import sublayers
from patching import FUSED, GATE_ALONE, assert_same_results, make_input, patch_copy, randomize_parameters

timm = pytest.importorskip("timm")
layers = timm.layers

CASES = {
    "SwiGLU": (layers.SwiGLU, {}, FUSED),
    "SwiGLU with a norm": (layers.SwiGLU, {"norm_layer": nn.LayerNorm}, GATE_ALONE),
    "SwiGLU with one bias": (layers.SwiGLU, {"bias": (False, True), "drop": 0.1}, FUSED),
    "GluMlp": (layers.GluMlp, {}, FUSED),
    "GluMlp with a norm": (layers.GluMlp, {"norm_layer": nn.LayerNorm}, GATE_ALONE),
    "SwiGLUPacked": (layers.SwiGLUPacked, {"out_features": 5}, FUSED),
    **{
        f"timm's {name}": (layers.GluMlp, {"act_layer": getattr(layers.activations, name)}, FUSED)
        for name in ("Swish", "Sigmoid", "GELU", "GELUTanh")
    },
}


@pytest.mark.parametrize(("cls", "options", "ops"), CASES.values(), ids=CASES)
def test_layer_is_fused(cls, options, ops, device):
    original = randomize_parameters(cls(16, 54, **options)).to(device).eval()
    assert_same_results(patch_copy(original), original, make_input(2, 5, 16, device=device), ops)


def test_dropout_after_the_down_projection_draws_the_same_mask(device):
    original = randomize_parameters(layers.SwiGLU(16, 27, drop=(0.0, 0.5))).to(device)
    assert_same_results(patch_copy(original), original, make_input(9, 16, device=device), FUSED)


def test_halves_swapped_after_patching_take_effect(device):
    original = randomize_parameters(layers.GluMlp(16, 54)).to(device)
    module = patch_copy(original)
    module.gate_last = original.gate_last = False
    assert_same_results(module, original, make_input(9, 16, device=device), {})


def test_only_a_layer_with_a_gate_is_reported_as_skipped():
    report = sublayers.patch(nn.Sequential(layers.GluMlp(4, 8, use_conv=True), layers.Mlp(4, 8)))
    assert report.skipped == {"0": "its forward does not split the last dimension in two"}


def test_full_model(device):
    original = timm.create_model("eva02_tiny_patch14_224", img_size=28, embed_dim=24, depth=2, num_classes=3)
    original = randomize_parameters(original).to(device)
    x = make_input(2, 3, 28, 28, device=device)
    assert_same_results(patch_copy(original), original, x, {"glu_ffn": 2, "glu_ffn_backward": 2})
