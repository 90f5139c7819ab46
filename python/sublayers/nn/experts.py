"""A mixture of gated feed-forwards as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.common.gating import check_gating
from .._ops.experts import args, reference
from .._ops.experts.api import glu_experts
from .._runtime import checks
from .._runtime.autograd.checkpointing import log_decisions
from ._bypass import requires_eager_fallback
from ._options import check_float_dtype, check_size


class GLUExperts(nn.Module):
    """`glu_experts` on parameters with transformers' names and shapes. The router is the caller's.

    They are `gate_up_proj`, `[num_experts, 2 * hidden_features, in_features]`, and `down_proj`,
    `[num_experts, out_features, hidden_features]`; with `bias`, also `gate_up_proj_bias` and
    `down_proj_bias`.

    Args:
        num_experts: From 1 to 1024.
        in_features: Width of the input.
        hidden_features: Width of each expert's hidden layer.
        out_features: Width of the output; `in_features` by default.
        activation, limit, up_offset, gate_scale: The gate, as in `glu`.
        bias: Whether both projections have biases.
        gate_first: Whether the gate's weights come before the linear half's.
        interleaved: Whether the two alternate, as in gpt-oss.
        transposed: Whether the weights' last two axes are swapped, as in gpt-oss.
        recompute: Save no hidden-size tensor for backward, and recompute the first matmul.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        hidden_features: int,
        *,
        out_features: int | None = None,
        activation: str = "silu",
        limit: float | None = None,
        up_offset: float = 0.0,
        gate_scale: float = 1.0,
        bias: bool = False,
        gate_first: bool = True,
        interleaved: bool = False,
        transposed: bool = False,
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_experts = check_size("num_experts", num_experts)
        if num_experts > args.MAX_EXPERTS:
            raise ValueError(f"num_experts must be at most {args.MAX_EXPERTS}, got {num_experts}")
        self.in_features = check_size("in_features", in_features)
        self.hidden_features = check_size("hidden_features", hidden_features)
        self.out_features = in_features if out_features is None else check_size("out_features", out_features)
        gating = check_gating(activation, limit, up_offset, gate_scale)
        self.activation, self.limit = gating.activation, gating.limit
        self.up_offset, self.gate_scale = gating.up_offset, gating.gate_scale
        self.gate_first = checks.check_bool("gate_first", gate_first)
        self.interleaved = checks.check_bool("interleaved", interleaved)
        self.transposed = checks.check_bool("transposed", transposed)
        self.recompute = checks.check_bool("recompute", recompute)
        checks.check_bool("bias", bias)
        check_float_dtype(dtype)

        def make_parameter(*shape: int) -> nn.Parameter:
            shape = shape[::-1] if transposed else shape
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = make_parameter(2 * hidden_features, in_features)
        self.down_proj = make_parameter(self.out_features, hidden_features)
        self.gate_up_proj_bias = make_parameter(2 * hidden_features) if bias else None
        self.down_proj_bias = make_parameter(self.out_features) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert's projections as `nn.Linear` does."""
        for fan_in, parameters in (
            (self.in_features, (self.gate_up_proj, self.gate_up_proj_bias)),
            (self.hidden_features, (self.down_proj, self.down_proj_bias)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)

    @log_decisions
    def forward(self, x: Tensor, expert_index: Tensor, expert_weight: Tensor) -> Tensor:
        """`x` is `[tokens, in_features]`, and the router's two results are `[tokens, top_k]`."""
        w_in: Tensor = self.gate_up_proj
        w_down: Tensor = self.down_proj
        if self.transposed:
            w_in, w_down = w_in.mT, w_down.mT
        # The function would name `w_in` in its error, which the caller has not passed.
        if isinstance(x, Tensor) and not torch.jit.is_tracing() and x.shape[-1:] != w_in.shape[-1:]:
            raise ValueError(f"x must have the shape [tokens, {w_in.shape[-1]}], got {list(x.shape)}")
        tensors = x, w_in, w_down, expert_index, expert_weight, self.gate_up_proj_bias, self.down_proj_bias
        options: dict[str, Any] = {
            "activation": self.activation,
            "gate_first": self.gate_first,
            "interleaved": self.interleaved,
            "limit": self.limit,
            "up_offset": self.up_offset,
            "gate_scale": self.gate_scale,
        }
        if requires_eager_fallback():
            return reference.glu_experts(*tensors, **options)
        return glu_experts(*tensors, **options, recompute=self.recompute)

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts}, {self.in_features}, {self.hidden_features}, "
            f"out_features={self.out_features}, activation={self.activation!r}, recompute={self.recompute}"
        )
