"""MLP-Mixer's token-mixing MLP as a module."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.activations import ACTIVATIONS
from .._runtime import checks
from .._runtime.autograd.checkpointing import log_decisions
from ._bypass import (
    collect_linear_parameters,
    get_linear_parameters,
    is_original_activation,
    requires_eager_fallback,
)
from ._gated import activate_eagerly
from ._mixing import is_op_compatible, mix_tokens
from ._options import check_float_dtype, check_size

# The standard deviation of a unit normal that is truncated at -2 and 2.
_TRUNCATED_STD = 0.8796256610342398


def lecun_normal_(weight: Tensor) -> None:
    """Flax's default, which the Mixer paper uses: a truncated normal of variance 1 / fan-in."""
    std = weight.shape[1:].numel() ** -0.5 / _TRUNCATED_STD
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


class TokenMixingMLP(nn.Module):
    """`fc2(dropout(act(fc1(x))))` along the tokens of `x`, `[..., tokens, channels]`, with no transpose.

    `fc1` and `fc2` are `nn.Linear` children with timm's names. While they are unmodified, one fused op reads
    their weights. Once one is wrapped, quantised or hooked, they are called on the transposed input.

    Args:
        tokens: How many tokens the input and the output have.
        hidden_features: Width of the hidden layer.
        activation: Any activation of `glu`.
        bias: Whether the two layers have biases.
        dropout_p: Dropout on the hidden layer, in training mode.
    """

    def __init__(
        self,
        tokens: int,
        hidden_features: int,
        *,
        activation: str = "gelu",
        bias: bool = True,
        dropout_p: float = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.tokens = check_size("tokens", tokens)
        self.hidden_features = check_size("hidden_features", hidden_features)
        self.activation = checks.check_choice("activation", activation, ACTIVATIONS)
        self.dropout_p = checks.check_probability("dropout_p", dropout_p)
        checks.check_bool("bias", bias)
        check_float_dtype(dtype)
        self.fc1 = nn.Linear(tokens, hidden_features, bias, device, dtype)
        self.fc2 = nn.Linear(hidden_features, tokens, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise as the paper does: LeCun-normal weights and zero biases."""
        for layer in (self.fc1, self.fc2):
            lecun_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    @log_decisions
    def forward(self, x: Tensor, *, norm: nn.Module | None = None, residual: bool = False) -> Tensor:
        """`[x +] mlp(norm(x))`.

        Args:
            norm: The block's norm. An unhooked `nn.LayerNorm` becomes part of the op; any other is called.
            residual: Whether to add `x`.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.ndim < 2 or x.shape[-2] != self.tokens:
            raise ValueError(f"x must have the shape [..., {self.tokens}, channels], got {list(x.shape)}")
        if norm is not None and not isinstance(norm, nn.Module):
            raise TypeError(f"norm must be a module or None, got {type(norm).__name__}")
        checks.check_bool("residual", residual)
        activation, dropout_p = self.activation, float(self.dropout_p) if self.training else 0.0
        tensors = None if requires_eager_fallback() else collect_linear_parameters((self.fc1, self.fc2))
        if tensors and is_original_activation(activation) and is_op_compatible(x, (x, *tensors)):
            return mix_tokens(x, norm, tensors, activation, dropout_p, residual)
        if type(x) is Tensor and get_linear_parameters(self.fc1) is not None:
            # A clearer error for a wrong dtype or device than the child would give.
            checks.check_float_tensors({"x": x, "fc1.weight": self.fc1.weight})
        by_channel = (x if norm is None else norm(x)).transpose(-2, -1)  # ONNX has no `mT`.
        hidden = activate_eagerly(self.fc1(by_channel), activation)
        mixed = self.fc2(F.dropout(hidden, dropout_p, self.training)).transpose(-2, -1)
        return x + mixed if residual else mixed

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, dropout_p={self.dropout_p}"
