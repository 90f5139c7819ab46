"""One stack of weights with its scale and LoRA adapter, as the arguments of both ops hold it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import NeedsGrad
from ..._runtime.sizes import round_up
from ...triton_kernels.experts.operands import RANK_ALIGNMENT, ExpertWeight
from ..common import quantization


class ProjectionFields(NamedTuple):
    """The names of a projection's fields in the args."""

    weight: str
    scale: str
    lora_a: str
    lora_b: str
    bias: str


IN_FIELDS = ProjectionFields("w_in", "w_in_scale", "lora_in_a", "lora_in_b", "b_in")
DOWN_FIELDS = ProjectionFields("w_down", "w_down_scale", "lora_down_a", "lora_down_b", "b_down")
LINEAR_FIELDS = ProjectionFields("weight", "weight_scale", "lora_a", "lora_b", "bias")


class Projection(NamedTuple):
    """`x @ (weight + lora_scale * lora_b @ lora_a)[expert].T + bias[expert]`"""

    fields: ProjectionFields
    weight: Tensor
    scale: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None
    bias: Tensor | None
    lora_scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        """`[experts, N, K]`, also if the weight is quantised."""
        return quantization.get_logical_shape(self.weight)

    @property
    def format(self) -> str | None:
        return quantization.get_format(self.weight)

    @property
    def operand(self) -> ExpertWeight:
        return ExpertWeight(self.weight, self.scale)

    @property
    def rank(self) -> int:
        return 0 if self.lora_a is None else self.lora_a.shape[1]

    @property
    def padded_rank(self) -> int:
        return round_up(self.rank, RANK_ALIGNMENT)

    @property
    def lora(self) -> tuple[Tensor, Tensor] | None:
        return None if self.lora_a is None or self.lora_b is None else (self.lora_a, self.lora_b)

    def prepare_a(self, dtype: torch.dtype, multiplier: float | Tensor = 1.0) -> Tensor:
        """`lora_a` as the stages take it: contiguous, in `dtype`, with its rank padded."""
        assert self.lora_a is not None
        return self._prepare_factor(self.lora_a, multiplier, dtype)

    def prepare_b(self, dtype: torch.dtype, divisor: float | Tensor = 1.0) -> Tensor:
        """The same for `lora_scale * lora_b.mT`. peft interleaves the experts, so loads need this copy."""
        assert self.lora_b is not None
        return self._prepare_factor(self.lora_b.mT, self.lora_scale / divisor, dtype)

    def compute_b_norms(self) -> Tensor:
        """`[experts, 1, 1]` powers of two, at most 1. `lora_scale * lora_b / norms` enlarges no maximum."""
        assert self.lora_b is not None
        norms = torch.linalg.vector_norm(self.lora_b, 1, dim=1, keepdim=True, dtype=torch.float32)
        norms = norms.amax(2, keepdim=True).mul_(abs(self.lora_scale))
        return norms.log2_().ceil_().nan_to_num_(0, 0, 0).clamp_(-60, 0).exp2_()

    def _prepare_factor(self, factor: Tensor, multiplier: float | Tensor, dtype: torch.dtype) -> Tensor:
        is_padded, is_scaled = self.padded_rank > self.rank, isinstance(multiplier, Tensor) or multiplier != 1
        if not is_padded and not is_scaled and factor.dtype == dtype and factor.is_contiguous():
            return factor
        allocate = factor.new_zeros if is_padded else factor.new_empty
        prepared = allocate((factor.shape[0], self.padded_rank, factor.shape[2]), dtype=dtype)
        torch.mul(factor, multiplier, out=prepared[:, : self.rank])
        return prepared

    def compute_gain_bounds(self) -> Tensor:
        """For each expert, a bound of the adapted weight's magnitudes, and of `lora_scale * lora_b`'s."""
        if self.scale is None:
            bounds = _compute_maxima(self.weight)
        else:
            bounds = quantization.compute_magnitude_bounds(self.weight, self.scale)
        if self.lora is None:
            return bounds
        max_a, max_b = (_compute_maxima(factor).float() for factor in self.lora)
        return torch.addcmul(bounds, max_b, (self.rank * max_a).clamp_(min=1), value=abs(self.lora_scale))

    def make_empty_saved(self, x: Tensor, num_rows: int) -> list[Tensor]:
        """The input's product with `lora_a`, by row, if there is an adapter."""
        return [x.new_empty((num_rows, self.padded_rank))] if self.rank else []

    def count_row_flops(self) -> int:
        _, N, K = self.shape
        return 2 * (N * K + self.rank * (N + K))

    def count_backward_row_flops(self, needs_grad: NeedsGrad, needs_input_grad: bool) -> int:
        (_, N, K), fields = self.shape, self.fields
        needs_a, needs_b = fields.lora_a in needs_grad, fields.lora_b in needs_grad
        low_rank = N * ((needs_input_grad or needs_a) + needs_b) + K * (needs_input_grad + needs_a)
        return 2 * (N * K * (needs_input_grad + (fields.weight in needs_grad)) + self.rank * low_rank)

    def get_resized_shapes(self, N: int, K: int) -> dict[str, Any]:
        experts = self.shape[0]
        stored: Sequence[Any] = (experts, N, K), None
        if self.scale is not None:
            stored = quantization.get_stored_shapes(self.weight, self.scale, (experts, N, K))
        shapes = *stored, (experts, self.rank, K), (experts, N, self.rank), (experts, N)
        tensors = self.weight, self.scale, self.lora_a, self.lora_b, self.bias
        resized: dict[str, Any] = {
            field: shape
            for field, shape, tensor in zip(self.fields, shapes, tensors, strict=True)
            if tensor is not None
        }
        # A large `lora_scale` would make random adapters overflow float16.
        return resized | {"lora_scale": 1.0} if self.rank else resized

    def make_random_quantized(self, field: str, generator: torch.Generator) -> Tensor:
        assert self.scale is not None
        if field == self.fields.weight:
            return quantization.make_random_values(self.weight, generator)
        return quantization.make_random_scale(self.scale, self.shape[2], generator)


