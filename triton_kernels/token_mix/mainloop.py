"""The main loop of  y[b, m, n] = sum_k W[head(n), m, k] * x[b, k, n].

M indexes output tokens, K input tokens and N channels. A block owns a BLOCK_M x BLOCK_N tile of one head of
one sequence. Tiles are held as [channels, tokens], so the matmul is x^T W^T. That moves no data, since tensor
cores read either layout. It makes x the left operand, the only one that `wgmma` reads from registers, so one
matmul's result can feed the next without passing through shared memory.
"""

import triton
import triton.language as tl

from ..activations import activate
from ..tiles import assume_aligned
from .block import Block, Tokens, get_token_ptrs
from .tile import get_token_mask, load_tile, normalize_tile, store_tile
from .weights import Weight, get_row_offsets

_IDENTITY = tl.constexpr("identity")  # Triton 3.6 rejects a bare string as a default
_FALSE = tl.constexpr(False)


@triton.jit
def assume_nonempty(start: tl.tensor, stop: tl.tensor) -> None:
    """If a loop may have no iterations, ptxas may serialise its `wgmma` instructions."""
    tl.assume(start < stop)


@triton.jit
def run_mainloop(
    x: Tokens,
    weight: Weight,
    block: Block,
    seqlen_in: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    norm: tl.tuple = None,  # a Norm
    mask: tl.tensor = None,
    ACTIVATION: tl.constexpr = _IDENTITY,
    operand_out: tl.tuple = None,  # Tokens
    factor: tl.tuple = None,  # Tokens
    WEIGHT_LEFT: tl.constexpr = _FALSE,
) -> tl.tensor:
    """The block's float32 [channels, BLOCK_M] tile of  W mask(factor * norm(activation(x))).

    For a square W, the block can also store its BLOCK_M tokens of the right operand in `operand_out`.
    With WEIGHT_LEFT, a computed operand passes through shared memory: see `WGMMA_ARCHS`.
    """
    off_m = block.pid_m * BLOCK_M
    start = 0
    stop = seqlen_in
    if weight.triangle == "lower":
        stop = tl.minimum(seqlen_in, off_m + BLOCK_M)
    if weight.triangle == "upper":
        start = off_m // BLOCK_K * BLOCK_K

    rm = tl.arange(0, BLOCK_M)
    rk = tl.arange(0, BLOCK_K)
    x_ptrs = get_token_ptrs(x, block.batch_idx, (start + rk)[None, :]) + block.offs_n[:, None]
    w_ptrs = (
        weight.base
        + (assume_aligned(weight.offset, 8) + block.head_idx * weight.head_stride)
        + get_row_offsets(weight, off_m + rm)[None, :]
        + (start + rk).to(tl.int64)[:, None] * weight.column_stride
    )

    if WEIGHT_LEFT:
        acc = tl.zeros((BLOCK_M, block.offs_n.shape[0]), tl.float32)
    else:
        acc = tl.zeros((block.offs_n.shape[0], BLOCK_M), tl.float32)
    assume_nonempty(start, stop)
    for off_k in range(start, stop, BLOCK_K):
        offs_k = off_k + rk
        tile = tl.load(x_ptrs, block.mask_n[:, None] & (offs_k < seqlen_in)[None, :], other=0.0)
        w = _load_weight(w_ptrs, weight, (off_m + rm)[None, :], offs_k[:, None])
        if norm is not None or mask is not None or factor is not None or ACTIVATION != "identity":
            values = activate(tile.to(tl.float32), ACTIVATION, w.dtype)[0]
            values = normalize_tile(values, norm, block, offs_k, seqlen_in)
            if factor is not None:
                values *= load_tile(factor, block, offs_k, offs_k < seqlen_in)
            if mask is not None or weight.band_rows:  # a dense weight is zero past the last token
                unmasked = get_token_mask(mask, block.batch_idx, offs_k, seqlen_in)
                values = tl.where(unmasked[None, :], values, 0.0)
            tile = values.to(w.dtype)
        if operand_out is not None:
            mask_k = (off_k // BLOCK_M == block.pid_m) & (offs_k < seqlen_in)
            store_tile(operand_out, block, offs_k, mask_k, tile)
        if WEIGHT_LEFT:
            acc = tl.dot(tl.trans(w), tl.trans(tile), acc, input_precision=PRECISION)
        else:
            acc = tl.dot(tile, w, acc, input_precision=PRECISION)
        x_ptrs += BLOCK_K * tl.cast(assume_aligned(x.token_stride, x.align), tl.int64)
        w_ptrs += BLOCK_K * tl.cast(weight.column_stride, tl.int64)
    if WEIGHT_LEFT:
        acc = tl.trans(acc)
    return acc


@triton.jit
def _load_weight(ptrs: tl.tensor, weight: Weight, offs_m: tl.tensor, offs_k: tl.tensor) -> tl.tensor:
    if weight.num_rows is None:
        w = tl.load(ptrs)
    else:
        w = tl.load(ptrs, (offs_m < weight.num_rows) & (offs_k < weight.num_columns), other=0.0)
        # A `where` after the load, instead of a load mask, keeps the load vectorised.
        if weight.triangle == "lower":
            w = tl.where(offs_k <= offs_m, w, tl.zeros_like(w))
        if weight.triangle == "upper":
            w = tl.where(offs_k >= offs_m, w, tl.zeros_like(w))
    return w
