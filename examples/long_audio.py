"""Encode ever longer audio with a Parakeet encoder, before and after patching, and plot peak memory.

    python examples/long_audio.py [--minutes 1 2 4 8 16] [--limit-gb 8] [--layers 1] [--plot FILE]

The encoder has the sizes of Parakeet 0.6B. Memory does not depend on values, so its weights and its
log-mel input are random; and without gradients it does not depend on depth, so one layer is enough.
"""

import argparse
import copy
import math
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import sublayers
from sublayers._tools.bench.memory import measure_peak_bytes

try:
    from matplotlib.figure import Figure
    from transformers import ParakeetEncoder, ParakeetEncoderConfig
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. Install it with: pip install '.[demo,examples]'")

FEATURES_PER_MINUTE = 6000  # One every 10 ms; the encoder makes a frame of eight.


@torch.no_grad()
def encode(encoder: nn.Module, features: Tensor) -> tuple[Tensor, float]:
    """The encoded frames, and the most gigabytes that computing them took at one time."""
    mask = torch.ones(features.shape[:2], dtype=torch.long, device=features.device)
    outputs = []
    peak = measure_peak_bytes(
        lambda: outputs.append(encoder(features, mask).last_hidden_state), features.device
    )
    return outputs[0], peak / 1e9


def is_within_limit(minutes: float, peaks: dict[float, float], power: int, limit_gb: float) -> bool:
    """Whether the last peak, grown with this power of the length, stays within the limit."""
    return not peaks or peaks[max(peaks)] * (minutes / max(peaks)) ** power <= limit_gb


def plot_peaks(curves: dict[str, dict[float, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, peaks in curves.items():
        axes.plot(list(peaks), list(peaks.values()), marker="o", label=label)
    axes.set(title=title, xlabel="Minutes of audio", ylabel="Peak memory (GB)", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 2, 4, 8, 16], help="audio lengths")
    parser.add_argument("--limit-gb", type=float, default=8, help="skip runs that would take more")
    parser.add_argument("--layers", type=int, default=1, help="the real model has 24")
    parser.add_argument("--plot", type=Path, default=Path("long_audio.png"), help="the PNG file to write")
    args = parser.parse_args()
    for name, values in (("minutes", args.minutes), ("limit-gb", [args.limit_gb]), ("layers", [args.layers])):
        if not all(0 < value < math.inf for value in values):
            parser.error(f"--{name} must be positive, got {' '.join(map(str, values))}")
    if args.plot.suffix != ".png" or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png file in a directory that exists, got {args.plot}")
    return args


def main() -> None:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    config = ParakeetEncoderConfig(num_hidden_layers=args.layers)
    original = ParakeetEncoder(config).to(device).eval()
    patched = copy.deepcopy(original)
    print(sublayers.patch(patched), end="\n\n")

    before: dict[float, float] = {}
    after: dict[float, float] = {}
    print("minutes  frames  original GB  patched GB  relative difference")
    for minutes in sorted(set(args.minutes)):
        if not is_within_limit(minutes, after, 1, args.limit_gb):
            print(f"{minutes:7g}  would take more than --limit-gb {args.limit_gb:g}")
            break
        features = torch.randn(
            1, math.ceil(minutes * FEATURES_PER_MINUTE), config.num_mel_bins, device=device
        )
        frames, after[minutes] = encode(patched, features)
        peak, difference = "too large", ""
        if is_within_limit(minutes, before, 2, args.limit_gb):
            expected, before[minutes] = encode(original, features)
            peak, difference = f"{before[minutes]:.2f}", f"{(frames - expected).norm() / expected.norm():.1e}"
        print(
            f"{minutes:7g}  {frames.shape[1]:6}  {peak:>11}  {after[minutes]:10.2f}  {difference}", flush=True
        )

    plot_peaks(
        {"original": before, "patched": after}, f"Parakeet encoder, float32, {device.upper()}", args.plot
    )
    print(f"\nWrote {args.plot}")


if __name__ == "__main__":
    main()
