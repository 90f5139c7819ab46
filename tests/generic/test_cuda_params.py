"""Each struct that the extension takes has the fields of its NamedTuple, by name, type and order."""

import types
import typing

import pytest
from torch import Tensor

from sublayers._ops.glu import cuda_params as glu
from sublayers._ops.rel_attention import cuda_params as rel_attention
from sublayers._ops.token_mix import cuda_params as token_mix
from sublayers._runtime.launch import extension

PARAMS = {
    "glu": glu.GluParams,
    "glu_ffn_decode": glu.DecodeParams,
    "rel_attention_mask_bounds": rel_attention.MaskBoundsParams,
    "rel_attention_fwd": rel_attention.FwdParams,
    "rel_attention_bwd": rel_attention.BwdParams,
    "pack_token_weight": token_mix.PackParams,
    "token_matmul": token_mix.MatmulParams,
    "pack_token_mlp": token_mix.MlpParams,
    "token_mlp": token_mix.MlpParams,
    "token_hidden_backward": token_mix.HiddenBackwardParams,
    "spatial_gate": token_mix.GateParams,
    "token_weight_grad": token_mix.WeightGradParams,
    "token_bias_grad": token_mix.BiasGradParams,
    "token_norm": token_mix.NormParams,
    "token_norm_backward": token_mix.NormBackwardParams,
    "token_reduce_partials": token_mix.ReduceParams,
}


@pytest.fixture
def module():
    pytest.importorskip("sublayers._C", reason="needs the extension")
    return extension.load_extension()


def describe_layout(annotation):
    """In the format of `describe_layout` in csrc/common/bindings.h."""
    if annotation is Tensor or isinstance(annotation, types.UnionType):
        return "pointer"
    if annotation in (int, float, bool):
        return annotation.__name__
    if elements := typing.get_args(annotation):
        return [describe_layout(element) for element in elements]
    return [(name, describe_layout(field)) for name, field in annotation.__annotations__.items()]


@pytest.mark.quick
@pytest.mark.compiles
def test_python_and_cpp_layouts_match(module):
    assert module.layouts == {name: describe_layout(params) for name, params in PARAMS.items()}


NULL_REF, HEADS = (0, 0, 0, False), (1, 8)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ((NULL_REF, 0, 1, 1, HEADS), IndexError, "out of range"),
        ((NULL_REF, 0, 1, 1, HEADS, 0, 0), TypeError, "more items than its struct has fields"),
        ((NULL_REF, 0, 2**31, 1, HEADS, 0), RuntimeError, "Unable to cast"),
    ],
)
def test_malformed_params_raise_before_launch(module, params, error, message):
    with pytest.raises(error, match=message):
        module.token_bias_grad(params, 0, 0)
