"""The gated feed-forward, and its gate alone."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import compat
from ..._runtime.args import replace_fields
from ..._runtime.autograd.function import EagerCall, OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op, Outputs, ResultLayout
from ..._runtime.autograd.signature import CallSignature
from ..._runtime.dispatch.candidates import BackwardFunction, ForwardFunction, OpPass
from ..common.deferred import DeferredOutput, DeferringCall
from ..fp8.precision import resolve_precision
from . import backend_cuda, backend_torch, backend_triton, wrappers
from .args import (
    FFNArgs,
    GateArgs,
    filter_none,
    validate_ffn_args,
    validate_gate_args,
    validate_packed_ffn_args,
    validate_packed_gate_args,
)

# Where two implementations round a value to neighbouring 16-bit numbers, E4M3 may round them a step apart.
_FP8_RTOL = 0.03


def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    """Compute `act(gate) * up`, and save only the two inputs for backward.

    With all options, the result is `act(min(gate_scale * gate, limit)) * (clamp(up, -limit, limit) +
    up_offset)`. gpt-oss uses `activation="quick_gelu", limit=7, up_offset=1`.

    Args:
        gate: The activated input, of any shape.
        up: The linear input, of the same shape.
        activation: "silu" (SwiGLU), "gelu" (GEGLU), "gelu_tanh", "quick_gelu" (`x * sigmoid(1.702 x)`),
            "relu" (ReGLU), "relu2" (its square), "sigmoid" (GLU) or "identity" (Bilinear).
        limit: The clamp bound, or None for no clamp. A value on the bound gets the gradient that the
            installed `torch.clamp` gives it: all of it in PyTorch 2.11, and none in 2.14.
        up_offset: Added to `up` after the clamp.
        gate_scale: Multiplies `gate` before the clamp.

    Returns:
        A tensor of the shape of `gate`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    return apply_function(GLUFunction, (gate, up, activation, limit, up_offset, gate_scale))


