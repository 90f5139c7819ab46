"""patch on timm's Mixer, gMixer, ResMLP and gMLP, and on g-mlp-pytorch."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sublayers
from patching import (
    OpCounter,
    assert_compiled_ops,
    assert_same_results,
    both_ways,
    patched_copy,
    randomise,
    results,
    sample,
)
from sublayers._tools.comparator import compare

timm = pytest.importorskip("timm")
lucid = pytest.importorskip("g_mlp_pytorch")
mlp_mixer = timm.models.mlp_mixer

FAMILIES = {
    "mixer": ({}, both_ways(token_mlp=2)),
    "gmixer": (
        {"mlp_layer": timm.layers.GluMlp, "act_layer": nn.SiLU, "mlp_ratio": (1.0, 2.0)},
        both_ways(token_matmul=4, glu=2, glu_ffn=2),
    ),
    "resmlp": (
        {"block_layer": mlp_mixer.ResBlock, "norm_layer": mlp_mixer.Affine, "mlp_ratio": 2},
        both_ways(token_matmul=2),
    ),
    "gmlp": (
        {"block_layer": mlp_mixer.SpatialGatingBlock, "mlp_layer": timm.layers.GatedMlp, "mlp_ratio": 2},
        both_ways(spatial_gate=2),
    ),
}


def timm_model(family, device, **options):
    sizes = {"img_size": 12, "patch_size": 4, "embed_dim": 16, "num_blocks": 2, "num_classes": 5}
    model = mlp_mixer.MlpMixer(**sizes | FAMILIES[family][0] | options)
    return randomise(model).to(device)


def lucid_model(device, **options):
    return randomise(lucid.gMLP(dim=16, depth=2, seq_len=9, ff_mult=2, **options)).to(device)


def images(device):
    return sample(4, 3, 12, 12, device=device)


@pytest.fixture(autouse=True)
def _fused_on_a_cpu_too(device):
    with sublayers.use_backend("torch" if device.type == "cpu" else "auto"):
        yield


def assert_unchanged(model, original, x, ops):
    """In float64, where a model's outputs and gradients leave no doubt. The same seed draws the masks."""
    with OpCounter() as counter:
        actual = results(model.double(), x.double())
    assert counter.counts == ops
    torch.testing.assert_close(actual, results(original.double(), x.double()), atol=1e-10, rtol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_timm_model_in_training_with_drop_path(family, device):
    original = timm_model(family, device, drop_path_rate=0.3)
    model = patched_copy(original)
    assert not sublayers.patch(model).skipped
    assert_unchanged(model, original, images(device), FAMILIES[family][1])


@pytest.mark.parametrize("family", FAMILIES)
def test_timm_blocks_on_the_kernels(family, device):
    original = timm_model(family, device, drop_path_rate=0.3).blocks.eval()
    transposed = sample(4, 16, 9, device=device).mT
    assert_same_results(patched_copy(original), original, transposed, FAMILIES[family][1])


@pytest.mark.parametrize("name", ["mixer_s32_224", "gmixer_12_224", "resmlp_12_224", "gmlp_ti16_224"])
def test_every_block_of_a_registered_model_is_patched(name):
    model = timm.create_model(name, device="meta")
    report = sublayers.patch(model)
    assert {f"blocks.{index}" for index in range(len(model.blocks))} <= set(report.patched)
    assert not report.skipped
    assert not any("nothing" in detail or "alone" in detail for detail in report.details.values())


@pytest.mark.parametrize("family", ["mixer", "gmlp"])
def test_eps_and_the_kind_of_gelu_are_read_on_each_call(family, device):
    original = timm_model(family, device)
    model = patched_copy(original)
    for module in (*original.modules(), *model.modules()):
        if isinstance(module, nn.LayerNorm):
            module.eps = 0.1
        elif isinstance(module, nn.GELU):
            module.approximate = "tanh"
    assert_unchanged(model, original, images(device), FAMILIES[family][1])


@pytest.mark.parametrize("family", FAMILIES)
def test_residual_stream_is_copied_once(family, device):
    model, contiguous = patched_copy(timm_model(family, device)), []
    for block in model.blocks:
        block.register_forward_hook(
            lambda _, args, y: contiguous.extend(x.is_contiguous() for x in (*args, y))
        )
    model(images(device))
    assert contiguous == [False, True, True, True]


@pytest.mark.parametrize("family", ["mixer", "gmixer", "gmlp"])
@pytest.mark.parametrize("dropout", ["drop1", "drop2"])
def test_dropout_is_honoured(family, dropout, device):
    """A rate of one drops everything, whatever the mask."""
    original = timm_model(family, device)
    mlp = original.blocks[1].mlp_channels if family == "gmlp" else original.blocks[1].mlp_tokens
    getattr(mlp, dropout).p = 1.0
    model = patched_copy(original)
    for training in (True, False):
        assert_unchanged(model.train(training), original.train(training), images(device), FAMILIES[family][1])


@pytest.mark.parametrize("family", [*FAMILIES, "g-mlp-pytorch"])
def test_no_hooked_module_is_bypassed(family, device):
    if family in FAMILIES:
        original, x = timm_model(family, device, num_blocks=1, drop_path_rate=0.1), images(device)
    else:
        original, x = lucid_model(device, attn_dim=8).layers[0], sample(2, 9, 16, device=device)
    original, x = original.double().eval(), x.double()
    model = patched_copy(original)

    def distort(module, args, output):
        return output.cumsum(-1)  # Shows a hook that is skipped, repeated or given a transposed tensor.

    for name, _ in original.named_modules():
        with (
            original.get_submodule(name).register_forward_hook(distort),
            model.get_submodule(name).register_forward_hook(distort),
        ):
            torch.testing.assert_close(model(x), original(x), msg=name)


@pytest.mark.parametrize(
    ("family", "targets", "ops"),
    [
        ("mixer", ["mlp_tokens.fc2"], {}),
        ("mixer", ["mlp_channels.fc1"], both_ways(token_mlp=2)),
        ("resmlp", ["linear_tokens"], {}),
        ("gmlp", ["gate.proj"], {}),
        ("gmlp", ["fc1", "fc2"], both_ways(spatial_gate=2)),
    ],
)
def test_lora_added_after_patching_is_trained(family, targets, ops, device):
    peft = pytest.importorskip("peft")
    original = timm_model(family, device)
    model = patched_copy(original)
    for target in (original, model):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets), target)
        randomise(target).requires_grad_()
    assert_unchanged(model, original, images(device), ops)


