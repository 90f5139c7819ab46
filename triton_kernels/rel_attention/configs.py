"""The configs for each class of GPU, the default first. They were chosen from their SASS.

A 64 x 64 tile fills a warp group's wgmma, and its scores fill the registers. With `m_subtiles=2`, two such
subtiles share their loads and atomics. Smaller tiles are used where those spill or exceed shared memory.
"""

from typing import NamedTuple

import torch

from ..._runtime.dispatch.candidates import UnsupportedProblemError
from ..._runtime.hardware import KNOWN_GPUS, Gpu
from ..launch import IS_OLD_TRITON
from . import tiling
from .matmul import MAX_SPLIT_HEAD_DIM
from .operands import Attention

_MIN_STEPS_PER_SPLIT = 4


class Config(NamedTuple):
    block_n: int
    num_warps: int
    num_stages: int
    m_subtiles: int = 1  # BLOCK_M / BLOCK_N, in the kernels that loop over the keys

    @property
    def block_m(self) -> int:
        return self.m_subtiles * self.block_n

    @property
    def name(self) -> str:
        return f"{self.block_m}x{self.block_n}-w{self.num_warps}-s{self.num_stages}"

    @property
    def kernel_args(self) -> dict[str, int]:
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        return options | {"BLOCK_N": self.block_n, "STAGES": self.num_stages}

    def get_query_grid(self, attention: Attention) -> tuple[int, int]:
        """Return the number of query tiles of all heads, and `num_splits`."""
        batch_size, num_heads, query_length, _ = attention.q.shape
        num_splits = tiling.get_num_splits(attention, self.block_m, self.block_n, _MIN_STEPS_PER_SPLIT)
        return batch_size * num_heads * tiling.count_tiles(attention, query_length, self.block_m), num_splits


class BackwardConfig(NamedTuple):
    dq: Config
    dkdv: Config
    dr: Config

    @property
    def name(self) -> str:
        return f"{self.dq.name}+{self.dkdv.name}"


class Configs(NamedTuple):
    forward: list[Config]
    backward: list[BackwardConfig]


_Shape = tuple[int, ...]  # the fields of `Config`, in order


def _make_configs(forward: list[_Shape], *backward: tuple[_Shape, ...]) -> Configs:
    """Each of `backward` is `(dq, dkdv)` or `(dq, dkdv, dr)`. By default `dr` has the config of `dkdv`."""
    return Configs(
        [Config(*shape) for shape in forward],
        [BackwardConfig(Config(*each[0]), Config(*each[1]), Config(*each[-1])) for each in backward],
    )


_128X64 = 64, 8, 3, 2
_FORWARD: list[_Shape] = [_128X64, (64, 4, 3), (64, 4, 2)]
_TWO_WARP_GROUPS = (64, 8, 3), (64, 8, 3), (64, 4, 3)  # two warp groups share a tile's registers
_WIDEST = _make_configs([(32, 4, 3)], ((32, 4, 2), (32, 8, 2)))
_SMALLEST = _make_configs([(16, 4, 2)], ((16, 4, 1), (16, 4, 1)))

# By class of GPU and maximum head dimension. `r_key` doubles the tiles of an iteration, so it doubles
# the dimension. On an H100, two stages would wait for each load as soon as it is issued.
_16_BIT_CONFIGS = {
    "A100": {
        64: _make_configs(_FORWARD, ((64, 4, 2), (64, 4, 2)), ((32, 2, 3), (32, 2, 3))),
        128: _make_configs(
            [_128X64, (32, 2, 3), (64, 4, 2)], ((32, 2, 2), (32, 4, 2)), ((32, 2, 2), (64, 8, 2))
        ),
        256: _WIDEST,
    },
    "H100": {
        64: _make_configs(
            _FORWARD, *[_TWO_WARP_GROUPS] * IS_OLD_TRITON, (_128X64, (64, 4, 3)), ((64, 4, 3), (64, 4, 3))
        ),
        128: _make_configs(_FORWARD, ((64, 8, 3), (64, 8, 3), (64, 8, 2))),
        256: _WIDEST,
    },
    "B200": {
        64: _make_configs(_FORWARD, (_128X64, (64, 4, 3)), ((64, 4, 2), (64, 4, 2))),
        128: _make_configs([(64, 4, 3), (64, 4, 2)], ((64, 8, 2), (32, 4, 3)), ((64, 8, 2), (64, 8, 1))),
        256: _WIDEST,
    },
    "99 KB": {
        64: _make_configs(_FORWARD, ((32, 4, 2, 2), (32, 2, 3)), ((64, 4, 2), (64, 4, 2))),
        128: _make_configs([(64, 4, 2), (32, 4, 3)], ((32, 4, 2), (32, 4, 2))),
        256: _make_configs([(32, 4, 2)], ((16, 4, 2), (16, 4, 2))),
    },
}
# Where those would spill, since `clamp` adds a second loop, a packed batch its bounds and `r_key` a table.
_SMALL_FIRST = _make_configs(_FORWARD, ((32, 2, 3), (32, 2, 3)), ((64, 4, 2), (64, 4, 2)))
_LOW_REGISTER_CONFIGS: dict[tuple[str, int, str | None], Configs] = {
    ("A100", 64, "packed"): _SMALL_FIRST,
    ("A100", 64, "clamp"): _SMALL_FIRST,
    ("A100", 128, "clamp"): _make_configs([(32, 2, 3), _128X64], ((32, 4, 2), (32, 4, 2))),
    ("A100", 256, "r_key"): _make_configs([(32, 4, 3)], ((16, 4, 2), (32, 8, 2))),
    ("H100", 256, "r_key"): _make_configs([(32, 4, 3)], ((32, 4, 3), (32, 8, 3), (32, 8, 2))),  # 3 stages fit
    # Two blocks fit, so 4 warps would only repeat each other's matmuls.
    ("99 KB", 128, "r_key"): _make_configs([(64, 4, 2), (32, 4, 3)], ((32, 2, 2), (32, 4, 2))),
}


