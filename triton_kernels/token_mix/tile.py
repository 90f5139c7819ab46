"""Loads, stores and pointwise operations on a block's [channels, tokens] tile."""

import triton
import triton.language as tl

from ..tiles import IS_COMPILED
from .block import Block, Heads, Tokens, UnbiasedNorm, get_token_ptrs
from .operands import Norm


@triton.jit
def load_tile(x: Tokens, block: Block, offs_m: tl.tensor, mask_m: tl.tensor) -> tl.tensor:
    """x[batch_idx, offs_m, offs_n] as a float32 [channels, tokens] tile, zero where masked."""
    ptrs = get_token_ptrs(x, block.batch_idx, offs_m[None, :]) + block.offs_n[:, None]
    return tl.load(ptrs, block.mask_n[:, None] & mask_m[None, :], other=0.0).to(tl.float32)


@triton.jit
def store_tile(y: Tokens, block: Block, offs_m: tl.tensor, mask_m: tl.tensor, tile: tl.tensor) -> None:
    ptrs = get_token_ptrs(y, block.batch_idx, offs_m[None, :]) + block.offs_n[:, None]
    tl.store(ptrs, tile.to(y.base.dtype.element_ty), block.mask_n[:, None] & mask_m[None, :])


@triton.jit
def prefetch_tile(x: Tokens, block: Block, heads: Heads, seqlen: tl.tensor, BLOCK_M: tl.constexpr) -> None:
    """Prefetch an epilogue operand into L2, overlapped with the main loop."""
    if IS_COMPILED:
        CACHE_LINE: tl.constexpr = 1024 // x.base.dtype.element_ty.primitive_bitwidth
        offs_m = tl.minimum(block.pid_m * BLOCK_M + tl.arange(0, BLOCK_M), seqlen - 1)
        offs_n = block.off_n + CACHE_LINE * tl.arange(0, max(block.offs_n.shape[0] // CACHE_LINE, 1))
        offs_n = tl.minimum(offs_n, heads.num_heads * heads.head_dim - 1)
        ptrs = get_token_ptrs(x, block.batch_idx, offs_m[:, None]) + offs_n[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptrs], tl.int32, False, 1
        )


@triton.jit
def add_bias(
    tile: tl.tensor, bias: tl.tensor, block: Block, offs_m: tl.tensor, seqlen: tl.tensor
) -> tl.tensor:
    """Add bias[head_idx, offs_m] to every channel. `bias` is [heads, seqlen], or None."""
    if bias is not None:
        values = tl.load(bias + block.head_idx * seqlen + offs_m, offs_m < seqlen, other=0.0).to(tl.float32)
        tile += values[None, :]
    return tile


@triton.jit
def get_token_mask(mask: tl.tensor, batch_idx: tl.tensor, offs_m: tl.tensor, seqlen: tl.tensor) -> tl.tensor:
    """True for tokens that are in bounds and unmasked. `mask` is [batch, seqlen], or None."""
    unmasked = offs_m < seqlen
    if mask is not None:
        unmasked &= tl.load(mask + batch_idx * seqlen + offs_m, unmasked, other=0) != 0
    return unmasked


@triton.jit
def drop_norm_bias(norm: Norm) -> UnbiasedNorm:
    return UnbiasedNorm(norm.stats, norm.weight)


@triton.jit
def normalize_tile(
    tile: tl.tensor, norm: Norm, block: Block, offs_m: tl.tensor, seqlen: tl.tensor
) -> tl.tensor:
    """LayerNorm from saved statistics. The mean may far exceed the std, so it is subtracted in float32."""
    if norm is not None:
        stats = norm.stats + 2 * (block.batch_idx * seqlen + offs_m)
        mean = tl.load(stats, offs_m < seqlen, other=0.0)
        rstd = tl.load(stats + 1, offs_m < seqlen, other=0.0)
        scale = tl.load(norm.weight + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
        tile = (tile - mean[None, :]) * rstd[None, :] * scale[:, None]
        if len(norm) == 3:  # see `wrap_norm`
            tile += tl.load(norm.bias + block.offs_n, block.mask_n, other=0.0).to(tl.float32)[:, None]
    return tile
