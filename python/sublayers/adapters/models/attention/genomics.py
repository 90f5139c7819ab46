"""Enformer and Borzoi: Transformer-XL's score, with the queries scaled before the biases are added."""

import sys
from typing import Any

from torch import Tensor

from ....nn._bypass import has_same_device_dtype, is_base_tensor
from .adapter import AttentionAdapter
from .common import call_attention, get_unsupported_dropout, read_dropout_p, should_fuse_sequence, split_heads

_ENFORMER, _BORZOI = "enformer_pytorch.modeling_enformer", "borzoi_pytorch.pytorch_borzoi_transformer"
_BORZOI_TRAINING_LENGTH = 4096


def _run_enformer(module: Any, x: Any) -> Any:
    if not _should_fuse(module, x):
        return NotImplemented
    options = {"use_tf_gamma": module.use_tf_gamma, "dtype": module.to_rel_k.weight.dtype}
    embed_positions = sys.modules[_ENFORMER].get_positional_embed
    positions = embed_positions(x.shape[1], module.num_rel_pos_features, x.device, **options)
    return _run_layer(module, x, positions)


def _run_borzoi(module: Any, x: Any) -> Any:
    if not _should_fuse(module, x):
        return NotImplemented
    if module.positions is None:
        num_features, device = module.num_rel_pos_features, module.to_v.weight.device
        embed_positions = sys.modules[_BORZOI].get_positional_embed
        module.positions = embed_positions(x.shape[1], _BORZOI_TRAINING_LENGTH, num_features, device)
    # Borzoi caches the positions of its first call, whatever the length of a later one.
    has_full_table = len(module.positions) == 2 * x.shape[1] - 1
    return _run_layer(module, x, module.positions) if has_full_table else NotImplemented


def _should_fuse(module: Any, x: Any) -> bool:
    biases = module.rel_content_bias, module.rel_pos_bias
    is_supported = all(is_base_tensor(tensor) for tensor in (x, *biases)) and has_same_device_dtype(x, biases)
    return is_supported and should_fuse_sequence(module, x)


def _run_layer(module: Any, x: Tensor, positions: Tensor) -> Tensor:
    q, k, v = module.to_q(x), module.to_k(x), module.to_v(x)
    r = module.to_rel_k(module.pos_dropout(positions))[None]
    output = call_attention(
        *(split_heads(tensor, tensor.shape[-1] // module.heads) for tensor in (q, k, v, r)),
        *(bias[0, :, 0] / module.scale for bias in (module.rel_content_bias, module.rel_pos_bias)),
        mask=None,
        scale=module.scale,
        dropout_p=read_dropout_p(module.attn_dropout),
    )
    return module.to_out(output)


def _get_unsupported_reason(module: Any) -> str | None:
    return get_unsupported_dropout(module, "attn_dropout")


ADAPTERS = {
    f"{_ENFORMER}.Attention": AttentionAdapter(_run_enformer, _get_unsupported_reason),
    f"{_BORZOI}.Attention": AttentionAdapter(_run_borzoi, _get_unsupported_reason),
}
