"""Forward and backward of LayerNorm over channels, between an activation and a mask:

    normalized = mask((act(x) - mean) * rstd * weight + bias)

A block owns BLOCK_M tokens. It holds a chunk of each row as up to three subtiles of BLOCK_N channels, so that
the common widths 768 and 1536 leave no lane idle. Only rows longer than 6144 have several chunks. Without a
norm, the kernels apply only the activation and the mask.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.hardware import Gpu
from ..._runtime.sizes import cdiv
from ..activations import activate
from ..launch import get_alignment, launch
from ..tiles import assume_aligned
from .block import Tokens, get_token_ptrs, wrap_norm, wrap_tokens
from .operands import Norm, Source
from .tile import get_token_mask

_MAX_SUBTILES = 3
_BLOCK_N_CHOICES = (128, 256, 512, 1024, 2048)
_ELEMENTS_PER_WARP = 256  # of a subtile: 16 bytes per thread
_WARPS_PER_SM = 8  # resident at any register count of backward
_PREFETCH_BYTES = 48 << 10  # shared memory per block of backward


class Rows(NamedTuple):
    """The tokens of a block."""

    batch_idx: Any
    offs_m: Any
    mask_m: Any
    unmasked: Any  # in bounds and not masked
    flat_idx: Any  # flat index into [batch, seqlen]
    N: Any


@triton.jit
def _get_rows(
    tile_id: tl.tensor, mask: tl.tensor, seqlen: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr
) -> Rows:
    tiles_per_sequence = tl.cdiv(seqlen, BLOCK_M)
    batch_idx = (tile_id // tiles_per_sequence).to(tl.int64)
    offs_m = tile_id % tiles_per_sequence * BLOCK_M + tl.arange(0, BLOCK_M)
    unmasked = get_token_mask(mask, batch_idx, offs_m, seqlen)
    return Rows(batch_idx, offs_m, offs_m < seqlen, unmasked, batch_idx * seqlen + offs_m, N)


@triton.jit
def _get_column_offsets(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Broadcast to the tile's shape: parameters loaded as one row would pass through shared memory."""
    return tl.broadcast_to(tl.arange(0, BLOCK_N)[None, :], (BLOCK_M, BLOCK_N))


@triton.jit
def _load_rows(x: Tokens, rows: Rows, offs_n: tl.tensor) -> tl.tensor:
    """Masked rows are not read, so their values cannot affect the result."""
    ptrs = get_token_ptrs(x, rows.batch_idx, rows.offs_m)[:, None] + offs_n
    return tl.load(ptrs, rows.unmasked[:, None] & (offs_n < rows.N), other=0.0).to(tl.float32)


@triton.jit
def _store_rows(y: Tokens, rows: Rows, offs_n: tl.tensor, values: tl.tensor) -> None:
    ptrs = get_token_ptrs(y, rows.batch_idx, rows.offs_m)[:, None] + offs_n
    tl.store(ptrs, values.to(y.base.dtype.element_ty), rows.mask_m[:, None] & (offs_n < rows.N))


