"""CPU time of a long Toeplitz gate, by FFT and directly, and of timm's models before and after `patch`.

    python benchmarks/token_mix_on_a_cpu.py

Times are seconds for forward and backward in float32: the minimum of interleaved runs.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import timm
import torch
from torch import Tensor

import sublayers
from sublayers._ops.token_mix import fft

SEQLEN, NUM_CHANNELS, BATCH_SIZE, NUM_RUNS = 65536, 8, 8, 5
MODELS = ("mixer_s16_224", "gmixer_12_224", "resmlp_12_224")


def time_step(forward: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    forward().sum().backward()
    return time.perf_counter() - start


def main() -> None:
    z, weight = (
        torch.randn(shape, requires_grad=True) for shape in [(1, SEQLEN, 2 * NUM_CHANNELS), (2 * SEQLEN - 1,)]
    )
    gate = partial(sublayers.spatial_gate, z, weight, toeplitz=True)
    fft_seconds = min(time_step(gate) for _ in range(NUM_RUNS))
    with mock.patch.object(fft, "is_fft_faster", return_value=False):
        # A different shape, so that the FFT's plan is not replayed.
        direct_seconds = time_step(partial(sublayers.spatial_gate, z[0], weight, toeplitz=True))
    print(f"{SEQLEN} tokens: {fft_seconds:.3f} by FFT, {direct_seconds:.1f} directly", flush=True)

    for name in MODELS:
        original, images = timm.create_model(name), torch.randn(BATCH_SIZE, 3, 224, 224)
        patched = copy.deepcopy(original)
        sublayers.patch(patched)
        times = [
            [time_step(partial(model, images)) for model in (original, patched)] for _ in range(NUM_RUNS)
        ]
        before, after = map(min, zip(*times, strict=True))
        print(f"{name}: {before:.2f} original, {after:.2f} patched", flush=True)


if __name__ == "__main__":
    main()
