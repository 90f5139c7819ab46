"""A matmul along the token axis, with the epilogue of an MLP layer:

    y = dropout(act(W x + bias)) + residual

`x` is [batch, seqlen_in, channels] and `y` is [batch, seqlen_out, channels]. A block owns one tile of `y`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._ops.common.dropout import Dropout, get_dropout_kernel_args
from ..activations import activate
from ..dropout import make_keep_mask
from ..launch import launch
from .block import Block, Heads, Tokens, get_block, get_grid, get_heads, wrap_tokens
from .configs import Config
from .mainloop import run_mainloop
from .operands import Layer
from .tile import add_bias, load_tile, store_tile
from .weights import Weight, prepare_weights

_NO_DROPOUT = Dropout()


@triton.jit
def make_dropout_mask(
    seed: tl.tensor, drop_threshold: tl.tensor, block: Block, offs_m: tl.tensor, seqlen: tl.tensor
) -> tl.tensor:
    """The keep mask of a tile of a [batch, seqlen, channels] tensor."""
    rows = block.batch_idx * seqlen + offs_m
    return make_keep_mask(seed, rows[None, :], block.offs_n[:, None], drop_threshold)


@triton.jit(
    do_not_specialize=["seqlen_in", "seqlen_out", "drop_threshold"], do_not_specialize_on_alignment=["bias"]
)
def token_matmul_kernel(
    x: Tokens,
    weight: Weight,
    bias: tl.tensor,
    residual: Tokens,
    y: Tokens,
    heads: Heads,
    seqlen_in: tl.tensor,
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
    block = get_block(tl.cdiv(seqlen_out, BLOCK_M), heads, weight.triangle, BLOCK_N)
    offs_m = block.pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    tile = run_mainloop(x, weight, block, seqlen_in, PRECISION, BLOCK_M, BLOCK_K)
    tile = activate(add_bias(tile, bias, block, offs_m, seqlen_out), ACTIVATION, y.base.dtype.element_ty)[0]
    if seed is not None:
        keep_mask = make_dropout_mask(seed, drop_threshold, block, offs_m, seqlen_out)
        tile = tl.where(keep_mask, tile * keep_scale, 0.0)
    if residual is not None:
        tile += load_tile(residual, block, offs_m, offs_m < seqlen_out)
    store_tile(y, block, offs_m, offs_m < seqlen_out, tile)


def launch_matmul(
    config: Config,
    x: Tensor,
    layer: Layer,
    y: Tensor,
    activation: str = "identity",
    dropout: Dropout = _NO_DROPOUT,
    residual: Tensor | None = None,
) -> None:
    launch(
        token_matmul_kernel,
        get_grid(x, layer, config),
        x.device,
        x=wrap_tokens(x),
        weight=prepare_weights(config, layer)[0],
        bias=layer.bias,
        residual=wrap_tokens(residual),
        y=wrap_tokens(y),
        heads=get_heads(x, layer),
        seqlen_in=layer.seqlen_in,
        seqlen_out=layer.seqlen_out,
        **get_dropout_kernel_args(dropout),
        ACTIVATION=activation,
        **config.get_kernel_args(x.dtype),
    )
