"""MLP-Mixer's token-mixing MLP:  y = [x +] W2 dropout(act(W1 norm(x) + b1)) + b2.

In forward, a block owns all tokens of BLOCK_N channels of one sequence. It loops over the hidden units as
FlashAttention loops over keys, so the hidden layer stays in registers. Forward saves only x and the norm's
statistics, and backward recomputes the hidden layer.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.dropout import get_dropout_kernel_args
from ..activations import activate
from ..launch import launch
from .block import Heads, Tokens, get_block, get_grid, get_heads, wrap_norm, wrap_tokens
from .configs import Config
from .mainloop import assume_nonempty, run_mainloop
from .matmul import make_dropout_mask
from .operands import MLP, Norm, Source
from .subtiles import SUBTILE_M, get_subtile_bounds, make_accumulators, split_tile
from .tile import add_bias, load_tile, normalize_tile, store_tile
from .weights import Weight, pad_weights, prepare_weights


@triton.jit(do_not_specialize=["drop_threshold"])
def token_mlp_kernel(
    x: Tokens,
    norm: Norm,
    w1: Weight,
    b1: tl.tensor,
    w2: Weight,
    b2: tl.tensor,
    y: Tokens,
    heads: Heads,
    seqlen_in: tl.tensor,
    hidden_size: tl.tensor,
    seqlen_out: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    IN_BOUNDS: tl.constexpr,
    OUT_BOUNDS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The input and output tokens are held in subtiles: see `get_subtile_bounds`."""
    dtype: tl.constexpr = w1.base.dtype.element_ty
    block = get_block(1, heads, "full", BLOCK_N)
    x_subtiles: tl.tuple = ()
    for idx in tl.static_range(len(IN_BOUNDS) - 1):
        offs_in = tl.arange(IN_BOUNDS[idx], IN_BOUNDS[idx + 1])
        # Past the last token this is the norm's bias, which multiplies W1's zero padding.
        subtile = load_tile(x, block, offs_in, offs_in < seqlen_in)
        x_subtiles += (normalize_tile(subtile, norm, block, offs_in, seqlen_in).to(dtype),)
    accs = make_accumulators(BLOCK_N, OUT_BOUNDS)

    w1_head = w1.base + block.head_idx * w1.head_stride
    w2_head = w2.base + block.head_idx * w2.head_stride
    assume_nonempty(0, hidden_size)
    for off_m in range(0, hidden_size, BLOCK_M):
        offs_m = off_m + tl.arange(0, BLOCK_M)
        preact = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for idx in tl.static_range(len(IN_BOUNDS) - 1):
            offs_k = tl.arange(IN_BOUNDS[idx], IN_BOUNDS[idx + 1])
            w = tl.load(w1_head + offs_m[None, :] * w1.row_stride + offs_k[:, None])
            preact = tl.dot(x_subtiles[idx], w, preact, input_precision=PRECISION)
        postact = activate(add_bias(preact, b1, block, offs_m, hidden_size), ACTIVATION, dtype)[0]
        if seed is not None:
            keep_mask = make_dropout_mask(seed, drop_threshold, block, offs_m, hidden_size)
            postact = tl.where(keep_mask, postact * keep_scale, 0.0)
        postact = postact.to(dtype)
        new_accs: tl.tuple = ()
        for idx in tl.static_range(len(OUT_BOUNDS) - 1):
            offs_out = tl.arange(OUT_BOUNDS[idx], OUT_BOUNDS[idx + 1])
            w = tl.load(w2_head + offs_out[None, :] * w2.row_stride + offs_m[:, None])
            new_accs += (tl.dot(postact, w, accs[idx], input_precision=PRECISION),)
        accs = new_accs

    for idx in tl.static_range(len(OUT_BOUNDS) - 1):
        offs_out = tl.arange(OUT_BOUNDS[idx], OUT_BOUNDS[idx + 1])
        tile = add_bias(accs[idx], b2, block, offs_out, seqlen_out)
        if RESIDUAL:
            tile += load_tile(x, block, offs_out, offs_out < seqlen_out)
        store_tile(y, block, offs_out, offs_out < seqlen_out, tile)


