"""Print the peak memory of a fine-tuning step of Llama-3.1-8B, patched and not, as a Markdown table.

The step has LoRA, checkpointing and bfloat16 autocast. It runs on fake tensors, so it needs neither a GPU nor
the weights. The scratch memory inside an op is not counted.
"""

import argparse
import weakref
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl.trainer.utils import add_fused_lm_head

import sublayers
from sublayers._tools.bench.table import print_markdown

PATCHES: dict[str, dict[str, Any] | None] = {
    "Original": None,
    "`patch`": {},
    "`chunk_tokens=4096`": {"chunk_tokens": 4096},
}

LOSSES: dict[str, Callable[[Any, torch.Tensor], torch.Tensor]] = {
    "On all logits": lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
    "trl's chunked loss": lambda model, tokens: (
        model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss
    ),
    "No logits": lambda model, tokens: model.get_decoder()(tokens)[0].sum(),
}


class PeakCounter(TorchDispatchMode):
    """The peak bytes of the storages that ops return and that they were not given."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs = get_storages((args, kwargs))
        for key, storage in get_storages(result).items():
            if key not in inputs:
                self.add_bytes(storage.nbytes())
                weakref.finalize(storage, self.add_bytes, -storage.nbytes())
        return result

    def add_bytes(self, count: int) -> None:
        self.live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def get_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in storages}


def build_model(num_layers: int) -> Any:
    # For fake tensors transformers builds a dense causal mask, unless it does not know the implementation.
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=num_layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="causal"
        )
        model.gradient_checkpointing_enable({"use_reentrant": False})
        add_fused_lm_head(model)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def measure_peak_bytes(model: Any, num_tokens: int, compute_loss: Callable[..., torch.Tensor]) -> int:
    with FakeTensorMode():
        for module in model.modules():
            for name, meta in [*module.named_parameters(recurse=False)]:
                fake = torch.empty(meta.shape, dtype=meta.dtype)
                setattr(module, name, torch.nn.Parameter(fake, meta.requires_grad))
            for name, meta in [*module.named_buffers(recurse=False)]:
                setattr(module, name, torch.empty(meta.shape, dtype=meta.dtype))
        tokens = torch.zeros(1, num_tokens, dtype=torch.int64)
        with PeakCounter() as counter:
            with torch.autocast("cpu", torch.bfloat16):
                loss = compute_loss(model, tokens)
            loss.backward()
    return counter.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    model, rows = build_model(options.layers), {name: [name] for name in LOSSES}
    for patch_options in PATCHES.values():
        if patch_options is not None:
            sublayers.patch(model, **patch_options)
        for name, row in rows.items():
            row.append(f"{measure_peak_bytes(model, options.tokens, LOSSES[name]) / 1e9:.1f}")
    print_markdown(["Loss", *PATCHES], rows.values())


if __name__ == "__main__":
    main()
