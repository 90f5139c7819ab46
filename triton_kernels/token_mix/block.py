"""The tensors that kernels take, and the mapping from a block to its tile. See `mainloop` for the axes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import get_alignment
from ..tiles import assume_aligned
from .configs import Config
from .operands import Layer, Norm

# Row tiles per group of the block swizzle, so that both x and a large dense weight are reused from L2.
_GROUP_M = tl.constexpr(16)


class Tokens(NamedTuple):
    """A [batch, tokens, channels] tensor with a channel stride of 1."""

    base: Any
    batch_stride: int
    token_stride: int
    align: Any  # constexpr that divides both strides


class Heads(NamedTuple):
    num_heads: int
    head_dim: int
    align: Any  # constexpr that divides `head_dim`


class Block(NamedTuple):
    """The coordinates of a block's tile."""

    batch_idx: Any
    head_idx: Any
    pid_m: Any
    offs_n: Any
    mask_n: Any
    partial_idx: Any  # flat index into [batch, channel tiles, heads]
    off_n: Any


class UnbiasedNorm(NamedTuple):
    stats: Any
    weight: Any


def wrap_norm(norm: Norm | None) -> Norm | UnbiasedNorm | None:
    """Omits an absent bias: Triton 3.6 cannot compile `is None` for a tuple that holds a None."""
    return UnbiasedNorm(norm.stats, norm.weight) if norm is not None and norm.bias is None else norm


def wrap_tokens(x: Tensor | None) -> Tokens | None:
    if x is None:
        return None
    batch_stride, token_stride, _ = x.stride()
    return Tokens(x, batch_stride, token_stride, tl.constexpr(get_alignment(batch_stride, token_stride)))


def get_heads(x: Tensor, layer: Layer) -> Heads:
    head_dim = x.shape[2] // layer.num_heads
    return Heads(layer.num_heads, head_dim, tl.constexpr(get_alignment(head_dim)))


def count_n_tiles(x: Tensor, layer: Layer, config: Config) -> int:
    """The number of channel tiles in one head, over the whole batch."""
    return x.shape[0] * cdiv(x.shape[2] // layer.num_heads, config.block_n)


def get_grid(x: Tensor, layer: Layer, config: Config, num_m_tiles: int | None = None) -> tuple[int]:
    """The grid that `get_block` decodes. It is 1-D because CUDA limits the other axes to 65,535."""
    num_m_tiles = num_m_tiles or cdiv(layer.seqlen_out, config.block_m)
    return (count_n_tiles(x, layer, config) * layer.num_heads * num_m_tiles,)


@triton.jit
def get_block(num_m_tiles: tl.tensor, heads: Heads, TRIANGLE: tl.constexpr, BLOCK_N: tl.constexpr) -> Block:
    num_pid_n = tl.num_programs(0) // num_m_tiles
    num_pid_in_group = tl.minimum(num_m_tiles, _GROUP_M) * num_pid_n
    first_pid_m = tl.program_id(0) // num_pid_in_group * _GROUP_M
    group_size_m = tl.minimum(num_m_tiles - first_pid_m, _GROUP_M)
    pid_in_group = tl.program_id(0) % num_pid_in_group
    pid_m = first_pid_m + pid_in_group % group_size_m
    if TRIANGLE == "lower":  # longest rows first, so that the last wave has short blocks
        pid_m = num_m_tiles - 1 - pid_m

    pid_n = pid_in_group // group_size_m
    head_dim = assume_aligned(heads.head_dim, heads.align)
    num_n_tiles = tl.cdiv(head_dim, BLOCK_N)
    offs_in_head = pid_n % num_n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    head_idx = pid_n // num_n_tiles % heads.num_heads
    batch_idx = pid_n // num_n_tiles // heads.num_heads
    offs_n = head_idx * head_dim + offs_in_head
    off_n = head_idx * head_dim + pid_n % num_n_tiles * BLOCK_N
    mask_n = offs_in_head < head_dim
    partial_idx = (batch_idx * num_n_tiles + pid_n % num_n_tiles) * heads.num_heads + head_idx
    return Block(
        batch_idx.to(tl.int64), head_idx.to(tl.int64), pid_m, offs_n, mask_n, partial_idx.to(tl.int64), off_n
    )


@triton.jit
def get_token_ptrs(x: Tokens, batch_idx: tl.tensor, offs_m: tl.tensor) -> tl.tensor:
    """Pointers to channel 0. Offsets are int64, since one sequence may exceed 2^31 elements."""
    start = x.base + batch_idx.to(tl.int64) * assume_aligned(x.batch_stride, x.align)
    return start + offs_m.to(tl.int64) * assume_aligned(x.token_stride, x.align)
