"""The gated feed-forward on child modules, fused as far as those children allow right now."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._ops.common.activations import activate
from .._ops.common.gating import Gating, get_gating_kwargs
from .._ops.glu import reference
from .._ops.glu.api import try_glu, try_glu_ffn, try_glu_ffn_packed, try_glu_packed
from ._bypass import collect_linear_parameters, get_compute_dtype


class FFNOptions(NamedTuple):
    """The last arguments of the feed-forward's Functions in their order, and one flag."""

    recompute: bool
    limit: float | None
    up_offset: float
    gate_scale: float
    chunk_tokens: int | None
    precision: str | None
    is_precision_resolved: bool = False  # by the whole call, of which this is a chunk

    def get_gating(self, activation: str) -> Gating:
        return Gating(activation, self.limit, self.up_offset, self.gate_scale)

    @property
    def is_recomputed(self) -> bool:
        return self.recompute or self.chunk_tokens is not None


def try_fused_ffn(
    x: Tensor,
    linears: Sequence[object],
    activation: str,
    gate_first: bool,
    dropout_p: float,
    options: FFNOptions,
) -> Tensor | None:
    """The entire feed-forward as one op, or None if a child has to be called.

    `linears` is (gate, up, down), or (packed, down) with the halves ordered by `gate_first`.
    """
    tensors = collect_linear_parameters(linears)
    if tensors is None:
        return None
    if len(tensors) == 4:
        w_in, b_in, w_down, b_down = tensors
        return try_glu_ffn_packed(
            x, w_in, w_down, b_in, b_down, activation, gate_first, dropout_p, *options[:-1]
        )
    w_gate, b_gate, w_up, b_up, w_down, b_down = tensors
    return try_glu_ffn(x, w_gate, w_up, w_down, b_gate, b_up, b_down, activation, dropout_p, *options[:-1])


def activate_eagerly(x: Tensor, activation: str) -> Tensor:
    """The activation, by whichever function has its name in PyTorch now."""
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if activation in ("identity", "quick_gelu", "relu2"):
        return activate(x, activation)
    return getattr(torch if activation == "sigmoid" else F, activation)(x)


def apply_gate(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    """`act(gate) * up` on two children's outputs: fused, unless the op does not support them."""
    if is_in_compute_dtype(gate) and isinstance(up, Tensor) and up.dtype == gate.dtype:
        postact = try_glu(gate, up, *gating)
        if postact is not None:
            return postact
    return reference.glu(gate, up, **get_gating_kwargs(gating))


def apply_packed_gate(z: Tensor, gating: Gating, gate_first: bool) -> Tensor:
    """`apply_gate` on the halves of `z`."""
    if is_in_compute_dtype(z):
        postact = try_glu_packed(z, gating.activation, gate_first, *gating[1:])
        if postact is not None:
            return postact
    return reference.glu_packed(z, gate_first=gate_first, **get_gating_kwargs(gating))


def is_in_compute_dtype(value: object) -> bool:
    """Under autocast an op would downcast an output that a child deliberately returns in float32."""
    return isinstance(value, Tensor) and get_compute_dtype(value) == value.dtype
