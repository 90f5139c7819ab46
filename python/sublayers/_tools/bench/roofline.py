"""The roofline bound on a case's time, from its FLOPs and bytes and this device's measured throughput."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ..._runtime.dispatch import timing


def compute_roofline(
    step: Callable[[], list[Tensor]], leaves: Sequence[Tensor], forward_bytes: int | None = None
) -> dict[str, float]:
    """`step` returns the output, and in training the gradients of `leaves` after it."""
    with FlopCounterMode(display=False) as counter:
        output, *gradients = step()
    input_bytes = sum(leaf.nbytes for leaf in leaves)
    # Backward reads the inputs again and the output's gradient, and writes the inputs' gradients.
    forward_bytes = forward_bytes or input_bytes
    num_bytes = (
        forward_bytes + output.nbytes + (forward_bytes + input_bytes + output.nbytes) * bool(gradients)
    )
    flops = counter.get_total_flops()
    flops_per_ms, bytes_per_ms = _measure_rates(output.device, leaves[0].dtype)
    return {
        "flops": flops,
        "bytes": num_bytes,
        "floor_ms": max(flops / flops_per_ms, num_bytes / bytes_per_ms),
    }


@functools.cache
def _measure_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    size, num_elements = (8192, 2**28) if device.type == "cuda" else (512, 2**22)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    source, target = torch.randn(2, num_elements, device=device, dtype=dtype)
    return (
        2 * size**3 / timing.measure_time(lambda: matrix @ matrix, device, runs=9).median_ms,
        2 * source.nbytes / timing.measure_time(lambda: target.copy_(source), device, runs=9).median_ms,
    )
