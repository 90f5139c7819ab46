"""The gated feed-forward of "GLU Variants Improve Transformer" (Shazeer, 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.activations import activate
from ..common.dropout import apply_dropout
from ..common.gating import Gating, clamp_gate, clamp_up, get_gating_kwargs, split_gate_up
from ..fp8.reference import linear


def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    return activate(clamp_gate(gate, limit, gate_scale), activation) * clamp_up(up, limit, up_offset)


def glu_ffn(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    precision: str | None = None,
) -> Tensor:
    gating = get_gating_kwargs(Gating(activation, limit, up_offset, gate_scale))
    if precision is None:
        gate, up = F.linear(x, w_gate, b_gate), F.linear(x, w_up, b_up)
    else:  # one product, so that the gradients of both halves share their scales
        biases = [x.new_zeros(len(w_gate)) if bias is None else bias for bias in (b_gate, b_up)]
        gate, up = linear(x, torch.cat([w_gate, w_up]), torch.cat(biases), precision).chunk(2, -1)
    return linear(apply_dropout(glu(gate, up, **gating), dropout_p, seed), w_down, b_down, precision)


def glu_packed(
    z: Tensor,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    gating = get_gating_kwargs(Gating(activation, limit, up_offset, gate_scale))
    return glu(*split_gate_up([z], gate_first), **gating)


def glu_ffn_packed(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    precision: str | None = None,
) -> Tensor:
    gating = get_gating_kwargs(Gating(activation, limit, up_offset, gate_scale))
    postact = glu_packed(linear(x, w_in, b_in, precision), gate_first=gate_first, **gating)
    return linear(apply_dropout(postact, dropout_p, seed), w_down, b_down, precision)
