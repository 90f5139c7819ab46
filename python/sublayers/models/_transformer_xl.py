"""Transformer-XL, from "Attentive Language Models Beyond a Fixed-Length Context" (Dai et al., 2019)."""

from collections.abc import Sequence
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._runtime import checks, compat
from ..nn import AttentionCache, RelativeAttention, _options
from ._adaptive import AdaptiveVocabulary
from ._layers import FeedForward, check_sizes, init_weights
from ._text import check_targets, check_tokens, generate_tokens, make_key_mask

# Per layer: its previous inputs, or their KV cache, or None at the start of a sequence. Once a
# segment has had a `token_mask`, one more entry follows: the mask of those inputs, `[batch, length]`.
Memory = Sequence[Tensor | AttentionCache | None]


class XLBlock(nn.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, dropout_p: float, attention_dropout_p: float
    ) -> None:
        super().__init__()
        self.dropout_p = dropout_p
        self.attention = RelativeAttention(
            width,
            heads,
            own_biases=False,
            causal=True,
            dropout_p=attention_dropout_p,
            table_dropout_p=dropout_p,
        )
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, hidden, "relu", dropout_p=dropout_p)
        self.feed_forward_norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        past: Tensor | AttentionCache | None,
        biases: tuple[Tensor, Tensor],
        key_mask: Tensor | None = None,
    ) -> Tensor:
        if isinstance(past, AttentionCache):
            attended = self.attention(x, key_mask=key_mask, cache=past, biases=biases)
        else:
            attended = self.attention(x, past, key_mask=key_mask, biases=biases)
        x = self.attention_norm(x + F.dropout(attended, self.dropout_p, self.training))
        return self.feed_forward_norm(x + F.dropout(self.feed_forward(x), self.dropout_p, self.training))


