"""Finds the quantised weights of a checkpoint, and validates them, from the headers of its files alone.

The tensors decide which layers are quantised. The lists in `config.json` have several names and pattern
syntaxes, and may be absent.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from .._ops.common.quantization import FP8_BLOCK_SIZE, MXFP4_BLOCK_SIZE
from .._runtime.sizes import cdiv

_WEIGHT_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I8": torch.int8}
_E8M0_DTYPES = {"F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8}
_FP8_SCALE_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, **_E8M0_DTYPES}


class _Header(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]


class StoredWeight(NamedTuple):
    """A quantised weight and its scale, from one checkpoint tensor each or from one for each expert."""

    values: list[_Header]
    scales: list[_Header]

    @property
    def is_fp8(self) -> bool:
        return self.values[0].dtype == "F8_E4M3"

    @property
    def is_stacked(self) -> bool:
        return len(self.values[0].shape) > 2

    def make_meta_tensors(self, name: str, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The values and the scale as loading will produce them, for the weight `name` of `[..., N, K]`."""
        source_shapes = {_get_logical_shape(header) for header in self.values}
        source_shape = source_shapes.pop()
        is_per_expert = len(source_shape) < len(shape)
        actual = (len(self.values) * source_shape[0], *source_shape[1:])
        if source_shapes or actual != ((shape[0] * shape[1], shape[2]) if is_per_expert else tuple(shape)):
            raise ValueError(
                f"config.json gives {name} the shape {list(shape)}, but the checkpoint has {len(self.values)}"
                f" quantised tensors for it, of which {self.values[0].key} unpacks to {list(source_shape)}"
            )
        tensors = []
        for (_, dtype, stored_shape), *_ in self:
            if is_per_expert:
                stored_shape = shape[0], len(self.values) * stored_shape[0] // shape[0], *stored_shape[1:]
            torch_dtype = (_WEIGHT_DTYPES | _FP8_SCALE_DTYPES)[dtype]
            tensors.append(torch.empty(stored_shape, dtype=torch_dtype, device="meta"))
        return tensors[0], tensors[1]


def find_quantized_weights(
    model: Any, files: Sequence[str], conversions: Sequence[Any]
) -> dict[str, StoredWeight]:
    """By parameter name, after the renamings and converters in `conversions`."""
    headers, state_dict = _read_headers(files), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    operations = {pattern: each.operations for each in converters for pattern in each.source_patterns}
    weights: dict[str, StoredWeight] = collections.defaultdict(lambda: StoredWeight([], []))
    for key, header in headers.items():
        if not (header.dtype in _WEIGHT_DTYPES or header.dtype.startswith(("F8", "F4"))):
            continue
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state_dict)
        if name not in state_dict:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, state_dict)
        if name not in state_dict or not state_dict[name].is_floating_point():
            continue  # A scale, or a layer that the model does not have.
        if not all(isinstance(each, MergeModulelist | Concatenate) for each in operations.get(pattern, ())):
            raise ValueError(
                f"{key} cannot stay quantised, since loading applies {operations[pattern]} to it"
            )
        weights[name].values.append(header)
        weights[name].scales.append(_find_scale(header, headers))
    for name, weight in weights.items():
        for tensors in weight:
            if len(dtypes := {header.dtype for header in tensors}) > 1:
                raise ValueError(f"the checkpoint's tensors for {name} mix the dtypes {sorted(dtypes)}")
    return dict(weights)


def _read_headers(files: Sequence[str]) -> dict[str, _Header]:
    headers = {}
    for path in files:
        if not path.endswith(".safetensors"):
            raise ValueError(f"the checkpoint must consist of .safetensors files, got {path}")
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                tensor = file.get_slice(key)
                headers[key] = _Header(key, tensor.get_dtype(), tuple(tensor.get_shape()))
    return headers


def _get_logical_shape(values: _Header) -> tuple[int, ...]:
    if values.dtype == "F8_E4M3":
        return values.shape
    leading_count = min(len(values.shape) - 1, 2)  # gpt-oss splits the last axis into blocks.
    return *values.shape[:leading_count], 2 * math.prod(values.shape[leading_count:])


def _find_scale(values: _Header, headers: dict[str, _Header]) -> _Header:
    key, is_fp8 = values.key, values.dtype == "F8_E4M3"
    if values.dtype not in _WEIGHT_DTYPES or len(values.shape) < 2:
        raise ValueError(
            f"{key} must be a matrix of F8_E4M3, or of MXFP4 in I8 or U8, got {values.dtype} "
            f"of the shape {list(values.shape)}"
        )
    if key.endswith("_blocks"):
        scale_keys = [f"{key.removesuffix('_blocks')}_scales"]
    else:
        scale_keys = [f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale"]
    scale = next((headers[scale_key] for scale_key in scale_keys if scale_key in headers), None)
    if scale is None:
        raise ValueError(f"the checkpoint has no scale for {key}: expected {' or '.join(scale_keys)}")

    *batch, N, K = _get_logical_shape(values)
    block_n, block_k = (FP8_BLOCK_SIZE, FP8_BLOCK_SIZE) if is_fp8 else (1, MXFP4_BLOCK_SIZE)
    shape = *batch, cdiv(N, block_n), cdiv(K, block_k)
    dtypes = _FP8_SCALE_DTYPES if is_fp8 else _E8M0_DTYPES
    if scale.shape != shape or scale.dtype not in dtypes:
        raise ValueError(
            f"{scale.key} must have the shape {list(shape)} and a dtype in {list(dtypes)}, "
            f"got {list(scale.shape)} and {scale.dtype}"
        )
    return scale
