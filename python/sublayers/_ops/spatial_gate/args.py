"""The validated arguments of `spatial_gate`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks
from ..._runtime.args import Activation, Mask, NeedsGrad, Resize, Vector, Weight
from ..common.activations import ACTIVATIONS
from ..token_mix.args import (
    MIN_LONG_SEQLEN,
    MixProblem,
    allocate_stats,
    check_layer,
    check_norm,
    get_resized_input_shape,
    get_resized_layer_shapes,
    make_layer,
    needs_norm_grad,
)
from . import reference

# With fewer channels the norm's gradient mostly cancels, so its row sums must share its rounding errors.
_MIN_FUSED_CHANNELS = 32


class SpatialGateArgs(NamedTuple):
    z: Activation
    weight: Weight
    bias: Vector | None
    norm_weight: Vector | None  # under autocast the norm's parameters may be float32
    norm_bias: Vector | None
    eps: float
    toeplitz: bool
    causal: bool
    token_mask: Mask | None
    extra: Activation | None
    input_activation: str
    gate_activation: str
    keeps_product: bool = False  # whether forward saves W v; exported programs hold this field's name

    @property
    def device(self) -> torch.device:
        return self.z.device

    @property
    def is_nonsmooth(self) -> bool:
        return "relu" in (self.input_activation, self.gate_activation)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.z.shape[:-1], self.z.shape[-1] // 2

    def get_problem(self) -> MixProblem:
        optional = self.bias, self.norm_weight, self.norm_bias, self.token_mask, self.extra
        layer = make_layer(self.weight, None, self.z.shape[-2], self.toeplitz, self.causal)
        is_given = (tensor is not None for tensor in optional)
        problem = MixProblem.from_layer(self.z, layer, self.gate_activation, *is_given)
        is_dense = not self.toeplitz and not self.causal and layer.num_heads == 1
        has_norm = self.norm_weight is not None and self.output_shape[-1] >= _MIN_FUSED_CHANNELS
        is_fusable = is_dense and has_norm and self.gate_activation == "identity"
        return problem._replace(input_activation=self.input_activation, is_fusable=is_fusable)

    def make_empty_results(self, save: bool) -> list[Tensor]:
        output = self.z.new_empty(self.output_shape)
        if not save:
            return [output]
        saved = allocate_stats(self.z, self.norm_weight)
        if self.keeps_product:
            saved.append(self.z.new_empty((math.prod(self.z.shape[:-2]), *self.output_shape[-2:])))
        return [output, *saved]

    def get_linear_operands(self) -> tuple[str, ...]:
        return () if self.toeplitz or self.causal or self.weight.ndim != 2 else ("weight", "bias")

    def get_fp32_inputs(self) -> tuple[str, ...]:
        return "norm_weight", "norm_bias"

    def get_unsaved_inputs(self, needs_grad: NeedsGrad) -> tuple[str, ...]:
        return ()

    def count_flops(self) -> int:
        return self.z.numel() * self.z.shape[-2]

    def count_backward_flops(self, needs_grad: NeedsGrad) -> int:
        """Unless it is saved, W v is recomputed for any gradient."""
        needs_input_grad = "z" in needs_grad or needs_norm_grad(needs_grad)
        return self.count_flops() * ((not self.keeps_product) + ("weight" in needs_grad) + needs_input_grad)

    def run_reference(self) -> Tensor:
        arguments = self._asdict()
        del arguments["keeps_product"]
        return reference.spatial_gate(**arguments)

    def get_resized_fields(self, batch: Resize, length: Resize) -> dict[str, Any]:
        head_shape = self.weight.shape[: -1 if self.toeplitz else -2]
        *batch_shape, seqlen, num_channels = output = get_resized_input_shape(
            self.output_shape, head_shape, batch, length
        )
        shapes = {"z": (*batch_shape, seqlen, 2 * num_channels), "token_mask": output[:-1]}
        shapes |= dict.fromkeys(("norm_weight", "norm_bias"), (num_channels,))
        if self.extra is not None:
            sizes = zip(self.extra.shape, output[len(output) - self.extra.ndim :], strict=True)
            shapes["extra"] = tuple(1 if old == 1 else new for old, new in sizes)
        return shapes | get_resized_layer_shapes(head_shape, seqlen, seqlen, self.toeplitz)


def validate_spatial_gate_args(
    z: Any,
    weight: Any,
    bias: Any = None,
    norm_weight: Any = None,
    norm_bias: Any = None,
    eps: Any = 1e-5,
    toeplitz: Any = False,
    causal: Any = False,
    token_mask: Any = None,
    extra: Any = None,
    input_activation: Any = "identity",
    gate_activation: Any = "identity",
) -> SpatialGateArgs:
    checks.check_float_tensors(
        {"z": z, "weight": weight},
        {"bias": bias, "norm_weight": norm_weight, "norm_bias": norm_bias, "extra": extra},
    )
    if z.ndim < 2 or z.shape[-1] % 2:
        raise ValueError(f"z must have the shape [..., tokens, 2 * channels], got {list(z.shape)}")
    seqlen, num_channels = z.shape[-2], z.shape[-1] // 2
    toeplitz, causal = checks.check_bool("toeplitz", toeplitz), checks.check_bool("causal", causal)
    check_layer(("weight", "bias"), weight, bias, "z", seqlen, num_channels, toeplitz, causal)
    if not toeplitz and weight.shape[-2] != weight.shape[-1]:
        raise ValueError(f"weight must be square for the {seqlen} tokens of z, got {list(weight.shape)}")
    checks.check_mask("token_mask", token_mask, "z", z)
    checks.check_shape("token_mask", token_mask, z.shape[:-1], "[..., tokens]")
    if extra is not None:
        _check_extra(extra, (*z.shape[:-1], num_channels))
    eps = check_norm(norm_weight, norm_bias, eps, num_channels)
    checks.check_choice("input_activation", input_activation, ACTIVATIONS)
    checks.check_choice("gate_activation", gate_activation, ACTIVATIONS)
    keeps_product = not causal and _is_long(seqlen, (weight.shape[-1] + 1) // 2 if toeplitz else seqlen)
    options = eps, toeplitz, causal, token_mask, extra, input_activation, gate_activation
    return SpatialGateArgs(z, weight, bias, norm_weight, norm_bias, *options, keeps_product)


def _is_long(seqlen: int, max_seqlen: int) -> bool:
    """A graph with a symbolic `seqlen` uses `max_seqlen` instead, so that it needs no guard."""
    if max_seqlen < MIN_LONG_SEQLEN:
        return False
    if not torch.compiler.is_compiling():
        return bool(seqlen >= MIN_LONG_SEQLEN)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return not statically_known_true(seqlen < MIN_LONG_SEQLEN)


def _check_extra(extra: Tensor, shape: tuple[int, ...]) -> None:
    sizes = zip(reversed(extra.shape), reversed(shape), strict=False)
    if extra.ndim > len(shape) or any(size != expected and size != 1 for size, expected in sizes):
        raise ValueError(
            f"extra must broadcast to [..., tokens, channels] = {list(shape)}, got {list(extra.shape)}"
        )
