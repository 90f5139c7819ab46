"""A training step of one of timm's image models."""

from typing import Any

import torch

from ..options import UsageError
from .workloads import (
    Request,
    Workload,
    add_lora,
    check_memory,
    import_library,
    make_load_error,
    make_training_step,
)


def load_workload(request: Request, name: str) -> Workload:
    if request.new_tokens or request.length:
        flag = "--generate" if request.new_tokens else "--length"
        raise UsageError(f"{flag} is for models of sequences, and {request.name!r} takes images")
    if request.ragged:
        raise UsageError(f"--ragged is for models of text, and {request.name!r} takes images")
    timm = import_library("timm", repr(request.name))

    def create(pretrained: bool) -> Any:
        try:
            return timm.create_model(name, pretrained=pretrained)
        except Exception as error:  # timm and the hub raise many types
            raise make_load_error(request, "weights" if pretrained else "config", error) from None

    with torch.device("meta"):
        meta_model = create(pretrained=False)
    batch = request.batch or (64 if request.device.type == "cuda" else 2)
    shape = torch.Size([batch, *meta_model.pretrained_cfg["input_size"]])
    check_memory(request, meta_model, shape.numel())

    model = create(pretrained=not request.random_weights)
    if request.random_weights and hasattr(head := model.get_classifier(), "reset_parameters"):
        head.reset_parameters()  # Some start at zero, and would block all gradients.
    if request.checkpointing:
        try:
            model.set_grad_checkpointing()
        except (AssertionError, AttributeError):
            raise UsageError(f"{request.name!r} does not support --checkpointing") from None
    model = add_lora(model.to(request.device, request.dtype), request.lora).train()
    inputs = {"images": torch.randn(shape, device=request.device, dtype=request.dtype)}
    return Workload(
        model, make_training_step(request, inputs, lambda model, images: (model(images), None)), tuple(shape)
    )
