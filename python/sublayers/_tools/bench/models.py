"""The loss and the gradients of one model of each family.

"eager" is the same model on the PyTorch backend. Dropout is off, so that the results can be compared.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import models
from ..._runtime.config import use_backend
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from .case import Case, Workload
from .timm_models import MODEL_TOLERANCE_SCALE, get_checked_parameters

_SMALL = {"width": 64, "hidden": 192}
_NO_DROPOUT = {"dropout_p": 0.0}
_SANDWICH = {"feed_forward": "swiglu", "inner_dropout_p": 0.0, **_NO_DROPOUT}


def get_cases(small: bool) -> list[Case]:
    if small:
        text = {"vocab_size": 256, **_SMALL}
        return [
            _make_case("mixer_b16", (2, 3, 64, 64), depth=2, image_size=64, drop_path_p=0.0, **_SMALL),
            _make_case("gmlp_s16", (2, 3, 64, 64), depth=2, image_size=64, drop_path_p=0.0, **_SMALL),
            _make_case("gmlp_base", (2, 32), depth=2, **text),
            _make_case("amlp_base", (2, 32), depth=2, **text),
            _make_case("txl_enwik8_base", (2, 32), depth=2, **text, **_NO_DROPOUT),
            _make_case("sandwich", (2, 32), order="ssff", heads=2, **text, **_SANDWICH),
        ]
    return [
        _make_case("mixer_b16", (256, 3, 224, 224), drop_path_p=0.0),
        _make_case("gmlp_s16", (256, 3, 224, 224), drop_path_p=0.0),
        _make_case("gmlp_base", (32, 512)),
        _make_case("amlp_base", (32, 512)),
        _make_case("txl_enwik8_base", (22, 512), **_NO_DROPOUT),
        _make_case("sandwich", (16, 1024), **_SANDWICH),
    ]


def _make_case(name: str, shape: tuple[int, ...], **overrides: Any) -> Case:
    def make_arguments(factory: TensorFactory) -> Arguments:
        return {"noise": factory.normal(*shape)}  # Images, or what tokens are made from.

    def prepare_fused(arguments: Arguments) -> Workload:
        noise = arguments["noise"]
        torch.manual_seed(0)
        model = models.create(name, device=noise.device, dtype=noise.dtype, **overrides)
        losses = _make_image_loss(model, noise) if noise.ndim == 4 else _make_text_loss(model, noise)
        return Workload(losses, get_checked_parameters(model))

    def prepare_eager(arguments: Arguments) -> Workload:
        with use_backend("torch"):
            workload = prepare_fused(arguments)

        def compute_losses() -> Tensor:
            with use_backend("torch"):
                return workload.forward()

        return workload._replace(forward=compute_losses)

    implementations = {"eager": prepare_eager, "sublayers": prepare_fused}
    sample = Sample(name, make_arguments)
    return Case("model", sample, implementations, ("train",), tolerance_scale=MODEL_TOLERANCE_SCALE)


def _make_image_loss(model: Any, images: Tensor) -> Callable[[], Tensor]:
    model.head.reset_parameters()  # It starts at zero, and would block all gradients.
    labels = torch.arange(len(images), device=images.device)
    return lambda: F.cross_entropy(model(images), labels, reduction="none")


def _make_text_loss(model: nn.Module, noise: Tensor) -> Callable[[], Tensor]:
    tokens = noise.argsort(stable=True) % 256
    targets = tokens.roll(-1, 1)
    if hasattr(model, "set_memory"):
        _, memory = model(tokens)
        return lambda: model(tokens, memory, targets=targets)[0]
    return lambda: F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), reduction="none")
