"""The arguments of the gated experts and of the per-expert linear layer, and their validation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, Index, NeedsGrad, Resize, Scale, Vector, Weight
from ..._runtime.hardware import uses_tf32
from ..._runtime.sizes import round_to_bucket
from ...triton_kernels.experts.operands import GateOptions, Routing, is_transposed
from ..common.gating import Gating, check_gating
from ..common.quantization import FP8_BLOCK_SIZE, has_split_scale
from . import reference
from .projection import (
    DOWN_FIELDS,
    IN_FIELDS,
    LINEAR_FIELDS,
    Projection,
    check_dtypes,
    check_shapes,
    get_projection,
)

MAX_EXPERTS = 1024  # the size of a CTA's histogram
MAX_ROWS = 2**30  # row indices are int32, and may exceed the last row by a tile


class ExpertsProblem(NamedTuple):
    dtype: torch.dtype
    tokens: int
    top_k: int
    experts: int
    width: int
    hidden: int
    out: int
    transposed: bool
    biased: bool
    tf32: bool
    alignment: int  # the largest of 8, 4, 2 and 1 that divides every size and the weights' strides
    activation: str = "identity"
    interleaved: bool = False
    recompute: bool = False
    # Of `w_in` and `w_down`. The weight of `expert_linear` counts as `w_in`.
    in_format: str | None = None  # "fp8" or "mxfp4"
    down_format: str | None = None
    in_rank: int = 0  # 0 without an adapter
    down_rank: int = 0
    split_scale: bool = False  # see `has_split_scale`

    @property
    def is_quantized(self) -> bool:
        return bool(self.in_format or self.down_format)

    @property
    def has_lora(self) -> bool:
        return bool(self.in_rank or self.down_rank)

    @property
    def rows_per_expert(self) -> float:
        return self.tokens * self.top_k / self.experts


class ExpertsArgs(NamedTuple):
    x: Activation
    w_in: Weight
    w_down: Weight
    expert_index: Index
    expert_weight: Activation
    b_in: Vector | None
    b_down: Vector | None
    activation: str
    gate_first: bool
    interleaved: bool
    limit: float | None
    up_offset: float
    recompute: bool
    gate_scale: float
    float32_output: bool = False  # so that the output's gradient is not rounded before it is weighted
    w_in_scale: Scale | None = None
    w_down_scale: Scale | None = None
    lora_in_a: Weight | None = None
    lora_in_b: Weight | None = None
    lora_down_a: Weight | None = None
    lora_down_b: Weight | None = None
    lora_scale: float = 1.0

    @property
    def in_proj(self) -> Projection:
        return get_projection(self, IN_FIELDS)

    @property
    def down_proj(self) -> Projection:
        return get_projection(self, DOWN_FIELDS)

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_output and self.x.dtype == torch.float16 else self.x.dtype

    @property
    def gate(self) -> GateOptions:
        gating = Gating(self.activation, self.limit, self.up_offset, self.gate_scale)
        return GateOptions(gating, self.gate_first, self.interleaved)

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return self.gate.gating.is_nonsmooth

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.x.shape[0], self.w_down.shape[1]

    def get_problem(self) -> ExpertsProblem:
        _, out, hidden = self.down_proj.shape
        return _make_problem(self.x, self.expert_index, (self.in_proj, self.down_proj), hidden, out)._replace(
            activation=self.activation,
            interleaved=self.interleaved,
            recompute=self.recompute,
            down_format=self.down_proj.format,
            down_rank=self.down_proj.rank,
        )

    def make_empty_results(self, save: bool) -> list[Tensor]:
        """The output; then the routing, and by row the pre-activations and each adapter's first product."""
        results = [self.x.new_empty(self.output_shape, dtype=self.output_dtype)]
        if not save:
            return results
        num_rows = self.expert_index.numel()
        results += make_empty_routing(self.expert_index, self.w_in.shape[0])
        if not self.recompute:
            results.append(self.x.new_empty((num_rows, self.w_in.shape[1])))
        for projection in (self.in_proj, self.down_proj):
            results += projection.make_empty_saved(self.x, num_rows)
        return results

    def make_empty_gradient(self, field: str) -> Tensor:
        return _make_empty_gradient(self, field)

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return "expert_weight", "lora_in_a", "lora_in_b", "lora_down_a", "lora_down_b"

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        # The gradient of a weight has that weight's layout.
        saved = ["expert_weight", *(field for field in ("w_in", "w_down") if field in needs_grad)]
        if needs_gate_backward(needs_grad):
            saved += ["w_down", "w_down_scale", "lora_down_a", "lora_down_b"]
            saved += ["x", "w_in", "w_in_scale", "lora_in_b", "b_in"] if self.recompute else []
        if "x" in needs_grad:
            saved += ["w_in", "w_in_scale", "lora_in_a", "lora_in_b"]
        if "w_in" in needs_grad:
            saved += ["x"]
        if "lora_in_a" in needs_grad:
            saved += ["x", "lora_in_b"]
        if "expert_weight" in needs_grad and self.b_down is not None:
            saved += ["b_down", "expert_index"]
        return tuple(field for field in ("x", "expert_index", *IN_FIELDS, *DOWN_FIELDS) if field not in saved)

    def get_linear_operands(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return self.expert_index.numel() * (self.in_proj.count_row_flops() + self.down_proj.count_row_flops())

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        needs_postact_grad = any(field not in DOWN_FIELDS for field in needs_grad)
        row_flops = self.in_proj.count_backward_row_flops(needs_grad, "x" in needs_grad)
        row_flops += self.down_proj.count_backward_row_flops(needs_grad, needs_postact_grad)
        if self.recompute and needs_gate_backward(needs_grad):
            _, N, K = self.in_proj.shape
            row_flops += 2 * N * (K + self.in_proj.rank)
        return self.expert_index.numel() * row_flops

    def run_reference(self) -> Tensor:
        excluded = "recompute", "float32_output", "lora_in_a", "lora_in_b", "lora_down_a", "lora_down_b"
        arguments = {field: getattr(self, field) for field in self._fields if field not in excluded}
        arguments |= {"lora_in": self.in_proj.lora, "lora_down": self.down_proj.lora}
        return reference.glu_experts(**arguments, output_dtype=self.output_dtype)

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        tokens, sizes = batch(self.x.shape[0]), (self.x.shape[1], *self.down_proj.shape[1:])
        width, out, hidden = _resize_features(sizes, length, self.get_problem())
        return {
            "x": (tokens, width),
            **dict.fromkeys(("expert_index", "expert_weight"), (tokens, self.expert_index.shape[1])),
            **self.in_proj.get_resized_shapes(2 * hidden, width),
            **self.down_proj.get_resized_shapes(out, hidden),
        }

    def make_random_quantized(self, field: str, generator: torch.Generator) -> Tensor:
        return (self.in_proj if field in IN_FIELDS else self.down_proj).make_random_quantized(
            field, generator
        )

    def make_random_index(self, field: str, generator: torch.Generator) -> Tensor:
        return _make_random_index(self.expert_index, self.w_in.shape[0], generator)


class LinearArgs(NamedTuple):
    x: Activation
    weight: Weight
    expert_index: Index
    bias: Vector | None
    weight_scale: Scale | None = None
    lora_a: Weight | None = None
    lora_b: Weight | None = None
    lora_scale: float = 1.0

    @property
    def projection(self) -> Projection:
        return get_projection(self, LINEAR_FIELDS)

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.expert_index.shape, self.weight.shape[1]

    def get_problem(self) -> ExpertsProblem:
        out = self.weight.shape[1]
        return _make_problem(self.x, self.expert_index, (self.projection,), out, out)

    def make_empty_results(self, save: bool) -> list[Tensor]:
        output = self.x.new_empty(self.output_shape)
        if not save:
            return [output]
        routing = make_empty_routing(self.expert_index, self.weight.shape[0])
        return [output, *routing, *self.projection.make_empty_saved(self.x, self.expert_index.numel())]

    def make_empty_gradient(self, field: str) -> Tensor:
        return _make_empty_gradient(self, field)

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        reads_x = "weight" in needs_grad or "lora_a" in needs_grad
        return ("expert_index", "bias") if reads_x else ("expert_index", "bias", "x")

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return "lora_a", "lora_b"

    def get_linear_operands(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return self.expert_index.numel() * self.projection.count_row_flops()

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        row_flops = self.projection.count_backward_row_flops(needs_grad, "x" in needs_grad)
        return self.expert_index.numel() * row_flops

    def run_reference(self) -> Tensor:
        return reference.expert_linear(
            *(self.x, self.weight, self.expert_index, self.bias),
            weight_scale=self.weight_scale,
            lora=self.projection.lora,
            lora_scale=self.lora_scale,
        )

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        tokens = batch(self.x.shape[0])
        out, width = _resize_features(self.projection.shape[1:], length, self.get_problem())
        shapes = {"x": (tokens, width), "expert_index": (tokens, self.expert_index.shape[1])}
        return shapes | self.projection.get_resized_shapes(out, width)

    def make_random_quantized(self, field: str, generator: torch.Generator) -> Tensor:
        return self.projection.make_random_quantized(field, generator)

    def make_random_index(self, field: str, generator: torch.Generator) -> Tensor:
        return _make_random_index(self.expert_index, self.weight.shape[0], generator)


def make_empty_routing(index: Tensor, num_experts: int) -> Routing:
    shapes = (index.numel(),), index.shape, (num_experts + 1,)
    return Routing(*[index.new_empty(shape, dtype=torch.int32) for shape in shapes])


def needs_gate_backward(needs_grad: NeedsGrad) -> bool:
    return any(field not in ("b_down", "lora_down_b") for field in needs_grad)


def zero_unwritten_rows(results: list[Tensor]) -> list[Tensor]:
    """Forward's results, with zeros in the saved rows of out-of-range assignments."""
    first_by_row = 1 + len(Routing._fields)
    if len(results) <= first_by_row:
        return results
    routing = Routing(*results[1:first_by_row])
    is_written = torch.arange(routing.num_rows, device=routing.order.device) < routing.offsets[-1]
    return [*results[:first_by_row], *(rows.where(is_written[:, None], 0) for rows in results[first_by_row:])]


def _make_problem(
    x: Tensor, index: Tensor, projections: Sequence[Projection], hidden: int, out: int
) -> ExpertsProblem:
    sizes, weights = (x.shape[1], hidden, out), [projection.weight for projection in projections]
    strides = [_get_stride_alignment(weight) for weight in weights if any(weight.stride())]  # else unsaved
    return ExpertsProblem(
        x.dtype,
        round_to_bucket(x.shape[0]),
        index.shape[1],
        weights[0].shape[0],
        *sizes,
        transposed=is_transposed(weights[0]),
        biased=any(projection.bias is not None for projection in projections),
        tf32=uses_tf32(x.dtype),
        alignment=1 if 0 in sizes else math.gcd(8, *sizes, *strides),
        in_format=projections[0].format,
        in_rank=projections[0].rank,
        split_scale=any(has_split_scale(projection.weight, projection.scale) for projection in projections),
    )


def _resize_features(sizes: Sequence[int], length: Resize, problem: ExpertsProblem) -> list[int]:
    """With a quantised weight, each size keeps its remainder modulo both formats' block sizes."""
    modulus = FP8_BLOCK_SIZE if problem.is_quantized else 1
    return [length(size) + (size - length(size)) % modulus for size in sizes]


def _get_stride_alignment(weight: Tensor) -> int:
    stride_e, stride_n, stride_k = (weight.mT if is_transposed(weight) else weight).stride()
    is_contiguous = stride_k == 1 and stride_n > 0 and stride_e > 0
    return math.gcd(stride_e, stride_n) if is_contiguous and weight.data_ptr() % 16 == 0 else 1


def _make_empty_gradient(args: ExpertsArgs | LinearArgs, field: str) -> Tensor:
    """That of a transposed weight is transposed too, or autograd would copy it."""
    tensor = getattr(args, field)
    if field in ("w_in", "w_down", "weight") and is_transposed(tensor):
        _, N, K = tensor.shape
        return tensor.new_empty_strided(tensor.shape, (N * K, 1, N))
    return tensor.new_empty(tensor.shape)


def _make_random_index(like: Tensor, experts: int, generator: torch.Generator) -> Tensor:
    """Uniform, with a few out-of-range assignments."""
    index = torch.randint(experts, like.shape, generator=generator, device=generator.device, dtype=like.dtype)
    index.view(-1)[5::61] = experts
    return index


def validate_experts_args(
    x: Any,
    w_in: Any,
    w_down: Any,
    expert_index: Any,
    expert_weight: Any,
    b_in: Any = None,
    b_down: Any = None,
    activation: Any = "silu",
    gate_first: Any = True,
    interleaved: Any = False,
    limit: Any = None,
    up_offset: Any = 0.0,
    recompute: Any = False,
    gate_scale: Any = 1.0,
    float32_output: Any = False,
    w_in_scale: Any = None,
    w_down_scale: Any = None,
    lora_in_a: Any = None,
    lora_in_b: Any = None,
    lora_down_a: Any = None,
    lora_down_b: Any = None,
    lora_scale: Any = 1.0,
) -> ExpertsArgs:
    gating = check_gating(activation, limit, up_offset, gate_scale)
    args = ExpertsArgs(
        *(x, w_in, w_down, expert_index, expert_weight, b_in, b_down),
        gating.activation,
        checks.check_bool("gate_first", gate_first),
        checks.check_bool("interleaved", interleaved),
        gating.limit,
        gating.up_offset,
        checks.check_bool("recompute", recompute),
        gating.gate_scale,
        checks.check_bool("float32_output", float32_output),
        *(w_in_scale, w_down_scale, lora_in_a, lora_in_b, lora_down_a, lora_down_b),
        checks.check_finite_number("lora_scale", lora_scale),
    )
    check_dtypes(x, (args.in_proj, args.down_proj), expert_weight=expert_weight)
    _check_first_projection(x, args.in_proj, "2 * hidden", expert_index)
    experts, out_features, _ = w_in.shape
    if out_features % 2:
        raise ValueError(f"w_in must have the shape [experts, 2 * hidden, width], got {list(w_in.shape)}")
    checks.check_ndim("w_down", w_down, "[experts, out, hidden]", min_ndim=3, max_ndim=3)
    check_shapes(args.down_proj, (experts, w_down.shape[1], out_features // 2), "out", "hidden")
    checks.check_shape("expert_weight", expert_weight, expert_index.shape, "[tokens, top_k]")
    return args


def validate_linear_args(
    x: Any,
    weight: Any,
    expert_index: Any,
    bias: Any = None,
    weight_scale: Any = None,
    lora_a: Any = None,
    lora_b: Any = None,
    lora_scale: Any = 1.0,
) -> LinearArgs:
    lora_scale = checks.check_finite_number("lora_scale", lora_scale)
    args = LinearArgs(x, weight, expert_index, bias, weight_scale, lora_a, lora_b, lora_scale)
    check_dtypes(x, (args.projection,))
    _check_first_projection(x, args.projection, "out", expert_index)
    return args


def _check_first_projection(x: Tensor, projection: Projection, out_name: str, index: Any) -> None:
    name, weight = projection.fields.weight, projection.weight
    checks.check_ndim("x", x, "[tokens, width]", min_ndim=2, max_ndim=2)
    checks.check_ndim(name, weight, f"[experts, {out_name}, width]", min_ndim=3, max_ndim=3)
    if not 1 <= weight.shape[0] <= MAX_EXPERTS:
        raise ValueError(f"{name} must hold from 1 to {MAX_EXPERTS} experts, got {weight.shape[0]}")
    check_shapes(projection, (*weight.shape[:2], x.shape[1]), out_name, "width")
    checks.check_index("expert_index", index, "x", x)
    checks.check_ndim("expert_index", index, "[tokens, top_k]", min_ndim=2, max_ndim=2)
    checks.check_shape("expert_index", index, (x.shape[0], index.shape[1]), "[tokens, top_k]")
    if index.shape[1] == 0:
        raise ValueError(f"expert_index must choose at least 1 expert for a token, got {list(index.shape)}")
