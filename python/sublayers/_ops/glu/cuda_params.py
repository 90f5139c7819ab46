"""The structs of csrc/glu/params.h, which describes their fields."""

from typing import Any, NamedTuple

from torch import Tensor

from ..common.cuda_params import DropoutParams, GatingParams


class Matrix(NamedTuple):
    data: Tensor | None
    stride: int


def make_matrices(**tensors: Tensor | None) -> dict[str, Any]:
    return {name: Matrix(each, 0 if each is None else each.stride(0)) for name, each in tensors.items()}


class GluParams(NamedTuple):
    grad: Matrix
    gate: Matrix
    up: Matrix
    grad_gate: Matrix
    grad_up: Matrix
    postact: Matrix
    gating: GatingParams
    dropout: DropoutParams
    num_rows: int
    num_cols: int
    dtype: int


class DecodeParams(NamedTuple):
    x: Matrix
    w_gate: Matrix
    w_up: Matrix
    b_gate: Matrix
    b_up: Matrix
    gate: Matrix
    up: Matrix
    postact: Matrix
    num_tokens: int
    hidden_size: int
    width: int
    gating: GatingParams
    dropout: DropoutParams
    dtype: int
