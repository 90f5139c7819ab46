"""Peak MB of whole models with relative attention, as "original / patched" in a Markdown table.

    python benchmarks/model_memory.py [--layers 1] [--long 4096] [NAME ...]

Each model has its published width, random weights and float32, and runs on samples whose last eighth is
padding. Training is a forward and a backward pass without dropout, with the large embeddings frozen. A model
whose library is not installed is left out.
"""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sublayers
from sublayers._tools.bench.memory import measure_peak_bytes
from sublayers._tools.bench.table import print_markdown


class ModelCase(NamedTuple):
    build: Callable[[int], nn.Module]  # from the number of layers
    prepare: Callable[[Any, int, int], Callable[[], object]]  # from the model, the batch and the length
    default_shape: tuple[int, int]  # The length is that of the attention input, after any subsampling.


def _make_builder(file: str, cls: str, config: str, depth: str, **options: Any) -> Callable[[int], nn.Module]:
    def build(layers: int) -> nn.Module:
        settings = getattr(importlib.import_module("transformers"), config)(**{depth: layers}, **options)
        return _import_name(f"transformers.models.{file}.modeling_{file}.{cls}")(settings)

    return build


def _import_name(path: str) -> Any:
    file, _, name = path.rpartition(".")
    return getattr(importlib.import_module(file), name)


