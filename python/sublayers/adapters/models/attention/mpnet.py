"""MPNet: T5's bias. The model builds the mask, and its encoder the bias."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...._runtime.compat import BASE_TENSOR_TYPES
from ..._matcher import get_original_forward
from ..._profitability import is_attention_unprofitable
from .adapter import PADDING_ONLY, AttentionAdapter, LayerAdapter
from .common import (
    call_attention,
    get_unsupported_dropout,
    make_mask_spec,
    read_dropout_p,
    split_heads,
    upcast_table,
)
from .encoder import EncoderAdapter, PackableCall, Proxy, Submodule, make_maskless_config, override_kwargs
from .masks import MaskSpec
from .packing import Packing

_MODELING = "transformers.models.mpnet.modeling_mpnet"
_MAX_DISTANCE = 128  # Hard-coded in MPNet, whatever its config is.


def _prepare_model(
    module: Any,
    input_ids: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    inputs_embeds: Any = None,
    output_attentions: Any = None,
    *args: Any,
    **kwargs: Any,
) -> PackableCall:
    x = inputs_embeds if input_ids is None else input_ids
    needs_weights = module.config.output_attentions if output_attentions is None else output_attentions
    is_supported = not needs_weights and type(x) in BASE_TENSOR_TYPES and x.ndim >= 2

    def run_model(encoder: Any) -> Any:
        """The original forward, with `encoder` as its child and without its mask."""
        proxy = Proxy(module, config=make_maskless_config(module.config), encoder=encoder)
        inputs = input_ids, None, position_ids, inputs_embeds, False
        return get_original_forward(module)(proxy, *inputs, *args, **kwargs)

    def prepare_padded() -> Any:
        if is_attention_unprofitable(module, x, x.shape[0] * x.shape[1] ** 2):
            return NotImplemented
        spec = make_mask_spec(module, attention_mask, x, module.config.num_attention_heads, x.shape[1])
        if spec is None:
            return NotImplemented
        return functools.partial(run_model, override_kwargs(module.encoder, attention_mask=spec))

    def run_packed(packing: Packing) -> Any:
        def run_encoder(hidden_states: Tensor, *, return_dict: bool, **options: Any) -> Any:
            options["attention_mask"] = MaskSpec(packing=packing)
            output = module.encoder(packing.pack(hidden_states), return_dict=True, **options)
            return packing.unpack_output(output, return_dict)

        return run_model(run_encoder)

    return PackableCall(x, attention_mask, is_supported, prepare_padded, run_packed)


def _run_encoder(
    module: Any, hidden_states: Any, attention_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(attention_mask, MaskSpec):
        return NotImplemented

    def make_table(x: Tensor) -> Tensor:
        offsets = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1, device=x.device)
        buckets = module.relative_position_bucket(offsets)
        return upcast_table(module.relative_attention_bias(buckets)).T.contiguous()

    proxy = Proxy(module, compute_position_bias=make_table)
    return get_original_forward(module)(proxy, hidden_states, attention_mask, *args, **kwargs)


def _run_attention(
    module: Any, hidden_states: Any, attention_mask: Any = None, position_bias: Any = None, *_: Any, **__: Any
) -> Any:
    size, dropout_p = module.attention_head_size, read_dropout_p(module.dropout)
    heads = (split_heads(f(hidden_states), size) for f in (module.q, module.k, module.v))
    bias = {"distance_bias": position_bias, "clamp": True, "zero_index": _MAX_DISTANCE}
    return (module.o(call_attention(*heads, None, mask=attention_mask, dropout_p=dropout_p, **bias)),)


def _get_model_unsupported_reason(module: Any) -> str | None:
    name = module.config._attn_implementation
    return None if name == "eager" else f"its attn_implementation is {name!r}, not 'eager'"


MPNET = LayerAdapter(_run_attention, get_unsupported_dropout)
MPNET_ENCODER = AttentionAdapter(
    _run_encoder,
    detail="positions in linear memory, when its model is fused",
    altered_children=("relative_attention_bias",),
)
_SUBMODULES = (
    Submodule("encoder", f"{_MODELING}.MPNetEncoder", MPNET_ENCODER),
    Submodule("encoder.layer.*", f"{_MODELING}.MPNetLayer"),
    Submodule("encoder.layer.*.attention", f"{_MODELING}.MPNetAttention"),
    Submodule("encoder.layer.*.attention.attn", f"{_MODELING}.MPNetSelfAttention", MPNET),
)
MPNET_MODEL = EncoderAdapter(
    _prepare_model,
    _get_model_unsupported_reason,
    PADDING_ONLY,
    submodules=_SUBMODULES,
    packed_children=("encoder",),
)
ADAPTERS = {
    f"{_MODELING}.MPNetSelfAttention": MPNET,
    f"{_MODELING}.MPNetEncoder": MPNET_ENCODER,
    f"{_MODELING}.MPNetModel": MPNET_MODEL,
}
