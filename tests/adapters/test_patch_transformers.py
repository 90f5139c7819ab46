"""patch on the real classes of transformers, with PEFT and Accelerate."""

import copy
import importlib
import pickle

import pytest
import torch

import sublayers
from patching import (
    FUSED,
    GATE_ALONE,
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    randomize_parameters,
    run_forward_backward,
)

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.quick

SIZES = {"hidden_size": 16, "intermediate_size": 27, "num_attention_heads": 2}
T5 = {"d_model": 16, "d_ff": 27, "feed_forward_proj": "gated-gelu"}
FALCON = {"hidden_size": 16, "intermediate_size": 27, "mlp_multipliers": [0.3, 0.7]}
# Class: (its package in transformers.models, its config, the config's options)
CLASSES = {
    "LlamaMLP": ("llama", "LlamaConfig", SIZES | {"mlp_bias": True}),
    "MistralMLP": ("mistral", "MistralConfig", SIZES),
    "Qwen2MLP": ("qwen2", "Qwen2Config", SIZES),
    "GemmaMLP": ("gemma", "GemmaConfig", SIZES),
    "Dinov2SwiGLUFFN": ("dinov2", "Dinov2Config", {"hidden_size": 16, "num_attention_heads": 2}),
    "T5DenseGatedActDense": ("t5", "T5Config", T5),
    "Phi3MLP": ("phi3", "Phi3Config", SIZES),
    "Glm4MLP": ("glm4", "Glm4Config", SIZES),
    "ModernBertMLP": ("modernbert", "ModernBertConfig", SIZES | {"mlp_bias": True, "mlp_dropout": 0.1}),
    "BitNetMLP": ("bitnet", "BitNetConfig", SIZES | {"hidden_act": "silu"}),
    "FalconH1MLP": ("falcon_h1", "FalconH1Config", FALCON),
    "SeedOssMLP": ("seed_oss", "SeedOssConfig", SIZES | {"residual_dropout": 0.3}),
}


def build_module(name, **options):
    model_type, config, defaults = CLASSES[name]
    cls = getattr(importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}"), name)
    return randomize_parameters(cls(getattr(transformers, config)(**defaults | options))).eval()


@pytest.fixture
def x(device):
    return make_input(2, 5, 16, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in CLASSES if name != "BitNetMLP"])
def test_class_is_fused(name, dtype, x):
    original = build_module(name).to(x.device, dtype)
    module = pickle.loads(pickle.dumps(patch_copy(original)))
    assert_same_results(module, original, x.to(dtype), FUSED)


def test_norm_in_the_middle_is_kept(x):
    original = build_module("BitNetMLP").to(x.device)
    assert_same_results(patch_copy(original), original, x, GATE_ALONE)


def test_deepseek_v4_is_clamped(x):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = transformers.DeepseekV4Config(hidden_size=16, moe_intermediate_size=27, swiglu_limit=0.5)
    original = randomize_parameters(modeling.DeepseekV4MLP(config)).to(x.device)
    assert original.limit == 0.5
    assert_same_results(patch_copy(original), original, x, FUSED)


def test_inline_dropout_after_the_down_projection_draws_the_originals_mask(x):
    original = build_module("SeedOssMLP").to(x.device).train()
    torch.testing.assert_close(
        run_forward_backward(patch_copy(original), x), run_forward_backward(original, x)
    )


@pytest.mark.parametrize("name", transformers.activations.ACT2CLS)
def test_every_activation_is_right_or_skipped(name, x):
    original = build_module("LlamaMLP").to(x.device)
    original.act_fn = transformers.activations.ACT2FN[name]  # The config still says silu.
    module = copy.deepcopy(original)
    report = sublayers.patch(module)
    if name in ("silu", "swish", "relu", "sigmoid", "linear", "quick_gelu", "relu2") or (
        name.startswith("gelu") and name != "gelu_10"
    ):
        assert_same_results(module, original, x, FUSED)
    else:
        assert "activation" in report.skipped[""]


