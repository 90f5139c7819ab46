"""Does MLP-Mixer lose less than a CNN when the patches, or all pixels, are shuffled in a fixed way?"""

import itertools

import experiment
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from train_images import Images, build_task, read_images
from training import Run, train

SIZE, PATCH = 12, 3
SHUFFLES = ("original", "patches shuffled", "pixels shuffled")


def translate_images(data: Images) -> Images:
    """Each digit at each position on a larger canvas. Centred ones would need no sense of locality."""
    images, labels = data
    max_offset, blank = SIZE - images.shape[-1], images.min().item()
    offsets = list(itertools.product(range(max_offset + 1), repeat=2))
    moved = [
        F.pad(images, (left, max_offset - left, top, max_offset - top), value=blank) for left, top in offsets
    ]
    return torch.cat(moved), labels.repeat(len(offsets))


def make_pixel_order(shuffle: str, seed: int) -> Tensor:
    generator, order = torch.Generator().manual_seed(seed), torch.arange(SIZE**2)
    if shuffle == "pixels shuffled":
        return torch.randperm(SIZE**2, generator=generator)
    if shuffle == "patches shuffled":  # As in the paper: the patches, and the pixels alike within each.
        patches = order.view(SIZE, SIZE).unfold(0, PATCH, PATCH).unfold(1, PATCH, PATCH).reshape(-1, PATCH**2)
        across, within = (torch.randperm(count, generator=generator) for count in patches.shape)
        order[patches] = patches[across][:, within]
    return order


def build_cnn(seed: int) -> nn.Module:
    """With about as many parameters as the Mixer, and like it a mean over positions."""
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 32, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def run_experiment(runs: list[Run], figure: Figure) -> None:
    parts = [translate_images(part) for part in read_images(None)]
    accuracy: dict[str, dict[str, list[float]]] = {
        name: {shuffle: [] for shuffle in SHUFFLES} for name in ("Mixer", "CNN")
    }
    parameters = {}
    for shuffle, run in itertools.product(SHUFFLES, runs):
        order = make_pixel_order(shuffle, run.seed)
        data, held_out = ((images.flatten(1)[:, order].view_as(images), labels) for images, labels in parts)
        mixer, task = build_task("mixer", data, held_out, run.seed, patch_size=PATCH)
        for name, model in (("Mixer", mixer), ("CNN", build_cnn(run.seed))):
            accuracy[name][shuffle].append(train(model, task, run, f"{name}, {shuffle}"))
            parameters[name] = sum(p.numel() for p in model.parameters())

    rows = [
        (
            name,
            f"{parameters[name]:,}",
            *(experiment.format_mean_std(values, ".1f") for values in results.values()),
        )
        for name, results in accuracy.items()
    ]
    experiment.print_table(("Model", "Parameters", *SHUFFLES), rows)
    axes = figure.add_subplot(ylabel="held-out accuracy, %")
    for index, (name, results) in enumerate(accuracy.items()):
        experiment.plot_seeds(axes, results, f"C{index}", name)
    axes.legend()


if __name__ == "__main__":
    experiment.main(run_experiment, __doc__, "shuffle", steps=1000, batch_size=32, learning_rate=6e-3)
