"""`load_quantized` and `get_peft_model`, on tiny checkpoints in the published formats."""

import copy
import json
import re
import runpy
import shutil

import pytest
import torch

import sublayers
from environment import ROOT
from mixtures import get_experts, make_input_ids, run_training_step
from patching import OpCounter, make_input, with_backward_ops
from stacks import assert_close
from sublayers._testing.comparator import check_accuracy
from sublayers._tools.bench.memory import measure_peak_bytes

transformers = pytest.importorskip("transformers")

from checkpoints import FORMATS, read_tensors, update_config, write_checkpoint, write_tensors  # noqa: E402
from sublayers.transformers import get_peft_model, load_quantized  # noqa: E402

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERT_KEY = "model.layers.0.mlp.experts.2.up_proj.weight"
SCALE_KEY = f"{EXPERT_KEY}_scale_inv"
all_formats = pytest.mark.parametrize("checkpoint", FORMATS, indirect=True)


def mark_full(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


def use_format(*names):
    return pytest.mark.parametrize("checkpoint", names, indirect=True)


@pytest.fixture(scope="module")
def written_checkpoints():
    return {}


@pytest.fixture
def checkpoint(request, written_checkpoints, tmp_path_factory):
    name = getattr(request, "param", "qwen3_fp8")
    if name not in written_checkpoints:
        written_checkpoints[name] = write_checkpoint(name, tmp_path_factory.mktemp(name))
    return written_checkpoints[name]


@pytest.fixture
def editable_path(checkpoint, tmp_path):
    return shutil.copytree(checkpoint.quantized, tmp_path / "copy")


@pytest.fixture
def ids(device):
    return make_input_ids(device)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def load_model(path, **options):
    return load_quantized(transformers.AutoModelForCausalLM, path, **options)


def make_lora_config(peft, **options):
    defaults = {"target_modules": ["q_proj", "q_a_proj"], "target_parameters": STACKS}
    return peft.LoraConfig(**{"r": 4, "init_lora_weights": False, **defaults, **options})


def add_lora(add, model, config):
    torch.manual_seed(0)
    return add(model, config)


def get_packed_bytes(tensors):
    """The quantised weights and their scales. transformers adds the prefix that DeepSeek-V4 lacks."""
    return {
        key.removeprefix("model."): (value.dtype, value.shape, value.view(torch.uint8).numpy().tobytes())
        for key, value in tensors.items()
        if value.itemsize == 1 or key.endswith("scale_inv")
    }


def assert_same_logits(model, reference, ids):
    with torch.no_grad():
        assert_close(*(each.to(ids.device)(input_ids=ids).logits for each in (model, reference)))


@pytest.mark.quick
@all_formats
def test_logits_and_gradients_are_those_of_the_dequantized_model(checkpoint, ids):
    model, loading_info = load_model(checkpoint.quantized, output_loading_info=True)
    assert not any(loading_info.values())
    with OpCounter() as counter:
        actual = run_training_step(model.to(ids.device), ids)
    assert counter.counts == with_backward_ops(glu_experts=1)
    expected = run_training_step(checkpoint.load_reference().to(ids.device), ids)
    assert "model.embed_tokens.weight" in actual
    assert_close(actual, {name: expected[name] for name in actual})


@use_format("gpt_oss", *mark_full("qwen3_fp8_partial", "deepseek_v4"))
def test_kernels_run_the_packed_weights_with_adapters(checkpoint, peft, ids):
    model = add_lora(get_peft_model, load_model(checkpoint.quantized), make_lora_config(peft)).to(ids.device)
    with sublayers.use_backend("triton"):
        actual = run_training_step(model, ids)
    with sublayers.use_backend("torch"):
        assert_close(actual, run_training_step(model, ids))


@use_format("gpt_oss", "deepseek_v4")
def test_transformers_decodes_the_test_checkpoints_alike(checkpoint, ids):
    pytest.importorskip("accelerate")
    is_mxfp4 = "gpt_oss" in str(checkpoint.quantized)
    config = (transformers.Mxfp4Config if is_mxfp4 else transformers.FineGrainedFP8Config)(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.quantized, quantization_config=config
    )
    for name in ("gate_up_proj", "down_proj"):
        expected = getattr(get_experts(checkpoint.load_reference()), name)
        assert torch.equal(getattr(get_experts(model), name).float(), expected)


@pytest.mark.quick
@all_formats
def test_saving_writes_the_same_bytes_and_config_also_after_a_cast(checkpoint, ids, tmp_path):
    load_model(checkpoint.quantized).to(torch.float64).to(torch.float32).save_pretrained(tmp_path)
    expected = get_packed_bytes(read_tensors(checkpoint.quantized))
    assert len(expected) >= 4
    assert get_packed_bytes(read_tensors(tmp_path)) == expected
    saved, original = (
        json.loads((path / "config.json").read_text()) for path in (tmp_path, checkpoint.quantized)
    )
    assert saved["quantization_config"].items() >= original["quantization_config"].items()
    assert_same_logits(load_model(tmp_path), checkpoint.load_reference(), ids)


@pytest.mark.quick
@use_format("gpt_oss", "qwen3_fp8_partial", "deepseek_v4")
def test_dtype_applies_to_the_other_tensors(checkpoint, ids):
    model, eager = (
        load_model(checkpoint.quantized, dtype="bfloat16"),
        checkpoint.load_reference(dtype="bfloat16"),
    )
    expected_dtypes = {name: parameter.dtype for name, parameter in eager.named_parameters()}
    dtypes = {
        name: parameter.dtype for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    assert {dtypes[name] for name in dtypes if expected_dtypes[name] == torch.bfloat16} == {torch.bfloat16}
    assert model.to(ids.device)(input_ids=ids).logits.dtype == torch.bfloat16

    x = make_input(9, model.config.hidden_size, device=ids.device, dtype=torch.bfloat16)
    weights, index = x[:, :4].softmax(-1).topk(2)
    exact = get_experts(checkpoint.load_reference()).to(x.device, torch.float64)(
        x.double(), index, weights.double()
    )
    actual, eager = (get_experts(each.to(x.device))(x, index, weights) for each in (model, eager))
    check_accuracy("output", actual, eager, exact)


@pytest.mark.quick
@use_format("gpt_oss", "qwen3_fp8", "deepseek_v4")
def test_generate(checkpoint, ids):
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    models = load_model(checkpoint.quantized), checkpoint.load_reference()
    assert_close(*(model.to(ids.device).generate(ids[:1], **options).logits for model in models))


@pytest.mark.parametrize("name", ["qwen3_fp8", *mark_full("gpt_oss")])
def test_experts_take_their_size_on_disk_also_while_loading(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The profiler sees only its own thread.
    path = write_checkpoint(name, tmp_path, num_hidden_layers=16).quantized
    disk_bytes = sum(value.nbytes for key, value in read_tensors(path).items() if ".experts." in key)
    models = []
    peak_bytes = measure_peak_bytes(lambda: models.append(load_model(path)), torch.device("cpu"))
    assert (
        sum(value.nbytes for key, value in models[0].named_parameters() if ".experts." in key) == disk_bytes
    )
    mapped_bytes = sum(file.stat().st_size for file in path.glob("*.safetensors"))  # which the peak includes
    assert 0 <= peak_bytes - mapped_bytes <= 1.05 * disk_bytes


@use_format("qwen3_fp8", "deepseek_v4")
@pytest.mark.parametrize("autocast", [False, True])
def test_backward_saves_no_dequantized_weight(checkpoint, autocast, ids):
    model, saved = load_model(checkpoint.quantized).to(ids.device), []
    packed_sizes = {
        multiplier * parameter.numel()
        for parameter in model.parameters()
        if parameter.itemsize == 1 and parameter.numel() > 15000
        for multiplier in (1, 2)
    }
    with (
        torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
    ):
        model(input_ids=ids[:1, :3])
    assert {tensor.itemsize for tensor in saved if tensor.numel() in packed_sizes} == {1}


@all_formats
def test_adapter_has_the_gradients_of_peft_and_loads_there(checkpoint, peft, ids, tmp_path):
    model = add_lora(get_peft_model, load_model(checkpoint.quantized), make_lora_config(peft)).to(ids.device)
    model.save_pretrained(tmp_path)
    reference = peft.PeftModel.from_pretrained(checkpoint.load_reference(), tmp_path, is_trainable=True)
    actual = run_training_step(model, ids)
    assert sum(bool(value.any()) for name, value in actual.items() if "lora_" in name) == 6
    assert_close(actual, run_training_step(reference.to(ids.device), ids))
    with model.disable_adapter():
        assert_same_logits(model, checkpoint.load_reference(), ids)

    reloaded = get_peft_model(load_model(checkpoint.quantized), peft.LoraConfig.from_pretrained(tmp_path))
    reloaded.load_adapter(tmp_path, "default")
    assert_same_logits(reloaded, reference.merge_and_unload(), ids)


def test_all_linear_and_a_second_adapter(checkpoint, peft, ids):
    def build(add, model):
        options = {"target_modules": "all-linear", "target_parameters": None}
        model = add_lora(add, model, make_lora_config(peft, **options))
        model.add_adapter("second", make_lora_config(peft, r=2, **options))
        model.base_model.set_adapter(["default", "second"])
        return model.to(ids.device)

    model = build(get_peft_model, load_model(checkpoint.quantized))
    actual = run_training_step(model, ids)
    assert sum("experts" in name for name in actual) == 8
    assert_close(actual, run_training_step(build(peft.get_peft_model, checkpoint.load_reference()), ids))


@use_format("gpt_oss", "qwen3_fp8", *mark_full("deepseek_v4"))
def test_trainer_trains_as_on_the_dequantized_model(checkpoint, peft, tmp_path):
    dataset = [{"input_ids": row, "labels": row} for row in make_input_ids("cpu", batch=2)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.05, optim="sgd", save_steps=1, dataloader_pin_memory=False,
        gradient_checkpointing=True, logging_steps=1, disable_tqdm=True,
    )  # fmt: skip

    def train(add, model, **options):
        model = add_lora(add, model, make_lora_config(peft, init_lora_weights=True))
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        trainer.train(**options)
        first_loss, second_loss = (entry["loss"] for entry in trainer.state.log_history[:2])
        assert second_loss < first_loss
        return peft.get_peft_model_state_dict(model)

    expected = train(peft.get_peft_model, checkpoint.load_reference())
    assert_close(train(get_peft_model, load_model(checkpoint.quantized)), expected)
    resume_path = str(tmp_path / "checkpoint-1")
    assert_close(
        train(get_peft_model, load_model(checkpoint.quantized), resume_from_checkpoint=resume_path), expected
    )


@pytest.mark.parametrize("name", ["gpt_oss", *mark_full("qwen3_fp8", "deepseek_v4")])
def test_example_trains_an_adapter(name, peft, tmp_path, monkeypatch, capsys):
    checkpoint, text_path = write_checkpoint(name, tmp_path, vocab_size=384), tmp_path / "text.txt"
    transformers.ByT5Tokenizer().save_pretrained(checkpoint.quantized)
    text_path.write_text("periodic" * 20)
    options = "--quantized", "--lora", 4, "--steps", 3, "--context", 8, "--output", tmp_path / "adapter"
    monkeypatch.setattr("sys.argv", ["", *map(str, (text_path, "--model", checkpoint.quantized, *options))])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    before, after = map(
        float, re.search(r"loss: (\S+) before, (\S+) after", capsys.readouterr().out).groups()
    )
    assert after < before
    model = peft.PeftModel.from_pretrained(checkpoint.load_reference(), tmp_path / "adapter")
    assert get_experts(model).lora_B.default.weight.any()


@use_format("deepseek_v4")
def test_patch_recomputes_and_copies_stay_packed(checkpoint, peft, ids, tmp_path):
    config = make_lora_config(
        peft, target_modules=["shared_experts.gate_proj", "shared_experts.up_proj"], target_parameters=STACKS
    )
    model = add_lora(get_peft_model, load_model(checkpoint.quantized), config).to(ids.device)
    expected = run_training_step(model, ids)

    def count_saved_preacts():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
            model(input_ids=ids)
        return shapes.count((2 * ids.numel(), 128))

    assert count_saved_preacts() == 1
    assert "fused quantised experts" in sublayers.patch(model, recompute=True).details.values()
    assert count_saved_preacts() == 0
    torch.save(model, tmp_path / "model.pt")
    for each in (model, copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert_close(run_training_step(each, ids), expected)


@use_format("deepseek_v4")
def test_ddp_broadcasts_no_fp8_tensor(checkpoint, peft, tmp_path):
    model, ids = (
        get_peft_model(load_model(checkpoint.quantized), make_lora_config(peft)),
        make_input_ids("cpu"),
    )
    expected = run_training_step(model, ids)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        actual = run_training_step(torch.nn.parallel.DistributedDataParallel(model), ids)
    finally:
        torch.distributed.destroy_process_group()
    assert_close([*actual.values()], [*expected.values()])


@pytest.mark.quick
@pytest.mark.parametrize("path", ["self_attn.q_proj", "mlp.experts"])
def test_unfreezing_a_packed_weight_raises(path, checkpoint, ids):
    model = load_model(checkpoint.quantized).to(ids.device)
    model.model.layers[0].get_submodule(path).requires_grad_()
    with pytest.raises(ValueError, match="must not require a gradient, since a quantised weight is frozen"):
        model(input_ids=ids)


@pytest.mark.full
def test_a_layer_compiles_to_one_graph(checkpoint, peft, device):
    model = add_lora(get_peft_model, load_model(checkpoint.quantized), make_lora_config(peft)).to(device)
    layer, x = model.get_decoder().layers[0], make_input(1, 9, 192, device=device).requires_grad_()
    torch.compiler.reset()

    def forward(x):
        return layer.self_attn.q_proj(layer.mlp(x)).square().mean()

    losses = torch.compile(forward, backend="aot_eager", fullgraph=True)(x), forward(x)
    assert_close(*((loss, *torch.autograd.grad(loss, x)) for loss in losses))


@use_format("gpt_oss", "qwen3_fp8")
def test_offloaded_layers(checkpoint, ids, tmp_path):
    pytest.importorskip("accelerate")
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], str(ids.device)
    )
    model = load_model(
        checkpoint.quantized, device_map=device_map | {"model.layers": "disk"}, offload_folder=tmp_path
    )
    assert get_experts(model).down_proj.is_meta
    with torch.no_grad():
        assert_close(
            model(input_ids=ids).logits, checkpoint.load_reference().to(ids.device)(input_ids=ids).logits
        )


@use_format("gpt_oss", "qwen3_fp8", "deepseek_v4")
def test_stock_peft_raises(checkpoint, peft):
    with pytest.raises(TypeError, match=r"of PackedExperts: use sublayers\.transformers\.get_peft_model"):
        peft.get_peft_model(load_model(checkpoint.quantized), make_lora_config(peft, target_modules=[]))


def test_stock_peft_raises_on_a_dense_layer(checkpoint, peft):
    with pytest.raises(TypeError, match="quantised weights of PackedLinear"):
        peft.get_peft_model(
            load_model(checkpoint.quantized), peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
        )


@use_format("gpt_oss", "qwen3_fp8")
def test_merging_raises_and_changes_nothing(checkpoint, peft, ids):
    model = get_peft_model(load_model(checkpoint.quantized), make_lora_config(peft)).to(ids.device)
    expected = run_training_step(model, ids)
    for merge in (model.merge_and_unload, model.merge_adapter, get_experts(model).merge):
        with pytest.raises(RuntimeError, match="cannot be merged into quantised weights"):
            merge()
    assert_close(run_training_step(model, ids), expected)
    assert_same_logits(model.unload(), checkpoint.load_reference(), ids)


@use_format("deepseek_v4")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True, "target_parameters": None}, "only plain LoRA, got DoraLinearVariant"),
        ({"init_lora_weights": "olora"}, "init_lora_weights must be one of .* got 'olora'"),
        ({"target_modules": ["o_a_proj"]}, r"grouped linear layer .*o_a_proj: put it in exclude_modules"),
        ({"target_parameters": ["down_proj_scale_inv"]}, "got the target .*experts.down_proj_scale_inv"),
        ({"target_parameters": ["q_b_proj.weight"]}, "put that layer in target_modules"),
    ],
    ids=str,
)
def test_unsupported_lora_configs(checkpoint, peft, options, message):
    with pytest.raises(ValueError, match=message):
        get_peft_model(load_model(checkpoint.quantized), make_lora_config(peft, **options))


