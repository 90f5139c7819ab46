"""The arguments of the gate and of the gated feed-forward, and their validation."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, NeedsGrad, Resize, Seed, Vector, Weight
from ..._runtime.hardware import is_tma_addressable, uses_tf32
from ..._runtime.sizes import resize_batch, round_to_bucket
from ...triton_kernels.fp8.operands import make_empty_quantized
from ..common.deferred import make_placeholder
from ..common.dropout import Dropout
from ..common.gating import Gating, check_gating, get_gating_kwargs, split_gate_up
from . import reference

# With fewer tokens, copying the weights would cost more time than aligned matmuls save.
_MIN_PADDED_TOKENS = 512


class GateProblem(NamedTuple):
    dtype: torch.dtype
    rows: int
    hidden: int
    activation: str
    packed: bool


class GateArgs(NamedTuple):
    gate: Activation  # holds both halves when `up` is None
    up: Activation | None
    activation: str
    gate_first: bool
    limit: float | None = None
    up_offset: float = 0.0
    gate_scale: float = 1.0

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit, self.up_offset, self.gate_scale)

    @property
    def device(self) -> torch.device:
        return self.gate.device

    @property
    def is_nonsmooth(self) -> bool:
        return self.gating.is_nonsmooth

    @property
    def output_shape(self) -> tuple[int, ...]:
        *leading, last = self.gate.shape
        return *leading, last // 2 if self.up is None else last

    def get_problem(self) -> GateProblem:
        *leading, hidden = self.output_shape
        return GateProblem(
            self.gate.dtype, round_to_bucket(math.prod(leading)), hidden, self.activation, self.up is None
        )

    def make_empty_results(self, save: bool) -> list[Tensor]:
        return [self.gate.new_empty(self.output_shape)]

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return ("up",) if needs_grad == ("up",) and self.limit is None else ()

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return ()

    def get_linear_operands(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return 0  # FLOP counters count only matmuls

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        return 0

    def run_reference(self) -> Tensor:
        halves = split_gate_up(filter_none(self.gate, self.up), self.gate_first)
        return reference.glu(*halves, **get_gating_kwargs(self.gating))

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        leading, hidden = resize_batch(self.gate.shape[:-1], batch), length(self.output_shape[-1])
        if self.up is None:
            return {"gate": (*leading, 2 * hidden)}
        return dict.fromkeys(("gate", "up"), (*leading, hidden))


class FFNProblem(NamedTuple):
    dtype: torch.dtype
    tokens: int
    width: int
    hidden: int
    out: int
    activation: str
    packed: bool
    biased: bool
    dropout: bool
    recompute: bool
    tf32: bool
    aligned: bool  # TMA can address the weights and the tensors that the op allocates
    fp8: bool = False


class FFNArgs(NamedTuple):
    x: Activation
    w_gate: Weight  # holds both halves when `w_up` is None, and so does `b_gate`
    w_up: Weight | None
    w_down: Weight
    b_gate: Vector | None
    b_up: Vector | None
    b_down: Vector | None
    activation: str
    gate_first: bool
    dropout_p: float
    recompute: bool
    seed: Seed | None = None
    limit: float | None = None
    up_offset: float = 0.0
    gate_scale: float = 1.0
    chunk_tokens: int | None = None  # only with `recompute`
    # Forward returns a placeholder for the output, and then the input of the down projection: see `api.py`.
    defer_projection: bool = False
    precision: str | None = None  # requested until `resolve_options`, and afterwards applied at any size

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit, self.up_offset, self.gate_scale)

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return self.gating.is_nonsmooth

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.w_down.shape[0]

    @property
    def num_tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    def get_linear_operands(self) -> tuple[str, ...]:
        return "x", "w_gate", "w_up", "w_down", "b_gate", "b_up", "b_down"

    @property
    def chunk_size(self) -> int:
        return self.num_tokens if self.chunk_tokens is None else min(self.num_tokens, self.chunk_tokens)

    @property
    def hidden_size(self) -> int:
        return self.w_down.shape[1]

    @property
    def padded_hidden_size(self) -> int:
        """The hidden size that is computed and saved. cuBLAS is several times slower unless 8 divides it."""
        if self.x.dtype.itemsize != 2 or self.hidden_size % 8 == 0:
            return self.hidden_size
        # Not a branch, which would tie a compiled graph to one side of it.
        is_padded: Any = torch.sym_min(1, self.num_tokens // self._get_min_padded_tokens())
        return self.hidden_size + -self.hidden_size % 16 * is_padded

    @property
    def num_down_operands(self) -> int:
        """A forward candidate returns `postact`, or the values and scales of `postact` and `w_down`."""
        return 1 if self.precision is None else 4

    @property
    def dropout(self) -> Dropout:
        return Dropout(self.dropout_p, self.seed)

    @property
    def weights(self) -> list[Tensor]:
        """The weights that `x` is multiplied by: one for each tensor of pre-activations."""
        return filter_none(self.w_gate, self.w_up)

    def get_problem(self) -> FFNProblem:
        x = self.x
        sizes = x.shape[-1], self.padded_hidden_size, self.w_down.shape[0]
        uncopied = (*self.weights, self.w_down) if self.padded_hidden_size == self.hidden_size else ()
        return FFNProblem(
            x.dtype,
            round_to_bucket(self.chunk_size),
            *sizes,
            self.activation,
            packed=self.w_up is None,
            biased=self.b_gate is not None or self.b_up is not None,
            dropout=self.seed is not None,
            recompute=self.recompute,
            tf32=uses_tf32(x.dtype),
            # Without strides, a weight was not saved or will be copied.
            aligned=0 not in sizes
            and math.gcd(*sizes) * x.itemsize % 16 == 0
            and is_tma_addressable(*(weight for weight in uncopied if any(weight.stride()))),
            fp8=self.precision is not None,
        )

    def make_empty_preacts(self) -> list[Tensor]:
        columns = self.padded_hidden_size * (2 if self.w_up is None else 1)
        return [self.x.new_empty((self.num_tokens, columns)) for _ in self.weights]

    def make_empty_postact(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.padded_hidden_size))

    def make_empty_results(self, save: bool) -> list[Tensor]:
        if not self.defer_projection:
            outputs = [self.x.new_empty(self.output_shape)]
        elif self.precision is None:
            outputs = [make_placeholder(self.x, self.output_shape), self.make_empty_postact()]
        else:
            outputs = [make_placeholder(self.x, self.output_shape)]
            for num_rows in (self.num_tokens, self.w_down.shape[0]):
                outputs += make_empty_quantized(self.x, num_rows, self.hidden_size)
        return [*outputs, *self.make_empty_preacts()] if save and not self.recompute else outputs

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        saved = ["w_down"] if needs_preact_grad(needs_grad) else []
        if self.recompute and needs_grad != ("b_down",):
            saved += ["x", "w_gate", "w_up", "b_gate", "b_up"]
        if "x" in needs_grad:
            saved += ["w_gate", "w_up"]
        if "w_gate" in needs_grad or "w_up" in needs_grad:
            saved += ["x"]
        return tuple(field for field in self._fields[:7] if field not in saved)

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        flops = self._count_projection_flops()
        return sum(flops.values()) - flops["w_down"] * self.defer_projection

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        flops = self._count_projection_flops()
        in_proj_flops = sum(flops.values()) - flops["w_down"]
        return (
            sum(flops.get(field, 0) for field in needs_grad)
            + in_proj_flops * ("x" in needs_grad)
            + in_proj_flops * (self.recompute and needs_grad != ("b_down",))
            + flops["w_down"] * needs_preact_grad(needs_grad)
        )

    def run_reference(self) -> Tensor:
        options = {**get_gating_kwargs(self.gating), "dropout_p": self.dropout_p, "seed": self.seed}
        x, w_gate, w_up, w_down, b_gate, b_up, b_down = self[:7]
        if w_up is None:
            return reference.glu_ffn_packed(
                x, w_gate, w_down, b_gate, b_down, gate_first=self.gate_first, **options
            )
        return reference.glu_ffn(x, w_gate, w_up, w_down, b_gate, b_up, b_down, **options)

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        width, out, hidden = map(length, (self.x.shape[-1], *self.w_down.shape))
        if self.precision is not None:  # the kernels that hold a row are selected by its length
            hidden = self.hidden_size
        rows = 2 * hidden if self.w_up is None else hidden
        min_tokens = (
            self._get_min_padded_tokens(width, out) if self.padded_hidden_size != self.hidden_size else 0
        )

        def resize_tokens(num_tokens: int) -> int:  # at most 4 chunks, and padded if this call is
            resized = batch(num_tokens)
            return max(
                min_tokens, resized if self.chunk_tokens is None else min(resized, 4 * self.chunk_tokens)
            )

        shapes = {
            "x": (*resize_batch(self.x.shape[:-1], resize_tokens), width),
            **{"w_gate": (rows, width), "w_up": (rows, width), "w_down": (out, hidden)},
            **{"b_gate": (rows,), "b_up": (rows,), "b_down": (out,)},
        }
        fields = {field: shape for field, shape in shapes.items() if getattr(self, field) is not None}
        # The down projection would dilute the error of one wrong tile below the tolerance.
        return {**fields, "defer_projection": not self.recompute}

    def _get_min_padded_tokens(self, *widths: int) -> Any:
        """From this count on, the padded weights are no larger than the tensor that fusion saves."""
        width, out = widths or (self.x.shape[-1], self.w_down.shape[0])
        return torch.sym_max(_MIN_PADDED_TOKENS, 2 * torch.sym_max(width, out))

    def _count_projection_flops(self) -> dict[str, int]:
        weights = {"w_gate": self.w_gate, "w_up": self.w_up, "w_down": self.w_down}
        return {
            name: 2 * self.num_tokens * weight.numel()
            for name, weight in weights.items()
            if weight is not None
        }


def needs_preact_grad(needs_grad: NeedsGrad) -> bool:
    return any(field not in ("w_down", "b_down") for field in needs_grad)


def filter_none(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def validate_gate_args(gate: Any, up: Any, activation: Any = "silu", *gating_options: Any) -> GateArgs:
    checks.check_float_tensors({"gate": gate, "up": up})
    checks.check_ndim("gate", gate, "[..., hidden]", min_ndim=1)
    checks.check_shape("up", up, gate.shape, "gate.shape")
    gating = check_gating(activation, *gating_options)
    return GateArgs(gate, up, gating.activation, True, *gating[1:])


def validate_packed_gate_args(z: Any, activation: Any, gate_first: Any, *gating_options: Any) -> GateArgs:
    checks.check_float_tensors({"z": z})
    if z.ndim == 0 or z.shape[-1] % 2:
        raise ValueError(f"z must have the shape [..., 2 * hidden], got {list(z.shape)}")
    gating = check_gating(activation, *gating_options)
    return GateArgs(z, None, gating.activation, checks.check_bool("gate_first", gate_first), *gating[1:])


def validate_ffn_args(
    x: Any,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    b_gate: Any = None,
    b_up: Any = None,
    b_down: Any = None,
    activation: Any = "silu",
    dropout_p: Any = 0.0,
    recompute: Any = False,
    *more_options: Any,
) -> FFNArgs:
    checks.check_float_tensors(
        {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down},
        {"b_gate": b_gate, "b_up": b_up, "b_down": b_down},
    )
    checks.check_ndim("x", x, "[..., width]", min_ndim=1)
    _check_linear("gate", w_gate, b_gate, "hidden", "width", x.shape[-1])
    hidden = w_gate.shape[0]
    checks.check_shape("w_up", w_up, w_gate.shape, "[hidden, width]")
    checks.check_shape("b_up", b_up, (hidden,), "[hidden]")
    _check_linear("down", w_down, b_down, "out", "hidden", hidden)
    options = _validate_ffn_options(activation, True, dropout_p, recompute, *more_options)
    return FFNArgs(x, w_gate, w_up, w_down, b_gate, b_up, b_down, *options)


def validate_packed_ffn_args(
    x: Any, w_in: Any, w_down: Any, b_in: Any, b_down: Any, *options: Any
) -> FFNArgs:
    checks.check_float_tensors({"x": x, "w_in": w_in, "w_down": w_down}, {"b_in": b_in, "b_down": b_down})
    checks.check_ndim("x", x, "[..., width]", min_ndim=1)
    _check_linear("in", w_in, b_in, "2 * hidden", "width", x.shape[-1])
    if w_in.shape[0] % 2:
        raise ValueError(f"w_in must have the shape [2 * hidden, width], got {list(w_in.shape)}")
    _check_linear("down", w_down, b_down, "out", "hidden", w_in.shape[0] // 2)
    return FFNArgs(x, w_in, None, w_down, b_in, None, b_down, *_validate_ffn_options(*options))


def _check_linear(name: str, weight: Tensor, bias: Tensor | None, rows: str, columns: str, size: int) -> None:
    layout = f"[{rows}, {columns}]"
    checks.check_ndim(f"w_{name}", weight, layout, min_ndim=2, max_ndim=2)
    checks.check_shape(f"w_{name}", weight, (weight.shape[0], size), layout)
    checks.check_shape(f"b_{name}", bias, weight.shape[:1], f"[{rows}]")


def _validate_ffn_options(
    activation: Any,
    gate_first: Any,
    dropout_p: Any,
    recompute: Any,
    limit: Any = None,
    up_offset: Any = 0.0,
    gate_scale: Any = 1.0,
    chunk_tokens: Any = None,
    precision: Any = None,
) -> tuple[Any, ...]:
    """Return the fields of `FFNArgs` from `activation` on."""
    gating = check_gating(activation, limit, up_offset, gate_scale)
    return (
        gating.activation,
        checks.check_bool("gate_first", gate_first),
        checks.check_probability("dropout_p", dropout_p),
        checks.check_bool("recompute", recompute) or chunk_tokens is not None,
        None,
        *(gating.limit, gating.up_offset, gating.gate_scale),
        checks.check_chunk_tokens(chunk_tokens),
        False,
        checks.check_precision(precision),
    )
