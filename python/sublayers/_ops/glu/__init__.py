"""The gated feed-forward, and its gate alone."""

from typing import Any

from torch import Tensor

from ..._core.candidates import Step
from ..._core.function import Declaration, OpFunction, forward, run
from ..._core.op import Op
from . import chunks, cuda, padding, spec, torch, triton


def glu(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    """`act(gate) * up`, for two tensors of one shape.

    `activation` is "silu" (SwiGLU), "gelu" (GEGLU), "gelu_tanh", "quick_gelu", "relu" (ReGLU), "relu2",
    "sigmoid" (GLU) or "identity" (Bilinear). With the other options the result is
    `act(min(gate_scale * gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.
    """
    return run(GLUFunction, (gate, up, activation, limit, up_offset, gate_scale))


def glu_packed(
    z: Tensor,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_scale: float = 1.0,
) -> Tensor:
    """`glu` of the two halves of the last axis of `z`; the first is activated if `gate_first`."""
    return run(GLUPackedFunction, (z, activation, gate_first, limit, up_offset, gate_scale))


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
) -> Tensor:
    """`down(dropout(act(gate(x)) * up(x)))`, with weights laid out as in `nn.Linear`.

    `x` is `[..., width]`, `w_gate` and `w_up` are `[hidden, width]`, and `w_down` is `[out, hidden]`.
    Backward keeps the two pre-activations, or with `recompute` computes them again from `x`.
    `chunk_tokens` recomputes too, and holds the hidden layer of at most that many tokens at a time.
    """
    options = activation, dropout_p, recompute, limit, up_offset, gate_scale, chunk_tokens
    return run(GLUFFNFunction, (x, w_gate, w_up, w_down, b_gate, b_up, b_down, *options))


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
) -> Tensor:
    """`glu_ffn` with the gate's and the up projection's weights stacked in `w_in`, `[2 * hidden, width]`."""
    options = activation, gate_first, dropout_p, recompute, limit, up_offset, gate_scale, chunk_tokens
    return run(GLUFFNPackedFunction, (x, w_in, w_down, b_in, b_down, *options))


def try_glu_ffn(*args: Any) -> Tensor | None:
    """`glu_ffn` of all its arguments in order, or None for tensors that it refuses or that are subclasses."""
    return run(GLUFFNFunction, args, True)


def try_glu_ffn_packed(*args: Any) -> Tensor | None:
    """The same for `glu_ffn_packed`."""
    return run(GLUFFNPackedFunction, args, True)


def try_glu(*args: Any) -> Tensor | None:
    """The same for `glu`."""
    return run(GLUFunction, args, True)


def try_glu_packed(*args: Any) -> Tensor | None:
    """The same for `glu_packed`."""
    return run(GLUPackedFunction, args, True)


# CUDA leads: it needs no compilation, and its launch costs the host less.
_GATE_FORWARD = Step(
    "glu.forward", torch.gate_forward, {"cuda": cuda.gate_forward, "triton": triton.gate_forward}
)
_GATE_BACKWARD = Step(
    "glu.backward",
    torch.gate_backward,
    {"cuda": cuda.gate_backward, "triton": triton.gate_backward},
    _GATE_FORWARD,
)
_FFN_FORWARD = Step(
    "glu_ffn.forward", torch.ffn_forward, {"cuda": cuda.ffn_forward, "triton": triton.ffn_forward}
).inside(padding.forward, chunks.forward)
_FFN_BACKWARD = Step(
    "glu_ffn.backward",
    torch.ffn_backward,
    {"cuda": cuda.ffn_backward, "triton": triton.ffn_backward},
    _FFN_FORWARD,
).inside(padding.backward, chunks.backward)
_GATE = Op("glu", spec.GateCall, _GATE_FORWARD, _GATE_BACKWARD)
_FFN = Op("glu_ffn", spec.FFNCall, _FFN_FORWARD, _FFN_BACKWARD, finish=spec.DOWN_PROJECTION)


class GLUFunction(OpFunction):
    """`apply(gate, up, activation, limit=None, up_offset=0.0, gate_scale=1.0)`"""

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_GATE, spec.check_gate, spec.GateCall._fields)

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(GLUFunction, *ctx_and_args)


class GLUPackedFunction(OpFunction):
    """`apply(z, activation, gate_first, limit=None, up_offset=0.0, gate_scale=1.0)`"""

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_GATE, spec.check_packed_gate, ("gate",))

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(GLUPackedFunction, *ctx_and_args)


class GLUFFNFunction(OpFunction):
    """`apply(x, w_gate, w_up, w_down, b_gate, b_up, b_down, activation, dropout_p, recompute, limit=None,
    up_offset=0.0, gate_scale=1.0, chunk_tokens=None)`
    """

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_FFN, spec.check_ffn, spec.FFNCall._fields)

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(GLUFFNFunction, *ctx_and_args)


class GLUFFNPackedFunction(OpFunction):
    """`apply(x, w_in, w_down, b_in, b_down, activation, gate_first, dropout_p, recompute, limit=None,
    up_offset=0.0, gate_scale=1.0, chunk_tokens=None)`
    """

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_FFN, spec.check_packed_ffn, ("x", "w_gate", "w_down", "b_gate", "b_down"))

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(GLUFFNPackedFunction, *ctx_and_args)
