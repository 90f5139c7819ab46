"""The structs of csrc/rel_attention/params.h, which describes their fields."""

from typing import NamedTuple

from torch import Tensor

from ...triton_kernels.rel_attention import tiling
from ..common.cuda_params import DropoutParams

MAX_ROW_STRIDE = 2**29  # of q, k, v and r: the kernels hold it in bytes as an int32


class Tensor4(NamedTuple):
    data: Tensor | None
    strides: tuple[int, int, int, int]
    row_bytes: int


def make_tensor4(tensor: Tensor | None, is_packed: bool = False) -> Tensor4:
    """Axes of size 1 and a missing last axis broadcast. If `is_packed`, the batch stride is the row's."""
    batch, head, row, col = (*tiling.get_strides(tensor), 0)[:4]
    return Tensor4(tensor, (row if is_packed else batch, head, row, col), 2 * min(row, MAX_ROW_STRIDE))


class MaskBoundsParams(NamedTuple):
    mask: Tensor4
    bounds: Tensor
    num_heads: int
    num_tiles: int
    tile_rows: int
    num_rows: int
    num_cols: int
    batch_size: int


class Masks(NamedTuple):
    query_length: int
    key_length: int
    left: int
    right: int
    chunk_size: int
    left_chunks: int
    key_mask: Tensor4
    attn_mask: Tensor4
    key_bounds: Tensor4
    attn_bounds: Tensor4
    query_mask: Tensor4
    query_bounds: Tensor4


class Attention(NamedTuple):
    q: Tensor4
    k: Tensor4
    v: Tensor4
    r: Tensor4
    content_bias: Tensor4
    position_bias: Tensor4
    masks: Masks
    batch_size: int
    num_heads: int
    head_size: int
    value_size: int
    table_length: int
    table_offset: int
    scale: float
    dtype: int
    dropout: DropoutParams
    is_extended: bool
    cu_seqlens: Tensor | None
    num_sequences: int
    max_seqlen: int


class FwdParams(NamedTuple):
    attention: Attention
    output: Tensor4
    out_lo: Tensor4
    lse: Tensor4
    partials: Tensor | None
    num_splits: int


class BwdParams(NamedTuple):
    attention: Attention
    grad: Tensor4
    output: Tensor4
    out_lo: Tensor4
    lse: Tensor4
    packed: Tensor
    row_stats: Tensor
    grad_k: Tensor4
    grad_v: Tensor4
    dq_accum: Tensor4
    dr_accum: Tensor4
    dq_split_stride: int
    dr_split_stride: int
    bias_partials: Tensor | None
    num_splits: int
