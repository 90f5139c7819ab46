"""Launches Triton kernels, through the JIT or directly."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from .._runtime import compat
from .._runtime.hardware import set_device, uses_tf32
from .._runtime.launch import hooks
from .._runtime.launch.codegen import Expressions, LaunchCodegen, find_tensors

INTERPRETED = compat.is_triton_interpreted()
# These versions use more registers, so some kernels default to smaller tiles.
IS_OLD_TRITON = triton.__version__.startswith(("3.6.", "3.7."))

if INTERPRETED:
    from . import interpreter

    interpreter.apply_patches()

_MAX_GRID = (2**31 - 1, 65535, 65535)
# Passed with each launch, so other kernels keep Triton's default. Triton 3.9 warns if this one is omitted.
COMPILE_OPTIONS = {"enable_fp_fusion": True}
# By Triton's binder, which belongs to one kernel on one device, and by specialisation and options.
_compiled_kernels: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel` on PyTorch's current stream of `device`. An empty grid or a meta device runs nothing."""
    if 0 in grid:
        return
    if any(size > limit for size, limit in zip(grid, _MAX_GRID, strict=False)):
        raise ValueError(f"the problem needs a grid of {grid} blocks, past CUDA's limit of {_MAX_GRID}")
    hooks.submit_launch(TritonLaunch(kernel, grid, device, COMPILE_OPTIONS | arguments))


class TritonLaunch:
    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]
    ) -> None:
        self.kernel, self.grid, self.device, self.arguments = kernel, grid, device, arguments
        self._compiled: Any = None

    def get_hash(self) -> str:
        if INTERPRETED or self.device.type == "meta":
            return self.kernel.__name__
        with set_device(self.device):
            return self._compile().hash

    def run(self) -> None:
        if hooks.registered:
            hooks.notify_hooks(hooks.TritonLaunchEvent(self.kernel, self.arguments | {"grid": self.grid}))
        if self.device.type == "meta":
            return
        if INTERPRETED:
            interpreter.run_kernel(self.kernel, self.grid, self.arguments)
            return
        with set_device(self.device):
            if self.device.type == "cuda":
                _bind_context()
            self._compile()[(*self.grid, 1, 1)[:3]](*self._get_ordered_arguments())

    def emit(self, codegen: LaunchCodegen) -> None:
        """A direct launch skips Triton's JIT, whose argument binding is most of a launch's time."""
        bind = codegen.add_constant
        direct = None if self._compiled is None else compat.get_triton_launcher(self._compiled)
        formatted = {name: _format_argument(codegen, value) for name, value in self.arguments.items()}
        make_launch = functools.partial(_make_launch, self.kernel, self.grid, self.device, [*formatted])
        jit_launch = f"{bind(make_launch)}({', '.join([as_tensors for as_tensors, _ in formatted.values()])})"
        if direct is None:
            codegen.add_line(f"{jit_launch}.run()")
            return

        launcher, handles, hook_chains = direct
        driver = triton.runtime.driver.active
        index = self.device.index if self.device.type == "cuda" else driver.get_current_device()
        slow_path_conditions = [
            f"{bind(hooks)}.registered",
            *(f"{bind(chain)}.calls" for chain in hook_chains),
        ]
        lines = []
        if self.device.type == "cuda":
            if torch.cuda.device_count() > 1:
                slow_path_conditions.append(f"{bind(compat.get_current_device)}() != {bind(index)}")
            if any(isinstance(value, TensorDescriptor) for value in self.arguments.values()):
                lines.append(f"{bind(_bind_context)}()")
        parameters = [
            *map(bind, (*self.grid, 1, 1)[:3]),
            f"{bind(driver.get_current_stream)}({bind(index)})",
            *map(bind, handles),
            *[
                formatted[name][1] if name in formatted else bind(default)
                for name, default in _get_defaults(self.kernel.fn).items()
            ],
        ]
        lines.append(f"{bind(launcher)}({', '.join(parameters)})")
        bind(self._compiled)  # holds a reference, since its destructor unloads the cubin
        codegen.add_line(
            "\n    ".join([f"if {' or '.join(slow_path_conditions)}:", f"{jit_launch}.run()\nelse:", *lines])
        )

    def _compile(self) -> Any:
        if self._compiled is None:
            self._compiled = _find_or_compile(self.kernel, self.grid, self.arguments)
        return self._compiled

    def _get_ordered_arguments(self) -> Iterable[Any]:
        defaults = _get_defaults(self.kernel.fn)
        return map(self.arguments.get, defaults, defaults.values())


def _make_launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, names: list[str], *values: Any
) -> TritonLaunch:
    return TritonLaunch(kernel, grid, device, dict(zip(names, values, strict=True)))


def _find_or_compile(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> Any:
    """`kernel.warmup`. For a kernel that is compiled already, the binder is a third of that method's time."""
    binder = compat.get_triton_binder(kernel, triton.runtime.driver.active.get_current_device())
    if binder is None:
        return kernel.warmup(grid=grid, **arguments)
    _, specialization, options = binder(**arguments)
    key = binder, *specialization, *options.items()
    if (compiled := _compiled_kernels.get(key)) is None:
        compiled = _compiled_kernels[key] = kernel.warmup(grid=grid, **arguments)
    return compiled


def _bind_context() -> None:
    # Triton encodes TMA descriptors before it makes a context current, and autograd's thread may
    # have none yet. Any call into the CUDA runtime binds one; this one is legal during capture.
    torch.cuda.is_current_stream_capturing()


@functools.cache
def _get_defaults(function: Callable[..., None]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _format_argument(codegen: LaunchCodegen, value: Any) -> Expressions:
    if not isinstance(value, TensorDescriptor):
        return codegen.format_value(value)
    layout = {field: item for field, item in vars(value).items() if not find_tensors(item)}
    bind = codegen.add_constant
    descriptor = f"{bind(_make_descriptor)}({bind(layout)}, {codegen.format_tensor(value.base)})"
    return descriptor, descriptor


def _make_descriptor(layout: dict[str, Any], base: torch.Tensor) -> Any:
    """Skip the constructor's checks, which this layout and alignment passed at capture."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(layout, base=base)
    return descriptor


def get_alignment(*sizes: int) -> int:
    """The largest of 8, 4, 2 and 1 that divides all the sizes and strides: see `tiles.assume_aligned`."""
    return math.gcd(8, *sizes)


def get_row_strides(matrices: Mapping[str, torch.Tensor | None]) -> dict[str, int]:
    """The `<name>_stride` argument of each matrix."""
    return {f"{name}_stride": 0 if each is None else each.stride(0) for name, each in matrices.items()}


def get_dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` for `tl.dot`, whose default is TF32 regardless of PyTorch's setting."""
    return "tf32" if uses_tf32(dtype) else "ieee"
