"""Detects that weights changed after a cache was computed from them.

Version counters miss a fused optimiser's step, and `torch.compile` cannot read them. So optimiser steps and
`load_state_dict` set a boolean, on which a compiled graph is guarded without recompiling for each change.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._runtime import compat

Versions = dict[int, int]  # id of a parameter -> its version counter


class Generation:
    """One state of a layer's weights, shared by the caches that were computed from it."""

    def __init__(self, layer: weakref.ref[nn.Module]) -> None:
        self.layer, self.has_cache, self.is_stale = layer, False, False


class WeightTracker:
    """Holds the current generation of the children `child_names` of `layer`."""

    def __init__(self, layer: nn.Module, child_names: tuple[str, ...]) -> None:
        self.generation, self._child_names = Generation(weakref.ref(layer)), child_names
        _register_step_hook()
        _trackers.add(self)

    def invalidate_caches(self) -> None:
        self.generation.is_stale = True
        self.generation = Generation(self.generation.layer)

    def get_parameters(self) -> Iterator[nn.Parameter]:
        if (layer := self.generation.layer()) is not None:
            for name in self._child_names:
                yield from getattr(layer, name).parameters()

    def read_versions(self) -> Versions | None:
        """None while compiling. Sharded and offloaded parameters are omitted, as each call replaces them."""
        if torch.compiler.is_compiling():
            return None
        return {
            id(parameter): parameter._version
            for parameter in self.get_parameters()
            if type(parameter) is nn.Parameter and not parameter.is_meta and not parameter.is_inference()
        }


_trackers: weakref.WeakSet[WeightTracker] = weakref.WeakSet()


@functools.cache
def _register_step_hook() -> None:
    register_optimizer_step_post_hook(_invalidate_stepped_weights)


@compat.disable_dynamo
def _invalidate_stepped_weights(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    trackers = [tracker for tracker in list(_trackers) if tracker.generation.has_cache]
    if not trackers:
        return
    stepped_ids = {
        id(parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad or parameter.grad is not None
    }
    for tracker in trackers:
        if not stepped_ids.isdisjoint(map(id, tracker.get_parameters())):
            tracker.invalidate_caches()
