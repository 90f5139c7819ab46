"""Relative attention in PyTorch and linear memory, one block of queries at a time.

A block holds whole rows of scores, over its unmasked keys. Arithmetic is in float32 or float64, and backward
recomputes the softmax `p`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.hardware import is_tma_addressable
from ...triton_kernels.rel_attention.operands import TABLES, Attention, Gradients, Results
from ...triton_kernels.rel_attention.tiling import unexpand
from ..common.dropout import get_keep_scale, make_keep_mask
from . import torch_position
from .reference import add_bias
from .torch_blocks import Block, SequenceBounds, is_on_cpu, iter_blocks, iter_masks, make_indices


def run_forward(attention: Attention, results: Results) -> None:
    attention = _upcast_inputs(attention)
    if results.lse is None and _supports_sdpa(attention):
        _run_sdpa(attention, results.output)
        return
    results.output.zero_()
    if results.lse is not None:
        results.lse.fill_(math.inf)
    if results.out_lo is not None:
        results.out_lo.zero_()

    for block in iter_blocks(attention, _count_matrices(attention, is_backward=False)):
        _write_results(attention, block, results)

    if attention.cu_seqlens is not None and not is_on_cpu(attention.cu_seqlens):
        starts, ends = SequenceBounds.from_cu_seqlens(attention.cu_seqlens, attention.q.shape[2])
        results.output.masked_fill_((ends - starts > attention.max_seqlen)[:, None], math.nan)


def run_backward(attention: Attention, results: Results, grad: Tensor, gradients: Gradients) -> None:
    attention = _upcast_inputs(attention)
    dtype = attention.k.dtype
    accums = Gradients(*(_make_accum(gradient, dtype) for gradient in gradients))
    for block in iter_blocks(attention, _count_matrices(attention, is_backward=True)):
        _add_gradients(attention, block, grad[block.query_index].to(dtype), accums)
    for gradient, accum in zip(gradients, accums, strict=True):
        if gradient is not None and accum is not None and accum is not gradient:
            gradient.copy_(accum)


def _count_matrices(attention: Attention, is_backward: bool) -> int:
    """How many matrices of a block's size a pass holds at once: `p`, `ds`, and those of the largest term."""
    num_temporaries = max(
        1 + (attention.r is not None),
        3 * (attention.dropout.seed is not None),
        4 * (attention.r_key is not None),
    )
    return 1 + is_backward + num_temporaries


def _supports_sdpa(attention: Attention) -> bool:
    """SDPA adds its mask, so masked keys must be finite. `_upcast_inputs` ensures that only for padding."""
    has_pair_mask = attention.attn_mask is not None or attention.cu_seqlens is not None
    has_pair_mask |= any(bound is not None for bound in attention.band)
    if is_on_cpu(attention.q) or has_pair_mask or attention.dropout.seed is not None:
        return False
    # Its kernel needs rows that are aligned to 16 bytes, and a grid within CUDA's limits.
    return is_tma_addressable(attention.k, attention.v) and max(attention.q.shape[:2]) < 2**16


def _run_sdpa(attention: Attention, output: Tensor) -> None:
    """The position terms become SDPA's bias. It copies a bias whose rows are not aligned."""
    key_mask, query_mask = attention.key_mask, attention.query_mask
    padding = attention.k.new_zeros((len(attention.k), 1, 1, attention.k.shape[2]))
    if key_mask is not None:
        padding.masked_fill_(~key_mask[:, None, None], -math.inf)
    for block in iter_blocks(attention, _count_matrices(attention, is_backward=False)):
        content_q, position_q = (attention.scale * q for q in _add_query_biases(attention, block))
        bias = padding[block.samples].expand(*content_q.shape[:3], -1).clone()
        torch_position.add_terms(bias, attention, block, position_q)
        k, v = attention.k[block.key_index], attention.v[block.key_index]
        output[block.query_index] = F.scaled_dot_product_attention(content_q, k, v, bias, scale=1.0)
        del bias
    if key_mask is not None:
        output.masked_fill_(~key_mask.any(1)[:, None, None, None], 0)
    if query_mask is not None:
        output.masked_fill_(~query_mask[:, None, :, None], 0)


def _write_results(attention: Attention, block: Block, results: Results) -> None:
    p, row_max, row_sum = _compute_exp_scores(attention, block)
    if attention.dropout.seed is not None:
        p *= _make_dropout_scale(attention, block)
    output = p @ attention.v[block.key_index] / row_sum.clamp(min=1)
    results.output[block.query_index] = output
    if results.lse is not None:
        lse = row_sum.log2().add_(row_max, alpha=math.log2(math.e)).masked_fill_(row_sum == 0, math.inf)
        results.lse[block.query_index] = lse.squeeze(-1)
    if results.out_lo is not None:
        results.out_lo[block.query_index] = output - results.output[block.query_index]


