"""The named models, at their papers' sizes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..nn import _options
from ._gmlp import ImageGMLP, TextGMLP
from ._mixer import Mixer
from ._sandwich import Sandwich
from ._transformer_xl import TransformerXL

_mixer_s = partial(Mixer, depth=8, width=512)
_mixer_b = partial(Mixer, depth=12, width=768, drop_path_p=0.1)
_mixer_l = partial(Mixer, depth=24, width=1024, drop_path_p=0.1)
_txl_bytes = partial(TransformerXL, vocab_size=256, heads=8)
_txl_words = partial(TransformerXL, vocab_size=267_735, cutoffs=(20_000, 40_000, 200_000))

_MODELS: dict[str, Callable[..., nn.Module]] = {
    "mixer_s32": partial(_mixer_s, patch_size=32),
    "mixer_s16": partial(_mixer_s, patch_size=16),
    "mixer_b32": partial(_mixer_b, patch_size=32),
    "mixer_b16": partial(_mixer_b, patch_size=16),
    "mixer_l32": partial(_mixer_l, patch_size=32),
    "mixer_l16": partial(_mixer_l, patch_size=16),
    "mixer_h14": partial(Mixer, depth=32, width=1280, patch_size=14),
    "gmlp_ti16": partial(ImageGMLP, width=128),
    "gmlp_s16": partial(ImageGMLP, width=256, drop_path_p=0.05),
    "gmlp_b16": partial(ImageGMLP, width=512, drop_path_p=0.2),
    "gmlp_base": partial(TextGMLP, depth=48, width=512, hidden=3072),
    "gmlp_large": partial(TextGMLP, depth=96, width=768, hidden=3072),
    "gmlp_xlarge": partial(TextGMLP, depth=144, width=1024, hidden=4096),
    "amlp_base": partial(TextGMLP, depth=36, width=512, hidden=3072, attention_size=64),
    "amlp_large": partial(TextGMLP, depth=72, width=768, hidden=3072, attention_size=128),
    "txl_enwik8_base": partial(_txl_bytes, depth=12, width=512, hidden=2048, memory_length=512),
    "txl_enwik8_large": partial(
        _txl_bytes,
        depth=24,
        width=1024,
        hidden=3072,
        memory_length=768,
        dropout_p=0.15,
        attention_dropout_p=0.15,
    ),
    "txl_wt103_base": partial(_txl_words, depth=16, width=410, heads=10, hidden=2100, memory_length=150),
    "txl_wt103_large": partial(
        _txl_words,
        depth=18,
        width=1024,
        heads=16,
        hidden=4096,
        div_val=4,
        memory_length=384,
        dropout_p=0.2,
        attention_dropout_p=0.2,
        init_std=0.005,
    ),
    "sandwich": Sandwich,
}


def names() -> list[str]:
    """The model names that `create` accepts."""
    return list(_MODELS)


def create(
    name: str,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    **overrides: Any,
) -> nn.Module:
    """Create a newly initialised model, with any of its options overridden.

    **Images.** `model(images)` maps `[batch, channels, image_size, image_size]` to logits. The weights start
    LeCun-normal, the head at zero, and each spatial gate as the identity on its first half.

    ====================  =====  =====  ===========  ==============
    name                  depth  width  drop_path_p  Parameters
    ====================  =====  =====  ===========  ==============
    mixer_s32, mixer_s16  8      512    0            19.1M, 18.5M
    mixer_b32, mixer_b16  12     768    0.1          60.3M, 59.9M
    mixer_l32, mixer_l16  24     1024   0.1          206.9M, 208.2M
    mixer_h14             32     1280   0            432.4M
    gmlp_ti16             30     128    0            5.9M
    gmlp_s16              30     256    0.05         19.4M
    gmlp_b16              30     512    0.2          73.1M
    ====================  =====  =====  ===========  ==============

    - `patch_size` is the number in the name. The other defaults are `image_size=224`, `channels=3` and
      `classes=1000`.
    - `hidden`, the channel MLP's width, is `4 * width`, and `6 * width` in gMLP.
    - Mixer has `token_hidden=width // 2` and `activation="gelu"`. Google's code uses "gelu_tanh".
    - `drop_path_p` is the last block's stochastic depth, which rises from zero in the first.

    **gMLP and aMLP for text.** `model(tokens, token_mask=None)` maps `[batch, length]` to
    `[batch, length, vocab_size]` logits, with tied embeddings. A token where `token_mask` is False may hold
    any id. Pad on the right, since the gate has a bias per position.

    ===========  =====  =====  ======  ==============  ==========
    name         depth  width  hidden  attention_size  Parameters
    ===========  =====  =====  ======  ==============  ==========
    gmlp_base    48     512    3072    None            130.1M
    gmlp_large   96     768    3072    None            365.3M
    gmlp_xlarge  144    1024   4096    None            940.6M
    amlp_base    36     512    3072    64              108.8M
    amlp_large   72     768    3072    128             315.7M
    ===========  =====  =====  ======  ==============  ==========

    - The defaults are `vocab_size=32000`, `max_length=512` and `drop_path_p=0`.
    - `toeplitz=False` gives each gate a dense matrix, which needs inputs of `max_length` unless it is causal.
    - `causal=True` predicts next tokens instead of masked ones.

    **Transformer-XL.** `model(tokens, memory=None, *, targets=None, token_mask=None)` returns the
    log-probabilities, `[batch, length, vocab_size]`, or with `targets` each token's loss, and then the next
    memory. The memory is a list with each layer's detached inputs or, for a text that starts in eval mode
    under `torch.no_grad()`, its `AttentionCache`. After a call with `token_mask`, their mask follows as one
    more entry. All layers share one content bias and one position bias.

    ================  =====  =====  =====  ======  =============  ==========  ==================
    name              depth  width  heads  hidden  memory_length  Parameters  Paper's evaluation
    ================  =====  =====  =====  ======  =============  ==========  ==================
    txl_enwik8_base   12     512    8      2048    512            41.1M       2100, 820
    txl_enwik8_large  24     1024   8      3072    768            277.3M      3800, 1000
    txl_wt103_base    16     410    10     2100    150            151.1M      640, 400
    txl_wt103_large   18     1024   16     4096    384            285.2M      1600, 1000
    ================  =====  =====  =====  ======  =============  ==========  ==================

    - The last column gives `memory_length` and `clamp_len`. The last model has the released model's size; the
      paper gives 257M.
    - `memory_length=None` keeps all tokens. With `same_length=True`, every token attends to the last
      `memory_length`, including itself. Distances beyond `clamp_len` share its embedding. `model.set_memory`
      changes these three, and an omitted one keeps its value.
    - `vocab_size` is 256, or 267,735 for WikiText. There `cutoffs=(20000, 40000, 200000)` starts the clusters
      of the adaptive softmax, so number the tokens by descending frequency. Each cluster's embeddings are
      `div_val` times narrower than the previous one's: 4 in `txl_wt103_large`, else 1.
    - `dropout_p` is 0.1 and `attention_dropout_p` is 0. Both are 0.15 in `txl_enwik8_large`, and 0.2 in
      `txl_wt103_large`. `init_std` is 0.005 in the latter, else 0.02.
    - `model.generate(prompt, new_tokens, temperature=1.0, top_k=None)` samples a continuation.

    **Sandwich.** "sandwich" is a causal, pre-norm Transformer of 147.3M parameters, and `model(tokens)` gives
    next-token logits. It has tied embeddings and relative attention, so it is neither paper's exact baseline.

    - `help(Sandwich.forward)` describes `token_mask`, `targets` and `cache`. `generate` is as above.
    - `order` is a string of "s" (self-attention) and "f" (feed-forward); `sandwich_order(16, 6)` by default.
    - `feed_forward` is "relu" (the default), "gelu" or "swish", or with a gate "glu", "bilinear", "reglu",
      "geglu" or "swiglu". A gated one uses two thirds of `hidden`, for the same parameter count.
    - The sizes are `width=768`, `heads=12`, `hidden=3072` and `vocab_size=32000`.
    - `dropout_p=0.3` applies to the embeddings and each sublayer's output, and `inner_dropout_p=0.1` to the
      attention weights and hidden layers.

    Token ids are range-checked on the CPU only. On a GPU, an invalid one fails in PyTorch's indexing.

    Args:
        name: One of `names()`.
        device: After `device="meta"`, call `to_empty` and then `reset_parameters`.
        dtype: The parameters' dtype.
        **overrides: Any of the options above.

    Returns:
        The model, whose layers are in `model.blocks`.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: `name` is unknown, or an option's value is invalid.
    """
    if not isinstance(name, str) or name not in _MODELS:
        raise ValueError(f"name must be one of {', '.join(_MODELS)}, got {name!r}")
    parameters = inspect.signature(_MODELS[name]).parameters
    if unknown := [option for option in overrides if option not in parameters]:
        raise TypeError(f"the options of {name} are {', '.join(parameters)}, got {', '.join(unknown)}")
    _options.check_float_dtype(dtype)
    with torch.get_default_device() if device is None else torch.device(device):
        return _MODELS[name](**overrides).to(dtype=dtype)
