"""What the reproductions share: options, tables and plots of a result over seeds."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from training import Run, parse_positive

from sublayers._tools.bench.table import print_markdown

Results = Mapping[Any, Sequence[float]]  # for each setting, a value for each seed


def main(script: Callable[[list[Run], Figure], None], about: str | None, name: str, **training: Any) -> None:
    """Call `script` with a run for each seed, and save the figure that it draws."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--seeds", type=parse_positive, default=3)
    parser.add_argument("--steps", type=parse_positive, default=training.pop("steps"))
    parser.add_argument("--plot", type=Path, default=Path(f"{name}.png"), metavar="FILE")
    options = parser.parse_args()
    if options.plot.suffix != ".png" or not os.access(options.plot.parent, os.W_OK):
        parser.error(f"--plot must name a .png file in a directory that can be written, got {options.plot}")
    figure = Figure((7, 2.8), dpi=100, layout="constrained")
    script([Run(options.steps, seed=seed, device="cpu", **training) for seed in range(options.seeds)], figure)
    figure.savefig(options.plot)
    print(f"Wrote {options.plot} after {time.process_time():.0f} s of CPU time")


def format_mean_std(values: Sequence[float], format_spec: str = ".3f") -> str:
    """The mean and the sample standard deviation."""
    mean = f"{statistics.mean(values):{format_spec}}"
    return f"{mean} ± {statistics.stdev(values):{format_spec.lstrip('+')}}" if len(values) > 1 else mean


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_markdown(heading, rows)
    print()


def print_differences(setting: str, results: Results) -> None:
    """Runs of one seed see the same batches, so the differences are taken seed by seed."""
    first, baseline = next(iter(results.items()))
    rows = [
        (
            name,
            format_mean_std(bits),
            ""
            if name == first
            else format_mean_std([a - b for a, b in zip(bits, baseline, strict=True)], "+.3f"),
        )
        for name, bits in results.items()
    ]
    print_table((setting, "Bits per byte", f"Against {first}"), rows)


def plot_seeds(
    axes: Any, results: Results, color: str = "C0", label: str | None = None, line: str = "-"
) -> None:
    """A dot for each seed, and a mark at their mean."""
    for position, values in enumerate(results.values()):
        axes.plot([position] * len(values), values, ".", color=color, alpha=0.6)
    means = [statistics.mean(values) for values in results.values()]
    axes.plot(means, marker="_", markersize=14, linestyle=line, color=color, label=label)
    axes.set_xticks(range(len(results)), map(str, results))
    axes.grid(axis="y", alpha=0.3)
