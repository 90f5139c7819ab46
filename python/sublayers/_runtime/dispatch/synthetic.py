"""Random inputs with the layouts of a real call's, for validating and timing candidates."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..args import IndexArgs, OpArgs, QuantizedArgs, Resize, Role, get_roles, replace_fields
from .candidates import BackwardInputs, ForwardInputs, OpPass, PassInputs

# Kernels are specialised on sizes and strides modulo this, at most.
_SPECIALIZATION_MODULUS = 16
_MAX_LENGTH = 8192

Fields = dict[str, Any]  # as `OpArgs.get_resized_fields` returns them


def make_random_inputs(op_pass: OpPass, inputs: PassInputs, resized: Fields | None = None) -> PassInputs:
    """Inputs with the layouts of `inputs` and the sizes of `resized`."""
    args, resized, roles = inputs.args, resized or {}, get_roles(type(inputs.args))
    # A separate generator leaves the user's random numbers unchanged.
    generator = torch.Generator(args.device).manual_seed(0)
    tensors = {
        field: _make_random_like(_ensure_readable(tensor), resized.get(field, tensor.shape), role, generator)
        for field, role in roles.items()
        if (tensor := getattr(args, field)) is not None
    }
    args = _resize_args(args, resized | tensors)
    for field, tensor in tensors.items():
        if roles[field] is Role.INDEX:
            values = cast(IndexArgs, args).make_random_index(field, generator)
        elif _is_quantized(tensor, roles[field]):
            values = cast(QuantizedArgs, args).make_random_quantized(field, generator)
        else:
            continue
        # A broadcast axis stores one value.
        stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor[stored] = values[stored]
    if isinstance(inputs, ForwardInputs):
        return ForwardInputs(args, inputs.save)
    assert op_pass.forward is not None
    # `saved` has the shapes of the last results of forward, whichever outputs are among those.
    results = op_pass.forward.torch(args, True)
    saved = results[len(results) - len(inputs.saved) :]
    grad = _make_random_like(inputs.grad, args.output_shape, Role.ACTIVATION, generator)
    return BackwardInputs(args, saved, grad, inputs.needs_grad)


def get_validation_sizes(args: OpArgs, max_bytes: int) -> list[Fields]:
    """The call's sizes, shrunk to `max_bytes` with results and gradients; and a larger batch if it fits.

    Sizes keep their remainders, and so launch the same compiled kernels.
    """

    def fits_in(budget: float, batch_size: int, max_length: int) -> bool:
        fields = args.get_resized_fields(lambda size: batch_size, _make_size_limiter(max_length))
        return _count_bytes(args, fields) <= budget

    max_length, batch_size = _MAX_LENGTH, 1
    # One sample may take half of the budget, so that a batch of at least two fits.
    while max_length > _SPECIALIZATION_MODULUS and not fits_in(max_bytes / 2, 1, max_length):
        max_length //= 2
    while batch_size < 2**20 and fits_in(max_bytes, 2 * batch_size, max_length):
        batch_size *= 2
    limit_batch, limit_length = _make_size_limiter(batch_size), _make_size_limiter(max_length)
    shrunk = args.get_resized_fields(limit_batch, limit_length)
    enlarged = args.get_resized_fields(
        lambda size: limit_batch(size + batch_size * _SPECIALIZATION_MODULUS), limit_length
    )
    return [shrunk] if 2 * _count_bytes(args, shrunk) > _count_bytes(args, enlarged) else [shrunk, enlarged]


def _make_size_limiter(limit: int) -> Resize:
    def limit_size(size: int) -> int:
        if size <= limit:
            return size
        return limit - (limit - size) % _SPECIALIZATION_MODULUS if limit > _SPECIALIZATION_MODULUS else limit

    return limit_size


def _count_bytes(args: OpArgs, fields: Fields) -> int:
    tensors = {
        field: torch.empty(fields.get(field, tensor.shape), dtype=tensor.dtype, device="meta")
        for field in get_roles(type(args))
        if (tensor := getattr(args, field)) is not None
    }
    results = _resize_args(args, fields | tensors).make_empty_results(True)
    return 2 * sum(tensor.nbytes for tensor in (*tensors.values(), *results))


def _is_quantized(tensor: Tensor, role: Role) -> bool:
    return role is Role.SCALE or (role is Role.WEIGHT and tensor.itemsize == 1)


def _resize_args(args: OpArgs, fields: Fields) -> OpArgs:
    return replace_fields(args, {name: fields[name] for name in fields if getattr(args, name) is not None})


def _ensure_readable(tensor: Tensor) -> Tensor:
    """Backward holds an unsaved input as one broadcast element, but validation's forward pass reads it."""
    return tensor if any(tensor.stride()) else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _make_random_like(like: Tensor, shape: Sequence[int], role: Role, generator: torch.Generator) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=like.dtype, device=generator.device)
    strides = _get_strides_like(like, shape)
    offset = like.data_ptr() % 16 // like.itemsize
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.empty(offset + extent, dtype=like.dtype, device=generator.device)
    if role is Role.SEED:
        storage.random_(generator=generator)
    elif role is Role.MASK:
        storage.bernoulli_(0.9, generator=generator)
    elif role.is_float and not _is_quantized(like, role):
        storage.normal_(std=shape[-1] ** -0.5 if role is Role.WEIGHT else 1.0, generator=generator)
    return storage.as_strided(shape, strides, offset)


def _get_strides_like(like: Tensor, shape: Sequence[int]) -> list[int]:
    """The strides of `like`, except those that `shape` exceeds or would leave mostly unused."""
    strides, extent = list(like.stride()), 1
    for axis in sorted(range(like.ndim), key=lambda axis: (strides[axis], -axis)):
        if strides[axis] == 0:
            continue
        if not extent <= strides[axis] <= 4 * extent:
            strides[axis] = extent + (strides[axis] - extent) % _SPECIALIZATION_MODULUS
        extent += (shape[axis] - 1) * strides[axis]
    return strides
