"""Mixtures of experts in transformers: every class that uses its registry of experts, and Llama-4."""

from torch import nn

from ..._matcher import Options, Replacement, get_original_class
from . import liger, llama4, lora, packed, stacked


def match_module(module: nn.Module, cls: type[nn.Module], options: Options, /) -> Replacement | None:
    if lora.is_weight_wrapper(module):
        experts = lora.unwrap_experts(module)[-1]
        is_supported = match_module(experts, get_original_class(experts), options) is not None
        return lora.WrapperReplacement() if is_supported else None
    recompute = options.recompute or options.chunk_tokens is not None
    if cls is packed.PackedExperts:
        return packed.PackedReplacement(recompute)
    return (
        stacked.match_module(module, cls, recompute)
        or llama4.match_module(module, recompute)
        or liger.match_module(cls, recompute)
    )
