"""Cases of the token matmul and of MLP-Mixer's token half.

"eager" is written as model libraries write it, with linear layers between transposes. "eager-bmm" is
eager's best case: it multiplies from the left, and so transposes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.token_mix import api as ops
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from ..._testing.opinfos.token_mix import make_layer_args, make_mlp_args, make_norm_args
from .case import Case, Implementation, ShapeFormat, wrap_compiled, wrap_function

Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, matrix, bias) -> matrix x + bias


def get_cases(small: bool) -> list[Case]:
    if small:
        return [_make_mlp("small", 4, 49, 64, 32), _make_matmul("small", 4, 49, 64)]
    return [
        _make_mlp("mixer-b16", 256, 196, 768, 384),
        _make_mlp("mixer-b32", 256, 49, 768, 384),
        _make_mlp("mixer-h14", 64, 256, 1280, 640),
        _make_matmul("resmlp-s", 256, 196, 384),
        _make_matmul("causal-toeplitz-2048", 16, 2048, 1536, toeplitz=True, causal=True),
    ]


def get_shape_formats() -> dict[str, ShapeFormat]:
    axes = ("batch", "tokens", "channels")
    return {
        "token_mlp": ShapeFormat((*axes, "hidden"), partial(_make_mlp, "")),
        "token_matmul": ShapeFormat(axes, partial(_make_matmul, ""), ("causal", "toeplitz")),
    }


def get_implementations(
    function: Callable[..., Tensor], eager: Callable[..., Tensor]
) -> dict[str, Implementation]:
    """`eager` takes a Matmul, and then the function's arguments."""
    transposed, batched = partial(eager, _run_transposed_linear), partial(eager, _run_bmm)
    return {
        "eager": wrap_function(transposed),
        "sublayers": wrap_function(function),
        "eager-bmm": wrap_function(batched),
        "torch.compile": wrap_compiled(transposed),
        "torch.compile-bmm": wrap_compiled(batched),
    }


def run_eager_matmul(
    matmul: Matmul, x: Tensor, weight: Tensor, bias: Tensor, toeplitz: bool, causal: bool
) -> Tensor:
    if toeplitz:  # by windows, whose backward is one pass; that of an index would sort N^2 entries
        weight = weight.unfold(0, x.shape[-2], 1).flip(0)
    return matmul(x, weight.tril() if causal else weight, bias)


def _run_transposed_linear(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x.mT, matrix, bias).mT


def _run_bmm(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, None], matrix.expand(len(x), -1, -1), x)


def _run_eager_mlp(
    matmul: Matmul,
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    residual: bool,
) -> Tensor:
    y = matmul(F.gelu(matmul(F.layer_norm(x, x.shape[-1:], norm_weight, norm_bias), w1, b1)), w2, b2)
    return x + y if residual else y


def _make_mlp(name: str, batch: int, tokens: int, channels: int, hidden: int) -> Case:
    def make_arguments(factory: TensorFactory) -> Arguments:
        return {
            "x": factory.normal(batch, tokens, channels),
            **make_mlp_args(factory, tokens, hidden),
            **make_norm_args(factory, channels),
            "residual": True,
        }

    return Case("token_mlp", Sample(name, make_arguments), get_implementations(ops.token_mlp, _run_eager_mlp))


def _make_matmul(name: str, batch: int, tokens: int, channels: int, **layer: Any) -> Case:
    def make_arguments(factory: TensorFactory) -> Arguments:
        return {"x": factory.normal(batch, tokens, channels), **make_layer_args(factory, tokens, **layer)}

    return Case(
        "token_matmul", Sample(name, make_arguments), get_implementations(ops.token_matmul, run_eager_matmul)
    )