def glu_packed(
    z: Tensor,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    """Compute `glu` of the two halves of `z`, without a copy and with one packed gradient.

    Args:
        z: `[..., 2 * hidden]`.
        gate_first: Whether the first half is the activated one.
        activation, limit, up_offset, gate_scale: The gate, as in `glu`.

    Returns:
        A tensor of shape `[..., hidden]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    return apply_function(GLUPackedFunction, (z, activation, gate_first, limit, up_offset, gate_scale))


def glu_ffn(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    dropout_p: float = 0.0,
    recompute: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    chunk_tokens: int | None = None,
    precision: str | None = None,
) -> Tensor:
    """Compute the gated feed-forward `down(dropout(act(gate(x)) * up(x)))`.

    Backward needs two tensors of `[..., hidden]`, the pre-activations.

    Args:
        x: `[..., width]`.
        w_gate, w_up: `[hidden, width]`, as in `nn.Linear`.
        w_down: `[out, hidden]`.
        b_gate, b_up: `[hidden]`, or None.
        b_down: `[out]`, or None.
        activation, limit, up_offset, gate_scale: The gate, as in `glu`.
        dropout_p: Dropout on the gated output. It always applies, so pass 0 to evaluate.
        recompute: Save no pre-activations, and recompute their two matmuls in backward.
        chunk_tokens: Recompute, and materialise the hidden layer for at most this many tokens at a time. The
            weights' gradients are accumulated over the chunks in float32.
        precision: None, or "fp8" to compute the output and the gradients of the activations by products of
            E4M3 operands with a scale for each row, which changes results by about 5%. The weights are
            quantised in each pass, and their gradients stay in 16 bits. FP8 applies if `width`, `hidden` and
            `out` are at least 1024 and a chunk has at least 2048 tokens, or 4096 if one of those sizes is
            below 2048. It needs sm_90 or newer (or sm_89 and PyTorch 2.12), a 16-bit dtype or autocast, and
            sizes that 16 divides; otherwise one warning says why it is not used. A forced backend uses FP8
            at any size, or raises.
            A CPU emulates it. An exported program that was decomposed ignores the size rule.

    Returns:
        A tensor of shape `[..., out]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = activation, dropout_p, recompute, limit, up_offset, gate_scale, chunk_tokens, precision
    return apply_function(GLUFFNFunction, (x, w_gate, w_up, w_down, b_gate, b_up, b_down, *options))


def glu_ffn_packed(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    dropout_p: float = 0.0,
    recompute: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
    chunk_tokens: int | None = None,
    precision: str | None = None,
) -> Tensor:
    """Compute `glu_ffn` with the gate and up projections stacked in one weight, which is not copied.

    Args:
        x: `[..., width]`.
        w_in: `[2 * hidden, width]`.
        w_down: `[out, hidden]`.
        b_in: `[2 * hidden]`, or None.
        b_down: `[out]`, or None.
        gate_first: Whether the first half of `w_in` is the gate projection.
        activation, limit, up_offset, gate_scale: The gate, as in `glu`.
        dropout_p, recompute, chunk_tokens, precision: As in `glu_ffn`.

    Returns:
        A tensor of shape `[..., out]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = activation, gate_first, dropout_p, recompute, limit, up_offset, gate_scale, chunk_tokens
    return apply_function(GLUFFNPackedFunction, (x, w_in, w_down, b_in, b_down, *options, precision))


def try_glu_ffn(*args: Any) -> Tensor | None:
    """`glu_ffn` of all its arguments in order, or None for invalid tensors and for subclasses."""
    return apply_function(GLUFFNFunction, args, True)


def try_glu_ffn_packed(*args: Any) -> Tensor | None:
    """The same for `glu_ffn_packed`."""
    return apply_function(GLUFFNPackedFunction, args, True)


def try_glu(*args: Any) -> Tensor | None:
    """The same for `glu`."""
    return apply_function(GLUFunction, args, True)


def try_glu_packed(*args: Any) -> Tensor | None:
    """The same for `glu_packed`."""
    return apply_function(GLUPackedFunction, args, True)


class _FFNPass[Function: Callable[..., Any]](OpPass[Function]):
    def get_min_rtol(self, args: FFNArgs) -> float:
        return 0.0 if args.precision is None else _FP8_RTOL


class _FFNForwardPass(_FFNPass):
    def get_comparable_results(self, args: FFNArgs, results: list[Tensor]) -> list[Tensor]:
        if not args.defer_projection:
            return results
        if args.precision is None:
            return results[1:]  # without the placeholder
        _, postact, postact_scale, w_down, w_down_scale, *saved = results
        return [postact.float() * postact_scale[:, None], w_down.float() * w_down_scale[:, None], *saved]


def _project_deferred(args: FFNArgs, placeholder: Tensor, *operands: Tensor) -> Tensor:
    b_down = None if args.b_down is None else args.b_down.detach()
    if args.precision is None:
        return DeferredOutput.apply(
            placeholder, wrappers.project_down, *operands, args.w_down.detach(), b_down
        )
    return DeferredOutput.apply(
        placeholder, wrappers.project_down_fp8, placeholder.detach(), b_down, *operands
    )


class _FFNOp(Op[FFNArgs]):
    def get_result_layout(self, args: FFNArgs) -> ResultLayout:
        num_outputs = 1 + args.num_down_operands
        return ResultLayout(num_outputs, 1, num_outputs) if args.defer_projection else ResultLayout()

    def resolve_options(self, args: FFNArgs, backend: str) -> FFNArgs:
        if args.precision is None:
            return args
        sizes = args.x.shape[-1], args.hidden_size, args.w_down.shape[0]
        precision = resolve_precision(args.precision, args.x, sizes, args.chunk_tokens, backend)
        return replace_fields(args, {"precision": precision})

    def trace_compiled(self, args: FFNArgs) -> Outputs:
        tensors = filter_none(*[getattr(args, field) for field in self.float_fields])
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if args.recompute or not needs_grad or compat.is_transforming():
            return self.call_forward_op(args)
        # Any compiled graph may be inside a checkpoint.
        return _project_deferred(
            args, *self.call_forward_op(replace_fields(args, {"defer_projection": True}))
        )


class _FFNCall(DeferringCall):
    """In a checkpoint, the down projection follows the save. With `recompute`, all of forward does."""

    _deferred_call: EagerCall | None = None

    def apply_node(self, tensors: Sequence[Tensor]) -> Tensor:
        if not compat.has_saved_tensor_hooks():
            return super().apply_node(tensors)
        args = self.signature.bind_args(tensors)
        if args.recompute:
            return self.apply_deferred(tensors)
        if self._deferred_call is None:
            self._deferred_call = self._make_deferred_call(args._replace(defer_projection=True))
        return _project_deferred(args, *EagerCall.apply_node(self._deferred_call, tensors))

    def _make_deferred_call(self, args: FFNArgs) -> EagerCall:
        signature = CallSignature.from_args(_FFN, args, self.signature.needs_grad, self.signature.config)
        call = copy.copy(self)
        call.set_signature(signature)
        return call


# CUDA comes first: it needs no compilation, and its launch costs the host less.
_GATE_FORWARD: OpPass[ForwardFunction[GateArgs]] = OpPass(
    "glu.forward",
    backend_torch.run_gate_forward,
    {"cuda": backend_cuda.get_gate_forward_candidates, "triton": backend_triton.get_gate_forward_candidates},
)
_GATE_BACKWARD: OpPass[BackwardFunction[GateArgs]] = OpPass(
    "glu.backward",
    backend_torch.run_gate_backward,
    {
        "cuda": backend_cuda.get_gate_backward_candidates,
        "triton": backend_triton.get_gate_backward_candidates,
    },
    _GATE_FORWARD,
)
_FFN_FORWARD = _FFNForwardPass(
    "glu_ffn.forward",
    backend_torch.run_ffn_forward,
    {"cuda": backend_cuda.get_ffn_forward_candidates, "triton": backend_triton.get_ffn_forward_candidates},
).add_wrappers(wrappers.run_projected_forward, wrappers.run_padded_forward, wrappers.run_chunked_forward)
_FFN_BACKWARD = _FFNPass[BackwardFunction[FFNArgs]](
    "glu_ffn.backward",
    backend_torch.run_ffn_backward,
    {"cuda": backend_cuda.get_ffn_backward_candidates, "triton": backend_triton.get_ffn_backward_candidates},
    _FFN_FORWARD,
).add_wrappers(wrappers.run_padded_backward, wrappers.run_chunked_backward)
_GATE = register_op(Op("glu", GateArgs, _GATE_FORWARD, _GATE_BACKWARD))
_FFN = register_op(_FFNOp("glu_ffn", FFNArgs, _FFN_FORWARD, _FFN_BACKWARD))


@bind_op(_GATE, validate_gate_args, GateArgs._fields)
class GLUFunction(OpFunction):
    """`apply(gate, up, activation, limit=None, up_offset=0.0, gate_scale=1.0)`

    Saves `gate` and `up`, and gives the gradients of both.
    """


@bind_op(_GATE, validate_packed_gate_args, ("gate",))
class GLUPackedFunction(OpFunction):
    """`apply(z, activation, gate_first, limit=None, up_offset=0.0, gate_scale=1.0)`

    Saves `z`, and gives its gradient.
    """


@bind_op(_FFN, validate_ffn_args, FFNArgs._fields, _FFNCall)
class GLUFFNFunction(OpFunction):
    """`apply(x, w_gate, w_up, w_down, b_gate, b_up, b_down, activation, dropout_p, recompute, limit=None,
    up_offset=0.0, gate_scale=1.0, chunk_tokens=None, precision=None)`

    Gives the gradients of `x`, the weights and the biases. Saves the two pre-activations, the seed, and
    those of `x` and the weights that the required gradients read. Backward recomputes `act(gate) * up`. With
    `recompute` it recomputes the pre-activations too, from the inputs, which are saved instead.
    """


@bind_op(_FFN, validate_packed_ffn_args, ("x", "w_gate", "w_down", "b_gate", "b_down"), _FFNCall)
class GLUFFNPackedFunction(OpFunction):
    """`apply(x, w_in, w_down, b_in, b_down, activation, gate_first, dropout_p, recompute, limit=None,
    up_offset=0.0, gate_scale=1.0, chunk_tokens=None, precision=None)`

    Saves what `GLUFFNFunction` does, with both pre-activations in one tensor.
    """
