"""The validated arguments of relative attention, its result shapes and its FLOPs. See `validate_args.py`."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.args import Activation, Index, Mask, NeedsGrad, Resize, Seed, Vector
from ..._runtime.hardware import uses_tf32
from ..._runtime.sizes import round_to_bucket
from ...triton_kernels.rel_attention.operands import TABLES
from ..common.band import Band
from . import reference

_MASKS = ("query_mask", "key_mask", "attn_mask")
_OPTIONS = (*TABLES, "bias_gate", "content_bias", "position_bias", *_MASKS, "chunk_size", "seed")


class AttentionProblem(NamedTuple):
    dtype: torch.dtype
    batch_heads: int  # B * H
    query_length: int
    key_length: int
    num_distances: int  # that the band leaves unmasked
    head_size: int
    value_size: int
    options: tuple[str, ...]  # those of `_OPTIONS` that are not None
    clamp: bool
    is_packed: bool
    tf32: bool
    deterministic: bool


class AttentionArgs(NamedTuple):
    """With `cu_seqlens`, the tensors are shaped as `rel_attention_varlen` takes them."""

    q: Activation
    k: Activation
    v: Activation
    r: Activation | None
    content_bias: Vector | None
    position_bias: Vector | None
    key_mask: Mask | None
    attn_mask: Mask | None
    scale: float
    left: int | None
    right: int | None
    chunk_size: int | None
    left_chunks: int | None
    zero_index: int
    dropout_p: float
    seed: Seed | None = None
    r_key: Activation | None = None
    distance_bias: Vector | None = None
    bias_gate: Activation | None = None
    clamp: bool = False
    query_mask: Mask | None = None
    cu_seqlens: Index | None = None
    max_seqlen: int = 0

    @property
    def band(self) -> Band:
        return Band(self.left, self.right, self.chunk_size, self.left_chunks)

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def is_nonsmooth(self) -> bool:
        return False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v.shape[-1]

    @property
    def is_empty(self) -> bool:
        no_sequences = self.cu_seqlens is not None and (self.max_seqlen == 0 or len(self.cu_seqlens) == 1)
        return self.q.numel() == 0 or self.v.numel() == 0 or no_sequences

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, H, Lq and Lk. Packed sequences are one sample."""
        if self.cu_seqlens is None:
            return self.q.shape[0], self.q.shape[1], self.q.shape[2], self.k.shape[2]
        return 1, self.q.shape[1], self.q.shape[0], self.q.shape[0]

    @property
    def table_length(self) -> int | None:
        if self.distance_bias is not None:
            return self.distance_bias.shape[1]
        table = self.r_key if self.r is None else self.r
        return None if table is None else table.shape[-2]

    def get_max_seqlens(self) -> tuple[int, int]:
        """The maximum numbers of queries and keys in a sequence. The tables limit a packed one too."""
        if self.cu_seqlens is None:
            return self.sizes[2:]
        length, num_rows = min(self.max_seqlen, self.q.shape[0]), self.table_length
        if num_rows is not None and not self.clamp:

            def exceeds_tables(length: int) -> bool:
                min_distance, max_distance = self.band.get_distance_range(length, length)
                return self.zero_index < max_distance or self.zero_index - min_distance >= num_rows

            if exceeds_tables(length):
                length = bisect.bisect_left(range(1, length), True, key=exceeds_tables)
        return length, length

    def get_problem(self) -> AttentionProblem:
        batch, num_heads, query_length, key_length = self.sizes
        min_distance, max_distance = self.band.get_distance_range(*self.get_max_seqlens())
        return AttentionProblem(
            self.q.dtype,
            round_to_bucket(batch * num_heads),
            round_to_bucket(query_length),
            round_to_bucket(key_length),
            round_to_bucket(max_distance - min_distance + 1),
            self.q.shape[-1],
            self.v.shape[-1],
            options=tuple(field for field in _OPTIONS if getattr(self, field) is not None),
            clamp=self.clamp,
            is_packed=self.cu_seqlens is not None,
            tf32=uses_tf32(self.q.dtype),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return ("distance_bias",)

    def make_empty_results(self, save: bool) -> list[Tensor]:
        """The fields of `Results` that are not None."""
        q, shape = self.q, self.output_shape
        results = [_make_empty_like(q, shape)]
        if save:
            results.append(q.new_empty(self.sizes[:3], dtype=torch.promote_types(q.dtype, torch.float32)))
        if save and q.dtype.itemsize == 2:
            results.append(_make_empty_like(q, shape))
        return results

    def make_empty_gradient(self, field: str) -> Tensor:
        tensor = getattr(self, field)
        return _make_empty_like(tensor, tensor.shape) if tensor.ndim > 2 else tensor.new_empty(tensor.shape)

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return ()

    def get_linear_operands(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        num_matmuls = 1 + (self.r is not None) + (self.r_key is not None)
        return 2 * self._count_scores() * (num_matmuls * self.q.shape[-1] + self.v.shape[-1])

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        """The matmuls of the reference's backward, with one recomputation of the scores."""
        query_matmuls, key_matmuls = 1 + (self.r is not None), 1 + (self.r_key is not None)
        head_matmuls = query_matmuls + key_matmuls - 1  # the scores
        head_matmuls += query_matmuls * ("q" in needs_grad) + key_matmuls * ("k" in needs_grad)
        head_matmuls += ("r" in needs_grad) + ("r_key" in needs_grad)
        value_matmuls = (needs_grad != ("v",)) + ("v" in needs_grad)
        return 2 * self._count_scores() * (head_matmuls * self.q.shape[-1] + value_matmuls * self.v.shape[-1])

    def run_reference(self) -> Tensor:
        unused = (*Band._fields, *(("cu_seqlens", "max_seqlen") if self.cu_seqlens is None else _MASKS))
        arguments = {field: getattr(self, field) for field in self._fields if field not in unused}
        chunk = None if self.chunk_size is None else (self.chunk_size, self.left_chunks)
        function = reference.rel_attention if self.cu_seqlens is None else reference.rel_attention_varlen
        return function(**arguments, window=(self.left, self.right), chunk=chunk)

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        query_length, key_length = map(length, self.get_max_seqlens())
        batch_size = batch(self.q.shape[0] if self.cu_seqlens is None else len(self.cu_seqlens) - 1)
        num_heads, size, value_size = self.q.shape[1], self.q.shape[-1], self.v.shape[-1]
        fields: dict[str, Any] = {}
        query_shape, key_shape = (batch_size, num_heads, query_length), (batch_size, num_heads, key_length)
        if self.cu_seqlens is not None:
            fields |= {"cu_seqlens": (batch_size + 1,), "max_seqlen": key_length}
            query_shape = key_shape = batch_size * (key_length - key_length // 4), num_heads  # type: ignore[assignment]
        fields |= {"q": (*query_shape, size), "k": (*key_shape, size), "v": (*key_shape, value_size)}

        num_rows, fields["zero_index"] = max(query_length + key_length - 1, 0), key_length - 1
        if self.clamp and self.table_length:
            num_rows = length(self.table_length)
            fields["zero_index"] = self.zero_index * num_rows // self.table_length
        for name, table in (("r", self.r), ("r_key", self.r_key)):
            if table is not None:
                tables = [1 if count == 1 else batch_size for count in table.shape[:-3]]
                fields[name] = *tables, table.shape[-3], num_rows, size
        if self.distance_bias is not None:
            fields["distance_bias"] = len(self.distance_bias), num_rows

        fields["bias_gate"] = query_shape
        fields |= {"query_mask": (batch_size, query_length), "key_mask": (batch_size, key_length)}
        if (mask := self.attn_mask) is not None:
            scores = (batch_size, num_heads, query_length, key_length)[4 - mask.ndim :]
            fields["attn_mask"] = tuple(
                1 if old == 1 else new for old, new in zip(mask.shape, scores, strict=True)
            )
        return fields

    def make_random_index(self, field: str, generator: torch.Generator) -> Tensor:
        """Sequences of half to one and a half times the mean length, limited by `get_max_seqlens`."""
        count, num_tokens = len(getattr(self, field)), self.q.shape[0]
        fractions = torch.rand(count, generator=generator, device=generator.device) + 0.5
        lengths = (
            (fractions * num_tokens / max(count - 1, 1)).ceil().clamp(max=self.get_max_seqlens()[1]).long()
        )
        return (lengths.cumsum(0) - lengths).clamp(max=num_tokens)

    def _count_scores(self) -> int:
        """As in PyTorch's own attention formulas, masked scores count too."""
        batch, num_heads, query_length, key_length = self.sizes
        num_keys: Any = key_length if self.cu_seqlens is None else torch.sym_min(key_length, self.max_seqlen)
        return math.prod((batch, num_heads, query_length, num_keys))


def _make_empty_like(template: Tensor, shape: Sequence[int]) -> Tensor:
    """With the [B, L, H, D] layout if `template` has it, so that a projection needs no transposing copy."""
    if not 0 < template.stride(-3) < template.stride(-2):
        return template.new_empty(shape)
    *batch, num_heads, length, size = shape
    return template.new_empty((*batch, length, num_heads, size)).transpose(-3, -2)
