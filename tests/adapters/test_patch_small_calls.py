"""On a GPU, a call so small that host time decides runs the original forward."""

import copy

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

import sublayers
from environment import DEVICE
from generic import skip_kernels
from sublayers._runtime.dispatch.selection import Selection
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._runtime.launch.hooks import register_hook
from sublayers.adapters import _profitability

pytestmark = pytest.mark.quick
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
MAX_TOKENS = 8


@pytest.fixture
def selections(monkeypatch):
    monkeypatch.setenv("SUBLAYERS_VERIFY", "0")
    monkeypatch.setattr(_profitability, "_MAX_LAUNCH_BOUND_PAIRS", MAX_TOKENS**2)
    monkeypatch.setattr(_profitability, "_MAX_LAUNCH_BOUND_PREACTS", MAX_TOKENS * 2 * 32)
    events = []
    with simulate_gpu(get_gpu(DEVICE), ("triton",)), register_hook(Selection, events.append), skip_kernels():
        yield events


def make_model(name):
    """The model, and a function that calls it on a number of tokens."""
    if name == "mlp":
        model = LlamaMLP(transformers.LlamaConfig(**SIZES)).to(DEVICE)
        return model, lambda model, length: model(torch.ones(length, 16, device=DEVICE))
    model = transformers.MPNetModel(transformers.MPNetConfig(vocab_size=8, **SIZES)).to(DEVICE)
    return model, lambda model, length: model(torch.full((1, length), 2, device=DEVICE))[0]


@pytest.mark.parametrize("name", ["mlp", "encoder"])
def test_small_call_runs_the_original_unless_a_backend_is_forced(name, selections):
    original, run = make_model(name)
    sublayers.patch(patched := copy.deepcopy(original))
    outputs = []
    for model in (original, patched):
        torch.manual_seed(0)
        outputs.append(run(model, MAX_TOKENS))
    assert torch.equal(*outputs)
    assert not selections
    run(patched, MAX_TOKENS + 1)
    assert len(selections) == 1
    with sublayers.use_backend("triton"):
        run(patched, MAX_TOKENS)
    assert len(selections) == 2


@pytest.mark.parametrize("name", ["mlp", "encoder"])
def test_compare_says_that_the_call_is_small(name, selections):
    model, run = make_model(name)
    routes = sublayers.compare(model, lambda model: run(model, MAX_TOKENS), runs=1).routes
    assert routes[""] == "the original forward, since the call is so small that fusion would cost host time"


@pytest.mark.parametrize("options", [{"recompute": True}, {"chunk_tokens": 4}], ids=str)
def test_option_applies_to_a_small_call(options, selections):
    model, run = make_model("mlp")
    sublayers.patch(model, **options)
    run(model, MAX_TOKENS)
    assert selections


def test_large_weights_are_fused_for_one_token(selections, monkeypatch):
    monkeypatch.setattr(_profitability, "_MAX_LAUNCH_BOUND_WEIGHTS", 2 * 16 * 32 - 1)
    model, run = make_model("mlp")
    sublayers.patch(model)
    run(model, 1)
    assert selections
