"""The validated arguments of `token_matmul` and `token_mlp`."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, NeedsGrad, Resize, Seed, Vector, Weight
from ..._runtime.hardware import uses_tf32
from ..._runtime.sizes import resize_batch, round_to_bucket
from ...triton_kernels.token_mix.operands import MLP, Layer, get_accum_dtype
from ..common.activations import ACTIVATIONS
from ..common.dropout import Dropout
from . import reference

# From this length a non-causal matmul is compute-bound, and cuBLAS's throughput outweighs fusion.
MIN_LONG_SEQLEN = 1024


class MixProblem(NamedTuple):
    dtype: torch.dtype
    batch_size: int
    seqlen_in: int
    seqlen_out: int
    num_channels: int
    num_heads: int
    is_toeplitz: bool
    is_causal: bool
    is_tf32: bool
    options: tuple[Hashable, ...]  # other values that specialise the op's kernels
    input_activation: str = "identity"
    is_long: bool = False  # see `is_long_layer`
    is_fusable: bool = False  # whether the options allow the backward kernels that hold all tokens on chip

    @staticmethod
    def from_layer(x: Tensor, layer: Layer, *options: Hashable) -> "MixProblem":
        dtype = layer.weight.dtype
        batch, k, m = map(round_to_bucket, (math.prod(x.shape[:-2]), layer.seqlen_in, layer.seqlen_out))
        fields = dtype, batch, k, m, x.shape[-1], layer.num_heads, layer.is_toeplitz, layer.is_causal
        return MixProblem(*fields, uses_tf32(dtype), options, is_long=is_long_layer(layer))


class MatmulArgs(NamedTuple):
    x: Activation
    weight: Weight
    bias: Vector | None
    toeplitz: bool
    causal: bool

    @property
    def seqlen_out(self) -> int:
        return self.x.shape[-2] if self.toeplitz or self.causal else self.weight.shape[-2]

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-2], self.seqlen_out, self.x.shape[-1]

    def get_linear_operands(self) -> tuple[str, ...]:
        return () if self.toeplitz or self.causal or self.weight.ndim != 2 else ("weight", "bias")

    def get_layer(self) -> Layer:
        return make_layer(self.weight, self.bias, self.x.shape[-2], self.toeplitz, self.causal)

    def get_problem(self) -> MixProblem:
        layer = make_layer(self.weight, None, self.x.shape[-2], self.toeplitz, self.causal)
        return MixProblem.from_layer(self.x, layer, self.bias is not None)

    def make_empty_results(self, save: bool) -> list[Tensor]:
        return [self.x.new_empty(self.output_shape)]

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return "bias", *["x"] * ("weight" not in needs_grad), *["weight"] * ("x" not in needs_grad)

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        """Like PyTorch's count for causal attention, this includes the tiles that `causal` skips."""
        return 2 * self.x.numel() * self.seqlen_out

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        return self.count_flops() * (("x" in needs_grad) + ("weight" in needs_grad))

    def run_reference(self) -> Tensor:
        return reference.token_matmul(**self._asdict())

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        head_shape = self.weight.shape[: -1 if self.toeplitz else -2]
        x = get_resized_input_shape(self.x.shape, head_shape, batch, length)
        return {"x": x} | get_resized_layer_shapes(head_shape, length(self.seqlen_out), x[-2], self.toeplitz)


