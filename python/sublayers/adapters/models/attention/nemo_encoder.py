"""NeMo's Conformer encoder, without its dense mask of padding, windows and chunks."""

import functools
import inspect
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..._matcher import get_original_forward
from ..._profitability import is_attention_unprofitable
from .encoder import EncoderAdapter, Proxy, Submodule, find_submodules
from .masks import MaskSpec
from .toolkits import NEMO, NEMO_ATTENTION

_MODELING = "nemo.collections.asr.modules.conformer_encoder"
_LAYER = "nemo.collections.asr.parts.submodules.conformer_modules.ConformerLayer"
UNBOUNDED_CHUNKS = 10_000  # NeMo's value for an unlimited left context.


class _NemoEncoder(EncoderAdapter):
    def bind_module(self, module: nn.Module) -> Self:
        """NeMo's `typecheck` decorator needs the real module instead of a proxy, so it is reapplied."""
        forward = inspect.unwrap(get_original_forward(module))

        def run_encoder(self: Any, **kwargs: Any) -> Any:
            proxy = Proxy(self, _create_masks=functools.partial(_create_masks, self, kwargs["audio_signal"]))
            inner = functools.partial(type(self).forward_internal, proxy)
            return forward(Proxy(self, forward_internal=inner), **kwargs)

        decorated = sys.modules[_MODELING].typecheck()(run_encoder)

        def prepare_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            # The mask of one streaming step is small.
            if args or "audio_signal" not in kwargs or kwargs.get("cache_last_channel") is not None:
                return NotImplemented
            if torch.compiler.is_compiling():  # Dynamo cannot guard on the decorator
                return NotImplemented
            return functools.partial(decorated.__get__(module, type(module)), **kwargs)

        return replace(super().bind_module(module), compute=prepare_call)


def _create_masks(
    module: Any,
    x: Tensor,
    att_context_size: Sequence[int],
    padding_length: Tensor,
    max_audio_length: int,
    offset: None,
    device: torch.device,
) -> tuple[Tensor, Tensor | MaskSpec]:
    spec = _get_context_mask(module.att_context_style, att_context_size)
    if spec is None or is_attention_unprofitable(module, x, x.shape[0] * max_audio_length**2):
        return module._create_masks(att_context_size, padding_length, max_audio_length, offset, device)
    is_valid = torch.arange(max_audio_length, device=device) < padding_length[:, None]
    return ~is_valid, spec._replace(key_mask=is_valid, query_mask=is_valid)


def _get_context_mask(style: str, sizes: Sequence[int]) -> MaskSpec | None:
    """None for chunks that also attend to their neighbours, which the op cannot express."""
    if all(size == -1 for size in sizes):
        return MaskSpec()
    left, right = (None if size < 0 else size for size in sizes[:2])
    if style == "regular" or (style == "chunked_limited" and sizes[1] == -1):
        return MaskSpec(window=(left, right))
    if style == "chunked_limited" and right is not None:
        return MaskSpec(chunk=(right + 1, UNBOUNDED_CHUNKS if left is None else left // (right + 1)))
    return None


def _get_unsupported_reason(module: Any) -> str | None:
    if module.self_attention_model != "rel_pos":
        return f"its self_attention_model is {module.self_attention_model!r}, not 'rel_pos'"
    for layer in find_submodules(module, "layers.*"):
        if getattr(layer, "self_attention_model", "rel_pos") != "rel_pos":
            return "its layers have another self_attention_model"
        if hasattr(layer, "is_adapter_available") and layer.is_adapter_available():
            return "its layers have adapters, which read the dense mask"
    return None


_SUBMODULES = Submodule("layers.*", _LAYER), Submodule("layers.*.self_attn", NEMO_ATTENTION, NEMO)
NEMO_ENCODER = _NemoEncoder(
    lambda *_: NotImplemented, _get_unsupported_reason, "masks in linear memory", submodules=_SUBMODULES
)
ADAPTERS = {f"{_MODELING}.ConformerEncoder": NEMO_ENCODER}