LUCID = {
    "plain": ({}, 9, "spatial_gate"),
    "heads, attention and SiLU": ({"heads": 2, "attn_dim": 8, "act": nn.SiLU()}, 9, "spatial_gate"),
    "short causal, shifted": ({"causal": True, "attn_dim": 8, "shift_tokens": 1}, 5, "spatial_gate"),
    "circulant": ({"circulant_matrix": True, "heads": 2}, 9, "spatial_gate"),
    "short causal circulant": ({"circulant_matrix": True, "causal": True}, 5, "spatial_gate"),
    "tanh": ({"act": nn.Tanh(), "attn_dim": 8}, 9, "token_matmul"),
}


@pytest.mark.parametrize(("options", "tokens", "op"), LUCID.values(), ids=LUCID)
def test_g_mlp_pytorch(options, tokens, op, device):
    original = lucid_model(device, **options)
    x = sample(3, tokens, 16, device=device)
    assert_unchanged(patched_copy(original), original, x, both_ways(**{op: 2}))


@pytest.mark.parametrize(
    "options", [{}, {"heads": 2, "causal": True, "act": nn.SiLU()}], ids=["default", "causal"]
)
def test_g_mlp_pytorch_unit_outside_a_block(options, device):
    original = randomise(lucid.SpatialGatingUnit(16, 9, **options)).to(device)
    x = sample(3, 9, 16, device=device)
    assert_unchanged(patched_copy(original), original, x, both_ways(spatial_gate=1))


