"""gMLP's spatial gating unit. It runs on the stages of token mixing."""

from torch import Tensor

from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op
from ..token_mix.api import make_mixing_pass
from . import backend_torch, passes
from .args import SpatialGateArgs, validate_spatial_gate_args


def spatial_gate(
    z: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    toeplitz: bool = False,
    causal: bool = False,
    token_mask: Tensor | None = None,
    extra: Tensor | None = None,
    input_activation: str = "identity",
    gate_activation: str = "identity",
) -> Tensor:
    """Compute gMLP's `u * gate_act(W LayerNorm(v) + bias + extra)`, for the halves `u, v` of `input_act(z)`.

    It saves the inputs, the norm's mean and rstd per token and, from 1024 tokens on unless `causal`, the
    matmul's result.

    Args:
        z: `[..., N, 2 * E]`.
        weight, bias, toeplitz, causal: As in `token_matmul`. A dense weight must be square.
        norm_weight: `[E]`. The LayerNorm over channels applies only if it is given.
        norm_bias: `[E]`, or None.
        eps: The norm's epsilon.
        token_mask: Boolean `[..., N]`, True to keep. A masked token affects no other, and its output and
            gradients are zero, even if it holds NaN.
        extra: Added to the gate, as aMLP's tiny attention is. It broadcasts to `[..., N, E]`.
        input_activation, gate_activation: Any activations of `glu`.

    Returns:
        A tensor of shape `[..., N, E]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = eps, toeplitz, causal, token_mask, extra, input_activation, gate_activation
    return apply_function(SpatialGateFunction, (z, weight, bias, norm_weight, norm_bias, *options))


_FORWARD = make_mixing_pass(
    "spatial_gate.forward", passes.run_forward, ["gate"], run_torch=backend_torch.run_forward
)
_BACKWARD = make_mixing_pass(
    "spatial_gate.backward",
    passes.run_backward,
    ["gate_input_grad", "gate_backward"],
    _FORWARD,
    backend_torch.run_backward,
)
_OP = register_op(Op("spatial_gate", SpatialGateArgs, _FORWARD, _BACKWARD))


@bind_op(_OP, validate_spatial_gate_args, SpatialGateArgs._fields)
class SpatialGateFunction(OpFunction):
    """`apply(z, weight, bias, norm_weight, norm_bias, eps, toeplitz, causal, token_mask, extra, input_activation, gate_activation)`

    Gives the gradients of all its floating-point tensors. Saves the inputs, the norm's two statistics for
    each token and, from 1024 tokens on unless `causal`, the matmul's result.
    """  # noqa: E501
