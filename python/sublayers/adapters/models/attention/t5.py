"""T5, mT5, UMT5 and Switch Transformers: a bias for each bucket of distances, in both stacks."""

import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...._runtime.compat import BASE_TENSOR_TYPES
from ..._matcher import get_original_forward
from ..._profitability import is_attention_unprofitable
from .adapter import AttentionAdapter, LayerAdapter
from .common import call_attention, is_short, make_mask_spec, merge_heads, split_heads, upcast_table
from .conformers import get_unsupported_implementation, has_unsupported_kwargs
from .encoder import EncoderAdapter, PackableCall, Submodule
from .masks import MASK_KWARG, MaskSpec
from .packing import Packing

_CROSS_MASK_KWARG = f"{MASK_KWARG}_cross"
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed the argument.


def _prepare_stack(
    module: Any,
    input_ids: Any = None,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    inputs_embeds: Any = None,
    *args: Any,
    **kwargs: Any,
) -> PackableCall:
    x, ndim = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    options = {name: value for name, value in kwargs.items() if name not in _CACHE_NAMES}
    is_supported = (
        (input_ids is None or inputs_embeds is None)
        and type(x) in BASE_TENSOR_TYPES
        and x.ndim == ndim
        and not has_unsupported_kwargs(module, options)
    )

    def prepare_padded() -> Any:
        source, cache = encoder_hidden_states, args[0] if args else _get_cache(kwargs)
        masks = _make_mask_specs(module, x, attention_mask, source, encoder_attention_mask, cache)
        if masks is None:
            return NotImplemented
        return functools.partial(_run_stack, module, input_ids, source, inputs_embeds, args, kwargs | masks)

    def run_packed(packing: Packing) -> Any:
        packed = packing.pack(inputs_embeds if input_ids is None else module.embed_tokens(input_ids))
        options = kwargs | {MASK_KWARG: MaskSpec(packing=packing), "return_dict": True}
        return_dict = kwargs.get("return_dict", module.config.return_dict) is not False
        return packing.unpack_output(_run_stack(module, None, None, packed, args, options), return_dict)

    return PackableCall(x, attention_mask, is_supported, prepare_padded, run_packed)


def _make_mask_specs(module: Any, x: Tensor, mask: Any, source: Any, source_mask: Any, cache: Any) -> Any:
    """The keywords that carry the masks to the layers, or None if the original forward should run."""
    batch, length = x.shape[:2]
    past_length = _get_past_length(cache) if module.is_decoder else 0
    has_cross = module.is_decoder and source is not None
    if past_length is None or (has_cross and type(source) not in BASE_TENSOR_TYPES):
        return None
    key_length = past_length + length + (source.shape[1] if has_cross else 0)
    if is_short(x, key_length) or is_attention_unprofitable(module, x, batch * length * key_length):
        return None

    num_heads, causal = module.config.num_heads, module.is_decoder
    masks = {MASK_KWARG: make_mask_spec(module, mask, x, num_heads, past_length + length, causal=causal)}
    if has_cross:
        masks[_CROSS_MASK_KWARG] = make_mask_spec(module, source_mask, x, num_heads, source.shape[1])
    return None if any(spec is None for spec in masks.values()) else masks