def _make_mask(batch: int, length: int) -> Tensor:
    return (torch.arange(length) < length - length // 8).long().repeat(batch, 1)


def _prepare_text(model: Any, batch: int, length: int) -> Callable[[], object]:
    return functools.partial(model, torch.full((batch, length), 5), _make_mask(batch, length))


def _prepare_text_pairs(model: Any, batch: int, length: int) -> Callable[[], object]:
    call: Callable[..., object] = _prepare_text(model, batch, length)
    return functools.partial(call, token_type_ids=_make_mask(batch, length).flip(1))


def _prepare_waveform(model: Any, batch: int, length: int) -> Callable[[], object]:
    samples = 320 * length + 80
    return functools.partial(model, torch.randn(batch, samples), _make_mask(batch, samples))


def _prepare_features(
    width: int, per_frame: int, model: Any, batch: int, length: int
) -> Callable[[], object]:
    return functools.partial(
        model, torch.randn(batch, per_frame * length, width), _make_mask(batch, per_frame * length)
    )


def _prepare_unpadded(width: int, model: Any, batch: int, length: int) -> Callable[[], object]:
    return functools.partial(model, torch.randn(batch, length, width))


def _build_fastspeech2(layers: int) -> nn.Module:
    file = "transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer"
    config = _import_name(f"{file}.FastSpeech2ConformerConfig")(encoder_layers=layers)
    return _import_name(f"{file}.FastSpeech2ConformerEncoder")(config, config.encoder_config)


def _prepare_fastspeech2(model: Any, batch: int, length: int) -> Callable[[], object]:
    return functools.partial(model, torch.randn(batch, length, 384), _make_mask(batch, length)[:, None])


def _build_nemo(layers: int, **options: Any) -> nn.Module:
    subsampling = {"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 256}
    cls = _import_name("nemo.collections.asr.modules.conformer_encoder.ConformerEncoder")
    return cls(80, layers, 512, n_heads=8, conv_kernel_size=9, **subsampling, **options)


def _prepare_nemo(model: Any, batch: int, length: int) -> Callable[[], object]:
    model.set_max_audio_length(8 * length)  # Or the first call would extend its table of positions.
    features = torch.randn(batch, 80, 8 * length)
    return functools.partial(model, audio_signal=features, length=_make_mask(batch, 8 * length).sum(1))


def _build_espnet(layers: int) -> nn.Module:
    return _import_name("espnet2.asr.encoder.conformer_encoder.ConformerEncoder")(80, num_blocks=layers)


def _prepare_espnet(model: Any, batch: int, length: int) -> Callable[[], object]:
    lengths = _make_mask(batch, 4 * length).sum(1)
    lengths[0] = 4 * length  # It requires one sample without padding.
    return functools.partial(model, torch.randn(batch, 4 * length, 80), lengths)


def _build_speechbrain(layers: int) -> nn.Module:
    return _import_name("speechbrain.lobes.models.transformer.Conformer.ConformerEncoder")(
        layers, 512, 2048, 8
    )


def _prepare_speechbrain(model: Any, batch: int, length: int) -> Callable[[], object]:
    x, padded = torch.randn(batch, length, 512), _make_mask(batch, length) == 0
    positions = _import_name("speechbrain.nnet.attention.RelPosEncXL")(512)(x)
    return functools.partial(model, x, src_key_padding_mask=padded, pos_embs=positions)


def _build_borzoi(layers: int) -> nn.Module:
    file = "borzoi_pytorch.pytorch_borzoi_model"
    return _import_name(f"{file}.Borzoi")(_import_name(f"{file}.BorzoiConfig")(depth=layers)).transformer


def _prepare_borzoi(model: Any, batch: int, length: int) -> Callable[[], object]:
    call = _prepare_unpadded(1536, model, batch, length)

    def call_uncached() -> object:
        for module in model.modules():
            if hasattr(module, "positions"):  # It caches those of its first call.
                module.positions = None
        return call()

    return call_uncached


def _build_enformer(layers: int) -> nn.Module:
    return _import_name("enformer_pytorch.modeling_enformer.Enformer").from_hparams(depth=layers).transformer


_LAYERS, _TEXT, _SPEECH = "num_hidden_layers", (2, 512), (1, 1500)
_T5_BASE = {"d_model": 768, "num_heads": 12, "d_ff": 2048, "feed_forward_proj": "gated-gelu"}
_DEBERTA_BASE: dict[str, Any] = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_DEBERTA_BASE |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA_BASE |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
_LOCAL: dict[str, Any] = {"self_attention_model": "rel_pos_local_attn", "att_context_size": [128, 128]}
MODELS = {
    "Flan-T5-base encoder": ModelCase(
        _make_builder("t5", "T5EncoderModel", "T5Config", "num_layers", **_T5_BASE), _prepare_text, _TEXT
    ),
    "DeBERTa-v3-base": ModelCase(
        _make_builder("deberta_v2", "DebertaV2Model", "DebertaV2Config", _LAYERS, **_DEBERTA_BASE),
        _prepare_text,
        _TEXT,
    ),
    "MPNet-base": ModelCase(
        _make_builder("mpnet", "MPNetModel", "MPNetConfig", _LAYERS, max_position_embeddings=2**15),
        _prepare_text,
        _TEXT,
    ),
    "XLNet-large": ModelCase(
        _make_builder("xlnet", "XLNetModel", "XLNetConfig", "n_layer", use_mems_eval=False),
        _prepare_text_pairs,
        _TEXT,
    ),
    "WavLM-base": ModelCase(
        _make_builder("wavlm", "WavLMModel", "WavLMConfig", _LAYERS), _prepare_waveform, _SPEECH
    ),
    "Wav2Vec2-Conformer-base": ModelCase(
        _make_builder("wav2vec2_conformer", "Wav2Vec2ConformerModel", "Wav2Vec2ConformerConfig", _LAYERS),
        _prepare_waveform,
        _SPEECH,
    ),
    "w2v-BERT 2.0": ModelCase(
        _make_builder("wav2vec2_bert", "Wav2Vec2BertModel", "Wav2Vec2BertConfig", _LAYERS),
        functools.partial(_prepare_features, 160, 1),
        _SPEECH,
    ),
    "SeamlessM4T v2 speech encoder": ModelCase(
        _make_builder(
            "seamless_m4t_v2", "SeamlessM4Tv2SpeechEncoder", "SeamlessM4Tv2Config", "speech_encoder_layers"
        ),
        functools.partial(_prepare_features, 160, 1),
        _SPEECH,
    ),
    "Granite Speech encoder": ModelCase(
        _make_builder(
            "granite_speech", "GraniteSpeechCTCEncoder", "GraniteSpeechEncoderConfig", "num_layers"
        ),
        functools.partial(_prepare_unpadded, 160),
        _SPEECH,
    ),
    "FastSpeech2-Conformer encoder": ModelCase(_build_fastspeech2, _prepare_fastspeech2, (2, 512)),
    "Parakeet encoder": ModelCase(
        _make_builder("parakeet", "ParakeetEncoder", "ParakeetEncoderConfig", _LAYERS),
        functools.partial(_prepare_features, 80, 8),
        (2, 375),
    ),
    "Nemotron encoder": ModelCase(
        _make_builder(
            "nemotron_asr_streaming",
            "NemotronAsrStreamingEncoder",
            "NemotronAsrStreamingEncoderConfig",
            _LAYERS,
            num_mel_bins=80,
        ),
        functools.partial(_prepare_features, 80, 8),
        (2, 375),
    ),
    "NeMo FastConformer-large": ModelCase(_build_nemo, _prepare_nemo, (2, 375)),
    "NeMo FastConformer-large, local": ModelCase(
        functools.partial(_build_nemo, **_LOCAL), _prepare_nemo, (2, 375)
    ),
    "ESPnet Conformer": ModelCase(_build_espnet, _prepare_espnet, (2, 750)),
    "SpeechBrain Conformer": ModelCase(_build_speechbrain, _prepare_speechbrain, (2, 750)),
    "Enformer's transformer": ModelCase(
        _build_enformer, functools.partial(_prepare_unpadded, 1536), (1, 1536)
    ),
    "Borzoi's transformer": ModelCase(_build_borzoi, _prepare_borzoi, (1, 4096)),
}


def measure_peaks(
    case: ModelCase, model: nn.Module, batch: int, length: int, *, training: bool = False
) -> str:
    call = case.prepare(model, batch, length)

    def step() -> None:
        with torch.set_grad_enabled(training):
            output: Any = call()
        if training:
            (output if isinstance(output, Tensor) else output[0]).sum().backward()
            model.zero_grad()

    before = measure_peak_bytes(step, torch.device("cpu"))
    sublayers.patch(model)
    after = measure_peak_bytes(step, torch.device("cpu"))
    sublayers.unpatch(model)
    return f"{before / 1e6:,.0f} / {after / 1e6:,.0f}"


def freeze_large_embeddings(model: nn.Module) -> None:
    """A vocabulary's gradient would outweigh a layer."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings > 10_000:
            module.requires_grad_(False)


def measure_rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for name, case in MODELS.items():
        if args.names and not any(part in name for part in args.names):
            continue
        try:
            model = case.build(args.layers).eval()
        except ModuleNotFoundError as error:
            print(f"{name} needs {error.name}", file=sys.stderr)
            continue
        freeze_large_embeddings(model)
        cells = [
            measure_peaks(case, model, *case.default_shape, training=training) for training in (False, True)
        ]
        yield [
            name,
            "{} x {:,}".format(*case.default_shape),
            *cells,
            measure_peaks(case, model, 1, args.long),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part of a model's name; default: all")
    parser.add_argument("--layers", type=int, default=1, help="without gradients, depth adds little")
    parser.add_argument("--long", type=int, default=4096, help="the length of the long sample")
    args = parser.parse_args()
    if args.layers < 1 or args.long < 8:
        parser.error(f"--layers must be at least 1 and --long at least 8, got {args.layers} and {args.long}")
    if unknown := [part for part in args.names if not any(part in name for name in MODELS)]:
        parser.error(f"NAME must be a part of one of {', '.join(MODELS)}, got {unknown[0]!r}")
    header = ["Model", "Usual batch", "Inference", "Training", f"Inference, 1 x {args.long:,}"]
    print_markdown(header, measure_rows(args))


if __name__ == "__main__":
    main()
