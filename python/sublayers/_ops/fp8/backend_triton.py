"""The Triton candidates. Each function imports its kernels, since Triton may be absent."""

from ..._runtime.dispatch.candidates import (
    BackwardFunction,
    Candidate,
    ForwardFunction,
    UnsupportedProblemError,
)
from ..._runtime.hardware import Gpu
from .args import FP8LinearArgs, FP8LinearProblem
from .passes import LinearPasses
from .precision import get_gpu_unsupported_reason
from .recipe import Quantizer


def get_quantizer(gpu: Gpu) -> Quantizer:
    if (reason := get_gpu_unsupported_reason(gpu)) is not None:
        raise UnsupportedProblemError(reason)
    from ...triton_kernels.fp8.quantize import quantize_rows

    return quantize_rows


def get_forward_candidates(
    problem: FP8LinearProblem, gpu: Gpu
) -> list[Candidate[ForwardFunction[FP8LinearArgs]]]:
    return [Candidate("triton/fp8", LinearPasses(get_quantizer(gpu)).forward, uses_library=True)]


def get_backward_candidates(
    problem: FP8LinearProblem, gpu: Gpu
) -> list[Candidate[BackwardFunction[FP8LinearArgs]]]:
    return [Candidate("triton/fp8", LinearPasses(get_quantizer(gpu)).backward, uses_library=True)]
