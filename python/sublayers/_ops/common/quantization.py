"""Weights `[..., N, K]` stored in block FP8 or MXFP4: their shapes, checks and dequantisation in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import checks
from ..._runtime.sizes import cdiv

FP8_BLOCK_SIZE = 128  # along both axes; the last block of each may be partial
MXFP4_BLOCK_SIZE = 32  # along K

_FORMATS = {torch.float8_e4m3fn: "fp8", torch.uint8: "mxfp4"}
_SCALE_DTYPES = {"fp8": (torch.float32, torch.float8_e8m0fnu), "mxfp4": (torch.uint8, torch.float8_e8m0fnu)}
_MAX_VALUES = {"fp8": 448.0, "mxfp4": 6.0}


def get_format(values: Tensor) -> str | None:
    """Return "fp8" or "mxfp4", or None for a weight that is not quantised."""
    return _FORMATS.get(values.dtype)


def get_logical_shape(values: Tensor) -> tuple[int, ...]:
    """The shape of the dequantised weight."""
    return *values.shape[:-1], values.shape[-1] * (2 if get_format(values) == "mxfp4" else 1)


def has_split_scale(values: Tensor, scale: Tensor | None) -> bool:
    """Whether each half of an FP8 weight's rows has its own blocks, as a stacked gate and up may."""
    return scale is not None and get_format(values) == "fp8" and scale.ndim > values.ndim


def get_stored_shapes(values: Tensor, scale: Tensor, shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The shapes of values and a scale of this format, for the logical `shape`."""
    *batch, N, K = shape
    if get_format(values) == "fp8":
        rows = (
            (2, cdiv(N // 2, FP8_BLOCK_SIZE))
            if has_split_scale(values, scale)
            else (cdiv(N, FP8_BLOCK_SIZE),)
        )
        return tuple(shape), (*batch, *rows, cdiv(K, FP8_BLOCK_SIZE))
    return (*batch, N, K // 2), (*batch, N, K // MXFP4_BLOCK_SIZE)


def dequantize(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight `[..., N, K]` in `dtype`, rounded once. Scratch is up to two float32 copies."""
    if has_split_scale(values, scale):
        return dequantize(values.unflatten(-2, (2, values.shape[-2] // 2)), scale, dtype).flatten(-3, -2)
    compute_dtype = torch.promote_types(dtype, torch.float32)
    scale = decode_scale(scale).to(compute_dtype)
    if get_format(values) == "fp8":
        weight, block_size = values.to(compute_dtype), FP8_BLOCK_SIZE
        scale = scale.repeat_interleave(block_size, -2)[..., : values.shape[-2], :]
    else:
        weight, block_size = _decode_e2m1(values, compute_dtype), MXFP4_BLOCK_SIZE
    K, num_blocks = weight.shape[-1], scale.shape[-1]
    if K % block_size:
        weight = F.pad(weight, (0, num_blocks * block_size - K))
    blocks = weight.reshape(*weight.shape[:-1], num_blocks, block_size).mul_(scale.unsqueeze(-1))
    return blocks.flatten(-2)[..., :K].to(dtype)


def decode_scale(scale: Tensor) -> Tensor:
    """The multipliers in float32. An E8M0 byte is `2 ** (byte - 127)`, and 255 is NaN."""
    if scale.dtype != torch.uint8:
        return scale.float()
    # `torch.jit.trace` cannot record a view as another dtype, nor export `exp2` to ONNX.
    return (2.0 ** (scale.float() - 127)).masked_fill(scale == 255, torch.nan)


def compute_magnitude_bounds(values: Tensor, scale: Tensor) -> Tensor:
    """A float32 upper bound of the magnitudes of each expert, from its scale alone."""
    axes = tuple(range(1, scale.ndim))
    if scale.dtype == torch.float32:
        maxima = torch.linalg.vector_norm(scale, torch.inf, dim=axes)
    else:
        maxima = decode_scale(scale.view(torch.uint8).amax(axes))
    return maxima * _MAX_VALUES[_FORMATS[values.dtype]]


def make_random_values(like: Tensor, generator: torch.Generator) -> Tensor:
    """Finite values with a standard deviation near 3, in the shape and format of `like`."""
    values = torch.empty(like.shape, dtype=torch.uint8, device=generator.device).random_(generator=generator)
    if get_format(like) == "mxfp4":
        return values
    # Keep the sign, the mantissa and two bits of the exponent: magnitudes from 0.5 to 7.5.
    return values.bitwise_and_(0b10011111).add_(0b00110000).view(like.dtype)


def make_random_scale(like: Tensor, in_features: int, generator: torch.Generator) -> Tensor:
    """Scales with which `make_random_values` roughly preserves the variance of `in_features` inputs."""
    scale = torch.rand(like.shape, generator=generator, device=generator.device, dtype=torch.float32)
    scale = scale.mul_(3).exp2_().mul_(max(in_features, 1) ** -0.5 / 12)
    return scale if like.dtype == torch.float32 else scale.to(torch.float8_e8m0fnu).view(like.dtype)


def check_quantized(name: str, values: Any, scale_name: str, scale: Any, x: Tensor) -> None:
    """Check a frozen stack of weights `[experts, N, K]`, and its scale, for the input `x`."""
    for tensor_name, tensor in ((name, values), (scale_name, scale)):
        checks.check_tensor(tensor_name, tensor, "x", x)
        if tensor.requires_grad:
            raise ValueError(
                f"{tensor_name} must not require a gradient, since a quantised weight is frozen: call "
                "requires_grad_(False), and train a LoRA adapter"
            )
    if (weight_format := get_format(values)) is None:
        raise TypeError(
            f"{name} must be torch.float8_e4m3fn or torch.uint8 if {scale_name} is given, got {values.dtype}"
        )
    if scale.dtype not in (dtypes := _SCALE_DTYPES[weight_format]):
        raise TypeError(
            f"{scale_name} must be {dtypes[0]} or {dtypes[1]} if {name} is {values.dtype}, got {scale.dtype}"
        )
    checks.check_ndim(name, values, "[experts, N, K], or [experts, N, K / 2] in MXFP4", 3, 3)
    shape = get_logical_shape(values)
    if weight_format == "mxfp4" and shape[2] % MXFP4_BLOCK_SIZE:
        raise ValueError(
            f"{name} must have the shape [experts, N, K / 2] with K a multiple of {MXFP4_BLOCK_SIZE}, "
            f"got {list(values.shape)}"
        )
    layout = "[experts, ceil(N / 128), ceil(K / 128)]" if weight_format == "fp8" else "[experts, N, K / 32]"
    if has_split_scale(values, scale):
        layout = "[experts, 2, ceil(N / 2 / 128), ceil(K / 128)]"
        if shape[1] % 2:
            raise ValueError(f"{name} must have an even N if {scale_name} is {layout}, got {list(shape)}")
    checks.check_shape(scale_name, scale, get_stored_shapes(values, scale, shape)[1], layout)


def _decode_e2m1(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Both nibbles of each byte. The table is computed, since a CUDA graph cannot copy one from the host."""
    codes = torch.arange(8, dtype=dtype, device=values.device)
    magnitudes = (codes / 2).maximum(codes - 2).maximum(2 * codes - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    nibbles = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([nibbles.expand(16, 16), nibbles[:, None].expand(16, 16)], 2).view(256, 2)
    return F.embedding(values.int(), pairs).flatten(-2)
