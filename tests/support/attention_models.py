"""Tiny transformers models with relative attention, and a padded batch for each."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from patching import make_input, randomize_parameters

transformers = pytest.importorskip("transformers")

WIDTH = 16
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
_T5 = {"d_model": WIDTH, "d_kv": 8, "num_heads": 2, "num_layers": 2, "d_ff": 8, "vocab_size": 12}
_T5 |= {
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 7,
    "decoder_start_token_id": 0,
}
_T5 |= {"feed_forward_proj": "gated-gelu"}
_DEBERTA = _SIZES | {"vocab_size": 4, "relative_attention": True, "position_biased_input": False}
_DEBERTA |= {"max_relative_positions": 9, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 1024}
_DEBERTA_V3 = _DEBERTA | {"position_buckets": 6, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_WAVLM = _SIZES | {"num_buckets": 8, "max_bucket_distance": 7}
_WAVLM |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_SHAW = _SIZES | {"left_max_position_embeddings": 4, "right_max_position_embeddings": 2}
_SHAW |= {"conv_depthwise_kernel_size": 3, "max_source_positions": 16}
_RELATIVE = _SHAW | {"position_embeddings_type": "relative"}
_SEAMLESS = {f"speech_encoder_{size}": 2 for size in ("layers", "attention_heads", "intermediate_size")}
_CHUNKS = {"speech_encoder_chunk_size": 5, "speech_encoder_left_chunk_num": 1}
_GRANITE = {"input_dim": WIDTH, "hidden_dim": WIDTH, "num_layers": 2, "num_heads": 2, "dim_head": 8}
_GRANITE |= {"output_dim": 4, "context_size": 5, "max_pos_emb": 6, "conv_kernel_size": 3}
_NEMOTRON = _SIZES | {"num_mel_bins": WIDTH, "subsampling_factor": 2, "subsampling_conv_channels": 2}
_NEMOTRON |= {"sliding_window": 3, "default_num_lookahead_tokens": 1}
_XLNET = {"vocab_size": 4, "d_model": WIDTH, "n_layer": 2, "n_head": 2, "d_inner": 8}


def make_ragged_mask(x):
    """The last third of the second sample is padding."""
    length = x.shape[1]
    return (torch.arange(length) < torch.tensor([[length], [length - length // 3]])).to(x.device, torch.long)


def _run_text(model, x, **options):
    return model(inputs_embeds=x, attention_mask=make_ragged_mask(x), **options)


def _run_seq2seq(model, x, **options):
    target = x[:, 2:].flip(1)
    decoder = {
        "decoder_inputs_embeds": target,
        "decoder_attention_mask": make_ragged_mask(target),
        "use_cache": False,
    }
    return _run_text(model, x, **decoder, **options)


def _run_segments(model, x, **options):
    return _run_text(
        model, x, token_type_ids=2 * make_ragged_mask(x).flip(0) + make_ragged_mask(x).flip(1), **options
    )


def _run_speech(model, x, **options):
    return model(x.clone(), make_ragged_mask(x).bool(), **options)  # Some zero the padding in place.


def _run_unmasked(model, x, **options):
    return model(x, **options)


class ModelCase(NamedTuple):
    model_type: str
    cls: str
    config: str
    options: dict
    run: Callable
    num_calls: int = 2  # in one forward pass

    def build(self, device, **options):
        """The model in eval mode, with all dropout rates zero except those in `options`."""
        config = getattr(transformers, self.config)(**self.options | options)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float) and name not in options:
                setattr(config, name, 0.0)
        modeling = importlib.import_module(
            f"transformers.models.{self.model_type}.modeling_{self.model_type}"
        )
        return randomize_parameters(getattr(modeling, self.cls)(config)).to(device).eval()

    def call(self, model, x, **options):
        """The output at every position, including padded ones."""
        output = self.run(model, x, **options)
        return output if torch.is_tensor(output) else output[0]


def make_inputs(device, length=13):
    return make_input(2, length, WIDTH, device=device)


_SDPA = {"attn_implementation": "sdpa"}
_make_deberta_case = functools.partial(
    ModelCase, "deberta_v2", "DebertaV2Model", "DebertaV2Config", run=_run_text
)
MODELS = {
    "t5": ModelCase("t5", "T5Model", "T5Config", _T5, _run_seq2seq, 4),
    "mt5": ModelCase("mt5", "MT5Model", "MT5Config", _T5, _run_seq2seq, 4),
    "umt5": ModelCase(
        "umt5", "UMT5Model", "UMT5Config", _T5 | {"attn_implementation": "eager"}, _run_seq2seq, 4
    ),
    "deberta-v1": ModelCase("deberta", "DebertaModel", "DebertaConfig", _DEBERTA, _run_text),
    "deberta-v2": _make_deberta_case(_DEBERTA | {"conv_kernel_size": 3}),
    "deberta-v3": _make_deberta_case(_DEBERTA_V3),
    "mpnet": ModelCase("mpnet", "MPNetModel", "MPNetConfig", _SIZES | {"vocab_size": 4}, _run_text),
    "xlnet": ModelCase("xlnet", "XLNetModel", "XLNetConfig", _XLNET, _run_segments),
    "wavlm": ModelCase("wavlm", "WavLMEncoder", "WavLMConfig", _WAVLM, _run_speech),
    "wavlm-large": ModelCase("wavlm", "WavLMEncoderStableLayerNorm", "WavLMConfig", _WAVLM, _run_speech),
    "w2v-bert": ModelCase(
        "wav2vec2_bert", "Wav2Vec2BertEncoder", "Wav2Vec2BertConfig", _SHAW | _SDPA, _run_speech
    ),
    "wav2vec2-conformer": ModelCase(
        "wav2vec2_conformer",
        "Wav2Vec2ConformerEncoder",
        "Wav2Vec2ConformerConfig",
        _RELATIVE | _SDPA,
        _run_speech,
    ),
    "seamless": ModelCase(
        "seamless_m4t",
        "SeamlessM4TConformerEncoder",
        "SeamlessM4TConfig",
        _RELATIVE | _SEAMLESS | _SDPA,
        _run_speech,
    ),
    "seamless-v2": ModelCase(
        "seamless_m4t_v2",
        "SeamlessM4Tv2ConformerEncoder",
        "SeamlessM4Tv2Config",
        _SHAW | _SEAMLESS | _CHUNKS | _SDPA,
        _run_speech,
    ),
    "granite": ModelCase(
        "granite_speech", "GraniteSpeechCTCEncoder", "GraniteSpeechEncoderConfig", _GRANITE, _run_unmasked
    ),
    "nemotron": ModelCase(
        "nemotron_asr_streaming",
        "NemotronAsrStreamingEncoder",
        "NemotronAsrStreamingEncoderConfig",
        _NEMOTRON,
        functools.partial(_run_speech, num_lookahead_tokens=1),  # Without it, it logs and breaks a graph.
    ),
}
