"""Print the peak memory of a language model's training step, patched and not, as a Markdown table.

The model has Mistral-7B's 32 layers and proportions at a sixteenth of its width, in bfloat16.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers

import sublayers
from sublayers._tools.bench.memory import measure_peak_bytes
from sublayers._tools.bench.table import print_markdown

LENGTH = 512
PATCHES: dict[str, dict[str, Any] | None] = {
    "Original": None,
    "`patch`": {},
    "`recompute=True`": {"recompute": True},
    "`chunk_tokens=256`": {"chunk_tokens": 256},
}


def build_model(lora: bool, checkpointing: bool, layers: int) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=896,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    return model.train()


def measure_step_peak(model: Any, forward: Callable[[], torch.Tensor], options: dict[str, Any] | None) -> int:
    """The peak bytes of a step in the model's current mode, patched with `options` unless they are None."""

    def step() -> None:
        with torch.set_grad_enabled(model.training):
            output = forward()
        if model.training:
            output.sum().backward()

    sublayers.unpatch(model)
    if options is not None:
        sublayers.patch(model, **options)
    device = next(model.parameters()).device
    if device.type == "cuda":  # A kernel's first use is validated, which takes additional memory.
        step()
    model.zero_grad()
    return measure_peak_bytes(step, device)


def compute_loss(model: Any, tokens: torch.Tensor, logits: bool) -> torch.Tensor:
    return model(tokens, labels=tokens).loss if logits else model.get_decoder()(tokens)[0].sum()


def measure_rows(tokens: torch.Tensor, num_layers: int) -> Iterator[list[str]]:
    settings = [(False, True), (True, True), (True, False)]
    for lora, (checkpointing, logits) in itertools.product([False, True], settings):
        model = build_model(lora, checkpointing, num_layers).to(tokens.device)
        labels = ["LoRA" if lora else "All", "Yes" if checkpointing else "No", "Yes" if logits else "No"]
        forward = partial(compute_loss, model, tokens, logits)
        peaks = [measure_step_peak(model, forward, options) for options in PATCHES.values()]
        yield labels + [f"{peak / 1e6:.0f}" for peak in peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4, help=f"sequences of {LENGTH} tokens")
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.randint(2048, (options.batch, LENGTH), device=device)
    print_markdown(["Trains", "Checkpointing", "Logits", *PATCHES], measure_rows(tokens, options.layers))


if __name__ == "__main__":
    main()
