"""Fused CUDA and Triton kernels for sublayers of neural networks.

The public interface is what `__all__` lists, here, in `sublayers.nn` and in `sublayers.models`. Every other
module, and `torch.ops.sublayers`, is private.
"""

from . import models, nn
from ._ops.experts.api import GLUExpertsFunction, glu_experts
from ._ops.glu.api import GLUFFNFunction, GLUFunction, glu, glu_ffn, glu_ffn_packed, glu_packed
from ._ops.rel_attention.api import RelAttentionFunction, rel_attention, rel_attention_varlen
from ._ops.spatial_gate.api import SpatialGateFunction, spatial_gate
from ._ops.token_mix.api import TokenMatmulFunction, TokenMLPFunction, token_matmul, token_mlp
from ._runtime.config import autotune, use_backend
from ._tools.comparing import compare
from .adapters import PatchReport, patch, unpatch

__version__ = "0.2.0"

__all__ = [
    "GLUExpertsFunction",
    "GLUFFNFunction",
    "GLUFunction",
    "PatchReport",
    "RelAttentionFunction",
    "SpatialGateFunction",
    "TokenMLPFunction",
    "TokenMatmulFunction",
    "autotune",
    "compare",
    "glu",
    "glu_experts",
    "glu_ffn",
    "glu_ffn_packed",
    "glu_packed",
    "models",
    "nn",
    "patch",
    "rel_attention",
    "rel_attention_varlen",
    "spatial_gate",
    "token_matmul",
    "token_mlp",
    "unpatch",
    "use_backend",
]
