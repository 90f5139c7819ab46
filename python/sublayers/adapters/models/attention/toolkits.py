"""NeMo's and ESPnet's relative attention."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._matcher import get_original_forward
from ..._profitability import is_attention_unprofitable
from .adapter import AttentionAdapter
from .common import (
    call_attention,
    get_unsupported_dropout,
    is_mask,
    project_table,
    read_dropout_p,
    should_fuse,
    supports_inputs,
    supports_tensors,
    unexpand,
)
from .masks import MaskSpec

NEMO_ATTENTION = "nemo.collections.asr.parts.submodules.multi_head_attention.RelPositionMultiHeadAttention"
TRANSDUCER_ATTENTION = "espnet2.asr_transducer.encoder.modules.attention.RelPositionMultiHeadedAttention"
_ESPNET_MODULES = [
    f"{package}.nets.pytorch_backend.transformer.attention" for package in ("espnet", "espnet2.legacy")
]


def _run_nemo(
    module: Any, query: Any, key: Any, value: Any, mask: Any, pos_emb: Any, cache: Any = None
) -> Any:
    key_length = key.shape[1] + (0 if cache is None else cache.shape[1])
    op_mask, biases = mask, _get_biases(module)
    if isinstance(mask, MaskSpec):
        if not supports_inputs(query, pos_emb, key_length, biases):
            is_masked = ~mask.to_dense(query.shape[1], key_length, query.device)[:, 0]
            return get_original_forward(module)(module, query, key, value, is_masked, pos_emb, cache)
    elif not (should_fuse(module, query, pos_emb, key_length, biases) and is_mask(mask, 3, torch.bool)):
        return NotImplemented
    elif mask is not None:
        op_mask = ~unexpand(mask)[:, None]
    key, value, query, cache = module.update_cache(key=key, value=value, query=query, cache=cache)
    if torch.is_autocast_enabled():
        query, key, value = query.float(), key.float(), value.float()
    with sys.modules["nemo.utils"].avoid_float16_autocast_context():
        heads = module.forward_qkv(query, key, value)
        r = project_table(module.linear_pos, pos_emb, module.d_k)
        scale = None if module.use_pytorch_sdpa else 1 / module.s_d_k
        dropout_p = _get_toolkit_dropout_p(module, module.use_pytorch_sdpa)
        output = call_attention(*heads, r, *biases, mask=op_mask, scale=scale, dropout_p=dropout_p)
        output = module.linear_out(output)
    return output if cache is None else (output, cache)


def _run_nemo_local(
    module: Any, query: Any, key: Any, value: Any, pad_mask: Any, pos_emb: Any, cache: Any = None
) -> Any:
    left, right = module.att_context_size[:2]
    if cache is not None or pad_mask is None or not supports_tensors(query, pos_emb, _get_biases(module)):
        return NotImplemented
    batch, length = query.shape[:2]
    if (
        key.shape[1] != length
        or pos_emb.shape[1] != left + right + 1
        or (pad_mask.shape, pad_mask.dtype) != ((batch, length), torch.bool)
        or is_attention_unprofitable(module, query, batch * length * (left + right + 1))
    ):
        return NotImplemented
    if torch.is_autocast_enabled():
        query, key, value = query.float(), key.float(), value.float()
    with sys.modules["nemo.utils"].avoid_float16_autocast_context():
        heads, is_valid = module.forward_qkv(query, key, value), ~pad_mask
        table, max_distance = project_table(module.linear_pos, pos_emb, module.d_k), max(left, right)
        if left != right:  # NeMo aligns the table's two halves with the ends of a symmetric window.
            left_rows, right_rows = table.split((left, right + 1), 2)
            table = torch.cat((F.pad(left_rows, (0, 0, 0, 2 * max_distance - left - right)), right_rows), 2)
        output = call_attention(
            *heads,
            table,
            *_get_biases(module),
            mask=MaskSpec(is_valid, window=(left, right), query_mask=is_valid),
            zero_index=max_distance,
            scale=1 / module.s_d_k,
            dropout_p=read_dropout_p(module.dropout),
        )
    return module.linear_out(output)


def _run_espnet(module: Any, query: Any, key: Any, value: Any, pos_emb: Any, mask: Any) -> Any:
    key_length = key.shape[1]
    if not (should_fuse(module, query, pos_emb, key_length, _get_biases(module)) and is_mask(mask, 3)):
        return NotImplemented
    heads = module.forward_qkv(query, key, value)
    table = project_table(module.linear_pos, pos_emb, module.d_k)
    if module.zero_triu:  # Later keys get no position term.
        table = F.pad(table[:, :, :key_length], (0, 0, 0, key_length - 1))
    op_mask = _convert_espnet_mask(module, mask, query.shape[1])
    module.attn = None
    dropout_p = _get_toolkit_dropout_p(module, getattr(module, "use_sdpa", False))
    output = call_attention(*heads, table, *_get_biases(module), mask=op_mask, dropout_p=dropout_p)
    return module.linear_out(output)


def _run_legacy_espnet(module: Any, query: Any, key: Any, value: Any, pos_emb: Any, mask: Any) -> Any:
    """Its table has no rows for later keys, so its relative shift wraps around.

    The key after a query gets no position term, and the following keys get the next query's, starting at
    the table's first row. Doubling the head size fits both queries in one head.
    """
    if not (supports_tensors(query, pos_emb, _get_biases(module)) and is_mask(mask, 3)):
        return NotImplemented
    batch, length = query.shape[:2]
    has_equal_lengths = key.shape[1] == pos_emb.shape[1] == length
    if not has_equal_lengths or is_attention_unprofitable(module, query, batch * length**2):
        return NotImplemented
    q, k, v = module.forward_qkv(query, key, value)
    projected = project_table(module.linear_pos, pos_emb, module.d_k)
    table, (content_bias, position_bias) = F.pad(projected, (0, 0, 0, length - 1)), _get_biases(module)
    if not module.zero_triu:
        table = torch.cat((table, F.pad(projected, (0, 0, length + 1, 0))[:, :, :-2]), -1)
        q, k = torch.cat((q, q.roll(-1, 2)), -1), F.pad(k, (0, module.d_k))
        content_bias, position_bias = F.pad(content_bias, (0, module.d_k)), position_bias.repeat(1, 2)
    module.attn = None
    output = call_attention(
        *(q, k, v, table, content_bias, position_bias),
        mask=_convert_espnet_mask(module, mask, length),
        scale=module.d_k**-0.5,
        dropout_p=_get_toolkit_dropout_p(module, getattr(module, "use_sdpa", False)),
    )
    return module.linear_out(output)


def _convert_espnet_mask(module: Any, mask: Tensor | None, query_length: int) -> MaskSpec:
    """With `use_sdpa`, ESPnet does not zero the weights of masked keys after the softmax."""
    spec = MaskSpec(attn_mask=None if mask is None else unexpand(mask)[:, None].bool())
    return spec.add_mean_fallback(query_length) if getattr(module, "use_sdpa", False) else spec


def _run_espnet_transducer(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    pos_enc: Any,
    mask: Any,
    chunk_mask: Any = None,
    left_context: int = 0,
) -> Any:
    length, op_mask = key.shape[1], chunk_mask
    if isinstance(op_mask, MaskSpec):
        if not supports_inputs(query, pos_enc, length, _get_biases(module)):
            is_masked = ~op_mask.to_dense(length, length, query.device)[0, 0]
            return get_original_forward(module)(module, query, key, value, pos_enc, mask, is_masked)
    elif (
        not should_fuse(module, query, pos_enc, length, _get_biases(module))
        or length != query.shape[1] + left_context
        or mask is None
        or not (is_mask(mask, 2, torch.bool) and is_mask(chunk_mask, 2, torch.bool))
    ):
        return NotImplemented
    elif chunk_mask is not None:
        op_mask = ~chunk_mask[None, None]
    module.attn = None
    output = call_attention(
        *module.forward_qkv(query, key, value),
        project_table(module.linear_pos, pos_enc, module.d_k),
        *_get_biases(module),
        mask=op_mask,
        key_mask=(~mask).expand(key.shape[:2]),
        dropout_p=read_dropout_p(module.dropout),
    )
    return module.linear_out(output)


def _get_biases(module: Any) -> tuple[Tensor, Tensor]:
    return module.pos_bias_u, module.pos_bias_v


def _get_toolkit_dropout_p(module: Any, use_sdpa: bool) -> float:
    if use_sdpa:
        return float(module.dropout_rate) if module.training else 0.0
    return read_dropout_p(module.dropout)


def _get_espnet_unsupported_reason(module: Any) -> str | None:
    if not hasattr(module, "pos_bias_u"):
        return "it computes the simplified attention score"
    return get_unsupported_dropout(module)


def _get_nemo_local_unsupported_reason(module: Any) -> str | None:
    if module.global_tokens > 0:
        return "it has global tokens"
    if min(module.att_context_size[:2]) < 0 or max(module.att_context_size[:2]) == 0:
        return f"its att_context_size, {module.att_context_size}, is not a window"
    return get_unsupported_dropout(module)


NEMO = AttentionAdapter(_run_nemo, get_unsupported_dropout)
# ESPnet stores the weights in `attn`, where its forward hooks read them for plots.
ESPNET = AttentionAdapter(_run_espnet, _get_espnet_unsupported_reason, exposes_weights=lambda _: True)
LEGACY_ESPNET = replace(ESPNET, compute=_run_legacy_espnet)
ESPNET_TRANSDUCER = replace(ESPNET, compute=_run_espnet_transducer)
ADAPTERS = {
    NEMO_ATTENTION: NEMO,
    f"{NEMO_ATTENTION}Longformer": AttentionAdapter(_run_nemo_local, _get_nemo_local_unsupported_reason),
    TRANSDUCER_ATTENTION: ESPNET_TRANSDUCER,
    **{f"{name}.RelPositionMultiHeadedAttention": ESPNET for name in _ESPNET_MODULES},
    **{f"{name}.LegacyRelPositionMultiHeadedAttention": LEGACY_ESPNET for name in _ESPNET_MODULES},
}
