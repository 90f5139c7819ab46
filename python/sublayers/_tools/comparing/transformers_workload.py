"""A training step of a transformers model of text, speech or images, or its `generate`."""

import math
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..options import UsageError
from .workloads import (
    Request,
    Workload,
    add_lora,
    check_memory,
    get_first_line,
    import_library,
    make_load_error,
    make_training_step,
)

_LANGUAGE_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT")
_HEADS = {  # the name of a mapping of transformers -> that of its auto class
    **dict(zip(_LANGUAGE_HEADS, ("Seq2SeqLM", "CausalLM", "MaskedLM", "ImageTextToText"), strict=True)),
    "SPEECH_SEQ_2_SEQ": "SpeechSeq2Seq",
    "CTC": "CTC",
    "IMAGE_CLASSIFICATION": "ImageClassification",
    "TEXT_ENCODING": "TextEncoding",  # T5EncoderModel, for which AutoModel would add a decoder
}
_SAMPLES_PER_FRAME = 320  # of the models that take a waveform
_IGNORED_LABEL = -100
_DECODER_TOKENS = 32  # of those that transcribe


def load_workload(request: Request) -> Workload:
    transformers = import_library("transformers", repr(request.name))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _load_config(transformers, request)
    head = _find_head(transformers, config)
    auto = getattr(transformers, f"AutoModelFor{_HEADS[head]}" if head else "AutoModel")
    options = {"dtype": request.dtype, "trust_remote_code": False}
    try:
        with torch.device("meta"):
            meta_model = auto.from_config(config, **options)
    except KeyError as error:  # its message is just the name, such as an activation's
        fields = [field for field, value in config.get_text_config().to_dict().items() if value in error.args]
        reason = f"transformers does not know {error}" + "".join(f" for {field}" for field in fields[:1])
        raise make_load_error(request, "config", reason) from None
    except Exception as error:  # a model's constructor may raise anything at a bad config
        raise make_load_error(request, "config", error) from None
    shape = _get_input_shape(request, meta_model)
    _check_support(request, meta_model)
    check_memory(
        request,
        meta_model,
        _estimate_activations(request, meta_model, shape, has_logits=head in _LANGUAGE_HEADS),
    )

    if request.random_weights:
        with request.device:
            model = auto.from_config(config, **options)
    else:
        model = _load_pretrained(auto, request, options).to(request.device)
    if request.checkpointing:
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable()  # Newer releases of transformers have the first name.
    inputs = _make_inputs(
        request, model, shape, has_labels=head in _LANGUAGE_HEADS and not request.new_tokens
    )
    step = make_training_step(request, inputs, _call_model)
    if request.new_tokens:
        step = _make_generation_step(inputs, request.new_tokens)
    for part in () if request.new_tokens else (model.config, model.config.get_text_config()):
        part.use_cache = False
    return Workload(add_lora(model, request.lora).train(not request.new_tokens), step, shape)


def _load_config(transformers: Any, request: Request) -> Any:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    name, exists = request.name, os.path.exists(request.name)
    if os.path.isfile(name):
        parent = str(Path(name).parent)
        raise UsageError(f"{name!r} is a file: pass the directory that holds config.json, such as {parent!r}")
    if not exists:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UsageError(
                f"the directory {name!r} does not exist, and that is no model name of timm or the Hub"
            ) from None
    if exists and not Path(name, "config.json").is_file():
        raise UsageError(f"the directory {request.name!r} has no config.json")
    try:
        return transformers.AutoConfig.from_pretrained(request.name, trust_remote_code=False)
    except Exception as error:
        if isinstance(error, OSError) and not exists:
            message = f"found no directory, timm model or model on the Hub named {request.name!r}"
            raise UsageError(f"{message}: {get_first_line(error)}") from None
        raise make_load_error(request, "config", error) from None


