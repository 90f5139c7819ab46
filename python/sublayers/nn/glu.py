"""The gated feed-forward as a module."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.gating import check_gating, clamp_gate, clamp_up
from .._runtime import checks
from .._runtime.autograd.checkpointing import log_decisions, repeat_decision
from .._runtime.autograd.checkpointing import state as checkpoint_state
from .._runtime.dispatch.backends import has_kernels
from ._adapted import get_chunk_options, try_adapted_ffn, warn_fp8_unfused
from ._bindings import ACTIVATION_BINDINGS
from ._bypass import get_linear_parameters, is_training_call, requires_eager_fallback
from ._chunked import run_children_in_chunks
from ._gated import FFNOptions, activate_eagerly, apply_gate, try_fused_ffn
from ._options import check_float_dtype, check_size
from ._precision import warn_fp8_not_applied
from ._replayable import EAGER_FALLBACK_REASON, warn_not_applied


class GLUFeedForward(nn.Module):
    """`down_proj(dropout(act(gate_proj(x)) * up_proj(x)))`, for `x` of shape `[..., in_features]`.

    The projections are `nn.Linear` children with Llama's names. While they are unmodified, one fused op
    reads their weights. Once one is wrapped, quantised or hooked, they are called and the gate is fused,
    with the adapters of peft's LoRA.

    Args:
        in_features: Width of the input.
        hidden_features: Width of the hidden layer.
        out_features: Width of the output; `in_features` by default.
        activation: "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid" or "identity".
        bias: Whether the three projections have biases.
        dropout_p: Dropout on the gated output, in training mode.
        recompute: Save no hidden-size tensor for backward, and recompute two matmuls.
        limit, up_offset, gate_scale: The gated output is
            `act(min(gate_scale * gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.
        chunk_tokens: Recompute, and materialise the hidden layer for at most this many tokens at a time.
        precision: "fp8" runs the matmuls of large calls in FP8, as in `glu_ffn`, and under LoRA those of the
            base layers. With a quantised or hooked projection it warns once, and keeps their dtype.
    """

    # For pickles that lack them.
    limit: float | None = None
    up_offset: float = 0.0
    gate_scale: float = 1.0
    chunk_tokens: int | None = None
    precision: str | None = None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        out_features: int | None = None,
        activation: str = "silu",
        bias: bool = False,
        dropout_p: float = 0.0,
        recompute: bool = False,
        limit: float | None = None,
        up_offset: float = 0.0,
        gate_scale: float = 1.0,
        chunk_tokens: int | None = None,
        precision: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_size("in_features", in_features)
        self.hidden_features = check_size("hidden_features", hidden_features)
        self.out_features = in_features if out_features is None else check_size("out_features", out_features)
        gating = check_gating(activation, limit, up_offset, gate_scale)
        self.activation, self.limit = gating.activation, gating.limit
        self.up_offset, self.gate_scale = gating.up_offset, gating.gate_scale
        self.dropout_p = checks.check_probability("dropout_p", dropout_p)
        self.recompute = checks.check_bool("recompute", recompute)
        self.chunk_tokens = checks.check_chunk_tokens(chunk_tokens)
        self.precision = checks.check_precision(precision)
        checks.check_bool("bias", bias)
        check_float_dtype(dtype)
        self.gate_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, self.out_features, bias, device, dtype)

    def reset_parameters(self) -> None:
        """Initialise the projections as `nn.Linear` does."""
        for projection in (self.gate_proj, self.up_proj, self.down_proj):
            projection.reset_parameters()

    @log_decisions
    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        activation, precision = self.activation, self.precision
        if precision is not None:
            checks.check_precision(precision)
        dropout_p = float(self.dropout_p) if self.training else 0.0
        should_fuse = (
            has_kernels(x)
            or dropout_p > 0
            or self.chunk_tokens is not None
            or precision is not None
            or is_training_call(self, x, torch.is_grad_enabled())
        )
        is_fused = should_fuse and not requires_eager_fallback(ACTIVATION_BINDINGS[activation])
        if checkpoint_state.is_active:
            is_fused = repeat_decision("is_fused", is_fused)
            precision = repeat_decision("precision", precision)
        children = self._modules
        linears = (children.get("gate_proj"), children.get("up_proj"), children.get("down_proj"))
        if is_fused:
            options = FFNOptions(
                self.recompute, self.limit, self.up_offset, self.gate_scale, self.chunk_tokens, precision
            )
            if (y := try_fused_ffn(x, linears, activation, True, dropout_p, options)) is not None:
                return y
        if not torch.jit.is_tracing():
            self._check_input(x)
        if is_fused:
            return _run_children(
                self.gate_proj, self.up_proj, self.down_proj, activation, dropout_p, options, x
            )
        if should_fuse and (self.recompute or self.chunk_tokens is not None):
            warn_not_applied(self.chunk_tokens, EAGER_FALLBACK_REASON)
        if precision is not None:
            warn_fp8_not_applied(EAGER_FALLBACK_REASON)
        if self.limit is None and self.up_offset == 0 and self.gate_scale == 1:
            postact = activate_eagerly(self.gate_proj(x), activation) * self.up_proj(x)
        else:
            postact = activate_eagerly(clamp_gate(self.gate_proj(x), self.limit, self.gate_scale), activation)
            postact = postact * clamp_up(self.up_proj(x), self.limit, self.up_offset)
        return self.down_proj(F.dropout(postact, dropout_p) if dropout_p else postact)

    def _check_input(self, x: Tensor) -> None:
        """Give a clearer error than the child would."""
        child = self._modules.get("gate_proj")
        width = getattr(child, "in_features", self.in_features)  # Pruning may have narrowed it.
        if x.ndim == 0 or x.size(-1) != width:
            raise ValueError(f"x must have the shape [..., {width}], got {list(x.shape)}")
        weight = child._parameters.get("weight") if type(child) is nn.Linear else None
        if weight is None or type(x) is not Tensor or (x.dtype == weight.dtype and x.device == weight.device):
            return
        if get_linear_parameters(child) is not None and not x.is_nested:
            checks.check_float_tensors({"x": x, "gate_proj.weight": weight})

    def extra_repr(self) -> str:
        names = ["activation", "dropout_p", "recompute"]
        names += [
            name for name in FFNOptions._fields[1:-1] if getattr(self, name) != getattr(GLUFeedForward, name)
        ]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _run_children(
    gate: nn.Module,
    up: nn.Module,
    down: nn.Module,
    activation: str,
    dropout_p: float,
    options: FFNOptions,
    x: Tensor,
) -> Tensor:
    if (y := try_adapted_ffn(x, (gate, up), down, activation, True, dropout_p, options)) is not None:
        return y
    if options.is_recomputed:
        fn = functools.partial(
            _run_children,
            gate,
            up,
            down,
            activation,
            dropout_p,
            get_chunk_options(x, (gate, up), down, options),
        )
        children = [("gate_proj", gate), ("up_proj", up), ("down_proj", down)]
        return run_children_in_chunks(fn, x, options.chunk_tokens, children)
    if options.precision is not None:
        warn_fp8_unfused((gate, up), down)
    postact = apply_gate(gate(x), up(x), options.get_gating(activation))
    return down(F.dropout(postact, dropout_p) if dropout_p else postact)


class _FixedActivation(GLUFeedForward):
    _ACTIVATION: str

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        out_features: int | None = None,
        bias: bool = False,
        dropout_p: float = 0.0,
        recompute: bool = False,
        limit: float | None = None,
        up_offset: float = 0.0,
        gate_scale: float = 1.0,
        chunk_tokens: int | None = None,
        precision: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features,
            hidden_features,
            out_features=out_features,
            activation=self._ACTIVATION,
            bias=bias,
            dropout_p=dropout_p,
            recompute=recompute,
            limit=limit,
            up_offset=up_offset,
            gate_scale=gate_scale,
            chunk_tokens=chunk_tokens,
            precision=precision,
            device=device,
            dtype=dtype,
        )


class SwiGLU(_FixedActivation):
    """`GLUFeedForward` with SiLU."""

    _ACTIVATION = "silu"


class GEGLU(_FixedActivation):
    """`GLUFeedForward` with the exact (erf) GELU."""

    _ACTIVATION = "gelu"


class ReGLU(_FixedActivation):
    """`GLUFeedForward` with ReLU."""

    _ACTIVATION = "relu"
