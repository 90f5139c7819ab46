"""Parakeet's encoder, without its `[B, 1, L, L]` padding mask and its per-sample position table.

Its layers get the mask `[B, 1, 1, L]`, from which the convolutions derive the same padded frames. Attention
gets a `MaskSpec` by keyword.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional as F

from .adapter import PADDING_ONLY
from .common import should_fuse_sequence
from .conformers import PARAKEET, get_unsupported_implementation, has_unsupported_kwargs
from .encoder import EncoderAdapter, Submodule
from .masks import MASK_KWARG, MaskSpec

_MODELING = "transformers.models.parakeet.modeling_parakeet"
_ENCODER = f"{_MODELING}.ParakeetEncoder"


class _ParakeetEncoder(EncoderAdapter):
    def bind_module(self, module: nn.Module) -> Self:
        """Reapply the original's decorators, which implement `output_hidden_states` and `return_dict`."""
        modeling = sys.modules[_MODELING]
        encode = modeling.merge_with_config_defaults(modeling.capture_outputs(_run_encoder))
        return replace(super().bind_module(module), compute=functools.partial(_prepare_encoder, encode))


def _prepare_encoder(
    encode: Callable[..., Any],
    module: Any,
    /,
    input_features: Any,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    x, stride = input_features, module.config.subsampling_factor
    if has_unsupported_kwargs(module, kwargs) or not should_fuse_sequence(module, x, stride=stride):
        return NotImplemented
    return functools.partial(encode, module, x, attention_mask, *args, **kwargs)


def _run_encoder(
    module: Any,
    input_features: Any,
    attention_mask: Any = None,
    output_attention_mask: bool = True,
    **kwargs: Any,
) -> Any:
    x = module.subsampling(input_features, attention_mask) * module.input_scale
    table = module.encode_positions(x[:1]).expand(x.shape[0], -1, -1)
    x = F.dropout(x, module.dropout, module.training)
    table = F.dropout(table, module.dropout_positions, module.training)

    frame_mask = key_mask = None
    if attention_mask is not None:
        frame_mask = module._get_output_attention_mask(attention_mask, target_length=x.shape[1])
        key_mask = frame_mask[:, None, None, :]
    kwargs[MASK_KWARG] = MaskSpec(frame_mask, query_mask=frame_mask)
    for layer in module.layers:
        if not (module.training and module.layerdrop > 0 and torch.rand([]) < module.layerdrop):
            x = layer(x, attention_mask=key_mask, position_embeddings=table, **kwargs)
    return sys.modules[_MODELING].ParakeetEncoderModelOutput(
        last_hidden_state=x,
        attention_mask=frame_mask.int() if frame_mask is not None and output_attention_mask else None,
    )


_SUBMODULES = (
    Submodule("encode_positions", f"{_ENCODER}RelPositionalEncoding"),
    Submodule("layers.*", f"{_ENCODER}Block"),
    Submodule("layers.*.conv", f"{_ENCODER}ConvolutionModule"),
    Submodule("layers.*.self_attn", f"{_ENCODER}Attention", PARAKEET),
)
ADAPTERS = {
    f"{_ENCODER}Attention": PARAKEET,
    _ENCODER: _ParakeetEncoder(
        _prepare_encoder, get_unsupported_implementation, PADDING_ONLY, submodules=_SUBMODULES
    ),
}