@triton.jit
def _load_pair(pairs: tl.tensor, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    ptrs = pairs + 2 * rows.flat_idx
    return tl.load(ptrs, rows.mask_m, other=0.0), tl.load(ptrs + 1, rows.mask_m, other=0.0)


@triton.jit
def _load_parameter(vector: tl.tensor, offs_n: tl.tensor, N: tl.tensor) -> tl.tensor:
    return tl.load(vector + offs_n, offs_n < N, other=0.0).to(tl.float32)


@triton.jit
def _load_activated(
    x: Tokens, rows: Rows, offs_n: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return activate(_load_rows(x, rows, offs_n), ACTIVATION, x.base.dtype.element_ty)


@triton.jit
def _store_normalized(
    y: Tokens, rows: Rows, offs_n: tl.tensor, values: tl.tensor, norm: Norm, stats: tl.tuple
) -> None:
    if norm is not None:
        values = (values - stats[0][:, None]) * stats[1][:, None]
        values *= _load_parameter(norm.weight, offs_n, rows.N)
        if len(norm) == 3:  # see `wrap_norm`
            values += _load_parameter(norm.bias, offs_n, rows.N)
    _store_rows(y, rows, offs_n, tl.where(rows.unmasked[:, None], values, 0.0))


@triton.jit(do_not_specialize=["seqlen"], do_not_specialize_on_alignment=["mask"])
def token_norm_kernel(
    x: Tokens,
    normalized: Tokens,  # None to compute only the statistics
    norm: Norm,
    mask: tl.tensor,
    eps: tl.tensor,  # None to load the statistics instead of computing them
    seqlen: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    ALIGN: tl.constexpr,
    NUM_SUBTILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    N = assume_aligned(N, ALIGN)
    rows = _get_rows(tl.program_id(0), mask, seqlen, N, BLOCK_M)
    offs_n = _get_column_offsets(BLOCK_M, BLOCK_N)
    cached_tiles: tl.tuple = ()
    for idx in tl.static_range(NUM_SUBTILES):
        cached_tiles += (_load_activated(x, rows, idx * BLOCK_N + offs_n, ACTIVATION)[0],)

    stats: tl.tuple = ()
    if norm is not None and eps is None:
        stats = _load_pair(norm.stats, rows)
    if norm is not None and eps is not None:
        # Shift by the first subtile's mean: unshifted moments cancel catastrophically if the mean is large.
        shift = tl.sum(tl.where(offs_n < N, cached_tiles[0], 0.0), 1) / tl.minimum(N, BLOCK_N)
        delta_sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        square_sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for idx in tl.static_range(NUM_SUBTILES):
            delta = tl.where(idx * BLOCK_N + offs_n < N, cached_tiles[idx] - shift[:, None], 0.0)
            delta_sums += delta
            square_sums += delta * delta
        if IS_CHUNKED:
            for start in range(NUM_SUBTILES * BLOCK_N, N, BLOCK_N):
                values = _load_activated(x, rows, start + offs_n, ACTIVATION)[0]
                delta = tl.where(start + offs_n < N, values - shift[:, None], 0.0)
                delta_sums += delta
                square_sums += delta * delta
        mean_delta = tl.sum(delta_sums, 1) / N
        variance = tl.sum(square_sums, 1) / N - mean_delta * mean_delta
        rstd = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
        stats = (tl.where(rows.unmasked, shift + mean_delta, 0.0), tl.where(rows.unmasked, rstd, 0.0))
        tl.store(norm.stats + 2 * rows.flat_idx, stats[0], rows.mask_m)
        tl.store(norm.stats + 2 * rows.flat_idx + 1, stats[1], rows.mask_m)

    if normalized is not None:
        for idx in tl.static_range(NUM_SUBTILES):
            _store_normalized(normalized, rows, idx * BLOCK_N + offs_n, cached_tiles[idx], norm, stats)
        if IS_CHUNKED:
            for start in range(NUM_SUBTILES * BLOCK_N, N, BLOCK_N):
                values = _load_activated(x, rows, start + offs_n, ACTIVATION)[0]
                _store_normalized(normalized, rows, start + offs_n, values, norm, stats)


@triton.jit(do_not_specialize=["num_tiles", "seqlen"], do_not_specialize_on_alignment=["mask"])
def token_norm_backward_kernel(
    grad: Tokens,
    x: Tokens,
    grad_x: Tokens,
    residual: Tokens,
    norm: Norm,
    mask: tl.tensor,
    norm_partials: tl.tensor,  # [num_workers, 2, N], or None
    residual_partials: tl.tensor,  # [batch, num_chunks, seqlen], summed over channels; or None
    row_sums: tl.tensor,
    num_tiles: tl.tensor,
    seqlen: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROW_SUMS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ALIGN: tl.constexpr,
    NUM_SUBTILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With xhat = (act(x) - mean) * rstd and g = grad * weight:

        grad_x = act'(x) * rstd * (g - mean(g) - xhat * mean(g * xhat)) + residual

    Persistent workers stride over the tiles, and each writes one partial of the parameter gradients. ROW_SUMS
    is "local" if a row is one chunk. Otherwise one launch must "write" each chunk's sums for the two means,
    and a second one "read" their totals.
    """
    N = assume_aligned(N, ALIGN)
    num_chunks = tl.cdiv(N, NUM_SUBTILES * BLOCK_N)
    chunk = tl.program_id(0) % num_chunks
    worker = tl.program_id(0) // num_chunks
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    offs_n: tl.tuple = ()
    weights: tl.tuple = ()
    weight_accs: tl.tuple = ()
    bias_accs: tl.tuple = ()
    for idx in tl.static_range(NUM_SUBTILES):
        offs_n += ((chunk * NUM_SUBTILES + idx) * BLOCK_N + _get_column_offsets(BLOCK_M, BLOCK_N),)
        weight_accs += (zeros,)
        bias_accs += (zeros,)
        if norm is not None:
            weights += (_load_parameter(norm.weight, offs_n[idx], N),)

    for tile_id in tl.range(worker, num_tiles, tl.num_programs(0) // num_chunks, num_stages=NUM_STAGES):
        rows = _get_rows(tile_id, mask, seqlen, N, BLOCK_M)
        if norm is not None:
            mean, rstd = _load_pair(norm.stats, rows)
        g_sum, g_xhat_sum = zeros, zeros
        cached_tiles: tl.tuple = ()
        new_weight_accs: tl.tuple = ()
        new_bias_accs: tl.tuple = ()
        for idx in tl.static_range(NUM_SUBTILES):
            g = _load_rows(grad, rows, offs_n[idx])
            xhat, dact = _load_activated(x, rows, offs_n[idx], ACTIVATION)
            if norm is not None:
                xhat = (xhat - mean[:, None]) * rstd[:, None]
                new_weight_accs += (weight_accs[idx] + g * xhat,)
                new_bias_accs += (bias_accs[idx] + g,)
                g *= weights[idx]
                g_sum += g
                g_xhat_sum += g * xhat
            cached_tiles += ((g, xhat, dact),)

        if norm is not None:
            weight_accs, bias_accs = new_weight_accs, new_bias_accs
            if ROW_SUMS == "read":
                g_sum, g_xhat_sum = _load_pair(row_sums, rows)
            else:
                g_sum, g_xhat_sum = tl.sum(g_sum, 1), tl.sum(g_xhat_sum, 1)
            if ROW_SUMS == "write":
                tl.store(row_sums + 2 * (rows.flat_idx * num_chunks + chunk), g_sum, rows.mask_m)
                tl.store(row_sums + 2 * (rows.flat_idx * num_chunks + chunk) + 1, g_xhat_sum, rows.mask_m)

        if grad_x is not None:
            residual_sum = zeros
            for idx in tl.static_range(NUM_SUBTILES):
                g, xhat, dact = cached_tiles[idx]
                if norm is not None:
                    g = rstd[:, None] * (g - (g_sum / N)[:, None] - xhat * (g_xhat_sum / N)[:, None])
                g *= dact
                if residual is not None:
                    residual_tile = _load_rows(residual, rows, offs_n[idx])
                    g += residual_tile
                    residual_sum += residual_tile
                _store_rows(grad_x, rows, offs_n[idx], g)
            if residual_partials is not None:
                out = residual_partials + (rows.batch_idx * num_chunks + chunk) * seqlen + rows.offs_m
                tl.store(out, tl.sum(residual_sum, 1), rows.mask_m)

    if norm_partials is not None:
        for idx in tl.static_range(NUM_SUBTILES):
            columns = (chunk * NUM_SUBTILES + idx) * BLOCK_N + tl.arange(0, BLOCK_N)
            ptrs = norm_partials + worker.to(tl.int64) * 2 * N + columns
            tl.store(ptrs, tl.sum(weight_accs[idx], 0), columns < N)
            tl.store(ptrs + N, tl.sum(bias_accs[idx], 0), columns < N)


def _get_kernel_args(source: Source) -> tuple[int, int, dict[str, Any]]:
    """Return `num_tiles`, `num_chunks`, and the arguments that both kernels take."""
    batch, seqlen, N = source.x.shape
    block_n = next((size for size in _BLOCK_N_CHOICES if _MAX_SUBTILES * size >= N), _BLOCK_N_CHOICES[-1])
    num_subtiles = min(cdiv(N, block_n), _MAX_SUBTILES)
    num_warps = max(block_n // _ELEMENTS_PER_WARP, 4)
    block_m = num_warps * _ELEMENTS_PER_WARP // block_n
    kernel_args = {
        "x": wrap_tokens(source.x),
        "norm": wrap_norm(source.norm),
        "mask": source.mask,
        "seqlen": seqlen,
        "N": N,
        "ACTIVATION": source.activation,
        "ALIGN": get_alignment(N),
        "NUM_SUBTILES": num_subtiles,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": num_warps,
    }
    return batch * cdiv(seqlen, block_m), cdiv(N, num_subtiles * block_n), kernel_args


def launch_forward(source: Source, normalized: Tensor | None, eps: float | None) -> None:
    """Write the norm's statistics if `eps` is given, and `normalized` unless it is None."""
    num_tiles, num_chunks, kernel_args = _get_kernel_args(source)
    kernel_args |= {"normalized": wrap_tokens(normalized), "eps": eps, "IS_CHUNKED": num_chunks > 1}
    launch(token_norm_kernel, (num_tiles,), source.x.device, **kernel_args)


def launch_backward(
    gpu: Gpu,
    grad: Tensor,
    source: Source,
    grad_x: Tensor | None,
    residual: Tensor | None,
    needs_norm_grad: bool,
    sum_residual: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Write `grad_x`. Return the partials of the norm's gradients and of the residual's per-token sum."""
    batch, seqlen, N = grad.shape
    num_tiles, num_chunks, kernel_args = _get_kernel_args(source)
    num_warps = kernel_args["num_warps"]
    num_workers = min(num_tiles, cdiv(gpu.num_sms * _WARPS_PER_SM // num_warps, num_chunks))
    itemsize = sum(tensor.itemsize for tensor in (grad, source.x, residual) if tensor is not None)
    tile_bytes = itemsize * kernel_args["NUM_SUBTILES"] * num_warps * _ELEMENTS_PER_WARP
    run = partial(
        launch,
        token_norm_backward_kernel,
        (num_workers * num_chunks,),
        grad.device,
        grad=wrap_tokens(grad),
        num_tiles=num_tiles,
        NUM_STAGES=1 + min(_PREFETCH_BYTES // tile_bytes, 4),
        **kernel_args,
    )

    row_sums = None
    if num_chunks > 1 and source.norm is not None and grad_x is not None:
        per_chunk = grad.new_empty((batch * seqlen, num_chunks, 2), dtype=torch.float32)
        unused = dict.fromkeys(("grad_x", "residual", "norm_partials", "residual_partials"))
        run(**unused, row_sums=per_chunk, ROW_SUMS="write")
        row_sums = per_chunk.sum(1)
    norm_partials = grad.new_empty((num_workers, 2, N), dtype=torch.float32) if needs_norm_grad else None
    shape = batch * num_chunks, 1, seqlen
    residual_partials = grad.new_empty(shape, dtype=torch.float32) if sum_residual else None
    run(
        grad_x=wrap_tokens(grad_x),
        residual=wrap_tokens(residual),
        norm_partials=norm_partials,
        residual_partials=residual_partials,
        row_sums=row_sums,
        ROW_SUMS="local" if row_sums is None else "read",
    )
    return norm_partials, residual_partials
