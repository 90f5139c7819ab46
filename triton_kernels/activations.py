"""The activations and the gate of _ops/common, as prologues and epilogues."""

import triton
import triton.language as tl

from .._ops.common.gating import ZERO_GRAD_AT_LIMIT
from .tiles import IS_COMPILED

_ZERO_GRAD_AT_LIMIT = tl.constexpr(ZERO_GRAD_AT_LIMIT)


@triton.jit
def apply_gating(
    gate: tl.tensor,
    up: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `postact` and its derivatives with respect to `gate` and `up`, in float32.

    The inputs are in their storage dtype, to which the limit is rounded, as in PyTorch.
    """
    limit, up_offset, gate_scale = gating
    x_gate, x_up = gate.to(tl.float32), up.to(tl.float32)
    if gate_scale is not None:
        x_gate *= gate_scale
    if limit is not None:
        bound = tl.full((1,), limit, tl.float32).to(gate.dtype).to(tl.float32)
        if _ZERO_GRAD_AT_LIMIT:
            is_gate_clamped, is_up_clamped = x_gate >= bound, tl.abs(x_up) >= bound
        else:
            is_gate_clamped, is_up_clamped = x_gate > bound, tl.abs(x_up) > bound
        x_gate = tl.where(is_gate_clamped, bound, x_gate)
        x_up = tl.clamp(x_up, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    if up_offset is not None:
        x_up += up_offset
    dout_dup, dact = activate(x_gate, ACTIVATION, gate.dtype)
    postact, dout_dgate = dout_dup * x_up, dact * x_up
    if gate_scale is not None:
        dout_dgate *= gate_scale
    if limit is not None:
        dout_dgate = tl.where(is_gate_clamped, 0.0, dout_dgate)
        dout_dup = tl.where(is_up_clamped, 0.0, dout_dup)
    return postact, dout_dgate, dout_dup


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation and its derivative at float32 `x`, accurate enough for results stored as DTYPE.

    The compiler drops whichever of the two is not used.
    """
    if ACTIVATION == "silu":
        sigmoid = _sigmoid(x, 1.0, DTYPE)
        act = x * sigmoid
        dact = sigmoid + act * (1 - sigmoid)
    elif ACTIVATION == "gelu":
        gaussian = exp2(-0.7213475204444817 * x * x, DTYPE)  # exp(-x^2 / 2)
        if tl.float32 == DTYPE:
            cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        else:
            cdf = _normal_cdf(x, gaussian, DTYPE)
        act = x * cdf
        dact = cdf + 0.3989422804014327 * x * gaussian
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), with 2u = sqrt(8 / pi) * (x + 0.044715 x^3)
        x_squared = x * x
        exp_neg = exp2(x * (-2.302208198144325 - 0.1029432395800235 * x_squared), DTYPE)  # exp(-2u)
        sigmoid = reciprocal(1 + exp_neg, DTYPE)
        act = x * sigmoid
        # The cubic would magnify the cancellation in 1 - sigmoid.
        complement = tl.where(x > 0, exp_neg * sigmoid, 1 - sigmoid)
        dact = sigmoid + act * complement * (1.5957691216057308 + 0.21406444881780073 * x_squared)
    elif ACTIVATION == "relu":
        act = tl.where(x <= 0, 0.0, x)  # unlike a maximum, this propagates NaN
        dact = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "sigmoid":
        act = _sigmoid(x, 1.0, DTYPE)
        dact = act * (1 - act)
    elif ACTIVATION == "quick_gelu":
        sigmoid = _sigmoid(x, 1.702, DTYPE)
        act = x * sigmoid
        dact = sigmoid + 1.702 * act * (1 - sigmoid)
    elif ACTIVATION == "relu2":
        positive = tl.where(x <= 0, 0.0, x)
        act = positive * positive
        dact = 2 * positive
    else:
        tl.static_assert(ACTIVATION == "identity")
        act = x
        dact = tl.full(x.shape, 1.0, tl.float32)
    return act, dact


@triton.jit
def exp2(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One instruction for a 16-bit DTYPE: `tl.exp2` adds a guard for denormals, which this flushes to 0."""
    if IS_COMPILED and tl.float32 != DTYPE:
        result = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = tl.exp2(x)
    return result


@triton.jit
def reciprocal(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One instruction for a 16-bit DTYPE, without the range checks of a division."""
    if IS_COMPILED and tl.float32 != DTYPE:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def _sigmoid(x: tl.tensor, SCALE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return reciprocal(1 + exp2(-1.4426950408889634 * SCALE * x, DTYPE), DTYPE)


@triton.jit
def _normal_cdf(x: tl.tensor, gaussian: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Abramowitz and Stegun 26.2.17, within 1e-7: branch-free, and reuses the exponential of `dact`."""
    t = reciprocal(1 + 0.2316419 * tl.abs(x), DTYPE)
    tail = (
        gaussian
        * t
        * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))))
    )
    return tl.where(x < 0, tail, 1 - tail)