@pytest.mark.quick
@pytest.mark.parametrize(
    "entries",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"quantization_config": {"quant_method": "fp8", "dequantize": True, "ignored_layers": ["*"]}},
        {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": None}, "dtype": None},
    ],
    ids=["minimal", "stale_entries", "no_dtype"],
)
def test_the_tensors_decide_which_layers_are_quantized(entries, checkpoint, editable_path, ids):
    update_config(editable_path, entries)
    tensors, key = read_tensors(editable_path), "model.layers.0.self_attn.q_proj.weight"
    del tensors[f"{key}_scale_inv"]
    unused = {
        "model.layers.1.mlp.up_proj.weight": tensors[EXPERT_KEY].clone()
    }  # as for multi-token prediction
    write_tensors(editable_path, tensors | unused | {key: read_tensors(checkpoint.dequantized)[key]})
    model = load_model(editable_path, dtype=torch.float32 if entries.get("dtype", True) else "auto")
    assert type(model.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    assert_same_logits(model, checkpoint.load_reference(), ids)


@pytest.mark.quick
def test_keywords_reach_from_pretrained(checkpoint, ids):
    directory, subfolder = checkpoint.quantized.parent, checkpoint.quantized.name
    model = load_model(directory, subfolder=subfolder, use_cache=False, attn_implementation="eager")
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")

    config = transformers.AutoConfig.from_pretrained(checkpoint.quantized)
    decoder = load_quantized(transformers.Qwen3MoeModel, checkpoint.quantized, config=config)
    assert config.quantization_config["quant_method"] == "fp8"
    assert_close(decoder.to(ids.device)(ids)[0], model.to(ids.device).model(ids)[0])

    with pytest.raises(TypeError, match="does not support the keyword tp_plan"):
        load_model(checkpoint.quantized, tp_plan="auto")
    with pytest.raises(TypeError, match="model_class must be a model class of transformers, got 'name'"):
        load_quantized("name", checkpoint.quantized)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"quantization_config": None}, "is not quantised, since its config has no quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "must be 'fp8' or 'mxfp4', got 'awq'"),
        ({"quantization_config": {"load_in_4bit": True}}, "must be 'fp8' or 'mxfp4', got None"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}},
            r"\[128, 128\], got None",
        ),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "got 'static'"),
        ({"moe_intermediate_size": 256}, r"config.json gives .*experts\.\w+ the shape"),
        (
            {"hidden_act": "tanh"},
            "Qwen3MoeExperts is not supported: glu_experts does not compute its activation",
        ),
    ],
    ids=str,
)
def test_bad_configs(entries, message, editable_path):
    update_config(editable_path, entries)
    with pytest.raises(ValueError, match=message):
        load_model(editable_path)