def get_projection(args: Any, fields: ProjectionFields) -> Projection:
    weight, scale, lora_a, lora_b, bias = [getattr(args, field) for field in fields]
    return Projection(fields, weight, scale, lora_a, lora_b, bias, args.lora_scale)


def split_lora(name: str, lora: Any) -> tuple[Any, Any]:
    """The two factors of the keyword argument `name`."""
    if lora is None:
        return None, None
    if not isinstance(lora, tuple | list) or len(lora) != 2:
        actual = f"{len(lora)} items" if isinstance(lora, tuple | list) else type(lora).__name__
        raise TypeError(f"{name} must be a pair of tensors (a, b), or None, got {actual}")
    return lora[0], lora[1]


def check_dtypes(x: Any, projections: Sequence[Projection], **may_be_float32: Any) -> None:
    """Check every tensor's type, dtype and device, and each quantised weight against its scale."""
    checks.check_float_tensors({"x": x})
    weights, biases = {}, {}
    adapters: dict[str, Any] = {}
    for fields, weight, scale, lora_a, lora_b, bias, _ in projections:
        if scale is not None:
            quantization.check_quantized(fields.weight, weight, fields.scale, scale, x)
        elif isinstance(weight, Tensor) and quantization.get_format(weight):
            raise TypeError(
                f"{fields.weight} must come with {fields.scale} if it is {weight.dtype}, got None"
            )
        else:
            weights[fields.weight] = weight
        if lora_a is not None or lora_b is not None:
            adapters |= {_name_factor(fields.lora_a): lora_a, _name_factor(fields.lora_b): lora_b}
        biases[fields.bias] = bias
    required = {"x": x, **weights, **may_be_float32, **adapters}
    checks.check_float_tensors(required, biases, (*may_be_float32, *adapters))


def check_shapes(projection: Projection, expected: Sequence[int], out_name: str, in_name: str) -> None:
    """`expected` is the weight's logical shape. The names are those of its last two axes."""
    fields, (experts, N, K) = projection.fields, expected
    if projection.format == "mxfp4":
        layout = f"[experts, {out_name}, {in_name} / 2]"
        if K % quantization.MXFP4_BLOCK_SIZE:
            raise ValueError(f"{in_name} must be a multiple of 32 if {fields.weight} is MXFP4, got {K}")
        checks.check_shape(fields.weight, projection.weight, (experts, N, K // 2), layout)
    else:
        checks.check_shape(fields.weight, projection.weight, expected, f"[experts, {out_name}, {in_name}]")
    checks.check_shape(fields.bias, projection.bias, (experts, N), f"[experts, {out_name}]")
    if projection.lora_a is None:
        return
    name, layout = _name_factor(fields.lora_a), f"[experts, rank, {in_name}]"
    checks.check_ndim(name, projection.lora_a, layout, min_ndim=3, max_ndim=3)
    if projection.rank == 0:
        raise ValueError(f"{name} must have a rank of at least 1, got {list(projection.lora_a.shape)}")
    checks.check_shape(name, projection.lora_a, (experts, projection.rank, K), layout)
    name, layout = _name_factor(fields.lora_b), f"[experts, {out_name}, rank]"
    checks.check_shape(name, projection.lora_b, (experts, N, projection.rank), layout)


def _compute_maxima(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, torch.inf, dim=(1, 2))


def _name_factor(field: str) -> str:
    """The field `lora_in_a` is the caller's `lora_in[0]`."""
    return field[:-2] + ("[0]" if field.endswith("_a") else "[1]")
