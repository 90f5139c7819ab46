"""The spatial gating unit of "Pay Attention to MLPs" (Liu et al., 2021)."""

from torch import Tensor

from ..common.activations import activate
from ..token_mix.reference import layer_norm, mask_tokens, token_matmul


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
    u, v = activate(mask_tokens(z, token_mask), input_activation).tensor_split(2, dim=-1)
    v = mask_tokens(layer_norm(v, norm_weight, norm_bias, eps), token_mask)
    gate = token_matmul(v, weight, bias, toeplitz=toeplitz, causal=causal)
    if extra is not None:
        gate = gate + mask_tokens(extra, token_mask)
    return mask_tokens(u * activate(gate, gate_activation), token_mask)
