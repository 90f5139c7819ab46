"""transformers' speech models: Parakeet, Nemotron and FastSpeech2."""

import functools
import inspect
import sys
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ....nn._bindings import get_qualified_name
from ....nn._bypass import get_linear_parameters
from ....nn._weight_tracking import WeightTracker
from ..._matcher import get_original_forward
from .adapter import AttentionAdapter
from .common import (
    call_attention,
    can_inspect,
    get_unsupported_dropout,
    is_mask,
    project_table,
    read_dropout_p,
    should_fuse,
    split_heads,
    supports_inputs,
    unexpand,
)
from .masks import MASK_KWARG, MaskSpec

_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
# Keywords that transformers passes to every layer, and that attention ignores.
_IGNORED_KWARGS = (
    "num_items_in_batch",
    "output_attention_mask",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "use_cache",
)
# Stream's cache -> layer index -> the projected position table of the latest chunk.
_STREAM_TABLES: weakref.WeakKeyDictionary[object, dict[int, "_StreamTable"]] = weakref.WeakKeyDictionary()


class _StreamTable:
    """A table that `module.relative_k_proj` projected, and the state of that weight."""

    def __init__(self, module: nn.Module, r: Tensor) -> None:
        self.r, self._tracker = r, WeightTracker(module, ("relative_k_proj",))
        self._generation, self._versions = self._tracker.generation, self._tracker.read_versions()
        self._generation.has_cache = True

    def is_current(self, num_rows: int, q: Tensor) -> bool:
        return (
            (self.r.shape[2], self.r.dtype, self.r.device) == (num_rows, q.dtype, q.device)
            and not self._generation.is_stale
            and self._tracker.read_versions() == self._versions
        )


def has_unsupported_kwargs(module: Any, options: dict[str, Any]) -> bool:
    """Whether a call requests the attention weights, or has a keyword that might change the result."""
    return bool(options.get("output_attentions", module.config.output_attentions)) or any(
        value is not None and name not in _IGNORED_KWARGS for name, value in options.items()
    )


def get_unsupported_implementation(module: Any) -> str | None:
    implementation = module.config._attn_implementation
    if implementation not in (None, "eager", "sdpa"):
        return f"its attn_implementation is {implementation!r}, not 'eager' or 'sdpa'"
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    function = registry.get_interface(implementation or "eager", None)
    if function is not None and get_qualified_name(function) != _SDPA:
        return f"another function is registered as {implementation!r}"
    return None


def is_eager(module: Any) -> bool:
    """The eager implementation returns the attention weights, whatever `output_attentions` is."""
    return module.config._attn_implementation != "sdpa"


def _run_parakeet(
    mean_fallback: bool,
    module: Any,
    /,
    hidden_states: Any,
    position_embeddings: Any,
    attention_mask: Any = None,
    **kwargs: Any,
) -> Any:
    mask = kwargs.pop(MASK_KWARG, attention_mask)
    inputs = hidden_states, position_embeddings, mask
    return _run_fast_conformer(module, *inputs, kwargs, mean_fallback=mean_fallback)


def has_infinite_mask(cls: type[nn.Module]) -> bool:
    """Whether this release of Parakeet's attention masks with `-inf`. Later ones use `finfo.min`."""
    return "finfo" not in inspect.unwrap(cls.forward).__code__.co_names


