"""Thin modules that own parameters and call one fused op."""

from .experts import GLUExperts
from .glu import GEGLU, GLUFeedForward, ReGLU, SwiGLU
from .rel_attention import AttentionCache, RelativeAttention
from .spatial_gate import SpatialGatingUnit
from .token_mix import TokenMixingMLP

__all__ = [
    "GEGLU",
    "AttentionCache",
    "GLUExperts",
    "GLUFeedForward",
    "ReGLU",
    "RelativeAttention",
    "SpatialGatingUnit",
    "SwiGLU",
    "TokenMixingMLP",
]
