"""`patch` beside Liger Kernel, in either order. Liger's kernels need a GPU, so none of them runs here."""

import copy
from types import MethodType

import pytest
import torch
from torch.nn import functional as F

import sublayers
from environment import DEVICE
from patching import FUSED, OpCounter, make_input, randomize_parameters, run_forward_backward
from sublayers._tools.comparing import workloads
from sublayers._tools.options import UsageError

transformers = pytest.importorskip("transformers")
hooks = pytest.importorskip("accelerate.hooks")
liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
swiglu = pytest.importorskip("liger_kernel.transformers.swiglu")

X = make_input(2, 5, 16, device=DEVICE)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
MODEL_TYPES = ["llama", "gemma2", "phi3", "mixtral", "qwen3_moe"]
EXPERTS = {"glu_experts": 1, "glu_experts_backward": 1}


def build_model(model_type):
    options = {
        "vocab_size": 8,
        "num_hidden_layers": 1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if model_type == "qwen3_moe":
        options |= {"moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **options)
    return randomize_parameters(transformers.AutoModelForCausalLM.from_config(config)).to(DEVICE)


@pytest.fixture(autouse=True)
def _restore_transformers():
    """Liger rebinds globals of transformers' modules, also when it patches one instance."""
    modules = [getattr(getattr(transformers.models, name), f"modeling_{name}") for name in MODEL_TYPES]
    saved = [(vars(module), dict(vars(module))) for module in modules]
    yield
    for namespace, values in saved:
        namespace.update(values)


@pytest.fixture
def liger_calls(monkeypatch):
    """Replaces Liger's SwiGLU kernel with its formula, and lists its calls."""
    calls = []
    monkeypatch.setattr(swiglu, "_swiglu_dispatch", lambda a, b: calls.append(a) or F.silu(a) * b)
    return calls


def apply_liger(model):
    liger._apply_liger_kernel_to_instance(model=model)


def add_device_hook(model):
    hooks.add_hook_to_module(model.model.layers[0].mlp, hooks.AlignDevicesHook(DEVICE))


def patch_in_chunks(model):
    assert len(sublayers.patch(model, chunk_tokens=4).patched) == 1


def run_counting_ops(model):
    with OpCounter() as counter:
        return run_forward_backward(model.model.layers[0].mlp, X), counter.counts


def is_liger(method):
    return method.__func__.__module__.startswith("liger_kernel.")


@pytest.mark.parametrize(
    "steps",
    [(patch_in_chunks, apply_liger), (apply_liger, patch_in_chunks)],
    ids=["patch first", "liger first"],
)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_feed_forward_stays_fused_and_liger_keeps_the_rest(model_type, steps):
    model = build_model(model_type)
    expected, _ = run_counting_ops(model)
    for step in steps:
        step(model)
    layer = model.model.layers[0]
    module = getattr(layer.mlp, "experts", layer.mlp)
    actual, counts = run_counting_ops(model)
    assert counts == (FUSED if module is layer.mlp else EXPERTS)
    torch.testing.assert_close(actual, expected)
    assert is_liger(layer.input_layernorm.forward)

    sublayers.unpatch(model)
    assert is_liger(module.forward)
    assert type(vars(module)) is dict
    assert not [name for name in vars(module) if "sublayers" in name]


@pytest.mark.parametrize(
    "steps",
    [
        (apply_liger, add_device_hook, patch_in_chunks),
        (apply_liger, patch_in_chunks, add_device_hook),
        (patch_in_chunks, apply_liger, add_device_hook),
        (patch_in_chunks, add_device_hook, apply_liger),
        (add_device_hook, patch_in_chunks, apply_liger),
    ],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
def test_beneath_accelerates_wrapper(steps):
    model = build_model("llama")
    expected, _ = run_counting_ops(model)
    for step in steps:
        step(model)
    actual, counts = run_counting_ops(model)
    assert counts == FUSED
    torch.testing.assert_close(actual, expected)

    sublayers.unpatch(model)
    mlp = model.model.layers[0].mlp
    assert mlp.forward.func.__module__ == "accelerate.hooks"
    assert is_liger(mlp._old_forward)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_ligers_own_classes_are_patched(model_type):
    original = build_model(model_type)
    expected, _ = run_counting_ops(original)
    apply_liger(original)
    model = build_model(model_type)
    mlp = model.model.layers[0].mlp
    module = getattr(mlp, "experts", mlp)
    assert is_liger(module.forward)
    mlp.load_state_dict(original.model.layers[0].mlp.state_dict())
    patch_in_chunks(model)
    apply_liger(model)  # as Trainer does
    actual, counts = run_counting_ops(model)
    assert counts == (FUSED if module is mlp else EXPERTS)
    torch.testing.assert_close(actual, expected)


def test_ligers_falcon_class_keeps_its_multipliers():
    config = transformers.FalconH1Config(**SIZES, mlp_multipliers=[0.5, 3.0])
    original = transformers.models.falcon_h1.modeling_falcon_h1.FalconH1MLP(config)
    module = swiglu.LigerFalconH1SwiGLUMLP(config)
    assert sublayers.patch(module).patched == [""]
    results = [run_forward_backward(randomize_parameters(each).to(DEVICE), X) for each in (module, original)]
    torch.testing.assert_close(*results)


def test_ligers_forward_is_the_fallback_and_survives_a_copy(liger_calls):
    model = build_model("llama")
    expected, _ = run_counting_ops(model)
    sublayers.patch(model)
    apply_liger(model)
    model = copy.deepcopy(model)
    assert run_counting_ops(model)[1] == FUSED
    model.model.layers[0].mlp.act_fn.register_forward_hook(
        lambda *_: pytest.fail("Liger calls no activation")
    )
    actual, counts = run_counting_ops(model)
    assert (counts, len(liger_calls)) == ({}, 1)
    torch.testing.assert_close(actual, expected)


def test_another_forward_is_not_overridden():
    model = build_model("llama")
    mlp = model.model.layers[0].mlp
    sublayers.patch(model)
    vars(mlp)["forward"] = MethodType(lambda self, x: x, mlp)
    assert mlp(X) is X
    assert sublayers.patch(model).skipped == {
        "model.layers.0.mlp": "its forward was replaced on the instance"
    }


def test_compare_measures_against_ligers_feed_forward(liger_calls):
    model, is_original = build_model("llama"), []
    workloads.apply_liger(model)
    mlp = model.model.layers[0].mlp

    def step(model):
        is_original.append("forward" in vars(mlp) and is_liger(mlp.forward))
        return run_forward_backward(mlp, X)["input"]

    assert sublayers.compare(model, step, runs=1).difference < 1e-5
    assert is_original[:2] == [True, False]
    assert is_liger(mlp.forward)
    assert type(vars(mlp)) is dict
    with pytest.raises(UsageError, match="--liger is not supported by Linear"):
        workloads.apply_liger(torch.nn.Linear(2, 2))


def test_trainer_applies_liger_after_patch(tmp_path):
    model, tokens = build_model("llama"), torch.arange(8)
    patch_in_chunks(model)
    arguments = transformers.TrainingArguments(
        tmp_path,
        **{"max_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": DEVICE.type == "cpu"},
        use_liger_kernel=True,
        liger_kernel_config=dict.fromkeys(("rope", "rms_norm", "fused_linear_cross_entropy"), False),
    )
    with OpCounter() as counter:
        transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]
        ).train()
    assert counter.counts == FUSED
    sublayers.unpatch(model)
    assert is_liger(model.model.layers[0].mlp.forward)


def test_compiles_to_one_graph():
    model = build_model("llama")
    mlp = model.model.layers[0].mlp
    expected = mlp(X)
    patch_in_chunks(model)
    apply_liger(model)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(mlp, backend="aot_eager", fullgraph=True)(X), expected)
