"""XLNet: two query streams, arbitrary masks, and a score term for tokens in the same segment."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...._runtime.compat import BASE_TENSOR_TYPES
from ....nn._bypass import has_same_device_dtype, is_base_tensor
from ..._matcher import get_original_forward
from ..._profitability import is_attention_unprofitable
from .adapter import AttentionAdapter
from .common import call_attention, can_inspect, get_unsupported_dropout, read_dropout_p
from .encoder import EncoderAdapter, Proxy, Submodule, override_kwargs
from .masks import MaskSpec, is_padding_mask

# Each segment takes one more channel of q and k. The tokenizer gives up to four: two sentences, the
# class token and padding. Eight keep the heads aligned.
_MAX_SEGMENTS = 8
# A padded token also attends to itself, which a key mask cannot express, and question answering reads its
# output. Up to this many keys a dense mask does that. Beyond, a score term does, at the cost of one matmul.
_MAX_DENSE_KEYS = 1024
_MASKED_SCORE = -(2.0**15)  # XLNet also subtracts a large number. This one fits float16.
_MASK_NAMES = ("attn_mask_h", "attn_mask_g", "seg_mat")


class _UnsupportedMaskError(Exception):
    pass


def _prepare_model(
    module: Any,
    input_ids: Any = None,
    attention_mask: Any = None,
    mems: Any = None,
    perm_mask: Any = None,
    target_mapping: Any = None,
    token_type_ids: Any = None,
    input_mask: Any = None,
    inputs_embeds: Any = None,
    use_mems: Any = None,
    output_attentions: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make padding and segments linear in size. Other masks stay dense, and are converted only once."""
    x = inputs_embeds if input_ids is None else input_ids
    if module.config.output_attentions if output_attentions is None else output_attentions:
        return NotImplemented
    if type(x) not in BASE_TENSOR_TYPES or x.ndim < 2:
        return NotImplemented
    batch, length = x.shape[:2]
    mem_len = 0 if mems is None or mems[0] is None else mems[0].shape[0]
    if is_attention_unprofitable(module, x, batch * length * (mem_len + length)):
        return NotImplemented

    masks = None
    if perm_mask is None and target_mapping is None and module.attn_type == "bi":
        masks = _make_linear_masks(attention_mask, input_mask, token_type_ids, (batch, length), mem_len)
    if masks is not None:
        attention_mask = input_mask = token_type_ids = None
        layers = [override_kwargs(layer, **masks) for layer in module.layer]
    elif torch.compiler.is_compiling():
        return NotImplemented
    else:
        layers = _share_converted_masks(module.layer, mem_len + length)
    inputs = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask
    proxy, options = Proxy(module, layer=layers), (inputs_embeds, use_mems, False, *args)
    return functools.partial(get_original_forward(module), proxy, *inputs, *options, **kwargs)


def _make_linear_masks(
    attention_mask: Any, input_mask: Any, token_types: Any, shape: tuple[int, int], mem_len: int
) -> dict[str, Any] | None:
    """The mask keywords of a layer, or None if these inputs need dense masks."""
    if attention_mask is not None and input_mask is not None:
        return None
    if not all(is_padding_mask(values, *shape) for values in (attention_mask, input_mask, token_types)):
        return None
    segments = None
    if token_types is not None:
        if not can_inspect(token_types):
            return None
        ids = torch.arange(_MAX_SEGMENTS, device=token_types.device)
        segments = F.pad(token_types, (mem_len, 0))[:, None, :, None] == ids
        if not segments.any(-1).all():
            return None
    padding = input_mask if attention_mask is None else 1.0 - attention_mask
    spec = MaskSpec() if padding is None else _make_padding_mask(padding <= 0, mem_len)
    return {"attn_mask_h": spec, "seg_mat": segments}


def _share_converted_masks(layers: Iterable[Any], key_length: int) -> list[Callable[..., Any]]:
    """Wrap `layers`, which all get the same masks. Masks that the op does not support are unchanged."""
    converted: list[dict[str, Any]] = []

    def call_layer(layer: Any, h: Tensor, g: Tensor | None, **kwargs: Any) -> Any:
        if not converted:
            inputs = (kwargs[name] for name in (*_MASK_NAMES, "r", "target_mapping"))
            masks = _convert_masks(h, g, key_length, *inputs)
            converted.append({} if masks is None else dict(zip(_MASK_NAMES, masks, strict=True)))
        return layer(h, g, **kwargs | converted[0])

    return [functools.partial(call_layer, layer) for layer in layers]


