"""Does a gMLP with dense token weights learn Toeplitz ones from masked text? And does an aMLP?"""

import statistics
from typing import Any

import experiment
from matplotlib.figure import Figure
from torch import Tensor, nn
from train_text import build_task, read_text
from training import Run, train

CONTEXT, DEPTH = 32, 3


def get_token_weights(model: Any) -> list[Tensor]:
    return [block.mlp_channels.gate.proj.weight.detach() for block in model.blocks]


def compute_toeplitz_fraction(weight: Tensor) -> float:
    """How much of a matrix's variance the means of its diagonals explain."""
    centred = weight - weight.mean()
    diagonals = (centred.diagonal(offset) for offset in range(1 - len(weight), len(weight)))
    return float(sum(len(values) * values.mean() ** 2 for values in diagonals) / centred.square().sum())


def format_fractions(models: list[nn.Module]) -> str:
    means = [statistics.mean(map(compute_toeplitz_fraction, get_token_weights(model))) for model in models]
    return experiment.format_mean_std(means, ".1%")


def run_experiment(runs: list[Run], figure: Figure) -> None:
    text, rows = read_text(None, CONTEXT), []
    figure.set_size_inches(6, 4)
    for kind, row_of_axes in zip(("gmlp", "amlp"), figure.subplots(2, DEPTH), strict=True):
        trained = [build_task(kind, text, CONTEXT, run.seed, depth=DEPTH, toeplitz=False) for run in runs]
        models = [model for model, _ in trained]
        before = format_fractions(models)
        bits = [train(model, task, run, kind) for (model, task), run in zip(trained, runs, strict=True)]
        rows.append((kind, before, format_fractions(models), experiment.format_mean_std(bits)))
        for block, (axes, weight) in enumerate(zip(row_of_axes, get_token_weights(models[0]), strict=True)):
            peak = weight.abs().max().item()
            axes.imshow(weight.numpy(), cmap="RdBu", vmin=-peak, vmax=peak)
            axes.set(title=f"{kind}, block {block + 1}", xticks=[], yticks=[])
    experiment.print_table(("Model", "Toeplitz share at the start", "Trained", "Bits per masked byte"), rows)


if __name__ == "__main__":
    experiment.main(run_experiment, __doc__, "toeplitz", steps=1200, batch_size=32, learning_rate=6e-3)
