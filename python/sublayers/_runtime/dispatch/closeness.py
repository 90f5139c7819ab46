"""A cheap comparison of two implementations' results, made before one is timed or trusted."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..hardware import uses_tf32

# One wrong tile vanishes in the norm of a large result, so segments of this many values are compared too.
_SEGMENT_SIZE = 64
_SEGMENT_RTOL = 0.35


def assert_close(
    actual: Any, expected: Any, dtype: torch.dtype, tolerance_scale: float = 1, min_rtol: float = 0
) -> None:
    """Raise ValueError unless two lists or dicts of tensors are as close, in L2 norm, as `dtype` allows.

    The bound admits two correct orders of rounding, and is far too tight for a miscompiled kernel.
    """
    eps = torch.finfo(torch.float16 if uses_tf32(dtype) else dtype).eps
    rtol = tolerance_scale * max(8 * eps, 1e-4, min_rtol)
    for name in expected if isinstance(expected, dict) else range(len(expected)):
        if actual[name].shape != expected[name].shape:
            raise ValueError(f"result {name} has the shape {actual[name].shape}, not {expected[name].shape}")
        is_finite = expected[name].isfinite()
        reference, result = (torch.where(is_finite, side[name], 0).float() for side in (expected, actual))
        errors, norms = _compute_segment_norms(result.sub_(reference)), _compute_segment_norms(reference)
        error = errors.norm().item()
        # The lower bound serves results that are zero apart from rounding.
        norm = max(norms.norm().item(), 1e-3 * reference.numel() ** 0.5)
        if not error <= rtol * norm:
            raise ValueError(f"result {name}: L2 error {error:.3g} exceeds rtol={rtol:.3g} * norm {norm:.3g}")
        mean_norm = norm / max(len(norms), 1) ** 0.5
        if num_wrong := int((errors > tolerance_scale * _SEGMENT_RTOL * norms.clamp(min=mean_norm)).sum()):
            raise ValueError(
                f"result {name} is wrong in {num_wrong} of {len(norms)} segments of {_SEGMENT_SIZE} values"
            )


def _compute_segment_norms(values: Tensor) -> Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % _SEGMENT_SIZE)).view(-1, _SEGMENT_SIZE).norm(dim=1)
