"""The arguments that the kernels share. An unused tensor is None.

Triton specialises a kernel on every integer in a tuple (is it 1? a multiple of 16?), despite
`do_not_specialize`. That suits strides. The sizes in UNSPECIALIZED vary between batches and must not cause a
compilation, so they are flat arguments.
"""

from typing import Any, NamedTuple

KernelArgs = dict[str, Any]

UNSPECIALIZED = (
    *("num_heads", "query_length", "key_length", "num_sequences", "table_length", "table_offset"),
    *("left", "right", "chunk_size", "left_chunks", "drop_threshold"),
)


class Inputs(NamedTuple):
    k: Any  # [B, H, Lk, D]; k, v and r have the layout of `rows.Rows`
    v: Any  # [B, H, Lk, Dv]
    r: Any  # [B or 1, H or 1, R, D]
    distance_bias: Any  # [1, H or 1, R, 1], float32, with a row stride of 1
    query_mask: Any  # [B, Lq], contiguous
    key_mask: Any  # [B, Lk], contiguous
    attn_mask: Any  # [B, H, Lq, Lk]
    cu_seqlens: Any  # [num_sequences + 1], contiguous
    seed: Any
    # `preprocess.py` fills the rest. The first three carry the factor scale * log2(e).
    r_key: Any  # shaped as r, in reverse row order
    r_bias: Any  # [B or 1, H, R, 1]: (position_bias - content_bias) . r
    key_clamp_terms: Any  # [B * H * Lk, 2]: k . r_key for the first and last row, with `clamp`
    query_bounds: Any  # [B, 3]: see `mask_bounds.py`
    key_bounds: Any


class Strides(NamedTuple):
    """Four strides each. Triton 3.6 loses the constexprs of a nested tuple that has a None sibling."""

    k: Any
    v: Any
    r: Any
    r_key: Any
    r_bias: Any
    distance_bias: Any
    attn_mask: Any


class QueryInputs(NamedTuple):
    """The inputs of `position.load_queries`."""

    q: Any
    content_bias: Any  # [H, D], contiguous
    position_bias: Any
    bias_gate: Any  # [B, H, Lq, 1]


class PackedQueries(NamedTuple):
    """Contiguous tensors with a row for each of the B * H * Lq queries, which `preprocess.py` fills."""

    q: Any  # [rows, padded D]: scale * log2(e) * (q + content_bias)
    dout: Any  # [rows, padded Dv]
    lse: Any
    delta: Any
    gates: Any
    clamp_terms: Any  # [rows, 2]: the position terms of the first and last table row, with `clamp`
    # [rows, 2], only in float32 without TF32: each row's sums of `p` and of `ds`
    row_sums: Any = None


class TableAccums(NamedTuple):
    """Float32 accumulators `[num_copies, H, R + 2 * pad_rows, ...]` for `bwd_postprocess.py`.

    Tiles that extend past a table fall in the padding rows, so the atomics need no mask.
    """

    r: Any = None  # rows of padded D: ds_unshifted^T @ PackedQueries.q
    r_bias: Any = None  # the column sums of `ds_unshifted`
    distance_bias: Any = None
    r_key: Any = None  # rows of padded D, in reverse order, without the scale