@pytest.mark.parametrize(("autocast", "ops"), [(None, GATE_ALONE), (torch.bfloat16, FUSED)])
def test_t5_with_its_output_projection_in_float32(autocast, ops, x):
    original = build_module("T5DenseGatedActDense").to(x.device, torch.bfloat16)
    original.wo.float()
    module = patch_copy(original)
    assert "differ in dtype" in sublayers.patch(module).details[""]
    assert_same_results(module, original, x.bfloat16(), ops, autocast=autocast)


@pytest.mark.parametrize(
    "name", ["LlamaMLP", "GemmaMLP", "T5DenseGatedActDense", "ModernBertMLP", "FalconH1MLP", "SeedOssMLP"]
)
def test_class_compiles_to_one_graph(name, x):
    original = build_module(name).to(x.device)
    module, targets = patch_copy(original), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(module, backend=backend, fullgraph=True)
    torch.testing.assert_close(
        run_forward_backward(module, x, lambda _, x: compiled(x)), run_forward_backward(original, x)
    )
    assert "sublayers.glu_ffn.default" in targets


@pytest.fixture
def llama(device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES, num_hidden_layers=2, vocab_size=32, initializer_range=0.3, attn_implementation="eager"
    )
    return transformers.LlamaForCausalLM(config).to(device)


@pytest.fixture
def tokens(device):
    return torch.arange(10, device=device).view(2, 5)


def compute_logits(model, tokens):
    return model(input_ids=tokens).logits


def get_expected_ops(ops):
    return {name: 2 * count for name, count in ops.items()}


def test_full_model_trains_saves_and_generates(llama, tokens, tmp_path):
    model = copy.deepcopy(llama)
    report = sublayers.patch(model)
    assert (report.patched, report.skipped) == (["model.layers.0.mlp", "model.layers.1.mlp"], {})
    assert_same_results(model, llama, tokens, get_expected_ops(FUSED), call=compute_logits)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), llama.generate(tokens, **options))

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(tokens.device)
    torch.testing.assert_close(loaded.state_dict(), llama.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("patch_first", [True, False], ids=["lora after", "lora before"])
@pytest.mark.parametrize("targets", [["gate_proj", "up_proj"], ["down_proj"]], ids="+".join)
def test_lora_is_trained(targets, patch_first, llama, tokens):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    original = with_lora(copy.deepcopy(llama))
    model = with_lora(patch_copy(llama)) if patch_first else patch_copy(original)
    ops = {"lora_gate": 2, "lora_gate_backward": 2}
    assert_same_results(model, original, tokens, ops, call=compute_logits)

    with sublayers.use_backend("triton"), OpCounter() as counter:
        merged = compute_logits(model.merge_and_unload(), tokens)
    assert counter.counts == {"glu_ffn": 2}
    torch.testing.assert_close(merged, compute_logits(original.merge_and_unload(), tokens))


@pytest.mark.parametrize("patch_first", [True, False], ids=["hook after", "hook before"])
def test_accelerate_hook_and_patch_come_and_go_in_any_order(patch_first, x):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubles(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    bare = build_module("LlamaMLP").to(x.device)
    original = hooks.add_hook_to_module(copy.deepcopy(bare), Doubles())
    module = hooks.add_hook_to_module(patch_copy(bare) if patch_first else copy.deepcopy(bare), Doubles())
    if not patch_first:
        sublayers.patch(module)
    assert_same_results(module, original, x, FUSED)
    sublayers.unpatch(module)
    assert_same_results(module, original, x, {})
    hooks.remove_hook_from_module(module)
    sublayers.patch(module)
    assert_same_results(module, bare, x, FUSED)


def test_offloaded_weights_are_fetched(llama, tokens):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(patch_copy(llama), execution_device=tokens.device)
    with torch.no_grad():
        torch.testing.assert_close(compute_logits(model, tokens), compute_logits(llama, tokens))
