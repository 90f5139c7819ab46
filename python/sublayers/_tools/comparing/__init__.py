"""`compare`: what `patch` does to one step of a user's own model."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.checks import check_bool, is_dtensor
from ...adapters import patch, unpatch
from ..bench.memory import measure_peak_bytes
from .difference import Results, collect_results, compute_relative_difference
from .optimizers import OptimizerSnapshot
from .report import Comparison, Measurement
from .routes import trace_routes
from .state import ModelSnapshot, ModuleSnapshot, get_model_tensors


def compare[Model: nn.Module](
    model: Model,
    step: Callable[[Model], Tensor],
    *,
    runs: int = 10,
    compile: bool = False,
    **patch_options: Any,
) -> Comparison:
    """Measure one step of `model` without and with `patch`, and leave the model as it was.

    Parameters, gradients, buffers, modes, hooks, the patch state and the random states of PyTorch, NumPy and
    Python are restored, also when `step` raises. So is every `Optimizer` that `step` uses, with its
    parameters outside the model, its schedulers and any `GradScaler`. For that, the CPU holds a copy of the
    weights, the optimisers' state and both models' gradients. Other objects, such as a data iterator, are not
    restored.

    Args:
        model: The model, patched or not.
        step: Takes the model and returns a tensor, such as the loss or the logits. It may call backward, and
            starts with no gradients. It is called `2 * runs + 7` times.
        runs: The timed steps of each model. They alternate, after a warm-up that compiles.
        compile: Pass `torch.compile(model)` to `step`, for both models. `routes` is of an eager step.
        **patch_options: The keywords of `patch`.

    Returns:
        A result that prints as a table, with these attributes.

        - `original` and `patched` are measured in the model's own mode. `median_ms` and `spread_ms` are the
          median and interquartile range of the wall time. `peak_bytes` is the peak tensor memory beyond what
          existed before the step, summed over the GPUs.
        - `difference` is the norm of the difference between the returned tensors, over the original's norm.
          It comes from one more step in eval mode, with the same weights and random state.
        - `grad_difference` is the same for all gradients together, or None if there are none.
        - `routes` gives, for each module that was patched, was skipped or ran an op, what was fused and each
          pass's candidate with the reason for it, or why the original ran. Inside `torch.compile` the modules
          cannot be told apart.

    Raises:
        TypeError: An argument has the wrong type, or `step` returns no tensor.
        ValueError: `runs` is below 1, or the model is lazy, is sharded by FSDP2 or tensor parallelism, or is
            on neither the CPU nor CUDA devices.
    """
    _check_arguments(model, step, runs)
    devices = _get_devices(model)
    parameters = list(model.parameters())

    compiled: Any = torch.compile(model) if check_bool("compile", compile) else model

    def run_step(is_eager: bool = False) -> Tensor:
        result = step(model if is_eager else compiled)
        if not isinstance(result, Tensor):
            raise TypeError(f"step must return a tensor, such as the loss, got {type(result).__name__}")
        return result

    def reset_model(modules: ModuleSnapshot) -> None:
        modules.restore()
        for parameter in parameters:
            parameter.grad = None

    def warm_up(modules: ModuleSnapshot) -> ModuleSnapshot:
        reset_model(modules)
        run_step()
        return ModuleSnapshot(model)  # with what the first step has cached on its modules

    def evaluate(modules: ModuleSnapshot) -> Results:
        snapshot.restore()
        optimizers.restore()
        reset_model(modules)
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates these in training mode only
                module.training, module.dropout = True, 0.0
        return collect_results(run_step, parameters)

    snapshot, optimizers = ModelSnapshot(model), OptimizerSnapshot(model)
    try:
        unpatch(model)
        original = ModuleSnapshot(model)
        report = patch(model, **patch_options)
        cold = original, ModuleSnapshot(model)

        warm = [warm_up(modules) for modules in cold]
        reset_model(warm[1])
        routes = trace_routes(model, report, lambda: run_step(is_eager=True))
        peaks = []
        times: list[list[float]] = [[], []]
        for modules in warm:
            reset_model(modules)
            peaks.append(measure_peak_bytes(run_step, *devices))
        for _ in range(runs):  # interleaved, so that clock or load drift affects both equally
            for modules, milliseconds in zip(warm, times, strict=True):
                reset_model(modules)
                milliseconds.append(_measure_ms(run_step, devices))
        expected, actual = map(evaluate, cold)
    finally:
        optimizers.close()
        snapshot.restore()
        optimizers.restore()

    return Comparison(
        original=_make_measurement(times[0], peaks[0]),
        patched=_make_measurement(times[1], peaks[1]),
        difference=compute_relative_difference({0: actual.output}, {0: expected.output}),
        grad_difference=(
            compute_relative_difference(actual.gradients, expected.gradients)
            if actual.gradients or expected.gradients
            else None
        ),
        routes=routes,
    )


def _check_arguments(model: object, step: object, runs: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not callable(step):
        raise TypeError(f"step must be a function of the model, got {type(step).__name__}")
    if not isinstance(runs, int) or isinstance(runs, bool):
        raise TypeError(f"runs must be an int, got {type(runs).__name__}")
    if runs < 1:
        raise ValueError(f"runs must be at least 1, got {runs}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"model must be initialised, but {name} is lazy: call the model once first")
        if is_dtensor(tensor):  # FSDP swaps parameters by a state of its own, which cannot be restored
            raise ValueError(f"model must not be sharded, but {name} is a DTensor: compare before sharding")


def _get_devices(model: nn.Module) -> list[torch.device]:
    """The model's GPUs, or else the CPU."""
    devices = {tensor.device for tensor in get_model_tensors(model)}
    if (kinds := {device.type for device in devices}) == {"meta"} or kinds - {"cpu", "cuda", "meta"}:
        raise ValueError(f"model must be on the CPU or on CUDA devices, got {', '.join(sorted(kinds))}")
    return [device for device in devices if device.type == "cuda"] or [torch.device("cpu")]


def _measure_ms(run: Callable[[], object], devices: list[torch.device]) -> float:
    """By the wall clock, since a model's step may wait on the host as much as on the GPU."""

    def read_clock() -> float:
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return time.perf_counter()

    start = read_clock()
    run()
    return 1e3 * (read_clock() - start)


def _make_measurement(times: list[float], peak: int) -> Measurement:
    lower, median, upper = statistics.quantiles(times, method="inclusive") if len(times) > 1 else 3 * times
    return Measurement(median_ms=median, spread_ms=upper - lower, peak_bytes=peak)
