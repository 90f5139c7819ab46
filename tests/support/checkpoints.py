"""Writes tiny quantised checkpoints in the published formats, each with a dequantised copy.

The codes are random, and are decoded here without the package's dequantiser.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from mixtures import make_mixture

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_V4_SIZES = {
    **{"hidden_size": 160, "moe_intermediate_size": 64, "intermediate_size": 64, "n_routed_experts": 4},
    **{"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 128},
    **{"index_n_heads": 2, "index_head_dim": 16, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"]},
    "layer_types": ["compressed_sparse_attention"],
}


class Format(NamedTuple):
    model_type: str
    sizes: dict
    config: dict  # the entries of config.json that describe the quantisation
    fp8_pattern: str = "$^"  # of the keys of the FP8 weights
    mxfp4_pattern: str = "$^"
    fp8_scale_dtype: torch.dtype = torch.float32


_QWEN3_PATTERN = r"_proj\.weight$"
_V4_DENSE_PATTERN = r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w\d)\.weight$"
FORMATS = {
    "gpt_oss": Format(
        "gpt_oss",
        {"hidden_size": 64, "intermediate_size": 96},
        {
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [
                    "model.layers.*.self_attn",
                    "model.layers.*.mlp.router",
                    "lm_head",
                ],
            }
        },
        mxfp4_pattern=r"experts\.\w+_proj$",
    ),
    "qwen3_fp8": Format(
        "qwen3_moe",
        {"hidden_size": 192, "moe_intermediate_size": 128, "head_dim": 80},
        {"quantization_config": _FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}},
        _QWEN3_PATTERN,
        fp8_scale_dtype=torch.bfloat16,
    ),
    # One grid of blocks over the stacked gate and up projections would have the same shape as their two.
    "qwen3_fp8_partial": Format(
        "qwen3_moe",
        {"hidden_size": 136, "moe_intermediate_size": 200},
        {"quantization_config": _FP8},
        _QWEN3_PATTERN,
    ),
    "deepseek_v4": Format(
        "deepseek_v4",
        _V4_SIZES,
        {"expert_dtype": "fp4", "quantization_config": _FP8 | {"scale_fmt": "ue8m0"}},
        _V4_DENSE_PATTERN,
        r"\.experts\.\d+\.w\d\.weight$",
        torch.float8_e8m0fnu,
    ),
}


class Checkpoint(NamedTuple):
    quantized: Path
    dequantized: Path

    def load_reference(self, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.dequantized, experts_implementation="eager", **options
        )


def write_checkpoint(name, directory, **sizes):
    spec, generator = FORMATS[name], torch.Generator().manual_seed(0)
    checkpoint = Checkpoint(directory / "quantized", directory / "dequantized")
    model = make_mixture(spec.model_type, **spec.sizes | sizes)
    for path in checkpoint:
        model.save_pretrained(path)
    stored, dequantized = {}, load_file(checkpoint.dequantized / "model.safetensors")
    for key, weight in [*dequantized.items()]:
        if re.search(spec.fp8_pattern, key):
            values, scale, dequantized[key] = _draw_fp8(weight.shape, spec.fp8_scale_dtype, generator)
        elif not re.search(spec.mxfp4_pattern, key):
            dequantized[key] = weight.clone()
            stored[key] = weight.bfloat16() if "norm" in key else weight.clone()  # The norms' weights are 1.
            continue
        elif name == "gpt_oss":
            values, scale, weight = _draw_mxfp4(weight.mT.shape, generator)
            stored |= {f"{key}_blocks": values.unflatten(-1, (-1, 16)), f"{key}_scales": scale}
            dequantized[key] = weight.mT.contiguous()
            continue
        else:
            values, scale, dequantized[key] = _draw_mxfp4(weight.shape, generator)
            values, scale = values.view(torch.int8), scale.view(torch.float8_e8m0fnu)
        scale_key = key.removesuffix("weight") + ("scale" if name == "deepseek_v4" else "weight_scale_inv")
        stored |= {key: values, scale_key: scale}
    if name == "deepseek_v4":
        stored = {key.removeprefix("model."): value for key, value in stored.items()}
    write_tensors(checkpoint.quantized, stored)
    write_tensors(checkpoint.dequantized, dequantized)
    update_config(checkpoint.quantized, spec.config)
    return checkpoint


def read_tensors(directory):
    return {
        key: value.clone()
        for path in directory.glob("*.safetensors")
        for key, value in load_file(path).items()
    }


def write_tensors(directory, tensors):
    """In two shards, which separate weights from their scales."""
    for path in directory.glob("*.safetensors"):
        path.unlink()
    files = {key: f"model-0000{1 + ('scale' in key)}-of-00002.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file(
            {key: tensors[key] for key in tensors if files[key] == file}, directory / file, {"format": "pt"}
        )
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def update_config(directory, entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def _draw_fp8(shape, scale_dtype, generator):
    values = (64 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    exponents = 3 * torch.rand([-(-size // 128) for size in shape], generator=generator)
    scale = (exponents.exp2() * shape[1] ** -0.5 / 256).to(scale_dtype)
    multipliers = torch.kron(scale.float(), torch.ones(128, 128))[: shape[0], : shape[1]]
    return values, scale, values.float() * multipliers


def _draw_mxfp4(shape, generator):
    codes = torch.randint(16, shape, generator=generator)
    exponents = torch.randint(-7, -3, (*shape[:-1], shape[-1] // 32), generator=generator)
    weight = _E2M1[codes % 8] * (1 - 2 * (codes // 8)) * exponents.float().exp2().repeat_interleave(32, -1)
    return (
        (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8),
        (exponents + 127).to(torch.uint8),
        weight,
    )
