"""The weight gradient of a layer:  dW[head, i, j] = sum over b and c of  grad[b, i, c] * x[b, j, c].

The output is small and the reduction is long, so this is a split-K matmul with enough splits to fill the GPU.
It reduces over channel tiles: BLOCK_N channels of one sequence. Each block writes a float32 partial sum, and
`partials.py` reduces those. There are no atomics, so the result is deterministic.

For a Toeplitz weight, a block processes a whole diagonal of tiles. The same position in each maps to the same
weight, so they share one accumulator, which is reduced along its diagonals once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.hardware import Gpu
from ..._runtime.sizes import cdiv
from ..launch import launch
from ..tiles import accumulate_matmul, assume_aligned
from .block import Heads, Tokens, count_n_tiles, get_heads, get_token_ptrs, wrap_tokens
from .configs import Config
from .mainloop import assume_nonempty
from .operands import Layer

_BLOCKS_PER_SM = 2
# Toeplitz blocks differ in length. Short splits keep concurrent blocks on the same channel tiles, in L2.
_MAX_TOEPLITZ_ITERS = 128


@triton.jit
def _run_mainloop(
    grad: Tokens,
    x: Tokens,
    heads: Heads,
    split: tl.tuple,  # the flat index into [num_splits, heads], num_splits, and the batch size
    offs: tl.tuple,  # row and column of the first tile
    diag_tiles: tl.tensor,  # number of tiles along its diagonal
    shape: tl.tuple,
    ROW_SUMS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Accumulate grad x^T over a diagonal of tiles, and over the channel tiles of one split.

    With ROW_SUMS, every column of the second result holds the row sums of `grad`.
    """
    matrix_idx, num_splits, batch = split
    head_idx, split_idx = matrix_idx % heads.num_heads, matrix_idx // heads.num_heads
    head_dim = assume_aligned(heads.head_dim, heads.align)
    num_n_tiles = tl.cdiv(head_dim, BLOCK_N)
    num_tiles = batch.to(tl.int64) * num_n_tiles
    start = (num_tiles * split_idx // num_splits).to(tl.int32)
    num_iters = ((num_tiles * (split_idx + 1) // num_splits).to(tl.int32) - start) * diag_tiles

    rm = tl.arange(0, BLOCK_M)
    rn = tl.arange(0, BLOCK_N)
    grad_offsets = rm.to(tl.int64)[:, None] * assume_aligned(grad.token_stride, grad.align) + rn[None, :]
    x_offsets = rm.to(tl.int64)[None, :] * assume_aligned(x.token_stride, x.align) + rn[:, None]
    ones = tl.full((BLOCK_N, 16), 1.0, tl.float32).to(x.base.dtype.element_ty)

    acc = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    row_sums = tl.zeros((BLOCK_M, 16), tl.float32)
    batch_idx = start // num_n_tiles
    pid_n = start % num_n_tiles
    tile_idx = tl.zeros_like(batch_idx)
    assume_nonempty(0, num_iters)
    for _ in range(num_iters):
        off_i = offs[0] + tile_idx * BLOCK_M
        off_j = offs[1] + tile_idx * BLOCK_M
        mask_n = pid_n * BLOCK_N + rn < head_dim
        off_n = head_idx * head_dim + pid_n * BLOCK_N
        grad_tile = tl.load(
            get_token_ptrs(grad, batch_idx, off_i) + off_n + grad_offsets,
            (rm < shape[0] - off_i)[:, None] & mask_n[None, :],
            other=0.0,
        )
        x_tile = tl.load(
            get_token_ptrs(x, batch_idx, off_j) + off_n + x_offsets,
            (rm < shape[1] - off_j)[None, :] & mask_n[:, None],
            other=0.0,
        )
        acc = accumulate_matmul(acc, grad_tile, x_tile, PRECISION)
        if ROW_SUMS:  # on the tensor cores, so that the tile is never loaded into registers
            row_sums = tl.dot(grad_tile, ones, row_sums, input_precision=PRECISION)

        # Three nested loops, flattened by hand so that their loads form one pipeline.
        tile_idx, carry = _increment_digit(tile_idx, 1, diag_tiles)
        pid_n, carry = _increment_digit(pid_n, carry, num_n_tiles)
        batch_idx += carry
    return acc, row_sums


@triton.jit
def _increment_digit(digit: tl.tensor, increment: tl.tensor, base: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wraps = digit + increment == base
    return tl.where(wraps, 0, digit + increment), wraps.to(tl.int32)


@triton.jit(do_not_specialize=["num_splits", "batch", "seqlen_out"])
def dense_weight_grad_kernel(
    grad: Tokens,
    x: Tokens,
    partials: tl.tensor,  # [num_splits, heads, seqlen_out, seqlen_in]
    bias_partials: tl.tensor,  # [num_splits, heads, seqlen_out], or None
    heads: Heads,
    num_splits: tl.tensor,
    batch: tl.tensor,
    seqlen_out: tl.tensor,
    seqlen_in: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    num_j_tiles = tl.cdiv(seqlen_in, BLOCK_M)
    num_tiles = tl.cdiv(seqlen_out, BLOCK_M) * num_j_tiles
    matrix_idx = tl.program_id(0) // num_tiles
    off_i = tl.program_id(0) % num_tiles // num_j_tiles * BLOCK_M
    off_j = tl.program_id(0) % num_j_tiles * BLOCK_M
    if CAUSAL:  # `partials` is zeroed
        if off_j > off_i:
            return
    HAS_BIAS: tl.constexpr = bias_partials is not None
    split, offs = (matrix_idx, num_splits, batch), (off_i, off_j)
    acc, row_sums = _run_mainloop(
        grad, x, heads, split, offs, 1, (seqlen_out, seqlen_in), HAS_BIAS, PRECISION, BLOCK_N, BLOCK_M
    )

    offs_i = off_i + tl.arange(0, BLOCK_M)
    offs_j = off_j + tl.arange(0, BLOCK_M)
    rows = matrix_idx.to(tl.int64) * seqlen_out + offs_i
    if CAUSAL:
        acc = tl.where(offs_j[None, :] <= offs_i[:, None], acc, 0.0)
    mask = (offs_i < seqlen_out)[:, None] & (offs_j < seqlen_in)[None, :]
    tl.store(partials + rows[:, None] * seqlen_in + offs_j[None, :], acc.to(partials.dtype.element_ty), mask)
    if bias_partials is not None:
        first_column = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, row_sums, 0.0), 1)
        tl.store(bias_partials + rows, first_column, (offs_i < seqlen_out) & (off_j == 0))


@triton.jit(do_not_specialize=["num_splits", "batch", "seqlen"])
def toeplitz_weight_grad_kernel(
    grad: Tokens,
    x: Tokens,
    partials: tl.tensor,
    heads: Heads,
    num_splits: tl.tensor,
    batch: tl.tensor,
    seqlen: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """`partials` is zero-initialised, [num_splits, 2, heads, 2L], with diagonal j - i at index L + j - i.

    L is `seqlen` rounded up to whole tiles. Adjacent blocks share diagonals, so each writes to two planes.
    """
    num_tiles = tl.cdiv(seqlen, BLOCK_M)
    if CAUSAL:
        matrix_idx = tl.program_id(0) // num_tiles
        diagonal = -(tl.program_id(0) % num_tiles)
    else:
        matrix_idx = tl.program_id(0) // (2 * num_tiles - 1)
        rank = tl.program_id(0) % (2 * num_tiles - 1)
        diagonal = (rank + 1) // 2 * (1 - rank % 2 * 2)  # longest first: 0, -1, 1, -2, 2 ...
    offs = (tl.maximum(-diagonal, 0) * BLOCK_M, tl.maximum(diagonal, 0) * BLOCK_M)
    split, diag_tiles = (matrix_idx, num_splits, batch), num_tiles - tl.abs(diagonal)
    acc, _ = _run_mainloop(
        grad, x, heads, split, offs, diag_tiles, (seqlen, seqlen), False, PRECISION, BLOCK_N, BLOCK_M
    )

    # Rotating row r left by r puts diagonal t in column t, and below it diagonal t - BLOCK_M.
    rm = tl.arange(0, BLOCK_M)
    column = rm[:, None] + rm[None, :]
    rotated = tl.gather(acc, column % BLOCK_M, 1)
    plane_stride = (2 * num_tiles * BLOCK_M).to(tl.int64) * heads.num_heads
    row = (matrix_idx // heads.num_heads * heads.num_heads + matrix_idx).to(tl.int64)
    out = partials + row * 2 * num_tiles * BLOCK_M + (num_tiles + diagonal) * BLOCK_M + rm
    mask = diagonal * BLOCK_M + rm <= (0 if CAUSAL else seqlen)
    tl.store(out, tl.sum(tl.where(column < BLOCK_M, rotated, 0.0), 0), mask)
    tl.store(out + plane_stride - BLOCK_M, tl.sum(tl.where(column < BLOCK_M, 0.0, rotated), 0))


def launch_dense(
    config: Config, gpu: Gpu, grad: Tensor, x: Tensor, layer: Layer, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The partials of the weight gradient and, if `has_bias`, of the bias gradient."""
    tiles_i, tiles_j = cdiv(layer.seqlen_out, config.block_m), cdiv(layer.seqlen_in, config.block_m)
    num_tiles = layer.num_heads * (tiles_i * (tiles_i + 1) // 2 if layer.is_causal else tiles_i * tiles_j)
    num_splits = min(max(_BLOCKS_PER_SM * gpu.num_sms // num_tiles, 1), count_n_tiles(x, layer, config))

    # With one split the gradient is written directly in its dtype, with no float32 copy.
    allocate = x.new_zeros if layer.is_causal else x.new_empty
    partials = allocate((num_splits, *layer.weight.shape), dtype=torch.float32 if num_splits > 1 else x.dtype)
    bias_partials = x.new_empty(partials.shape[:-1], dtype=torch.float32) if has_bias else None
    launch(
        dense_weight_grad_kernel,
        (num_splits * layer.num_heads * tiles_i * tiles_j,),
        x.device,
        partials=partials,
        bias_partials=bias_partials,
        seqlen_out=layer.seqlen_out,
        seqlen_in=layer.seqlen_in,
        **_get_kernel_args(config, grad, x, layer, num_splits),
    )
    return partials, bias_partials


def launch_toeplitz(config: Config, gpu: Gpu, grad: Tensor, x: Tensor, layer: Layer) -> Tensor:
    seqlen, max_splits = layer.seqlen_in, count_n_tiles(x, layer, config)
    num_tiles = cdiv(seqlen, config.block_m)
    num_diagonals = layer.num_heads * (num_tiles if layer.is_causal else 2 * num_tiles - 1)
    two_wave_splits = 2 * _BLOCKS_PER_SM * gpu.num_sms // num_diagonals  # one wave would have a long tail
    num_splits = min(max(two_wave_splits, cdiv(max_splits * num_tiles, _MAX_TOEPLITZ_ITERS)), max_splits)

    center = num_tiles * config.block_m
    partials = x.new_zeros((num_splits * 2, layer.num_heads, 2 * center), dtype=torch.float32)
    kernel_args = _get_kernel_args(config, grad, x, layer, num_splits)
    grid = (num_splits * num_diagonals,)
    launch(toeplitz_weight_grad_kernel, grid, x.device, partials=partials, seqlen=seqlen, **kernel_args)
    return partials[..., center - seqlen + 1 : center + seqlen]


def _get_kernel_args(
    config: Config, grad: Tensor, x: Tensor, layer: Layer, num_splits: int
) -> dict[str, Any]:
    return {
        "grad": wrap_tokens(grad),
        "x": wrap_tokens(x),
        "heads": get_heads(x, layer),
        "num_splits": num_splits,
        "batch": x.shape[0],
        "CAUSAL": layer.is_causal,
        **config.get_kernel_args(x.dtype),
    }
