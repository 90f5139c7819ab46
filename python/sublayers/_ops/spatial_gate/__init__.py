"""gMLP's spatial gating unit."""

from typing import Any

from torch import Tensor

from ..._core import checks
from ..._core.op import Entry, Op
from ..token_mix import check_layer, check_norm
from ..token_mix.spec import empty_stats, needs_norm
from . import spec as steps
from .spec import SpatialGateCall

_UNROUNDED = ("norm_weight", "norm_bias")  # by autocast


def spatial_gate(
    z: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    toeplitz: bool = False,
    causal: bool = False,
    token_mask: Tensor | None = None,
    extra: Tensor | None = None,
    input_activation: str = "identity",
    gate_activation: str = "identity",
) -> Tensor:
    """`u * gate_act(W LayerNorm(v) + bias + extra)`, where `u, v` are the halves of `input_act(z)`.

    `z` is `[..., N, 2 * E]`, and `extra` broadcasts to the result, `[..., N, E]`. `weight`, `bias`,
    `toeplitz` and `causal` are as in `token_matmul`. The norm is over channels, and applies when
    `norm_weight` is given. Where `token_mask`, `[..., N]`, is False a token reaches no other, and its
    output and gradients are zero. Backward keeps the inputs and two numbers a token.
    """
    return SPATIAL_GATE(
        z,
        weight,
        bias,
        norm_weight,
        norm_bias,
        eps,
        toeplitz,
        causal,
        token_mask,
        extra,
        input_activation,
        gate_activation,
    )


def _call(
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
) -> SpatialGateCall:
    z, weight, bias, norm_weight, norm_bias, extra = checks.float_tensors(
        {"z": z, "weight": weight},
        {"bias": bias, "norm_weight": norm_weight, "norm_bias": norm_bias, "extra": extra},
        stay_float32=_UNROUNDED,
    )
    if z.ndim < 2 or z.shape[-1] % 2:
        raise ValueError(f"z must have the shape [..., tokens, 2 * channels], got {list(z.shape)}")
    tokens, channels = z.shape[-2], z.shape[-1] // 2
    toeplitz, causal = checks.flag("toeplitz", toeplitz), checks.flag("causal", causal)
    check_layer(("weight", "bias"), weight, bias, "z", tokens, channels, toeplitz, causal)
    if not toeplitz and weight.shape[-2] != weight.shape[-1]:
        raise ValueError(f"weight must be square, to gate the {tokens} tokens of z, got {list(weight.shape)}")
    checks.mask("token_mask", token_mask, "z", z)
    checks.shape("token_mask", token_mask, z.shape[:-1], "[..., tokens]")
    if extra is not None:
        _check_extra(extra, (*z.shape[:-1], channels))
    return SpatialGateCall(
        z,
        weight,
        bias,
        norm_weight,
        norm_bias,
        check_norm(norm_weight, norm_bias, eps, channels),
        toeplitz,
        causal,
        token_mask,
        extra,
        checks.activation("input_activation", input_activation),
        checks.activation("gate_activation", gate_activation),
    )


def _check_extra(extra: Tensor, shape: tuple[int, ...]) -> None:
    sizes = zip(reversed(extra.shape), reversed(shape), strict=False)
    if extra.ndim > len(shape) or any(size != wanted and size != 1 for size, wanted in sizes):
        raise ValueError(
            f"extra must broadcast to [..., tokens, channels] = {list(shape)}, got {list(extra.shape)}"
        )


def _empty_results(call: SpatialGateCall, keep: bool) -> list[Tensor]:
    output = call.z.new_empty(call.output_shape)
    return [output, *empty_stats(call.z, call.norm_weight)] if keep else [output]


def _mixing_flops(call: SpatialGateCall) -> int:
    return call.z.numel() * call.z.shape[-2]


def _backward_flops(call: SpatialGateCall, needs: tuple[str, ...]) -> int:
    """The gate is computed again, whichever gradients are needed."""
    return _mixing_flops(call) * (1 + ("weight" in needs) + ("z" in needs or needs_norm(needs)))


_GATE = Op(
    "spatial_gate",
    SpatialGateCall,
    steps.FORWARD,
    steps.BACKWARD,
    empty_results=_empty_results,
    forward_flops=_mixing_flops,
    backward_flops=_backward_flops,
    stay_float32=lambda call: _UNROUNDED,
)

SPATIAL_GATE = Entry("SpatialGateFunction", _GATE, _call, SpatialGateCall._fields)

SpatialGateFunction = SPATIAL_GATE.function
