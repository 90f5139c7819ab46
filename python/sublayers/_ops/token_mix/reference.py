"""Token mixing in PyTorch ops, including the token-mixing MLP of "MLP-Mixer" (Tolstikhin et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.activations import activate
from ..common.dropout import apply_dropout


def token_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, toeplitz: bool = False, causal: bool = False
) -> Tensor:
    """y[..., i, c] = sum_j W[head(c), i, j] * x[..., j, c] + bias[head(c), i]"""
    matrices = build_matrices(weight, x.shape[-2], toeplitz, causal)
    num_heads, seqlen_out, _ = matrices.shape
    y = torch.einsum("hij,...jhc->...ihc", matrices, x.unflatten(-1, (num_heads, x.shape[-1] // num_heads)))
    if bias is not None:
        y = y + torch.atleast_2d(bias).T[:seqlen_out, :, None].to(y.dtype)
    return y.flatten(-2)


def token_mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "gelu",
    dropout_p: float = 0.0,
    residual: bool = False,
    seed: Tensor | None = None,
) -> Tensor:
    postact = activate(token_matmul(layer_norm(x, norm_weight, norm_bias, eps), w1, b1), activation)
    y = token_matmul(apply_dropout(postact, dropout_p, seed), w2, b2)
    return x + y if residual else y


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def mask_tokens(x: Tensor, token_mask: Tensor | None) -> Tensor:
    """Uses `where`, not a multiplication, so that NaN in padding does not propagate."""
    return x if token_mask is None else torch.where(token_mask[..., None], x, 0)


def build_matrices(weight: Tensor, seqlen: int, toeplitz: bool, causal: bool) -> Tensor:
    """W as `[heads, seqlen_out, seqlen]`. For a Toeplitz weight, W[i, j] = weight[Nmax - 1 + j - i]."""
    if toeplitz:
        position = torch.arange(seqlen, device=weight.device)
        index = weight.shape[-1] // 2 + position - position[:, None]
        # Upcast, or autograd would accumulate each diagonal's gradient in 16 bits.
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))[..., index].to(weight.dtype)
    if causal:
        weight = weight[..., :seqlen, :seqlen].tril()
    return weight if weight.ndim == 3 else weight[None]
