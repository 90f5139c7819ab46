"""The `Stages` of `_ops/experts/passes.py` on Triton kernels: each method allocates and launches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.sizes import cdiv
from . import combine, low_rank, project, weight_grad
from . import gate as gate_kernels
from .configs import ELEMENTWISE, Config, Tile
from .operands import ExpertWeight, GateOptions, OutputFlags, Routing, Rows
from .routing import launch_route


class FusedStages:
    def __init__(self, config: Config, routing: Routing) -> None:
        self.config, self.routing = config, routing

    def route(self, index: Tensor) -> None:
        launch_route(index, self.routing)

    def project(
        self, source: Rows, weight: ExpertWeight, bias: Tensor | None, out: Rows | None = None
    ) -> Tensor:
        out = out or Rows(self._make_empty_rows(source, weight.shape[1]))
        project.launch_project(self.config.project, self.routing, source, weight, weight.update, bias, out)
        return out.matrix

    def project_up(
        self, x: Rows, weight: ExpertWeight, bias: Tensor | None, gate: GateOptions, save: bool
    ) -> tuple[Tensor, Tensor | None]:
        preact = self._make_empty_rows(x, weight.shape[1]) if save else None
        postact = self._make_empty_rows(x, weight.shape[1] // 2)
        gate_kernels.launch_forward(
            self.config.up, self.routing, x, weight, weight.update, bias, gate, preact, postact
        )
        return postact, preact

    def run_gate_backward(
        self,
        grad: Rows,
        weight: ExpertWeight,
        gate: GateOptions,
        preact: Tensor,
        scale: Tensor,
        flags: OutputFlags,
    ) -> dict[str, Tensor]:
        if flags.grad_preact or flags.partials:
            tile, source, operand = self._get_gate_input(grad, weight)
        else:  # the kernel does not use `source`
            tile, source, operand = ELEMENTWISE, Rows(preact), None
        num_rows, N = preact.shape[0], preact.shape[1] // 2
        shapes = preact.shape, (num_rows, N), (num_rows, N), (cdiv(N, tile.block_n), num_rows)
        outputs = {
            name: preact.new_empty(shape, dtype=torch.float32 if name == "partials" else None)
            for name, shape, is_required in zip(flags._fields, shapes, flags, strict=True)
            if is_required
        }
        arguments = dict.fromkeys(flags._fields) | outputs
        gate_kernels.launch_backward(
            tile, self.routing, source, operand, weight.update, gate, preact, scale, **arguments
        )
        return outputs

    def project_low_rank(self, source: Rows, factor: Tensor) -> Tensor:
        out = Rows(self._make_empty_rows(source, factor.shape[1]))
        tile = low_rank.get_project_tile(self.config.project, out.width)
        project.launch_project(tile, self.routing, source, ExpertWeight(factor), None, None, out)
        return out.matrix

    def compute_low_rank_grad(self, rows: Tensor, source: Rows, dtype: torch.dtype) -> Tensor:
        out = rows.new_empty((self.routing.num_experts, rows.shape[1], source.width), dtype=dtype)
        tile = low_rank.get_gradient_tile(rows.shape[1], rows.itemsize)
        weight_grad.launch_weight_grad(tile, self.routing, Rows(rows), source, out)
        return out

    def scale_rows(self, rows: Tensor, expert_weight: Tensor) -> Tensor:
        out = torch.empty_like(rows)
        low_rank.launch_scale_rows(self.routing, rows, expert_weight, out)
        return out

    def combine(self, rows: Tensor, expert_weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = rows.new_empty((self.routing.position.shape[0], rows.shape[1]), dtype=dtype)
        combine.launch_combine(self.routing, rows, expert_weight, out)
        return out

    def compute_weight_grad(self, a: Rows, b: Rows) -> Tensor:
        out = a.matrix.new_empty((self.routing.num_experts, a.width, b.width))
        weight_grad.launch_weight_grad(self.config.weight_grad, self.routing, a, b, out)
        return out

    def compute_bias_grad(self, source: Rows, expert_weight: Tensor | None, out: Tensor) -> None:
        weight_grad.launch_bias_grad(self.routing, source, expert_weight, out)

    def compute_router_grad(
        self, partials: Tensor, grad: Tensor, bias: Tensor | None, index: Tensor, out: Tensor
    ) -> None:
        combine.launch_router_grad(self.routing, partials, grad, bias, index, out)

    def _get_gate_input(self, grad: Rows, weight: ExpertWeight) -> tuple[Tile, Rows, ExpertWeight | None]:
        return self.config.gate_backward, grad, weight

    def _make_empty_rows(self, like: Rows, width: int) -> Tensor:
        return like.matrix.new_empty((self.routing.num_rows, width))


class GroupedStages(FusedStages):
    """A separate gate kernel between calls of PyTorch's `grouped_mm`. Biases are not supported.

    `grouped_mm` avoids host synchronization only in bfloat16, so float16 uses the Triton matmuls.
    """

    def project(
        self, source: Rows, weight: ExpertWeight, bias: Tensor | None, out: Rows | None = None
    ) -> Tensor:
        assert bias is None
        assert out is None
        rows = self._project_base(source, weight)
        if weight.update is not None:
            project.launch_project(
                ELEMENTWISE, self.routing, Rows(rows), None, weight.update, None, Rows(rows)
            )
        return rows

    def compute_weight_grad(self, a: Rows, b: Rows) -> Tensor:
        if not self._is_grouped(a):
            return super().compute_weight_grad(a, b)
        out = F.grouped_mm(self._gather(a).T, self._gather(b), offs=self.routing.offsets[1:])
        weight_grad.launch_zero_unused(self.routing, out)  # on sm_100 `grouped_mm` does not write them
        return out

    def project_up(
        self, x: Rows, weight: ExpertWeight, bias: Tensor | None, gate: GateOptions, save: bool
    ) -> tuple[Tensor, Tensor | None]:
        assert bias is None
        base = self._project_base(x, weight)
        # Not in place: the compiler may load a tile in two layouts, and the second load could see the store.
        updated = torch.empty_like(base) if save and weight.update is not None else None
        postact = self._make_empty_rows(x, weight.shape[1] // 2)
        gate_kernels.launch_forward(
            ELEMENTWISE, self.routing, Rows(base), None, weight.update, None, gate, updated, postact
        )
        return postact, base if save and updated is None else updated

    def _get_gate_input(self, grad: Rows, weight: ExpertWeight) -> tuple[Tile, Rows, ExpertWeight | None]:
        return ELEMENTWISE, Rows(self._project_base(grad, weight)), None

    def _project_base(self, source: Rows, weight: ExpertWeight) -> Tensor:
        """The matmul without the weight's update, which the next kernel adds."""
        if not self._is_grouped(source):
            return super().project(source, weight._replace(update=None), None)
        return F.grouped_mm(self._gather(source), weight.values.mT, offs=self.routing.offsets[1:])

    def _is_grouped(self, rows: Rows) -> bool:
        return rows.matrix.dtype == torch.bfloat16 and self.routing.num_rows > 0

    def _gather(self, source: Rows) -> Tensor:
        if source.top_k is None:
            return source.matrix
        rows = self._make_empty_rows(source, source.width)
        combine.launch_gather(self.routing, source, rows)
        return rows
