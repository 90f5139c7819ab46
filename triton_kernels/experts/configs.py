"""The configs of the experts' matmuls for each GPU. They were chosen by inspecting SASS, not by timing."""

from typing import NamedTuple

import torch

from ..._runtime.hardware import Gpu
from ..._runtime.sizes import cdiv

MAX_SCRATCH_BYTES = 256 * 2**20


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    max_registers: int | None = None
    uses_scratch: bool = False  # whether a packed weight is decoded before the matmul, and not in its loop


class Config(NamedTuple):
    up: Tile  # `block_n` covers both the gate and the up columns
    project: Tile
    gate_backward: Tile
    # The load of a row's token takes every other stage, so 5 stages prefetch the operands as far as 3 would.
    weight_grad: Tile

    @property
    def name(self) -> str:
        prefix = "scratch" if self.project.uses_scratch else "gather"
        return "{}-{}x{}x{}-w{}-s{}".format(prefix, *self.project)


# For the gate alone, between calls of `grouped_mm`.
ELEMENTWISE = Tile(32, 128, 0, 4, 1)

# With few rows, loading the weights is the bottleneck, so use many CTAs and a large `block_k`.
_SMALL_M = Tile(16, 64, 128, 4, 4)
_UNALIGNED = Tile(32, 64, 32, 4, 3)
_MEDIUM_M = Tile(64, 128, 64, 4, 3)
_MEDIUM_WEIGHT_GRAD = Tile(64, 128, 32, 4, 5)


def get_configs(
    gpu: Gpu, dtype: torch.dtype, rows_per_expert: float, hidden_size: int, alignment: int
) -> list[Config]:
    """Best first. Each expert pads half a tile on average, so `block_m` grows with `rows_per_expert`."""
    if dtype == torch.float32 or alignment < 8:
        # Narrow loads need more registers for their addresses, and those of 2 bytes cannot be asynchronous.
        if rows_per_expert <= 64 or dtype.itemsize * alignment < 4:
            tile = _UNALIGNED._replace(block_m=16) if rows_per_expert <= 16 else _UNALIGNED
            return [Config(tile, tile, tile, _UNALIGNED)]
        tile = Tile(128, 128, 64 // dtype.itemsize, 8, 3)
        return [Config(tile, tile, tile, tile._replace(num_stages=5))]
    if rows_per_expert <= 16:
        return [Config(_SMALL_M, _SMALL_M, _SMALL_M, _MEDIUM_WEIGHT_GRAD)]
    if rows_per_expert <= 64:
        return [Config(_MEDIUM_M, _MEDIUM_M, _MEDIUM_M, _MEDIUM_WEIGHT_GRAD)]
    if not gpu.has_large_smem:
        square = Tile(128, 128, 32, 4, 4)
        return [Config(square, square, square, square._replace(num_stages=7))]
    # 128 x 256 has the higher arithmetic intensity, but only one CTA fits on an SM. With 128 x 128, one CTA's
    # prologue and epilogue overlap with another's main loop, which helps if K is small or the epilogue long.
    large, square = Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3)
    one_cta = Config(large, large, square, large._replace(num_stages=7))
    two_ctas = Config(large, square, square, square._replace(num_stages=5))
    return [two_ctas, one_cta] if min(rows_per_expert, hidden_size) < 1024 else [one_cta, two_ctas]


def get_packed_config(gpu: Gpu, config: Config, dtype: torch.dtype, alignment: int) -> Config:
    """Adapt the best `config` of unpacked weights to a main loop that decodes them."""
    tile = config.project
    if tile.block_m == 128:
        # Eight warps leave registers for the decoding. Where tensor cores read shared memory, they leave
        # enough for a second CTA, whose matmul overlaps with it.
        square = Tile(128, 128, 64, 8, 3, 128 if gpu.has_large_smem else None)
        tile = _UNALIGNED if dtype == torch.float32 or alignment < 8 else square
    return Config(tile, tile, tile, config.weight_grad)


def get_scratch_config(config: Config) -> Config:
    return Config(*(tile._replace(uses_scratch=True) for tile in config))


def count_scratch_chunks(num_experts: int, expert_bytes: int) -> int:
    """How many times the scratch is filled. It holds at least one expert."""
    return cdiv(num_experts, max(MAX_SCRATCH_BYTES // expert_bytes, 1))


def get_gemv_tile(is_down: bool, num_tokens: int, weight_format: str | None, transposed: bool) -> Tile:
    """The tile of one warp. `block_n` counts rows of the weight, and `block_m` tokens.

    The down projection has one CTA for every `block_n` outputs, so those are few, and each CTA has more warps
    and more bytes in flight.
    """
    block_m = 1 << max(num_tokens - 1, 0).bit_length()
    block_n, num_warps, max_bytes = (16, 8, 80 * 1024) if is_down else (32, 4, 40 * 1024)
    block_k = 128 if weight_format else 64
    if transposed:  # so that at least 64 adjacent bytes are read
        block_n, block_k = 2 * block_n, block_k // 2
    bytes_per_value = {None: 2, "fp8": 1 + 4 / 128, "mxfp4": 1 / 2 + 4 / 32}[weight_format]  # with the scales
    stage_bytes = num_warps * block_k * (block_n * bytes_per_value + 2 * block_m)
    num_buffers = min(max(int(max_bytes // stage_bytes), 2), 4)
    return Tile(block_m, block_n, block_k, num_warps, num_buffers + 1, 128)
