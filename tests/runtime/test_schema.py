"""Fields that a call gains stand at the end of each schema, and may be dropped by the dispatcher."""

from typing import NamedTuple

import pytest
import torch

from sublayers._runtime.args import Activation, Seed, Vector
from sublayers._runtime.autograd.schema import Schema
from sublayers._runtime.dispatch.candidates import BackwardInputs

pytestmark = pytest.mark.quick


class Args(NamedTuple):
    x: Activation
    seed: Seed | None = None
    bias: Vector | None = None
    limit: float | None = None
    mode: str = "all"


def test_added_fields_follow_the_ops_own_arguments():
    schema = Schema(Args, "seed")
    parsed = torch._C.parse_schema(f"f({schema.forward}) -> Tensor").arguments
    assert [argument.name for argument in parsed] == [
        *("x", "seed", "save", "backend", "autotune", "bias", "limit", "mode")
    ]
    assert [argument.default_value for argument in parsed[5:]] == [None, None, "all"]
    assert [schema.get_forward_index(field) for field in ("seed", "bias")] == [1, 5]


def test_dropped_arguments_get_their_defaults():
    schema, args, config = Schema(Args, "seed"), Args("x", None, None, 7.0), ("auto", False)
    forward = schema.pack_forward(args, True, config)
    assert schema.unpack_forward(forward[:-1]) == ((args, True), config)
    assert schema.unpack_forward(forward[:5]) == ((Args("x"), True), config)
    inputs = BackwardInputs(args, [], "grad", ("x", "bias"))
    backward = schema.pack_backward(inputs, config, "triton")
    assert schema.unpack_backward(backward[:-1]) == (inputs, config, "triton")
