"""Validates the arguments of `rel_attention` and `rel_attention_varlen`, and builds `AttentionArgs`."""

import math
from typing import Any

from torch import SymFloat, SymInt, Tensor

from ..._runtime import checks, compat
from ..._runtime.args import replace_fields
from ..common.band import Band
from .args import AttentionArgs

_OPTIONAL_TENSORS = ("r", "content_bias", "position_bias", "r_key", "distance_bias", "bias_gate")


def validate_attention_args(
    q: Any,
    k: Any,
    v: Any,
    r: Any,
    content_bias: Any = None,
    position_bias: Any = None,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    chunk: Any = None,
    key_mask: Any = None,
    attn_mask: Any = None,
    zero_index: Any = None,
    dropout_p: Any = 0.0,
    r_key: Any = None,
    distance_bias: Any = None,
    bias_gate: Any = None,
    clamp: Any = False,
    query_mask: Any = None,
) -> AttentionArgs:
    args = AttentionArgs(
        *(q, k, v, r, content_bias, position_bias, key_mask, attn_mask, scale),
        *(*check_band(causal, window, chunk), zero_index, dropout_p, None),
        *(r_key, distance_bias, bias_gate, clamp, query_mask),
    )
    _check_tensors(args, ("[B, H, Lq, D]", "[B, H, Lk, D]", "[B, H, Lk, Dv]"))
    batch, num_heads, query_length, size = q.shape
    checks.check_shape("k", k, (batch, num_heads, k.shape[2], size), "[B, H, Lk, D]")
    checks.check_shape("v", v, (batch, num_heads, k.shape[2], v.shape[3]), "[B, H, Lk, Dv]")
    checks.check_shape("bias_gate", bias_gate, (batch, num_heads, query_length), "[B, H, Lq]")
    _check_masks(q, k, query_mask, key_mask, attn_mask)
    args = _resolve_options(args, k.shape[2])
    _check_terms(args, batch)
    _check_table_length(args, query_length, k.shape[2], "Lq = {} and Lk = {}")
    return args


def validate_varlen_args(
    q: Any,
    k: Any,
    v: Any,
    r: Any,
    cu_seqlens: Any,
    max_seqlen: Any,
    content_bias: Any = None,
    position_bias: Any = None,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    chunk: Any = None,
    zero_index: Any = None,
    dropout_p: Any = 0.0,
    r_key: Any = None,
    distance_bias: Any = None,
    bias_gate: Any = None,
    clamp: Any = False,
) -> AttentionArgs:
    args = AttentionArgs(
        *(q, k, v, r, content_bias, position_bias, None, None, scale),
        *(*check_band(causal, window, chunk), zero_index, dropout_p, None),
        *(r_key, distance_bias, bias_gate, clamp, None, cu_seqlens, max_seqlen),
    )
    _check_tensors(args, ("[T, H, D]", "[T, H, D]", "[T, H, Dv]"))
    checks.check_shape("k", k, q.shape, "[T, H, D]")
    checks.check_shape("v", v, (*q.shape[:2], v.shape[2]), "[T, H, Dv]")
    checks.check_shape("bias_gate", bias_gate, q.shape[:2], "[T, H]")
    checks.check_index("cu_seqlens", cu_seqlens, "q", q)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have the shape [B + 1], got {list(cu_seqlens.shape)}")
    _check_integer("max_seqlen", max_seqlen, 0)
    args = _resolve_options(args, max_seqlen)
    _check_terms(args, None)
    if zero_index is None:
        _check_table_length(args, max_seqlen, max_seqlen, "max_seqlen = {}")
    else:  # `max_seqlen` may be any upper bound
        _check_table_length(args, 1, 1, "a single token")
    return args


def _check_tensors(args: AttentionArgs, layouts: tuple[str, str, str]) -> None:
    """The dtypes and devices of the floating-point tensors, and the ranks of `q`, `k` and `v`."""
    q, required = args.q, {"q": args.q, "k": args.k, "v": args.v}
    optional = {name: getattr(args, name) for name in _OPTIONAL_TENSORS}
    checks.check_float_tensors(required, optional, may_be_float32=("distance_bias",))
    ndim = layouts[0].count(",") + 1
    for (name, tensor), layout in zip(required.items(), layouts, strict=True):
        checks.check_ndim(name, tensor, layout, min_ndim=ndim, max_ndim=ndim)
    if q.shape[-1] == 0:
        raise ValueError(f"q must have the shape {layouts[0]} with D at least 1, got {list(q.shape)}")


