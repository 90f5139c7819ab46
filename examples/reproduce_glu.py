"""Do the GLU variants beat ReLU at equal parameters?"""

import experiment
from matplotlib.figure import Figure
from train_text import build_task, read_text
from training import Run, train

CONTEXT = 32
VARIANTS = ("relu", "gelu", "swish", "glu", "bilinear", "reglu", "geglu", "swiglu")


def run_experiment(runs: list[Run], figure: Figure) -> None:
    text = read_text(None, CONTEXT)
    bits = {
        name: [
            train(*build_task("sandwich", text, CONTEXT, run.seed, feed_forward=name), run, name)
            for run in runs
        ]
        for name in VARIANTS
    }
    experiment.print_differences("Feed-forward", bits)
    experiment.plot_seeds(figure.add_subplot(ylabel="held-out bits per byte"), bits, line="")


if __name__ == "__main__":
    experiment.main(run_experiment, __doc__, "glu", steps=500, batch_size=16, learning_rate=1e-2)
