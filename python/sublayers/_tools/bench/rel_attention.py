"""Cases of relative attention."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..._ops.rel_attention.api import rel_attention, rel_attention_varlen
from ..._ops.rel_attention.reference import add_bias
from ..._runtime.config import use_backend
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from ..._testing.opinfos.rel_attention import make_tensors
from . import clamped_attention, cudnn_attention
from .case import (
    Case,
    Implementation,
    ShapeFormat,
    SkipError,
    Workload,
    make_ragged_lengths,
    make_ragged_mask,
    wrap_compiled,
    wrap_function,
)

_TOKENS, _WIDTH = 8192, 1024  # of a batch, and of all heads together
_DROPOUT_P = 0.1


def get_cases(small: bool) -> list[Case]:
    if small:
        dense = [_make_case((1, 2, 96, 96, 32), causal=False), _make_case((1, 2, 16, 96, 32), causal=True)]
        return [*dense, *clamped_attention.get_cases(small), _make_varlen_case(3, 2, 48, 32)]
    dense = [
        _make_case((_TOKENS // length, _WIDTH // size, length, length, size), causal)
        for length in (2048, 8192, 512)
        for size in (64, 128)
        for causal in (False, True)
    ]
    packed = [_make_varlen_case(2 * _TOKENS // length, _WIDTH // 64, length, 64) for length in (2048, 512)]
    memory = _make_case((8, 8, 128, 3928, 128), causal=True)
    return [*dense, memory, _make_long_audio_case(), *clamped_attention.get_cases(small), *packed]


def get_shape_formats() -> dict[str, ShapeFormat]:
    def make_dense_case(
        *shape: Any, causal: bool = False, ragged: bool = False, dropout: bool = False, **tables: bool
    ) -> Case:
        batch, heads, queries, keys, head_size = shape
        if causal and queries > keys:
            raise ValueError(f"a causal case needs no more queries than keys, got {queries} and {keys}")
        if not tables:
            case = _make_case((batch, heads, queries, keys, head_size), causal)
        elif len(tables) == 1 and not causal and (queries, head_size) == (keys, clamped_attention.HEAD_SIZE):
            case = clamped_attention._make_case(next(iter(tables)), batch, heads, keys)
        else:
            raise ValueError(
                f"{' and '.join(tables)} must be the only kind of table, of a two-sided case with as many "
                f"queries as keys and a head size of {clamped_attention.HEAD_SIZE}"
            )
        return _add_encoder_options(case, dropout, (batch, keys) if ragged else None)

    def make_varlen_case(*shape: int, dropout: bool = False) -> Case:
        return _add_encoder_options(_make_varlen_case(*shape), dropout, None)

    axes, varlen_axes = ("batch", "heads", "queries", "keys"), ("sequences", "heads", "longest")
    options = ("causal", *clamped_attention.TABLE_SPECS, "ragged", "dropout")
    return {
        "rel_attention": ShapeFormat((*axes, "head_size"), make_dense_case, options),
        "rel_attention_varlen": ShapeFormat((*varlen_axes, "head_size"), make_varlen_case, ("dropout",)),
    }


def _add_encoder_options(case: Case, dropout: bool, mask_shape: tuple[int, int] | None) -> Case:
    """Adds dropout and a ragged key mask, and removes the implementations that take neither."""
    if not dropout and not mask_shape:
        return case

    def make_arguments(factory: TensorFactory) -> Arguments:
        mask = {"key_mask": make_ragged_mask(*mask_shape)} if mask_shape else {}
        return case.sample.make(factory) | mask | {"dropout_p": _DROPOUT_P * dropout}

    removed = ("flex", "flashdeberta", "limit")
    return case._replace(
        sample=case.sample._replace(make=make_arguments),
        implementations={name: each for name, each in case.implementations.items() if name not in removed},
    )


def expand_case_name(name: str) -> str:
    """A name like those of the listed cases, "causal-1024x1024-d64", with their batch and heads put in."""
    if match := re.fullmatch(r"(?:two-sided-|(causal-))?([1-9][0-9]*)x([0-9]+)-d([1-9][0-9]*)", name):
        causal, queries, keys, size = match.groups("")
        batch, heads = max(_TOKENS // max(int(queries), int(keys)), 1), max(_WIDTH // int(size), 1)
        return f"{causal}{batch}x{heads}x{queries}x{keys}x{size}"
    return name


def _make_case(shape: tuple[int, int, int, int, int], causal: bool) -> Case:
    *_, query_length, key_length, size = shape

    def make_arguments(factory: TensorFactory) -> Arguments:
        return make_tensors(factory, shape, rows=key_length if causal else None) | {"causal": causal}

    name = f"{'causal' if causal else 'two-sided'}-{query_length}x{key_length}-d{size}"
    implementations = {
        "eager": wrap_function(run_eager),
        "sublayers": wrap_function(rel_attention),
        "torch.compile": wrap_compiled(run_eager),
        "sdpa-bias": wrap_function(_run_sdpa),
        "cudnn-bias": _prepare_cudnn,
        "flex": _prepare_flex,
        "limit": _prepare_standard_attention,
    }
    return Case("rel_attention", Sample(name, make_arguments), implementations, bounds=("limit",))


def _make_varlen_case(sequences: int, heads: int, max_seqlen: int, size: int) -> Case:
    """The lengths rise evenly. The baselines pad them, and mask the padding."""
    lengths = make_ragged_lengths(sequences, max_seqlen)

    def make_arguments(factory: TensorFactory) -> Arguments:
        arguments = make_tensors(factory, (0, heads, max_seqlen, max_seqlen, size))
        arguments |= {name: factory.normal(sum(lengths), heads, size) for name in "qkv"}
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return arguments | {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}

    def add_padding(attend: Callable[..., Tensor], prepare: Callable[..., Implementation]) -> Implementation:
        return lambda arguments: prepare(wrap_with_padding(attend, arguments))(arguments)

    implementations = {
        "eager": add_padding(run_eager, wrap_function),
        "sublayers": wrap_function(rel_attention_varlen),
        "torch.compile": add_padding(run_eager, wrap_compiled),
        "sdpa-bias": add_padding(_run_sdpa, wrap_function),
        "cudnn-bias": _prepare_cudnn,
        "flex": _prepare_flex,
    }
    return Case("rel_attention_varlen", Sample(f"packed-{max_seqlen}", make_arguments), implementations)


def _make_token_mask(arguments: Arguments) -> Tensor:
    """`[B, max_seqlen]`, for a packed batch."""
    bounds = arguments["cu_seqlens"]
    return torch.arange(arguments["max_seqlen"], device=bounds.device) < bounds.diff()[:, None]


def wrap_with_padding(attend: Callable[..., Tensor], arguments: Arguments) -> Callable[..., Tensor]:
    """`attend` for the packed batch, with its mask and indices made beforehand."""
    token_mask = _make_token_mask(arguments)
    indices = token_mask.flatten().nonzero()[:, 0]

    def pad_rows(rows: Tensor) -> Tensor:
        batch = rows.new_zeros((token_mask.numel(), *rows.shape[1:])).index_copy(0, indices, rows)
        return batch.unflatten(0, token_mask.shape).transpose(1, 2)

    def attend_packed(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, **terms: Any
    ) -> Tensor:
        output = attend(pad_rows(q), pad_rows(k), pad_rows(v), **terms, causal=False, key_mask=token_mask)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, indices)

    return attend_packed


def _make_long_audio_case() -> Case:
    """No baseline fits in memory, so the kernels are checked against the package's PyTorch path."""
    case = _make_case((1, 8, 45000, 45000, 128), causal=False)
    feasible = {name: case.implementations[name] for name in ("sublayers", "limit")}
    return case._replace(
        sample=case.sample._replace(name="hour-of-audio"),
        implementations={"sublayers-torch": wrap_function(_run_torch_backend), **feasible},
        directions=("forward",),
    )


