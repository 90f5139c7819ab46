"""Mixing along tokens: one matrix, and MLP-Mixer's token half."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._core.candidates import Step
from ..._core.function import Declaration, OpFunction, forward, run
from ..._core.op import Op
from . import cuda, passes, spec, torch, triton


def token_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, toeplitz: bool = False, causal: bool = False
) -> Tensor:
    """`y[..., i, c] = sum_j W[i, j] * x[..., j, c] + bias[i]`, for `x` of shape `[..., N, C]`.

    A dense `weight` is `[M, N]`. With `toeplitz` it is `[2 * Nmax - 1]`, and
    `W[i, j] = weight[Nmax - 1 + j - i]`. `causal` keeps `j <= i`. A Toeplitz or causal weight, with its
    bias of `Nmax` entries, serves any `N <= Nmax`. A leading axis on both gives heads: contiguous groups
    of channels.
    """
    return run(TokenMatmulFunction, (x, weight, bias, toeplitz, causal))


def token_mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "gelu",
    dropout_p: float = 0.0,
    residual: bool = False,
) -> Tensor:
    """`[x +] W2 dropout(act(W1 LayerNorm(x) + b1)) + b2`, with both products along tokens.

    `x` is `[..., N, C]`, `w1` is `[hidden, N]` and `w2` is `[M, hidden]`. The norm is over channels, and
    applies when `norm_weight` is given. Backward keeps the inputs and two numbers a token.
    """
    options = eps, activation, dropout_p, residual
    return run(TokenMLPFunction, (x, w1, b1, w2, b2, norm_weight, norm_bias, *options))


def mixing_step(
    name: str,
    direction: Callable[..., Any],
    kernels: Sequence[str],
    forward: Step | None = None,
    in_torch: Callable[..., Any] | None = None,
) -> Step:
    """`direction` takes the stages first. Triton has a candidate for each config of each of `kernels`."""
    # Triton leads: it reaches the newer tensor-core instructions, and fuses more of backward.
    offers = {
        "triton": partial(triton.candidates, name, direction, kernels),
        "cuda": partial(cuda.candidates, name, direction),
    }
    return Step(name, in_torch or partial(direction, torch.TorchStages()), offers, forward)


_MATMUL_FORWARD = mixing_step("token_matmul.forward", passes.matmul_forward, ["matmul"])
_MATMUL_BACKWARD = mixing_step("token_matmul.backward", passes.matmul_backward, ["matmul"], _MATMUL_FORWARD)
_MLP_FORWARD = mixing_step("token_mlp.forward", passes.mlp_forward, ["mlp", "matmul"])
_MLP_BACKWARD = mixing_step(
    "token_mlp.backward", passes.mlp_backward, ["mlp_gradients", "hidden_backward"], _MLP_FORWARD
)
_MATMUL = Op("token_matmul", spec.MatmulCall, _MATMUL_FORWARD, _MATMUL_BACKWARD)
_MLP = Op("token_mlp", spec.MLPCall, _MLP_FORWARD, _MLP_BACKWARD)


class TokenMatmulFunction(OpFunction):
    """`apply(x, weight, bias, toeplitz, causal)`"""

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_MATMUL, spec.check_matmul, spec.MatmulCall._fields)

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(TokenMatmulFunction, *ctx_and_args)


class TokenMLPFunction(OpFunction):
    """`apply(x, w1, b1, w2, b2, norm_weight, norm_bias, eps, activation, dropout_p, residual)`"""

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_MLP, spec.check_mlp, spec.MLPCall._fields)

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(TokenMLPFunction, *ctx_and_args)
