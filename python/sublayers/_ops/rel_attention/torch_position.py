"""The position terms of one block of the PyTorch backend, and their gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...triton_kernels.rel_attention.operands import Attention, Gradients
from .torch_blocks import Block


class _KeyRange(NamedTuple):
    """A range of a block's keys, and the table rows that they use. Clamped keys use only one."""

    columns: slice  # within the block
    first_row: int
    num_rows: int


def add_terms(scores: Tensor, attention: Attention, block: Block, position_q: Tensor) -> None:
    """`position_q` includes the scale."""
    for subrange in _iter_key_ranges(attention, block):
        view = scores[..., subrange.columns]
        if attention.r is not None:
            view += _rel_shift(position_q @ _get_rows(attention.r, block, subrange).mT)
        if attention.r_key is not None:
            keys = attention.k[block.key_index][..., subrange.columns, :]
            view += _compute_key_scores(keys, attention.scale * _get_rows(attention.r_key, block, subrange))
        if attention.distance_bias is not None:
            bias = _make_toeplitz(_get_rows(attention.distance_bias, block, subrange), scores.shape[2])
            if attention.bias_gate is None:
                view += bias
            else:
                view.addcmul_(attention.bias_gate[block.query_index], bias)


def add_gradients(
    ds: Tensor, attention: Attention, block: Block, position_q: Tensor, accums: Gradients
) -> None:
    """`position_q` excludes the scale."""
    for subrange in _iter_key_ranges(attention, block):
        view = ds[..., subrange.columns]
        if attention.r_key is not None and (accums.k is not None or accums.r_key is not None):
            keys = attention.k[block.key_index][..., subrange.columns, :]
            grad_keys, grad_rows = _compute_key_score_gradients(
                view, keys, _get_rows(attention.r_key, block, subrange)
            )
            if accums.k is not None:
                accums.k[block.key_index][..., subrange.columns, :].add_(grad_keys, alpha=attention.scale)
            if accums.r_key is not None:
                _add_to_rows(accums.r_key, block, subrange, attention.scale * grad_rows)
        if attention.r is None and accums.distance_bias is None and accums.bias_gate is None:
            continue

        ds_unshifted = _rel_shift_bwd(view, subrange.num_rows)
        if accums.r is not None:
            _add_to_rows(accums.r, block, subrange, ds_unshifted.mT @ (attention.scale * position_q))
        if attention.r is not None and (accums.q is not None or accums.position_bias is not None):
            grad_q = (ds_unshifted @ _get_rows(attention.r, block, subrange)).mul_(attention.scale)
            if accums.q is not None:
                accums.q[block.query_index].add_(grad_q)
            if accums.position_bias is not None:
                accums.position_bias[block.heads].add_(grad_q.sum((0, 2)))
        if attention.distance_bias is not None and accums.bias_gate is not None:
            accums.bias_gate[block.query_index].add_(
                ds_unshifted @ _get_rows(attention.distance_bias, block, subrange)
            )
        if accums.distance_bias is not None:
            if attention.bias_gate is None:
                column_sums = ds_unshifted.sum(2).unsqueeze(-1)
            else:
                column_sums = ds_unshifted.mT @ attention.bias_gate[block.query_index]
            _add_to_rows(accums.distance_bias, block, subrange, column_sums)


def _iter_key_ranges(attention: Attention, block: Block) -> Iterator[_KeyRange]:
    num_queries, num_keys = block.queries.stop - block.queries.start, block.keys.stop - block.keys.start
    base_row = attention.table_offset + block.keys.start - block.queries.start
    last_row = attention.table_length - 1
    first, end = 0, num_keys
    if attention.clamp:
        first = min(max(1 - base_row, 0), num_keys)
        end = min(max(last_row - base_row + num_queries - 1, first), num_keys)
    if first > 0:
        yield _KeyRange(slice(0, first), 0, 1)
    if first < end:
        yield _KeyRange(
            slice(first, end), base_row + first - (num_queries - 1), end - first + num_queries - 1
        )
    if end < num_keys:
        yield _KeyRange(slice(end, num_keys), last_row, 1)


def _get_rows(table: Tensor, block: Block, subrange: _KeyRange) -> Tensor:
    """A row outside the table is clamped or masked, so its index is clamped."""
    view = _select_heads(table, block)
    if 0 <= subrange.first_row <= table.shape[2] - subrange.num_rows:
        return view.narrow(2, subrange.first_row, subrange.num_rows)
    rows = torch.arange(subrange.first_row, subrange.first_row + subrange.num_rows, device=table.device)
    return view.index_select(2, rows.clamp_(0, table.shape[2] - 1))