def _get_bf16x6_configs(gpu: Gpu, head_dim: int) -> Configs:
    """A tile has at most 8 KB. With 64 rows, wgmma would hold its operands' parts in registers, and spill."""
    block_n, num_warps = (32, 2) if head_dim <= 32 else (32, 4) if head_dim <= 64 else (16, 2)
    num_stages = 1 if _get_gpu_class(gpu) == "99 KB" else 2  # a second stage doubles shared memory
    shape = block_n, num_warps, num_stages
    return _make_configs([shape], (shape, shape, (block_n, num_warps, 1)))


def _get_float32_configs(gpu: Gpu, width: int, tf32: bool) -> Configs:
    has_small_smem = _get_gpu_class(gpu) == "99 KB"
    forward = 32 if width <= 128 else 16
    backward = 32 if width <= (64 if has_small_smem else 128) else 16
    # Without tensor cores a thread holds whole rows of its operands, so more threads share a tile.
    num_warps = 4 if tf32 else 8
    backward_shape = (16, 4, 1) if has_small_smem and width == 256 else (backward, num_warps, 2)
    return _make_configs([(forward, num_warps, 2)], (backward_shape, backward_shape))


def _get_gpu_class(gpu: Gpu) -> str:
    if gpu.shared_bytes < KNOWN_GPUS[80].shared_bytes:
        return "99 KB"
    if gpu.shared_bytes < KNOWN_GPUS[90].shared_bytes:
        return "A100"
    return "H100" if gpu.arch < 100 else "B200"


def get_configs(
    gpu: Gpu, dtype: torch.dtype, tf32: bool, head_dim: int, variant: str | None, is_short: bool
) -> Configs:
    """`variant` is the first of "r_key", "clamp" and "packed" that the problem has.

    `is_short` means too few queries for BLOCK_M = 128 to occupy all SMs, or too narrow a band.
    """
    has_r_key = variant == "r_key"
    if dtype == torch.float32 and not tf32 and head_dim <= MAX_SPLIT_HEAD_DIM:
        return _get_bf16x6_configs(gpu, head_dim)
    width = next(width for width in (64, 128, 256) if head_dim <= width) * (1 + has_r_key)
    if width > 256:
        if dtype == torch.float32 and _get_gpu_class(gpu) == "99 KB":
            raise UnsupportedProblemError(
                f"with r_key in float32, this GPU has shared memory for head sizes up to 128, got {head_dim}"
            )
        return _SMALLEST if dtype.itemsize == 2 else _SMALLEST._replace(forward=[Config(16, 4, 1)])
    if dtype == torch.float32:
        return _get_float32_configs(gpu, width, tf32)
    forward, backward = (
        _LOW_REGISTER_CONFIGS.get((_get_gpu_class(gpu), width, variant))
        or _16_BIT_CONFIGS[_get_gpu_class(gpu)][width]
    )

    def is_supported(config: Config) -> bool:
        return (config.m_subtiles == 1 or not has_r_key) and (config.block_m <= 64 or not is_short)

    forward = [each for each in forward if is_supported(each)]
    backward = [each for each in backward if is_supported(each.dq)]
    if has_r_key:  # two blocks fit on an SM only with few stages
        forward.sort(key=lambda each: each.num_stages)
    return Configs(forward, backward)
