"""gMLP's spatial gating unit as a module, with aMLP's tiny attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.activations import ACTIVATIONS
from .._ops.rel_attention.api import rel_attention
from .._ops.token_mix.api import token_matmul
from .._ops.token_mix.args import check_norm
from .._ops.token_mix.reference import mask_tokens
from .._runtime import checks
from .._runtime.autograd.checkpointing import log_decisions
from ._bypass import is_original_activation, is_unhooked
from ._gated import activate_eagerly
from ._mixing import run_unfused_gate, try_fused_gate
from ._options import check_float_dtype, check_size


class SpatialGatingUnit(nn.Module):
    """`u * gate_act(proj(norm(v)) + attention(x))`, where `u, v` are the halves of `input_act(z)`.

    `proj` mixes along tokens. It starts with weights near zero and a bias of one, so that the unit
    first passes `u` through. With one dense head, the state dict is that of timm's unit. While `norm`
    and `proj` are unmodified, one fused op reads their weights; otherwise they are called.

    Args:
        features: Width of `z`. The output has half of it.
        tokens: How many tokens `z` has: at most this many with `toeplitz` or `causal`.
        heads: Contiguous groups of channels, each with a separate weight.
        toeplitz: Store one weight for each distance, `2 * tokens - 1` in all, and not a matrix.
        causal: No token depends on a later one.
        input_activation: The activation before the split; the paper's block has "gelu".
        gate_activation: An activation on the gate.
        eps: Epsilon of the norm.
        attention_features: Width of the block's input `x`. Giving it adds aMLP's single attention head.
        attention_size: Width of that head.
    """

    def __init__(
        self,
        features: int,
        tokens: int,
        *,
        heads: int = 1,
        toeplitz: bool = False,
        causal: bool = False,
        input_activation: str = "identity",
        gate_activation: str = "identity",
        eps: float = 1e-5,
        attention_features: int | None = None,
        attention_size: int = 64,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = check_size("features", features)
        self.tokens = check_size("tokens", tokens)
        if features % (2 * check_size("heads", heads)):
            raise ValueError(f"features must be a multiple of 2 * heads = {2 * heads}, got {features}")
        self.input_activation = checks.check_choice("input_activation", input_activation, ACTIVATIONS)
        self.gate_activation = checks.check_choice("gate_activation", gate_activation, ACTIVATIONS)
        check_float_dtype(dtype)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.norm = nn.LayerNorm(features // 2, check_norm(None, None, eps, features // 2), **factory)
        toeplitz, causal = checks.check_bool("toeplitz", toeplitz), checks.check_bool("causal", causal)
        self.proj = _TokenProjection(tokens, heads, toeplitz, causal, **factory)
        self.attention = None
        if attention_features is not None:
            check_size("attention_features", attention_features)
            check_size("attention_size", attention_size)
            self.attention = _TinyAttention(
                attention_features, attention_size, features // 2, causal, **factory
            )

    def reset_parameters(self) -> None:
        """Initialise `proj` as the paper does, and the other children as PyTorch does."""
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]

    @log_decisions
    def forward(self, z: Tensor, x: Tensor | None = None, *, token_mask: Tensor | None = None) -> Tensor:
        """Gate `z`, `[..., N, features]`.

        Args:
            x: The block's normalised input, `[..., N, attention_features]`, if the unit has attention.
            token_mask: `[..., N]`, False for padding, which affects no other token and gives zeros.
        """
        self._check_inputs(z, x, token_mask)
        proj = self.proj
        options: dict[str, Any] = {
            "extra": None if self.attention is None else self.attention(x, token_mask),
            "token_mask": token_mask,
            "input_activation": self.input_activation,
        }
        activations = self.input_activation, self.gate_activation
        if is_unhooked(proj, _TokenProjection) and all(map(is_original_activation, activations)):
            output = try_fused_gate(
                z,
                self.norm,
                proj.weight,
                proj.bias,
                toeplitz=proj.toeplitz,
                causal=proj.causal,
                gate_activation=self.gate_activation,
                **options,
            )
            if output is not None:
                return output
            if type(z) is Tensor:  # A clearer error for a wrong dtype or device than the norm would give.
                checks.check_float_tensors({"z": z, "proj.weight": proj.weight})
        return run_unfused_gate(
            z, self.norm, proj, lambda gate: activate_eagerly(gate, self.gate_activation), **options
        )

    def extra_repr(self) -> str:
        return f"input_activation={self.input_activation!r}, gate_activation={self.gate_activation!r}"

    def _check_inputs(self, z: Tensor, x: Tensor | None, token_mask: Tensor | None) -> None:
        if not isinstance(z, Tensor):
            raise TypeError(f"z must be a tensor, got {type(z).__name__}")
        if z.ndim < 2 or z.shape[-1] != self.features:
            raise ValueError(f"z must have the shape [..., tokens, {self.features}], got {list(z.shape)}")
        checks.check_mask("token_mask", token_mask, "z", z)
        checks.check_shape("token_mask", token_mask, z.shape[:-1], "[..., tokens]")
        if self.attention is not None:
            if x is None:
                raise TypeError("x must be a tensor, since the unit has attention_features, got None")
            checks.check_float_tensors({"z": z, "x": x})
            checks.check_shape(
                "x", x, (*z.shape[:-1], self.attention.features), "[..., tokens, attention_features]"
            )
        elif x is not None:
            raise ValueError("x must be None, since this unit was built without attention_features")


class _TokenProjection(nn.Module):
    """The weight and bias of `token_matmul`, with an axis for heads only if there are several."""

    def __init__(self, tokens: int, heads: int, toeplitz: bool, causal: bool, **factory: Any) -> None:
        super().__init__()
        self.toeplitz, self.causal = toeplitz, causal
        head_shape = () if heads == 1 else (heads,)
        shape = (2 * tokens - 1,) if toeplitz else (tokens, tokens)
        self.weight = nn.Parameter(torch.empty(*head_shape, *shape, **factory))
        self.bias = nn.Parameter(torch.empty(*head_shape, tokens, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1e-6)
        nn.init.ones_(self.bias)

    def forward(self, v: Tensor) -> Tensor:
        return token_matmul(v, self.weight, self.bias, toeplitz=self.toeplitz, causal=self.causal)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, toeplitz={self.toeplitz}, causal={self.causal}"


class _TinyAttention(nn.Module):
    """One head with no positions: the gate's weights supply those."""

    def __init__(self, features: int, size: int, out_features: int, causal: bool, **factory: Any) -> None:
        super().__init__()
        self.features, self.causal = features, causal
        self.qkv_proj = nn.Linear(features, 3 * size, **factory)
        self.out_proj = nn.Linear(size, out_features, **factory)

    def reset_parameters(self) -> None:
        self.qkv_proj.reset_parameters()
        self.out_proj.reset_parameters()

    def forward(self, x: Tensor, token_mask: Tensor | None) -> Tensor:
        batch, tokens = x.shape[:-2].numel(), x.shape[-2]
        packed = self.qkv_proj(mask_tokens(x, token_mask))
        q, k, v = packed.reshape(batch, 1, tokens, packed.shape[-1]).chunk(3, dim=-1)
        if token_mask is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:  # PyTorch's attention takes padding with `is_causal` only as an N x N mask.
            no_positions = q.new_zeros(1, 2 * tokens, q.shape[-1])
            key_mask = token_mask.reshape(batch, tokens)
            attended = rel_attention(q, k, v, no_positions, causal=self.causal, key_mask=key_mask)
        return self.out_proj(attended.reshape(*x.shape[:-1], v.shape[-1]))
