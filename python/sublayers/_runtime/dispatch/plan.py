"""Runs one pass for the calls that share a key."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..config import BackendConfig
from ..hardware import get_autocast_dtype
from ..launch import capture, hooks, plan_cache
from . import selection
from .candidates import Candidate, OpPass, PassInputs

logger = logging.getLogger("sublayers")


class Plan:
    """The first run selects a candidate, the second captures its launches, and later runs replay them.

    A capture more than doubles a run's host time, which a length that never recurs should not pay. But in a
    stack of layers every length recurs, so the first run captures if the previous plan of the pass ran twice.
    """

    def __init__(
        self,
        op_pass: OpPass,
        config: BackendConfig,
        device: torch.device,
        bind_inputs: Callable[[Sequence[Tensor]], PassInputs],
        forward_backend: str = "",
    ) -> None:
        self.device = device
        self.backend = ""  # that of the latest run
        self._pass, self._config, self._bind_inputs = op_pass, config, bind_inputs
        self._forward_backend = forward_backend
        self._autocast_device = None if get_autocast_dtype(device) is None else device.type
        self._selection: selection.Selection
        self._compute: Callable[..., list[Tensor]] = self._select_candidate

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._autocast_device is None:
            results = self._compute(*tensors)
        else:
            # The inputs are cast already, and a candidate's float32 intermediates must stay float32.
            torch.set_autocast_enabled(self._autocast_device, False)
            try:
                results = self._compute(*tensors)
            finally:
                torch.set_autocast_enabled(self._autocast_device, True)
        if hooks.registered:
            hooks.notify_hooks(self._selection)
        if logger.isEnabledFor(logging.DEBUG):
            name, candidate, reason, _ = self._selection
            problem = self._bind_inputs(tensors).args.get_problem()
            logger.debug("%s runs %s for %s: %s", name, candidate.name, problem, reason)
        return results

    def _select_candidate(self, *tensors: Tensor) -> list[Tensor]:
        inputs = self._bind_inputs(tensors)
        replay: capture.Compute | None = None
        should_capture = self._pass in plan_cache.recurring_passes
        plan_cache.recurring_passes.discard(self._pass)

        def run_candidate(candidate: Candidate) -> list[Tensor]:
            nonlocal replay
            if not should_capture:
                return inputs.order_results(candidate.run(*inputs))
            results, replay = self._run_and_capture(candidate, tensors)
            return results

        make_warm_call = functools.partial(self._make_warm_call, tensors)
        selected, results = selection.select_and_run(
            self._pass, self._config, inputs, self._forward_backend, make_warm_call, run_candidate
        )
        self._selection, self.backend = selected, selected.candidate.backend
        if selected.is_cacheable:
            self._compute = functools.partial(self._run_second_time, replay)
        return results

    def _run_second_time(self, replay: capture.Compute | None, *tensors: Tensor) -> list[Tensor]:
        plan_cache.recurring_passes.add(self._pass)
        if replay is None:
            results, self._compute = self._run_and_capture(self._selection.candidate, tensors)
            return results
        self._compute = replay
        return replay(*tensors)

    def _make_warm_call(self, tensors: Sequence[Tensor], candidate: Candidate) -> Callable[[], object]:
        return functools.partial(self._run_and_capture(candidate, tensors)[1], *tensors)

    def _run_and_capture(
        self, candidate: Candidate, tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], capture.Compute]:
        bind_inputs = self._bind_inputs

        def run_candidate(*tensors: Tensor) -> list[Tensor]:
            inputs = bind_inputs(tensors)
            return inputs.order_results(candidate.run(*inputs))

        if candidate.name == "torch":  # it loops over blocks, so generated code would grow with the length
            return run_candidate(*tensors), run_candidate
        results, replay = capture.capture_launches(run_candidate, tensors)
        return results, replay or run_candidate
