"""Does moving attention to the bottom and feed-forwards to the top beat interleaving them?"""

import experiment
from matplotlib.figure import Figure
from train_text import build_task, read_text
from training import Run, train

from sublayers.models import sandwich_order

CONTEXT, PAIRS = 32, 4


def run_experiment(runs: list[Run], figure: Figure) -> None:
    text, bits = read_text(None, CONTEXT), {}
    for k in range(PAIRS):
        order = sandwich_order(PAIRS, k)
        bits[f"k={k}, {order}"] = [
            train(*build_task("sandwich", text, CONTEXT, run.seed, order=order), run, order) for run in runs
        ]
    experiment.print_differences("Order", bits)
    experiment.plot_seeds(figure.add_subplot(ylabel="held-out bits per byte"), bits)


if __name__ == "__main__":
    experiment.main(run_experiment, __doc__, "sandwich", steps=500, batch_size=16, learning_rate=1e-2)
