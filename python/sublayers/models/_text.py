"""What the language models share: checks of token ids, padding masks and sampling."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import checks, compat
from ..nn import _options

IGNORE_INDEX = -100  # as in `F.cross_entropy`


def check_tokens(name: str, tokens: Tensor, vocab_size: int, token_mask: Tensor | None = None) -> Tensor:
    """Return `tokens` with masked ones zeroed."""
    _check_id_tensor(name, tokens)
    checks.check_mask("token_mask", token_mask, name, tokens)
    checks.check_shape("token_mask", token_mask, tokens.shape, "[batch, length]")
    if token_mask is not None:
        tokens = torch.where(token_mask, tokens, 0)
    _check_id_range(f"{name} must be", tokens, vocab_size)
    return tokens


def check_targets(
    targets: Tensor, tokens: Tensor, vocab_size: int, token_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `targets` with ignored ones zeroed, and the mask of those that have a loss."""
    _check_id_tensor("targets", targets)
    checks.check_shape("targets", targets, tokens.shape, "[batch, length]")
    loss_mask = targets != IGNORE_INDEX
    checks.check_mask("targets", loss_mask, "tokens", tokens)  # for its device
    if token_mask is not None:
        loss_mask = loss_mask & token_mask
    targets = torch.where(loss_mask, targets, 0)
    _check_id_range(f"targets must be {IGNORE_INDEX} or", targets, vocab_size)
    return targets, loss_mask


def make_key_mask(
    past_mask: Tensor | None, past_length: int, token_mask: Tensor | None, tokens: Tensor
) -> Tensor | None:
    """The mask of `past_length` earlier tokens followed by `tokens`. None stands for a mask of all True."""
    if past_mask is None and token_mask is None:
        return None
    past_shape = tokens.shape[0], past_length
    checks.check_mask("the mask of the earlier tokens", past_mask, "tokens", tokens)
    checks.check_shape("the mask of the earlier tokens", past_mask, past_shape, "[batch, earlier length]")
    if past_mask is None:
        past_mask = tokens.new_ones(past_shape, dtype=torch.bool)
    if token_mask is None:
        token_mask = torch.ones_like(tokens, dtype=torch.bool)
    return torch.cat((past_mask, token_mask), 1)


def generate_tokens(
    predict_next: Callable[[Tensor, Tensor | None], Tensor],  # (tokens, token_mask) -> [batch, vocab_size]
    vocab_size: int,
    prompt: Tensor,
    new_tokens: int,
    token_mask: Tensor | None,
    temperature: float,
    top_k: int | None,
    generator: torch.Generator | None,
) -> Tensor:
    """Sample from the logits of `predict_next`, which gets the prompt and then each new token once."""
    tokens = check_tokens("prompt", prompt, vocab_size, token_mask)
    if tokens.shape[1] == 0:
        raise ValueError(f"prompt must have at least one token, got the shape {list(prompt.shape)}")
    if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be a finite number, zero or more, got {temperature!r}")
    top_k = vocab_size if top_k is None else min(_options.check_size("top_k", top_k), vocab_size)
    generated = prompt.new_empty(prompt.shape[0], _options.check_size("new_tokens", new_tokens, min_value=0))
    if token_mask is not None:
        # Move the padding to the left, where it changes no distance between two tokens.
        token_mask, order = token_mask.sort(dim=1, stable=True)
        tokens = tokens.gather(1, order)
        if empty_rows := (~token_mask[:, -1]).nonzero()[:, 0].tolist():
            raise ValueError(
                f"token_mask must keep a token of each prompt, got none in the rows {empty_rows}"
            )
    for position in range(new_tokens):
        scores, candidates = predict_next(tokens, token_mask).topk(top_k if temperature else 1, sorted=False)
        weights = ((scores - scores.amax(1, keepdim=True)) / (temperature or 1)).exp()
        tokens, token_mask = candidates.gather(1, weights.multinomial(1, generator=generator)), None
        generated[:, position] = tokens[:, 0]
    return generated


def _check_id_tensor(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        actual = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be a tensor of torch.int64 or int32, got {actual}")
    checks.check_ndim(name, ids, "[batch, length]", min_ndim=2, max_ndim=2)


def _check_id_range(message_start: str, ids: Tensor, vocab_size: int) -> None:
    """Only on a CPU, since it would synchronise a GPU."""
    if ids.is_cpu and not (torch.compiler.is_compiling() or compat.is_transforming()):
        out_of_range = ids[(ids < 0) | (ids >= vocab_size)]
        if out_of_range.numel():
            raise ValueError(f"{message_start} from 0 to {vocab_size - 1}, got {out_of_range[0].item()}")
