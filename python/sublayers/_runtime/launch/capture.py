"""Captures what a candidate does, so that later calls with the same key only allocate and launch.

A candidate is ordinary PyTorch code that computes views, grids and scalars. One run under capture generates
code for its allocations, PyTorch ops and launches, with everything else as constants.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import compat
from .codegen import CaptureError, LaunchCodegen, find_tensors
from .hooks import Launch, get_launch_handler, set_launch_handler

logger = logging.getLogger("sublayers")

Compute = Callable[..., list[Tensor]]

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# A plan's key fixes the results of these. `__get__` reads attributes, such as `shape`.
_METADATA_QUERIES = {
    *("__get__", "__len__", "data_ptr", "dim", "element_size", "get_device", "is_contiguous"),
    *("is_floating_point", "numel", "size", "stride"),
}
# These return their argument itself when there is nothing to do. Any other op that does so is in place.
_CONVERSIONS = {"__getitem__", "contiguous", "expand", "flatten", "float", "reshape", "sum_to_size", "to"}


def capture_launches(compute: Compute, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Compute | None]:
    """The results of `compute(*tensors)`, and a function that repeats it if one can be generated."""
    # Distinct objects, since this call may pass one tensor twice where the next passes two.
    arguments = [tensor.detach() for tensor in tensors]
    mode = _CaptureMode(LaunchCodegen(arguments))
    with mode, set_launch_handler(mode.handle_launch):
        results = compute(*arguments)
    return results, mode.try_emit(mode.codegen.build_function, results)


class _CaptureMode(TorchFunctionMode):
    def __init__(self, codegen: LaunchCodegen) -> None:
        super().__init__()
        self.codegen, self._is_launching, self._has_failed = codegen, False, False
        self._run_launch = get_launch_handler() or operator.methodcaller("run")  # such as validation's

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_launching and (func.__name__ not in _METADATA_QUERIES or isinstance(result, Tensor)):
            self.try_emit(self._emit_op, func, args, kwargs or {}, result)
        return result

    def handle_launch(self, launch: Launch) -> None:
        self._is_launching = True
        try:
            with compat.disable_function_modes():  # a launch reads many attributes, each a call of this mode
                self._run_launch(launch)
                self.try_emit(launch.emit, self.codegen)
        finally:
            self._is_launching = False

    def try_emit(self, emit: Callable[..., Any], *arguments: Any) -> Any:
        """`emit(*arguments)`, or None from the first `CaptureError` on."""
        if self._has_failed:
            return None
        try:
            return emit(*arguments)
        except CaptureError as error:
            logger.info("a candidate runs without a plan, since %s", error)
            self._has_failed = True
            return None

    def _emit_op(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        codegen, name = self.codegen, func.__name__
        operands, outputs = find_tensors([*args, *kwargs.values()]), find_tensors(result)
        if name in _ALLOCATIONS:
            shape, strides, dtype, device = map(
                codegen.add_constant, (tuple(result.shape), result.stride(), result.dtype, result.device)
            )
            allocation = f"torch.empty_strided({shape}, {strides}, dtype={dtype}, device={device})"
            codegen.add_line(f"{codegen.add_variable(result)} = {allocation}")
            return
        if not operands and not outputs:  # such as `torch.promote_types`
            return
        if not outputs and name != "__setitem__":
            raise CaptureError(f"{name} reads a tensor's values")

        is_in_place = not outputs or any(result is operand for operand in operands)
        if is_in_place and name in _CONVERSIONS:
            return
        bases = [] if is_in_place else [_find_view_base(output, operands) for output in outputs]
        if bases and all(base is not None for base in bases):
            for output, base in zip(outputs, bases, strict=True):
                codegen.add_view(output, base)
            return

        positional = [codegen.format_value(value)[0] for value in args]
        keywords = [f"{key}={codegen.format_value(value)[0]}" for key, value in kwargs.items()]
        line = f"{codegen.add_constant(func)}({', '.join(positional + keywords)})"
        if is_in_place:
            codegen.add_line(line)
        elif isinstance(result, Tensor):
            codegen.add_line(f"{codegen.add_variable(result)} = {line}")
        else:
            names = [codegen.add_variable(item) if isinstance(item, Tensor) else "_" for item in result]
            codegen.add_line(f"{', '.join(names)}, = {line}")


def _find_view_base(output: Tensor, operands: Sequence[Tensor]) -> Any:
    """The operand that `output` is a view of, or None."""
    storage = output.untyped_storage()
    for operand in operands:
        if operand.untyped_storage() is storage and operand.dtype == output.dtype:
            return operand
    return None