def _run_torch_backend(**arguments: Any) -> Tensor:
    with use_backend("torch"):
        return rel_attention(**arguments)


def run_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    content_bias: Tensor,
    position_bias: Tensor,
    causal: bool,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """As models write it. The reference's gather and its handling of fully masked rows would be slower."""
    scores = (add_bias(q, content_bias) * q.shape[3] ** -0.5) @ k.mT
    weights = (scores + _compute_score_bias(q, k, r, position_bias, causal, key_mask)).softmax(-1)
    return F.dropout(weights, dropout_p) @ v


def _run_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
    content_bias: Tensor,
    position_bias: Tensor,
    causal: bool,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention,
) -> Tensor:
    # The shift leaves rows at odd addresses. Only one of SDPA's kernels would make this copy by itself.
    bias = _compute_score_bias(q, k, r, position_bias, causal, key_mask).contiguous()
    return attend(add_bias(q, content_bias), k, v, bias, dropout_p)


def _prepare_cudnn(arguments: Arguments) -> Workload:
    function = wrap_with_padding(_run_sdpa, arguments) if "cu_seqlens" in arguments else _run_sdpa
    return wrap_function(function)(arguments | {"attend": cudnn_attention.make_attention(arguments["q"])})


def _compute_position_scores(q: Tensor, r: Tensor, position_bias: Tensor) -> Tensor:
    return (add_bias(q, position_bias) * q.shape[3] ** -0.5) @ r.mT


