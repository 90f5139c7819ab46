"""The tile configs of each kernel, default first. They were chosen from SASS, not by timing.

Short reductions are memory-bound: their tiles allow two or three blocks per SM, which overlap each other's
epilogues. Long reductions are compute-bound, and favour large tiles.
"""

from typing import Any, NamedTuple

import torch

from ..._runtime.hardware import Gpu
from ..launch import IS_OLD_TRITON, get_dot_precision

# The maximum seqlen whose inputs and float32 accumulators fit in one block of the fused MLP.
MAX_ON_CHIP_TOKENS = 256
# That kernel has no registers to spare for 64-bit offsets into a head's padded weights.
MAX_ON_CHIP_HIDDEN = 2**30 // MAX_ON_CHIP_TOKENS
# Above this, three pipeline stages of the MLP's backward fit in shared memory only with half the BLOCK_N.
# With an older Triton the registers run out first.
MAX_FULL_BLOCK_N_TOKENS = 192 if IS_OLD_TRITON else 208
# Each tile in a row of the weight gradient repeats the bias reduction. Above this, a separate one is cheaper.
MAX_FUSED_BIAS_TOKENS = 512
# An inline norm puts the matmul's left operand in registers, in a pipelined loop. If that matmul is
# a `wgmma`, the next iteration overwrites them while it still reads: see benchmarks/wgmma_hazards.py.
WGMMA_ARCHS = (90,)

# Registers per thread that allow two blocks of 8 warps, or three of 4, per SM.
_TWO_BLOCK_REGS, _THREE_BLOCK_REGS = 128, 168


class Config(NamedTuple):
    kernel: str
    block_n: int  # channels
    block_m: int  # output tokens; for "mlp", hidden units per iteration
    block_k: int  # input tokens per iteration; 0 if the kernel does not loop over them
    num_warps: int
    num_stages: int
    maxnreg: int | None = None
    inline_norm: bool = False  # for the gate: normalise in the main loop, not in a separate kernel

    @property
    def name(self) -> str:
        sizes = "x".join(str(size) for size in (self.block_n, self.block_m, self.block_k) if size)
        return f"{self.kernel}-{sizes}-w{self.num_warps}-s{self.num_stages}{'-inline' * self.inline_norm}"

    def get_kernel_args(self, dtype: torch.dtype) -> dict[str, Any]:
        sizes = {"BLOCK_N": self.block_n, "BLOCK_M": self.block_m, "BLOCK_K": self.block_k}
        return {
            **{name: size for name, size in sizes.items() if size},
            "PRECISION": get_dot_precision(dtype),
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "maxnreg": self.maxnreg,
        }


# For the gate without its matmul, which is memory-bound.
POINTWISE_GATE_CONFIG = Config("gate", 128, 32, 32, 8, 1)


class ProblemShape(NamedTuple):
    seqlen_in: int
    seqlen_out: int
    dtype: torch.dtype
    input_activation: str = "identity"


def get_configs(kernel: str, shape: ProblemShape, gpu: Gpu) -> list[Config]:
    """Empty if `kernel` holds all tokens on chip and they do not fit."""
    get_tiles = {
        "mlp": _get_mlp_tiles,
        "mlp_gradients": _get_mlp_grad_tiles,
        "hidden_backward": _get_hidden_tiles,
        "gate_sums": _get_gate_sums_tiles,
        "gate_input_grad": _get_gate_input_tiles,
        "weight_grad": _get_weight_grad_tiles,
    }.get(kernel, _get_matmul_tiles)
    configs = [Config(kernel, *tile) for tile in get_tiles(shape, gpu)]
    if kernel not in ("gate", "gate_backward") or shape.seqlen_out > 2 * configs[0].block_m:
        return configs
    if gpu.arch in WGMMA_ARCHS:
        return configs
    # Every row tile repeats an inline norm. That costs less than writing the normalised half and
    # reading it back only while there are few row tiles and no activation to repeat with it.
    inline = configs[0]._replace(inline_norm=True)
    return [inline, *configs] if shape.input_activation in ("identity", "relu") else [*configs, inline]


