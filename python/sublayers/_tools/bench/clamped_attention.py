"""Cases of relative attention with clamped tables: DeBERTa-v3's, T5's, and Shaw's as w2v-BERT has it.

Every implementation starts from the learned tables, so the time of sublayers includes expanding the buckets.
"""

import importlib.metadata
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from ..._ops.rel_attention.api import rel_attention
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from . import cudnn_attention
from .case import Case, Implementation, SkipError, Workload, import_baseline, wrap_compiled, wrap_function

_TOKENS, _HEADS, HEAD_SIZE = 8192, 16, 64
_DEBERTA_BUCKETS, _DEBERTA_MAX_DISTANCE = 256, 512


def _get_deberta_buckets(distances: Tensor) -> Tensor:
    exact, size = _DEBERTA_BUCKETS // 2, distances.abs()
    far = ((size / exact).log() / math.log((_DEBERTA_MAX_DISTANCE - 1) / exact) * (exact - 1)).ceil() + exact
    signed = torch.where(size <= exact, distances, far * distances.sign()).long()
    return (signed + _DEBERTA_BUCKETS).clamp(0, 2 * _DEBERTA_BUCKETS - 1)


def _get_t5_buckets(distances: Tensor) -> Tensor:
    size = distances.abs()
    far = (8 + ((size.clamp(min=8) / 8).log() / math.log(16) * 8).long()).clamp(max=15)
    return torch.where(size < 8, size, far) + 16 * (distances < 0)


class TableSpec(NamedTuple):
    tables: tuple[str, ...]
    max_distance: int  # past these two distances the terms are constant
    min_distance: int
    scale: float
    bucket: Callable[[Tensor], Tensor] | None  # a distance's row in the learned table
    is_shared: bool = False  # by the heads

    def get_row_buckets(self, device: torch.device) -> Tensor:
        """For each row of the op's tables."""
        distances = torch.arange(self.max_distance, self.min_distance - 1, -1)
        return (self.max_distance - distances if self.bucket is None else self.bucket(distances)).to(device)


TABLE_SPECS = {
    "deberta": TableSpec(("r", "r_key"), 506, -512, (3 * HEAD_SIZE) ** -0.5, _get_deberta_buckets),
    # T5 has no scale, but its queries are smaller by as much.
    "t5": TableSpec(("distance_bias",), 91, -91, HEAD_SIZE**-0.5, _get_t5_buckets),
    "shaw": TableSpec(("r",), 64, -8, HEAD_SIZE**-0.5, None, is_shared=True),
}


