"""GLUFeedForward and its three subclasses."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from patching import FUSED, GATE_ALONE, OpCounter, assert_same_results, make_input, randomize_parameters
from sublayers.nn import GEGLU, GLUFeedForward, ReGLU, SwiGLU

pytestmark = pytest.mark.quick


class Eager(nn.Module):
    def __init__(self, module, activation):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = copy.deepcopy(list(module.children()))
        self.activation = activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def with_activation(name):
    return functools.partial(GLUFeedForward, activation=name)


@pytest.mark.parametrize(
    ("cls", "activation", "options"),
    [
        (GLUFeedForward, F.silu, {}),
        (SwiGLU, F.silu, {"bias": True, "dtype": torch.bfloat16}),
        (GEGLU, F.gelu, {"out_features": 5}),
        (ReGLU, F.relu, {"recompute": True}),
        (with_activation("gelu_tanh"), nn.GELU("tanh"), {"dtype": torch.float16}),
        (with_activation("sigmoid"), torch.sigmoid, {"bias": True}),
        (with_activation("identity"), nn.Identity(), {}),
    ],
)
def test_output_and_gradients(cls, activation, options, device):
    module = randomize_parameters(cls(16, 27, device=device, **options))
    x = make_input(2, 5, 16, device=device, dtype=options.get("dtype", torch.float32))
    assert_same_results(module, Eager(module, activation), x, FUSED)
    assert module(x).shape == (2, 5, options.get("out_features", 16))


def test_wrapped_projection_is_called(device):
    module = randomize_parameters(SwiGLU(16, 27, device=device))
    module.up_proj = nn.Sequential(module.up_proj, nn.Linear(27, 27, device=device))
    assert_same_results(module, Eager(module, F.silu), make_input(7, 16, device=device), GATE_ALONE)


@pytest.mark.parametrize("hooked", [False, True])
def test_dropout_acts_on_the_postact_in_training_only(hooked, device):
    module = randomize_parameters(SwiGLU(16, 24, out_features=24, dropout_p=0.25, device=device))
    nn.init.eye_(module.down_proj.weight)
    if hooked:
        module.up_proj.register_forward_hook(lambda *_: None)
    x = make_input(200, 16, device=device)
    torch.manual_seed(0)
    dropped, undropped = module(x), module.eval()(x)
    keep_mask = dropped != 0
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(dropped[keep_mask], undropped[keep_mask] / 0.75)


@pytest.mark.parametrize(("recompute", "count"), [(False, 2), (True, 0)])
def test_hidden_size_tensors_saved_for_backward(recompute, count, device):
    module = SwiGLU(16, 27, recompute=recompute, device=device)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: None):
        module(make_input(7, 16, device=device))
    assert sum(size for size in sizes if size % (7 * 27) == 0) == count * 7 * 27


def test_state_dict_has_llamas_keys():
    assert list(SwiGLU(4, 8).state_dict()) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]


def test_built_on_meta_then_initialised_equals_built_directly(device):
    deferred = SwiGLU(16, 27, bias=True, device="meta")
    assert deferred(torch.empty(3, 16, device="meta")).shape == (3, 16)
    deferred.to_empty(device=device)
    torch.manual_seed(0)
    deferred.reset_parameters()
    torch.manual_seed(0)
    direct = SwiGLU(16, 27, bias=True, device=device)
    torch.testing.assert_close(deferred.state_dict(), direct.state_dict(), rtol=0, atol=0)


def test_compiles_to_one_graph(device):
    module, x = SwiGLU(16, 27, device=device), make_input(7, 16, device=device)
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.testing.assert_close(torch.compile(module, backend=backend, fullgraph=True)(x), module(x))
    assert "sublayers.glu_ffn.default" in targets


def test_exports_with_the_fused_op(device):
    module, x = SwiGLU(16, 27, device=device), make_input(7, 16, device=device)
    exported = torch.export.export(module, (x,)).module()
    with OpCounter() as counter:
        output = exported(x)
    assert counter.counts == {"glu_ffn": 1}
    torch.testing.assert_close(output, module(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_features": 0}, ValueError, "in_features must be a positive integer, got 0"),
        ({"hidden_features": 8 / 3}, TypeError, "hidden_features must be a positive integer, got 2.6"),
        ({"out_features": -1}, ValueError, "out_features must be a positive integer, got -1"),
        ({"activation": "swish"}, ValueError, "activation must be one of 'silu'.*got 'swish'"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
        ({"bias": "no"}, TypeError, "bias must be True or False, got 'no'"),
        ({"recompute": 1}, TypeError, "recompute must be True or False, got 1"),
        ({"dtype": torch.int8}, TypeError, "dtype must be .*got torch.int8"),
    ],
)
def test_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        GLUFeedForward(**{"in_features": 4, "hidden_features": 8} | options)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 5), ValueError, r"x must have the shape \[\.\.\., 4\], got \[2, 5\]"),
        (torch.ones(2, 4).half(), TypeError, "dtype of x, torch.float16, got torch.float32"),
        (torch.ones(2, 4).long(), TypeError, "x must be float16.*got torch.int64"),
        ([1.0] * 4, TypeError, "x must be a tensor, got list"),
    ],
)
def test_bad_input_is_named(x, error, message):
    with pytest.raises(error, match=message):
        SwiGLU(4, 8)(x)


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        GLUFeedForward(4, 8, 4)
