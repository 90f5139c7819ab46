"""The state that modules had in forward, for a backward pass that calls them again."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._runtime import compat
from .._runtime.autograd.checkpointing import repeat_decision
from .._runtime.compat import BASE_TENSOR_TYPES

_CONTAINER_TYPES = (dict, OrderedDict, list, set)


class ModuleSnapshot:
    """The attributes, parameters, hooks and training flags of `modules`, without a copy of any tensor.

    `functional_call`, `eval()` or peft's `set_adapter` may have changed them by the time of backward.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._states: list[tuple[nn.Module, dict[str, Any]]] = []
        self._versions: list[tuple[nn.Module, str, Tensor, int]] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Record the state at the end of the block, which includes any lazy initialisation."""
        targets = [self]
        if compat.in_checkpoint():
            # That checkpoint lets weights be freed or recomputed, so its replay records for its forward.
            in_forward = repeat_decision("snapshot", self)
            targets = [] if in_forward is self else [self, in_forward]
        try:
            yield
        finally:  # A replay ends with an exception.
            for snapshot in targets:
                snapshot._capture(self._modules)

    @contextlib.contextmanager
    def restore(self) -> Iterator[None]:
        """Give the modules their recorded state, if there is one yet, for the duration of the block."""
        self._check_weights()
        current = [(module, vars(module)) for module, _ in self._states]
        try:
            _set_states(self._states)
            yield
        finally:
            _set_states(current)

    def _capture(self, modules: Sequence[nn.Module]) -> None:
        self._states = [(module, _copy_state(module)) for module in modules]
        # Autograd, too, checks no version of a tensor that it saves through hooks. A module may update its
        # own buffers, and moving it gives a tensor subclass another version.
        self._versions = [
            (module, name, tensor, tensor._version)
            for module in (() if compat.has_saved_tensor_hooks() else modules)
            for name, tensor in module._parameters.items()
            if tensor is not None and type(tensor) in BASE_TENSOR_TYPES and not tensor.is_inference()
        ]

    def _check_weights(self) -> None:
        for module, name, tensor, version in self._versions:
            if tensor._version != version:
                raise RuntimeError(
                    f"the {name} of a {type(module).__name__} was modified in place after forward, but "
                    "with recompute or chunk_tokens sublayers needs it unchanged in backward"
                )
        for module, state in self._states:  # peft merges through `.data`, which changes no version.
            if (merged_adapters := vars(module).get("merged_adapters")) != state.get("merged_adapters"):
                raise RuntimeError(
                    f"the merged adapters of a LoRA layer changed from {state['merged_adapters']} to "
                    f"{merged_adapters} after forward, but with recompute or chunk_tokens sublayers needs "
                    "its base weight unchanged in backward"
                )


def find_trainable_tensors(state: dict[str, Any]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """(container, name, tensor) for a module's `__dict__`. FSDP and DataParallel use plain attributes."""
    return [
        (container, name, tensor)
        for container in (state, state["_parameters"])
        for name, tensor in container.items()
        if type(tensor) in BASE_TENSOR_TYPES and tensor.requires_grad and not tensor.is_meta
    ]


def _copy_state(module: nn.Module) -> dict[str, Any]:
    state = {name: v.copy() if type(v) in _CONTAINER_TYPES else v for name, v in vars(module).items()}
    for container, name, tensor in find_trainable_tensors(state):
        container[name] = tensor.detach().requires_grad_()  # The original may be frozen before backward.
    return state


def _set_states(states: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for module, state in states:
        object.__setattr__(module, "__dict__", state)
