"""The OpInfo of relative attention."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._ops.rel_attention import api as ops
from ..._ops.rel_attention import reference
from ..opinfo import Arguments, BadInput, Causality, Mutation, OpInfo, TensorFactory
from .builders import BF16, F16, F32, map_input, sample_builder, set_value

Change = Callable[[Arguments], Arguments]


def make_tensors(
    factory: TensorFactory,
    shape: tuple[int, int, int, int, int],
    value_size: int | None = None,
    rows: int | None = None,
    offset: float = 0.0,
) -> Arguments:
    """For the shape (B, H, Lq, Lk, D). `k`, `v` and `r` have the mean `offset`."""
    batch, heads, query_length, key_length, size = shape
    rows = max(query_length + key_length - 1, 0) if rows is None else rows
    return {
        "q": factory.normal(batch, heads, query_length, size),
        "k": factory.normal(batch, heads, key_length, size, mean=offset),
        "v": factory.normal(
            batch, heads, key_length, size if value_size is None else value_size, mean=offset
        ),
        "r": factory.normal(heads, rows, size, mean=offset),
        "content_bias": factory.normal(heads, size, std=0.5),
        "position_bias": factory.normal(heads, size, std=0.5),
    }


@sample_builder
def _make_sample(
    factory: TensorFactory,
    shape: tuple[int, int, int, int, int],
    *changes: Change,
    value_size: int | None = None,
    rows: int | None = None,
    offset: float = 0.0,
    **options: Any,
) -> Arguments:
    arguments = make_tensors(factory, shape, value_size, rows, offset) | options
    for change in changes:
        arguments |= change(arguments)
    return arguments


def _clamp_table(rows: int, zero_index: int) -> dict[str, Any]:
    return {"rows": rows, "zero_index": zero_index, "clamp": True}


def _make_random_mask(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7


def _mask_random_keys(arguments: Arguments) -> Arguments:
    return {"key_mask": _make_random_mask(arguments["k"].shape[0], arguments["k"].shape[2])}


def _pad_keys(*intervals: tuple[int, int]) -> Change:
    """Each sample has one interval of unmasked keys."""

    def change(arguments: Arguments) -> Arguments:
        keys = torch.arange(arguments["k"].shape[2])
        return {"key_mask": torch.stack([(first <= keys) & (keys < end) for first, end in intervals])}

    return change


def _fill_padding_with_nan(*names: str) -> Change:
    def change(arguments: Arguments) -> Arguments:
        mask = arguments["key_mask"].to(arguments["k"].device)[:, None, :, None]
        return {name: torch.where(mask, arguments[name], torch.nan) for name in names}

    return change


def _add_attn_mask(*shape: int) -> Change:
    return lambda arguments: {"attn_mask": _make_random_mask(*shape)}


def _mask_documents(*lengths: int) -> Change:
    """Packed sequences in a block-diagonal mask, followed by fully masked tokens."""

    def change(arguments: Arguments) -> Arguments:
        rest = arguments["k"].shape[2] - sum(lengths)
        blocks = [torch.ones(length, length) for length in lengths]
        return {"attn_mask": torch.block_diag(*blocks, torch.zeros(rest, rest)).bool()}

    return change


def _omit_args(*names: str) -> Change:
    return lambda arguments: dict.fromkeys(names)


def _batch_table(arguments: Arguments) -> Arguments:
    return {"r": torch.stack([arguments["r"].roll(shift, 1) for shift in range(len(arguments["q"]))])}


def _expand_table(arguments: Arguments) -> Arguments:
    return {"r": arguments["r"].expand(len(arguments["q"]), -1, -1, -1)}


def _expand_table_row(arguments: Arguments) -> Arguments:
    return {"r": arguments["r"][:, :1].expand_as(arguments["r"])}


def _use_blhd_layout(arguments: Arguments) -> Arguments:
    return {name: arguments[name].transpose(-3, -2).contiguous().transpose(-3, -2) for name in "qkvr"}


def _set_tables(*names: str, heads: int | None = None, dtype: torch.dtype | None = None) -> Change:
    """These of `r`, `r_key`, `distance_bias` and `bias_gate`, with values taken from `r` and `q`."""

    def change(arguments: Arguments) -> Arguments:
        r = arguments["r"][:heads]
        terms = {
            "r": r,
            "r_key": r.flip(1, 2),
            "distance_bias": r[..., 0].roll(1, 1).to(dtype or r.dtype),
            "bias_gate": arguments["q"][..., 0].roll(1, -1) + 1,
        }
        absent = {} if "r" in names else {"r": None, "position_bias": None}
        return {name: terms[name] for name in names} | absent

    return change


def _pad_queries(arguments: Arguments) -> Arguments:
    """Use `key_mask` for the queries too, with NaN in every masked row."""
    mask = arguments["key_mask"]
    changes = {"query_mask": mask} | _fill_padding_with_nan("q", "k", "v")(arguments)
    if (gate := arguments.get("bias_gate")) is not None:
        changes["bias_gate"] = torch.where(mask.to(gate.device)[:, None], gate, torch.nan)
    return changes


def _mask_random_queries(arguments: Arguments) -> Arguments:
    return {"query_mask": _make_random_mask(*arguments["q"].shape[::2]).flip(1)}


@sample_builder
def _make_packed_sample(
    factory: TensorFactory,
    lengths: tuple[int, ...],
    heads: int,
    size: int,
    *changes: Change,
    num_pad: int = 0,
    rows: int | None = None,
    **options: Any,
) -> Arguments:
    """`num_pad` tokens of NaN follow the last sequence."""
    tokens, max_seqlen = sum(lengths) + num_pad, max(lengths, default=0)
    arguments = make_tensors(
        factory, (1, heads, tokens, tokens, size), rows=rows or max(2 * max_seqlen - 1, 0)
    )
    for change in changes:
        arguments |= change(arguments)
    for field in arguments.keys() & {"q", "k", "v", "bias_gate"}:
        arguments[field] = arguments[field][0].transpose(0, 1).contiguous()
        arguments[field][sum(lengths) :] = torch.nan
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return arguments | {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen} | options


def _overflow_float16(arguments: Arguments) -> Arguments:
    """With the sample's scale, the scores are those of unit tensors."""
    return {name: arguments[name] * 128 for name in ("q", "k", "r", "content_bias", "position_bias")}


