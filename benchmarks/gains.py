"""Print the peak memory of a step of whole models, before and after `patch`, as a Markdown table.

    python benchmarks/gains.py [NAME ...]

Each has random weights in bfloat16. Gradients count; weights and an optimiser do not.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

import sublayers
from sublayers._tools.bench.table import print_markdown
from training_memory import measure_step_peak

Workload = tuple[Any, Callable[[], Tensor]]  # a model, and its forward pass


def build_experts() -> Workload:
    """Qwen3-30B-A3B's proportions at an eighth of its width, with 8 of its 48 layers."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "num_hidden_layers": 8, "vocab_size": 2048}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=128, num_experts_per_tok=8)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(2048, (4, 512))
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def build_image_model(name: str) -> Workload:
    model = timm.create_model(name)
    return model, partial(model, torch.randn(8, 3, 224, 224, dtype=torch.bfloat16))


def build_diffusion() -> Workload:
    """SDXL's blocks at a fifth of their width, on the latents of a 512 x 512 image."""
    model = importlib.import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(64, 128, 256),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(1, 2, 4),
        cross_attention_dim=384,
        use_linear_projection=True,
    )
    latents, text = (torch.randn(shape, dtype=torch.bfloat16) for shape in [(2, 4, 64, 64), (2, 77, 384)])
    return model, lambda: model(latents, 500, text).sample


MODELS: dict[str, Callable[[], Workload]] = {
    "Qwen3-MoE": build_experts,
    "Mixer-B/16": partial(build_image_model, "mixer_b16_224"),
    "gMLP-S": partial(build_image_model, "gmlp_s16_224"),
    "SDXL": build_diffusion,
}


def measure_model(name: str) -> list[str]:
    torch.manual_seed(0)
    model, forward = MODELS[name]()
    model.to(torch.bfloat16)
    peaks: list[int] = []
    for training in (True, False):
        # On a CPU "auto" leaves gMLP to the original.
        with sublayers.use_backend("torch" if training else "auto"):
            model.train(training)
            peaks += measure_step_peak(model, forward, None), measure_step_peak(model, forward, {})
    return [name, *(f"{peak / 1e6:.0f}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; default: all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"NAME must be one of {', '.join(MODELS)}, got {unknown[0]!r}")
    header = ["Model", "Training, MB", "Patched", "Inference, MB", "Patched"]
    print_markdown(header, map(measure_model, names or MODELS))


if __name__ == "__main__":
    main()
