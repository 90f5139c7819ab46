"""Snapshots of a model, so that whatever a step or a patch does to it can be undone."""

import copy
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINER_NAMES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))


def get_model_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


class ModuleSnapshot:
    """Each module's class and attributes: its mode, its patch, and its tensors, children and hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (module, type(module), vars(module), dict(vars(module))) for module in model.modules()
        ]
        containers = (attributes.get(name) for *_, attributes in self._modules for name in _CONTAINER_NAMES)
        self._containers = [
            (container, copy.copy(container)) for container in containers if isinstance(container, dict | set)
        ]

    def restore(self) -> None:
        for module, cls, instance_dict, attributes in self._modules:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", instance_dict)  # `patch` replaces the object.
            vars(module).clear()
            vars(module).update(attributes)
        for container, content in self._containers:
            container.clear()
            container.update(content)


class TensorSnapshot:
    """The values of tensors, on the CPU. Version counters would miss a write through `.data`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._values = [
            (tensor, tensor.data, tensor.data.to("cpu", copy=True))
            for tensor in tensors
            if type(tensor.data) is Tensor
            and tensor.layout in (torch.strided, torch.sparse_coo)
            and not tensor.is_meta
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, data, values in self._values:
            if data.is_sparse:
                tensor.data = values.to(data.device, copy=True)
                continue
            if tensor.device != data.device or tensor.dtype != data.dtype or not tensor.is_set_to(data):
                tensor.data = data
            # A needless write would invalidate the graphs that have saved the tensor.
            if not data.equal(values.to(data.device)):
                tensor.copy_(values)


class ModelSnapshot:
    """The structure, the values of parameters, buffers and gradients, and the random state."""

    def __init__(self, model: nn.Module) -> None:
        self._structure = ModuleSnapshot(model)
        self._parameters = [(each, each.requires_grad, each.grad) for each in model.parameters()]
        tensors = [*get_model_tensors(model), *(grad for *_, grad in self._parameters if grad is not None)]
        self._tensors = TensorSnapshot(tensors)
        self._generators: list[tuple[Any, Any]] = [
            (random.setstate, random.getstate()),
            (torch.set_rng_state, torch.get_rng_state()),
        ]
        if torch.cuda.is_initialized():
            self._generators.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if numpy := sys.modules.get("numpy"):  # transformers draws SpecAugment's masks from it
            self._generators.append((numpy.random.set_state, numpy.random.get_state()))

    @torch.no_grad()
    def restore(self) -> None:
        self._structure.restore()
        for parameter, *_ in self._parameters:
            parameter.grad = None
        self._tensors.restore()
        for parameter, requires_grad, grad in self._parameters:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = grad
        for set_state, state in self._generators:
            set_state(state)
