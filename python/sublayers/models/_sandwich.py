"""A Transformer with any order of sublayers and any feed-forward.

It implements "Improving Transformer Models by Reordering their Sublayers" (Press et al., 2020) and
"GLU Variants Improve Transformer" (Shazeer, 2020).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._runtime import checks
from ..nn import AttentionCache, GLUFeedForward, RelativeAttention, _options
from ._adaptive import compute_log_softmax
from ._layers import FeedForward, check_sizes, init_weights
from ._text import check_targets, check_tokens, generate_tokens, make_key_mask

_UNGATED = {"relu": "relu", "gelu": "gelu", "swish": "silu"}
_GATED = {"glu": "sigmoid", "bilinear": "identity", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}


def sandwich_order(n: int, k: int) -> str:
    """`s^k (sf)^(n - k) f^k`: n sublayers of self-attention and n feed-forwards. `k=0` interleaves."""
    if _options.check_size("k", k, min_value=0) >= _options.check_size("n", n):
        raise ValueError(f"k must be less than n, {n}, got {k}")
    return "s" * k + "sf" * (n - k) + "f" * k


class SandwichCache:
    """The keys, values and padding mask of the tokens that a `Sandwich` has processed.

    It belongs to one model and one batch, and raises once the weights have changed. A copy, shallow or
    deep, continues the sequences on its own.
    """

    def __init__(self) -> None:
        self._layers: list[AttentionCache] = []  # one per block; that of a feed-forward stays empty
        self._key_mask: Tensor | None = None
        self._length = 0

    @property
    def length(self) -> int:
        """The number of cached tokens, including padding."""
        return self._length


class Sublayer(nn.Module):
    def __init__(self, width: int, inner: nn.Module, dropout_p: float) -> None:
        super().__init__()
        self.norm, self.inner, self.dropout_p = nn.LayerNorm(width), inner, dropout_p

    def forward(
        self, x: Tensor, key_mask: Tensor | None = None, cache: AttentionCache | None = None
    ) -> Tensor:
        if (key_mask is not None or cache is not None) and self._has_attention():
            output = self.inner(self.norm(x), key_mask=key_mask, cache=cache)
        else:
            output = self.inner(self.norm(x))
        return x + F.dropout(output, self.dropout_p, self.training)

    def _has_attention(self) -> bool:
        """`inner` may be inside a wrapper for checkpointing or sharding."""
        return any(isinstance(module, RelativeAttention) for module in self.inner.modules())


class Sandwich(nn.Module):
    """A causal, pre-norm language model with tied embeddings and relative positions.

    `hidden` is the width of an ungated feed-forward. A gated one has three matrices, and so uses two
    thirds of it. `inner_dropout_p` applies to the attention weights and to the hidden layers.
    """

    def __init__(
        self,
        *,
        order: str = sandwich_order(16, 6),
        feed_forward: str = "relu",
        width: int = 768,
        heads: int = 12,
        hidden: int = 3072,
        vocab_size: int = 32_000,
        dropout_p: float = 0.3,
        inner_dropout_p: float = 0.1,
    ) -> None:
        super().__init__()
        if not isinstance(order, str) or not order or set(order) - {"s", "f"}:
            raise ValueError(f"order must be a string of 's' and 'f', got {order!r}")
        if feed_forward not in (*_UNGATED, *_GATED):
            raise ValueError(
                f"feed_forward must be one of {', '.join(_UNGATED | _GATED)}, got {feed_forward!r}"
            )
        check_sizes(width=width, heads=heads, hidden=hidden, vocab_size=vocab_size)
        self.dropout_p = checks.check_probability("dropout_p", dropout_p)
        p = checks.check_probability("inner_dropout_p", inner_dropout_p)

        def make_inner(kind: str) -> nn.Module:
            if kind == "s":
                return RelativeAttention(width, heads, causal=True, dropout_p=p)
            if feed_forward in _UNGATED:
                return FeedForward(width, hidden, _UNGATED[feed_forward], bias=False, dropout_p=p)
            return GLUFeedForward(width, round(2 * hidden / 3), activation=_GATED[feed_forward], dropout_p=p)

        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.Sequential(*(Sublayer(width, make_inner(kind), dropout_p) for kind in order))
        self.norm = nn.LayerNorm(width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Normal weights of variance 1 / fan-in, as in T5."""

        def init_weight(weight: Tensor) -> None:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)

        for module in self.modules():
            if isinstance(module, RelativeAttention):
                module.reset_parameters()
        init_weights(self, init_weight)
        init_weight(self.embedding.weight)

    def forward(
        self,
        tokens: Tensor,
        token_mask: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        cache: SandwichCache | None = None,
    ) -> Tensor:
        """Logits `[batch, length, vocab_size]` of each next token, or with `targets` their losses.

        Args:
            token_mask: False for padding, which may hold any id, has a loss of zero, and affects no other
                token. It still counts in distances.
            targets: The next token at each position. A target of -100 has a loss of zero.
            cache: The tokens before `tokens`, under `torch.no_grad()`. The call adds `tokens` to it.
        """
        vocab_size = self.embedding.num_embeddings
        tokens = check_tokens("tokens", tokens, vocab_size, token_mask)
        if targets is not None:
            targets, loss_mask = check_targets(targets, tokens, vocab_size, token_mask)
        logits = self._compute_logits(self._run_blocks(tokens, token_mask, cache))
        if targets is None:
            return logits
        log_probs = compute_log_softmax(logits).gather(2, targets[..., None].long())[..., 0]
        return torch.where(loss_mask, -log_probs, 0)

    @torch.no_grad()
    def generate(
        self,
        prompt: Tensor,
        new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        generator: torch.Generator | None = None,
        token_mask: Tensor | None = None,
    ) -> Tensor:
        """Sample `[batch, new_tokens]` to follow `prompt`, as `TransformerXL.generate` does."""
        cache, vocab_size = SandwichCache(), self.embedding.num_embeddings

        def predict_next(tokens: Tensor, mask: Tensor | None) -> Tensor:
            return compute_log_softmax(self._compute_logits(self._run_blocks(tokens, mask, cache)[:, -1]))

        return generate_tokens(
            predict_next, vocab_size, prompt, new_tokens, token_mask, temperature, top_k, generator
        )

    def _run_blocks(self, tokens: Tensor, token_mask: Tensor | None, cache: SandwichCache | None) -> Tensor:
        x = self.embedding(tokens)
        x = F.dropout(x * x.shape[-1] ** 0.5, self.dropout_p, self.training)
        if cache is None:
            for block in self.blocks:
                x = block(x, token_mask)
            return x
        self._check_cache(cache)
        key_mask = make_key_mask(cache._key_mask, cache.length, token_mask, tokens)
        # Forks, so that neither a call that raises nor a call with a copy changes `cache`.
        layers = [layer._fork_streams(None) for layer in cache._layers] or [
            AttentionCache() for _ in self.blocks
        ]
        for block, layer in zip(self.blocks, layers, strict=True):
            x = block(x, key_mask, layer)
        cache._layers, cache._key_mask, cache._length = layers, key_mask, cache.length + tokens.shape[1]
        return x

    def _check_cache(self, cache: SandwichCache) -> None:
        if not isinstance(cache, SandwichCache):
            raise TypeError(f"cache must be a SandwichCache or None, got {type(cache).__name__}")
        if torch.is_grad_enabled():
            raise ValueError("cache keeps no gradients: use it under torch.no_grad()")
        if len(cache._layers) not in (0, len(self.blocks)):
            raise ValueError(
                f"cache must be of a model with {len(self.blocks)} blocks, got {len(cache._layers)}"
            )

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return F.linear(self.norm(hidden), self.embedding.weight)
