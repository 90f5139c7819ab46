"""The experts' stages in PyTorch, as a loop over experts. Each pass synchronizes with the GPU once."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.hardware import is_capturing
from ...triton_kernels.experts.operands import ExpertWeight, GateOptions, OutputFlags, Routing, Rows
from ..common.gating import compute_gate_gradient, compute_postact, compute_up_gradient
from ..common.quantization import dequantize
from .reference import split_preact


class _Segment(NamedTuple):
    """The rows of one expert."""

    expert: int
    rows: slice
    mask: Tensor | None = None  # a column that selects them, if `rows` spans all experts

    def apply_mask(self, values: Tensor) -> Tensor:
        return values if self.mask is None else values.where(self.mask, 0)


class TorchStages:
    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self._source_indices: dict[int, Tensor] = {}  # `order // top_k`, for each `Rows.top_k`

    def route(self, index: Tensor) -> None:
        (order, position, offsets), num_experts = self.routing, self.routing.num_experts
        is_routed = (index >= 0) & (index < num_experts)
        bins, assignments = index.where(is_routed, num_experts).flatten().sort(stable=True)
        order.copy_(assignments)
        position.view(-1)[assignments] = torch.arange(len(order), device=index.device, dtype=position.dtype)
        position.masked_fill_(~is_routed, -1)
        offsets.copy_(torch.searchsorted(bins, torch.arange(num_experts + 1, device=index.device)))

    def project(
        self, source: Rows, weight: ExpertWeight, bias: Tensor | None, out: Rows | None = None
    ) -> Tensor:
        result = source.matrix.new_empty((self.routing.num_rows, weight.shape[1]))
        for segment in self._get_segments():
            operands = self._read_rows(source, segment), _read_weight(weight, segment.expert, result.dtype).T
            target = result[segment.rows] if segment.mask is None else None
            if bias is None:
                rows = torch.mm(*operands, out=target)
            else:
                rows = torch.addmm(bias[segment.expert], *operands, out=target)
            del operands  # so that only one expert is dequantised at a time
            if (update := weight.update) is not None:
                torch.addmm(rows, update.rows[segment.rows], update.factor[segment.expert], out=rows)
            if segment.mask is not None:
                torch.where(segment.mask, rows, result, out=result)
        if out is None:
            return result
        position = self.routing.position.flatten()
        torch.index_select(result, 0, position.clamp(min=0), out=out.matrix)
        return out.matrix.masked_fill_(position[:, None] < 0, 0)

    def project_up(
        self, x: Rows, weight: ExpertWeight, bias: Tensor | None, gate: GateOptions, save: bool
    ) -> tuple[Tensor, Tensor | None]:
        preact = self.project(x, weight, bias)
        halves = split_preact(preact, gate.gate_first, gate.interleaved)
        return compute_postact(*halves, gate.gating), preact if save else None

    def run_gate_backward(
        self,
        grad: Rows,
        weight: ExpertWeight,
        gate: GateOptions,
        preact: Tensor,
        scale: Tensor,
        flags: OutputFlags,
    ) -> dict[str, Tensor]:
        layout = gate.gate_first, gate.interleaved
        outputs, (gates, ups) = {}, split_preact(preact, *layout)
        scale = scale.flatten()[self.routing.order, None]
        if flags.partials or flags.grad_preact:
            grad_postact = self.project(grad, weight, None)
        if flags.partials or flags.weighted or flags.postact:
            postact = compute_postact(gates, ups, gate.gating)
            if flags.partials:
                dtype = _get_accum_dtype(preact)
                outputs["partials"] = grad_postact.to(dtype, copy=True).mul_(postact).sum(1)[None]
            if flags.weighted:
                outputs["weighted"] = postact.mul_(scale)
            elif flags.postact:
                outputs["postact"] = postact
            del postact
        if flags.grad_preact:
            grads, outputs["grad_preact"] = grad_postact.mul_(scale), torch.empty_like(preact)
            grad_gate, grad_up = split_preact(outputs["grad_preact"], *layout)
            grad_up.copy_(compute_up_gradient(grads, gates, ups, gate.gating))
            grad_gate.copy_(compute_gate_gradient(grads, gates, ups, gate.gating, in_place=True))
        return outputs

    def project_low_rank(self, source: Rows, factor: Tensor) -> Tensor:
        return self.project(source, ExpertWeight(factor), None)

    def compute_low_rank_grad(self, rows: Tensor, source: Rows, dtype: torch.dtype) -> Tensor:
        return self.compute_weight_grad(Rows(rows), source, torch.promote_types(dtype, rows.dtype)).to(dtype)

    def scale_rows(self, rows: Tensor, expert_weight: Tensor) -> Tensor:
        return torch.mul(rows, expert_weight.flatten()[self.routing.order, None], out=torch.empty_like(rows))

    def combine(self, rows: Tensor, expert_weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        position = self.routing.position
        acc = rows.new_zeros((position.shape[0], rows.shape[1]), dtype=_get_accum_dtype(rows))
        row_indices, is_unrouted = position.clamp(min=0), position < 0
        has_unrouted = is_capturing(rows.device) or self._offsets[-1] < self.routing.num_rows
        scales = None if expert_weight is None else expert_weight.masked_fill(is_unrouted, 0)
        for k in range(position.shape[1]):
            selected = rows.index_select(0, row_indices[:, k])
            if has_unrouted:
                selected.masked_fill_(is_unrouted[:, k, None], 0)
            if scales is None:
                acc += selected
            else:
                acc.addcmul_(selected, scales[:, k, None])
        return acc.to(dtype)

    def compute_weight_grad(self, a: Rows, b: Rows, dtype: torch.dtype | None = None) -> Tensor:
        out = a.matrix.new_empty((self.routing.num_experts, a.width, b.width), dtype=dtype)
        unwritten = set(range(self.routing.num_experts))
        for segment in self._get_segments():
            left, right = (self._read_rows(rows, segment).to(out.dtype) for rows in (a, b))
            torch.mm(left.T, right, out=out[segment.expert])
            unwritten.remove(segment.expert)
        for expert in unwritten:
            out[expert].zero_()
        return out

    def compute_bias_grad(self, source: Rows, expert_weight: Tensor | None, out: Tensor) -> None:
        out.zero_()
        scales = None if expert_weight is None else Rows(expert_weight.reshape(-1, 1), 1)
        for segment in self._get_segments():
            rows = self._read_rows(source, segment).to(_get_accum_dtype(out))
            out[segment.expert] = (rows if scales is None else rows * self._read_rows(scales, segment)).sum(0)

    def compute_router_grad(
        self, partials: Tensor, grad: Tensor, bias: Tensor | None, index: Tensor, out: Tensor
    ) -> None:
        position = self.routing.position
        acc = partials[0][position]
        if bias is not None:
            biases, grads = bias.to(acc.dtype), grad.to(acc.dtype)
            for k, experts in enumerate(index.clamp(0, len(bias) - 1).unbind(1)):
                acc[:, k] += biases[experts].mul_(grads).sum(1)
        out.copy_(acc.masked_fill_(position < 0, 0))

    def _get_segments(self) -> Iterator[_Segment]:
        offsets = self.routing.offsets
        if not is_capturing(offsets.device):
            pairs = enumerate(itertools.pairwise(self._offsets))
            yield from (_Segment(expert, slice(start, end)) for expert, (start, end) in pairs if start < end)
            return
        # During graph capture the host cannot read the offsets, so each expert masks all rows.
        rows = torch.arange(self.routing.num_rows, device=offsets.device)[:, None]
        for expert in range(self.routing.num_experts):
            yield _Segment(expert, slice(None), (offsets[expert] <= rows) & (rows < offsets[expert + 1]))

    @functools.cached_property
    def _offsets(self) -> list[int]:
        return self.routing.offsets.tolist()

    def _read_rows(self, rows: Rows, segment: _Segment) -> Tensor:
        if rows.top_k is None:
            return segment.apply_mask(rows.matrix[segment.rows])
        if rows.top_k not in self._source_indices:
            self._source_indices[rows.top_k] = self.routing.order // rows.top_k
        return segment.apply_mask(rows.matrix.index_select(0, self._source_indices[rows.top_k][segment.rows]))


def _read_weight(weight: ExpertWeight, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert's `[N, K]` matrix."""
    if weight.scale is None:
        return weight.values[expert]
    matrix = dequantize(weight.values[expert], weight.scale[expert], dtype)
    return matrix.T if weight.transposed else matrix


def _get_accum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
