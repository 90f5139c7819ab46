"""Does Transformer-XL's memory lower the loss, and how much faster than a sliding window is it?"""

import time
from collections.abc import Callable
from typing import Any

import experiment
import torch
from matplotlib.figure import Figure
from torch import Tensor
from train_text import build, read_text
from training import Run, train

CONTEXT = 32  # the segment, and the memory in training
MEMORY_LENGTHS = (0, 8, 16, 32, 64, 128, 512)
ATTENTION_LENGTHS = (800, 1800, 2800, 3800)
TIMED_SEGMENT = 128
WAYS = ("sliding window", "memory", "cache")


def cpu_seconds(call: Callable[[], object], repeats: int) -> float:
    call()
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


@torch.no_grad()
def microseconds_per_token(model: Any, text: Tensor, length: int, way: str) -> float:
    """When each token is to see `length` tokens."""
    window, segment = text[None, :length], text[None, length : length + TIMED_SEGMENT]
    if way == "sliding window":  # The whole window is read again to predict one token.
        model.eval().set_memory(0, same_length=False, clamp_len=None)
        return 1e6 * cpu_seconds(lambda: model(window), 2)
    # In training mode the memory holds layer inputs, as in the paper. This model has no dropout.
    model.train(way == "memory").set_memory(length, same_length=True, clamp_len=None)
    _, memory = model(window)
    return 1e6 * cpu_seconds(lambda: model(segment, memory), 10) / TIMED_SEGMENT


def script(runs: list[Run], figure: Figure) -> None:
    text = read_text(None, CONTEXT)
    bits: dict[int, list[float]] = {length: [] for length in MEMORY_LENGTHS}
    times: dict[str, dict[int, list[float]]] = {
        way: {length: [] for length in ATTENTION_LENGTHS} for way in WAYS
    }
    for run in runs:
        model, task = build("txl", text, CONTEXT, run.seed)
        train(model, task, run)
        for length, values in bits.items():
            # Distances that training never met share the last embedding that it did.
            model.set_memory(length, clamp_len=2 * CONTEXT - 1)
            with torch.no_grad():
                values.append(task.evaluate(model, torch.device("cpu")))
        for way in WAYS:
            for length, values in times[way].items():
                values.append(microseconds_per_token(model, task.held_out.long(), length, way))

    experiment.print_against_first("Memory", bits)
    rows = []
    for length in ATTENTION_LENGTHS:
        sliding, *reusing = measured = [times[way][length] for way in WAYS]
        ratios = [[slow / fast for slow, fast in zip(sliding, values, strict=True)] for values in reusing]
        rows.append((length, *(experiment.spread(values, ",.0f") for values in (*measured, *ratios))))
    heading = (
        "Attention length",
        *(f"{way}, µs" for way in WAYS),
        *(f"Speed-up of {way}" for way in WAYS[1:]),
    )
    experiment.print_table(heading, rows)

    left, right = figure.subplots(1, 2)
    experiment.plot_seeds(left, bits)
    left.set(xlabel="memory length", ylabel="held-out bits per byte")
    for index, way in enumerate(WAYS):
        experiment.plot_seeds(right, times[way], f"C{index}", way)
    right.set(xlabel="attention length", ylabel="CPU µs per token", yscale="log")
    right.legend()


if __name__ == "__main__":
    experiment.main(script, __doc__, "memory", steps=1500, batch_size=16, learning_rate=6e-3)