_BASIC = _make_sample("basic", BF16, (2, 2, 11, 70, 16), _mask_random_keys, _add_attn_mask(2, 1, 11, 70))
_CAUSAL = _make_sample("causal-memory", F16, (1, 1, 70, 100, 32), rows=100, causal=True)
_NO_BIASES = _omit_args("content_bias", "position_bias")
_EVERY_TABLE = _set_tables("r", "r_key", "distance_bias", "bias_gate")
EVERY_TERM = _make_sample(
    "every-term",
    F16,
    (2, 2, 11, 140, 16),
    *(_EVERY_TABLE, _mask_random_keys, _mask_random_queries, _add_attn_mask(2, 1, 11, 140)),
    **_clamp_table(30, 20),
)
_SAMPLES = (
    _make_sample("two-sided-64", BF16, (1, 2, 130, 130, 64), _use_blhd_layout),
    _CAUSAL,
    _make_sample("causal-41", F32, (1, 2, 67, 67, 41), _use_blhd_layout, rows=67, causal=True),
    _make_sample("window-44", BF16, (1, 1, 200, 200, 44), rows=91, zero_index=70, window=(70, 20)),
    _make_sample("window-wide", F16, (1, 1, 140, 260, 16), rows=260, causal=True, window=(200, None)),
    _make_sample("window-of-one", BF16, (1, 1, 20, 20, 16), rows=1, zero_index=0, window=(0, 0)),
    _make_sample("chunk", BF16, (1, 1, 135, 150, 24), chunk=(14, 5)),
    _make_sample("chunk-unbounded", F32, (1, 1, 70, 70, 16), chunk=(48, None), window=(None, 30)),
    _make_sample("more-queries", F16, (1, 1, 150, 70, 16), causal=True),
    _make_sample("more-queries-chunk", BF16, (1, 1, 90, 40, 16), chunk=(16, 1)),
    _make_sample(
        "nan-in-masked-keys", F16, (2, 1, 40, 90, 16), _mask_random_keys, _fill_padding_with_nan("k", "v")
    ),
    _make_sample(
        "nan-in-left-padding",
        BF16,
        (3, 1, 100, 100, 16),
        _pad_keys((70, 100), (0, 100), (0, 0)),
        _fill_padding_with_nan("q", "k", "v"),
        causal=True,
    ),
    _make_sample(
        "padding-past-the-window",
        F16,
        (2, 1, 100, 100, 16),
        _pad_keys((0, 21), (0, 93)),
        _fill_padding_with_nan("k", "v"),
        _expand_table,
        window=(8, 8),
    ),
    _make_sample("documents", BF16, (1, 1, 200, 200, 16), _mask_documents(135, 3, 50)),
    _make_sample(
        "mask-of-queries", F16, (1, 2, 70, 40, 16), _add_attn_mask(2, 70, 1), _omit_args("content_bias")
    ),
    _make_sample("mask-of-keys", BF16, (1, 1, 70, 70, 16), _add_attn_mask(70), _omit_args("position_bias")),
    _make_sample("xlnet", F32, (2, 2, 20, 50, 66), _batch_table, value_size=64, rows=70, zero_index=50),
    _make_sample("dropout", BF16, (2, 2, 30, 70, 16), dropout_p=0.25),
    _make_sample("dropout-split", F16, (1, 1, 5, 530, 16), dropout_p=0.5, causal=True),
    _make_sample("drop-everything", F16, (1, 1, 9, 9, 16), dropout_p=1.0),
    _make_sample("one-query", BF16, (1, 2, 1, 600, 32), _pad_keys((30, 600)), causal=True),
    _make_sample("one-key", F16, (1, 1, 5, 1, 16), _NO_BIASES),
    _make_sample("table-of-one-row", BF16, (1, 1, 9, 20, 16), _expand_table_row, _omit_args("position_bias")),
    _make_sample("head-of-one", F32, (1, 2, 9, 9, 1), scale=-0.7),
    _make_sample("head-128", BF16, (1, 1, 70, 70, 128)),
    _make_sample("head-160", F16, (1, 1, 40, 70, 160), causal=True),
    _make_sample("head-192", F32, (1, 1, 20, 40, 192), value_size=128),
    _make_sample("head-256", BF16, (1, 1, 40, 40, 256)),
    _make_sample("enformer", BF16, (1, 1, 70, 70, 64), value_size=192, scale=0.1),
    _make_sample("offset-4-sigma", BF16, (1, 1, 130, 260, 64), offset=4.0),
    _make_sample("offset-4-sigma-causal", F16, (1, 1, 100, 100, 64), offset=4.0, causal=True, dropout_p=0.1),
    _make_sample("offset-4-sigma-float32", F32, (1, 1, 40, 70, 64), offset=4.0),
    _make_sample("overflow-before-scaling", F16, (1, 1, 40, 40, 64), _overflow_float16, scale=2.0**-17),
    EVERY_TERM,
    _make_sample("every-term-unclamped", F32, (1, 1, 70, 90, 24), _EVERY_TABLE, window=(60, None)),
    _make_sample(
        "deberta",
        BF16,
        (2, 1, 200, 200, 16),
        *(_set_tables("r", "r_key"), _NO_BIASES, _pad_keys((0, 200), (0, 50)), _pad_queries),
        **_clamp_table(21, 9),
    ),
    _make_sample(
        "t5",
        BF16,
        (1, 1, 270, 270, 16),
        *(_set_tables("distance_bias", dtype=F32), _NO_BIASES),
        scale=0.3,
        **_clamp_table(23, 11),
    ),
    _make_sample(
        "clamped-dropout",
        F16,
        (1, 1, 200, 200, 16),
        *(_set_tables("r", "r_key", "distance_bias"), _NO_BIASES, _pad_keys((0, 190))),
        dropout_p=0.1,
        **_clamp_table(21, 9),
    ),
    _make_sample(
        "wavlm-one-query",
        F16,
        (1, 2, 1, 600, 16),
        *(_set_tables("distance_bias", "bias_gate"), _NO_BIASES),
        causal=True,
        **_clamp_table(90, 89),
    ),
    _make_sample(
        "wavlm",
        F16,
        (2, 1, 100, 100, 16),
        *(_set_tables("distance_bias", "bias_gate"), _NO_BIASES, _pad_keys((70, 100), (0, 93)), _pad_queries),
        dropout_p=0.1,
    ),
    _make_sample("shaw", F16, (1, 2, 40, 200, 16), _set_tables("r", heads=1), **_clamp_table(73, 64)),
    _make_sample(
        "shared-tables", BF16, (2, 2, 20, 40, 16), _set_tables("r", "r_key", "distance_bias", heads=1)
    ),
    _make_sample("only-r-key", BF16, (1, 1, 40, 70, 16), _set_tables("r_key")),
    _make_sample("no-table", BF16, (1, 1, 70, 90, 16), _set_tables()),
    _make_sample(
        "masked-queries", F16, (3, 1, 150, 150, 16), _pad_keys((0, 20), (0, 0), (135, 150)), _pad_queries
    ),
    _make_sample("no-keys", BF16, (1, 2, 3, 0, 16)),
    _make_sample("no-queries", BF16, (1, 2, 0, 3, 16)),
    _make_sample(
        "transformer-xl", BF16, (1, 2, 128, 1728, 64), rows=1728, causal=True, offset=4.0, slow=True
    ),
    _make_sample(
        "parakeet", BF16, (2, 1, 400, 400, 128), _pad_keys((0, 400), (0, 270)), offset=4.0, slow=True
    ),
)


