"""`sublayers.nn.GLUExperts`."""

import pytest
import torch

import sublayers
from patching import make_input
from sublayers._ops.experts import reference
from sublayers.nn import GLUExperts

pytestmark = pytest.mark.quick


def test_options_reach_the_op(device):
    options = {"activation": "gelu", "limit": 0.3, "up_offset": 1.0, "gate_scale": 2.0}
    options |= {"gate_first": False, "interleaved": True}
    module = GLUExperts(3, 8, 6, out_features=4, bias=True, transposed=True, device=device, **options)
    assert [p.shape for p in module.parameters()] == [(3, 8, 12), (3, 6, 4), (3, 12), (3, 4)]
    x, (weights, index) = make_input(5, 8, device=device), make_input(5, 3, device=device).topk(2)
    w_in, w_down, *biases = module.parameters()
    expected = reference.glu_experts(x, w_in.mT, w_down.mT, index, weights, *biases, **options)
    torch.testing.assert_close(module(x, index, weights), expected)


def test_each_expert_is_initialised_as_a_linear_layer():
    module = GLUExperts(2, 400, 100, bias=True, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    for name, parameter in module.named_parameters():
        bound = 0.1 if name.startswith("down") else 0.05
        assert all(0.9 * bound < expert.abs().max() <= bound for expert in parameter), name


@pytest.mark.parametrize("transposed", [False, True])
def test_a_wrong_width_error_names_x(transposed):
    module, routing = GLUExperts(3, 8, 6, transposed=transposed), torch.ones(4, 1)
    with pytest.raises(ValueError, match=r"x must have the shape \[tokens, 8\], got \[4, 7\]"):
        module(torch.ones(4, 7), routing.long(), routing)


def test_patch_ignores_the_module():
    report = sublayers.patch(GLUExperts(2, 8, 8))
    assert (report.patched, report.skipped) == ([], {})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_experts": 1025}, ValueError, "num_experts must be at most 1024, got 1025"),
        ({"num_experts": 0}, ValueError, "num_experts must .* got 0"),
        ({"hidden_features": 2.0}, TypeError, "hidden_features must .* got 2.0"),
        ({"activation": "swish"}, ValueError, "activation must be one of"),
        ({"transposed": 1}, TypeError, "transposed must be True or False, got 1"),
        ({"dtype": torch.int8}, (TypeError, ValueError), "dtype must .* got torch.int8"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        GLUExperts(**{"num_experts": 2, "in_features": 8, "hidden_features": 8} | options)
