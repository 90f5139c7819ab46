"""Mirrors of the enums and structs in csrc/ that several ops' kernels take."""

import math
from typing import NamedTuple

import torch

from .activations import ACTIVATIONS
from .dropout import Dropout, get_keep_scale, get_threshold
from .gating import ZERO_GRAD_AT_LIMIT, Gating

# The codes are the values of the enums in csrc/common/params.h.
DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


class DropoutParams(NamedTuple):
    """`Dropout` of csrc/common/params.h."""

    seed: torch.Tensor | None
    threshold: int
    keep_scale: float


class GatingParams(NamedTuple):
    """`Gating` of csrc/glu/params.h."""

    activation: int
    limit: float
    up_offset: float
    gate_scale: float
    zero_grad_at_limit: bool


def make_dropout_params(dropout: Dropout) -> DropoutParams:
    return DropoutParams(dropout.seed, get_threshold(dropout.p), get_keep_scale(dropout.p))


def make_gating_params(gating: Gating) -> GatingParams:
    limit, zero_at_limit = (math.inf, False) if gating.limit is None else (gating.limit, ZERO_GRAD_AT_LIMIT)
    activation = ACTIVATION_CODES[gating.activation]
    return GatingParams(activation, limit, gating.up_offset, gating.gate_scale, zero_at_limit)
