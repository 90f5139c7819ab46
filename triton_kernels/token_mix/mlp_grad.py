"""The backward of the MLP's hidden layer, fused with both weight gradients, for Hopper:

    preact = W1 norm(x) + b1                  grad_preact = dropout(W2^T grad) * act'(preact)
    dW1 = sum of grad_preact norm(x)^T        dW2 = sum of grad dropout(act(preact))^T

A block owns BLOCK_M hidden units. It holds their weights in shared memory and their gradients in registers,
and loops over its split of the channel tiles: all tokens of BLOCK_N channels of one sequence. Neither norm(x)
nor the hidden layer is written. Adjacent blocks read the same channel tiles, through L2.

Registers and shared memory are almost exhausted, so loads use TMA, which needs no address registers.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._ops.common.dropout import get_dropout_kernel_args
from ..._runtime.hardware import Gpu
from ..._runtime.sizes import cdiv
from ..activations import activate
from ..dropout import make_keep_mask_from_value
from ..launch import get_alignment, launch
from ..tiles import assume_aligned, copy_registers
from .block import Block, Tokens, count_n_tiles, wrap_norm, wrap_tokens
from .configs import MAX_FULL_BLOCK_N_TOKENS, Config
from .mainloop import assume_nonempty
from .operands import MLP, HiddenGradients, Norm, Source
from .subtiles import get_subtile_bounds, make_accumulators
from .tile import store_tile


class Matrix(NamedTuple):
    """A [hidden_size, tokens] weight that is read in place."""

    base: Any
    hidden_stride: int
    token_stride: int


@triton.jit
def _load_weight(
    matrix: Matrix, offs_m: tl.tensor, hidden_size: tl.tensor, seqlen: tl.tensor, BOUNDS: tl.constexpr
) -> tl.tuple:
    rows = matrix.base + offs_m.to(tl.int64)[:, None] * matrix.hidden_stride
    weights: tl.tuple = ()
    for idx in tl.static_range(len(BOUNDS) - 1):
        offs_k = tl.arange(BOUNDS[idx], BOUNDS[idx + 1])[None, :]
        mask = (offs_m < hidden_size)[:, None] & (offs_k < seqlen)
        weights += (tl.load(rows + offs_k.to(tl.int64) * matrix.token_stride, mask, other=0.0),)
    return weights


@triton.jit
def _load_channel_tile(desc_0: tl.tensor, desc_1: tl.tensor, desc_2: tl.tensor, coords: tl.tuple) -> tl.tuple:
    """[tokens, channels] subtiles, with one TMA descriptor each. Out-of-bounds elements are zero."""
    descriptors: tl.tuple = (desc_0,)
    if desc_1 is not None:
        descriptors += (desc_1,)
    if desc_2 is not None:
        descriptors += (desc_2,)
    subtiles: tl.tuple = ()
    for idx in tl.static_range(len(descriptors)):
        tile = descriptors[idx].load([coords[0], 0, coords[1]])
        subtiles += (tl.reshape(tile, tile.shape[1:]),)
    return subtiles


@triton.jit
def _normalize_subtiles(
    subtiles: tl.tuple, norm: Norm, block: Block, seqlen: tl.tensor, BOUNDS: tl.constexpr
) -> tl.tuple:
    """Past the last token this gives the norm's bias, which multiplies W1's zero padding."""
    stats = norm.stats + 2 * block.batch_idx * seqlen
    scale = tl.load(norm.weight + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
    if len(norm) == 3:  # see `wrap_norm`
        shift = tl.load(norm.bias + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
    normalized: tl.tuple = ()
    for idx in tl.static_range(len(subtiles)):
        offs_k = tl.arange(BOUNDS[idx], BOUNDS[idx + 1])[:, None]
        mean, rstd = tl.split(tl.load(stats + (2 * offs_k + tl.arange(0, 2)[None, :]), offs_k < seqlen, 0.0))
        values = (subtiles[idx].to(tl.float32) - mean[:, None]) * rstd[:, None] * scale[None, :]
        if len(norm) == 3:
            values += shift[None, :]
        normalized += (values.to(subtiles[idx].dtype),)
    return normalized


@triton.jit
def _matmul_subtiles(weights: tl.tuple, subtiles: tl.tuple) -> tl.tensor:
    acc = tl.dot(weights[0], subtiles[0])
    if len(subtiles) == 1:  # Triton 3.6 cannot pipeline a dot whose result is used only in a branch
        acc = copy_registers(acc)
    for idx in tl.static_range(1, len(subtiles)):
        # Triton would fold `+` into the dot's accumulator, and detect chained dots: see the kernel.
        acc = tl.fma(tl.dot(weights[idx], subtiles[idx]), 1.0, acc)
    return acc


@triton.jit
def _accumulate_weight_grad(lhs: tl.tensor, subtiles: tl.tuple, accs: tl.tuple) -> tl.tuple:
    new_accs: tl.tuple = ()
    for idx in tl.static_range(len(subtiles)):
        new_accs += (tl.dot(lhs, tl.trans(subtiles[idx]), accs[idx]),)
    return new_accs


@triton.jit(
    do_not_specialize=["num_splits", "batch", "seqlen_in", "hidden_size", "seqlen_out", "drop_threshold"],
    do_not_specialize_on_alignment=["b1"],
)
def token_mlp_gradients_kernel(
    grad_0: tl.tensor,  # one TMA descriptor per subtile; None for unused ones
    grad_1: tl.tensor,
    grad_2: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    norm: Norm,
    w1: Matrix,
    b1: tl.tensor,
    w2_t: Matrix,
    grad_preact: Tokens,  # None if neither x nor the norm requires a gradient
    w1_partials: tl.tensor,  # [num_splits, hidden_size, seqlen_in], padded to whole tiles
    b1_partials: tl.tensor,  # [num_splits, hidden_size]
    w2_partials: tl.tensor,  # [num_splits, seqlen_out, hidden_size]
    num_splits: tl.tensor,
    batch: tl.tensor,
    num_channels: tl.tensor,
    seqlen_in: tl.tensor,
    hidden_size: tl.tensor,
    seqlen_out: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    IN_BOUNDS: tl.constexpr,
    OUT_BOUNDS: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The two branches in the loop are always taken and emit no SASS. They control Triton's code generation.

    For chained dots Triton assigns all warps to the M axis, and with 64 rows half of them would duplicate
    work; a branch hides the chain. Triton also waits immediately for a `wgmma` inside a branch, which frees
    the registers and shared memory of its left operand.
    """
    dtype: tl.constexpr = w1.base.dtype.element_ty
    num_m_tiles, num_n_tiles = tl.cdiv(hidden_size, BLOCK_M), tl.cdiv(num_channels, BLOCK_N)
    pid_m, split_idx = tl.program_id(0) % num_m_tiles, (tl.program_id(0) // num_m_tiles).to(tl.int64)
    num_tiles = batch.to(tl.int64) * num_n_tiles
    start = (num_tiles * split_idx // num_splits).to(tl.int32)
    stop = (num_tiles * (split_idx + 1) // num_splits).to(tl.int32)

    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    w1_subtiles = _load_weight(w1, offs_m, hidden_size, seqlen_in, IN_BOUNDS)
    w2_subtiles = _load_weight(w2_t, offs_m, hidden_size, seqlen_out, OUT_BOUNDS)
    bias = tl.zeros((BLOCK_M,), tl.float32)
    if b1 is not None:
        bias = tl.load(b1 + offs_m, offs_m < hidden_size, other=0.0).to(tl.float32)
    if seed is not None:
        key = tl.load(seed)
    w1_accs, w2_accs = make_accumulators(BLOCK_M, IN_BOUNDS), make_accumulators(BLOCK_M, OUT_BOUNDS)
    # One column per warpgroup, so that they need no synchronisation.
    b1_acc = tl.zeros((BLOCK_M, 2), tl.float32)

    assume_nonempty(start, stop)
    tl.assume(num_splits > 0)
    tl.assume(batch > 0)
    # Hoisted out of the loop, the addresses of all the operands in shared memory would spill.
    for tile_id in tl.range(start, stop, disable_licm=True):
        coords = (tile_id // num_n_tiles, tile_id % num_n_tiles * BLOCK_N)
        offs_n = coords[1] + tl.arange(0, BLOCK_N)
        batch_idx, mask_n = coords[0].to(tl.int64), offs_n < assume_aligned(num_channels, ALIGN)
        block = Block(batch_idx, 0, pid_m, offs_n, mask_n, 0, 0)
        grad_subtiles = _load_channel_tile(grad_0, grad_1, grad_2, coords)
        x_subtiles = _load_channel_tile(x_0, x_1, x_2, coords)
        if norm is not None:
            x_subtiles = _normalize_subtiles(x_subtiles, norm, block, seqlen_in, IN_BOUNDS)
        dpreact = _matmul_subtiles(w2_subtiles, grad_subtiles)
        preact = _matmul_subtiles(w1_subtiles, x_subtiles)

        if num_splits > 0:
            values, dact = activate(preact + bias[:, None], ACTIVATION, dtype)
            if seed is not None:
                rows = batch_idx * hidden_size + offs_m
                keep_mask = make_keep_mask_from_value(key, rows[:, None], offs_n[None, :], drop_threshold)
                values = tl.where(keep_mask, values * keep_scale, 0.0)
                dact = tl.where(keep_mask, dact * keep_scale, 0.0)
            dpreact *= dact
            b1_acc += tl.sum(tl.reshape(dpreact, (BLOCK_M, 2, BLOCK_N // 2)), 2)
            postact = values.to(dtype)
            if grad_preact is not None:
                store_tile(grad_preact, block, offs_m, offs_m < hidden_size, tl.trans(dpreact.to(dtype)))
        else:
            postact = preact.to(dtype)
        if batch > 0:
            w2_accs = _accumulate_weight_grad(postact, grad_subtiles, w2_accs)
            dpreact_cast = dpreact.to(dtype)
        else:
            dpreact_cast = (-dpreact).to(dtype)
        w1_accs = _accumulate_weight_grad(dpreact_cast, x_subtiles, w1_accs)

    padded_m = num_m_tiles * BLOCK_M
    rows_out = split_idx * padded_m + offs_m
    tl.store(b1_partials + rows_out, tl.sum(b1_acc, 1))
    for idx in tl.static_range(len(w1_accs)):
        offs_in = tl.arange(IN_BOUNDS[idx], IN_BOUNDS[idx + 1])
        tl.store(w1_partials + rows_out[:, None] * IN_BOUNDS[len(w1_accs)] + offs_in[None, :], w1_accs[idx])
    for idx in tl.static_range(len(w2_accs)):
        offs_out = split_idx * OUT_BOUNDS[len(w2_accs)] + tl.arange(OUT_BOUNDS[idx], OUT_BOUNDS[idx + 1])
        tl.store(w2_partials + offs_out[None, :] * padded_m + offs_m[:, None], w2_accs[idx])


def launch_backward(
    config: Config, gpu: Gpu, grad: Tensor, source: Source, mlp: MLP, needs_grad_preact: bool
) -> HiddenGradients:
    """Requires one head, and that `grad` and `source.x` are addressable by TMA."""
    fc1, fc2, activation, dropout = mlp
    (batch, seqlen_out, num_channels), seqlen_in, hidden_size = grad.shape, fc1.seqlen_in, fc1.seqlen_out
    in_bounds, out_bounds = get_subtile_bounds(seqlen_in), get_subtile_bounds(seqlen_out)
    if max(seqlen_in, seqlen_out) > MAX_FULL_BLOCK_N_TOKENS:
        config = config._replace(block_n=config.block_n // 2)
    num_m_tiles, max_blocks = cdiv(hidden_size, config.block_m), gpu.num_sms * (2 if config.maxnreg else 1)
    num_splits = min(max(max_blocks // num_m_tiles, 1), count_n_tiles(grad, fc1, config))
    padded_m = num_m_tiles * config.block_m
    w1_partials, b1_partials, w2_partials = (
        grad.new_empty((num_splits, 1, *shape), dtype=torch.float32)
        for shape in ((padded_m, in_bounds[-1].value), (padded_m,), (out_bounds[-1].value, padded_m))
    )
    grad_preact = grad.new_empty((batch, hidden_size, num_channels)) if needs_grad_preact else None
    launch(
        token_mlp_gradients_kernel,
        (num_splits * num_m_tiles,),
        grad.device,
        **_make_descriptors("grad", grad, config),
        **_make_descriptors("x", source.x, config),
        norm=wrap_norm(source.norm),
        w1=Matrix(fc1.weight, *fc1.strides[1:]),
        b1=fc1.bias,
        w2_t=Matrix(fc2.weight, *fc2.transpose().strides[1:]),
        grad_preact=wrap_tokens(grad_preact),
        w1_partials=w1_partials,
        b1_partials=b1_partials,
        w2_partials=w2_partials,
        num_splits=num_splits,
        batch=batch,
        num_channels=num_channels,
        seqlen_in=seqlen_in,
        hidden_size=hidden_size,
        seqlen_out=seqlen_out,
        **get_dropout_kernel_args(dropout),
        ACTIVATION=activation,
        IN_BOUNDS=in_bounds,
        OUT_BOUNDS=out_bounds,
        ALIGN=get_alignment(num_channels),
        **config.get_kernel_args(grad.dtype),
    )
    w1, w2 = w1_partials[..., :hidden_size, :seqlen_in], w2_partials[..., :seqlen_out, :hidden_size]
    return HiddenGradients(grad_preact, w1, b1_partials[..., :hidden_size], w2)


def _make_descriptors(name: str, x: Tensor, config: Config) -> dict[str, TensorDescriptor | None]:
    descriptors = [
        TensorDescriptor.from_tensor(x[:, start:stop], [1, stop - start, config.block_n])
        for start, stop in pairwise(bound.value for bound in get_subtile_bounds(x.shape[1]))
    ]
    return {f"{name}_{idx}": descriptors[idx] if idx < len(descriptors) else None for idx in range(3)}
