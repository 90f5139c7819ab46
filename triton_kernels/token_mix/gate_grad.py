"""The entire backward of a short, dense, non-causal gate without `gate_activation`, in two kernels.

With u and v after the input activation, xhat = (v - mean) * rstd, and the norm's gamma and beta:

    grad_preact = grad * u                 grad_u = grad * (W (xhat * gamma + beta) + bias + extra)
    g = gamma * W^T grad_preact            grad_v = rstd * (g - mean(g) - xhat * mean(g * xhat))

The two means are over channels, which would need W^T grad_preact in global memory. But both follow from one
sequence's term of the weight gradient, S = grad_preact (xhat * gamma)^T, which the first kernel computes:

    sum(g)[j] = sum_i W[i, j] (grad_preact gamma)[i]          sum(g * xhat)[j] = sum_i W[i, j] S[i, j]
    dW[i, j] = sum over sequences of S[i, j] + (grad_preact beta)[i]

S excludes beta, since a large beta would absorb `xhat` in rounding. The second kernel computes both matmuls
and writes both halves of grad_z. No other activation-sized tensor is written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..._runtime.hardware import Gpu
from ..._runtime.sizes import cdiv, round_up
from ..activations import activate
from ..launch import launch
from ..tiles import assume_aligned
from .block import Block, Heads, Tokens, get_block, get_grid, get_heads, wrap_norm, wrap_tokens
from .configs import Config
from .mainloop import assume_nonempty, run_mainloop
from .operands import Gate, GateGradients, Layer, Norm, Source
from .spatial_gate import compute_preact, zero_masked
from .subtiles import SUBTILE_M, get_subtile_bounds, make_accumulators, split_tile
from .tile import drop_norm_bias, get_token_mask, load_tile, normalize_tile, prefetch_tile, store_tile
from .weights import Weight, pad_weights

_WARPS_PER_SM = 8  # of the first kernel
_MIN_ITERS = 4  # per split of the channels; fewer would not fill the pipeline


@triton.jit
def _cast_once(tile: tl.tensor, DTYPE: tl.constexpr, always_true: tl.tensor) -> tl.tensor:
    """Cast an operand inside a branch that is always taken and emits no SASS.

    Otherwise Triton rematerialises the preceding arithmetic in each warp and layout that uses the operand.
    """
    tl.assume(always_true)
    if always_true:
        rounded = tile.to(DTYPE)
    else:
        rounded = (-tile).to(DTYPE)
    return rounded


@triton.jit
def _get_column(tile: tl.tensor, idx: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == idx, tile, 0.0), 1)


@triton.jit
def _accumulate_global(ptrs: tl.tensor, tile: tl.tensor, mask: tl.tensor, is_first: tl.tensor) -> None:
    """Registers hold one sequence's sums, so the total is kept in L2, where an atomic add does not stall.

    No other block writes these addresses, so the summation order is deterministic.
    """
    if is_first:
        tl.store(ptrs, tile, mask)
    else:
        tl.atomic_add(ptrs, tile, mask, sem="relaxed")


@triton.jit
def _load_norm_params(norm: Norm, block: Block) -> tl.tensor:
    """[channels, 16], with the columns gamma, beta and 1, so that one matmul computes three reductions."""
    column = tl.arange(0, 16)[None, :]
    gamma = tl.load(norm.weight + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
    tile = tl.where(column == 0, gamma[:, None], (column == 2).to(tl.float32))
    if len(norm) == 3:  # see `wrap_norm`
        beta = tl.load(norm.bias + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
        tile = tl.where(column == 1, beta[:, None], tile)
    return tile


@triton.jit(
    do_not_specialize=["b_splits", "n_splits", "batch", "seqlen"], do_not_specialize_on_alignment=["mask"]
)
def spatial_gate_sums_kernel(
    grad: Tokens,
    u: Tokens,
    v: Tokens,
    norm: Norm,
    mask: tl.tensor,
    weight: Weight,
    weight_partials: tl.tensor,  # [b_splits * n_splits, seqlen, PADDED_K], or None
    bias_partials: tl.tensor,  # [b_splits * n_splits, seqlen], or None
    row_sums: tl.tensor,  # [batch, n_splits * row tiles, 2, seqlen]
    heads: Heads,
    b_splits: tl.tensor,
    n_splits: tl.tensor,
    batch: tl.tensor,
    seqlen: tl.tensor,
    ACTIVATION: tl.constexpr,
    BOUNDS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A block owns BLOCK_M rows of S, for one of `b_splits` of the batch and `n_splits` of the channels."""
    dtype: tl.constexpr = u.base.dtype.element_ty
    PADDED_K: tl.constexpr = BOUNDS[len(BOUNDS) - 1]
    num_m_tiles = tl.cdiv(seqlen, BLOCK_M)
    pid_m, partial_idx = tl.program_id(0) % num_m_tiles, (tl.program_id(0) // num_m_tiles).to(tl.int64)
    n_split, b_split = partial_idx % n_splits, partial_idx // n_splits
    num_channels = assume_aligned(heads.head_dim, heads.align)
    num_n_tiles = tl.cdiv(num_channels, BLOCK_N)
    start = (num_n_tiles * n_split // n_splits).to(tl.int32)
    stop = (num_n_tiles * (n_split + 1) // n_splits).to(tl.int32)
    batch_start, batch_stop = batch * b_split // b_splits, batch * (b_split + 1) // b_splits
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)

    bias_acc = tl.zeros((BLOCK_M,), tl.float32)
    for sequence in tl.range(batch_start, batch_stop, disable_licm=True):
        batch_idx = tl.cast(sequence, tl.int64)
        unmasked = get_token_mask(mask, batch_idx, offs_m, seqlen)
        accs, param_acc = make_accumulators(BLOCK_M, BOUNDS), tl.zeros((BLOCK_M, 16), tl.float32)
        assume_nonempty(start, stop)
        for pid_n in range(start, stop):
            offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
            block = Block(batch_idx, 0, pid_m, offs_n, offs_n < num_channels, 0, 0)
            values = activate(load_tile(u, block, offs_m, unmasked), ACTIVATION, dtype)[0]
            grad_preact = tl.trans(load_tile(grad, block, offs_m, unmasked) * values)
            grad_preact = _cast_once(grad_preact, dtype, b_splits > 0)
            new_accs: tl.tuple = ()
            for idx in tl.static_range(len(accs)):
                offs_k = tl.arange(BOUNDS[idx], BOUNDS[idx + 1])
                v_tile = load_tile(v, block, offs_k, get_token_mask(mask, batch_idx, offs_k, seqlen))
                # A masked or out-of-bounds token has an rstd of zero.
                v_tile = activate(v_tile, ACTIVATION, dtype)[0]
                v_tile = normalize_tile(v_tile, drop_norm_bias(norm), block, offs_k, seqlen)
                new_accs += (tl.dot(grad_preact, _cast_once(v_tile, dtype, b_splits > 0), accs[idx]),)
            accs = new_accs
            param_acc = tl.dot(grad_preact, _load_norm_params(norm, block).to(dtype), param_acc)

        gamma_term, beta_term = _get_column(param_acc, 0), _get_column(param_acc, 1)
        bias_acc += _get_column(param_acc, 2)
        tl.debug_barrier()  # another thread may have stored what this one adds to
        out = row_sums + ((batch_idx * n_splits + n_split) * num_m_tiles + pid_m) * 2 * seqlen
        for idx in tl.static_range(len(accs)):
            subtiles = split_tile(accs[idx])  # unsplit, the weights and addresses would spill
            for sub in tl.static_range(len(subtiles)):
                offs_k = BOUNDS[idx] + sub * SUBTILE_M + tl.arange(0, subtiles[sub].shape[1])
                w = tl.load(weight.base + (offs_m[:, None] * weight.row_stride + offs_k[None, :]))
                w = w.to(tl.float32)
                tl.store(out + offs_k, tl.sum(w * gamma_term[:, None], 0), offs_k < seqlen)
                tl.store(out + seqlen + offs_k, tl.sum(w * subtiles[sub], 0), offs_k < seqlen)
                if weight_partials is not None:
                    ptrs = weight_partials + partial_idx * seqlen * PADDED_K
                    ptrs += offs_m[:, None] * PADDED_K + offs_k[None, :]
                    beta_tile, mask_k = beta_term[:, None], get_token_mask(mask, batch_idx, offs_k, seqlen)
                    tile = subtiles[sub] + zero_masked(beta_tile, mask, mask_k)
                    _accumulate_global(ptrs, tile, (offs_m < seqlen)[:, None], batch_idx == batch_start)
    if bias_partials is not None:
        tl.store(bias_partials + partial_idx * seqlen + offs_m, bias_acc, offs_m < seqlen)


@triton.jit
def _load_row_means(
    row_sums: tl.tensor,
    num_partials: tl.tensor,
    block: Block,
    seqlen: tl.tensor,
    num_channels: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """mean(g) and mean(g * xhat) for the block's tokens, as [1, SUBTILE_M] subtiles."""
    offs_m = block.pid_m * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    g_sum, g_xhat_sum = tl.zeros((1, BLOCK_M), tl.float32), tl.zeros((1, BLOCK_M), tl.float32)
    for partial_idx in tl.range(num_partials, num_stages=1):
        ptrs = row_sums + (block.batch_idx * num_partials + partial_idx) * 2 * seqlen + offs_m
        g_sum += tl.load(ptrs, offs_m < seqlen, other=0.0)
        g_xhat_sum += tl.load(ptrs + seqlen, offs_m < seqlen, other=0.0)
    return split_tile(g_sum / num_channels), split_tile(g_xhat_sum / num_channels)


@triton.jit(do_not_specialize=["num_partials", "seqlen"], do_not_specialize_on_alignment=["bias", "mask"])
def spatial_gate_input_grad_kernel(
    grad: Tokens,
    u: Tokens,
    v: Tokens,
    norm: Norm,
    mask: tl.tensor,
    weight: Weight,
    w_t: Weight,
    bias: tl.tensor,
    extra: Tokens,
    row_sums: tl.tensor,  # [batch, num_partials, 2, seqlen]
    grad_u: Tokens,
    grad_v: Tokens,
    grad_preact: Tokens,  # for `extra`, or None
    norm_partials: tl.tensor,  # [batch * row tiles, 2, channels], or None
    heads: Heads,
    num_partials: tl.tensor,
    seqlen: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A block owns one tile of each half of grad_z. Its second read of an input hits L2."""
    dtype: tl.constexpr = u.base.dtype.element_ty
    num_m_tiles = tl.cdiv(seqlen, BLOCK_M)
    block = get_block(num_m_tiles, heads, "full", BLOCK_N)
    prefetch_tile(u, block, heads, seqlen, BLOCK_M)
    prefetch_tile(grad, block, heads, seqlen, BLOCK_M)

    acc = run_mainloop(
        v, weight, block, seqlen, PRECISION, BLOCK_M, BLOCK_K, norm, mask, ACTIVATION, None, None, True
    )
    subtiles = split_tile(acc.to(dtype))  # cast as in PyTorch, which halves the registers
    for idx in tl.static_range(len(subtiles)):
        offs_m = block.pid_m * BLOCK_M + idx * SUBTILE_M + tl.arange(0, SUBTILE_M)
        preact, unmasked = compute_preact(
            subtiles[idx].to(tl.float32), bias, extra, mask, block, offs_m, seqlen
        )
        values, dact = activate(load_tile(u, block, offs_m, unmasked), ACTIVATION, dtype)
        g = load_tile(grad, block, offs_m, unmasked)
        store_tile(grad_u, block, offs_m, offs_m < seqlen, zero_masked(g * preact * dact, mask, unmasked))
        if grad_preact is not None:
            store_tile(grad_preact, block, offs_m, offs_m < seqlen, g * values)

    g_means, g_xhat_means = _load_row_means(row_sums, num_partials, block, seqlen, heads.head_dim, BLOCK_M)
    acc = run_mainloop(
        u, w_t, block, seqlen, PRECISION, BLOCK_M, BLOCK_K, None, mask, ACTIVATION, None, grad, True
    )
    subtiles = split_tile(acc.to(dtype))
    gamma = tl.load(norm.weight + block.offs_n, block.mask_n, other=0.0).to(tl.float32)
    gamma_acc = tl.zeros((BLOCK_N, SUBTILE_M), tl.float32)
    beta_acc = tl.zeros((BLOCK_N, SUBTILE_M), tl.float32)
    for idx in tl.static_range(len(subtiles)):
        offs_m = block.pid_m * BLOCK_M + idx * SUBTILE_M + tl.arange(0, SUBTILE_M)
        mask_m, unmasked = offs_m < seqlen, get_token_mask(mask, block.batch_idx, offs_m, seqlen)
        stats = norm.stats + 2 * (block.batch_idx * seqlen + offs_m)
        mean = tl.load(stats, mask_m, other=0.0)[None, :]
        rstd = tl.load(stats + 1, mask_m, other=0.0)[None, :]
        values, dact = activate(load_tile(v, block, offs_m, unmasked), ACTIVATION, dtype)
        xhat, g = (values - mean) * rstd, zero_masked(subtiles[idx].to(tl.float32), mask, unmasked)
        grad_xhat = g * gamma[:, None] - g_means[idx] - xhat * g_xhat_means[idx]
        store_tile(grad_v, block, offs_m, mask_m, zero_masked(grad_xhat * rstd * dact, mask, unmasked))
        gamma_acc += g * xhat
        beta_acc += g
    if norm_partials is not None:
        partial_idx = block.batch_idx * num_m_tiles + block.pid_m
        out = norm_partials + partial_idx * 2 * heads.head_dim + block.offs_n
        tl.store(out, tl.sum(gamma_acc, 1), block.mask_n)
        tl.store(out + heads.head_dim, tl.sum(beta_acc, 1), block.mask_n)


def launch_backward(
    configs: tuple[Config, Config],
    gpu: Gpu,
    grad: Tensor,
    source: Source,
    layer: Layer,
    gate: Gate,
    grad_z: Tensor,
    needs_grad: NeedsGrad,
) -> GateGradients:
    """Write `grad_z`. Requires one head and a norm."""
    (sums_config, input_config), (batch, seqlen, num_channels) = configs, grad.shape
    num_m_tiles, bounds = cdiv(seqlen, sums_config.block_m), get_subtile_bounds(seqlen)
    max_splits = max(gpu.num_sms * _WARPS_PER_SM // sums_config.num_warps // num_m_tiles, 1)
    b_splits = cdiv(batch, cdiv(batch, max_splits))  # the fewest with the same maximum split size
    n_splits = max(min(max_splits // b_splits, num_channels // (_MIN_ITERS * sums_config.block_n)), 1)

    def allocate(is_needed: bool, *shape: int) -> Tensor | None:
        return grad.new_empty(shape, dtype=torch.float32) if is_needed else None

    tile = max(sums_config.block_m, input_config.block_m), round_up(bounds[-1].value, input_config.block_k)
    weight, w_t = pad_weights((layer, *tile), (layer.transpose(), *tile))
    weight_partials = allocate("weight" in needs_grad, b_splits * n_splits, 1, seqlen, bounds[-1].value)
    bias_partials = allocate("bias" in needs_grad, b_splits * n_splits, 1, seqlen)
    shared_args = {
        "grad": wrap_tokens(grad),
        "u": wrap_tokens(gate.u),
        "v": wrap_tokens(source.x),
        "norm": wrap_norm(source.norm),
        "mask": gate.mask,
        "weight": weight,
        "row_sums": allocate(True, batch, n_splits * num_m_tiles, 2, seqlen),
        "heads": get_heads(grad, layer),
        "seqlen": seqlen,
        "ACTIVATION": gate.input_activation,
    }
    launch(
        spatial_gate_sums_kernel,
        (b_splits * n_splits * num_m_tiles,),
        grad.device,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        b_splits=b_splits,
        n_splits=n_splits,
        batch=batch,
        BOUNDS=bounds,
        **shared_args,
        **sums_config.get_kernel_args(grad.dtype),
    )

    grad_preact = grad.new_empty(grad.shape) if "extra" in needs_grad else None
    needs_norm_grad = "norm_weight" in needs_grad or "norm_bias" in needs_grad
    norm_partials = allocate(needs_norm_grad, batch * cdiv(seqlen, input_config.block_m), 2, num_channels)
    launch(
        spatial_gate_input_grad_kernel,
        get_grid(grad, layer, input_config),
        grad.device,
        w_t=w_t,
        bias=layer.bias,
        extra=wrap_tokens(gate.extra),
        grad_u=wrap_tokens(grad_z[..., :num_channels]),
        grad_v=wrap_tokens(grad_z[..., num_channels:]),
        grad_preact=wrap_tokens(grad_preact),
        norm_partials=norm_partials,
        num_partials=n_splits * num_m_tiles,
        **shared_args,
        **input_config.get_kernel_args(grad.dtype),
    )
    grad_weight = None if weight_partials is None else weight_partials[..., :seqlen]
    return GateGradients(grad_preact, grad_weight, bias_partials, norm_partials)
