"""Small mixtures of experts from transformers, and one training step of them."""

import copy

import pytest
import torch

from patching import randomize_parameters

WIDTH, HIDDEN, NUM_EXPERTS, TOP_K, VOCAB_SIZE = 16, 24, 4, 2, 32

_COMMON = {
    **{"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": TOP_K},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
_OPTIONS = {
    "mixtral": {"num_local_experts": NUM_EXPERTS},
    "qwen3_moe": {"num_experts": NUM_EXPERTS, "moe_intermediate_size": HIDDEN, "head_dim": 8},
    "gpt_oss": {"num_local_experts": NUM_EXPERTS, "head_dim": 8},
    "llama4_text": {"num_local_experts": NUM_EXPERTS, "intermediate_size_mlp": HIDDEN, "head_dim": 8},
}
MODEL_TYPES = tuple(_OPTIONS)


def make_mixture(name, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **_COMMON | _OPTIONS.get(name, {}) | options)
    model = randomize_parameters(transformers.AutoModelForCausalLM.from_config(config))
    for parameter_name, parameter in model.named_parameters():
        if "norm" in parameter_name:  # or the experts' contribution to the output would be tiny
            parameter.data.fill_(1)
    return model


def get_experts(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def copy_to_float64(model):
    """With the experts' original loop, since `grouped_mm` has no float64."""
    model = copy.deepcopy(model).double()
    model.config._experts_implementation = "eager"
    return model


def make_input_ids(device, batch=2, length=7):
    return torch.randint(2, VOCAB_SIZE, (batch, length), generator=torch.Generator().manual_seed(0)).to(
        device
    )


def run_training_step(model, ids, **options):
    """The logits, the loss and all gradients."""
    model.zero_grad()
    output = model(input_ids=ids, labels=ids, use_cache=False, **options)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach(), "loss": output.loss.detach(), **gradients}
