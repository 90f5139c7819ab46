"""Patches that make Triton's interpreter match a GPU's numerics, and run faster.

Unpatched, it stores bfloat16 as uint16, multiplies those integers in `tl.dot`, and truncates casts. Its
casts to FP8 lose carries, subnormals and NaN, and do not saturate.
"""

import contextlib
import dataclasses
import gc
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_lock = threading.Lock()  # the interpreter stores the running block's index in a global
_patched_modules: set[str] = set()


def run_kernel(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    # A GPU raises no floating-point exceptions, and kernels rely on exp(inf) and on wrapping integers.
    with _lock, _release_arguments(), np.errstate(all="ignore"):
        _patched_modules.clear()
        try:
            kernel[grid](**arguments)
        finally:
            _patched_modules.clear()


@contextlib.contextmanager
def _release_arguments() -> Iterator[None]:
    """The interpreter leaves a launch's storages in reference cycles, which would inflate peak memory.

    With the collector paused they stay in its youngest generation, which is cheap to sweep.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def apply_patches() -> None:
    cast, dot, binary = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_dot,
        InterpreterBuilder.binary_op,
    )
    patch_tensor, fp_to_fp = interpreter._patch_lang_tensor, InterpreterBuilder.create_fp_to_fp

    def cast_impl(builder: Any, source: Any, target: Any) -> Any:
        if target.scalar.is_bf16():
            return _round_to_bf16(_upcast_bf16(source))
        return cast(builder, _upcast_bf16(source), target)

    def create_fp_to_fp(builder: Any, source: Any, target: Any, rounding_mode: Any) -> Any:
        if target.scalar.is_fp8e4nv():
            return _round_to_e4m3(_upcast_bf16(source))
        if source.dtype.scalar.is_fp8e4nv():
            return cast_impl(builder, _upcast_e4m3(source), target)
        return fp_to_fp(builder, source, target, rounding_mode)

    def create_dot(builder: Any, a: Any, b: Any, acc: Any, precision: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.float32 and precision.name == "IEEE":
            return TensorHandle(_matmul_by_fma(a.data, b.data, acc.data), tl.float32)
        a, b = _upcast_bf16(a), _upcast_bf16(b)
        if precision.name == "BF16x6":  # one product of `rel_attention/matmul.py`, whose rounding matters
            return TensorHandle(_matmul_by_tensor_core(a.data, b.data, acc.data), tl.float32)
        return dot(builder, a, b, acc, precision, *rest)

    def binary_op(builder: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary(builder, _upcast_bf16(left), _upcast_bf16(right), op)
        if result.data.dtype == bool:
            # A comparison is labelled with its operands' type. Broadcast, it would become a mask of
            # integers, which Triton 3.9 rejects.
            return TensorHandle(result.data, tl.int1)
        return _round_to_bf16(result) if left.dtype.scalar.is_bf16() else result

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 converts a one-element array to a loop bound in a way that NumPy 2.4 rejects.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
        # The original scans all of `triton.language` at every call, which is most of a kernel's time.
        if function.fn.__module__ not in _patched_modules:
            interpreter._patch_lang(function.fn)
            if _lock.locked():
                _patched_modules.add(function.fn.__module__)
        return function.rewrite()(*args, **kwargs)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.get_bf16 = lambda builder, value: _round_to_bf16(builder.get_fp32(value))
    InterpretedFunction.__call__ = call_device_function
    interpreter._patch_lang_tensor = patch_lang_tensor
    # The overflow checks assert only in debug builds, but are computed regardless.
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x6")
    builder.options = dataclasses.replace(
        builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions
    )
    _cache_type_metadata()
    _cache_operand_conversions()


def _cache_type_metadata() -> None:
    """Triton rebuilds the same shapes and dtype tables for every operation; they depend only on the type."""
    init_block_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    get_np_dtype = interpreter._get_np_dtype
    np_dtypes: dict[str, np.dtype] = {}
    block_type_attributes: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensor_attributes: dict[str, dict[str, Any]] = {}

    def cached_init_block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, type(shape), *map(repr, shape)
        if key not in block_type_attributes:
            init_block_type(self, element_ty, shape)
            block_type_attributes[key] = vars(self).copy()
        vars(self).update(block_type_attributes[key], element_ty=element_ty)

    def cached_init_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensor_attributes:
            init_tensor(self, None, type)
            tensor_attributes[type.name] = vars(self).copy()
        self.__dict__ = {**tensor_attributes[type.name], "handle": handle, "type": type, "dtype": type.scalar}

    def cached_get_np_dtype(dtype: Any) -> Any:
        if dtype.name not in np_dtypes:
            np_dtypes[dtype.name] = get_np_dtype(dtype)
        return np_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__ = cached_init_block_type, cached_init_tensor
    interpreter._get_np_dtype = cached_get_np_dtype


def _cache_operand_conversions() -> None:
    """A binary operator's promotion and broadcast depend only on the tensors' types and the scalars."""
    semantic = interpreter.interpreter_semantic
    convert_operands = semantic.binary_op_type_checking_impl
    conversions: dict[tuple[Any, ...], list[tuple[Any, tuple[int, ...], Any]]] = {}

    def cached_convert_operands(left: Any, right: Any, *flags: bool, **named_flags: bool) -> Any:
        key = get_key(left), get_key(right), flags, *named_flags.items()
        if key in conversions:
            return apply_conversion(left, *conversions[key][0]), apply_conversion(right, *conversions[key][1])
        results = convert_operands(left, right, *flags, **named_flags)
        conversions[key] = [
            (result.type, result.handle.data.shape, result.handle.data.flat[:1]) for result in results
        ]
        return results

    def get_key(operand: Any) -> str:
        return operand.type.name if isinstance(operand, tl.tensor) else repr(operand)

    def apply_conversion(operand: Any, type: Any, shape: tuple[int, ...], constant: np.ndarray) -> Any:
        if not isinstance(operand, tl.tensor):
            data = constant
        elif operand.type.name == type.name:
            return operand
        else:
            data = semantic.cast(operand, type.scalar).handle.data
        broadcast = np.empty(shape, interpreter._get_np_dtype(type.scalar))  # faster than `np.broadcast_to`
        broadcast[...] = data
        return tl.tensor(TensorHandle(broadcast, type.scalar), type)

    def patch_builtin(owner: Any, name: str, builtin: Any, builder: Any, scope: Any) -> None:
        def call_builtin(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            return builtin(*args, _semantic=semantic, **kwargs)

        scope.set_attr(owner, name, call_builtin)

    semantic.binary_op_type_checking_impl = cached_convert_operands
    interpreter._patch_attr = patch_builtin  # Triton 3.6 would give each builtin a semantic of its own


def _matmul_by_fma(a: np.ndarray, b: np.ndarray, acc: np.ndarray) -> np.ndarray:
    """A GPU's float32 matmul: one FMA chain from `acc`. BLAS rounds `a @ b` and `b.T @ a.T` differently."""
    total, a, b = acc.copy(), a.astype(np.float64), b.astype(np.float64)
    for k in range(a.shape[-1]):
        total[...] = a[..., k, None] * b[..., None, k, :] + total
    return total


def _matmul_by_tensor_core(a: np.ndarray, b: np.ndarray, acc: np.ndarray) -> np.ndarray:
    """`acc + a @ b` for bfloat16 values, rounded as on sm_80. Later GPUs keep one more bit of 16 products.

    Each step adds 8 exact products to the accumulator. It truncates all nine terms to 24 bits below the
    largest one's leading bit, and their sum to float32.
    """
    products = np.ascontiguousarray(a.T)[:, :, None] * np.ascontiguousarray(b)[:, None, :]
    for step in products.reshape(-1, 8, *acc.shape):
        terms = np.concatenate([step, acc[None]])
        unit = np.ldexp(np.float32(1), np.maximum(np.frexp(np.abs(terms).max(0))[1] - 25, -149))
        total = np.trunc(terms / unit).sum(0, dtype=np.float64) * unit
        acc = (total.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
    return acc


def _upcast_bf16(handle: Any) -> Any:
    if not handle.dtype.scalar.is_bf16():
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(handle: Any) -> Any:
    nearest = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
    return TensorHandle(nearest.view(torch.uint16).numpy(), tl.bfloat16)


def _upcast_e4m3(handle: Any) -> Any:
    values = torch.from_numpy(np.array(handle.data, dtype=np.uint8)).view(torch.float8_e4m3fn)
    return TensorHandle(values.float().numpy(), tl.float32)


def _round_to_e4m3(handle: Any) -> Any:
    """As `cvt.rn.satfinite`. Without the clamp, PyTorch 2.11 would overflow to NaN."""
    nearest = torch.from_numpy(np.array(handle.data, dtype=np.float32)).clamp(-448, 448)
    return TensorHandle(nearest.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), tl.float8e4nv)
