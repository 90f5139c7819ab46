"""The launch sequence of backward: preprocess, dkdv, dq, dr (if deterministic) and postprocess."""

import math

import torch
from torch import Tensor

from ..._runtime.sizes import cdiv, round_up
from . import bwd_dkdv, bwd_dq, bwd_dr, bwd_postprocess, preprocess, table_accums
from .arguments import TableAccums
from .configs import BackwardConfig
from .operands import Attention, Gradients, Results
from .rows import ROW_ALIGNMENT
from .tiling import get_batch_and_heads

_PAD_ROWS = table_accums.PAD_ROWS.value


def launch_backward(
    config: BackwardConfig, attention: Attention, results: Results, dout: Tensor, gradients: Gradients
) -> None:
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    table_batch = max(1, get_batch_and_heads(attention.r)[0], get_batch_and_heads(attention.r_key)[0])
    num_copies, pad_rows = (
        _get_deterministic_layout(attention) if is_deterministic else (table_batch, _PAD_ROWS)
    )
    buffer, accums = _make_empty_accums(attention, gradients, num_copies, pad_rows)
    args = preprocess.launch_preprocess(attention, results, dout, buffer)
    args["num_copies"] = num_copies
    if dout.dtype == torch.float32 and args["PRECISION"] != "tf32":
        args["packed"] = args["packed"]._replace(row_sums=bwd_dq.compute_row_sums(config.dq, attention, args))

    atomic, bias_partials = TableAccums() if is_deterministic else accums, None
    if _has_any(gradients.k, gradients.v, gradients.content_bias, atomic.r_key):
        dkdv_args = args | {"accums": TableAccums(r_key=atomic.r_key)}
        bias_partials = bwd_dkdv.compute_dkdv(config.dkdv, attention, dkdv_args, gradients)
    if _has_any(gradients.q, gradients.bias_gate, *(atomic := atomic._replace(r_key=None))):
        bwd_dq.compute_dq(config.dq, attention, args | {"accums": atomic}, gradients)
    if is_deterministic:
        for table in (
            TableAccums(accums.r, accums.r_bias),
            TableAccums(distance_bias=accums.distance_bias),
            TableAccums(r_key=accums.r_key),
        ):
            if _has_any(*table):
                bwd_dr.compute_dr(config.dr, attention, args | {"accums": table, "pad_rows": pad_rows})
        accums = TableAccums(*(_compact_accum(accum, pad_rows, table_batch > 1) for accum in accums))
    bwd_postprocess.launch_postprocess(attention, gradients, accums, bias_partials, args["inputs"].r)


def _get_deterministic_layout(attention: Attention) -> tuple[int, int]:
    """Return `num_copies` and `pad_rows` of the accumulators, with a row for each clamped distance."""
    num_copies, _, num_tokens, _ = attention.q.shape
    if attention.num_sequences is not None:
        num_copies = min(attention.num_sequences, cdiv(num_tokens, attention.max_seqlen))
    min_row = attention.table_offset + attention.min_diagonal
    return num_copies, _PAD_ROWS + max(
        0, -min_row, min_row + attention.num_distances - attention.table_length
    )


def _make_empty_accums(
    attention: Attention, gradients: Gradients, num_copies: int, pad_rows: int
) -> tuple[Tensor | None, TableAccums]:
    """Return one flat buffer, and the accumulators as its views."""
    shape = num_copies, attention.q.shape[1], attention.table_length + 2 * pad_rows
    head_dim, num_rows = round_up(attention.q.shape[3], ROW_ALIGNMENT), math.prod(shape)
    dr_needs_r_bias = gradients.r is not None and preprocess.has_r_bias(attention)
    widths = TableAccums(
        r=head_dim * (gradients.r is not None),
        r_key=head_dim * (gradients.r_key is not None),
        r_bias=int(dr_needs_r_bias or gradients.position_bias is not None),
        distance_bias=int(gradients.distance_bias is not None),
    )
    if not any(widths):
        return None, TableAccums()
    stride = round_up(num_rows, ROW_ALIGNMENT)
    numel = round_up(stride * sum(widths), preprocess.CLEAR_BLOCK.value)
    buffer = attention.q.new_empty(numel, dtype=torch.float32)
    views = [buffer[stride * sum(widths[:index]) :][: num_rows * width] for index, width in enumerate(widths)]
    return buffer, TableAccums(*(view.view(*shape, -1) if len(view) else None for view in views))


def _compact_accum(accum: Tensor | None, pad_rows: int, is_batched: bool) -> Tensor | None:
    """Reduce to `_PAD_ROWS` and, unless `is_batched`, to one copy: postprocess would add them too slowly."""
    if accum is not None and not is_batched and len(accum) > 1:
        accum = accum.sum(0, keepdim=True)
    if accum is None or not (extra := pad_rows - _PAD_ROWS):
        return accum
    compact = accum[:, :, extra:-extra].clone(memory_format=torch.contiguous_format)
    compact[:, :, 0].add_(accum[:, :, :extra].sum(2))
    compact[:, :, -1].add_(accum[:, :, -extra:].sum(2))
    return compact


def _has_any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)