class TransformerXL(nn.Module):
    """A post-norm language model in which each segment also attends to the segments before it."""

    memory_length: int | None

    def __init__(
        self,
        *,
        vocab_size: int,
        depth: int,
        width: int,
        heads: int,
        hidden: int,
        memory_length: int | None,
        same_length: bool = False,
        clamp_len: int | None = None,
        cutoffs: Sequence[int] = (),
        div_val: int = 1,
        dropout_p: float = 0.1,
        attention_dropout_p: float = 0.0,
        init_std: float = 0.02,
    ) -> None:
        super().__init__()
        check_sizes(
            vocab_size=vocab_size, depth=depth, width=width, heads=heads, hidden=hidden, div_val=div_val
        )
        if width % heads:
            raise ValueError(f"heads must divide width, {width}, got {heads}")
        self.dropout_p = checks.check_probability("dropout_p", dropout_p)
        checks.check_probability("attention_dropout_p", attention_dropout_p)
        self.init_std = checks.check_probability("init_std", init_std)
        self.vocabulary = AdaptiveVocabulary(vocab_size, width, cutoffs, div_val, init_std)
        # Owned by the model instead of tied between layers, since `to_empty` and sharding break ties.
        self.content_bias = nn.Parameter(torch.empty(heads, width // heads))
        self.position_bias = nn.Parameter(torch.empty(heads, width // heads))
        self.blocks = nn.ModuleList(
            XLBlock(width, heads, hidden, dropout_p, attention_dropout_p) for _ in range(depth)
        )
        self.set_memory(memory_length, same_length=same_length, clamp_len=clamp_len)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Normal weights, with mean 1 in the norms, and zero biases."""
        init_weight = partial(nn.init.normal_, std=self.init_std)
        init_weights(self, init_weight)
        self.vocabulary.reset_parameters()
        init_weight(self.content_bias)
        init_weight(self.position_bias)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                init_weight(module.weight, mean=1.0)

    def set_memory(
        self,
        memory_length: int | EllipsisType | None = ...,
        *,
        same_length: bool | EllipsisType = ...,
        clamp_len: int | EllipsisType | None = ...,
    ) -> None:
        """Set the attention context, as for evaluation. An omitted argument keeps its value.

        Args:
            memory_length: The number of tokens that a segment passes to the next. None keeps all.
            same_length: Every token attends to only the last `memory_length` tokens, including itself.
            clamp_len: Distances beyond this one share its position embedding.
        """
        layers = [module for module in self.modules() if isinstance(module, RelativeAttention)]
        memory_length = self.memory_length if memory_length is ... else memory_length
        same_length = layers[0].window is not None if same_length is ... else same_length
        clamp_len = layers[0].clamp_len if clamp_len is ... else clamp_len
        window = None
        if checks.check_bool("same_length", same_length):
            window = _options.check_size("with same_length, memory_length", memory_length) - 1, 0
        for name, value in (("memory_length", memory_length), ("clamp_len", clamp_len)):
            if value is not None:
                _options.check_size(name, value, min_value=0)
        self.memory_length = memory_length
        for layer in layers:
            layer.window, layer.clamp_len = window, clamp_len

    def forward(
        self,
        tokens: Tensor,
        memory: Memory | None = None,
        *,
        targets: Tensor | None = None,
        token_mask: Tensor | None = None,
    ) -> tuple[Tensor, Memory]:
        """Process one segment, `[batch, length]`, after those that returned `memory`.

        A sequence that starts in evaluation mode and without gradients gets a KV cache as its memory,
        which raises once the weights have changed. A call never modifies `memory`, so the same
        `memory` may be continued several times.

        Args:
            targets: The next token at each position. A target of -100 has a loss of zero.
            token_mask: False for padding, which may hold any id, has a loss of zero, and affects no other
                token in this segment or a later one. It still counts in distances and in `memory_length`.

        Returns:
            The log-probabilities of each next token, `[batch, length, vocab_size]`, or with `targets`
            only their losses, `[batch, length]`. Then the memory for the next segment.
        """
        tokens = check_tokens("tokens", tokens, self.vocabulary.size, token_mask)
        if targets is not None:
            targets, loss_mask = check_targets(targets, tokens, self.vocabulary.size, token_mask)
        if memory is None:
            use_cache = not (self.training or torch.is_grad_enabled() or compat.is_tracing())
            memory = [AttentionCache() if use_cache else None for _ in self.blocks]
        hidden, memory = self._run_segment(tokens, token_mask, memory)
        if targets is None:
            return self.vocabulary.compute_log_probs(hidden), memory
        return torch.where(loss_mask, self.vocabulary.compute_losses(hidden, targets), 0), memory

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
        """Sample `[batch, new_tokens]` to follow `prompt`, `[batch, length]`. Call `eval()` first.

        Args:
            temperature: Divides the log-probabilities. Zero selects greedy decoding.
            top_k: Sample among the `top_k` most probable tokens.
            token_mask: False for the padding of `prompt`, which may be on either side.
        """
        memory: Memory = [AttentionCache() for _ in self.blocks]

        def predict_next(tokens: Tensor, mask: Tensor | None) -> Tensor:
            nonlocal memory
            # Split a long prompt, so that no distance is much greater than `memory_length`. Segments
            # count from its end, so that padding does not move their boundaries.
            size = self.memory_length or tokens.shape[1]
            for end in reversed(range(tokens.shape[1], 0, -size)):
                segment = slice(max(end - size, 0), end)
                segment_mask = None if mask is None else mask[:, segment]
                hidden, memory = self._run_segment(tokens[:, segment], segment_mask, memory)
            return self.vocabulary.compute_log_probs(hidden[:, -1])

        return generate_tokens(
            predict_next, self.vocabulary.size, prompt, new_tokens, token_mask, temperature, top_k, generator
        )

    def _run_segment(
        self, tokens: Tensor, token_mask: Tensor | None, memory: Memory
    ) -> tuple[Tensor, Memory]:
        layer_memory, past_mask = self._split_memory(memory)
        key_mask = make_key_mask(past_mask, _get_past_length(layer_memory[0]), token_mask, tokens)
        x = F.dropout(self.vocabulary(tokens), self.dropout_p, self.training)
        # Clones, since leaf tensors as a module's inputs break FlopCounterMode under `autograd.grad`.
        biases = self.content_bias.clone(), self.position_bias.clone()
        new_memory: list[Tensor | AttentionCache] = []
        for block, past in zip(self.blocks, layer_memory, strict=True):
            if isinstance(past, AttentionCache):
                past = past._fork_streams(self.memory_length)
            output = block(x, past, biases, key_mask)
            new_memory.append(past if isinstance(past, AttentionCache) else self._update_memory(past, x))
            x = output
        if key_mask is not None:
            new_memory.append(self._update_memory(None, key_mask))
        return F.dropout(x, self.dropout_p, self.training), new_memory

    def _split_memory(self, memory: Memory) -> tuple[Memory, Tensor | None]:
        """The entries of the layers, and the mask if there is one."""
        depth = len(self.blocks)
        if not isinstance(memory, list | tuple):
            actual = type(memory).__name__
        elif len(memory) == depth:
            return memory, None
        elif len(memory) == depth + 1 and isinstance(mask := memory[-1], Tensor) and mask.dtype == torch.bool:
            return memory[:-1], mask
        else:
            actual = f"{len(memory)} entries"
        raise ValueError(f"memory must be a list with an entry for each of {depth} layers, got {actual}")

    def _update_memory(self, past: Tensor | None, x: Tensor) -> Tensor:
        inputs = (x if past is None else torch.cat((past, x), 1)).detach()
        start = 0 if self.memory_length is None else max(inputs.shape[1] - self.memory_length, 0)
        return inputs[:, start:]


def _get_past_length(past: Tensor | AttentionCache | None) -> int:
    if isinstance(past, AttentionCache):
        return past.length
    return past.shape[1] if isinstance(past, Tensor) and past.ndim == 3 else 0  # The layer rejects others.
