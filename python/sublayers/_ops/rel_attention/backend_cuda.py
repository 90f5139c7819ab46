"""Launches the kernels of csrc/rel_attention/. All scratch is linear in the lengths."""

from functools import partial

import torch
from torch import Tensor

from ..._runtime.dispatch.candidates import Candidate, Priority, UnsupportedProblemError
from ..._runtime.hardware import Gpu, get_gpu
from ..._runtime.launch import extension
from ..._runtime.sizes import cdiv
from ...triton_kernels.rel_attention import tiling
from ...triton_kernels.rel_attention.operands import Attention, Gradients, Results
from ..common.cuda_params import DTYPE_CODES, make_dropout_params
from . import cuda_params, passes
from .args import AttentionProblem
from .cuda_params import MAX_ROW_STRIDE, BwdParams, FwdParams, MaskBoundsParams, Masks, Tensor4, make_tensor4

MAX_HEAD_DIM = 128

# The kernels' tile sizes.
_LOOP_TILE = 32
_FWD_BLOCK_M = 128
_BWD_BLOCK_N = {64: 128, 128: 64}  # by padded head dimension
_CHUNK_SIZE = 8

_MIN_STEPS_PER_SPLIT = 8
_MAX_SPLIT_BYTES = 2**26  # of the extra accumulators that let a deterministic backward occupy all SMs


def get_candidates(problem: AttentionProblem, gpu: Gpu, is_backward: bool = False) -> list[Candidate]:
    if problem.dtype.itemsize != 2:
        raise UnsupportedProblemError(f"the kernels take float16 and bfloat16, got {problem.dtype}")
    passes.check_size_limits(problem, MAX_HEAD_DIM)
    unsupported: list[str] = [term for term in ("r_key", "distance_bias") if term in problem.options]
    if unsupported := unsupported + ["r=None"] * ("r" not in problem.options):
        raise UnsupportedProblemError(f"the kernels do not take {' or '.join(unsupported)}")
    prefers_triton = (
        90 <= gpu.arch < 120  # it uses wgmma or tcgen05
        or max(problem.head_size, problem.value_size) <= 32  # it pads the head dimension less
        or (problem.deterministic and problem.batch_heads < gpu.num_sms)  # it launches more blocks
    )
    run = launch_backward if is_backward else launch_forward
    return [Candidate("cuda/mma", run, Priority.NORMAL if prefers_triton else Priority.HIGH)]


def launch_forward(attention: Attention, results: Results) -> None:
    q, partials = attention.q, None
    num_splits = tiling.get_num_splits(attention, _FWD_BLOCK_M, _LOOP_TILE, _MIN_STEPS_PER_SPLIT)
    if num_splits > 1:
        shape = *q.shape[:3], num_splits, _get_padded_head_dim(attention) + 2
        partials = q.new_empty(shape, dtype=torch.float32)
    make_token_tensor = partial(make_tensor4, is_packed=attention.cu_seqlens is not None)
    q, attn_bounds = _ensure_aligned(q), _compute_mask_bounds(attention.attn_mask, _FWD_BLOCK_M)
    params = FwdParams(
        attention=_make_attention_params(attention, q, attn_bounds, None),
        output=make_token_tensor(results.output),
        out_lo=make_token_tensor(results.out_lo),
        lse=make_token_tensor(results.lse),
        partials=partials,
        num_splits=num_splits,
    )
    extension.launch_kernel("rel_attention_fwd", q.device, params)


def launch_backward(attention: Attention, results: Results, grad: Tensor, gradients: Gradients) -> None:
    q, r, mask, head_dim = attention.q, attention.r, attention.attn_mask, _get_padded_head_dim(attention)
    assert r is not None
    batch_size, num_heads, query_length, head_size = q.shape
    num_rows = tiling.count_tiles(attention, query_length, _LOOP_TILE) * _LOOP_TILE
    num_splits = tiling.count_tiles(attention, attention.k.shape[2], _BWD_BLOCK_N[head_dim])
    pad_rows = _LOOP_TILE + _is_extended(attention) * _BWD_BLOCK_N[head_dim]
    dr_rows = r.shape[2] + 2 * pad_rows

    # Atomic additions have no fixed order, so in deterministic mode each split has its own accumulators.
    num_accums, dr_batch = 1, r.shape[0]
    if torch.are_deterministic_algorithms_enabled():
        max_splits = 1 + _MAX_SPLIT_BYTES // (4 * batch_size * num_heads * (num_rows + dr_rows) * head_dim)
        full_splits = cdiv(2 * get_gpu(q.device).num_sms, batch_size * num_heads)
        num_accums = num_splits = min(num_splits, max_splits, full_splits)
        dr_batch = batch_size

    dq_accum = dr_accum = bias_partials = None
    if gradients.q is not None:
        dq_accum = q.new_zeros((num_accums, batch_size, num_heads, num_rows, head_dim), dtype=torch.float32)
    if gradients.r is not None:
        dr_accum = q.new_zeros((num_accums, dr_batch, num_heads, dr_rows, head_dim), dtype=torch.float32)
    if gradients.content_bias is not None or gradients.position_bias is not None:
        bias_partials = q.new_empty((batch_size, num_heads, 2 * num_splits, 2, head_dim), dtype=torch.float32)
    make_token_tensor = partial(make_tensor4, is_packed=attention.cu_seqlens is not None)
    attn_bounds = _compute_mask_bounds(None if mask is None else mask.mT, _BWD_BLOCK_N[head_dim])
    query_bounds = _compute_mask_bounds(_view_as_row(attention.query_mask), 1)
    params = BwdParams(
        attention=_make_attention_params(attention, q, attn_bounds, query_bounds),
        grad=make_token_tensor(grad),
        output=make_token_tensor(results.output),
        out_lo=make_token_tensor(results.out_lo),
        lse=make_token_tensor(results.lse),
        packed=q.new_empty((batch_size, num_heads, 3 * num_rows, head_dim)),
        row_stats=q.new_empty((batch_size, num_heads, num_rows, 2), dtype=torch.float32),
        grad_k=make_token_tensor(gradients.k),
        grad_v=make_token_tensor(gradients.v),
        dq_accum=make_token_tensor(None if dq_accum is None else dq_accum[0]),
        dr_accum=make_tensor4(None if dr_accum is None else dr_accum[0]),
        dq_split_stride=tiling.get_strides(dq_accum)[0],
        dr_split_stride=tiling.get_strides(dr_accum)[0],
        bias_partials=bias_partials,
        num_splits=num_splits,
    )
    extension.launch_kernel("rel_attention_bwd", q.device, params)

    # Even without `clamp`, a step that starts on the table's last row adds to the padding.
    if dr_accum is not None and _is_extended(attention):
        dr_accum[..., pad_rows, :].add_(dr_accum[..., :pad_rows, :].sum(-2))
        dr_accum[..., -pad_rows - 1, :].add_(dr_accum[..., -pad_rows:, :].sum(-2))
    for gradient, accum, first in ((gradients.q, dq_accum, 0), (gradients.r, dr_accum, pad_rows)):
        if gradient is not None and accum is not None:
            used = accum[..., first : first + gradient.shape[2], :head_size]
            gradient.copy_(used.sum_to_size(1, *gradient.shape)[0])
    if bias_partials is not None:
        totals = bias_partials.sum((0, 2))[..., :head_size].unbind(1)
        for gradient, total in zip((gradients.content_bias, gradients.position_bias), totals, strict=True):
            if gradient is not None:
                gradient.copy_(total)