def convert_tensors(tensors, suffix, dtype):
    tensors.update({key: value.to(dtype) for key, value in tensors.items() if key.endswith(suffix)})


BAD_TENSORS = {
    f"no scale for {EXPERT_KEY}: expected {SCALE_KEY}": lambda tensors: tensors.pop(SCALE_KEY),
    rf"{SCALE_KEY} must have the shape \[1, 2\] .* got \[2, 1\]": lambda tensors: tensors.update(
        {SCALE_KEY: tensors[SCALE_KEY].view(2, 1)}
    ),
    f"{SCALE_KEY} must have .* and I32": lambda tensors: convert_tensors(tensors, SCALE_KEY, torch.int32),
    r"mix the dtypes \['BF16', 'F32'\]": lambda tensors: convert_tensors(tensors, SCALE_KEY, torch.float32),
    "gate_up_proj the shape .* has 7 quantised tensors": lambda tensors: tensors.pop(EXPERT_KEY),
    f"{EXPERT_KEY} must be .* got F8_E5M2": lambda tensors: convert_tensors(
        tensors, EXPERT_KEY, torch.float8_e5m2
    ),
    "both weights of .* got only": lambda tensors: convert_tensors(
        tensors, "down_proj.weight", torch.float32
    ),
    "no FP8 or MXFP4 tensor": lambda tensors: convert_tensors(tensors, "weight", torch.float32),
}


