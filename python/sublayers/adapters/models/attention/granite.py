"""Granite Speech: Shaw's table, within blocks of frames."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....nn._bypass import is_base_tensor
from ..._profitability import is_unprofitable
from .adapter import AttentionAdapter
from .common import call_attention, can_inspect, split_heads

# Index buffer -> its last validated version. All layers share one, and reading it synchronises the GPU.
_VERSIONS = WeakIdKeyDictionary()
_ATTENTION = "transformers.models.granite_speech.modeling_granite_speech.GraniteSpeechConformerAttention"


def _run_attention(module: Any, hidden_states: Any, attention_dists: Any) -> Any:
    x, size = hidden_states, module.context_size
    if not (is_base_tensor(x) and x.ndim == 3 and can_inspect(attention_dists)):
        return NotImplemented
    if attention_dists.shape != (size, size) or is_unprofitable(module, x):  # The original is linear too.
        return NotImplemented
    if not _is_toeplitz(attention_dists):
        return NotImplemented
    x = module.pre_norm(x)
    q, k, v = (split_heads(y, module.dim_head) for y in (module.to_q(x), *module.to_kv(x).chunk(2, -1)))
    rows = torch.cat((attention_dists[:, 0].flip(0), attention_dists[0, 1:]))
    r = module.rel_pos_emb(rows)[None].to(q.dtype)
    output = call_attention(q, k, v, r, mask=None, chunk=(size, 0), zero_index=size - 1, scale=module.scale)
    return module.dropout(module.to_out(output))


def _is_toeplitz(indices: Tensor) -> bool:
    version = None if indices.is_inference() else indices._version
    if version is None or _VERSIONS.get(indices) != version:
        if not torch.equal(indices[1:, 1:], indices[:-1, :-1]):
            return False
        _VERSIONS[indices] = version
    return True


# The original pads the input of its projections to a multiple of the block size.
ADAPTERS = {_ATTENTION: AttentionAdapter(_run_attention, altered_children=("to_q", "to_kv", "rel_pos_emb"))}