def _slice_input(name: str, label: str, index: Any, message: str) -> BadInput:
    return map_input(name, label, lambda tensor: tensor[index], message)


def _add_input(name: str, source: str, index: Any, message: str) -> BadInput:
    return BadInput(name, lambda arguments: {name: arguments[source][index]}, ValueError, message)


def _cast_mask(name: str, dtype: torch.dtype) -> BadInput:
    message = f"be torch.bool, with True meaning keep, got {dtype}"
    return map_input(name, "dtype", lambda mask: mask.to(dtype), message, TypeError)


_ALL, _REST = slice(None), slice(1, None)
_BAD_INPUTS = (
    _slice_input("q", "rank", 0, r"have the shape \[B, H, Lq, D\], got \[2, 11, 16\]"),
    _slice_input("q", "no-head-size", (..., slice(0)), r".* D at least 1, got \[2, 2, 11, 0\]"),
    _slice_input("k", "heads", (_ALL, _REST), r".* = \[2, 2, 70, 16\], got \[2, 1, 70, 16\]"),
    _slice_input("v", "length", (..., _REST, _ALL), r".* = \[2, 2, 70, 16\], got \[2, 2, 69, 16\]"),
    _slice_input("r", "heads", [0, 1, 1], r"have the shape \[H, R, D\] = \[2, 80, 16\], got \[3, 80, 16\]"),
    _slice_input("r", "short", (_ALL, _REST), "have the rows 0 to 79, got 79 rows: with Lq = 11"),
    _slice_input("r", "one-sided", (_ALL, slice(70)), "have the rows 0 to 79, got 70 rows.* causal"),
    _slice_input("position_bias", "rank", 0, r".* \[H, D\] = \[2, 16\], got \[16\]"),
    _slice_input("key_mask", "rank", 0, r"have the shape \[B, Lk\] = \[2, 70\], got \[70\]"),
    _slice_input("attn_mask", "length", (..., _REST), r".* 11, 70\], got \[2, 1, 11, 69\]"),
    _cast_mask("key_mask", torch.int64),
    _cast_mask("attn_mask", torch.float32),
    set_value("zero_index", 68, ValueError, "r must have the rows -1 to 78, got 80 rows"),
    set_value("zero_index", 69.0, TypeError, "zero_index must be an integer or None, got 69.0"),
    set_value("causal", 1, TypeError, "causal must be True or False, got 1"),
    set_value("window", 8, TypeError, r"window must be a pair \(left, right\) or None, got 8"),
    set_value(
        "window", (-1, 0), ValueError, "window's left must be at least 0, or None for unbounded, got -1"
    ),
    set_value("chunk", (0, 1), ValueError, "chunk's size must be at least 1, got 0"),
    set_value("chunk", (4, 1.5), TypeError, "chunk's left_chunks must be an integer, .* got 1.5"),
    set_value("clamp", True, ValueError, "clamp=True requires zero_index"),
    set_value("clamp", 1, TypeError, "clamp must be True or False, got 1"),
    set_value("r", None, ValueError, "position_bias must come with r"),
    _add_input("r_key", "r", (_ALL, _REST), "r_key must have as many rows as r, R = 80, got 79"),
    _add_input(
        "distance_bias", "r", (_ALL, _REST, 0), "distance_bias must have as many rows as r, R = 80, got 79"
    ),
    _add_input("bias_gate", "q", (..., 0), "bias_gate must come with distance_bias"),
    _add_input("query_mask", "key_mask", _ALL, r"query_mask must .* \[B, Lq\] = \[2, 11\], got \[2, 70\]"),
    set_value("scale", math.inf, ValueError, "scale must be finite, got inf"),
    set_value("dropout_p", -0.1, ValueError, "dropout_p must be from 0 to 1, got -0.1"),
)

