"""The gate that three ops share: its options, their checks, and its value and gradients in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import checks, compat
from .activations import ACTIVATIONS, activate


class Gating(NamedTuple):
    """`act(min(gate_scale * gate, limit)) * (clamp(up, -limit, limit) + up_offset)`"""

    activation: str
    limit: float | None = None
    up_offset: float = 0.0
    gate_scale: float = 1.0

    @property
    def is_nonsmooth(self) -> bool:
        return self.activation == "relu" or self.limit is not None


def _has_zero_grad_at_limit() -> bool:
    with compat.disable_modes(), torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        node: Any = one.clamp(max=1).grad_fn
        return not node(one.detach())


# Whether a value equal to a clamp's limit has a zero gradient: true in PyTorch 2.14, but not in 2.11.
ZERO_GRAD_AT_LIMIT = _has_zero_grad_at_limit()


def check_gating(activation: Any, limit: Any = None, up_offset: Any = 0.0, gate_scale: Any = 1.0) -> Gating:
    if limit is not None and (limit := checks.check_finite_number("limit", limit)) <= 0:
        raise ValueError(f"limit must be above 0, or None, got {limit!r}")
    numbers = (
        checks.check_finite_number("up_offset", up_offset),
        checks.check_finite_number("gate_scale", gate_scale),
    )
    return Gating(checks.check_choice("activation", activation, ACTIVATIONS), limit, *numbers)


def get_gating_kwargs(gating: Gating) -> dict[str, Any]:
    return dict(zip(gating._fields, gating, strict=True))  # Dynamo cannot trace `_asdict`


def get_gating_kernel_args(gating: Gating) -> dict[str, Any]:
    """The arguments of a gated Triton kernel. An option without effect is None, a compile-time constant."""
    numbers = gating.limit, gating.up_offset or None, None if gating.gate_scale == 1 else gating.gate_scale
    return {"gating": numbers, "ACTIVATION": gating.activation}


def split_gate_up(tensors: Sequence[Tensor], gate_first: bool, dim: int = -1) -> tuple[Tensor, Tensor]:
    """The gate and the linear half, from two separate tensors or as views of a packed one."""
    if len(tensors) == 2:
        return tensors[0], tensors[1]
    first, second = tensors[0].split([tensors[0].shape[dim] // 2] * 2, dim)
    return (first, second) if gate_first else (second, first)


def clamp_gate(gate: Tensor, limit: float | None, gate_scale: float) -> Tensor:
    gate = gate if gate_scale == 1 else gate * gate_scale
    return gate if limit is None else gate.clamp(max=limit)


def clamp_up(up: Tensor, limit: float | None, up_offset: float) -> Tensor:
    up = up if limit is None else up.clamp(-limit, limit)
    return up if up_offset == 0 else up + up_offset


def compute_postact(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    return _multiply_activated(gate, clamp_up(up, gating.limit, gating.up_offset), gating)


def compute_up_gradient(grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    return mask_up_gradient(_multiply_activated(gate, grad, gating), up, gating)


def compute_gate_gradient(
    grad: Tensor, gate: Tensor, up: Tensor, gating: Gating, in_place: bool = False
) -> Tensor:
    """If `in_place`, `grad` is overwritten."""
    grad = (Tensor.mul_ if in_place else Tensor.mul)(grad, clamp_up(up, gating.limit, gating.up_offset))
    # Above the limit the gradient is zeroed, so the gate need not be clamped.
    gate = clamp_gate(gate, None, gating.gate_scale)
    result = ACTIVATIONS[gating.activation].backward(grad, gate)
    if gating.limit is not None:
        result.masked_fill_(_is_clamped(gate, gating.limit), 0)
    return result if gating.gate_scale == 1 else result.mul_(gating.gate_scale)


def mask_up_gradient(grad_up: Tensor, up: Tensor, gating: Gating) -> Tensor:
    return grad_up if gating.limit is None else grad_up.masked_fill_(_is_clamped(up.abs(), gating.limit), 0)


def _is_clamped(values: Tensor, limit: float) -> Tensor:
    return values >= limit if ZERO_GRAD_AT_LIMIT else values > limit


def _multiply_activated(gate: Tensor, factor: Tensor, gating: Gating) -> Tensor:
    """`act(gate) * factor`, contiguous, and in one allocation if there is no limit or scale."""
    activated = activate_gate(gate, gating)
    return (activated * factor if activated is gate else activated.mul_(factor)).contiguous()


def activate_gate(gate: Tensor, gating: Gating) -> Tensor:
    return activate(clamp_gate(gate, gating.limit, gating.gate_scale), gating.activation)
