"""Print the counted memory of a LoRA step of gpt-oss-20b, dequantised and packed, as a Markdown table.

The method is that of `long_context_memory.py`. The adapters have rank 8, on the attention and the experts.
The total adds the weights, the adapters and AdamW's two moments to the step's peak.
"""

import argparse
from typing import Any

import peft
import torch
import transformers

import sublayers
from long_context_memory import LOSSES, measure_peak_bytes
from sublayers._tools.bench.table import print_markdown
from sublayers.adapters.models.experts.gates import get_fused_gate
from sublayers.adapters.models.experts.packed import PackedExperts
from sublayers.transformers import get_peft_model

SETUPS = "transformers and peft", "With `patch`", "`load_quantized`"


def pack_experts(experts: Any) -> PackedExperts:
    """The module that `load_quantized` creates before it reads the checkpoint's values."""
    tensors: dict[str, torch.Tensor | None] = {}
    for name in PackedExperts.weight_names:
        expert_count, K, N = getattr(experts, name).shape
        tensors[name] = torch.empty(expert_count, N, K // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scale_inv"] = torch.empty(expert_count, N, K // 32, dtype=torch.uint8)
        tensors[f"{name}_bias"] = getattr(experts, f"{name}_bias")
    gate = get_fused_gate(experts)
    assert gate is not None
    return PackedExperts(tensors, gate)


def build_model(setup: str, layer_count: int) -> Any:
    # The config's defaults are the sizes of gpt-oss-120b, which has more layers and experts.
    config = transformers.GptOssConfig(num_hidden_layers=layer_count, num_local_experts=32, use_cache=False)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if setup == SETUPS[2]:
            for layer in model.model.layers:
                layer.mlp.experts = pack_experts(layer.mlp.experts)
        model = get_peft_model(
            model, peft.LoraConfig(r=8, target_modules="all-linear", target_parameters=stacks)
        )
    if setup == SETUPS[1]:
        sublayers.patch(model)
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=24)
    options, rows = parser.parse_args(), []
    for setup in SETUPS:
        model = build_model(setup, options.layers)
        weights = sum(each.nbytes for each in model.parameters() if not each.requires_grad)
        adapters = 3 * sum(each.nbytes for each in model.parameters() if each.requires_grad)
        step = measure_peak_bytes(model, options.tokens, LOSSES["On all logits"])
        rows.append([setup, *(f"{count / 1e9:.1f}" for count in (weights, step, weights + adapters + step))])
    print_markdown(["Setup", "Weights", "Step", "Total"], rows)


if __name__ == "__main__":
    main()
