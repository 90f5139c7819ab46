"""Embed Python's own docstrings with a pretrained MPNet, without and with `patch(model, unpad=True)`.

    python examples/embed_text.py [--model sentence-transformers/all-mpnet-base-v2] [--texts 48] [--batch 16]

Both models run each batch in turn on one CPU thread, and the table shows their CPU time.
If sentence-transformers is installed, it also has a row for `encode`, which sorts the texts by length.
"""

import argparse
import copy
import importlib
import importlib.util
import inspect
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sublayers

try:
    from transformers import AutoModel, AutoTokenizer
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Install it with: pip install '.[demo]'")

MODULE_NAMES = ("calendar", "difflib", "inspect", "logging", "random", "shutil", "statistics", "tarfile")


def collect_docstrings() -> list[str]:
    """The distinct docstrings of the functions and classes in `MODULE_NAMES`, in a fixed random order."""
    members = [member for name in MODULE_NAMES for member in vars(importlib.import_module(name)).values()]
    docstrings = {m.__doc__ for m in members if (inspect.isfunction(m) or inspect.isclass(m)) and m.__doc__}
    texts = sorted(" ".join(docstring.split()) for docstring in docstrings)
    random.Random(0).shuffle(texts)
    return texts


def embed_batch(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """The normalised mean over the real tokens of each text."""
    states = model(**batch).last_hidden_state
    return F.normalize((states * batch["attention_mask"][..., None]).sum(1), dim=-1)


def run_training_step(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Forward and backward of a contrastive loss, with dropout. Returns the loss."""
    model.train().zero_grad()
    first, second = embed_batch(model, batch).chunk(2)
    loss = F.cross_entropy(20 * second @ first.T, torch.arange(len(second)))
    loss.backward()
    return loss


def print_comparison(
    label: str, step: Callable[[Any, Any], Tensor], models: Sequence[nn.Module], batches: Sequence[Any]
) -> None:
    seconds, max_difference = [0.0, 0.0], 0.0
    for batch in batches:
        outputs = []
        for index, model in enumerate(models):
            start = time.process_time()
            outputs.append(step(model, batch).detach())
            seconds[index] += time.process_time() - start
        max_difference = max(max_difference, (outputs[0] - outputs[1]).abs().max().item())
    difference = "(dropout)" if models[0].training else f"{max_difference:.1e}"
    print(f"{label:<16}{seconds[0]:>9.2f}{seconds[1]:>10.2f}{seconds[0] / seconds[1]:>8.2f}x{difference:>12}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="sentence-transformers/all-mpnet-base-v2", help="name or directory"
    )
    parser.add_argument("--texts", type=int, default=48, help="the number of docstrings")
    parser.add_argument("--batch", type=int, default=16, help="texts in a batch")
    parser.add_argument("--max-tokens", type=int, default=192, help="longer texts are truncated")
    args = parser.parse_args()
    for flag, value in (("--texts", args.texts), ("--batch", args.batch), ("--max-tokens", args.max_tokens)):
        if value < 2:
            parser.error(f"{flag} must be at least 2, got {value}")
    torch.set_num_threads(1)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original = AutoModel.from_pretrained(args.model, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {args.model!r}: {error}")
    models = original, copy.deepcopy(original)
    print(sublayers.patch(models[1], unpad=True), end="\n\n")

    texts = collect_docstrings()[: args.texts]
    options = {"padding": True, "truncation": True, "max_length": args.max_tokens, "return_tensors": "pt"}
    batches = [tokenizer(texts[i : i + args.batch], **options) for i in range(0, len(texts), args.batch)]
    masks = [batch["attention_mask"] for batch in batches]
    fractions = ", ".join(f"{mask.float().mean():.0%}" for mask in masks)
    print(
        f"{len(texts)} texts of {sum(mask.sum() for mask in masks)} tokens. Real in each batch: {fractions}"
    )
    print(f"{'CPU seconds':<16}{'Original':>9}{'Unpadded':>10}{'Speed-up':>9}{'Difference':>12}", flush=True)

    with torch.no_grad():
        for model in models:  # The first call pages the weights in.
            embed_batch(model, tokenizer(["Warm", "Warm up"], **options))
        print_comparison("Direct calls", embed_batch, models, batches)
    print_comparison("Training step", run_training_step, models, batches[:1])
    del original, models

    if importlib.util.find_spec("sentence_transformers"):
        encoder = importlib.import_module("sentence_transformers").SentenceTransformer(
            args.model, device="cpu"
        )
        encoder.max_seq_length = args.max_tokens
        encoders = encoder, copy.deepcopy(encoder)
        sublayers.patch(encoders[1], unpad=True)

        def encode_texts(model: Any, texts: list[str]) -> Tensor:
            return model.encode(texts, batch_size=args.batch, convert_to_tensor=True)

        for model in encoders:
            encode_texts(model, ["Warm", "Warm up"])
        print_comparison("encode (sorted)", encode_texts, encoders, [texts])


if __name__ == "__main__":
    main()