class MLPArgs(NamedTuple):
    x: Activation  # under autocast it may be float32, like the norm's parameters
    w1: Weight
    b1: Vector | None
    w2: Weight
    b2: Vector | None
    norm_weight: Vector | None
    norm_bias: Vector | None
    eps: float
    activation: str
    dropout_p: float
    residual: bool
    seed: Seed | None = None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def is_nonsmooth(self) -> bool:
        return self.activation == "relu"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-2], self.w2.shape[-2], self.x.shape[-1]

    def get_mlp(self) -> MLP:
        fc1, fc2 = (make_layer(w, b, w.shape[-1]) for w, b in ((self.w1, self.b1), (self.w2, self.b2)))
        return MLP(fc1, fc2, self.activation, Dropout(self.dropout_p, self.seed))

    def get_problem(self) -> MixProblem:
        optional = self.b1, self.b2, self.norm_weight, self.norm_bias, self.seed
        is_given = (tensor is not None for tensor in optional)
        options = self.w1.shape[-2], self.x.dtype, self.activation, self.residual, *is_given
        problem = MixProblem.from_layer(self.x, make_layer(self.w1, None, self.x.shape[-2]), *options)
        return problem._replace(
            seqlen_out=round_to_bucket(self.w2.shape[-2]),
            is_long=problem.is_long and self.seed is None,  # dropout is cheap only in a fused epilogue
            is_fusable=problem.num_heads == 1 and problem.num_channels % 8 == 0,
        )

    def make_empty_results(self, save: bool) -> list[Tensor]:
        output = self.x.new_empty(self.output_shape, dtype=(self.x if self.residual else self.w1).dtype)
        return [output, *allocate_stats(self.x, self.norm_weight)] if save else [output]

    def get_linear_operands(self) -> tuple[str, ...]:
        return "w1", "b1", "w2", "b2"

    def get_fp32_inputs(self) -> tuple[str, ...]:
        """As in PyTorch, autocast casts neither the residual stream nor a norm's inputs."""
        return ("x", "norm_weight", "norm_bias") if self.norm_weight is not None or self.residual else ()

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return sum(self._count_layer_flops())

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        if needs_grad == ("b2",):
            return 0
        fc1, fc2 = self._count_layer_flops()
        needs_input_grad = "x" in needs_grad or needs_norm_grad(needs_grad)
        return fc1 * (1 + ("w1" in needs_grad) + needs_input_grad) + fc2 * (1 + ("w2" in needs_grad))

    def run_reference(self) -> Tensor:
        return reference.token_mlp(**self._asdict())

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        head_shape = self.w1.shape[:-2]
        x = get_resized_input_shape(self.x.shape, head_shape, batch, length)
        seqlen_out, hidden_size = map(length, self.w2.shape[-2:])
        return {
            "x": x,
            **{"w1": (*head_shape, hidden_size, x[-2]), "b1": (*head_shape, hidden_size)},
            **{"w2": (*head_shape, seqlen_out, hidden_size), "b2": (*head_shape, seqlen_out)},
            **{"norm_weight": x[-1:], "norm_bias": x[-1:]},
        }

    def _count_layer_flops(self) -> tuple[int, int]:
        hidden_size = self.w1.shape[-2]
        return 2 * hidden_size * self.x.numel(), 2 * hidden_size * math.prod(self.output_shape)


def is_long_layer(layer: Layer) -> bool:
    return not layer.is_causal and min(layer.seqlen_in, layer.seqlen_out) >= MIN_LONG_SEQLEN


