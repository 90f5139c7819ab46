"""patch on diffusers' models, with the layers of the released ones at tiny sizes."""

import copy

import pytest
import torch

import sublayers
from patching import (
    FUSED,
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    randomize_parameters,
    run_forward_backward,
    with_backward_ops,
)

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("diffusers.models.attention")

UNET = {"block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 8}
UNET_2D = UNET | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": 2,
}


def make_like(x, *shape):
    return make_input(*shape, device=x.device, dtype=x.dtype)


def make_sd15():
    return (
        diffusers.UNet2DConditionModel(**UNET_2D),
        (1, 4, 4, 4),
        lambda m, x: m(x, 3, make_like(x, 1, 3, 8))[0],
    )


def make_sdxl():
    model = diffusers.UNet2DConditionModel(
        **UNET_2D,
        transformer_layers_per_block=(1, 2),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=16,
    )

    def call(model, x):
        added = {"text_embeds": make_like(x, 1, 4), "time_ids": make_like(x, 1, 6)}
        return model(x, 3, make_like(x, 1, 3, 8), added_cond_kwargs=added)[0]

    return model, (1, 4, 4, 4), call


def make_svd():
    model = diffusers.UNetSpatioTemporalConditionModel(
        **UNET,
        down_block_types=("DownBlockSpatioTemporal", "CrossAttnDownBlockSpatioTemporal"),
        up_block_types=("CrossAttnUpBlockSpatioTemporal", "UpBlockSpatioTemporal"),
        num_attention_heads=2,
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6,
    )
    return model, (1, 2, 8, 4, 4), lambda m, x: m(x, 3, make_like(x, 1, 1, 8), make_like(x, 1, 3))[0]


def make_flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        timestep_guidance_channels=8,
        axes_dims_rope=(2, 2, 2, 2),
    )

    def call(model, x):
        ids = torch.arange(20, device=x.device).view(5, 4)
        time = make_like(x, 1).abs()
        return model(x, make_like(x, 1, 3, 8), timestep=time, img_ids=ids, txt_ids=ids[:3], guidance=time)[0]

    return model, (1, 5, 4), call


def make_z_image():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=16,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=8,
        axes_dims=[4, 2, 2],
        axes_lens=[64, 8, 8],
    )
    return (
        randomize_parameters(model),
        (4, 1, 4, 4),
        lambda m, x: m([x], make_like(x, 1).abs(), [make_like(x, 3, 8)])[0][0],
    )


def make_lumina2():
    model = diffusers.Lumina2Transformer2DModel(
        in_channels=4,
        hidden_size=16,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=8,
        axes_dim_rope=(4, 2, 2),
        axes_lens=(16, 8, 8),
        cap_feat_dim=8,
    )

    def call(model, x):
        mask = torch.ones(1, 3, dtype=torch.bool, device=x.device)
        return model(x, make_like(x, 1).abs(), make_like(x, 1, 3, 8), mask)[0]

    return randomize_parameters(model), (1, 4, 4, 4), call


@pytest.mark.parametrize(
    ("build", "num_ffns", "num_gates"),
    [
        (make_sd15, 4, 0),
        (make_sdxl, 8, 0),
        (make_svd, 12, 0),
        (make_flux2, 2, 1),
        (make_z_image, 3, 0),
        (make_lumina2, 3, 0),
    ],
)
def test_model_gives_the_same_output_and_gradients(build, num_ffns, num_gates, device):
    torch.manual_seed(0)
    original, shape, call = build()
    original, x = original.to(device, torch.float64), make_input(*shape, device=device, dtype=torch.float64)
    model = copy.deepcopy(original)
    report = sublayers.patch(model)
    assert (len(report.patched), report.skipped) == (num_ffns + num_gates, {})
    with OpCounter() as counter:
        actual = run_forward_backward(model, x, call)
    assert (counter.counts["glu_ffn"], counter.counts["glu"]) == (num_ffns, num_gates)
    # Some of these models take their norms and activations in float32.
    for name, expected in run_forward_backward(original, x, call).items():
        assert (actual[name] - expected).norm() <= 1e-5 * expected.norm() + 1e-9, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["geglu", "swiglu"])
def test_feed_forward_runs_on_the_kernels(activation, dtype, device):
    original = diffusers.models.attention.FeedForward(16, activation_fn=activation, final_dropout=True)
    original, x = (
        randomize_parameters(original).to(device, dtype),
        make_input(2, 5, 16, device=device, dtype=dtype),
    )
    assert_same_results(patch_copy(original), original, x, FUSED)


def test_lora_keeps_the_gate_fused(device):
    peft = pytest.importorskip("peft")
    original = randomize_parameters(diffusers.models.attention.FeedForward(16)).to(device)
    module = patch_copy(original)
    for model in (module, original):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["proj"], init_lora_weights=False), model
        )
    assert_same_results(module, original, make_input(7, 16, device=device), with_backward_ops(lora_gate=1))


def test_deprecated_argument_still_warns(device):
    module = patch_copy(diffusers.models.attention.FeedForward(16).to(device))
    with pytest.warns(FutureWarning, match="scale"):
        module(make_input(7, 16, device=device), scale=1.0)