def _prepare_switch_stack(
    module: Any, input_ids: Any = None, attention_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Its encoder computes `(1 - attention_mask) * finfo.min` itself, which requires a padding mask."""
    if not module.is_decoder and isinstance(attention_mask, Tensor):
        if attention_mask.ndim != 2:
            return NotImplemented
        attention_mask = attention_mask == 1
    return _prepare_stack(module, input_ids, attention_mask, *args, **kwargs)


def _run_stack(module: Any, input_ids: Any, source: Any, inputs_embeds: Any, args: Any, kwargs: Any) -> Any:
    """The original forward without its masks. transformers treats a 4D mask as already built."""
    dummy_mask = (inputs_embeds if input_ids is None else input_ids).new_empty((0, 0, 0, 0))
    inputs = input_ids, dummy_mask, source, dummy_mask, inputs_embeds
    return get_original_forward(module)(module, *inputs, *args, **kwargs)


def _get_cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache") if kwargs.get("cache") is not None else kwargs.get("past_key_values")


def _get_past_length(cache: Any) -> int | None:
    """None for a cache that does not hold exactly the previous tokens, such as a static one."""
    if cache is None:
        return 0
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is not sys.modules["transformers.cache_utils"].DynamicCache or any(cache.is_sliding):
        return None
    return cache.get_seq_length()


def _run_t5(module: Any, hidden_states: Any, *_: Any, **kwargs: Any) -> Any:
    # The first block passes its table to the others, as the original does with its dense bias.
    source, table = kwargs.get("key_value_states"), kwargs["position_bias"]
    if table is None and module.has_relative_attention_bias:
        table = _make_table(module)
    return _run_layer(module, hidden_states, source, table, kwargs), table, None


def _run_umt5(module: Any, hidden_states: Any, *_: Any, **kwargs: Any) -> Any:
    table = _make_table(module) if module.has_relative_attention_bias else None
    return _run_layer(module, hidden_states, kwargs.get("encoder_hidden_states"), table, kwargs), None


def _make_table(module: Any) -> Tensor:
    """`[H, R]`: the bias row of one query, up to the maximum distance on each side that it attends to."""
    max_distance = module.relative_attention_max_distance
    num_rows = max_distance + 1 if module.is_decoder else 2 * max_distance + 1
    return upcast_table(module.compute_bias(1, num_rows, past_seen_tokens=max_distance)[0, :, 0]).contiguous()


def _run_layer(module: Any, x: Tensor, source: Any, table: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    q = split_heads(module.q(x), module.key_value_proj_dim)
    k, v = _get_kv(module, x, source, _get_cache(kwargs))
    spec = kwargs[MASK_KWARG if source is None else _CROSS_MASK_KWARG]
    options = {"scale": module.scaling, "dropout_p": float(module.dropout) if module.training else 0.0}
    if table is not None:
        options |= {"distance_bias": table.to(q.device), "clamp": True}
        options["zero_index"] = (table.shape[1] - 1) // (1 if module.is_decoder else 2)
    elif source is not None and spec.attn_mask is None and (q.is_cuda or not options["dropout_p"]):
        # No position term, so SDPA runs in linear memory, except with dropout on a CPU.
        key_mask = None if spec.key_mask is None else spec.key_mask[:, None, None]
        output = F.scaled_dot_product_attention(q, k, v, key_mask, **options)
        return module.o(merge_heads(output, v, spec.has_key, options["dropout_p"]))
    k, v = (heads.expand(q.shape[0], -1, -1, -1) for heads in (k, v))
    return module.o(call_attention(q, k, v, None, mask=spec, **options))


def _get_kv(module: Any, x: Tensor, source: Tensor | None, cache: Any) -> tuple[Tensor, Tensor]:
    index, is_updated = module.layer_idx, None
    if hasattr(cache, "cross_attention_cache"):
        is_updated = None if source is None else cache.is_updated
        cache = cache.self_attention_cache if source is None else cache.cross_attention_cache
    if is_updated is not None and is_updated.get(index):
        return cache.layers[index].keys, cache.layers[index].values
    tokens = x if source is None else source
    k, v = (split_heads(f(tokens), module.key_value_proj_dim) for f in (module.k, module.v))
    if is_updated is not None:
        is_updated[index] = True
    return (k, v) if cache is None else cache.update(k, v, index)


def _get_unsupported_reason(module: Any) -> str | None:
    num_exact = module.relative_attention_num_buckets // (2 if module.is_decoder else 4)
    if module.relative_attention_max_distance <= num_exact:
        return "its relative_attention_max_distance leaves no distance for the coarse buckets"
    is_noncausal_decoder = module.is_decoder and module.has_relative_attention_bias and not module.is_causal
    if is_noncausal_decoder and module.config._attn_implementation == "sdpa":  # UMT5's, in early releases.
        return "under 'sdpa' it is causal only on padded batches"
    return get_unsupported_implementation(module)


def _get_stack_unsupported_reason(module: Any) -> str | None:
    if getattr(module.config, "is_causal", None) is not None:
        return "its config sets is_causal"
    return get_unsupported_implementation(module)


T5 = LayerAdapter(_run_t5, _get_unsupported_reason, altered_children=("relative_attention_bias",))
UMT5 = replace(T5, compute=_run_umt5)


def _get_submodules(prefix: str, attention: AttentionAdapter, module: Any) -> Iterator[Submodule]:
    yield Submodule("block.*", f"{prefix}Block")
    yield Submodule("block.*.layer.0", f"{prefix}LayerSelfAttention")
    yield Submodule("block.*.layer.0.SelfAttention", f"{prefix}Attention", attention)
    if module.is_decoder:
        yield Submodule("block.*.layer.1", f"{prefix}LayerCrossAttention")
        yield Submodule("block.*.layer.1.EncDecAttention", f"{prefix}Attention", attention)


def _make_adapters(
    model: str, name: str, attention: AttentionAdapter, **changes: Any
) -> dict[str, AttentionAdapter]:
    """For the classes that start with `name`. `changes` are fields of the stack's adapter."""
    prefix = f"transformers.models.{model}.modeling_{model}.{name}"
    stack = EncoderAdapter(
        _prepare_stack,
        _get_stack_unsupported_reason,
        submodules=functools.partial(_get_submodules, prefix, attention),
        packed_children=("block", "final_layer_norm", "dropout"),
    )
    return {f"{prefix}Attention": attention, f"{prefix}Stack": replace(stack, **changes)}


ADAPTERS = {
    **_make_adapters("t5", "T5", T5),
    **_make_adapters("mt5", "MT5", T5),
    **_make_adapters("umt5", "UMT5", UMT5),
    # Its stack is never packed, because its routers count tokens against a capacity for each sample.
    **_make_adapters(
        "switch_transformers", "SwitchTransformers", T5, compute=_prepare_switch_stack, packed_children=()
    ),
}
