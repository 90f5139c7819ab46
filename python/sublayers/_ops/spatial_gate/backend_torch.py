"""The PyTorch backend. On a CPU it runs in chunks of sequences, which offsets the cost of recomputation.

A chunk's temporaries fit in the cache. The activation is applied to both halves of `z` in one call, since
PyTorch's fastest activation kernels require contiguous memory.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.token_mix.operands import get_accum_dtype
from ..common.activations import ACTIVATIONS, activate
from ..token_mix.backend_torch import TorchStages
from ..token_mix.passes import flatten_batch
from ..token_mix.reference import mask_tokens
from . import passes
from .args import SpatialGateArgs

_CHUNK_NUMEL_PER_THREAD = 2**20  # elements of z


def run_forward(args: SpatialGateArgs, save: bool) -> list[Tensor]:
    if not _should_chunk(args):
        return passes.run_forward(TorchStages(), args, save)
    results = args.make_empty_results(save)
    for chunk, _, chunk_args in _iter_chunks(args):
        for full, value in zip(results, passes.run_forward(TorchStages(), chunk_args, save), strict=True):
            flatten_batch(full)[chunk] = value
    return results


def run_backward(
    args: SpatialGateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    if not _should_chunk(args):
        return passes.run_backward(TorchStages(), args, saved, grad, needs_grad)
    grad, shapes = flatten_batch(grad), {"z": args.z.shape, "extra": args.output_shape}
    outputs = {field: args.z.new_empty(shape) for field, shape in shapes.items() if field in needs_grad}
    for chunk, z, chunk_args in _iter_chunks(args):
        chunk_saved = [tensor[chunk] for tensor in saved]
        grads = passes.run_backward(TorchStages(), chunk_args, chunk_saved, grad[chunk], needs_grad)
        if "z" in grads:
            grads["z"] = ACTIVATIONS[args.input_activation].backward(grads["z"], z)
        for field, value in grads.items():
            if field in shapes:
                flatten_batch(outputs[field])[chunk] = value
            elif field in outputs:
                outputs[field].add_(value)
            else:
                outputs[field] = value.to(get_accum_dtype(value.dtype))
    if args.extra is not None and "extra" in outputs:
        outputs["extra"] = outputs["extra"].sum_to_size(args.extra.shape)
    return {field: gradient.to(getattr(args, field).dtype) for field, gradient in outputs.items()}


def _should_chunk(args: SpatialGateArgs) -> bool:
    """Each chunk materialises the matrix and writes its full gradient, so the matrix must be small."""
    matrix_numel = max(args.weight.numel(), args.z.shape[-2] ** 2)
    return args.z.is_cpu and matrix_numel <= _CHUNK_NUMEL_PER_THREAD < args.z.numel()


def _iter_chunks(args: SpatialGateArgs) -> Iterator[tuple[slice, Tensor, SpatialGateArgs]]:
    """Yield each chunk's batch slice, its masked `z`, and arguments with the input activation applied."""
    z = flatten_batch(args.z)
    mask = None if args.token_mask is None else args.token_mask.reshape(z.shape[:2])
    extra = None if args.extra is None else flatten_batch(args.extra.expand(args.output_shape))
    chunk_size = max(_CHUNK_NUMEL_PER_THREAD * torch.get_num_threads() // math.prod(z.shape[1:]), 1)
    for start in range(0, len(z), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_mask, chunk_extra = (None if full is None else full[chunk] for full in (mask, extra))
        chunk_z = mask_tokens(z[chunk], chunk_mask)
        chunk_args = args._replace(z=activate(chunk_z, args.input_activation), input_activation="identity")
        yield chunk, chunk_z, chunk_args._replace(token_mask=chunk_mask, extra=chunk_extra)
