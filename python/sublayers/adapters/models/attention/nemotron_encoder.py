"""Nemotron's streaming encoder, without its dense chunk mask and its per-sample position table."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ....nn._bypass import is_base_tensor
from ..._matcher import get_original_forward
from .common import should_fuse_sequence
from .conformers import NEMOTRON, begin_stream, get_unsupported_implementation, has_unsupported_kwargs
from .encoder import EncoderAdapter, Proxy, Submodule, make_maskless_config
from .masks import MaskSpec, has_key_in_chunks
from .nemo_encoder import UNBOUNDED_CHUNKS

_MODELING = "transformers.models.nemotron_asr_streaming.modeling_nemotron_asr_streaming"
_ENCODER = f"{_MODELING}.NemotronAsrStreamingEncoder"
_STREAM_KWARGS = ("cache", "past_key_values", "padding_cache", "num_lookahead_tokens")


class _NemotronEncoder(EncoderAdapter):
    def bind_module(self, module: nn.Module) -> Self:
        """The decorators for `output_hidden_states` need the real module, so they are reapplied."""
        modeling, forward = sys.modules[_MODELING], inspect.unwrap(get_original_forward(module))
        cache_name = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"

        def run_encoder(module: Any, features: Any, mask: Any, cache: Any, **kwargs: Any) -> Any:
            proxy = _make_proxy(module, mask, cache, kwargs.get("num_lookahead_tokens"))
            return forward(proxy, features, mask, **{cache_name: cache}, **kwargs)

        decorated = modeling.merge_with_config_defaults(modeling.capture_outputs(run_encoder))
        return replace(super().bind_module(module), compute=functools.partial(_prepare_encoder, decorated))


def _prepare_encoder(
    run_encoder: Callable[..., Any],
    module: Any,
    input_features: Any,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    x, options = input_features, {name: kwargs[name] for name in kwargs if name not in _STREAM_KWARGS}
    if args or has_unsupported_kwargs(module, options) or not is_base_tensor(x) or x.ndim != 3:
        return NotImplemented
    cache, legacy_cache = kwargs.pop("cache", None), kwargs.pop("past_key_values", None)
    cache = legacy_cache if cache is None else cache
    if cache is not None or kwargs.get("use_cache"):
        # Streaming is profitable at any length, since the layers cache their projected tables.
        if module.training and module.dropout_positions > 0:
            return NotImplemented
    elif not should_fuse_sequence(module, x, stride=module.config.subsampling_factor):
        return NotImplemented
    return functools.partial(run_encoder, module, x, attention_mask, cache, **kwargs)


def _make_proxy(module: Any, feature_mask: Tensor | None, cache: Any, lookahead: int | None) -> Proxy:
    def encode_positions(x: Tensor, **options: Any) -> Tensor:
        return module.encode_positions(x[:1], **options).expand(x.shape[0], -1, -1)

    # A cache's first key may be at any offset in a chunk, and the mask of one step is small.
    has_past = cache is not None and (cache.is_compileable or cache.get_seq_length() > 0)
    if cache is not None and not has_past:
        begin_stream(cache)
    masks: list[Any] = []

    def call_layer(layer: Any, x: Tensor, attention_mask: Any, all_masked_rows: Any, **kwargs: Any) -> Any:
        if has_past:
            spec = MaskSpec(attn_mask=attention_mask)
            return layer(x, attention_mask=spec, all_masked_rows=all_masked_rows, **kwargs)
        if not masks:
            masks.extend(_make_masks(module, x, feature_mask, lookahead))
        return layer(x, attention_mask=masks[0], all_masked_rows=masks[1], **kwargs)

    return Proxy(
        module,
        config=module.config if has_past else make_maskless_config(module.config),
        encode_positions=encode_positions,
        layers=[functools.partial(call_layer, layer) for layer in module.layers],
    )


def _make_masks(
    module: Any, x: Tensor, feature_mask: Tensor | None, lookahead: int | None
) -> tuple[MaskSpec, Tensor]:
    """The mask, and the fully masked rows as `[B, 1, L]`."""
    left, right = module._resolve_attn_context(lookahead)
    size, length = right + 1, x.shape[1]
    left_chunks = left // size if left >= 0 else UNBOUNDED_CHUNKS
    if feature_mask is None:
        return MaskSpec(chunk=(size, left_chunks)), x.new_zeros((x.shape[0], 1, length), dtype=torch.bool)
    mask = module._get_output_attention_mask(feature_mask, target_length=length).to(x.device, torch.bool)
    return MaskSpec(mask, chunk=(size, left_chunks)), ~has_key_in_chunks(mask, size, left_chunks)[:, None]


def _get_unsupported_reason(module: Any) -> str | None:
    implementation = module.config._attn_implementation
    if implementation != "sdpa":
        return f"its attn_implementation is {implementation!r}, not 'sdpa'"
    return get_unsupported_implementation(module)


_SUBMODULES = (
    Submodule("encode_positions", f"{_ENCODER}RelPositionalEncoding"),
    Submodule("layers.*", f"{_ENCODER}Block"),
    Submodule("layers.*.self_attn", f"{_ENCODER}Attention", NEMOTRON),
)
ADAPTERS = {
    f"{_ENCODER}Attention": NEMOTRON,
    _ENCODER: _NemotronEncoder(_prepare_encoder, _get_unsupported_reason, submodules=_SUBMODULES),
}
