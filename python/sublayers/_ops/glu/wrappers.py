"""Wrappers around every candidate of the feed-forward: the down projection, padding and chunking."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.fp8.operands import Quantized
from ..common.deferred import make_placeholder
from ..common.dropout import make_row_seeds
from ..fp8 import recipe
from .args import FFNArgs
from .passes import as_matrix

_HIDDEN_AXIS_FIELDS = ("w_gate", "w_up", "b_gate", "b_up", "w_down")


def run_projected_forward(run: Callable[..., Any], args: FFNArgs, save: bool) -> list[Tensor]:
    if args.recompute:  # each chunk is projected as it is computed
        return run(args, save)
    results, count = run(args, save), args.num_down_operands
    if args.defer_projection:
        return [make_placeholder(args.x, args.output_shape), *results]
    return [_project_operands(args, results[:count]), *results[count:]]


def _project_operands(args: FFNArgs, operands: Sequence[Tensor]) -> Tensor:
    if args.precision is None:
        return project_down(operands[0], args.w_down, args.b_down)
    return project_down_fp8(args.x, args.b_down, *operands)


def project_down_fp8(like: Tensor, b_down: Tensor | None, *operands: Tensor) -> Tensor:
    """The product of the quantised `postact` and `w_down`, with the dtype and the leading axes of `like`."""
    postact, w_down = Quantized(*operands[:2]), Quantized(*operands[2:])
    y = recipe.scaled_mm(postact, w_down, b_down, like.dtype, True)
    return y.view(*like.shape[:-1], y.shape[1])


def project_down(postact: Tensor, w_down: Tensor, b_down: Tensor | None) -> Tensor:
    padding = postact.shape[-1] - w_down.shape[1]
    return F.linear(postact, F.pad(w_down, (0, padding)) if padding else w_down, b_down)


def run_padded_forward(run: Callable[..., Any], args: FFNArgs, save: bool) -> list[Tensor]:
    """Run on copies of the weights, zero-padded to `padded_hidden_size`."""
    if args.padded_hidden_size == args.hidden_size:
        return run(args, save)
    return run(_pad_weights(args, unsaved=() if args.recompute else ("w_down",)), save)


def run_padded_backward(
    run: Callable[..., Any], args: FFNArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    if args.padded_hidden_size == args.hidden_size:
        return run(args, saved, grad, needs_grad)
    gradients = run(_pad_weights(args, args.get_unsaved_inputs(needs_grad)), saved, grad, needs_grad)
    for field in _HIDDEN_AXIS_FIELDS:
        if field in gradients:
            cropped = _view_hidden_axis(args, field, gradients[field]).narrow(1, 0, args.hidden_size)
            gradients[field] = cropped.contiguous().view(getattr(args, field).shape)
    return gradients


def _pad_weights(args: FFNArgs, unsaved: Sequence[str]) -> FFNArgs:
    fields: dict[str, Any] = {}
    for field in _HIDDEN_AXIS_FIELDS:
        if (tensor := getattr(args, field)) is None:
            continue
        view = _view_hidden_axis(args, field, tensor)
        if field in unsaved:
            padded = tensor.new_empty(()).expand(len(view), args.padded_hidden_size, *view.shape[2:])
        else:
            padded = F.pad(view, (0, 0) * (view.ndim - 2) + (0, args.padded_hidden_size - args.hidden_size))
        fields[field] = padded if field == "w_down" else padded.flatten(0, 1)
    return args._replace(**fields)


def _view_hidden_axis(args: FFNArgs, field: str, tensor: Tensor) -> Tensor:
    """A view whose second axis is the hidden axis."""
    num_halves = 2 if args.w_up is None else 1
    return tensor if field == "w_down" else tensor.unflatten(0, (num_halves, -1))


def run_chunked_forward(run: Callable[..., Any], args: FFNArgs, save: bool) -> list[Tensor]:
    """Run a `recompute` call, with its down projection: all tokens at once, or `chunk_tokens` at a time."""
    if not args.recompute:
        return run(args, save)
    if args.chunk_size == args.num_tokens:
        return [_project_operands(args, run(args, False))]
    output = args.x.new_empty(args.output_shape)
    for rows, chunk in _split_chunks(args):
        if args.precision is not None:
            as_matrix(output)[rows].copy_(_project_operands(chunk, run(chunk, False)))
        elif args.b_down is None:
            torch.mm(run(chunk, False)[0], args.w_down.T, out=as_matrix(output)[rows])
        else:
            torch.addmm(args.b_down, run(chunk, False)[0], args.w_down.T, out=as_matrix(output)[rows])
    return [output]


def run_chunked_backward(
    run: Callable[..., Any], args: FFNArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    if args.chunk_size == args.num_tokens:
        return run(args, saved, grad, needs_grad)
    accum_dtype = torch.promote_types(grad.dtype, torch.float32)
    accumulators = {
        field: grad.new_zeros(getattr(args, field).shape, dtype=accum_dtype)
        for field in needs_grad
        if field != "x"
    }
    gradients = {"x": grad.new_empty(args.x.shape)} if "x" in needs_grad else {}
    grad = as_matrix(grad)
    for rows, chunk in _split_chunks(args):
        partials = run(chunk, saved, grad[rows], needs_grad)
        if "x" in needs_grad:
            as_matrix(gradients["x"])[rows].copy_(partials.pop("x"))
        for field in accumulators:
            accumulators[field].add_(partials.pop(field))
    return gradients | {field: accumulators.pop(field).to(grad.dtype) for field in [*accumulators]}


def _split_chunks(args: FFNArgs) -> Iterator[tuple[slice, FFNArgs]]:
    """Each chunk's seed generates its rows of the unchunked dropout mask."""
    x, chunk_size = as_matrix(args.x), args.chunk_size
    starts = range(0, args.num_tokens, chunk_size)
    seeds = None if args.seed is None else make_row_seeds(args.seed, starts)
    for index, start in enumerate(starts):
        rows = slice(start, start + chunk_size)
        yield rows, args._replace(x=x[rows], seed=None if seeds is None else seeds[index, :1])
