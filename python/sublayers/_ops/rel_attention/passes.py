"""Converts `AttentionArgs` to the operands of a backend's forward and backward.

Empty tensors never reach a backend, and each table is sliced to the rows of the unmasked distances.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..._runtime.dispatch.candidates import UnsupportedProblemError
from ...triton_kernels.rel_attention.operands import TABLES, Attention, Gradients, Results
from ..common.dropout import Dropout
from .args import AttentionArgs, AttentionProblem

MAX_SEQLEN = 2**28  # the kernels add a few lengths in int32


def run_forward(
    run_backend: Callable[[Attention, Results], None], args: AttentionArgs, save: bool
) -> list[Tensor]:
    results = args.make_empty_results(save)
    if args.is_empty:
        return [result.zero_() for result in results]
    run_backend(_make_attention(args)[0], _make_results(args, *results))
    return results


def run_backward(
    run_backend: Callable[[Attention, Results, Tensor, Gradients], None],
    args: AttentionArgs,
    saved: Sequence[Tensor],
    grad: Tensor,
    needs_grad: NeedsGrad,
) -> dict[str, Tensor]:
    gradients = {field: args.make_empty_gradient(field) for field in needs_grad}
    if args.is_empty:
        return {field: gradient.zero_() for field, gradient in gradients.items()}
    attention, rows = _make_attention(args)
    targets = {field: _make_operand(args, field, gradient, rows) for field, gradient in gradients.items()}
    for field in TABLES:
        if field in needs_grad and attention.table_length != args.table_length:
            gradients[field].zero_()
    if attention.max_seqlen == 1 or attention.num_distances == 1:
        # A softmax of one score is constant. The kernels would give rounding errors for its zeros.
        for field in targets.keys() - {"v"}:
            targets.pop(field).zero_()
    run_backend(attention, _make_results(args, *saved), _view_as_bhld(args, grad), Gradients(**targets))
    return gradients


def check_size_limits(problem: AttentionProblem, max_head_dim: int) -> None:
    if max(problem.head_size, problem.value_size) > max_head_dim:
        raise UnsupportedProblemError(
            f"the kernels take head sizes up to {max_head_dim}, "
            f"got D = {problem.head_size} and Dv = {problem.value_size}"
        )
    if max(problem.query_length, problem.key_length) > MAX_SEQLEN:
        raise UnsupportedProblemError(f"the kernels take lengths up to {MAX_SEQLEN}")


def _make_attention(args: AttentionArgs) -> tuple[Attention, slice]:
    """Also return the slice of the tables' rows that it holds."""
    (query_length, key_length), band, mask = args.get_max_seqlens(), args.band, args.attn_mask
    min_distance, max_distance = band.get_distance_range(query_length, key_length)
    if args.cu_seqlens is not None:  # so that no `cu_seqlens` leads outside the tables
        band = band._replace(left=max_distance, right=-min_distance)
    first, last = args.zero_index - max_distance, args.zero_index - min_distance
    clamp = False
    if args.clamp and args.table_length is not None:
        clamp, last_row = True, args.table_length - 1
        first, last = min(max(first, 0), last_row), min(max(last, 0), last_row)
    rows = slice(first, last + 1)
    table_offset = 0 if first == last else args.zero_index - first - (key_length - query_length)
    attention = Attention(
        **{field: _make_operand(args, field, getattr(args, field), rows) for field in Gradients._fields},
        query_mask=args.query_mask,
        key_mask=args.key_mask,
        attn_mask=None if mask is None else mask.expand(args.sizes),
        cu_seqlens=args.cu_seqlens,
        max_seqlen=key_length,
        scale=args.scale,
        band=band,
        num_distances=max_distance - min_distance + 1,
        min_diagonal=key_length - query_length - max_distance,
        table_length=last - first + 1,
        table_offset=table_offset if clamp else max_distance - (key_length - query_length),
        clamp=clamp,
        dropout=Dropout(args.dropout_p, args.seed),
    )
    return attention, rows


def _make_operand(args: AttentionArgs, field: str, tensor: Tensor | None, rows: slice) -> Any:
    """A field of `args`, or its gradient, as `Attention` holds it."""
    if tensor is None or field in ("content_bias", "position_bias"):
        return tensor
    if field in ("distance_bias", "bias_gate"):
        tensor = tensor.unsqueeze(-1)
    if field not in TABLES:
        return _view_as_bhld(args, tensor)
    return (tensor if tensor.ndim == 4 else tensor.unsqueeze(0))[:, :, rows]


def _view_as_bhld(args: AttentionArgs, tensor: Tensor) -> Tensor:
    return tensor if args.cu_seqlens is None else tensor.transpose(0, 1).unsqueeze(0)


def _make_results(
    args: AttentionArgs, output: Tensor, lse: Tensor | None = None, out_lo: Tensor | None = None
) -> Results:
    return Results(_view_as_bhld(args, output), lse, None if out_lo is None else _view_as_bhld(args, out_lo))
