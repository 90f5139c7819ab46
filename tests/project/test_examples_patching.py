"""The examples of `patch`, run as a user would, offline."""

import operator
import re

import pytest
import torch

from environment import ROOT, assert_success, run_python

transformers = pytest.importorskip("transformers")

DEMO, LONG_AUDIO, LONG_TEXT = (
    ROOT / "examples" / f"{name}.py" for name in ("demo", "long_audio", "long_text")
)


def test_demo_on_a_model_in_a_directory(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)

    process = run_python(DEMO, "--model", tmp_path, "--dtype", "float32", HF_HUB_OFFLINE="1")
    output = assert_success(process)
    assert "Warning" not in process.stderr
    assert "2 patched, 0 skipped" in output
    differences = [*map(float, re.findall(r"relative difference (\S+),", output))]
    assert len(differences) == 5
    assert max(differences) < 1e-5
    eager, patched = map(float, re.findall(r"Activation memory +(\S+) MiB +(\S+) MiB", output)[0])
    assert patched < eager
    matmul_counts = [tuple(map(int, pair)) for pair in re.findall(r"Matrix products +(\d+) +(\d+)", output)]
    assert [actual - expected for expected, actual in matmul_counts] == [0, 0, 0]
    assert matmul_counts[1][0] - matmul_counts[0][0] == 2 * 6  # A replay ends before the down projection.
    assert len(re.findall(r"Last tokens +(\[.*?\]) +\1", output)) == 1


@pytest.mark.full
def test_demo_names_a_model_that_it_cannot_load(tmp_path):
    process = run_python(DEMO, "--model", tmp_path, HF_HUB_OFFLINE="1")
    assert process.returncode == 1
    assert f"Could not load '{tmp_path}'" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.full
def test_long_audio_compares_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "memory.png"
    output = assert_success(
        run_python(LONG_AUDIO, "--minutes", 0.05, 0.5, 600, "--limit-gb", 1, "--plot", plot)
    )
    short, longer, longest = output.splitlines()[-5:-2]
    assert float(short.split()[-1]) < 1e-3  # cuDNN's convolutions may round to TF32.
    assert longer.split()[:4] == ["0.5", "375", "too", "large"]
    assert "would take more than --limit-gb 1" in longest
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_long_text_on_a_model_in_a_directory(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1, "d_ff": 8, "vocab_size": 384}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)

    output = assert_success(run_python(LONG_TEXT, "--model", tmp_path, "--tokens", 3000, HF_HUB_OFFLINE="1"))
    assert re.search(r"Original: (\[.*\])\nPatched:  \1\n", output)
    assert "Read 3,000 tokens" in output


@pytest.mark.full
def test_embed_text_on_a_model_in_a_directory(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.MPNetModel(transformers.MPNetConfig(vocab_size=384, **sizes)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)

    process = run_python(ROOT / "examples/embed_text.py", "--model", tmp_path, HF_HUB_OFFLINE="1")
    output = assert_success(process)
    assert "; unpadded" in output
    assert "unpad=True is not applied" not in process.stderr
    differences = [*map(float, re.findall(r"x +(\S+)$", output, re.MULTILINE))]
    assert len(differences) >= 2
    assert max(differences) < 1e-4


@pytest.mark.full
def test_flan_t5_reads_32768_tokens_in_under_2_gb():
    """It downloads the model."""
    assert (
        float(re.findall(r"32,768 tokens with a peak of (\S+) GB", assert_success(run_python(LONG_TEXT)))[0])
        < 2
    )


@pytest.mark.full
def test_the_table_of_whole_models():
    output = assert_success(run_python(ROOT / "benchmarks" / "model_memory.py", "T5", "--long", 1024))
    inference, training, long = (map(int, pair) for pair in re.findall(r"(\d+) / (\d+)", output))
    assert operator.ge(*inference)
    assert operator.ge(*training)
    assert next(long) > 2 * next(long)


@pytest.mark.full
def test_fp8_fine_tuning_counts_its_products(tmp_path):
    pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--steps", 12, "--seeds", 0, "--context", 16
    output = assert_success(run_python(ROOT / "examples/finetune_fp8.py", *flags, HF_HUB_OFFLINE="1"))
    assert re.findall(r"(\d+) FP8 products", output) == ["0", str(12 * 2 * 5)]
    untuned, tuned, _, tuned_in_fp8 = map(float, re.findall(r"held-out loss (\S+)", output))
    assert tuned < untuned
    assert abs(tuned_in_fp8 - tuned) < 0.25 * (untuned - tuned)