def test_g_mlp_pytorch_on_the_kernels(device):
    original = lucid_model(device, heads=2, attn_dim=8, causal=True, circulant_matrix=True).layers[0]
    x = sample(4, 7, 16, device=device)
    assert_same_results(patched_copy(original), original, x, both_ways(spatial_gate=1))


@pytest.mark.parametrize("name", ["plain", "short causal circulant", "tanh"])
def test_g_mlp_pytorch_compiles_to_one_graph(name, device):
    options, token_count, op = LUCID[name]
    x = sample(2, token_count, 16, device=device)
    assert_compiled_ops(lucid_model(device, **options), lambda model: model(x), {op: 2})


def test_g_mlp_pytorch_for_images(device):
    original = lucid.gMLPVision(image_size=12, patch_size=4, num_classes=5, dim=16, depth=2)
    original = randomise(original).to(device)
    assert_unchanged(patched_copy(original), original, images(device), both_ways(spatial_gate=2))


def test_another_forward_under_a_known_name_is_left_alone(monkeypatch, device):
    original = timm_model("mixer", device)
    model = patched_copy(original)
    monkeypatch.setattr(timm.layers.Mlp, "forward", lambda self, x: self.fc2(self.fc1(x)))
    assert_unchanged(model, original, images(device), {})
    assert "Mlp.forward was replaced" in sublayers.patch(original).skipped["blocks.0"]


@pytest.mark.parametrize(("family", "trains"), [*((family, False) for family in FAMILIES), ("gmlp", True)])
def test_a_cpu_runs_the_original_where_it_cannot_gain(family, trains):
    original = timm_model(family, "cpu").eval()
    with sublayers.use_backend("auto"), torch.set_grad_enabled(trains), OpCounter() as counter:
        assert torch.equal(patched_copy(original)(images("cpu")), original(images("cpu")))
    assert not counter.counts


def test_a_subclass_with_its_own_forward_is_reported():
    class Doubles(mlp_mixer.MixerBlock):
        def forward(self, x):
            return 2 * super().forward(x)

    assert sublayers.patch(Doubles(16, 9)).skipped == {"": "Doubles does not have the forward of MixerBlock"}


def test_token_mlp_with_a_norm_is_skipped():
    block = mlp_mixer.MixerBlock(16, 9)
    block.mlp_tokens.norm = nn.LayerNorm(8)
    assert "norm in the middle" in sublayers.patch(block).skipped[""]


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_and_compiled_graphs_stay_fused(family, device):
    original = timm_model(family, device, drop_path_rate=0.1).eval()
    model = pickle.loads(pickle.dumps(copy.deepcopy(patched_copy(original))))
    traced = []

    def record(graph, _):
        traced.extend(node for node in graph.graph.nodes if str(node.target).startswith("sublayers."))
        return graph

    torch.compiler.reset()
    output = torch.compile(model, backend=record, fullgraph=True)(images(device))
    torch.testing.assert_close(output, original(images(device)), atol=1e-4, rtol=1e-4)
    assert 2 * len(traced) == sum(FAMILIES[family][1].values())


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_stays_fused(family, device):
    original = timm_model(family, device).blocks
    x = sample(4, 9, 16, device=device, dtype=torch.bfloat16).float()
    with OpCounter() as counter:
        actual = results(patched_copy(original), x, autocast=torch.bfloat16)
    assert counter.counts == FAMILIES[family][1]
    eager = results(original, x, autocast=torch.bfloat16)
    assert actual["output"].dtype == eager["output"].dtype
    for name, exact in results(original.double(), x.double()).items():
        # These are float32 tensors, but only as precise as the bfloat16 that they were computed in.
        compare(name, actual[name].bfloat16(), eager[name].bfloat16(), exact)
