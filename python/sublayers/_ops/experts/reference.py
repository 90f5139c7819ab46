"""A sparse mixture of gated feed-forwards, as in "Mixtral of Experts" (Jiang et al., 2024)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.gating import Gating, get_gating_kwargs, split_gate_up
from ..common.quantization import dequantize
from ..glu.reference import glu


def glu_experts(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    w_in_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    lora_in: tuple[Tensor, Tensor] | None = None,
    lora_down: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    gating = get_gating_kwargs(Gating(activation, limit, up_offset, gate_scale))
    in_proj = _make_expert_linear(w_in, b_in, w_in_scale, lora_in, lora_scale)
    down_proj = _make_expert_linear(w_down, b_down, w_down_scale, lora_down, lora_scale)

    def run_expert(expert: int, token: Tensor, k: Tensor) -> Tensor:
        postact = glu(*split_preact(in_proj(expert, x[token]), gate_first, interleaved), **gating)
        return down_proj(expert, postact) * expert_weight[token, k].unsqueeze(1)

    return _map_assignments(run_expert, expert_index, w_in.shape[0]).sum(1).to(output_dtype or x.dtype)


def expert_linear(
    x: Tensor,
    weight: Tensor,
    expert_index: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    linear = _make_expert_linear(weight, bias, weight_scale, lora, lora_scale)
    return _map_assignments(lambda expert, token, k: linear(expert, x[token]), expert_index, weight.shape[0])


def split_preact(preact: Tensor, gate_first: bool, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return the gate and up halves, as views."""
    if not interleaved:
        return split_gate_up([preact], gate_first)
    even, odd = preact[:, 0::2], preact[:, 1::2]
    return (even, odd) if gate_first else (odd, even)


def _make_expert_linear(
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    lora: tuple[Tensor, Tensor] | None,
    lora_scale: float,
) -> Callable[[int, Tensor], Tensor]:
    # Indexing the stack would give each expert a gradient of the stack's size.
    weights, biases = weight.unbind(), None if bias is None else bias.unbind()
    adapters = None if lora is None else list(zip(lora[0].unbind(), lora[1].unbind(), strict=True))

    def project(expert: int, x: Tensor) -> Tensor:
        matrix = weights[expert] if scale is None else dequantize(weights[expert], scale[expert], x.dtype)
        y = F.linear(x, matrix, None if biases is None else biases[expert])
        if adapters is None:
            return y
        a, b = adapters[expert]
        return y + lora_scale * F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype))

    return project


def _map_assignments(
    compute: Callable[[int, Tensor, Tensor], Tensor], expert_index: Tensor, num_experts: int
) -> Tensor:
    """`[tokens, top_k, width]`: the result of each assignment, or zeros if its expert is out of range."""
    assignments = [(expert_index == expert).nonzero() for expert in range(num_experts)]
    rows = torch.cat(
        [compute(expert, indices[:, 0], indices[:, 1]) for expert, indices in enumerate(assignments)]
    )
    indices = torch.cat(assignments)
    return rows.new_zeros((*expert_index.shape, rows.shape[1])).index_put(
        (indices[:, 0], indices[:, 1]), rows
    )