_PACKED_BASIC = _make_packed_sample("basic", BF16, (9, 0, 20), 2, 16)
_PACKED_SAMPLES = (
    _make_packed_sample("ragged", F16, (0, 1, 130, 64, 0, 5), 1, 16, num_pad=70),
    _make_packed_sample("chunk-dropout", BF16, (37, 90, 20), 2, 24, chunk=(14, 2), dropout_p=0.2),
    _make_packed_sample(
        "loose-bound", F16, (70, 30), 1, 16, rows=70, zero_index=69, max_seqlen=2**40, causal=True
    ),
    _make_packed_sample("shaw", F16, (20, 200), 1, 16, _set_tables("r", heads=1), **_clamp_table(13, 8)),
    _make_packed_sample(
        "every-term", BF16, (140, 3, 40), 1, 16, _EVERY_TABLE, num_pad=2, **_clamp_table(9, 4)
    ),
    _make_packed_sample("no-sequences", BF16, (), 1, 16),
)
_PACKED_BAD_INPUTS = (
    _slice_input("q", "rank", None, r"have the shape \[T, H, D\], got \[1, 29, 2, 16\]"),
    _slice_input("k", "length", _REST, r".* = \[29, 2, 16\], got \[28, 2, 16\]"),
    _slice_input("r", "batch", None, r"have the shape \[H, R, D\], got \[1, 2, 39, 16\]"),
    _slice_input("cu_seqlens", "no-bounds", slice(0), r"have the shape \[B \+ 1\], got \[0\]"),
    set_value("cu_seqlens", [0, 29], TypeError, "cu_seqlens must be a tensor, got list"),
    set_value("max_seqlen", 20.0, TypeError, "max_seqlen must be an integer, got 20.0"),
    set_value("max_seqlen", -1, ValueError, "max_seqlen must be at least 0, got -1"),
    set_value(
        "max_seqlen", 21, ValueError, "r must have the rows 0 to 40, got 39 rows: with max_seqlen = 21"
    ),
    set_value("zero_index", 39, ValueError, "r must have the rows 39 to 39, got 39 rows"),
)

