"""Models of transformers without their heads: unchanged, patched, compiled, and with all of Liger's kernels.

They have their real widths and few layers, so that each compiles in about a minute.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..._testing.opinfo import Arguments, Sample, TensorFactory
from .case import Case, Implementation, SkipError, Workload, import_baseline, make_ragged_mask
from .timm_models import MODEL_TOLERANCE_SCALE, drop_compiled, patch_model

Config = dict[str, Any]


def make_config(model_type: str, width: int, hidden: int, layers: int, heads: int, **rest: Any) -> Config:
    """The vocabulary has at most 32,000 tokens, or the logits would make every peak."""
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return {"model_type": model_type, **sizes, "num_attention_heads": heads, "vocab_size": 32000, **rest}


_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_DEBERTA = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {"share_att_key": True, "position_biased_input": False, "max_relative_positions": 512}
_T5 = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "feed_forward_proj": "gated-gelu"}

LLAMA = make_config("llama", 4096, 14336, 4, 32, num_key_value_heads=8, max_position_embeddings=8192)
SMOLLM = make_config("llama", 576, 1536, 30, 9, num_key_value_heads=3)
QWEN3_MOE = make_config("qwen3_moe", 2048, 6144, 4, 32, num_key_value_heads=4, head_dim=128, **_EXPERTS)
DEBERTA = make_config("deberta-v2", 768, 3072, 12, 12, max_position_embeddings=4096, **_DEBERTA)
FLAN_T5 = {"model_type": "t5", "decoder_start_token_id": 0, "vocab_size": 32000, **_T5}

# For each encoder, the fields of its config that are dropout rates.
_ENCODERS = {"deberta-v2": ("hidden_dropout_prob", "attention_probs_dropout_prob"), "t5": ("dropout_rate",)}


def get_cases(small: bool) -> list[Case]:
    if small:
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        experts = {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
        configs = {"llama": LLAMA | sizes, "qwen3-moe": QWEN3_MOE | sizes | experts}
        configs |= {"deberta": DEBERTA | sizes, "t5": FLAN_T5 | {"d_model": 128, "num_layers": 1}}
        return [
            drop_compiled(_make_case(f"{name}-small", config | {"vocab_size": 256}, 2, 32, torch.float32))
            for name, config in configs.items()
        ]
    four_layers, both = {"num_hidden_layers": 4}, (torch.float32, torch.bfloat16)
    return [
        _make_case("llama-3-8b", LLAMA, 4, 1024, torch.bfloat16),
        _make_case("smollm2-135m", SMOLLM | four_layers, 8, 128, *both),
        _make_case("qwen3-30b-a3b", QWEN3_MOE | {"num_hidden_layers": 2}, 4, 1024, torch.bfloat16),
        _make_case("deberta-v3-base", DEBERTA | four_layers, 32, 512, *both),
        _make_case("flan-t5-base-encoder", FLAN_T5 | {"num_layers": 4}, 32, 512, *both),
    ]


def _make_case(name: str, config: Config, batch: int, length: int, *dtypes: torch.dtype) -> Case:
    """An encoder gets a ragged batch, and dropout."""
    is_encoder = config["model_type"] in _ENCODERS

    def make_arguments(factory: TensorFactory) -> Arguments:
        arguments: Arguments = {"noise": factory.normal(batch, length)}  # the tokens are its ranks
        return arguments | ({"mask": make_ragged_mask(batch, length), "dropout_p": 0.1} if is_encoder else {})

    def make_variant(transform: Callable[[Any], Any]) -> Implementation:
        def prepare(arguments: Arguments) -> Workload:
            model, mask = _create_model(config, arguments), arguments.get("mask")
            forward, tokens = transform(model), arguments["noise"].argsort(stable=True) % config["vocab_size"]

            def compute_states() -> Tensor:
                states = forward(input_ids=tokens, attention_mask=mask).last_hidden_state
                return states if mask is None else states * mask[..., None]

            # The softmax cancels a bias of the keys, so its gradient is rounding noise.
            leaves = [p for name, p in model.named_parameters() if not name.endswith("key_proj.bias")]
            return Workload(compute_states, leaves)

        return prepare

    variants: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model, "sublayers": patch_model}
    variants["torch.compile"] = _compile_model
    variants["sublayers-compiled"] = lambda model: _compile_model(patch_model(model))
    if not is_encoder:
        variants["liger"] = _apply_liger
    return Case(
        "transformers",
        Sample(f"{name}-{batch}x{length}", make_arguments),
        {label: make_variant(transform) for label, transform in variants.items()},
        ("train",),
        tolerance_scale=MODEL_TOLERANCE_SCALE,
        dtypes=dtypes,
        has_roofline=False,  # PyTorch's FLOP counter omits some of a model's ops
    )


def _create_model(config: Config, arguments: Arguments) -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise SkipError("transformers is not installed") from error
    rates = dict.fromkeys(_ENCODERS.get(config["model_type"], ()), arguments.get("dropout_p"))
    auto_class = transformers.AutoModelForTextEncoding if rates else transformers.AutoModel
    torch.manual_seed(0)
    with arguments["noise"].device:
        return auto_class.from_config(
            transformers.AutoConfig.for_model(**config, **rates, use_cache=False),
            dtype=arguments["noise"].dtype,
        ).train()


def _compile_model(model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(model, dynamic=False)


def _apply_liger(model: Any) -> Callable[..., Any]:
    """Liger also replaces globals of the model's module. Here they apply only during this model's calls."""
    liger = import_baseline("liger_kernel.transformers", next(model.parameters()))
    module = sys.modules[type(model).__module__]
    original = dict(vars(module))
    try:
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(
            model=model, fused_linear_cross_entropy=False
        )
        replaced = {name: value for name, value in vars(module).items() if value is not original.get(name)}
    finally:
        vars(module).update(original)

    def call_model(**inputs: Any) -> Any:
        with mock.patch.multiple(module, **replaced):
            return model(**inputs)

    return call_model