def _make_padding_mask(is_valid: Tensor, mem_len: int) -> MaskSpec:
    if can_inspect(is_valid) and is_valid.all():
        return MaskSpec()
    keys = F.pad(is_valid, (mem_len, 0), value=True)
    if torch.compiler.is_compiling() or keys.shape[1] > _MAX_DENSE_KEYS:
        return MaskSpec(keys)
    tokens = torch.arange(keys.shape[1], device=is_valid.device)
    return MaskSpec(attn_mask=keys[:, None, None] | (tokens[mem_len:, None] == tokens))


def _run_attention(
    module: Any,
    h: Any,
    g: Any,
    attn_mask_h: Any,
    attn_mask_g: Any,
    r: Any,
    seg_mat: Any,
    mems: Any = None,
    target_mapping: Any = None,
    output_attentions: Any = False,
) -> Any:
    context = torch.cat((mems, h)) if mems is not None and mems.ndim > 1 else h
    query_length, key_length = h.shape[0], context.shape[0]
    mask_h, mask_g, segments = attn_mask_h, attn_mask_g, seg_mat
    if not isinstance(attn_mask_h, MaskSpec):
        if output_attentions or not _should_fuse(module, h, r, key_length):
            return NotImplemented
        masks = _convert_masks(h, g, key_length, attn_mask_h, attn_mask_g, seg_mat, r, target_mapping)
        if masks is None:
            return NotImplemented
        mask_h, mask_g, segments = masks

    k, v = _project_heads(context, module.k), _project_heads(context, module.v)
    r = r[:, :1] if r.stride(1) == 0 and not r.requires_grad else r
    table = _project_heads(r.to(module.r.dtype), module.r)
    biases = [module.r_w_bias, module.r_r_bias]
    options = {"scale": module.scale, "zero_index": key_length, "dropout_p": read_dropout_p(module.dropout)}
    channels = [] if segments is None else [segments]
    if mask_h.key_mask is not None:
        # The last channel marks the padded keys, and `r_key` penalises it at every nonzero distance.
        channels.append(F.pad(~mask_h.key_mask[:, None, :, None], (_MAX_SEGMENTS - 1, 0)))
        penalty = _MASKED_SCORE * (torch.arange(table.shape[2], device=k.device) != key_length).to(k.dtype)
        size = k.shape[3] + len(channels) * _MAX_SEGMENTS
        mask_h, options["r_key"] = None, F.pad(penalty[None, :, None], (size - 1, 0))
    if channels:
        k = torch.cat((k, *(x.expand(-1, k.shape[1], -1, -1).to(k.dtype) for x in channels)), -1)
        table, *biases = (_pad_like(x, k) for x in (table, *biases))

    def attend_stream(q: Tensor, mask: MaskSpec | None) -> Tensor:
        if segments is not None:
            # Softmax ignores a constant, so only the excess of "same" over "different" counts.
            same, different = module.seg_embed
            excess = torch.einsum("bnid,nd->bni", q + module.r_s_bias[:, None], same - different)
            q = torch.cat((q, excess[..., None] * segments[:, :, -query_length:]), -1)
        output = call_attention(_pad_like(q, k), k, v, table, *biases, mask=mask, **options)
        return output.transpose(0, 1).unflatten(-1, (v.shape[1], -1))

    output_h = module.post_attention(h, attend_stream(_project_heads(h, module.q), mask_h))
    if g is None:
        return output_h, None
    q = _project_heads(g, module.q)
    if target_mapping is None:
        return output_h, module.post_attention(g, attend_stream(q, mask_g))
    output_g = attend_stream(torch.einsum("bnmd,mlb->bnld", q, target_mapping), mask_g)
    return output_h, module.post_attention(g, torch.einsum("lbnd,mlb->mbnd", output_g, target_mapping))


def _pad_like(x: Tensor, k: Tensor) -> Tensor:
    return x if x.shape[-1] == k.shape[-1] else F.pad(x, (0, k.shape[-1] - x.shape[-1]))


