"""Unusual memory layouts. Each function takes a tensor, and allocates an empty one of its shape."""

import math

import torch

from sublayers._testing.opinfo import get_float_tensors


def apply_layout(arguments, layout):
    return arguments | {
        name: layout(tensor).copy_(tensor) for name, tensor in get_float_tensors(arguments).items()
    }


def _make_nan_buffer(like, shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 1)


def make_misaligned(tensor):
    return _make_nan_buffer(tensor, (tensor.numel() + 1,))[1:].view(tensor.shape)


def make_padded_rows(tensor):
    return _make_nan_buffer(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 12))[..., : tensor.shape[-1]]


def make_strided(tensor):
    return _make_nan_buffer(tensor, (*tensor.shape, 2))[..., 0]


def make_transposed(tensor):
    return tensor.new_empty(tensor.shape[::-1]).permute(*reversed(range(tensor.ndim)))


def make_far_rows(tensor):
    """The last rows are past 2^31 elements, in memory that is never touched and so costs nothing."""
    rows = math.prod(tensor.shape[:-1])
    if rows < 3:
        return torch.empty_like(tensor)
    stride = -(-(2**31) // (rows - 1) // 16) * 16
    storage = tensor.new_empty((rows - 1) * stride + tensor.shape[-1])
    return storage.as_strided((rows, tensor.shape[-1]), (stride, 1)).view(tensor.shape)


def make_far_tokens(tensor):
    """As `make_far_rows`, but axis -2 has the largest stride."""
    return (
        make_far_rows(tensor.movedim(-2, 0)).movedim(0, -2) if tensor.ndim > 2 else torch.empty_like(tensor)
    )