def _load_pretrained(auto: Any, request: Request, options: dict[str, Any]) -> Any:
    """The model, if the weights fit its config. transformers fills those that do not with random values."""
    try:
        model, report = auto.from_pretrained(
            request.name, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the hub, safetensors and pickle each have types of their own
        if "`CONVERSION`" in str(error):  # it refers to a report that is only logged
            raise make_load_error(
                request,
                "weights",
                "some tensors, such as the experts', are missing or cannot be merged into the model's layout",
            ) from None
        raise make_load_error(request, "weights", error) from None
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, expected = mismatched[0]
        reason = f"{key} has the shape {list(stored)}, but config.json gives {list(expected)}"
        raise make_load_error(request, "weights", reason)
    # A valid checkpoint may lack a head or a pooler, but no part of a numbered layer.
    if missing := [key for key in report["missing_keys"] if re.search(r"\.\d+\.", key)]:
        raise make_load_error(
            request, "weights", f"they lack {_summarize_keys(missing)}, which config.json requires"
        )
    if report["missing_keys"]:
        print(f"Not in the checkpoint, and so newly initialised: {_summarize_keys(report['missing_keys'])}")
    if report["unexpected_keys"]:
        print(f"In the checkpoint, but not in the model: {_summarize_keys(report['unexpected_keys'])}")
    return model


def _summarize_keys(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _find_head(transformers: Any, config: Any) -> str | None:
    """The kind of head that the checkpoint has, or else the first that its architecture can have."""
    mappings = {head: getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS}
    classes = {head: mapping[type(config)] for head, mapping in mappings.items() if type(config) in mapping}
    if config.architectures:
        return next(
            (head for head, cls in classes.items() if getattr(cls, "__name__", "") in config.architectures),
            None,
        )
    return next(iter(classes), None)


def _check_support(request: Request, meta_model: Any) -> None:
    name = type(meta_model).__name__
    if request.new_tokens and not meta_model.can_generate():
        raise UsageError(f"--generate needs a model that generates, and {request.name!r} is a {name}")
    if request.ragged and meta_model.main_input_name != "input_ids":
        raise UsageError(f"--ragged is for models of text, and {request.name!r} is a {name}")
    if request.checkpointing and not meta_model.supports_gradient_checkpointing:
        raise UsageError(f"--checkpointing is not supported by {name}")


def _get_input_shape(request: Request, meta_model: Any) -> tuple[int, ...]:
    on_gpu, kind = request.device.type == "cuda", meta_model.main_input_name
    config = getattr(meta_model.config, "encoder_config", None) or meta_model.config
    batch = request.batch or (4 if on_gpu or request.ragged else 1)
    length = request.length or (1024 if on_gpu else 128)
    if kind == "input_ids":
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
        # DeBERTa-v3 has no absolute positions.
        is_bounded = positions > 0 and getattr(config, "position_biased_input", True)
        max_length = positions - (request.new_tokens or 0) if is_bounded else math.inf
        if (request.length or 1) > max_length:
            raise UsageError(
                f"--length and the new tokens must fit the model's {positions} positions, got {length}"
            )
        return batch, request.length or int(
            min(length, max(max_length // 2, 1) if max_length < length + 2 else length)
        )
    if kind == "input_values":
        return batch, length * _SAMPLES_PER_FRAME
    if kind == "input_features" and hasattr(config, "max_source_positions") and config.is_encoder_decoder:
        fixed: tuple[int, ...] = batch, config.num_mel_bins, 2 * config.max_source_positions  # Whisper's
    elif kind == "input_features" and (
        features := getattr(config, "feature_projection_input_dim", None)
        or getattr(config, "num_mel_bins", None)
    ):
        return batch, length, features
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        fixed = batch, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    else:
        raise UsageError(
            f"cannot generate an input for a {type(meta_model).__name__}: call sublayers.compare with yours"
        )
    if request.length:
        raise UsageError(
            f"--length does not apply to {request.name!r}, whose input has the shape {list(fixed[1:])}"
        )
    return fixed


def _estimate_activations(request: Request, meta_model: Any, shape: tuple[int, ...], has_logits: bool) -> int:
    """At least the input, and of a text model the logits and some states of each layer."""
    if meta_model.main_input_name != "input_ids":
        return math.prod(shape)
    config = meta_model.config.get_text_config()
    states = getattr(config, "hidden_size", 1)
    if request.new_tokens:
        return math.prod(shape) * states
    states *= getattr(config, "num_hidden_layers", 1) * (1 if request.checkpointing else 8)
    return math.prod(shape) * (states + has_logits * 3 * config.vocab_size)


def _make_inputs(request: Request, model: Any, shape: tuple[int, ...], has_labels: bool) -> dict[str, Tensor]:
    def make_tokens(*shape: int) -> Tensor:
        # Special tokens, such as an image's, are mostly in the upper half.
        return torch.randint(
            max(model.config.get_text_config().vocab_size // 2, 1), shape, device=request.device
        )

    kind = model.main_input_name
    options: dict[str, Any] = {"device": request.device, "dtype": request.dtype}
    main = make_tokens(*shape) if kind == "input_ids" else torch.randn(shape, **options)
    inputs = {kind: main}
    if has_labels:
        inputs["labels"] = main
    if model.config.is_encoder_decoder and not request.new_tokens:
        inputs["decoder_input_ids"] = (
            make_tokens(*shape) if kind == "input_ids" else make_tokens(shape[0], _DECODER_TOKENS)
        )
    if request.ragged:
        mask = _make_ragged_mask(shape[0], shape[1], request.device)
        inputs["attention_mask"] = mask.flip(1) if request.new_tokens else mask  # `generate` pads on the left
        if has_labels:
            inputs["labels"] = main.masked_fill(mask == 0, _IGNORED_LABEL)
    elif kind == "input_ids" and request.new_tokens:
        inputs["attention_mask"] = torch.ones_like(main)  # or a token that equals the padding would be masked
    return inputs


def _make_ragged_mask(batch: int, length: int, device: torch.device) -> Tensor:
    """The lengths descend evenly from `length` to `length / batch`."""
    lengths = torch.arange(batch, 0, -1, device=device) * length / batch
    return (torch.arange(length, device=device) < lengths[:, None]).long()


def _call_model(model: nn.Module, **inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    outputs = model(**inputs, return_dict=True)
    output, loss = outputs["logits"] if "logits" in outputs else outputs[0], outputs.get("loss")
    # `unpad` changes the padded positions. In training, a model's own loss already excludes them.
    if "attention_mask" in inputs and (loss is None or not model.training):
        output = output * inputs["attention_mask"][..., None].to(output.dtype)
    return output, loss


def _make_generation_step(inputs: dict[str, Tensor], new_tokens: int) -> Callable[[nn.Module], Tensor]:
    """Returns the last logits. The tokens are forced, since after one near tie two texts would diverge."""

    def step(model: Any) -> Tensor:
        last: list[Tensor] = []

        def force_token(tokens: Tensor, scores: Tensor) -> Tensor:
            last[:] = [scores]
            forced = torch.zeros_like(scores)
            forced[:, (scores.shape[1] // 4 + tokens.shape[1]) % scores.shape[1]] = 1
            return forced

        model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            eos_token_id=None,
            logits_processor=[force_token],
        )
        return last[0]

    return step
