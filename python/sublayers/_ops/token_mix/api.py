"""Token mixing: a matmul along the token axis, and MLP-Mixer's token-mixing MLP."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op
from ..._runtime.dispatch.candidates import OpPass
from . import backend_cuda, backend_torch, backend_triton, passes
from .args import MatmulArgs, MLPArgs, validate_matmul_args, validate_mlp_args
from .stages import StagedPass


def token_matmul(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, toeplitz: bool = False, causal: bool = False
) -> Tensor:
    """Compute `y[..., i, c] = sum_j W[i, j] * x[..., j, c] + bias[i]`, without transposing `x`.

    A causal or Toeplitz weight for `Nmax` tokens accepts any `N <= Nmax`, and its unused entries get zero
    gradients. A leading dimension on `weight` and `bias` gives heads, which are contiguous groups of
    channels.

    Args:
        x: `[..., N, C]`.
        weight: `[M, N]`; `[Nmax, Nmax]` with `causal`; `[2 * Nmax - 1]` with `toeplitz`, causal or not.
        bias: `[M]`, or `[Nmax]` with `causal` or `toeplitz`, or None.
        toeplitz: Use `W[i, j] = weight[Nmax - 1 + j - i]`.
        causal: Mask `j > i`.

    Returns:
        A tensor of shape `[..., M, C]`, where `M == N` with `causal` or `toeplitz`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    return apply_function(TokenMatmulFunction, (x, weight, bias, toeplitz, causal))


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
    """Compute `[x +] W2 dropout(act(W1 LayerNorm(x) + b1)) + b2`, with both matmuls along tokens.

    It saves the inputs, and the norm's mean and rstd per token. The weights and biases may have a leading
    dimension of heads, as in `token_matmul`.

    Args:
        x: `[..., N, C]`.
        w1: `[hidden, N]`.
        b1: `[hidden]`, or None.
        w2: `[M, hidden]`.
        b2: `[M]`, or None.
        norm_weight: `[C]`. The LayerNorm over channels applies only if it is given.
        norm_bias: `[C]`, or None.
        eps: The norm's epsilon.
        activation: Any activation of `glu`.
        dropout_p: Dropout on the hidden layer. It always applies, so pass 0 to evaluate.
        residual: Add `x`, which requires `M == N`. Under autocast a float32 `x` then gives a float32 result.

    Returns:
        A tensor of shape `[..., M, C]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = eps, activation, dropout_p, residual
    return apply_function(TokenMLPFunction, (x, w1, b1, w2, b2, norm_weight, norm_bias, *options))


def make_mixing_pass[**Inputs, Results](
    name: str,
    run: StagedPass[Inputs, Results],
    triton_kernels: Sequence[str],
    forward: OpPass | None = None,
    run_torch: Callable[Inputs, Results] | None = None,
) -> OpPass:
    """Triton has one candidate for each config of each of `triton_kernels`."""
    # Triton is first, and so the default: it emits newer tensor-core instructions and fuses more of backward.
    kernels = {
        "triton": partial(backend_triton.get_candidates, name, run, triton_kernels),
        "cuda": partial(backend_cuda.get_candidates, name, run),
    }
    return OpPass(name, run_torch or partial(run, backend_torch.TorchStages()), kernels, forward)


_MATMUL_FORWARD = make_mixing_pass("token_matmul.forward", passes.matmul_forward, ["matmul"])
_MATMUL_BACKWARD = make_mixing_pass(
    "token_matmul.backward", passes.matmul_backward, ["matmul"], _MATMUL_FORWARD
)
_MLP_FORWARD = make_mixing_pass("token_mlp.forward", passes.mlp_forward, ["mlp", "matmul"])
_MLP_BACKWARD = make_mixing_pass(
    "token_mlp.backward", passes.mlp_backward, ["mlp_gradients", "hidden_backward"], _MLP_FORWARD
)
_MATMUL = register_op(Op("token_matmul", MatmulArgs, _MATMUL_FORWARD, _MATMUL_BACKWARD))
_MLP = register_op(Op("token_mlp", MLPArgs, _MLP_FORWARD, _MLP_BACKWARD))


@bind_op(_MATMUL, validate_matmul_args, MatmulArgs._fields)
class TokenMatmulFunction(OpFunction):
    """`apply(x, weight, bias, toeplitz, causal)`

    Gives the gradients of `x`, `weight` and `bias`. Saves each of `x` and `weight` for the other's gradient.
    """


@bind_op(_MLP, validate_mlp_args, MLPArgs._fields)
class TokenMLPFunction(OpFunction):
    """`apply(x, w1, b1, w2, b2, norm_weight, norm_bias, eps, activation, dropout_p, residual)`

    Gives the gradients of all its tensors. Saves the inputs, the dropout seed, and the norm's two statistics
    for each token. Backward recomputes the hidden layer.
    """
