"""The models of "Pay Attention to MLPs" (Liu et al., 2021): gMLP for images and text, and aMLP."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..nn import SpatialGatingUnit
from ._classifier import NORM_EPS, PatchClassifier
from ._layers import check_sizes, drop_path, get_drop_path_rates, init_weights
from ._text import check_tokens


class GatedMLP(nn.Module):
    def __init__(self, num_tokens: int, width: int, hidden: int, **gate_options: Any) -> None:
        super().__init__()
        if hidden % 2:
            raise ValueError(f"hidden must be even, since the gate splits it in two, got {hidden}")
        self.fc1 = nn.Linear(width, hidden)
        self.gate = SpatialGatingUnit(hidden, num_tokens, input_activation="gelu", **gate_options)
        self.fc2 = nn.Linear(hidden // 2, width)

    def forward(self, x: Tensor, token_mask: Tensor | None) -> Tensor:
        attention_input = None if self.gate.attention is None else x
        return self.fc2(self.gate(self.fc1(x), attention_input, token_mask=token_mask))


class GMLPBlock(nn.Module):
    def __init__(
        self, num_tokens: int, drop_path_p: float, *, width: int, hidden: int, **gate_options: Any
    ) -> None:
        super().__init__()
        self.drop_path_p = drop_path_p
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.mlp_channels = GatedMLP(num_tokens, width, hidden, **gate_options)

    def forward(self, x: Tensor, token_mask: Tensor | None = None) -> Tensor:
        return x + drop_path(self.mlp_channels(self.norm(x), token_mask), self.drop_path_p, self.training)


class ImageGMLP(PatchClassifier):
    """`hidden` defaults to `6 * width`."""

    def __init__(
        self,
        *,
        width: int,
        depth: int = 30,
        hidden: int | None = None,
        patch_size: int = 16,
        image_size: int = 224,
        channels: int = 3,
        classes: int = 1000,
        drop_path_p: float = 0.0,
    ) -> None:
        check_sizes(width=width)
        hidden = 6 * width if hidden is None else hidden
        check_sizes(hidden=hidden)
        super().__init__(
            partial(GMLPBlock, width=width, hidden=hidden),
            depth=depth,
            width=width,
            image_size=image_size,
            patch_size=patch_size,
            channels=channels,
            classes=classes,
            drop_path_p=drop_path_p,
        )


class TextGMLP(nn.Module):
    """A masked or causal language model, with no position embedding. `attention_size` makes it an aMLP."""

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        hidden: int,
        attention_size: int | None = None,
        vocab_size: int = 32_000,
        max_length: int = 512,
        toeplitz: bool = True,
        causal: bool = False,
        drop_path_p: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(depth=depth, width=width, hidden=hidden, vocab_size=vocab_size, max_length=max_length)
        self.max_length, self.takes_shorter = max_length, toeplitz or causal
        options: dict[str, Any] = {"width": width, "hidden": hidden, "toeplitz": toeplitz, "causal": causal}
        if attention_size is not None:
            options |= {"attention_features": width, "attention_size": attention_size}
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(
            GMLPBlock(max_length, p, **options) for p in get_drop_path_rates(drop_path_p, depth)
        )
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.output_bias = nn.Parameter(torch.empty(vocab_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """BERT's normal weights, with each gate near the identity."""
        init_weight = partial(nn.init.normal_, std=0.02)
        init_weights(self, init_weight)
        init_weight(self.embedding.weight)
        nn.init.zeros_(self.output_bias)

    def forward(self, tokens: Tensor, token_mask: Tensor | None = None) -> Tensor:
        """Logits `[batch, length, vocab_size]`. Tokens where `token_mask` is False affect no other token."""
        tokens = check_tokens("tokens", tokens, self.embedding.num_embeddings, token_mask)
        length = tokens.shape[1]
        if length > self.max_length or (length < self.max_length and not self.takes_shorter):
            bound = "at most" if self.takes_shorter else "exactly"
            raise ValueError(
                f"tokens must have a length of {bound} max_length, {self.max_length}, got {length}"
            )
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, token_mask)
        return F.linear(self.norm(x), self.embedding.weight, self.output_bias)
