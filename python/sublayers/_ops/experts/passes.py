"""The passes, in terms of a backend's stages. `triton_kernels.experts.operands` defines the terms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..._runtime.hardware import is_tma_addressable
from ...triton_kernels.experts.operands import (
    ExpertWeight,
    GateOptions,
    LowRankUpdate,
    OutputFlags,
    Routing,
    Rows,
    is_transposed,
)
from .args import MAX_ROWS, ExpertsArgs, LinearArgs, make_empty_routing, needs_gate_backward
from .projection import IN_FIELDS, Projection


class Stages(Protocol):
    """A backend's operations on the rows of one routing. A method with an `out` writes to it."""

    routing: Routing

    def route(self, index: Tensor) -> None: ...

    def project(
        self, source: Rows, weight: ExpertWeight, bias: Tensor | None, out: Rows | None = None
    ) -> Tensor:
        """`source @ weight[expert].T + bias[expert]`, by row; or by assignment in the zeroed `out`."""

    def project_up(
        self, x: Rows, weight: ExpertWeight, bias: Tensor | None, gate: GateOptions, save: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return `postact`, and the pre-activations if `save` is true."""

    def run_gate_backward(
        self,
        grad: Rows,
        weight: ExpertWeight,
        gate: GateOptions,
        preact: Tensor,
        scale: Tensor,
        flags: OutputFlags,
    ) -> dict[str, Tensor]:
        """Return the outputs that `flags` selects. `weight` is the transpose of `w_down`.

        `scale` is the routing weight, `[tokens, top_k]`.
        """

    def project_low_rank(self, source: Rows, factor: Tensor) -> Tensor:
        """`source @ factor[expert].T`, for a contiguous `factor` of shape `[experts, padded rank, K]`."""

    def compute_low_rank_grad(self, rows: Tensor, source: Rows, dtype: torch.dtype) -> Tensor:
        """`compute_weight_grad(Rows(rows), source)` in `dtype`, for `rows` of the padded rank."""

    def scale_rows(self, rows: Tensor, expert_weight: Tensor) -> Tensor:
        """Each of the contiguous `rows` times its routing weight."""

    def combine(self, rows: Tensor, expert_weight: Tensor | None, dtype: torch.dtype) -> Tensor: ...

    def compute_weight_grad(self, a: Rows, b: Rows) -> Tensor:
        """`a.T @ b` over the rows of each expert, contiguous."""

    def compute_bias_grad(self, source: Rows, expert_weight: Tensor | None, out: Tensor) -> None: ...

    def compute_router_grad(
        self, partials: Tensor, grad: Tensor, bias: Tensor | None, index: Tensor, out: Tensor
    ) -> None: ...


type StagesFactory = Callable[[Routing], Stages]


class _LowRankGrad(NamedTuple):
    """The gradient of the product with `lora_a`: `rows` times the factor of their expert."""

    rows: Tensor
    factors: float | Tensor


def run_experts_forward(factory: StagesFactory, args: ExpertsArgs, save: bool) -> list[Tensor]:
    stages = _route_tokens(factory, args.expert_index, args.w_in.shape[0])
    x = _index_by_token(args.x, args.expert_index)
    w_in = _make_forward_operand(stages, x, args.in_proj)
    postact, preact = stages.project_up(x, w_in, args.b_in, args.gate, save and not args.recompute)
    w_down = _make_forward_operand(stages, Rows(postact), args.down_proj)
    rows = stages.project(Rows(postact), w_down, args.b_down)
    saved = [*stages.routing, *([] if preact is None else [preact]), *_get_low_rank_rows(w_in, w_down)]
    del postact, w_in, w_down
    output = stages.combine(rows, args.expert_weight, args.output_dtype)
    return [output, *saved] if save else [output]


def run_experts_backward(
    factory: StagesFactory, args: ExpertsArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    # Saved-tensor hooks may return other strides than forward saved.
    saved = [tensor.contiguous() for tensor in saved]
    stages, grads = factory(Routing(*saved[:3])), _index_by_token(grad, args.expert_index)
    in_proj, down_proj, dtype = args.in_proj, args.down_proj, args.x.dtype
    low_rank_down = saved.pop() if down_proj.rank else None
    low_rank_in = saved.pop() if in_proj.rank else None
    gradients: dict[str, Tensor] = {}

    def make_gradient(field: str) -> Tensor:
        gradients[field] = args.make_empty_gradient(field)
        return gradients[field]

    # In float16, `postact * expert_weight` and the unweighted `grad @ w_down` can overflow or underflow
    # where the intermediates of eager PyTorch do not. So the former is avoided, and the latter is scaled.
    is_float16 = dtype == torch.float16
    if "b_down" in needs_grad:
        stages.compute_bias_grad(grads, args.expert_weight, make_gradient("b_down"))
    if low_rank_down is not None and "lora_down_b" in needs_grad:
        if not is_float16:
            low_rank_down = stages.scale_rows(low_rank_down, args.expert_weight)
        gradients["lora_down_b"] = _compute_lora_b_grad(
            stages, down_proj, low_rank_down, _apply_routing_weights(grad, args) if is_float16 else grads
        )
    if not needs_gate_backward(needs_grad):
        return gradients

    reads_x = args.recompute or "w_in" in needs_grad or "lora_in_a" in needs_grad
    x = _index_by_token(args.x, args.expert_index) if reads_x else Rows(args.x)
    preact = stages.project(x, _add_update(in_proj, low_rank_in), args.b_in) if args.recompute else saved[3]
    reads_postact = "w_down" in needs_grad or "lora_down_a" in needs_grad
    flags = OutputFlags(
        grad_preact=bool({"x", *IN_FIELDS} & {*needs_grad}),
        weighted=reads_postact and not is_float16,
        postact=reads_postact and is_float16,
        partials="expert_weight" in needs_grad,
    )
    needs_postact_grad = flags.grad_preact or flags.partials
    expert_weight, grad_scale = args.expert_weight, None
    if is_float16 and (needs_postact_grad or "lora_down_a" in needs_grad):
        grad_scale = _compute_grad_scale(grad, down_proj, stages.routing)
        scaled_grad = torch.div(grad, grad_scale, out=preact.new_empty(grad.shape))
        grads = _index_by_token(scaled_grad, args.expert_index)
        expert_weight = expert_weight * grad_scale
    w_down, grad_low_rank = _make_backward_operand(stages, grads, down_proj, needs_grad, needs_postact_grad)
    outputs = stages.run_gate_backward(grads, w_down, args.gate, preact, expert_weight, flags)
    # Free each tensor of rows as early as possible, and allocate the largest gradient last.
    del preact, w_down
    if flags.partials:
        out = make_gradient("expert_weight")
        scaled_out = out if grad_scale is None else out.new_empty(out.shape, dtype=torch.float32)
        stages.compute_router_grad(
            outputs.pop("partials"), grads.matrix, args.b_down, args.expert_index, scaled_out
        )
        if grad_scale is not None:
            torch.mul(scaled_out, grad_scale, out=out)
    if reads_postact:
        postact = Rows(outputs.pop("postact" if is_float16 else "weighted"))
        if grad_low_rank is not None and "lora_down_a" in needs_grad:
            if is_float16:
                grad_low_rank = grad_low_rank._replace(
                    rows=stages.scale_rows(grad_low_rank.rows, expert_weight)
                )
            gradients["lora_down_a"] = _compute_lora_a_grad(stages, down_proj, grad_low_rank, postact)
        if "w_down" in needs_grad:
            gradients["w_down"] = _compute_weight_grad(
                stages, _apply_routing_weights(grad, args) if is_float16 else grads, postact, args.w_down
            )
        del postact
    if flags.grad_preact:
        grad_preact = Rows(outputs["grad_preact"])
        gradients |= _run_projection_backward(stages, args, in_proj, x, low_rank_in, grad_preact, needs_grad)
    return gradients


def run_linear_forward(factory: StagesFactory, args: LinearArgs, save: bool) -> list[Tensor]:
    stages = _route_tokens(factory, args.expert_index, args.weight.shape[0])
    output = args.x.new_zeros(args.output_shape)
    x, out = _index_by_token(args.x, args.expert_index), Rows(output.flatten(0, 1), 1)
    weight = _make_forward_operand(stages, x, args.projection)
    stages.project(x, weight, args.bias, out)
    return [output, *stages.routing, *_get_low_rank_rows(weight)] if save else [output]


def run_linear_backward(
    factory: StagesFactory, args: LinearArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    saved = [tensor.contiguous() for tensor in saved]
    stages, low_rank = factory(Routing(*saved[:3])), saved[3] if args.projection.rank else None
    grads = Rows(ensure_vectorizable(grad.flatten(0, 1)), 1)
    reads_x = "x" not in args.get_unsaved_inputs(needs_grad)
    x = _index_by_token(args.x, args.expert_index) if reads_x else Rows(args.x)
    return _run_projection_backward(stages, args, args.projection, x, low_rank, grads, needs_grad)


def _run_projection_backward(
    stages: Stages,
    args: ExpertsArgs | LinearArgs,
    projection: Projection,
    x: Rows,
    low_rank: Tensor | None,
    grads: Rows,
    needs_grad: NeedsGrad,
) -> dict[str, Tensor]:
    """The gradients of `x` and of the projection that reads it. `low_rank` is what forward saved."""
    fields, gradients = projection.fields, {}
    weight, grad_low_rank = _make_backward_operand(stages, grads, projection, needs_grad, "x" in needs_grad)
    if "x" in needs_grad:
        gradients["x"] = stages.combine(stages.project(grads, weight, None), None, args.x.dtype)
    del weight
    if fields.bias in needs_grad:
        gradients[fields.bias] = args.make_empty_gradient(fields.bias)
        stages.compute_bias_grad(grads, None, gradients[fields.bias])
    if low_rank is not None and fields.lora_b in needs_grad:
        gradients[fields.lora_b] = _compute_lora_b_grad(stages, projection, low_rank, grads)
    if grad_low_rank is not None and fields.lora_a in needs_grad:
        gradients[fields.lora_a] = _compute_lora_a_grad(stages, projection, grad_low_rank, x)
    if fields.weight in needs_grad:
        gradients[fields.weight] = _compute_weight_grad(stages, grads, x, projection.weight)
    return gradients


def _make_forward_operand(stages: Stages, source: Rows, projection: Projection) -> ExpertWeight:
    if not projection.rank:
        return projection.operand
    return _add_update(projection, stages.project_low_rank(source, projection.prepare_a(source.matrix.dtype)))


def _add_update(projection: Projection, low_rank: Tensor | None) -> ExpertWeight:
    update = None if low_rank is None else LowRankUpdate(low_rank, projection.prepare_b(low_rank.dtype))
    return projection.operand._replace(update=update)


def _make_backward_operand(
    stages: Stages, grads: Rows, projection: Projection, needs_grad: NeedsGrad, needs_input_grad: bool
) -> tuple[ExpertWeight, _LowRankGrad | None]:
    """The operand of the input's gradient; and, if required, the gradient of the product with `lora_a`."""
    weight, dtype = projection.operand.transpose(), grads.matrix.dtype
    if not projection.rank or not (needs_input_grad or projection.fields.lora_a in needs_grad):
        return weight, None
    # `lora_b` starts at zero, and while it is small its product with `grads` would underflow float16.
    factors = projection.compute_b_norms() if dtype == torch.float16 else 1.0
    rows = stages.project_low_rank(grads, projection.prepare_b(dtype, factors))
    update = LowRankUpdate(rows, projection.prepare_a(dtype, factors)) if needs_input_grad else None
    return weight._replace(update=update), _LowRankGrad(rows, factors)


def _get_low_rank_rows(*weights: ExpertWeight) -> list[Tensor]:
    return [weight.update.rows for weight in weights if weight.update is not None]


def _compute_lora_a_grad(stages: Stages, projection: Projection, grad: _LowRankGrad, x: Rows) -> Tensor:
    lora_a = projection.lora_a
    assert lora_a is not None
    if isinstance(grad.factors, Tensor):
        padded = stages.compute_low_rank_grad(grad.rows, x, torch.float32)
        return torch.mul(padded[:, : projection.rank], grad.factors, out=lora_a.new_empty(lora_a.shape))
    padded = stages.compute_low_rank_grad(grad.rows, x, lora_a.dtype)
    if projection.padded_rank == projection.rank:
        return padded
    return padded[:, : projection.rank].clone(memory_format=torch.contiguous_format)


def _compute_lora_b_grad(stages: Stages, projection: Projection, low_rank: Tensor, grads: Rows) -> Tensor:
    lora_b = projection.lora_b
    assert lora_b is not None
    padded = stages.compute_low_rank_grad(low_rank, grads, torch.promote_types(lora_b.dtype, torch.float32))
    return torch.mul(
        padded[:, : projection.rank].mT, projection.lora_scale, out=lora_b.new_empty(lora_b.shape)
    )


def _compute_grad_scale(grad: Tensor, down_proj: Projection, routing: Routing) -> Tensor:
    """`[tokens, 1]` powers of two that bound `grad / scale`, and its matmuls with `down_proj`, by 2^15.

    These are rounded before the routing weight is applied, since the router's gradient needs them too.
    """
    bound = torch.linalg.vector_norm(grad, 1, dim=1, keepdim=True, dtype=torch.float32)
    if down_proj.weight.numel():
        expert_maxima = down_proj.compute_gain_bounds()
        expert_maxima.masked_fill_(routing.offsets[:-1] == routing.offsets[1:], 0)  # unused experts
        bound *= expert_maxima.nan_to_num_(1, 1).amax().clamp_(min=1)
    return bound.log2_().ceil_().sub_(15).nan_to_num_(0, 0).clamp_(min=-100).exp2_()


def _apply_routing_weights(grad: Tensor, args: ExpertsArgs) -> Rows:
    """The gradient of each assignment's output, rounded to the dtype of `x` after the multiplication."""
    out = args.x.new_empty((*args.expert_weight.shape, grad.shape[1]))
    return Rows(torch.mul(grad.unsqueeze(1), args.expert_weight.unsqueeze(2), out=out).flatten(0, 1), 1)


def _compute_weight_grad(stages: Stages, a: Rows, b: Rows, weight: Tensor) -> Tensor:
    """Return `a.T @ b` for each expert, in the layout of `weight`."""
    return stages.compute_weight_grad(b, a).mT if is_transposed(weight) else stages.compute_weight_grad(a, b)


def _route_tokens(factory: StagesFactory, index: Tensor, num_experts: int) -> Stages:
    # In argument validation, this would constrain a symbolic token count, which export rejects.
    if index.numel() > MAX_ROWS:
        raise ValueError(f"expert_index must have at most {MAX_ROWS} elements, got {list(index.shape)}")
    stages = factory(make_empty_routing(index, num_experts))
    stages.route(index)
    return stages


def _index_by_token(matrix: Tensor, index: Tensor) -> Rows:
    return Rows(ensure_vectorizable(matrix), index.shape[1])


def ensure_vectorizable(matrix: Tensor) -> Tensor:
    """Each row is read many times, so a copy that allows 16-byte loads is worth its cost."""
    is_vectorizable = is_tma_addressable(matrix) if matrix.shape[1] % 8 == 0 else matrix.stride(1) == 1
    return matrix if is_vectorizable else matrix.clone(memory_format=torch.contiguous_format)
