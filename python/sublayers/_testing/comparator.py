"""The accuracy criterion for every result."""

import math

import torch
from torch import Tensor

# Other roundings to 16 bits, and a GPU's less precise sums, move an FP8 layer's results by up to 0.023.
EMULATION_RTOL = 0.03


class MismatchError(AssertionError):
    pass


def check_accuracy(name: str, result: Tensor, eager: Tensor, exact: Tensor, reduction: int = 1) -> float:
    """Raise MismatchError unless `result` is about as close to `exact` as `eager`; return error / bound.

    `exact` is computed in float64 from the same rounded inputs, and `eager` by PyTorch in the result's
    dtype. The maximum and the RMS error may each be twice eager's, plus two roundings and the error of a
    sequential float32 sum of `reduction` terms.
    """
    if result.shape != eager.shape or result.dtype != eager.dtype:
        raise MismatchError(
            f"{name}: expected {eager.dtype} {list(eager.shape)}, got {result.dtype} {list(result.shape)}"
        )
    finite = exact.to(result.dtype).isfinite()
    if num_mismatches := int((result.isfinite() != finite).sum()):
        raise MismatchError(
            f"{name}: {num_mismatches} of {finite.numel()} values differ from float64 in being finite"
        )
    if not finite.any():
        return 0.0

    expected = exact.detach()[finite]
    error = result.detach()[finite].double() - expected
    # Where only eager overflows, its error does not raise the bound.
    eager_error = (eager.detach()[finite].double() - expected).nan_to_num(0.0, 0.0, 0.0)
    accumulator = torch.promote_types(result.dtype, torch.float32)
    sum_error = torch.finfo(accumulator).eps * math.sqrt(reduction) * _compute_rms(expected)
    ratio = 0.0
    for label, norm in (("maximum", _compute_max_abs), ("RMS", _compute_rms)):
        bound = 2 * norm(eager_error) + 2 * torch.finfo(result.dtype).eps * norm(expected) + sum_error
        if norm(error) > bound:
            raise MismatchError(
                f"{name}: the {label} error {norm(error):.3g} exceeds {bound:.3g} "
                f"(eager's is {norm(eager_error):.3g}, and the reference's {label} is {norm(expected):.3g})"
            )
        ratio = max(ratio, norm(error) / bound if bound else 0.0)
    return ratio


def check_emulation(name: str, result: Tensor, emulated: Tensor) -> float:
    """Raise MismatchError unless an FP8 `result` is close to the emulated one; return error / bound.

    Twice the emulation's own error, which `check_accuracy` accepts, would hide a scale that is 5% off.
    """
    error, bound = _compute_rms(result.double() - emulated), EMULATION_RTOL * _compute_rms(emulated.double())
    if error > bound:
        raise MismatchError(
            f"{name}: the RMS difference {error:.3g} from the FP8 emulation exceeds {bound:.3g}"
        )
    return error / bound if bound else 0.0


def _compute_max_abs(values: Tensor) -> float:
    return values.abs().max().item()


def _compute_rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()
