"""The structs of csrc/token_mix/params.h, which describes their fields."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.cuda_params import DropoutParams


class TensorRef(NamedTuple):
    data: Tensor | None
    batch_stride: int
    token_stride: int
    is_fp32: bool


def make_ref(x: Tensor | None) -> TensorRef:
    if x is None:
        return TensorRef(None, 0, 0, False)
    return TensorRef(x, x.stride(0) * (len(x) > 1), x.stride(1) * (x.shape[1] > 1), x.dtype == torch.float32)


class Heads(NamedTuple):
    num_heads: int
    dim: int


class Norm(NamedTuple):
    stats: Tensor | None
    weight: TensorRef
    bias: TensorRef


class Layer(NamedTuple):
    packed: Tensor | None
    bias: Tensor | None
    seqlen_in: int
    is_toeplitz: bool
    triangle: int


class Extent(NamedTuple):
    batch_size: int
    seqlen_out: int
    heads: Heads
    first_row: int
    num_m_tiles: int


class TokenWeight(NamedTuple):
    data: Tensor | None
    head_stride: int
    row_stride: int
    col_stride: int


class PackParams(NamedTuple):
    weights: tuple[TokenWeight, TokenWeight]
    layers: tuple[Layer, Layer]
    extent: Extent


class MatmulParams(NamedTuple):
    x: TensorRef
    residual: TensorRef
    y: TensorRef
    norm: Norm
    layer: Layer
    extent: Extent
    activation: int
    dropout: DropoutParams
    dtype: int


class MlpParams(NamedTuple):
    x: TensorRef
    y: TensorRef
    norm: Norm
    w1: TokenWeight
    w2: TokenWeight
    b1: Tensor | None
    b2: Tensor | None
    packed: Tensor
    padded_b2: Tensor
    batch_size: int
    seqlen_in: int
    hidden_size: int
    seqlen_out: int
    max_tokens: int
    heads: Heads
    activation: int
    dropout: DropoutParams
    has_residual: bool
    dtype: int


class HiddenBackwardParams(NamedTuple):
    operands: tuple[TensorRef, TensorRef]
    layers: tuple[Layer, Layer]
    grad_preact: TensorRef
    postact: TensorRef
    extent: Extent
    activation: int
    dropout: DropoutParams
    dtype: int


class GateParams(NamedTuple):
    v: TensorRef
    u: TensorRef
    extra: TensorRef
    grad: TensorRef
    out: TensorRef
    grad_u: TensorRef
    norm: Norm
    mask: Tensor | None
    layer: Layer
    extent: Extent
    input_activation: int
    gate_activation: int
    dtype: int


class WeightGradParams(NamedTuple):
    grad: TensorRef
    x: TensorRef
    partials: Tensor
    bias_partials: Tensor | None
    batch_size: int
    seqlen_out: int
    seqlen_in: int
    heads: Heads
    num_splits: int
    is_causal: bool
    is_toeplitz: bool
    dtype: int


class BiasGradParams(NamedTuple):
    grad: TensorRef
    partials: Tensor
    batch_size: int
    seqlen: int
    heads: Heads
    dtype: int


class Source(NamedTuple):
    x: TensorRef
    norm: Norm
    mask: Tensor | None
    batch_size: int
    seqlen: int
    num_channels: int
    activation: int


class NormParams(NamedTuple):
    source: Source
    out: TensorRef
    computes_stats: bool
    eps: float
    num_threads: int
    dtype: int


class NormBackwardParams(NamedTuple):
    source: Source
    grad: TensorRef
    residual: TensorRef
    grad_x: TensorRef
    partials: TensorRef
    num_threads: int
    num_blocks: int
    dtype: int


class ReduceItem(NamedTuple):
    partials: Tensor | None = None
    out: Tensor | None = None
    has_fp32_partials: bool = False
    has_fp32_out: bool = False
    first_block: int = 0
    tile_cols: int = 0
    num_partials: int = 0
    num_rows: int = 0
    num_cols: int = 0
    partial_stride: int = 0
    head_stride: int = 0
    row_stride: int = 0
    col_stride: int = 0


class ReduceParams(NamedTuple):
    work_items: tuple[ReduceItem, ReduceItem, ReduceItem, ReduceItem, ReduceItem, ReduceItem]
    num_blocks: int
    dtype: int
