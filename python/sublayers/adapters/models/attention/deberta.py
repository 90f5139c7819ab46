"""DeBERTa v1 to v3: a table for the queries and one for the keys, both indexed by distance bucket."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._runtime.autograd.checkpointing import state as checkpoint_state
from ....nn._bypass import is_base_tensor
from ..._matcher import get_original_forward
from .adapter import AttentionAdapter, LayerAdapter
from .common import (
    call_attention,
    can_inspect,
    get_unsupported_dropout,
    read_dropout_p,
    should_fuse_sequence,
    split_heads,
    unexpand,
    upcast_table,
)
from .encoder import EncoderAdapter, PackableCall, Proxy, Submodule
from .masks import MaskSpec, is_dense_mask, is_padding_mask, to_bool_mask
from .packing import Packing

_V1_MODELING = "transformers.models.deberta.modeling_deberta"
_V2_MODELING = "transformers.models.deberta_v2.modeling_deberta_v2"


def _prepare_encoder(
    module: Any,
    hidden_states: Any,
    attention_mask: Any,
    output_hidden_states: Any = True,
    output_attentions: Any = False,
    query_states: Any = None,
    relative_pos: Any = None,
    return_dict: Any = True,
) -> PackableCall:
    x, has_options = hidden_states, output_attentions or query_states is not None or relative_pos is not None
    is_supported = not has_options and is_base_tensor(x) and x.ndim == 3

    def run_encoder(tokens: Tensor, spec: MaskSpec, return_dict: Any, **children: Any) -> Any:
        methods = {"get_attention_mask": lambda _: spec, "get_rel_pos": lambda *_: _get_buckets(module, x)}
        proxy, forward = Proxy(module, **methods, **children), get_original_forward(module)
        return forward(proxy, tokens, attention_mask, output_hidden_states, return_dict=return_dict)

    def prepare_padded() -> Any:
        if not (isinstance(attention_mask, Tensor) and should_fuse_sequence(module, x)):
            return NotImplemented
        spec = _make_mask_spec(attention_mask, x)
        return NotImplemented if spec is None else functools.partial(run_encoder, x, spec, return_dict)

    def run_packed(packing: Packing) -> Any:
        def run_conv(_: Tensor, residual: Tensor, mask: Tensor) -> Tensor:
            # The convolution mixes neighbouring tokens, so it needs the padded layout.
            return packing.pack(module.conv(x, packing.unpack(residual), mask))

        conv = None if getattr(module, "conv", None) is None else run_conv
        output = run_encoder(packing.pack(x), MaskSpec(packing=packing), True, conv=conv)
        return packing.unpack_output(output, return_dict)

    return PackableCall(x, attention_mask, is_supported, prepare_padded, run_packed)


def _make_mask_spec(mask: Tensor, x: Tensor) -> MaskSpec | None:
    """DeBERTa attends where its mask is nonzero, whatever the dtype. A 3D mask is `[B, L, L]`."""
    batch, length = x.shape[:2]
    if is_padding_mask(mask, batch, length):
        bool_mask = to_bool_mask(mask, x)
        return MaskSpec(bool_mask, query_mask=bool_mask).add_mean_fallback(length)
    mask = mask[:, None] if mask.ndim == 3 else mask
    if mask.ndim != 4 or not is_dense_mask(mask, (batch, mask.shape[1], length, length)):
        return None
    return MaskSpec(attn_mask=to_bool_mask(unexpand(mask), x)).add_mean_fallback(length)


def _get_buckets(encoder: Any, x: Tensor) -> Tensor:
    """The bucket of each distance, in descending order from the largest relevant distance."""
    num_buckets, max_positions = getattr(encoder, "position_buckets", -1), encoder.max_relative_positions
    if torch.compiler.is_compiling():  # A compiled graph must handle longer inputs.
        return _compute_buckets(num_buckets, max_positions, x.device)
    # A selective checkpoint's replay must run the same ops as its forward pass.
    can_cache = can_inspect(x.detach()) and not checkpoint_state.is_active
    compute = _compute_cached_buckets if can_cache else _compute_buckets
    buckets = compute(num_buckets, max_positions, x.device)
    unused_count = max(len(buckets) // 2 - max(x.shape[1] - 1, 0), 0)
    return buckets[unused_count : len(buckets) - unused_count].clone()


def _compute_buckets(num_buckets: int, max_positions: int, device: torch.device) -> Tensor:
    max_distance, num_exact = max_positions, num_buckets // 2
    if num_buckets > 0:
        # The layers clamp at bucket `-num_buckets`. This distance is in its middle, safe from rounding.
        exponent = (num_buckets - num_exact - 0.5) / (num_exact - 1)
        max_distance = math.ceil(num_exact * ((max_positions - 1) / num_exact) ** exponent)
    distances = torch.arange(max_distance, -max_distance - 1, -1, device=device)
    if num_buckets <= 0:
        return distances
    return sys.modules[_V2_MODELING].make_log_bucket_position(distances, num_buckets, max_positions).long()


# `make_log_bucket_position` copies a scalar to the device, which synchronises it.
_compute_cached_buckets = functools.lru_cache(maxsize=16)(_compute_buckets)


def _run_v2(module: Any, hidden_states: Any, attention_mask: Any, *_: Any, **kwargs: Any) -> Any:
    projections = module.query_proj, module.key_proj, module.value_proj
    q, k, v = (split_heads(f(hidden_states), module.attention_head_size) for f in projections)
    embeddings = module.pos_dropout(kwargs["rel_embeddings"])[None, : 2 * module.pos_ebd_size]
    names = ("query_proj", "key_proj") if module.share_att_key else ("pos_query_proj", "pos_key_proj")
    num_terms = 1 + ("c2p" in module.pos_att_type) + ("p2c" in module.pos_att_type)
    return _run_layer(module, (q, k, v), attention_mask, embeddings, kwargs["relative_pos"], names, num_terms)


def _run_v1(module: Any, hidden_states: Any, attention_mask: Any, *_: Any, **kwargs: Any) -> Any:
    size, buckets, center = module.attention_head_size, kwargs["relative_pos"], module.max_relative_positions
    q, k, v = split_heads(module.in_proj(hidden_states), 3 * size).chunk(3, -1)
    q, v = q + module.q_bias.view(-1, 1, size), v + module.v_bias.view(-1, 1, size)
    span = min(buckets.shape[0] // 2 + 1, center)  # The original also projects only these rows.
    embeddings = module.pos_dropout(kwargs["rel_embeddings"])[None, center - span : center + span]
    num_terms = 1 + len(module.pos_att_type)
    return _run_layer(
        module, (q, k, v), attention_mask, embeddings, buckets, ("pos_q_proj", "pos_proj"), num_terms
    )


def _run_layer(
    module: Any,
    heads: tuple[Tensor, Tensor, Tensor],
    spec: MaskSpec,
    embeddings: Tensor,
    buckets: Tensor,
    projection_names: tuple[str, str],
    num_terms: int,
) -> tuple[Tensor, None]:
    """`projection_names` are the children that project `embeddings` to position queries and position keys."""
    size, num_rows = module.attention_head_size, embeddings.shape[1]
    rows = (buckets + num_rows // 2).clamp(0, num_rows - 1)

    def gather_table(name: str) -> Tensor:
        # Many distances share a bucket, whose gradient is then accumulated in float32.
        table = upcast_table(getattr(module, name)(embeddings)).index_select(1, rows)
        return split_heads(table.to(heads[1].dtype), size)

    r_key = gather_table(projection_names[0]) if "p2c" in module.pos_att_type else None
    r = gather_table(projection_names[1]) if "c2p" in module.pos_att_type else None
    output = call_attention(
        *(*heads, r),
        mask=spec,
        r_key=r_key,
        clamp=True,
        zero_index=rows.shape[0] // 2,
        scale=(size * num_terms) ** -0.5,
        dropout_p=read_dropout_p(module.dropout),
    )
    return output, None


def _get_unsupported_reason(module: Any) -> str | None:
    if not (module.relative_attention and ("c2p" in module.pos_att_type or "p2c" in module.pos_att_type)):
        return "it has no relative positions"
    if getattr(module, "head_logits_proj", None) is not None:
        return "its talking heads mix the scores of all heads"
    return get_unsupported_dropout(module)


def _get_encoder_unsupported_reason(module: Any) -> str | None:
    if not module.relative_attention:
        return "it has no relative positions"
    num_buckets, max_positions = getattr(module, "position_buckets", -1), module.max_relative_positions
    if num_buckets > 0 and not 1 < num_buckets // 2 < max_positions - 1:
        return f"its {num_buckets} position_buckets do not divide its {max_positions} max_relative_positions"
    return None


def _make_adapters(modeling: str, name: str, run: Callable[..., Any]) -> dict[str, AttentionAdapter]:
    attention = LayerAdapter(run, _get_unsupported_reason)
    submodules = (
        Submodule("layer.*", f"{modeling}.{name}Layer"),
        Submodule("layer.*.attention", f"{modeling}.{name}Attention"),
        Submodule("layer.*.attention.self", f"{modeling}.DisentangledSelfAttention", attention),
    )
    encoder = EncoderAdapter(
        _prepare_encoder, _get_encoder_unsupported_reason, submodules=submodules, packed_children=("layer",)
    )
    return {f"{modeling}.DisentangledSelfAttention": attention, f"{modeling}.{name}Encoder": encoder}


ADAPTERS = _make_adapters(_V1_MODELING, "Deberta", _run_v1) | _make_adapters(
    _V2_MODELING, "DebertaV2", _run_v2
)
