"""The operands of the LoRA kernels. This module does not import Triton."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops.common.dropout import Dropout
from ..._ops.common.gating import Gating, split_gate_up
from ..._runtime.args import NeedsGrad


class Adapter(NamedTuple):
    """The LoRA adapter of the gate projection, of the up projection, or of the one that packs both."""

    name: str  # "gate" or "up"
    a: Tensor
    b: Tensor
    factor: float  # its scaling times the keep scale of its dropout
    salt: int  # XORed into the seed of its dropout

    def needs_grad_s(self, needs_grad: NeedsGrad) -> bool:
        return "x" in needs_grad or f"a_{self.name}" in needs_grad


class Operands(NamedTuple):
    gate: Tensor  # [M, N], the output of the base layer, as is `up`
    up: Tensor
    is_packed: bool
    gate_first: bool
    adapters: list[Adapter]
    a_down: Tensor | None
    down_factor: float
    ranks: tuple[int, ...]  # of the gate, up and down adapters; 0 for an absent one
    rank_dtype: torch.dtype
    gating: Gating
    dropout: Dropout
    lora_dropout: Dropout

    def get_halves(self, tensors: Mapping[str, Tensor], dim: int | None) -> tuple[Tensor | None, ...]:
        """The "gate" and "up" entries. A packed one is split along `dim`, or if that is None shared."""
        if not self.is_packed or not tensors:
            return tensors.get("gate"), tensors.get("up")
        packed = tensors["gate"]
        return (packed, packed) if dim is None else split_gate_up([packed], self.gate_first, dim)
