"""WavLM: T5's bias, times a gate for each query."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._matcher import get_original_forward
from .adapter import LayerAdapter
from .common import call_attention, should_fuse_sequence, split_heads, upcast_table
from .conformers import has_unsupported_kwargs
from .encoder import EncoderAdapter, Submodule
from .masks import MASK_KWARG, MaskSpec

_MODELING = "transformers.models.wavlm.modeling_wavlm"
_ATTENTION = f"{_MODELING}.WavLMAttention"


def _prepare_encoder(module: Any, hidden_states: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
    x = hidden_states
    if has_unsupported_kwargs(module, kwargs) or not should_fuse_sequence(module, x, attention_mask):
        return NotImplemented
    kwargs[MASK_KWARG] = MaskSpec(None if attention_mask is None else attention_mask == 1)
    return functools.partial(get_original_forward(module), module, x, attention_mask, **kwargs)


def _run_attention(module: Any, hidden_states: Any, *_: Any, **kwargs: Any) -> Any:
    # The first layer passes its table to the others, as the original does with its dense bias.
    x, table = hidden_states, kwargs["position_bias"]
    if table is None:
        offsets = torch.arange(-module.max_distance, module.max_distance + 1, device=x.device)
        table = upcast_table(module.rel_attn_embed(module._relative_positions_bucket(offsets))).T.contiguous()
    gates = module.gru_rel_pos_linear(split_heads(x, module.head_dim))
    outer, inner = gates.unflatten(-1, (2, 4)).sum(-1).sigmoid().unbind(-1)
    gate = outer * (inner * module.gru_rel_pos_const[..., 0] - 1) + 2
    projections = module.q_proj, module.k_proj, module.v_proj
    q, k, v = (split_heads(_apply_linear(x, f), module.head_dim) for f in projections)
    output = call_attention(
        *(q, k, v, None),
        mask=kwargs[MASK_KWARG],
        distance_bias=table,
        bias_gate=gate.to(q.dtype),
        clamp=True,
        zero_index=table.shape[1] // 2,
        dropout_p=float(module.dropout) if module.training else 0.0,
    )
    return _apply_linear(output, module.out_proj), None, table


def _apply_linear(x: Tensor, projection: Any) -> Tensor:
    """The original also reads the weights of its projections instead of calling them."""
    return F.linear(x, projection.weight, projection.bias)


def _get_unsupported_reason(module: Any) -> str | None:
    if module.max_distance <= module.num_buckets // 4:
        return "its max_distance leaves no distance for the coarse buckets"
    return None


WAVLM = LayerAdapter(_run_attention, _get_unsupported_reason, altered_children=("rel_attn_embed",))


def _make_encoder_adapter(layer: str) -> EncoderAdapter:
    specs = Submodule("layers.*", f"{_MODELING}.{layer}"), Submodule("layers.*.attention", _ATTENTION, WAVLM)
    return EncoderAdapter(_prepare_encoder, submodules=specs)


ADAPTERS = {
    _ATTENTION: WAVLM,
    f"{_MODELING}.WavLMEncoder": _make_encoder_adapter("WavLMEncoderLayer"),
    f"{_MODELING}.WavLMEncoderStableLayerNorm": _make_encoder_adapter("WavLMEncoderLayerStableLayerNorm"),
}
