"""Wav2Vec2-Conformer, w2v-BERT and both SeamlessM4Ts, with Transformer-XL's positions or with Shaw's."""

import functools
from typing import Any

import torch
from torch import Tensor

from ....nn._bypass import is_base_tensor
from ..._matcher import get_original_forward
from .adapter import PADDING_ONLY, AttentionAdapter
from .common import (
    call_attention,
    convert_dense_mask,
    is_mask,
    project_table,
    should_fuse_sequence,
    split_heads,
    supports_inputs,
)
from .conformers import get_unsupported_implementation, has_unsupported_kwargs, is_eager
from .encoder import EncoderAdapter, Proxy, Submodule, make_maskless_config, override_kwargs
from .masks import MaskSpec, to_bool_mask


def _prepare_encoder(module: Any, hidden_states: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
    x, config = hidden_states, module.config
    if has_unsupported_kwargs(module, kwargs) or not should_fuse_sequence(module, x, attention_mask):
        return NotImplemented
    spec = MaskSpec(to_bool_mask(attention_mask, x), chunk=_get_chunk(module)).add_mean_fallback(x.shape[1])
    proxy = Proxy(
        module,
        config=make_maskless_config(config),
        layers=[override_kwargs(layer, attention_mask=spec) for layer in module.layers],
        _apply_chunk_attention=lambda *_: None,
    )
    return functools.partial(get_original_forward(module), proxy, x, attention_mask, **kwargs)


def _get_chunk(encoder: Any) -> tuple[int, int | None] | None:
    """The chunk size and number of left chunks of SeamlessM4T v2, or None for other models."""
    config = encoder.config
    if not hasattr(encoder, "_apply_chunk_attention") or config.speech_encoder_chunk_size is None:
        return None
    left = config.speech_encoder_left_chunk_num
    return config.speech_encoder_chunk_size, None if left < 0 else left


def _run_attention(
    module: Any,
    hidden_states: Any,
    attention_mask: Any = None,
    relative_position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    x, mask, table, size = hidden_states, attention_mask, relative_position_embeddings, module.head_size
    biases = (module.pos_bias_u, module.pos_bias_v) if module.position_embeddings_type == "relative" else ()
    is_valid = supports_inputs(x, table, x.shape[1], biases) if biases else is_base_tensor(x) and x.ndim == 3
    if isinstance(mask, MaskSpec):
        if not is_valid:
            options = {"relative_position_embeddings": table} if biases else {}
            mask = _build_dense_mask(module, mask, x)
            return get_original_forward(module)(module, x, mask, **options, **kwargs)
    elif (
        not (is_valid and is_mask(mask, 4))
        or has_unsupported_kwargs(module, kwargs)
        or not should_fuse_sequence(module, x)
        or (mask is not None and (mask := convert_dense_mask(mask, x, is_eager=is_eager(module))) is None)
    ):
        return NotImplemented

    q, k, v = (split_heads(f(x), size) for f in (module.linear_q, module.linear_k, module.linear_v))
    options = {"scale": module.scaling, "dropout_p": float(module.dropout.p) if module.training else 0.0}
    if biases:
        r = project_table(module.linear_pos, table, size)
    else:
        left, right = module.left_max_position_embeddings, module.right_max_position_embeddings
        r = module.distance_embedding(torch.arange(left + right + 1, device=x.device))[None].to(q.dtype)
        options |= {"clamp": True, "zero_index": left}
    return module.linear_out(call_attention(q, k, v, r, *biases, mask=mask, **options)), None


def _build_dense_mask(module: Any, spec: MaskSpec, x: Tensor) -> Tensor:
    """The mask that the module's original forward takes for `spec`."""
    bool_mask = spec.to_dense(x.shape[1], x.shape[1], x.device)
    if module.config._attn_implementation == "sdpa":
        return bool_mask
    return torch.where(bool_mask, x.new_zeros(()), torch.finfo(x.dtype).min)


def _get_encoder_unsupported_reason(module: Any) -> str | None:
    if _get_chunk(module) is not None and module.config._attn_implementation != "sdpa":
        return "only the 'sdpa' implementation reads its boolean chunk mask as a mask"
    return get_unsupported_implementation(module)


def _make_adapters(model: str, name: str, *kinds: str) -> dict[str, AttentionAdapter]:
    """For the classes that start with `name`, which implement these values of `position_embeddings_type`."""
    prefix = f"transformers.models.{model}.modeling_{model}.{name}"

    def get_unsupported_reason(module: Any) -> str | None:
        if module.position_embeddings_type not in kinds:
            expected = " or ".join(map(repr, kinds))
            return f"its position_embeddings_type is {module.position_embeddings_type!r}, not {expected}"
        return "it is causal" if module.is_causal else get_unsupported_implementation(module)

    adapter = AttentionAdapter(
        _run_attention,
        get_unsupported_reason,
        exposes_weights=is_eager,
        altered_children=("distance_embedding",),
    )
    specs = (
        Submodule("layers.*", f"{prefix}EncoderLayer"),
        Submodule("layers.*.self_attn", f"{prefix}SelfAttention", adapter),
    )
    encoder = EncoderAdapter(
        _prepare_encoder, _get_encoder_unsupported_reason, PADDING_ONLY, submodules=specs
    )
    return {f"{prefix}SelfAttention": adapter, f"{prefix}Encoder": encoder}


ADAPTERS = {
    **_make_adapters("wav2vec2_conformer", "Wav2Vec2Conformer", "relative"),
    **_make_adapters("wav2vec2_bert", "Wav2Vec2Bert", "relative", "relative_key"),
    **_make_adapters("seamless_m4t", "SeamlessM4TConformer", "relative"),
    **_make_adapters("seamless_m4t_v2", "SeamlessM4Tv2Conformer", "relative_key"),
}
