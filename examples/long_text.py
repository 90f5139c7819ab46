"""Patch a pretrained T5 on the CPU, check that it writes the same text, and let its encoder read a long one.

    python examples/long_text.py [--model google/flan-t5-small] [--tokens 32768]

The memory is the whole process's: PyTorch, the weights and all.
"""

import argparse
import resource
import sys
from typing import Any

import torch

import sublayers

try:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Install it with: pip install '.[demo]'")

STORY = (
    "The lighthouse on Skerry Point was built in 1874 from granite that came by barge. Its first keeper, "
    "Agnes Moir, tended the lamp for thirty years and kept a diary of every ship that passed. "
)
# On a CPU the patched model leaves short inputs to the original, so these are long, and of two lengths.
PROMPTS = [
    f"{STORY * 13}Question: Who was the first keeper of the lighthouse?",
    f"Summarize: {STORY * 9}",
]


def generate(model: Any, tokenizer: Any) -> list[str]:
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt", verbose=False)
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(output, skip_special_tokens=True)


def get_peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/flan-t5-small", help="a T5, by its name or its directory")
    parser.add_argument("--tokens", type=int, default=32768, help="the length of the long text")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be positive, got {args.tokens}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {args.model!r}: {error}")

    before = generate(model, tokenizer)
    report = sublayers.patch(model, chunk_tokens=4096)  # Else the feed-forward makes the peak.
    print(report, end="\n\n")
    if "encoder" not in report.patched:
        sys.exit(f"The encoder of {args.model!r} was not patched, so a long text would not fit.")
    after = generate(model, tokenizer)
    print(f"Original: {before}\nPatched:  {after}", flush=True)
    if after != before:
        sys.exit("The texts differ.")

    story = tokenizer(STORY, add_special_tokens=False, return_tensors="pt").input_ids
    text = story.repeat(1, args.tokens // story.shape[1] + 1)[:, : args.tokens]
    states = model.encoder(text, torch.ones_like(text)).last_hidden_state
    if not states.isfinite().all():
        sys.exit("The encoder's output is not finite.")
    bias = model.config.num_heads * args.tokens**2 * 4 / 1e9
    print(f"\nRead {states.shape[1]:,} tokens with a peak of {get_peak_gigabytes():.2f} GB.")
    print(f"The original's position bias alone would take {bias:.2f} GB.")


if __name__ == "__main__":
    main()