def _compute_score_bias(
    q: Tensor, k: Tensor, r: Tensor, position_bias: Tensor, causal: bool, key_mask: Tensor | None
) -> Tensor:
    """The position term, shifted by padding and reshaping, with the mask in it."""
    (batch, heads, query_length, _), key_length = q.shape, k.shape[2]
    skewed = F.pad(_compute_position_scores(q, r, position_bias), (1, 0)).flatten(2)
    bias = skewed[..., query_length:].view(batch, heads, query_length, -1)[..., :key_length]
    if key_mask is not None:
        bias = bias.masked_fill(~key_mask[:, None, None], -torch.inf)
    if not causal:
        return bias
    future = q.new_ones((query_length, key_length), dtype=torch.bool).triu(key_length - query_length + 1)
    return bias.masked_fill(future, -torch.inf)


def _prepare_flex(arguments: Arguments) -> Workload:
    if not arguments["q"].is_cuda:
        raise SkipError("FlexAttention needs a GPU to train")
    return wrap_compiled(make_flex(arguments))(arguments)


def make_flex(arguments: Arguments) -> Callable[..., Tensor]:
    """FlexAttention that reads the unshifted position scores, with its block mask made beforehand."""
    packed, device = "cu_seqlens" in arguments, arguments["q"].device
    query_length, key_length = (
        arguments["max_seqlen"] if packed else arguments[name].shape[2] for name in "qk"
    )

    def is_past(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j <= i + key_length - query_length

    block_mask = None
    if packed:
        lengths = arguments["cu_seqlens"].diff()

        def is_unpadded(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i < lengths[batch]) & (j < lengths[batch])

        block_mask = create_block_mask(is_unpadded, len(lengths), None, query_length, key_length, device)
    elif arguments["causal"]:
        block_mask = create_block_mask(is_past, None, None, query_length, key_length, device)

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        r: Tensor,
        content_bias: Tensor,
        position_bias: Tensor,
        causal: bool,
        key_mask: Tensor | None = None,
    ) -> Any:
        position_scores = _compute_position_scores(q, r, position_bias)

        def add_position(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            row = j - i + query_length - 1
            if causal:  # masked scores are modified too, and their rows are past the table
                row = row.clamp(max=r.shape[1] - 1)
            return score + position_scores[batch, head, i, row]

        return flex_attention(add_bias(q, content_bias), k, v, add_position, block_mask)

    return wrap_with_padding(attend, arguments) if packed else attend


def _prepare_standard_attention(arguments: Arguments) -> Workload:
    """Attention with no position term, by the fastest kernel that PyTorch has."""
    q, k, v = (arguments[name].detach().requires_grad_() for name in "qkv")
    mask = causal_lower_right(q.shape[2], k.shape[2]) if arguments["causal"] else None
    return Workload(lambda: F.scaled_dot_product_attention(q, k, v, mask), [q, k, v])