def _add_to_rows(table: Tensor, block: Block, subrange: _KeyRange, terms: Tensor) -> None:
    view = _select_heads(table, block)
    terms = terms.sum_to_size(*view.shape[:2], *terms.shape[2:])
    first = min(max(-subrange.first_row, 0), subrange.num_rows)
    end = max(min(table.shape[2] - subrange.first_row, subrange.num_rows), first)
    view[:, :, subrange.first_row + first : subrange.first_row + end] += terms[:, :, first:end]
    if first > 0:
        view[:, :, 0] += terms[:, :, :first].sum(2)
    if end < subrange.num_rows:
        view[:, :, -1] += terms[:, :, end:].sum(2)


def _select_heads(table: Tensor, block: Block) -> Tensor:
    return table[
        tuple(axis if size > 1 else slice(None) for axis, size in zip(block, table.shape[:2], strict=False))
    ]


def _rel_shift(qr: Tensor) -> Tensor:
    """The view `[..., a, b] = qr[..., a, b - a + rows - 1]`: each row starts one column earlier."""
    *batch, rows, columns = qr.shape
    if columns == 1:
        return qr
    strides = (*qr.stride()[:-2], columns - 1, 1)
    return qr.as_strided((*batch, rows, columns - rows + 1), strides, rows - 1)


def _rel_shift_bwd(ds: Tensor, columns: int) -> Tensor:
    if columns == 1:
        return ds.sum(-1, keepdim=True)
    ds_unshifted = ds.new_zeros((*ds.shape[:-1], columns))
    _rel_shift(ds_unshifted).copy_(ds)
    return ds_unshifted


def _make_toeplitz(column: Tensor, rows: int) -> Tensor:
    """`[..., a, b] = column[..., b - a + rows - 1, 0]`"""
    if column.shape[2] == 1:
        return column
    return column.squeeze(-1).unfold(-1, column.shape[2] - rows + 1, 1).flip(-2)


# A key uses only as many rows of `r_key` as the block has queries. So the keys are taken in groups of that
# size, and each group is multiplied by a window of twice as many rows.


def _compute_key_scores(keys: Tensor, table: Tensor) -> Tensor:
    """`[..., a, b] = keys[b] . table[b - a + queries - 1]`"""
    if table.shape[2] == 1:
        return table @ keys.mT
    groups, windows = _make_groups(keys, table)
    return _skew_rows(groups @ windows.mT).flatten(2, 3)[:, :, : keys.shape[2]].mT.flip(-2)


def _compute_key_score_gradients(ds: Tensor, keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    if table.shape[2] == 1:
        column_sums = ds.sum(2, keepdim=True)
        return column_sums.mT * table, column_sums @ keys
    groups, windows = _make_groups(keys, table)
    size = groups.shape[3]
    dkr = groups.new_zeros((*groups.shape[:4], 2 * size))
    _skew_rows(dkr).copy_(_split_groups(ds.flip(-2).mT, size))
    halves = (dkr.mT @ groups).unflatten(3, (2, size))
    grad_table = F.pad(halves[:, :, :, 0], (0, 0, 0, 0, 0, 1))
    grad_table[:, :, 1:] += halves[:, :, :, 1]
    grad_keys = dkr @ windows
    return grad_keys.flatten(2, 3)[:, :, : keys.shape[2]], grad_table.flatten(2, 3)[:, :, : table.shape[2]]


def _make_groups(keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    size = table.shape[2] - keys.shape[2] + 1
    groups = _split_groups(keys, size)
    padded = F.pad(table, (0, 0, 0, (groups.shape[2] + 1) * size - table.shape[2]))
    return groups, padded.unfold(2, 2 * size, size).mT


def _split_groups(rows: Tensor, size: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, -rows.shape[2] % size)).unflatten(2, (-1, size))


def _skew_rows(kr: Tensor) -> Tensor:
    """The view `[..., b, c] = kr[..., b, b + c]` of matrices twice as wide as they are high."""
    *batch, size, width = kr.shape
    return kr.as_strided((*batch, size, size), (*kr.stride()[:-2], width + 1, 1))