_MUTATIONS = (
    Mutation("rel_attention.fwd", "table_offset + off_n - off_m", "table_offset + off_n - off_m - 1"),
    Mutation("rel_attention.fwd", "= pack_words(upper),", "= lower_words,"),
    Mutation("rel_attention.fwd", "_add_row_sums(row_sum * rescale[:, None],", "_add_row_sums(row_sum,"),
    Mutation("rel_attention.bwd_dq", "= pack_words(ds)", "= ds_prev_words"),
    Mutation("rel_attention.bwd_dkdv", "dk * LN_2", "dk * LN_2 * 1.05"),
    Mutation("rel_attention.bwd_dkdv", "where(k_mask[:, None], dv", "where(mask_n[:, None], dv"),
    Mutation("rel_attention.preprocess", "terms, mask)\n\n    if r_key", "-terms, mask)\n\n    if r_key"),
    Mutation("rel_attention.bwd_postprocess", "tile += tl.load(r_bias", "tile -= tl.load(r_bias"),
)

DENSE = OpInfo(
    function=ops.rel_attention,
    autograd_function=ops.RelAttentionFunction,
    reference=reference.rel_attention,
    basic=_BASIC,
    samples=_SAMPLES,
    reduction=lambda arguments: max(
        math.prod(arguments["q"].shape[::2]), *arguments["k"].shape[2:], arguments["v"].shape[3]
    ),
    batched=("q", "k", "v", "key_mask", "attn_mask"),
    bad_inputs=_BAD_INPUTS,
    mutations=_MUTATIONS,
    is_empty=lambda args: args.is_empty,
    cuda_mutations=(Mutation("rel_attention/fwd", "prev_qr[m] = qr[m][n];", ""),),
    causality=Causality(_CAUSAL, dict.fromkeys("qkv", 2), output_axis=2),
)

PACKED = OpInfo(
    function=ops.rel_attention_varlen,
    autograd_function=ops.RelAttentionVarlenFunction,
    reference=reference.rel_attention_varlen,
    basic=_PACKED_BASIC,
    samples=_PACKED_SAMPLES,
    reduction=lambda arguments: max(
        arguments["q"].shape[0], arguments["q"].shape[2], arguments["v"].shape[2]
    ),
    batched=(),
    is_empty=lambda args: args.is_empty,
    bad_inputs=_PACKED_BAD_INPUTS,
    mutations=(Mutation("rel_attention.varlen", "tl.maximum(start, 0)", "tl.maximum(start - 1, 0)"),),
)

OPINFOS = (DENSE, PACKED)