def _check_terms(args: AttentionArgs, batch: int | None) -> None:
    """Packed sequences have no `batch`, and so no per-sample tables."""
    num_heads, size = args.q.shape[1], args.q.shape[-1]
    checks.check_shape("content_bias", args.content_bias, (num_heads, size), "[H, D]")
    checks.check_shape("position_bias", args.position_bias, (num_heads, size), "[H, D]")
    if args.position_bias is not None and args.r is None:
        raise ValueError("position_bias must come with r, which it multiplies, got r=None")
    if args.bias_gate is not None and args.distance_bias is None:
        raise ValueError(
            "bias_gate must come with distance_bias, which it multiplies, got distance_bias=None"
        )

    lengths = []
    for name, table in (("r", args.r), ("r_key", args.r_key)):
        if table is None:
            continue
        layouts = "[H, R, D]" if batch is None else "[H, R, D] or [B, H, R, D]"
        checks.check_ndim(name, table, layouts, min_ndim=3, max_ndim=3 if batch is None else 4)
        shape = 1 if table.shape[-3] == 1 else num_heads, table.shape[-2], size
        if batch is None or table.ndim == 3:
            checks.check_shape(name, table, shape, "[H, R, D]")
        else:
            checks.check_shape(name, table, (1 if table.shape[0] == 1 else batch, *shape), "[B, H, R, D]")
        lengths.append((name, table.shape[-2]))
    if (bias := args.distance_bias) is not None:
        checks.check_ndim("distance_bias", bias, "[H, R]", min_ndim=2, max_ndim=2)
        checks.check_shape(
            "distance_bias", bias, (1 if bias.shape[0] == 1 else num_heads, bias.shape[1]), "[H, R]"
        )
        lengths.append(("distance_bias", bias.shape[1]))
    for name, length in lengths[1:]:
        if length != lengths[0][1]:
            raise ValueError(
                f"{name} must have as many rows as {lengths[0][0]}, R = {lengths[0][1]}, got {length}"
            )


def _check_masks(q: Tensor, k: Tensor, query_mask: Any, key_mask: Any, attn_mask: Any) -> None:
    checks.check_mask("query_mask", query_mask, "q", q)
    checks.check_mask("key_mask", key_mask, "q", q)
    checks.check_mask("attn_mask", attn_mask, "q", q)
    checks.check_shape("query_mask", query_mask, (q.shape[0], q.shape[2]), "[B, Lq]")
    checks.check_shape("key_mask", key_mask, (q.shape[0], k.shape[2]), "[B, Lk]")
    if attn_mask is None:
        return
    scores = [*q.shape[:3], k.shape[2]]
    pairs = zip(attn_mask.shape[::-1], scores[::-1], strict=False)
    if attn_mask.ndim > 4 or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"attn_mask must broadcast to [B, H, Lq, Lk] = {scores}, got {list(attn_mask.shape)}"
        )


def check_band(causal: Any, window: Any, chunk: Any) -> Band:
    if window is not None:
        _check_pair("window", window, "(left, right)")
        _check_bound("window's left", window[0])
        _check_bound("window's right", window[1])
    if chunk is not None:
        _check_pair("chunk", chunk, "(size, left_chunks)")
        _check_integer("chunk's size", chunk[0], 1)
        _check_bound("chunk's left_chunks", chunk[1])
    return Band.from_options(checks.check_bool("causal", causal), window, chunk)


def _check_pair(name: str, value: Any, layout: str) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair {layout} or None, got {value!r}")


def _check_bound(name: str, value: Any) -> None:
    if value is not None:
        _check_integer(name, value, 0, ", or None for unbounded")


def _check_integer(name: str, value: Any, min_value: int, alternative: str = "") -> None:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer{alternative}, got {value!r}")
    if value < min_value:
        raise ValueError(f"{name} must be at least {min_value}{alternative}, got {value}")


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return compat.is_tracing()  # which makes a tensor of every size
    return isinstance(value, int | SymInt) and not isinstance(value, bool)


def _resolve_options(args: AttentionArgs, key_length: int) -> AttentionArgs:
    """Check `scale`, `zero_index`, `clamp` and `dropout_p`, and fill in their defaults."""
    scale, zero_index = args.scale, args.zero_index
    if scale is None:
        scale = int(args.q.shape[-1]) ** -0.5
    if isinstance(scale, bool) or not isinstance(scale, int | float | SymFloat):
        raise TypeError(f"scale must be a number or None, got {scale!r}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale!r}")
    if zero_index is not None and not _is_integer(zero_index):
        raise TypeError(f"zero_index must be an integer or None, got {zero_index!r}")
    if checks.check_bool("clamp", args.clamp) and zero_index is None:
        raise ValueError("clamp=True requires zero_index, the tables' row for distance 0, got None")
    zero_index = key_length - 1 if zero_index is None else zero_index
    dropout_p = checks.check_probability("dropout_p", args.dropout_p)
    return replace_fields(args, {"scale": float(scale), "zero_index": zero_index, "dropout_p": dropout_p})


def _check_table_length(args: AttentionArgs, query_length: int, key_length: int, lengths: str) -> None:
    num_rows, zero_index = args.table_length, args.zero_index
    if num_rows is None or query_length == 0 or key_length == 0:
        return
    name = "r" if args.r is not None else "r_key" if args.r_key is not None else "distance_bias"
    if args.clamp:
        if num_rows == 0:
            raise ValueError(f"{name} must have at least 1 row to clamp to, got 0")
        return
    if isinstance(query_length, Tensor):  # as every size is under `torch.jit.trace`
        query_length, key_length = int(query_length), int(key_length)
    min_distance, max_distance = args.band.get_distance_range(query_length, key_length)
    if zero_index < max_distance or zero_index - min_distance >= num_rows:
        raise ValueError(
            f"{name} must have the rows {zero_index - max_distance} to {zero_index - min_distance}, "
            f"got {num_rows} rows: with {lengths.format(query_length, key_length)}, the distances "
            f"{max_distance} down to {min_distance} are unmasked, and zero_index = {zero_index}. Lengthen "
            "the table, move zero_index, pass clamp=True, or mask distances with causal, window or chunk"
        )
