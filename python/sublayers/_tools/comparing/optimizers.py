"""Restores the optimisers, schedulers and gradient scalers that a step uses."""

import gc
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._core import compat
from .state import TensorSnapshot


class OptimizerSnapshot:
    """Records from its construction until `close`.

    Schedulers and scalers have no hooks, and may change an optimiser before its step. So the hyperparameters
    of all that exist are recorded at once. An optimiser's large state is copied only before its first step.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameter_ids, self._thread_id = set(map(id, model.parameters())), threading.get_ident()
        self._hyperparameters = [
            (instance, _AttributeSnapshot(instance, _get_state_ids(instance)))
            for instance in gc.get_objects()
            if issubclass(type(instance), Optimizer | LRScheduler | GradScaler)
        ]
        # Weak, or an optimiser that `step` creates would outlive the step and occupy memory.
        self._states: weakref.WeakKeyDictionary[Optimizer, _AttributeSnapshot] = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._record_state)

    def close(self) -> None:
        self._hook.remove()

    def restore(self) -> None:
        for snapshot in list(self._states.values()):
            snapshot.restore()
        for instance, snapshot in self._hyperparameters:
            optimizer = getattr(instance, "optimizer", instance)
            if not isinstance(optimizer, Optimizer) or self._is_used(optimizer):
                snapshot.restore()

    @compat.disable_dynamo
    def _record_state(self, optimizer: Optimizer, *arguments: Any) -> None:
        # Another thread may be training another model.
        is_in_step = threading.get_ident() == self._thread_id or self._updates_model(optimizer)
        if is_in_step and optimizer not in self._states:
            self._states[optimizer] = _AttributeSnapshot(optimizer, self._parameter_ids)

    def _is_used(self, optimizer: Optimizer) -> bool:
        return optimizer in self._states or self._updates_model(optimizer)

    def _updates_model(self, optimizer: Optimizer) -> bool:
        return not self._parameter_ids.isdisjoint(map(id, _get_parameters(optimizer)))


class _AttributeSnapshot:
    """An object's attributes, and the dicts, lists and tensors in them other than `excluded_ids`."""

    def __init__(self, instance: object, excluded_ids: Collection[int]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        tensors, visited_ids = [], set(excluded_ids)
        pending: list[Any] = [vars(instance)]
        while pending:
            value = pending.pop()
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if isinstance(value, dict | list):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            if isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
            elif hasattr(type(value), "__tensor_flatten__"):  # such as a quantised optimiser's state
                pending += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            elif isinstance(value, Tensor):
                tensors.append(value)
        self._tensors = TensorSnapshot(tensors)

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        self._tensors.restore()


def _get_parameters(optimizer: object) -> Iterator[Tensor]:
    # An optimiser whose constructor raised has no groups.
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])


def _get_state_ids(instance: object) -> set[int]:
    """The ids of an optimiser's parameters and of their state."""
    return {id(getattr(instance, "state", None)), *map(id, _get_parameters(instance))}
