"""`python -m sublayers compare`, on tiny models in directories."""

import json
import re

import pytest
import torch

import sublayers
from fp8_support import requires_fp8

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": {**SIZES, "vocab_size": 64, "max_position_embeddings": 256},
    "t5": {
        "d_model": 32,
        "d_ff": 96,
        "num_layers": 1,
        "vocab_size": 64,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": 0,
    },
    "deberta-v2": {
        **SIZES,
        "vocab_size": 64,
        "max_position_embeddings": 32,
        "relative_attention": True,
        "position_biased_input": False,
        "pos_att_type": ["p2c", "c2p"],
    },
    "wav2vec2-conformer": {
        **SIZES,
        "conv_dim": 7 * [8],
        "num_conv_pos_embedding_groups": 2,
        "vocab_size": 8,
        "layerdrop": 0.0,
    },
    "dinov2": {**SIZES, "image_size": 28, "use_swiglu_ffn": True},
}


@pytest.fixture
def write_config(tmp_path):
    def make(model_type="llama", **changes):
        config = {"model_type": model_type, **CONFIGS.get(model_type, {}), **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return make


@pytest.fixture
def run_compare(main, capsys):
    def run(*arguments):
        assert main("compare", *arguments, "--runs", 1, "--dtype", "float32", "--json") == 0
        printed = capsys.readouterr()
        assert "Relative difference: " in printed.err
        result = json.loads(printed.out)
        assert result["difference"] < 1e-4
        return result

    return run


def test_training_from_a_config_alone(run_compare, write_config):
    result = run_compare(write_config(), "--random-weights", "--batch", 3, "--length", 40)
    assert result["setup"]["input_shape"] == [3, 40]
    assert result["patched"]["peak_bytes"] < result["original"]["peak_bytes"]
    assert result["grad_difference"] < 1e-4
    assert list(result["routes"]) == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert all("glu_ffn.backward ran" in route for route in result["routes"].values())
    checkpointed = run_compare(
        write_config(), "--random-weights", "--batch", 3, "--length", 40, "--checkpointing"
    )
    assert checkpointed["original"]["peak_bytes"] < 0.8 * result["original"]["peak_bytes"]


def test_generation_with_stored_weights(run_compare, write_config):
    path = save_weights(write_config())
    result = run_compare(path, "--generate", "--new-tokens", 3, "--length", 8)
    assert (result["grad_difference"], result["setup"]["new_tokens"]) == (None, 3)
    assert not any("backward" in route for route in result["routes"].values())


def test_lora(run_compare, write_config):
    pytest.importorskip("peft")
    result = run_compare(write_config(), "--random-weights", "--lora", 2, "--checkpointing", "--length", 16)
    assert result["grad_difference"] < 1e-4
    assert list(result["routes"]) == [f"base_model.model.model.layers.{index}.mlp" for index in range(2)]


@pytest.mark.parametrize(
    ("model_type", "flags", "pass_name"),
    [
        ("t5", ["--length", 16], "glu_ffn.backward"),
        ("wav2vec2-conformer", ["--length", 32], "rel_attention.backward"),
        ("dinov2", [], "glu_ffn.backward"),
    ],
)
def test_other_kinds_of_input(model_type, flags, pass_name, run_compare, write_config):
    result = run_compare(write_config(model_type), "--random-weights", *flags)
    assert any(f"{pass_name} ran" in route for route in result["routes"].values())


def test_unpad_on_a_saved_t5_encoder(run_compare, write_config):
    path = write_config("t5", num_heads=2)
    transformers.T5EncoderModel(transformers.AutoConfig.from_pretrained(path)).save_pretrained(path)
    result = run_compare(path, "--unpad", "--ragged", "--length", 16)
    assert (result["setup"]["unpad"], result["setup"]["input_shape"]) == (True, [4, 16])
    assert result["grad_difference"] < 1e-4
    assert "; unpadded" in result["routes"]["encoder"]


def test_unpad_on_deberta_beyond_its_absolute_positions(run_compare, write_config, get_usage_error):
    flags = "--random-weights", "--ragged", "--length", 48
    unpadded, padded = (run_compare(write_config("deberta-v2"), *flags, *more) for more in (["--unpad"], []))
    assert unpadded["grad_difference"] < 1e-4
    assert unpadded["patched"]["peak_bytes"] < 0.9 * padded["patched"]["peak_bytes"]
    path = write_config("deberta-v2", position_biased_input=True)
    assert "the model's 32 positions, got 48" in get_usage_error("compare", path, *flags)
    assert "--ragged is for models of text" in get_usage_error("compare", write_config("dinov2"), "--ragged")


@pytest.mark.full
def test_generation_from_a_ragged_batch(run_compare, write_config):
    flags = "--random-weights", "--generate", "--new-tokens", 2, "--length", 8, "--ragged", "--unpad"
    assert "; unpadded" in run_compare(write_config("t5"), *flags)["routes"]["encoder"]


def test_a_timm_name(run_compare, get_usage_error, monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.models.mlp_mixer._create_mixer
    monkeypatch.setattr(
        timm.models.mlp_mixer,
        "_create_mixer",
        lambda *args, **sizes: create(*args, **sizes | {"num_blocks": 1}),
    )
    with sublayers.use_backend("torch"):  # or a CPU would leave gMLP to the original
        routes = run_compare("timm/gmlp_ti16_224", "--random-weights", "--batch", 1)["routes"]
    assert "spatial_gate.backward ran" in routes["blocks.0.mlp_channels"]
    assert routes["blocks.0.mlp_channels.gate"].startswith("not called itself")
    assert "takes images" in get_usage_error("compare", "mixer_b16_224", "--generate")


@pytest.fixture
def get_error(main, capsys):
    assert transformers.LlamaForCausalLM  # Its import may log the warnings of other libraries.

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            main("compare", *arguments)
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def save_weights(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


@pytest.mark.quick
def test_weights_that_do_not_fit_the_config_are_rejected(write_config, get_error):
    save_weights(write_config())
    error = get_error(write_config(intermediate_size=64))
    assert "layers.0.mlp.down_proj.weight has the shape [32, 96], but config.json gives [32, 64]" in error
    error = get_error(write_config(num_hidden_layers=3))
    assert "lack model.layers.2.input_layernorm.weight and 8 more, which config.json requires" in error


def test_missing_experts_are_rejected(write_config, get_error):
    from safetensors.torch import load_file, save_file

    directory = save_weights(write_config("mixtral", **CONFIGS["llama"], num_key_value_heads=2))
    tensors = load_file(directory / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    save_file(tensors, directory / "model.safetensors")
    assert "such as the experts', are missing" in get_error(directory)


def test_a_missing_head_and_unused_layers_are_reported(write_config, main, capsys):
    save_weights(write_config(tie_word_embeddings=True))
    assert main("compare", write_config(num_hidden_layers=1), "--length", 8, "--runs", 1) == 0
    printed = capsys.readouterr().out
    assert "newly initialised: lm_head.weight\n" in printed
    assert "not in the model: model.layers.1.input_layernorm.weight and 8 more\n" in printed


def test_usage_errors_are_one_line(write_config, tmp_path, get_error):
    for name in (tmp_path / "a/b", "./absent", "absent/"):
        assert f"the directory '{name}' does not exist" in get_error(name)
    assert "has no config.json" in get_error(tmp_path)
    assert f"holds config.json, such as '{tmp_path}'" in get_error(write_config() / "config.json")
    assert "cannot load the config" in get_error(write_config("no-such-type"))
    (tmp_path / "config.json").write_text('{"model_type": "llama",\n// a comment\n}')
    assert "line 2 column 1" in get_error(tmp_path)
    assert re.search("hidden_size.* expected int, got str", get_error(write_config(hidden_size="32")))
    assert "does not know 'SILU' for hidden_act" in get_error(write_config(hidden_act="SILU"))
    error = get_error(write_config(num_key_value_heads=3), "--random-weights")
    assert "fails without patch, so check its config: RuntimeError" in error
    assert "(--random-weights needs none)" in get_error(write_config())
    assert "--batch must be at least 1, got 0" in get_error(write_config(), "--batch", 0)
    assert "the model's 256 positions, got 257" in get_error(write_config(), "--length", 257)
    assert "--json must name a file" in get_error(write_config(), "--json", tmp_path / "absent/file")
    assert "needs a model that generates" in get_error(write_config("dinov2"), "--generate")
    assert "is too large: with 0.00 billion" in get_error(write_config(), "--batch", 10**9)
    assert "is too large: with 192" in get_error(write_config(intermediate_size=10**10))


def test_an_error_of_the_patched_model_keeps_its_traceback(write_config, main, monkeypatch):
    calls, forward = iter(range(2)), transformers.LlamaForCausalLM.forward

    def fail_second_call(*args, **kwargs):
        if next(calls):
            raise ZeroDivisionError
        return forward(*args, **kwargs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", fail_second_call)
    with pytest.raises(ZeroDivisionError):
        main("compare", write_config(), "--random-weights", "--length", 8)


def test_running_out_of_memory_is_one_line(write_config, main, monkeypatch, capsys):
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(SystemExit, match="2"):
        main("compare", write_config(), "--random-weights")
    assert "ran out of memory; try a smaller --batch" in capsys.readouterr().err


def test_compile_applies_to_both_models(run_compare, write_config, monkeypatch):
    is_patched = []

    def compile_model(model):
        def run_model(**inputs):
            is_patched.append(hasattr(model.model.layers[0].mlp, "_sublayers_patch"))
            return model(**inputs)

        run_model.training = True
        return run_model

    monkeypatch.setattr(torch, "compile", compile_model)
    result = run_compare(write_config(), "--random-weights", "--length", 8, "--compile")
    assert result["setup"]["compile"]
    assert is_patched == [False, True] * 4
    assert all("glu_ffn.backward ran" in route for route in result["routes"].values())


@requires_fp8
def test_precision_is_applied_to_the_layers_that_are_not_excluded(
    main, capsys, write_config, get_usage_error
):
    arguments = "compare", write_config(), "--random-weights", "--length", 8, "--precision", "fp8"
    with sublayers.use_backend("torch"):
        assert main(*arguments, "--precision-exclude", "layers.1", "--runs", 1, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["setup"].items() >= {"precision": "fp8", "dtype": "bfloat16"}.items()
    assert ["ran in FP8" in route for route in result["routes"].values()] == [True, False]
    assert 0 < result["grad_difference"] < 0.08
    assert "got 'layers.2'" in get_usage_error(*arguments, "--precision-exclude", "layers.2")
    assert "needs --dtype bfloat16 or float16" in get_usage_error(*arguments, "--dtype", "float32")
