"""SpeechBrain's RelPosMHAXL.

It returns its attention weights by default. SpeechBrain's encoders collect them, and their callers discard
them. So a call that omits `return_attn_weights` gets the weights as a lazy tensor.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._ops.common.dropout import Dropout, apply_dropout
from ...._ops.rel_attention.reference import add_bias
from ...._runtime import compat
from ...._runtime.args import draw_seed
from .adapter import AttentionAdapter
from .common import (
    call_attention,
    convert_additive_mask,
    get_unsupported_dropout,
    is_mask,
    project_table,
    read_dropout_p,
    should_fuse,
)
from .lazy_tensor import make_lazy_tensor


def _run_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    pos_embs: Any,
    key_padding_mask: Any = None,
    attn_mask: Any = None,
    return_attn_weights: Any = ...,
) -> Any:
    is_lazy = return_attn_weights is ...
    # A compiled graph cannot return a lazy tensor.
    if (torch.compiler.is_compiling() or not compat.CAN_DEFER) if is_lazy else return_attn_weights:
        return NotImplemented
    (batch, query_length), key_length, num_heads = query.shape[:2], key.shape[1], module.num_heads
    if (
        not should_fuse(module, query, pos_embs, key_length, (module.pos_bias_u, module.pos_bias_v))
        or pos_embs.shape[0] != 1
        or not is_mask(key_padding_mask, 2, torch.bool)
    ):
        return NotImplemented
    dropout_p = read_dropout_p(module.dropout_att)
    if is_lazy and dropout_p > 0 and query.is_cuda and torch.cuda.is_current_stream_capturing():
        return NotImplemented  # `_peek_seed` cannot restore the generator during CUDA graph capture.
    mask = None
    key_mask = None if key_padding_mask is None else ~key_padding_mask.view(batch, key_length)
    if attn_mask is not None:
        attn_mask = attn_mask.view(-1, 1 if attn_mask.ndim == 2 else num_heads, query_length, key_length)
        is_boolean = attn_mask.dtype == torch.bool
        mask = ~attn_mask if is_boolean else convert_additive_mask(attn_mask, -torch.inf, key_mask)
        if mask is None:
            return NotImplemented

    q, k, v = _project_qkv(module, query, key, value)
    r = project_table(module.linear_pos, pos_embs, module.head_dim)
    # Stored as [D, H], and viewed rather than transposed. `mask_pos_future` clears only columns that
    # the shift then crops.
    biases = [bias.view(num_heads, -1) for bias in (module.pos_bias_u, module.pos_bias_v)]
    options = {"scale": module.scale, "dropout_p": dropout_p}
    seed = _peek_seed(dropout_p, q.device) if is_lazy and dropout_p > 0 else None
    output = module.out_proj(call_attention(q, k, v, r, *biases, mask=mask, key_mask=key_mask, **options))
    if not is_lazy:
        return output

    # Copies, since an optimiser may step before the weights are read.
    operands = q, k, r, *(bias.to(q.dtype, copy=True) for bias in biases)
    weights = functools.partial(_compute_weights, module, mask, key_mask, Dropout(dropout_p, seed))
    return output, make_lazy_tensor(weights, operands, (batch, num_heads, query_length, key_length))


def _peek_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """The seed that the next call of the op will draw."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        return draw_seed(dropout_p, device)


def _project_qkv(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    shape = (module.num_heads, -1)
    # Equal inputs read the weight's rows head by head; others read it in thirds.
    if (query is key or torch.equal(query, key)) and (key is value or torch.equal(key, value)):
        q, k, v = F.linear(query, module.in_proj_weight).unflatten(-1, shape).chunk(3, -1)
    else:
        pairs = zip((query, key, value), module.in_proj_weight.chunk(3), strict=True)
        q, k, v = (F.linear(x, weight).unflatten(-1, shape) for x, weight in pairs)
    if module.vbias is not None:
        v = v + module.value_bias_weight.view(shape)
    return [x.transpose(1, 2) for x in (q, k, v)]


def _compute_weights(
    module: Any, mask: Tensor | None, key_mask: Tensor | None, dropout: Dropout, *operands: Tensor
) -> Tensor:
    """The weights that the op applied to the values, with its dropout mask."""
    q, k, r, *biases = operands
    content_q, position_q = (module.scale * add_bias(q, bias) for bias in biases)
    scores = content_q @ k.mT + module.rel_shift(position_q @ r.mT)
    is_masked = torch.zeros((), dtype=torch.bool, device=q.device)
    if mask is not None:
        is_masked = is_masked | ~mask
    if key_mask is not None:
        is_masked = is_masked | ~key_mask[:, None, None]
    weights = scores.masked_fill(is_masked, -torch.inf).softmax(-1, dtype=torch.float32)
    return apply_dropout(weights.masked_fill(is_masked, 0), *dropout)


def _get_unsupported_reason(module: Any) -> str | None:
    if not module._qkv_same_embed_dim:
        return "its vdim differs from its embed_dim"
    return get_unsupported_dropout(module, "dropout_att")


# A hook may ask for the gradient of the weights, and the output does not depend on the lazy ones.
SPEECHBRAIN = AttentionAdapter(_run_attention, _get_unsupported_reason, exposes_weights=lambda _: True)
ADAPTERS = {"speechbrain.nnet.attention.RelPosMHAXL": SPEECHBRAIN}
