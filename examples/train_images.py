"""Train a small MLP-Mixer or gMLP to classify images. A fifth of them is held out.

python examples/train_images.py [FILE.npz] [--model mixer] [--checkpoint run.pt]
"""

import argparse
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import training
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from training import Batch, Run

import sublayers

Images = tuple[Tensor, Tensor]  # pixels [count, channels, size, size], and labels [count]


def read_images(path: Path | None) -> tuple[Images, Images]:
    """The images to train on and those held out, scaled to zero mean and unit variance."""
    if path is None:
        digits = load_digits()
        pixels, labels = digits.images, digits.target
    else:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                pixels, labels = arrays["images"], arrays["labels"]
        except (KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} must be an .npz file with the arrays images and labels") from error
    if pixels.ndim not in (3, 4) or pixels.shape[-1] != pixels.shape[-2] or len(pixels) < 5:
        raise ValueError(
            f"images must be [count, size, size] or [count, channels, size, size], and at least 5, "
            f"got {list(pixels.shape)}"
        )
    if labels.shape != (len(pixels),) or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise ValueError(
            f"labels must be {len(pixels)} integers from 0, got {labels.dtype} {list(labels.shape)}"
        )
    images = torch.from_numpy(pixels.astype(np.float32)).reshape(len(pixels), -1, *pixels.shape[-2:])
    images = (images - images.mean()) / images.std()
    if not images.isfinite().all():
        raise ValueError("images must be finite, and not all one value")
    classes = torch.from_numpy(labels.astype(np.int64))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    test_index, train_index = order.tensor_split([len(images) // 5])
    return (images[train_index], classes[train_index]), (images[test_index], classes[test_index])


class Classify(training.Task):
    def __init__(self, data: Images, held_out: Images, identity: dict[str, Any]) -> None:
        self.data, self.held_out = data, held_out
        self.identity = identity | {
            "data's checksum": [zlib.crc32(part.contiguous().numpy().data) for part in data]
        }

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        index = torch.randint(len(self.data[0]), (batch.size,), generator=batch.generator)[batch.rows]
        images, labels = (part[index].to(batch.device) for part in self.data)
        return F.cross_entropy(model(images), labels)

    def evaluate(self, model: nn.Module, device: torch.device) -> float:
        """The accuracy, in percent."""
        images, labels = self.held_out
        predictions = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(256)])
        return 100 * (predictions == labels).float().mean().item()


def build_task(
    kind: str, data: Images, held_out: Images, seed: int, /, **overrides: Any
) -> tuple[nn.Module, Classify]:
    """A small model of this kind, and its task."""
    _, channels, size, _ = data[0].shape
    name = {"mixer": "mixer_s16", "gmlp": "gmlp_ti16"}[kind]
    options: dict[str, Any] = {
        "depth": 2,
        "width": 48,
        "hidden": 96,
        "image_size": size,
        "patch_size": next(patch for patch in range(max(size // 4, 1), 0, -1) if size % patch == 0),
        "channels": channels,
        "classes": int(max(data[1].max(), held_out[1].max())) + 1,
    } | overrides
    torch.manual_seed(seed)
    return sublayers.models.create(name, **options), Classify(data, held_out, {"model": name, **options})


def run_script(options: argparse.Namespace, run: Run) -> None:
    model, task = build_task(options.model, *read_images(options.file), run.seed, **dict(options.set))
    accuracy = training.train(model, task, run)
    if training.get_rank_and_world_size()[0] == 0:
        print(f"{accuracy:.2f}% of the held-out images are classified correctly")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "file", nargs="?", type=Path, help="an .npz of images and labels (default: scikit-learn's digits)"
    )
    parser.add_argument("--model", choices=("mixer", "gmlp"), default="mixer")
    training.main(parser, run_script)


if __name__ == "__main__":
    main()