def _add_gradients(attention: Attention, block: Block, grad: Tensor, accums: Gradients) -> None:
    p, _, row_sum = _compute_exp_scores(attention, block)
    p /= row_sum.clamp(min=1)
    is_masked = row_sum == 0
    content_q, position_q, grad = (
        rows.masked_fill(is_masked, 0) for rows in (*_add_query_biases(attention, block), grad)
    )
    dropout_scale = None if attention.dropout.seed is None else _make_dropout_scale(attention, block)
    if accums.v is not None:
        accums.v[block.key_index].add_((p if dropout_scale is None else p * dropout_scale).mT @ grad)
    if all(accum is None for accum in accums._replace(v=None)):
        return

    ds = grad @ attention.v[block.key_index].mT
    if dropout_scale is not None:
        ds *= dropout_scale
    ds *= p
    # Each row of `ds` must sum to zero. The rounding error of that sum would reach the gradients
    # multiplied by the mean key, so a second iteration subtracts it.
    for _ in range(2):
        ds.addcmul_(p, ds.sum(-1, keepdim=True), value=-1)
    del p, dropout_scale

    if accums.k is not None:
        accums.k[block.key_index].add_(ds.mT @ content_q, alpha=attention.scale)
    if accums.q is not None or accums.content_bias is not None:
        grad_q = (ds @ attention.k[block.key_index]).mul_(attention.scale)
        if accums.q is not None:
            accums.q[block.query_index].add_(grad_q)
        if accums.content_bias is not None:
            accums.content_bias[block.heads].add_(grad_q.sum((0, 2)))
    torch_position.add_gradients(ds, attention, block, position_q, accums)


def _compute_exp_scores(attention: Attention, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(scores - row_max), row_max and row_sum, which is at least 1, or 0 if fully masked."""
    content_q, position_q = (attention.scale * q for q in _add_query_biases(attention, block))
    scores = content_q @ attention.k[block.key_index].mT
    torch_position.add_terms(scores, attention, block, position_q)
    for mask in iter_masks(attention, block):
        scores.masked_fill_(~mask, -math.inf)
    row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    scores.sub_(row_max).exp_()
    return scores, row_max, scores.sum(-1, keepdim=True)


def _add_query_biases(attention: Attention, block: Block) -> tuple[Tensor, ...]:
    q = attention.q[block.query_index].to(attention.k.dtype).contiguous()
    biases = attention.content_bias, attention.position_bias
    return tuple(add_bias(q, None if bias is None else bias[block.heads]) for bias in biases)


def _make_dropout_scale(attention: Attention, block: Block) -> Tensor:
    (p, seed), (_, num_heads, query_length, _) = attention.dropout, attention.q.shape
    assert seed is not None
    samples, heads, queries, keys = (make_indices(attention, axis) for axis in block[:4])
    rows = (samples[:, None, None] * num_heads + heads[:, None]) * query_length + queries
    return make_keep_mask(seed, rows[..., None], keys, p).to(attention.k.dtype).mul_(get_keep_scale(p))


def _upcast_inputs(attention: Attention) -> Attention:
    """Convert all inputs but `q` to the compute dtype, and zero their padding."""
    dtype = torch.promote_types(attention.q.dtype, torch.float32)
    if attention.cu_seqlens is not None and not is_on_cpu(attention.cu_seqlens):
        starts, ends = SequenceBounds.from_cu_seqlens(attention.cu_seqlens, attention.q.shape[2])
        is_valid = (starts < ends)[None]
        attention = attention._replace(query_mask=is_valid, key_mask=is_valid)

    def upcast_rows(rows: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return rows.to(dtype)
        return rows.to(dtype, copy=True).masked_fill_(~mask[:, None, :, None], 0)

    gate = attention.bias_gate
    tables: dict[str, Any] = {
        field: unexpand(table, 2).to(dtype)
        for field in TABLES
        if (table := getattr(attention, field)) is not None
    }
    return attention._replace(
        k=upcast_rows(attention.k, attention.key_mask),
        v=upcast_rows(attention.v, attention.key_mask),
        bias_gate=None if gate is None else upcast_rows(gate, attention.query_mask),
        **tables,
    )


def _make_accum(gradient: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if gradient is None:
        return None
    return gradient.zero_() if gradient.dtype == dtype else gradient.new_zeros(gradient.shape, dtype=dtype)