def get_cases(small: bool) -> list[Case]:
    shapes = [(1, 2, 96)] if small else [(_TOKENS // length, _HEADS, length) for length in (2048, 512)]
    return [_make_case(name, *shape) for name in TABLE_SPECS for shape in shapes]


def _make_case(name: str, batch: int, heads: int, length: int) -> Case:
    spec = TABLE_SPECS[name]

    def make_arguments(factory: TensorFactory) -> Arguments:
        rows = 1 if spec.is_shared else heads, spec.max_distance - spec.min_distance + 1
        return {
            **{field: factory.normal(batch, heads, length, HEAD_SIZE) for field in "qkv"},
            "r": None,
            **{
                field: factory.normal(*rows, *[HEAD_SIZE] * (field != "distance_bias"))
                for field in spec.tables
            },
            **{"scale": spec.scale, "zero_index": spec.max_distance, "clamp": True},
        }

    variants = {"eager": wrap_function(_run_eager), "sublayers": wrap_function(_run_fused)}
    variants |= {"torch.compile": wrap_compiled(_run_eager), "sdpa-bias": wrap_function(_run_sdpa)}
    variants |= {"cudnn-bias": _prepare_cudnn, "flex": _prepare_flex}
    if name == "deberta":
        variants["flashdeberta"] = _prepare_flashdeberta
    implementations = {key: partial(prepare_learned_tables, each, spec) for key, each in variants.items()}
    return Case("rel_attention", Sample(f"{name}-{length}", make_arguments), implementations)


class PositionIndex(NamedTuple):
    """What a model computes once for all its layers."""

    spec: TableSpec
    buckets: Tensor
    pair_buckets: Tensor  # [L, L]: each pair's bucket


def prepare_learned_tables(implementation: Implementation, spec: TableSpec, arguments: Arguments) -> Workload:
    """The first rows of the sample's tables serve as the learned ones."""
    q = arguments["q"]
    buckets, tokens = spec.get_row_buckets(q.device), torch.arange(q.shape[2], device=q.device)
    index = buckets[(spec.max_distance - tokens[:, None] + tokens).clamp(0, len(buckets) - 1)]
    count = int(spec.get_row_buckets(torch.device("cpu")).max()) + 1
    tables = {field: arguments[field][:, :count].contiguous() for field in spec.tables}
    return implementation(
        {field: arguments[field] for field in ("q", "k", "v", "key_mask", "dropout_p") if field in arguments}
        | tables
        | {"positions": PositionIndex(spec, buckets, index)}
    )


def _run_fused(q: Tensor, k: Tensor, v: Tensor, positions: PositionIndex, **options: Any) -> Tensor:
    spec = positions.spec
    # In float32, since a bucket's gradient sums those of its rows.
    for name in spec.tables if spec.bucket else ():
        options[name] = options[name].float()[:, positions.buckets].to(q.dtype)
    options.setdefault("r", None)
    return rel_attention(q, k, v, **options, scale=spec.scale, zero_index=spec.max_distance, clamp=True)


def _compute_score_bias(
    q: Tensor,
    k: Tensor,
    positions: PositionIndex,
    r: Tensor | None = None,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    if distance_bias is not None:
        bias = distance_bias[None, :, positions.pair_buckets]
    else:
        assert r is not None
        index = positions.pair_buckets.expand(*q.shape[:2], -1, -1)
        bias = (q @ (positions.spec.scale * r).mT).gather(3, index)
        if r_key is not None:
            bias = bias + ((positions.spec.scale * r_key) @ k.mT).gather(2, index)
    return bias if key_mask is None else bias.masked_fill(~key_mask[:, None, None], -torch.inf)


def _run_eager(
    q: Tensor, k: Tensor, v: Tensor, positions: PositionIndex, dropout_p: float = 0.0, **terms: Tensor
) -> Tensor:
    scores = (q * positions.spec.scale) @ k.mT + _compute_score_bias(q, k, positions, **terms)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


def _run_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: PositionIndex,
    dropout_p: float = 0.0,
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention,
    **terms: Tensor,
) -> Tensor:
    return attend(
        q, k, v, _compute_score_bias(q, k, positions, **terms), dropout_p, scale=positions.spec.scale
    )


def _prepare_cudnn(arguments: Arguments) -> Workload:
    return wrap_function(_run_sdpa)(arguments | {"attend": cudnn_attention.make_attention(arguments["q"])})


def _prepare_flex(arguments: Arguments) -> Workload:
    if not arguments["q"].is_cuda:
        raise SkipError("FlexAttention needs a GPU to train")
    return wrap_compiled(run_flex)(arguments)


def run_flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: PositionIndex,
    r: Tensor | None = None,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
) -> Any:
    """FlexAttention that reads the matmuls with the learned tables."""
    spec, buckets = positions.spec, positions.buckets
    q_scores = None if r is None else q @ (spec.scale * r).mT
    k_scores = None if r_key is None else k @ (spec.scale * r_key).mT

    def add_position(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        bucket = buckets[(spec.max_distance - i + j).clamp(0, spec.max_distance - spec.min_distance)]
        if q_scores is not None:
            score = score + q_scores[batch, head, i, bucket]
        if k_scores is not None:
            score = score + k_scores[batch, head, j, bucket]
        return score if distance_bias is None else score + distance_bias[head, bucket]

    return flex_attention(q, k, v, add_position, scale=spec.scale)


def _prepare_flashdeberta(arguments: Arguments) -> Workload:
    module = import_baseline("flashdeberta.ops.flash_attention", arguments["q"])
    if importlib.metadata.version("flashdeberta") in {f"0.0.{patch}" for patch in range(8)}:
        raise SkipError("FlashDeBERTa before 0.0.8 takes other tensors")

    def attend(q: Tensor, k: Tensor, v: Tensor, r: Tensor, r_key: Tensor, positions: PositionIndex) -> Any:
        options = positions.spec.scale, _DEBERTA_BUCKETS, _DEBERTA_MAX_DISTANCE
        return module.flash_attention_with_disentangled(q, k, v, None, r[None], r_key[None], False, *options)

    return wrap_function(attend)(arguments)
