"""Cases of gMLP's spatial gate, against the same two eager variants as token mixing."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._ops.common.activations import activate
from ..._ops.spatial_gate.api import spatial_gate
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from ..._testing.opinfos.token_mix import make_layer_args, make_norm_args
from .case import Case, ShapeFormat
from .token_mix import Matmul, get_implementations, run_eager_matmul


def get_cases(small: bool) -> list[Case]:
    if small:
        return [_make_case("small", 4, 49, 64, toeplitz=True, causal=True)]
    return [
        _make_case("gmlp-s", 256, 196, 768),
        _make_case("gmlp-s-gelu", 256, 196, 768, input_activation="gelu"),
        _make_case("toeplitz-512", 64, 512, 1536, toeplitz=True),
        _make_case("toeplitz-2048", 16, 2048, 1536, toeplitz=True),
        _make_case("toeplitz-8192", 4, 8192, 1536, toeplitz=True),
        _make_case("dense-2048", 16, 2048, 1536),
        _make_case("dense-8192", 4, 8192, 1536),
        _make_case("causal-toeplitz-2048", 16, 2048, 1536, toeplitz=True, causal=True),
        _make_case("causal-toeplitz-8192", 4, 8192, 1536, toeplitz=True, causal=True),
    ]


def get_shape_formats() -> dict[str, ShapeFormat]:
    def make_case(batch: int, tokens: int, channels: int, gelu: bool = False, **layer: Any) -> Case:
        return _make_case(
            "", batch, tokens, channels, input_activation="gelu" if gelu else "identity", **layer
        )

    return {
        "spatial_gate": ShapeFormat(
            ("batch", "tokens", "channels"), make_case, ("causal", "toeplitz", "gelu")
        )
    }


def _run_eager_gate(
    matmul: Matmul,
    z: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    toeplitz: bool,
    causal: bool,
    input_activation: str,
) -> Tensor:
    u, v = activate(z, input_activation).chunk(2, dim=-1)
    v = F.layer_norm(v, v.shape[-1:], norm_weight, norm_bias)
    return u * run_eager_matmul(matmul, v, weight, bias, toeplitz, causal)


def _make_case(
    name: str,
    batch: int,
    tokens: int,
    channels: int,
    toeplitz: bool = False,
    causal: bool = False,
    input_activation: str = "identity",
) -> Case:
    def make_arguments(factory: TensorFactory) -> Arguments:
        return {
            "z": factory.normal(batch, tokens, 2 * channels),
            **make_layer_args(factory, tokens, toeplitz=toeplitz, causal=causal),
            **make_norm_args(factory, channels),
            "input_activation": input_activation,
        }

    return Case(
        "spatial_gate", Sample(name, make_arguments), get_implementations(spatial_gate, _run_eager_gate)
    )
