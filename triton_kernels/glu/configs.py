"""The tiles of ffn.py for each GPU, most promising first. Machine code chose them, not timing."""

from typing import NamedTuple

import torch

from ..._core.hardware import Gpu


class Config(NamedTuple):
    tokens: int
    hidden: int
    depth: int
    num_warps: int
    num_stages: int
    resident: int = 0  # persistent TMA blocks on each SM; 0 means pointers, a block per tile
    slices: int = 1  # the parts in which backward's epilogue takes a tile
    slice_stages: int = 0  # how many of them are in flight; 0 means all
    flatten: bool = False  # whether the next tile's loads start during this tile's epilogue
    stacked: bool = False  # whether forward reads both weights as one tensor, for one accumulator

    @property
    def name(self) -> str:
        loads = f"tma{self.resident}" if self.resident else "pointer"
        name = f"{loads}-{self.tokens}x{self.hidden}x{self.depth}-w{self.num_warps}-s{self.num_stages}"
        return name + "-stacked" * self.stacked


def forward(gpu: Gpu, dtype: torch.dtype, aligned: bool) -> list[Config]:
    """A block has two results, so 128 x 128 loads as little for its work as an ordinary GEMM's 128 x 256."""
    if dtype == torch.float32:
        return [Config(64, 64, 32, 4, 3)]
    if gpu.arch == 90:
        # In a flattened loop with two accumulators, ptxas waits for each wgmma before it starts the next.
        tma = [Config(128, 128, 64, 8, 4, 1, flatten=True, stacked=True), Config(128, 128, 64, 8, 4, 1)]
        pointer = [Config(128, 128, 64, 8, 3)]
    elif gpu.is_roomy:
        # The epilogue needs the fourth stage's shared memory.
        tma, pointer = [Config(128, 128, 64, 8, 3, 1, flatten=True)], [Config(128, 128, 64, 8, 3)]
    else:
        tma, pointer = [Config(128, 64, 64, 8, 3, 1, flatten=True)], [Config(128, 64, 32, 4, 4)]
    return tma + pointer if gpu.arch >= 90 and aligned else pointer


def backward(gpu: Gpu, dtype: torch.dtype, aligned: bool) -> list[Config]:
    """The epilogue moves five tiles, so one block's should run during another's products."""
    if dtype == torch.float32:
        return [Config(64, 64, 32, 4, 3, slices=2)]
    if gpu.is_roomy:
        tma = [Config(128, 128, 64, 4, 3, 2, slices=4), Config(128, 256, 64, 8, 3, 1, slices=4, flatten=True)]
        pointer = [Config(128, 128, 64, 4, 3, slices=4)]
    else:
        # With 8 warps ptxas limits a thread to 128 registers, and spills.
        tma = [Config(128, 128, 32, 4, 4, 1, slices=4, flatten=True)]
        # With more slices in flight, 99 KB would hold only one block.
        pointer = [Config(128, 128, 32, 4, 4, slices=4, slice_stages=2)]
    return tma + pointer if gpu.arch >= 90 and aligned else pointer