@triton.jit(do_not_specialize=["drop_threshold"])
def token_mlp_hidden_backward_kernel(
    grad: Tokens,
    x: Tokens,
    w1: Weight,
    b1: tl.tensor,
    w2_t: Weight,
    grad_preact: Tokens,
    postact: Tokens,
    heads: Heads,
    seqlen_in: tl.tensor,
    hidden_size: tl.tensor,
    seqlen_out: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """preact = W1 x + b1;  postact = dropout(act(preact));  grad_preact = dropout(W2^T grad) * dact."""
    dtype: tl.constexpr = x.base.dtype.element_ty
    block = get_block(tl.cdiv(hidden_size, BLOCK_M), heads, "full", BLOCK_N)
    grads = split_tile(run_mainloop(grad, w2_t, block, seqlen_out, PRECISION, BLOCK_M, BLOCK_K))
    accs = split_tile(run_mainloop(x, w1, block, seqlen_in, PRECISION, BLOCK_M, BLOCK_K))

    for idx in tl.static_range(len(accs)):
        offs_m = block.pid_m * BLOCK_M + idx * SUBTILE_M + tl.arange(0, SUBTILE_M)
        values, dact = activate(add_bias(accs[idx], b1, block, offs_m, hidden_size), ACTIVATION, dtype)
        if seed is not None:
            keep_mask = make_dropout_mask(seed, drop_threshold, block, offs_m, hidden_size)
            values = tl.where(keep_mask, values * keep_scale, 0.0)
            dact = tl.where(keep_mask, dact * keep_scale, 0.0)
        if postact is not None:
            store_tile(postact, block, offs_m, offs_m < hidden_size, values)
        store_tile(grad_preact, block, offs_m, offs_m < hidden_size, grads[idx] * dact)


def launch_mlp_forward(config: Config, source: Source, mlp: MLP, y: Tensor, residual: bool) -> None:
    """Write `y`. The norm's statistics must already be computed."""
    fc1, fc2, activation, dropout = mlp
    in_bounds, out_bounds = get_subtile_bounds(fc1.seqlen_in), get_subtile_bounds(fc2.seqlen_out)
    w1, w2 = pad_weights(
        (fc1, config.block_m, in_bounds[-1].value), (fc2, out_bounds[-1].value, config.block_m)
    )
    launch(
        token_mlp_kernel,
        get_grid(y, fc1, config, num_m_tiles=1),
        y.device,
        x=wrap_tokens(source.x),
        norm=wrap_norm(source.norm),
        w1=w1,
        b1=fc1.bias,
        w2=w2,
        b2=fc2.bias,
        y=wrap_tokens(y),
        heads=get_heads(y, fc1),
        seqlen_in=fc1.seqlen_in,
        hidden_size=fc1.seqlen_out,
        seqlen_out=fc2.seqlen_out,
        **get_dropout_kernel_args(dropout),
        ACTIVATION=activation,
        RESIDUAL=residual,
        IN_BOUNDS=in_bounds,
        OUT_BOUNDS=out_bounds,
        **config.get_kernel_args(fc1.weight.dtype),
    )


def launch_hidden_backward(
    config: Config, grad: Tensor, x: Tensor, mlp: MLP, grad_preact: Tensor, postact: Tensor | None
) -> None:
    """Write `grad_preact` and, unless it is None, `postact`. `x` is already normalised."""
    fc1, fc2, activation, dropout = mlp
    w1, w2_t = prepare_weights(config, fc1, fc2.transpose())
    launch(
        token_mlp_hidden_backward_kernel,
        get_grid(x, fc1, config),
        x.device,
        grad=wrap_tokens(grad),
        x=wrap_tokens(x),
        w1=w1,
        b1=fc1.bias,
        w2_t=w2_t,
        grad_preact=wrap_tokens(grad_preact),
        postact=wrap_tokens(postact),
        heads=get_heads(x, fc1),
        seqlen_in=fc1.seqlen_in,
        hidden_size=fc1.seqlen_out,
        seqlen_out=fc2.seqlen_out,
        **get_dropout_kernel_args(dropout),
        ACTIVATION=activation,
        **config.get_kernel_args(x.dtype),
    )
