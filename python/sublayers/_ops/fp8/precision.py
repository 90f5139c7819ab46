"""Whether a call with `precision="fp8"` runs in FP8. That depends on sizes and hardware, never on timing."""

import functools
import math
import operator
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import compat, config
from ..._runtime.dispatch import backends
from ..._runtime.dispatch.candidates import UnsupportedProblemError
from ..._runtime.hardware import Gpu, get_autocast_dtype, get_gpu, is_capturing
from . import recipe

MIN_FP8_ARCH = 89
FP8_ALIGNMENT = 16
# A pass reads and writes each weight to quantise it, which about 1400 tokens repay. It does the same for
# each activation, which a size of about 700 repays. Where both are near their limits, more tokens are needed.
MIN_TOKENS, MIN_SIZE = 2048, 1024
MIN_NARROW_TOKENS, MAX_NARROW_SIZE = 4096, 2047

_issued_warnings: set[str] = set()  # Python's own registry is reset by every change of a warning filter.


def is_large_enough(num_tokens: int, sizes: Sequence[int]) -> bool:
    """The size rule, for the tokens of one chunk and the input, hidden and output sizes.

    It ignores gradients, since a reentrant checkpoint requires none in its first forward pass.
    """
    size = min(sizes)
    return size >= MIN_SIZE and num_tokens >= (MIN_TOKENS if size > MAX_NARROW_SIZE else MIN_NARROW_TOKENS)


def resolve_precision(
    precision: str | None,
    x: Tensor,
    sizes: Sequence[int],
    chunk_tokens: int | None = None,
    backend: str | None = None,
) -> str | None:
    """The precision in which a feed-forward of `x` runs: "fp8", or None for that of its tensors.

    Args:
        precision: The requested precision.
        x: `[..., sizes[0]]`, before autocast.
        sizes: The input, hidden and output sizes.
        chunk_tokens: The most tokens of a chunk. The weights are quantised for each chunk.
        backend: The current one by default. Any but "auto" skips the size rule.

    Raises:
        UnsupportedProblemError: A forced backend cannot use FP8. "auto" warns once instead.
    """
    if precision is None:
        return None
    backend = backend or config.current.backend
    if (reason := _get_unsupported_reason(x, sizes, backend)) is not None:
        warn_not_applied(reason, backend)
        return None
    # An exported program keeps the request, and applies the size rule when it runs. A decomposed one
    # always uses FP8.
    if backend != "auto" or compat.is_exporting():
        return precision
    # Fewer tokens are a property of one call, as in decoding. These two would leave the option idle in all.
    if not is_large_enough(MIN_NARROW_TOKENS, sizes):
        warn_not_applied(
            f"it gains nothing unless each size is at least {MIN_SIZE}, got {operator.index(min(sizes))}",
            backend,
        )
    elif chunk_tokens is not None and not is_large_enough(chunk_tokens, sizes):
        warn_not_applied(
            f"chunk_tokens={operator.index(chunk_tokens)} is too few to repay quantising the weights", backend
        )
    elif _guard_or_true(is_large_enough(math.prod(x.shape[:-1]), sizes)):
        return precision
    return None


def _guard_or_true(condition: bool) -> bool:
    """A compiled graph cannot branch on a token count that depends on data, so there it uses FP8."""
    if not torch.compiler.is_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.guard_or_true(condition)


def warn_not_applied(reason: str, backend: str | None = None) -> None:
    """Warn, once in a process, that FP8 is not used; or raise if a backend is forced."""
    if (backend := backend or config.current.backend) != "auto":
        raise UnsupportedProblemError(f'the {backend!r} backend cannot apply precision="fp8", since {reason}')
    _warn_once(f'sublayers does not apply precision="fp8" to a feed-forward, since {reason}')


@compat.assume_constant_result  # Dynamo then warns while it traces, without a graph break.
def _warn_once(message: str) -> None:
    if message not in _issued_warnings:
        _issued_warnings.add(message)
        warnings.warn(message, stacklevel=3)


def _get_unsupported_reason(x: Tensor, sizes: Sequence[int], backend: str) -> str | None:
    if compat.is_tracing() or (not torch.compiler.is_dynamo_compiling() and compat.in_onnx_export()):
        return "torch.jit.trace or an ONNX export is active"
    for name, size in zip(("input", "hidden", "output"), sizes, strict=True):
        if size == 0 or size % FP8_ALIGNMENT != 0:
            return (
                f"its {name} size must be a positive multiple of {FP8_ALIGNMENT}, got {operator.index(size)}"
            )
    autocast_dtype = None if x.dtype == torch.float64 else get_autocast_dtype(x.device)
    return get_device_unsupported_reason(x.device, autocast_dtype or x.dtype, backend)


@compat.assume_constant_result
def get_device_unsupported_reason(device: torch.device, dtype: torch.dtype, backend: str) -> str | None:
    """Why `device` cannot run FP8 products whose results have `dtype`, or None if it can."""
    if dtype.itemsize != 2:
        return f"it must run in bfloat16 or float16, by its own dtype or by autocast, got {dtype}"
    if (reason := get_gpu_unsupported_reason(get_gpu(device))) is not None or device.type != "cuda":
        return reason
    if get_gpu(device).arch == 89 and torch.__version__ < "2.12":
        # That kernel clears its workspace on the default stream, so it races on others and in CUDA graphs.
        return f"on sm_89 it needs PyTorch 2.12 or newer, got {torch.__version__}"
    # PyTorch's unfused quantisation would cost more time than FP8 saves.
    reason = backends.get_unsupported_reason("triton", device) if backend == "auto" else None
    return reason or _probe_scaled_mm(device, dtype)


def get_gpu_unsupported_reason(gpu: Gpu) -> str | None:
    if gpu.arch >= MIN_FP8_ARCH:
        return None
    return f"FP8 needs sm_{MIN_FP8_ARCH} or newer, and {gpu.name} is sm_{gpu.arch}"


@functools.cache
def _probe_scaled_mm(device: torch.device, dtype: torch.dtype) -> str | None:
    """PyTorch builds its rowwise kernels for some architectures and output dtypes only."""
    with compat.disable_modes():
        operand = recipe.quantize_rows([torch.full((128, 128), 0.5, dtype=dtype, device=device)])
        try:
            products = [
                recipe.scaled_mm(operand, operand, bias, dtype, is_forward)
                for bias in (None, torch.zeros(128, dtype=dtype, device=device))
                for is_forward in (False, True)
            ]
        except torch.OutOfMemoryError:
            raise  # and so is not cached
        except (RuntimeError, ValueError) as error:
            return f"PyTorch has no rowwise FP8 product for {dtype} on this GPU: {error}"
        # First-use validation cannot see a wrong product, since PyTorch's candidate computes the same one.
        if not is_capturing(device) and not ((torch.stack(products) - 32).abs() <= 1).all():
            return f"PyTorch's rowwise FP8 product for {dtype} gives wrong values on this GPU"
    return None
