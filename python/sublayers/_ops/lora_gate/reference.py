"""The hidden layer of a gated feed-forward with LoRA (Hu et al., 2021), in peft's order and dtypes."""

import torch.nn.functional as F
from torch import Tensor

from ..common.dropout import apply_dropout
from ..common.gating import Gating, get_gating_kwargs, split_gate_up
from ..glu.reference import glu

# XORed into the seed to give each adapter its own dropout mask. The unsalted seed is that of `postact`.
GATE_SALT, UP_SALT, DOWN_SALT = (index << 60 for index in (1, 2, 3))


def lora_gate(
    gate: Tensor,
    up: Tensor | None,
    x: Tensor | None,
    a_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    a_up: Tensor | None = None,
    b_up: Tensor | None = None,
    a_down: Tensor | None = None,
    gate_scaling: float = 1.0,
    up_scaling: float = 1.0,
    down_scaling: float = 1.0,
    lora_dropout_p: float = 0.0,
    product_dropout_p: float = 0.0,
    gate_first: bool = True,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def project_a(source: Tensor, a: Tensor, salt: int) -> Tensor:
        salted_seed = seed ^ salt if seed is not None and lora_dropout_p > 0 else None
        return F.linear(apply_dropout(source.to(a.dtype), lora_dropout_p, salted_seed), a)

    def add_update(base: Tensor, a: Tensor | None, b: Tensor | None, scaling: float, salt: int) -> Tensor:
        if x is None or a is None or b is None:
            return base
        return (base + F.linear(project_a(x, a, salt), b) * scaling).to(base.dtype)

    preacts = [add_update(gate, a_gate, b_gate, gate_scaling, GATE_SALT)]
    if up is not None:
        preacts.append(add_update(up, a_up, b_up, up_scaling, UP_SALT))
    gating = get_gating_kwargs(Gating(activation, limit, up_offset, gate_scale))
    postact = glu(*split_gate_up(preacts, gate_first), **gating)
    postact = apply_dropout(postact, product_dropout_p, seed if product_dropout_p > 0 else None)
    t = postact[..., :0] if a_down is None else project_a(postact, a_down, DOWN_SALT) * down_scaling
    return postact, t