@pytest.mark.quick
@pytest.mark.parametrize("message", BAD_TENSORS)
def test_bad_tensors(message, editable_path):
    tensors = read_tensors(editable_path)
    BAD_TENSORS[message](tensors)
    write_tensors(editable_path, tensors)
    with pytest.raises(ValueError, match=message):
        load_model(editable_path)


@pytest.mark.quick
def test_a_scale_that_no_key_maps_to(checkpoint):
    with pytest.raises(
        ValueError, match=r"no key of the checkpoint maps to the scale \S+down_proj_scale_inv"
    ):
        load_model(checkpoint.quantized, key_mapping={"weight_scale_inv": "multiplier"})


@use_format("gpt_oss")
def test_gpt_oss_without_a_scale(editable_path):
    tensors = read_tensors(editable_path)
    del tensors["model.layers.0.mlp.experts.down_proj_scales"]
    write_tensors(editable_path, tensors)
    with pytest.raises(ValueError, match=r"no scale for \S+down_proj_blocks: expected \S+down_proj_scales"):
        load_model(editable_path)


@use_format("qwen3_fp8", "qwen3_fp8_partial")
def test_stacked_checkpoints_load_unless_their_blocks_are_ambiguous(checkpoint, ids, tmp_path):
    load_model(checkpoint.quantized).save_pretrained(tmp_path, save_original_format=False)
    if "partial" in str(checkpoint.quantized):
        with pytest.raises(ValueError, match="ambiguous unless 128 divides their size, got 200"):
            load_model(tmp_path)
    else:
        assert_same_logits(load_model(tmp_path), checkpoint.load_reference(), ids)