def _should_fuse(module: Any, h: Any, r: Any, key_length: int) -> bool:
    weights = (module.q, module.k, module.v, module.r, module.r_w_bias, module.r_r_bias, module.seg_embed)
    return (
        all(is_base_tensor(x) for x in (h, r, *weights))
        and has_same_device_dtype(h, weights)
        and r.shape[0] > key_length
        and not is_attention_unprofitable(module, h, h.shape[1] * h.shape[0] * key_length)
    )


def _project_heads(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("ibh,hnd->ibnd", x, weight).permute(1, 2, 0, 3)


def _convert_masks(
    h: Tensor,
    g: Tensor | None,
    key_length: int,
    masked_h: Tensor | None,
    masked_g: Tensor | None,
    seg_mat: Tensor | None,
    r: Tensor,
    target_mapping: Tensor | None,
) -> tuple[MaskSpec, MaskSpec | None, Tensor | None] | None:
    """The replacement for each of `_MASK_NAMES`, or None if the op does not support them."""
    query_length = h.shape[0]
    causal = bool(r.shape[0] < key_length + query_length)  # With attn_type="uni" it stops at distance 0.
    if g is not None and target_mapping is None and g.shape[0] != query_length:
        return None
    try:
        return (
            _convert_mask(masked_h, query_length, key_length, causal),
            None if g is None else _convert_mask(masked_g, query_length, key_length, causal),
            None if seg_mat is None else _get_segments(seg_mat),
        )
    except _UnsupportedMaskError:
        return None


def _convert_mask(masked: Tensor | None, query_length: int, key_length: int, causal: bool) -> MaskSpec:
    """Convert XLNet's mask `[Lq, Lk, B, H]`, which is 1 where a key is masked."""
    if masked is None and not causal:
        return MaskSpec()
    if masked is None or not can_inspect(masked):
        raise _UnsupportedMaskError
    masked = masked.permute(2, 3, 0, 1)
    mask = (masked == 0).contiguous()
    is_supported = (mask | (masked == 1)).all()
    if causal:
        future = mask.expand(-1, -1, query_length, key_length).triu(key_length - query_length + 1)
        is_supported &= ~future.any()
    spec = MaskSpec(causal=causal, attn_mask=mask)
    # Validation synchronises anyway, so a mask without a fully masked row skips the fallback.
    if is_supported & mask.any(-1).all():
        return spec
    if not is_supported:
        raise _UnsupportedMaskError
    return spec.add_mean_fallback(query_length)


def _get_segments(seg_mat: Tensor) -> Tensor:
    """Each key's segment, one-hot as `[B, 1, Lk, 8]`, from the `[Lq, Lk, B, 2]` of same and different.

    A segment is numbered by its first query. A key of the memory may share its segment with no query.
    """
    if not can_inspect(seg_mat):
        raise _UnsupportedMaskError
    seg_mat = seg_mat.permute(2, 0, 1, 3)
    queries = torch.arange(seg_mat.shape[1], device=seg_mat.device)
    matched, first_query = seg_mat[..., 0].max(1)
    ids = (first_query[:, -len(queries) :] == queries).cumsum(1) - 1
    key_ids = torch.where(matched == 1, ids.gather(1, first_query), -1)
    query_ids = key_ids[:, -len(queries) :]
    same = query_ids[:, :, None] == key_ids[:, None, :]
    in_range = (query_ids >= 0) & (query_ids < _MAX_SEGMENTS)
    if not ((seg_mat == torch.stack((same, ~same), -1)).all() & in_range.all()):
        raise _UnsupportedMaskError
    return key_ids[:, None, :, None] == torch.arange(_MAX_SEGMENTS, device=seg_mat.device)


_MODELING = "transformers.models.xlnet.modeling_xlnet"
_ATTENTION = f"{_MODELING}.XLNetRelativeAttention"
XLNET = AttentionAdapter(_run_attention, get_unsupported_dropout)
XLNET_MODEL = EncoderAdapter(
    _prepare_model,
    detail="padding and segments in linear memory",
    submodules=(
        Submodule("layer.*", f"{_MODELING}.XLNetLayer"),
        Submodule("layer.*.rel_attn", _ATTENTION, XLNET),
    ),
)
ADAPTERS = {_ATTENTION: XLNET, f"{_MODELING}.XLNetModel": XLNET_MODEL}
