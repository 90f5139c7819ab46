"""A traced feed-forward follows later changes, optional arguments, autocast and torch.compile."""

import functools

import pytest
import torch
from torch import nn

import custom_forwards
import sublayers
from custom_forwards import SUPPORTED, Halves, Helpers, build_module, run_ffn, with_optional_arguments
from patching import (
    FUSED,
    GATE_ALONE,
    assert_compiled_ops,
    assert_same_results,
    make_input,
    patch_copy,
)

pytestmark = pytest.mark.quick


def negate_result(function):
    return functools.wraps(function)(lambda *args, **kwargs: -function(*args, **kwargs))


def swap_chunks(input, chunks, dim):
    return input.chunk(chunks, dim)[::-1]


LATER_CHANGES = {
    "method of the class": (
        "helper method",
        lambda m, assign: assign(Helpers, "gating", negate_result(Helpers.gating)),
    ),
    "method of the instance": ("helper method", lambda m, assign: assign(m, "gating", torch.add)),
    "function": (
        "helper function",
        lambda m, assign: assign(custom_forwards, "run_ffn", negate_result(run_ffn)),
    ),
    "global": ("global", lambda m, assign: assign(SUPPORTED["global"][0].__globals__, "CLAMP", True)),
    "torch function": ("chunk by keywords", lambda m, assign: assign(torch, "chunk", swap_chunks)),
    "tensor method": ("method", lambda m, assign: assign(torch.Tensor, "sigmoid", lambda x: x.tanh())),
    "child's hook": ("child gate", lambda m, assign: m.halves.register_forward_hook(lambda *a: -a[2])),
    "child's class": (
        "child gate",
        lambda m, assign: assign(Halves, "forward", negate_result(Halves.forward)),
    ),
    "child": ("child gate", lambda m, assign: assign(m, "halves", nn.GLU())),
    "grandchild": ("child gate", lambda m, assign: assign(m.halves, "act", nn.Mish())),
    "list": ("list", lambda m, assign: m.net.append(nn.Tanh())),
}


@pytest.mark.parametrize(("pattern", "change"), LATER_CHANGES.values(), ids=LATER_CHANGES)
def test_later_change_to_inlined_code_takes_effect(pattern, change, device, monkeypatch):
    def assign(owner, name, value):
        (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, name, value)

    module, x = patch_copy(build_module(SUPPORTED[pattern][0]).to(device)), make_input(7, 16, device=device)
    before = module(x)
    change(module, assign)
    after = module(x)
    sublayers.unpatch(module)
    assert torch.equal(after, module(x))
    assert not torch.allclose(after, before)


@pytest.mark.parametrize(
    ("call", "ops"),
    [
        (lambda m, x: m(x, "anything"), FUSED),
        (lambda m, x: m(x=x, ignored=x, shift=None, unheard_of=1), FUSED),
        (lambda m, x: m(x, None, 1.0), {}),
        (lambda m, x: m(x, shift=x), {}),
    ],
)
def test_optional_argument_prevents_fusion_only_if_it_is_used(call, ops, device):
    original = build_module(with_optional_arguments).to(device)
    assert_same_results(patch_copy(original), original, make_input(7, 16, device=device), ops, call=call)


def test_positive_axis_that_is_not_the_last_is_split_as_written(device):
    original = build_module(SUPPORTED["positive axis"][0]).to(device)
    original.down_proj = nn.Linear(48, 16, device=device)
    assert_same_results(patch_copy(original), original, make_input(3, 4, 16, device=device), GATE_ALONE)


@pytest.mark.parametrize("pattern", ["split", "slices"])
def test_fixed_size_takes_effect_when_the_projection_changes(pattern, device):
    original = build_module(SUPPORTED[pattern][0]).to(device)
    module = patch_copy(original)
    module.packed = original.packed = nn.Linear(16, 25, device=device)  # The second chunk broadcasts.
    assert_same_results(module, original, make_input(7, 16, device=device), {})


@pytest.mark.parametrize("pattern", ["residual", "residual in place"])
def test_residual_keeps_its_dtype_under_autocast(pattern, device):
    original, x = build_module(SUPPORTED[pattern][0]).to(device), make_input(7, 16, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert patch_copy(original)(x).dtype == original(x).dtype


@pytest.mark.parametrize("pattern", SUPPORTED)
def test_pattern_compiles_to_one_graph(pattern, device):
    (forward, ops), x = SUPPORTED[pattern], make_input(7, 16, device=device)
    expected_counts = {name: count for name, count in ops.items() if not name.endswith("_backward")}
    assert_compiled_ops(build_module(forward).to(device), lambda module: module(x=x), expected_counts)


def test_compiled_module_uses_a_method_assigned_later(device):
    original, x = build_module(SUPPORTED["helper method"][0]).to(device), make_input(7, 16, device=device)
    torch.compiler.reset()
    module = patch_copy(original)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    previous_output = compiled(x)
    module.gating = original.gating = lambda gate, up: gate + up
    assert not torch.allclose(original(x), previous_output)
    torch.testing.assert_close(compiled(x), original(x))
