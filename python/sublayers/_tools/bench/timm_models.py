"""Whole timm models, before and after `patch`.

Channels-last images are eager's best case: they make timm's residual stream contiguous.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._testing.opinfo import Arguments, Sample
from ...adapters import patch
from .case import Case, Implementation, SkipError, Workload

# Rounding compounds with depth and flips ReLUs: in bfloat16, two correct runs of a 12-layer
# Transformer-XL differ by 7% in some gradients.
MODEL_TOLERANCE_SCALE = 4


def get_cases(small: bool) -> list[Case]:
    if small:
        return [drop_compiled(_make_case(name, 2, 64, 2, 64)) for name in ("mixer-small", "gmlp-small")]
    return [_make_case("mixer-b16", 256, 224, 12, 768), _make_case("gmlp-s16", 256, 224, 30, 256)]


def drop_compiled(case: Case) -> Case:
    """Compiling a whole model, however small, takes a CPU a minute."""
    uncompiled = {name: build for name, build in case.implementations.items() if "compile" not in name}
    return case._replace(implementations=uncompiled)


def get_checked_parameters(model: nn.Module) -> list[nn.Parameter]:
    """All but Mixer's last token bias. Every norm cancels it, so its gradient is rounding noise."""
    return [p for name, p in model.named_parameters() if not name.endswith("mlp_tokens.fc2.bias")]


def _make_case(name: str, batch: int, image_size: int, depth: int, width: int) -> Case:
    def make_variant(prepare: Callable[[Any], Any], layout: torch.memory_format) -> Implementation:
        def build(arguments: Arguments) -> Workload:
            images = arguments["images"].contiguous(memory_format=layout)
            model = _create_model(name.startswith("gmlp"), image_size, depth, width).to(
                images.device, images.dtype
            )
            forward = prepare(model)
            return Workload(lambda: forward(images), get_checked_parameters(model))

        return build

    contiguous, channels_last = torch.contiguous_format, torch.channels_last
    return Case(
        "timm",
        Sample(name, lambda factory: {"images": factory.normal(batch, 3, image_size, image_size)}),
        {
            "eager": make_variant(lambda model: model, contiguous),
            "sublayers": make_variant(patch_model, contiguous),
            "eager-nhwc": make_variant(lambda model: model, channels_last),
            "sublayers-nhwc": make_variant(patch_model, channels_last),
            "torch.compile": make_variant(_compile_model, channels_last),
            "sublayers-compiled": make_variant(
                lambda model: _compile_model(patch_model(model)), channels_last
            ),
        },
        tolerance_scale=MODEL_TOLERANCE_SCALE,
    )


def _create_model(is_gated: bool, image_size: int, depth: int, width: int) -> nn.Module:
    try:
        timm = importlib.import_module("timm")
    except ImportError as error:
        raise SkipError("timm is not installed") from error
    mixers = timm.models.mlp_mixer
    gmlp_options = {
        "block_layer": mixers.SpatialGatingBlock,
        "mlp_layer": timm.layers.GatedMlp,
        "mlp_ratio": 6,
    }
    torch.manual_seed(0)
    model = mixers.MlpMixer(
        img_size=image_size, num_blocks=depth, embed_dim=width, **(gmlp_options if is_gated else {})
    )
    model.head.reset_parameters()  # timm's is zero, and would block all gradients.
    return model


def patch_model(model: nn.Module) -> nn.Module:
    if skipped := patch(model).skipped:
        raise RuntimeError(f"patch skipped {skipped}")
    return model


def _compile_model(model: nn.Module) -> Any:
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, dynamic=False)
