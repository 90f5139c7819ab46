"""Train a small language model on the bytes of a file. The last tenth of it is held out.

python examples/train_text.py [FILE] [--model txl] [--checkpoint run.pt]
torchrun --standalone --nproc-per-node 2 examples/train_text.py --parallel fsdp
"""

import argparse
import math
import zlib
from pathlib import Path
from typing import Any

import torch
import training
from torch import Tensor, nn
from torch.nn import functional as F
from training import Batch, Run

import sublayers

MASK = 256  # the token after the bytes
MAX_EVAL_BYTES = 32_768  # bytes
EVALUATION_ROWS = 64


def read_text(path: Path | None, context: int) -> bytes:
    text = training.get_default_text().encode() if path is None else path.read_bytes()
    if len(text) < (min_length := 10 * (context + 1)):
        raise ValueError(
            f"{path or 'the default text'} must have at least {min_length} bytes for --context {context}, "
            f"got {len(text)}"
        )
    return text


class NextByte(training.Task):
    """Predict each byte of a window from those before it."""

    def __init__(self, text: bytes, context: int, identity: dict[str, Any]) -> None:
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        num_held_out = len(data) // 10
        self.text, self.held_out, self.context = data[:-num_held_out], data[-num_held_out:], context
        self.identity = {"text's checksum": zlib.crc32(text), "context": context} | identity

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        starts = torch.randint(len(self.text) - self.context, (batch.size,), generator=batch.generator)
        return self.compute_window_loss(model, self.get_windows(starts[batch.rows], batch.device), batch)

    def evaluate(self, model: nn.Module, device: torch.device) -> float:
        """Bits for each byte that is predicted."""
        held_out = self.held_out[: max(MAX_EVAL_BYTES, self.context + 1)]
        windows = held_out.unfold(0, self.context + 1, self.context).to(device, torch.int64)
        generator, total = torch.Generator().manual_seed(0), 0.0
        for rows in windows.split(EVALUATION_ROWS):
            total += (
                len(rows)
                * self.compute_window_loss(
                    model, rows, Batch(0, len(rows), slice(None), generator, device)
                ).item()
            )
        return total / len(windows) / math.log(2)

    def compute_window_loss(self, model: nn.Module, windows: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def get_windows(self, starts: Tensor, device: torch.device) -> Tensor:
        positions = (starts[:, None] + torch.arange(self.context + 1)) % len(self.text)
        return self.text[positions].to(device, torch.int64)


class MaskedBytes(NextByte):
    """Fill in 15% of a window's bytes."""

    def compute_window_loss(self, model: nn.Module, windows: Tensor, batch: Batch) -> Tensor:
        order = torch.rand(batch.size, self.context, generator=batch.generator)[batch.rows].argsort()
        masked = order[:, : math.ceil(0.15 * self.context)].to(batch.device)
        logits = model(windows[:, :-1].scatter(1, masked, MASK)).take_along_dim(masked[..., None], 1)
        return F.cross_entropy(logits.flatten(0, 1), windows.gather(1, masked).flatten())


class Streams(NextByte):
    """Each row reads on through the text, and Transformer-XL carries its memory from step to step."""

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        starts = torch.arange(batch.size) * len(self.text) // batch.size + batch.step * self.context
        windows = self.get_windows(starts[batch.rows], batch.device)
        losses, self.carried = model(windows[:, :-1], self.carried, targets=windows[:, 1:])
        return losses.mean()

    def evaluate(self, model: nn.Module, device: torch.device) -> float:
        held_out = self.held_out[:MAX_EVAL_BYTES].to(device, torch.int64)
        rows = max(len(held_out) // 4096, 1)
        streams = held_out[: len(held_out) // rows * rows].view(rows, -1)
        inputs, targets = (part.split(self.context, 1) for part in (streams[:, :-1], streams[:, 1:]))
        memory, losses = None, []
        for segment, segment_targets in zip(inputs, targets, strict=True):
            loss, memory = model(segment, memory, targets=segment_targets)
            losses.append(loss)
        return torch.cat(losses, 1).mean().item() / math.log(2)


def build_task(kind: str, text: bytes, context: int, seed: int, /, **overrides: Any) -> tuple[Any, NextByte]:
    """A small model of this kind, and its task."""
    shared = {"vocab_size": 256, "width": 64, "hidden": 192}
    attention = shared | {"heads": 2, "dropout_p": 0.0}
    gated = shared | {"vocab_size": MASK + 1, "depth": 4, "max_length": context}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "txl": ("txl_enwik8_base", attention | {"depth": 2, "memory_length": context, "init_std": 0.06}),
        "sandwich": ("sandwich", attention | {"order": "sfsf", "inner_dropout_p": 0.0}),
        "gmlp": ("gmlp_base", gated),
        "amlp": ("amlp_base", gated | {"attention_size": 16}),
    }
    name, options = kinds[kind]
    options |= overrides
    task = (
        NextByte if kind == "sandwich" or options.get("causal") else Streams if kind == "txl" else MaskedBytes
    )
    torch.manual_seed(seed)
    return sublayers.models.create(name, **options), task(text, context, {"model": name, **options})


def run_script(options: argparse.Namespace, run: Run) -> None:
    text = read_text(options.file, options.context)
    model, task = build_task(options.model, text, options.context, run.seed, **dict(options.set))
    bits = training.train(model, task, run)
    if training.get_rank_and_world_size()[0] > 0:
        return
    print(f"{bits:.4f} bits per held-out byte")
    if (
        options.model in ("txl", "sandwich") and run.parallel != "fsdp"
    ):  # `generate` does not gather sharded weights.
        prompt = task.held_out[None, : options.context].to(run.device, torch.int64)
        sample = model.generate(prompt, 200, temperature=0.8)[0].clamp(max=255)
        print(f"It continues the held-out text with {bytes(sample.tolist())!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="any file (default: Python's reference manual)")
    parser.add_argument(
        "--model",
        choices=("txl", "sandwich", "gmlp", "amlp"),
        default="txl",
        help="gmlp and amlp fill in masked bytes, unless given --set causal=True",
    )
    parser.add_argument(
        "--context", type=training.parse_positive, default=64, help="bytes in a window or segment"
    )
    training.main(parser, run_script)


if __name__ == "__main__":
    main()
