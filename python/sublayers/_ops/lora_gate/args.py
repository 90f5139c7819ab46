"""The arguments of the gate with LoRA adapters, and their validation."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, NeedsGrad, Resize, Seed, Weight
from ..._runtime.hardware import uses_tf32
from ..._runtime.sizes import resize_batch, round_to_bucket
from ...triton_kernels.lora_gate.operands import Adapter
from ..common.dropout import Dropout, get_keep_scale
from ..common.gating import Gating, check_gating
from ..glu.args import filter_none
from . import reference

WEIGHTS = ("a_gate", "b_gate", "a_up", "b_up", "a_down")


class LoRAGateProblem(NamedTuple):
    dtype: torch.dtype
    rank_dtype: torch.dtype
    tokens: int
    width: int
    hidden: int
    ranks: tuple[int, ...]
    activation: str
    packed: bool
    dropout: bool
    tf32: bool


class LoRAGateArgs(NamedTuple):
    """The results are `postact`, `t`, and an `s` for each of `adapters`."""

    gate: Activation  # holds both halves when `up` is None, and `b_gate` has rows for both
    up: Activation | None
    x: Activation | None
    a_gate: Weight | None
    b_gate: Weight | None
    a_up: Weight | None
    b_up: Weight | None
    a_down: Weight | None
    gate_scaling: float
    up_scaling: float
    down_scaling: float
    lora_dropout_p: float
    product_dropout_p: float
    gate_first: bool
    activation: str
    limit: float | None
    up_offset: float
    gate_scale: float
    seed: Seed | None = None

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit, self.up_offset, self.gate_scale)

    @property
    def dropout_p(self) -> float:
        """Above zero if the call needs a seed."""
        return max(self.lora_dropout_p, self.product_dropout_p)

    @property
    def postact_dropout(self) -> Dropout:
        return Dropout(self.product_dropout_p, self.seed if self.product_dropout_p > 0 else None)

    @property
    def lora_dropout(self) -> Dropout:
        return Dropout(self.lora_dropout_p, self.seed if self.lora_dropout_p > 0 else None)

    @property
    def device(self) -> torch.device:
        return self.gate.device

    @property
    def is_nonsmooth(self) -> bool:
        return self.gating.is_nonsmooth

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.gate.shape[:-1], self.hidden_size

    @property
    def num_tokens(self) -> int:
        return math.prod(self.gate.shape[:-1])

    @property
    def hidden_size(self) -> int:
        return self.gate.shape[-1] // 2 if self.up is None else self.gate.shape[-1]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(0 if a is None else a.shape[0] for a in (self.a_gate, self.a_up, self.a_down))

    @property
    def rank_dtype(self) -> torch.dtype:
        """The dtype of the low-rank matmuls. In float16, gradients through a near-zero `b` underflow."""
        is_fp32 = any(a.dtype == torch.float32 for a in filter_none(self.a_gate, self.a_up, self.a_down))
        return torch.float32 if is_fp32 and self.gate.dtype == torch.float16 else self.gate.dtype

    @property
    def adapters(self) -> list[Adapter]:
        adapters = (
            ("gate", self.a_gate, self.b_gate, self.gate_scaling, reference.GATE_SALT),
            ("up", self.a_up, self.b_up, self.up_scaling, reference.UP_SALT),
        )
        return [
            Adapter(name, a, b, scaling * get_keep_scale(self.lora_dropout_p), salt)
            for name, a, b, scaling, salt in adapters
            if a is not None and b is not None
        ]

    @property
    def down_factor(self) -> float:
        return self.down_scaling * get_keep_scale(self.lora_dropout_p)

    def get_problem(self) -> LoRAGateProblem:
        return LoRAGateProblem(
            self.gate.dtype,
            self.rank_dtype,
            round_to_bucket(self.num_tokens),
            0 if self.x is None else self.x.shape[-1],
            self.hidden_size,
            self.ranks,
            self.activation,
            packed=self.up is None,
            dropout=self.seed is not None,
            tf32=uses_tf32(self.gate.dtype),
        )

    def make_empty_results(self, save: bool) -> list[Tensor]:
        shapes = [(*self.gate.shape[:-1], self.ranks[2])]
        shapes += [(self.num_tokens, adapter.a.shape[0]) for adapter in self.adapters if save]
        low_rank = [self.gate.new_empty(shape, dtype=self.rank_dtype) for shape in shapes]
        return [self.gate.new_empty(self.output_shape), *low_rank]

    def get_fp32_inputs(self) -> tuple[str, ...]:
        """The kernels round these as they load them, which saves a launch for each in both passes."""
        return WEIGHTS

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return () if "a_gate" in needs_grad or "a_up" in needs_grad else ("x",)

    def get_linear_operands(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return self._count_matmul_flops(WEIGHTS)

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        matmuls = ["b_gate", "b_up", "a_down", *(field for field in needs_grad if field in WEIGHTS)]
        for name in ("gate", "up"):
            matmuls += [f"b_{name}"] * ("x" in needs_grad or f"a_{name}" in needs_grad)
            matmuls += [f"a_{name}"] * ("x" in needs_grad)
        return self._count_matmul_flops(tuple(matmuls))

    def run_reference(self) -> tuple[Tensor, Tensor]:
        postact, t = reference.lora_gate(*self)
        return postact, t.to(self.rank_dtype)

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        leading, hidden = resize_batch(self.gate.shape[:-1], batch), length(self.hidden_size)
        width, rows = 0 if self.x is None else length(self.x.shape[-1]), hidden * (1 + (self.up is None))
        gate_rank, up_rank, down_rank = self.ranks
        shapes = {
            **{"gate": (*leading, rows), "up": (*leading, rows), "x": (*leading, width)},
            **{"a_gate": (gate_rank, width), "b_gate": (rows, gate_rank)},
            **{"a_up": (up_rank, width), "b_up": (rows, up_rank), "a_down": (down_rank, hidden)},
        }
        return {field: shape for field, shape in shapes.items() if getattr(self, field) is not None}

    def _count_matmul_flops(self, weights: tuple[str, ...]) -> int:
        tensors = filter_none(*(getattr(self, field) for field in weights))
        return 2 * self.num_tokens * sum(tensor.numel() for tensor in tensors)


def validate_lora_gate_args(
    gate: Any,
    up: Any,
    x: Any,
    a_gate: Any,
    b_gate: Any,
    a_up: Any,
    b_up: Any,
    a_down: Any,
    gate_scaling: Any,
    up_scaling: Any,
    down_scaling: Any,
    lora_dropout_p: Any,
    product_dropout_p: Any,
    gate_first: Any,
    *options: Any,
) -> LoRAGateArgs:
    weights = {"a_gate": a_gate, "b_gate": b_gate, "a_up": a_up, "b_up": b_up, "a_down": a_down}
    checks.check_float_tensors({"gate": gate}, {"up": up, "x": x})
    _check_weight_dtypes(gate, {name: weight for name, weight in weights.items() if weight is not None})
    checks.check_ndim("gate", gate, "[..., hidden]", min_ndim=1)
    checks.check_shape("up", up, gate.shape, "gate.shape")
    if up is None and (gate.shape[-1] % 2 or a_up is not None):
        raise ValueError(f"without up, gate must be [..., 2 * hidden] and a_up None, got {list(gate.shape)}")
    if (x is None) != (a_gate is None and a_up is None):
        raise ValueError("x must be given exactly if a_gate or a_up is")
    if x is not None:
        checks.check_ndim("x", x, "[..., width]", min_ndim=1)
        checks.check_shape("x", x, (*gate.shape[:-1], x.shape[-1]), "[..., width]")
    for name, a, b in (("gate", a_gate, b_gate), ("up", a_up, b_up)):
        if (a is None) != (b is None):
            raise ValueError(f"a_{name} and b_{name} must be given together")
        if a is not None:
            _check_a(f"a_{name}", a, x.shape[-1], "[rank, width]")
            checks.check_shape(f"b_{name}", b, (gate.shape[-1], a.shape[0]), "[hidden, rank]")
    if a_down is not None:
        _check_a("a_down", a_down, gate.shape[-1] // (2 if up is None else 1), "[rank, hidden]")
    gating = check_gating(*options)
    return LoRAGateArgs(
        gate,
        up,
        x,
        *(a_gate, b_gate, a_up, b_up, a_down),
        checks.check_finite_number("gate_scaling", gate_scaling),
        checks.check_finite_number("up_scaling", up_scaling),
        checks.check_finite_number("down_scaling", down_scaling),
        checks.check_probability("lora_dropout_p", lora_dropout_p),
        checks.check_probability("product_dropout_p", product_dropout_p),
        checks.check_bool("gate_first", gate_first),
        *(gating.activation, gating.limit, gating.up_offset, gating.gate_scale),
    )


def _check_weight_dtypes(gate: Tensor, weights: dict[str, Any]) -> None:
    """The weights must have the dtype of `gate`, or all be float32 if that is a 16-bit dtype."""
    is_fp32 = [isinstance(weight, Tensor) and weight.dtype == torch.float32 for weight in weights.values()]
    like = gate.new_empty(0, dtype=torch.float32) if all(is_fp32) and gate.dtype.itemsize == 2 else gate
    checks.check_float_tensors({"gate": like}, weights)


def _check_a(name: str, a: Tensor, columns: int, layout: str) -> None:
    checks.check_ndim(name, a, layout, min_ndim=2, max_ndim=2)
    checks.check_shape(name, a, (a.shape[0], columns), layout)
    if a.shape[0] == 0:
        raise ValueError(f"{name} must have a rank of at least 1, got 0")
