"""The relative attention of "Transformer-XL" (Dai et al., 2019) and its relatives, in quadratic memory."""

import torch
from torch import Tensor

from ..common.band import Band, Chunk, Window
from ..common.dropout import apply_dropout


def rel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor | None,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk: Chunk | None = None,
    key_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    zero_index: int | None = None,
    dropout_p: float = 0.0,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
    bias_gate: Tensor | None = None,
    clamp: bool = False,
    query_mask: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    query_length, key_length = q.shape[2], k.shape[2]
    positions = torch.arange(key_length - query_length, key_length, device=q.device)[:, None]
    keys = torch.arange(key_length, device=q.device)

    mask = Band.from_options(causal, window, chunk).make_mask(positions, keys)
    if attn_mask is not None:
        mask = mask & attn_mask
    if query_mask is not None:
        mask = mask & query_mask[:, None, :, None]
    if key_mask is not None:
        mask = mask & key_mask[:, None, None, :]
        k, v = (torch.where(key_mask[:, None, :, None], x, 0) for x in (k, v))
    has_keys = mask.any(-1, keepdim=True)
    q = torch.where(has_keys, q, 0)

    # Without `clamp`, only masked distances are outside the tables.
    rows = (key_length - 1 if zero_index is None else zero_index) - (positions - keys)
    scores = add_bias(q, content_bias) @ k.transpose(-2, -1)  # ONNX has no `mT`
    if r is not None:
        qr = add_bias(q, position_bias) @ r.transpose(-2, -1)
        scores = scores + qr.gather(-1, rows.clamp(0, r.shape[-2] - 1).expand_as(scores))
    if r_key is not None:
        rk = r_key @ k.transpose(-2, -1)
        scores = scores + rk.gather(-2, rows.clamp(0, r_key.shape[-2] - 1).expand_as(scores))
    scores = (q.shape[-1] ** -0.5 if scale is None else scale) * scores
    if distance_bias is not None:
        bias = distance_bias[:, rows.clamp(0, distance_bias.shape[1] - 1)]
        scores = scores + (
            bias if bias_gate is None else torch.where(has_keys, bias_gate[..., None], 0) * bias
        )

    weights = scores.masked_fill(~mask & has_keys, -torch.inf).softmax(-1).masked_fill(~mask, 0)
    return apply_dropout(weights.to(v.dtype), dropout_p, seed) @ v


def rel_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor | None,
    cu_seqlens: Tensor,
    max_seqlen: int,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk: Chunk | None = None,
    zero_index: int | None = None,
    dropout_p: float = 0.0,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
    bias_gate: Tensor | None = None,
    clamp: bool = False,
    seed: Tensor | None = None,
) -> Tensor:
    """One long sample, in which a token attends only to its own sequence."""
    tokens = torch.arange(q.shape[0], device=q.device)[:, None]
    is_member = (cu_seqlens[:-1] <= tokens) & (tokens < cu_seqlens[1:])  # [T, B]
    starts, is_valid = (is_member * cu_seqlens[:-1]).sum(1), is_member.any(1)[None]
    positions = tokens[:, 0] - starts
    output = rel_attention(
        *(q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]),
        *(r, content_bias, position_bias),
        scale=scale,
        key_mask=is_valid,
        attn_mask=(starts[:, None] == starts)
        & Band.from_options(causal, window, chunk).make_mask(positions[:, None], positions),
        zero_index=max_seqlen - 1 if zero_index is None else zero_index,
        dropout_p=dropout_p,
        r_key=r_key,
        distance_bias=distance_bias,
        bias_gate=None if bias_gate is None else bias_gate.transpose(0, 1)[None],
        clamp=clamp,
        query_mask=is_valid,
        seed=seed,
    )
    return output[0].transpose(0, 1)


def add_bias(q: Tensor, bias: Tensor | None) -> Tensor:
    return q if bias is None else q + bias[:, None, :]