def _run_nemotron(
    module: Any,
    hidden_states: Any,
    position_embeddings: Any,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    inputs = hidden_states, position_embeddings, attention_mask
    return _run_fast_conformer(module, *inputs, kwargs, cache, {"kwargs": kwargs})


def _run_legacy_nemotron(
    module: Any,
    hidden_states: Any,
    position_embeddings: Any,
    attention_mask: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Any:
    inputs = hidden_states, position_embeddings, attention_mask
    return _run_fast_conformer(module, *inputs, kwargs, past_key_values)


def _run_fast_conformer(
    module: Any,
    x: Any,
    table: Any,
    mask: Any,
    options: dict[str, Any],
    cache: Any = None,
    cache_options: dict[str, Any] | None = None,
    mean_fallback: bool = False,
) -> Any:
    biases = module.bias_u, module.bias_v
    key_length = x.shape[1] if cache is None else cache.get_mask_sizes(x.shape[1], module.layer_idx)[0]
    if isinstance(mask, MaskSpec):
        if not supports_inputs(x, table, key_length, biases):
            inputs = x, table, mask.to_dense(x.shape[1], key_length, x.device)
            caches = [] if cache is None else [cache]
            return get_original_forward(module)(module, *inputs, *caches, **options)
    elif has_unsupported_kwargs(module, options) or not (
        should_fuse(module, x, table, key_length, biases) and is_mask(mask, 4, torch.bool)
    ):
        return NotImplemented
    q, k, v = (split_heads(f(x), module.head_dim) for f in (module.q_proj, module.k_proj, module.v_proj))
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, **(cache_options or {}))
    if module.num_key_value_groups > 1:
        k, v = (heads.repeat_interleave(module.num_key_value_groups, 1) for heads in (k, v))
    if isinstance(mask, MaskSpec) and cache is not None and not cache.is_compileable:
        r = _get_stream_table(module, table, cache, q)
    else:
        r = project_table(module.relative_k_proj, table, module.head_dim)
    dropout_p = float(module.attention_dropout) if module.training else 0.0
    if mean_fallback and mask is not None:
        mask = mask if isinstance(mask, MaskSpec) else MaskSpec(attn_mask=unexpand(mask))
        mask = mask.add_mean_fallback(x.shape[1])
    output = call_attention(q, k, v, r, *biases, mask=mask, scale=module.scaling, dropout_p=dropout_p)
    return module.o_proj(output), None


def begin_stream(cache: object) -> None:
    """A cache that was reset may have outlived the weights."""
    if not torch.compiler.is_compiling():
        _STREAM_TABLES.pop(cache, None)


def _get_stream_table(module: Any, table: Tensor, cache: object, q: Tensor) -> Tensor:
    """The projected table, which depends only on its length and on the weight."""
    projection = module.relative_k_proj
    if torch.is_grad_enabled() or not can_inspect(table) or get_linear_parameters(projection) is None:
        return project_table(projection, table, module.head_dim)
    tables = _STREAM_TABLES.setdefault(cache, {})
    entry = tables.get(module.layer_idx)
    if entry is None or not entry.is_current(table.shape[1], q):
        r = project_table(projection, table[:1], module.head_dim)
        entry = tables[module.layer_idx] = _StreamTable(module, r)
    return entry.r


def _run_fastspeech2(
    module: Any,
    hidden_states: Any,
    attention_mask: Any = None,
    pos_emb: Any = None,
    output_attentions: Any = False,
) -> Any:
    x, mask, biases = hidden_states, attention_mask, (module.pos_bias_u, module.pos_bias_v)
    if output_attentions or not should_fuse(module, x, pos_emb, x.shape[1], biases):
        return NotImplemented
    if mask is not None and mask.shape != (x.shape[0], 1, x.shape[1]):
        return NotImplemented
    heads = [split_heads(f(x), module.head_dim) for f in (module.linear_q, module.linear_k, module.linear_v)]
    r = project_table(module.linear_pos, pos_emb, module.head_dim)
    mask = None if mask is None else mask[:, None].bool()
    options = {"scale": module.dim_key**-0.5, "dropout_p": read_dropout_p(module.dropout)}
    return module.linear_out(call_attention(*heads, r, *biases, mask=mask, **options)), None


NEMOTRON = AttentionAdapter(_run_nemotron, get_unsupported_implementation, exposes_weights=is_eager)
LEGACY_NEMOTRON = replace(NEMOTRON, compute=_run_legacy_nemotron)
PARAKEET = replace(NEMOTRON, compute=functools.partial(_run_parakeet, True))
LEGACY_PARAKEET = replace(NEMOTRON, compute=functools.partial(_run_parakeet, False))
_FASTSPEECH2_MODELING = "transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer"
ADAPTERS = {
    f"{_FASTSPEECH2_MODELING}.FastSpeech2ConformerAttention": AttentionAdapter(
        _run_fastspeech2, get_unsupported_dropout
    )
}
