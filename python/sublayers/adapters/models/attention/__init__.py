"""Relative attention in transformers and in speech and genomics toolkits. None of them is imported."""

import inspect

from torch import nn

from ..._matcher import (
    Options,
    Replacement,
    UnsupportedError,
    get_forward_owner,
    get_forward_owner_name,
    get_original_class,
)
from ...fingerprints.verification import GuardedReplacement, verify_class
from . import (
    conformers,
    deberta,
    espnet_encoder,
    genomics,
    granite,
    mpnet,
    nemo_encoder,
    nemotron_encoder,
    parakeet_encoder,
    speechbrain,
    t5,
    toolkits,
    wav2vec2,
    wavlm,
    xlnet,
)
from .adapter import AttentionAdapter
from .encoder import EncoderAdapter
from .masks import GuardedAttention
from .unpadding import UnpaddingEncoder

_FAMILIES = (
    *(conformers, deberta, espnet_encoder, genomics, granite, mpnet, nemo_encoder, nemotron_encoder),
    *(parakeet_encoder, speechbrain, t5, toolkits, wav2vec2, wavlm, xlnet),
)
# By the qualified name of the class that each replaces.
_ADAPTERS: dict[str, AttentionAdapter] = {
    name: adapter for family in _FAMILIES for name, adapter in family.ADAPTERS.items()
}

# Attributes that mark a layer whose scores have a position term, and so take quadratic memory.
# They determine only which modules the report lists, never which are patched.
_POSITION_TERMS = frozenset(
    {
        *("pos_bias_u", "bias_u", "r_w_bias", "u_bias", "linear_pos"),  # Transformer-XL's
        *("relative_k_proj", "relative_position_embedding"),  # the same, in Gemma's audio encoders
        *("distance_embedding", "emb_rel_k", "rel_pos_emb"),  # Shaw's
        *("relative_attention_num_buckets", "relative_attention_bias", "gru_rel_pos_linear"),  # T5's
        *("rel_pos_bias", "relative_pos_embeddings"),  # LayoutLM, ProphetNet
        *("relative_position_bias", "rel_logits_proj", "attention_biases"),  # BEiT, Inkling, LeViT
        *("relative_position_bias_table", "continuous_position_bias_mlp", "rel_pos_h"),  # Swin, SAM
        *("pos_ebd_size", "pos_q_proj"),  # DeBERTa's
    }
)


def get_unpadding_adapter(module: nn.Module) -> EncoderAdapter | None:
    """The adapter of `module`, if it is an encoder of a family to which `unpad=True` applies."""
    adapter = _ADAPTERS.get(get_forward_owner_name(get_original_class(module)))
    if not isinstance(adapter, EncoderAdapter) or not adapter.packed_children:
        return None
    return None if getattr(module, "is_decoder", False) else adapter


def match_module(module: nn.Module, cls: type[nn.Module], options: Options, /) -> Replacement | None:
    """The `Matcher` for relative attention."""
    name = get_forward_owner_name(cls)
    adapter = _ADAPTERS.get(name)
    if adapter is None:
        if _POSITION_TERMS & {*vars(module), *module._parameters, *module._modules}:
            raise UnsupportedError(f"{get_forward_owner(cls).__name__} is not a supported relative attention")
        return None
    if reason := adapter.get_unsupported_reason(module):
        raise UnsupportedError(reason)
    verified = verify_class(module, name)
    assert verified is not None
    if options.unpad and (unpadding_adapter := get_unpadding_adapter(module)) is not None:
        return UnpaddingEncoder.from_adapter(verified, unpadding_adapter.bind_module(module))
    if isinstance(adapter, EncoderAdapter):
        return GuardedReplacement(verified, adapter.bind_module(module))
    if adapter is conformers.NEMOTRON and "cache" not in inspect.signature(cls.forward).parameters:
        adapter = conformers.LEGACY_NEMOTRON
    if adapter is conformers.PARAKEET and conformers.has_infinite_mask(cls):
        adapter = conformers.LEGACY_PARAKEET
    return GuardedAttention(verified, adapter)