def _get_matmul_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    if shape.dtype.itemsize == 4:
        return [(64, 64, 32, 4, 3)]
    if shape.seqlen_out <= 64:
        return [(128, 64, 32, 4, 3)]
    if not gpu.has_large_smem:  # fragments take registers, so two blocks fit only with 4 warps each
        return [(128, 128, 32, 4, 4), (128, 64, 32, 4, 3)]
    if shape.seqlen_in <= 256:  # BLOCK_K = 32 pads 196 tokens to 224, not 256
        return [(128, 128, 32, 8, 4, _TWO_BLOCK_REGS), (128, 64, 32, 4, 3)]
    small, large = (128, 128, 64, 8, 3, _TWO_BLOCK_REGS), (128, 256, 64, 8, 4)
    return [large, small] if min(shape.seqlen_in, shape.seqlen_out) > 1024 else [small, large]


def _get_hidden_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    """This kernel holds two accumulators."""
    if shape.dtype.itemsize == 4:
        return [(64, 64, 32, 8, 3)]
    small = (128, 64, 32, 4, 4, _THREE_BLOCK_REGS) if gpu.arch == 90 else (128, 64, 32, 8, 4, _TWO_BLOCK_REGS)
    return [small] if shape.seqlen_in <= 64 else [small, (128, 128, 32, 8, 4)]


def _get_mlp_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    seqlen = max(shape.seqlen_in, shape.seqlen_out)
    if seqlen > MAX_ON_CHIP_TOKENS:
        return []
    if shape.dtype.itemsize == 4:
        return [(32, 16, 0, 4, 2)]
    if seqlen <= 64:
        return [(128, 64, 0, 8, 3, _TWO_BLOCK_REGS)]
    if gpu.has_large_smem:
        return [(128, 32, 0, 8, 3), (64, 32, 0, 4, 3)]
    # On sm_120 a step of 32 hidden units spills. Three stages of 16 take the same shared memory.
    return [(64, 16, 0, 4, 3) if gpu.arch >= 120 else (64, 32, 0, 4, 2)]


def _get_mlp_grad_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    seqlen = max(shape.seqlen_in, shape.seqlen_out)
    if seqlen > MAX_ON_CHIP_TOKENS or shape.dtype.itemsize == 4 or gpu.arch not in WGMMA_ARCHS:
        return []
    # With two stages a tile's load would be issued at the end of the previous iteration, hiding no latency.
    return [(64, 64, 0, 8, 3, _TWO_BLOCK_REGS if seqlen <= 64 else None)]


def _get_gate_sums_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    if shape.seqlen_in <= 64:
        return [(32, 64, 0, 4, 4)]
    # On sm_120 a step of 32 channels spills. Without maxnreg, ptxas gives this tile 32 registers on sm_80.
    return [(16 if gpu.arch >= 120 else 32, 128, 0, 8, 3, 255)]


def _get_gate_input_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    if shape.seqlen_in > MAX_ON_CHIP_TOKENS or shape.dtype.itemsize == 4:
        return []
    if shape.seqlen_in <= 64:
        return [(64, 64, 32, 4, 3)]
    # Each row tile recomputes both operands, so use a single one if two such blocks fit on an SM.
    fits_two_blocks = shape.seqlen_in > 128 and gpu.arch == 90 and not IS_OLD_TRITON
    return [(64, 256, 32, 8, 3, _TWO_BLOCK_REGS) if fits_two_blocks else (64, 128, 32, 4, 3)]


def _get_weight_grad_tiles(shape: ProblemShape, gpu: Gpu) -> list[tuple[Any, ...]]:
    if shape.dtype.itemsize == 4:
        return [(32, 64, 0, 4, 3)]
    if min(shape.seqlen_in, shape.seqlen_out) <= 64:
        return [(64, 64, 0, 4, 4)]
    if gpu.has_large_smem:
        return [(64, 128, 0, 8, 3, _TWO_BLOCK_REGS)]
    return [(64, 128, 0, 8, 3) if shape.seqlen_in <= MAX_FUSED_BIAS_TOKENS else (32, 128, 0, 4, 4)]