def _make_attention_params(
    attention: Attention, q: Tensor, attn_bounds: Tensor | None, query_bounds: Tensor | None
) -> cuda_params.Attention:
    """`q` is a separate argument, since only forward needs it aligned."""
    assert attention.r is not None
    batch_size, num_heads, query_length, head_size = attention.q.shape
    key_length, value_size = attention.v.shape[2:]
    key_mask, cu_seqlens = _view_as_row(attention.key_mask), attention.cu_seqlens
    make_token_tensor = partial(make_tensor4, is_packed=cu_seqlens is not None)
    left, right, chunk_size, left_chunks = (bound or 0 for bound in tiling.get_bounded_band(attention))
    masks = Masks(
        query_length=query_length,
        key_length=key_length,
        left=left,
        right=right,
        chunk_size=chunk_size,
        left_chunks=left_chunks,
        key_mask=make_tensor4(key_mask),
        attn_mask=make_tensor4(attention.attn_mask),
        key_bounds=make_tensor4(_compute_mask_bounds(key_mask, 1)),
        attn_bounds=make_tensor4(attn_bounds),
        query_mask=make_tensor4(_view_as_row(attention.query_mask)),
        query_bounds=make_tensor4(query_bounds),
    )
    return cuda_params.Attention(
        q=make_token_tensor(q),
        k=make_token_tensor(_ensure_aligned(attention.k)),
        v=make_token_tensor(_ensure_aligned(attention.v)),
        r=make_tensor4(_ensure_aligned(attention.r)),
        content_bias=_make_bias(attention.content_bias),
        position_bias=_make_bias(attention.position_bias),
        masks=masks,
        batch_size=batch_size,
        num_heads=num_heads,
        head_size=head_size,
        value_size=value_size,
        table_length=attention.r.shape[2],
        table_offset=attention.table_offset,
        scale=attention.scale,
        dtype=DTYPE_CODES[attention.q.dtype],
        dropout=make_dropout_params(attention.dropout),
        is_extended=_is_extended(attention),
        cu_seqlens=None if cu_seqlens is None else cu_seqlens.to(torch.int32).contiguous(),
        num_sequences=attention.num_sequences or 0,
        max_seqlen=attention.max_seqlen,
    )


def _is_extended(attention: Attention) -> bool:
    return attention.clamp or attention.query_mask is not None or attention.cu_seqlens is not None


def _view_as_row(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, None, None]


def _compute_mask_bounds(mask: Tensor | None, tile_rows: int) -> Tensor | None:
    if mask is None:
        return None
    mask = tiling.unexpand(mask, 3)
    batch_size, num_heads, num_rows, num_cols = mask.shape
    bounds = tiling.make_empty_mask_bounds(mask, tile_rows)
    tensor, num_tiles = make_tensor4(mask), bounds.shape[2]
    params = MaskBoundsParams(tensor, bounds, num_heads, num_tiles, tile_rows, num_rows, num_cols, batch_size)
    extension.launch_kernel("rel_attention_mask_bounds", mask.device, params)
    return bounds


def _make_bias(bias: Tensor | None) -> Tensor4:
    return make_tensor4(None if bias is None else bias[None, :, None])


def _ensure_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a padded copy unless its rows start and end at multiples of 16 bytes."""
    is_aligned = tiling.has_aligned_rows(tensor, _CHUNK_SIZE, MAX_ROW_STRIDE)
    return tensor if is_aligned else tiling.make_padded_copy(tensor, _CHUNK_SIZE)


def _get_padded_head_dim(attention: Attention) -> int:
    return 64 if max(attention.q.shape[3], attention.v.shape[3]) <= 64 else MAX_HEAD_DIM