def get_resized_input_shape(
    shape: tuple[int, ...], head_shape: tuple[int, ...], batch: Resize, length: Resize
) -> tuple[int, ...]:
    num_heads = math.prod(head_shape)
    return *resize_batch(shape[:-2], batch), length(shape[-2]), num_heads * length(shape[-1] // num_heads)


def get_resized_layer_shapes(
    head_shape: tuple[int, ...], seqlen_out: int, seqlen_in: int, is_toeplitz: bool
) -> dict[str, tuple[int, ...]]:
    matrix_shape = (max(2 * seqlen_in - 1, 1),) if is_toeplitz else (seqlen_out, seqlen_in)
    return {"weight": (*head_shape, *matrix_shape), "bias": (*head_shape, seqlen_out)}


def make_layer(
    weight: Tensor, bias: Tensor | None, seqlen: int, toeplitz: bool = False, causal: bool = False
) -> Layer:
    if weight.ndim == (1 if toeplitz else 2):
        weight, bias = weight[None], None if bias is None else bias[None]
    if toeplitz:
        center = weight.shape[1] // 2
        weight = weight[:, center - seqlen + 1 : center + seqlen]
    elif causal:
        weight = weight[:, :seqlen, :seqlen]
    if bias is not None and (toeplitz or causal):
        bias = bias[:, :seqlen]
    return Layer(weight, None if bias is None else bias.contiguous(), causal)


def allocate_stats(x: Tensor, norm_weight: Tensor | None) -> list[Tensor]:
    """The tensors that forward saves: mean and rstd per token, if there is a norm."""
    if norm_weight is None:
        return []
    return [x.new_empty((math.prod(x.shape[:-2]), x.shape[-2], 2), dtype=get_accum_dtype(x.dtype))]


def needs_norm_grad(needs_grad: NeedsGrad) -> bool:
    return "norm_weight" in needs_grad or "norm_bias" in needs_grad


def validate_matmul_args(
    x: Any, weight: Any, bias: Any = None, toeplitz: Any = False, causal: Any = False
) -> MatmulArgs:
    checks.check_float_tensors({"x": x, "weight": weight}, {"bias": bias})
    checks.check_ndim("x", x, "[..., tokens, channels]", min_ndim=2)
    toeplitz, causal = checks.check_bool("toeplitz", toeplitz), checks.check_bool("causal", causal)
    check_layer(("weight", "bias"), weight, bias, "x", x.shape[-2], x.shape[-1], toeplitz, causal)
    return MatmulArgs(x, weight, bias, toeplitz, causal)


def validate_mlp_args(
    x: Any,
    w1: Any,
    b1: Any,
    w2: Any,
    b2: Any,
    norm_weight: Any = None,
    norm_bias: Any = None,
    eps: Any = 1e-5,
    activation: Any = "gelu",
    dropout_p: Any = 0.0,
    residual: Any = False,
) -> MLPArgs:
    checks.check_float_tensors(
        {"x": x, "w1": w1, "w2": w2}, {"b1": b1, "b2": b2, "norm_weight": norm_weight, "norm_bias": norm_bias}
    )
    checks.check_ndim("x", x, "[..., tokens, channels]", min_ndim=2)
    seqlen, num_channels = x.shape[-2:]
    check_layer(("w1", "b1"), w1, b1, "x", seqlen, num_channels)
    layout = "[M, hidden]" if w1.ndim == 2 else "[heads, M, hidden]"
    checks.check_ndim("w2", w2, layout, min_ndim=w1.ndim, max_ndim=w1.ndim)
    checks.check_shape("w2", w2, (*w1.shape[:-2], w2.shape[-2], w1.shape[-2]), layout)
    checks.check_shape("b2", b2, w2.shape[:-1], layout.replace(", hidden", ""))
    if checks.check_bool("residual", residual) and w2.shape[-2] != seqlen:
        raise ValueError(f"with residual=True, w2 must have {seqlen} rows to match x, got {list(w2.shape)}")
    eps = check_norm(norm_weight, norm_bias, eps, num_channels)
    checks.check_choice("activation", activation, ACTIVATIONS)
    dropout_p = checks.check_probability("dropout_p", dropout_p)
    return MLPArgs(x, w1, b1, w2, b2, norm_weight, norm_bias, eps, activation, dropout_p, residual)


def check_layer(
    names: tuple[str, str],
    weight: Tensor,
    bias: Tensor | None,
    input_name: str,
    seqlen: int,
    num_channels: int,
    toeplitz: bool = False,
    causal: bool = False,
) -> None:
    """Validate a weight and its bias against the sizes of the input named `input_name`."""
    name, bias_name = names
    ndim, layout = (1, "2 * Nmax - 1") if toeplitz else (2, "Nmax, Nmax" if causal else "M, N")
    checks.check_ndim(name, weight, f"[{layout}] or [heads, {layout}]", min_ndim=ndim, max_ndim=ndim + 1)
    head_shape, got = weight.shape[:-ndim], f"got {list(weight.shape)}"
    if head_shape and (head_shape[0] == 0 or num_channels % head_shape[0]):
        raise ValueError(f"the number of heads of {name} must divide {num_channels} channels, {got}")

    if toeplitz and weight.shape[-1] % 2 == 0:
        raise ValueError(f"a Toeplitz {name} must have an odd length, 2 * Nmax - 1, {got}")
    if causal and not toeplitz and weight.shape[-2] != weight.shape[-1]:
        raise ValueError(f"a causal {name} must be square, [Nmax, Nmax], {got}")
    num_rows = (weight.shape[-1] + 1) // 2 if toeplitz else weight.shape[-2]
    is_croppable = toeplitz or causal
    if seqlen > num_rows if is_croppable else seqlen != weight.shape[-1]:
        expected = f"at most {num_rows}" if is_croppable else weight.shape[-1]
        raise ValueError(
            f"{input_name} must have {expected} tokens for {name} of shape {list(weight.shape)}, got {seqlen}"
        )
    layout = ("heads, " if head_shape else "") + ("Nmax" if is_croppable else "M")
    checks.check_shape(bias_name, bias, (*head_shape, num_rows), f"[{layout}]")


def check_norm(weight: Tensor | None, bias: Tensor | None, eps: Any, num_channels: int) -> float:
    if weight is None and bias is not None:
        raise ValueError("norm_bias requires norm_weight, which enables the norm, got norm_weight=None")
    checks.check_shape("norm_weight", weight, (num_channels,), "[channels]")
    checks.check_shape("norm_bias", bias, (num_channels,), "[channels]")
    if isinstance(eps, bool) or not isinstance(eps, int | float):
        raise TypeError(f"eps must be a number, got {eps!r}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps!r}")
    return float(eps)
