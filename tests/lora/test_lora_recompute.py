"""`recompute` and `chunk_tokens` apply around any children, or one warning gives the reason."""

import copy
import functools
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sublayers
from adapted import ALL_PROJECTIONS, WITH_LORA, Packed, add_lora, cast_base_layers
from environment import DEVICE, run_two_ranks
from patching import LlamaLike, assert_same_results, make_input, patch_copy, run_forward_backward
from sublayers._tools.bench.memory import measure_peak_bytes

hotswap = pytest.importorskip("peft.utils.hotswap")

X = make_input(2, 5, 16, device=DEVICE)
OPTIONS = pytest.mark.parametrize("options", [{"recompute": True}, {"chunk_tokens": 4}], ids=str)
pytestmark = pytest.mark.filterwarnings("error:sublayers does not apply")


class Normed(LlamaLike):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.down_proj(self.norm(self.act(self.gate_proj(x)) * self.up_proj(x)))


class TokenShift(nn.Module):
    def forward(self, x):
        return x.roll(1, -2)


def make_dora(module=None, **options):
    return add_lora(module, use_dora=True, **options)


def make_saved_down(module=None):
    return add_lora(module, targets=ALL_PROJECTIONS[:2], modules_to_save=["down_proj"])


def make_hotswappable(module=None):
    module = add_lora(module)
    hotswap.prepare_model_for_compiled_hotswap(module, target_rank=8)
    return module


def make_dispatched():
    hooks, module = pytest.importorskip("accelerate.hooks"), add_lora()
    for child in (module.up_proj, module.up_proj.base_layer, module.down_proj.base_layer):
        hooks.add_hook_to_module(child, hooks.AlignDevicesHook(DEVICE))
    return module


FACTORIES = {
    "dora": make_dora,
    "packed dora": lambda: add_lora(Packed(), ("gate_up_proj", "down_proj"), use_dora=True),
    "modules_to_save": make_saved_down,
    "hotswap": make_hotswappable,
    "trained biases": lambda: add_lora(bias="all"),
    "norm": lambda: Normed(nn.LayerNorm(24)).to(DEVICE),
    "lora and norm": lambda: add_lora(Normed(nn.LayerNorm(24))),
    "device_map": make_dispatched,
}


def count_saved_hidden_tensors(module):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(X.clone().requires_grad_())
    return sum(tensor.numel() in (10 * 24, 10 * 48) for tensor in saved)


@OPTIONS
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("make", [make_dora, make_saved_down, make_hotswappable])
def test_adapters_before_or_after_patch(make, patch_first, options):
    module = make(patch_copy(LlamaLike(), **options)) if patch_first else patch_copy(make(), **options)
    assert count_saved_hidden_tensors(module) == 0


@OPTIONS
@pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)
def test_option_applies_around_any_children(make, options):
    original = make()
    module = copy.deepcopy(original)
    detail = sublayers.patch(module, **options).details[""]
    assert ("in chunks of 4" if "chunk_tokens" in options else "recomputed") in detail
    assert count_saved_hidden_tensors(module) == 0 < count_saved_hidden_tensors(original)
    expected = run_forward_backward(original, X)
    torch.testing.assert_close(run_forward_backward(module, X), expected)
    call = functools.partial(checkpoint, use_reentrant=False)
    torch.testing.assert_close(run_forward_backward(module, X, call), expected)


@OPTIONS
def test_swiglu_module_recomputes_dora(options):
    original, module = make_dora(), make_dora(sublayers.nn.SwiGLU(16, 24, bias=True, **options))
    module.load_state_dict(original.state_dict())
    assert count_saved_hidden_tensors(module) == 0
    torch.testing.assert_close(run_forward_backward(module, X), run_forward_backward(original, X))


@pytest.mark.parametrize("make", [make_dora, make_saved_down])
def test_peak_memory_of_the_hidden_layer_does_not_grow_with_the_tokens(make):
    def measure_peak(num_tokens):
        module = patch_copy(make(LlamaLike(16, 256)), chunk_tokens=64)
        x = make_input(num_tokens, 16, device=DEVICE).requires_grad_()
        return measure_peak_bytes(lambda: module(x).sum().backward(), DEVICE)

    assert measure_peak(640) - measure_peak(128) < 0.3 * 640 * 256 * 4


def test_hotswapped_adapters_are_fused():
    original = make_hotswappable()
    module = patch_copy(original)
    for scaling in (1.5, 0.25):
        for model in (module, original):
            model.up_proj.scaling["default"].fill_(scaling)
        assert_same_results(module, original, X, WITH_LORA)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_gradients_of_a_trained_base_are_summed_in_float32(autocast):
    """In bfloat16, a sum of ones stops at 256."""
    module = make_saved_down()
    module = patch_copy(module if autocast else module.bfloat16(), chunk_tokens=1)
    x = make_input(300, 16, device=DEVICE, dtype=module.gate_proj.weight.dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bool(autocast)):
        y = module(x)
    y.sum().backward()
    assert module.down_proj.bias.grad.tolist() == [300] * 16


def compute_gradients(module, call, change=lambda module: None):
    torch.manual_seed(0)
    x, parameters = X.clone().requires_grad_(), [p for p in module.parameters() if p.requires_grad]
    module.zero_grad()
    output = call(module, x)
    change(module)
    output.square().sum().backward()
    return [x.grad, *(p.grad for p in parameters)]


CHANGES = {
    "eval": nn.Module.eval,
    "disabled adapters": lambda module: module.up_proj.enable_adapters(False),
    "scaling": lambda module: module.up_proj.scale_layer(3.0),
    "hook": lambda module: module.up_proj.register_forward_hook(lambda _, args, output: 2 * output),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_replay_ignores_a_change_after_forward(change):
    original = make_dora(lora_dropout=0.5)
    actual = compute_gradients(patch_copy(original, recompute=True), nn.Module.__call__, change)
    torch.testing.assert_close(actual, compute_gradients(original, nn.Module.__call__, change))


@OPTIONS
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("make", [add_lora, make_dora, make_saved_down])
def test_replay_takes_the_weights_of_a_functional_call(make, reentrant, options):
    def call_scaled(module, x):
        return torch.func.functional_call(module, {name: 2 * p for name, p in module.named_parameters()}, x)

    original = make()
    call = (
        call_scaled
        if reentrant is None
        else functools.partial(checkpoint, call_scaled, use_reentrant=reentrant)
    )
    actual = compute_gradients(patch_copy(original, **options), call)
    torch.testing.assert_close(actual, compute_gradients(original, call_scaled), rtol=1e-4, atol=1e-2)


@OPTIONS
@pytest.mark.parametrize("make", [make_dora, functools.partial(add_lora, bias="all")], ids=["dora", "biases"])
def test_replay_draws_the_masks_of_forward(make, options):
    module = patch_copy(make(lora_dropout=0.5).double(), **options)
    module.drop.p = 0.25
    x = X.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and module(x), x, fast_mode=True)
    expected = compute_gradients(module.float(), nn.Module.__call__)
    for reentrant in (False, True):
        call = functools.partial(checkpoint, use_reentrant=reentrant)
        torch.testing.assert_close(compute_gradients(module, call), expected)


def test_replay_raises_for_dora_merged_after_forward():
    module = patch_copy(make_dora(), recompute=True)
    with pytest.raises(RuntimeError, match="merged adapters of a LoRA layer changed"):
        compute_gradients(module, nn.Module.__call__, lambda module: module.up_proj.merge())


def make_hooked(path):
    module = LlamaLike().to(DEVICE)
    module.get_submodule(path).register_forward_hook(lambda _, args, output: output.cumsum(-2))
    return module


RESTRICTIONS = {
    "up_proj has a hook": lambda: make_hooked("up_proj"),
    "its act is hooked": lambda: make_hooked("act"),
    "norm has buffers": lambda: Normed(nn.BatchNorm1d(5)).to(DEVICE),
    "norm normalises over several dimensions. It recomputes": lambda: Normed(nn.LayerNorm([5, 24])).to(
        DEVICE
    ),
    "norm is not known to act on each token alone. It recomputes": lambda: Normed(TokenShift()).to(DEVICE),
}


@pytest.mark.parametrize(("reason", "make"), RESTRICTIONS.items(), ids=RESTRICTIONS)
def test_unsafe_child_gives_one_warning_and_the_original_results(reason, make):
    original, module = make(), make()
    assert "chunks" not in sublayers.patch(module, chunk_tokens=4).details[""]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close(run_forward_backward(module, X), run_forward_backward(original, X))
    (warning,) = caught
    assert f"does not apply chunk_tokens=4 to a feed-forward, since {reason}" in str(warning.message)
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert (count_saved_hidden_tensors(module) == 0) == ("recomputes" in reason)


def compile_with_graph_list(module, **options):
    graphs = []

    def compile_graph(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # It may restart the trace.
        graphs.append(graph)
        return compiled

    torch.compiler.reset()
    return torch.compile(module, backend=compile_graph, fullgraph=True, **options), graphs


COMPILED = {
    "all": add_lora,
    "packed": lambda: add_lora(Packed(), ("gate_up_proj",)),
    "down": lambda: add_lora(targets=ALL_PROJECTIONS[2:]),
    "hotswap": make_hotswappable,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.quick if name == "all" else pytest.mark.full) for name in COMPILED],
)
def test_one_graph_serves_any_count_of_chunks(name):
    original = COMPILED[name]()
    module = patch_copy(original, chunk_tokens=4)
    compiled, graphs = compile_with_graph_list(module, dynamic=True)
    for length in (7, *range(2, 24, 2)):
        x = make_input(2, length, 16, device=DEVICE)
        actual = run_forward_backward(module, x, lambda _, x: compiled(x))
        torch.testing.assert_close(actual, run_forward_backward(original, x), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


def test_compiled_chunks_with_dropout_have_the_gradient_of_their_output():
    module = patch_copy(add_lora(lora_dropout=0.5).double(), chunk_tokens=4)
    module.drop.p = 0.25
    compiled, _ = compile_with_graph_list(module)
    x = X.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and compiled(x), x, fast_mode=True)
    rows = compiled(x[:1, :1].expand_as(x).contiguous()).flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows)


@pytest.mark.full
@pytest.mark.parametrize(
    ("base", "autocast"), [(torch.float16, None), (torch.float32, torch.bfloat16)], ids=str
)
def test_compiled_chunks_in_16_bits(base, autocast):
    module = patch_copy(cast_base_layers(add_lora(), base), chunk_tokens=4)
    compiled, _ = compile_with_graph_list(module)
    actual = run_forward_backward(module, X.to(base), lambda _, x: compiled(x), autocast)
    for name, expected in run_forward_backward(module, X.to(base), autocast=autocast).items():
        assert actual[name].dtype == expected.dtype
        assert (actual[name] - expected).norm() < torch.finfo(autocast or base).eps * expected.norm(), name


@pytest.mark.full
def test_compiled_dora_warns_without_a_graph_break():
    original = make_dora()
    module = patch_copy(original, chunk_tokens=8)
    compiled, _ = compile_with_graph_list(module)
    with pytest.warns(UserWarning, match="DoRA clears a cache"):
        actual = run_forward_backward(module, X, lambda _, x: compiled(x))
    torch.testing.assert_close(actual, run_forward_backward(original, X))


@pytest.mark.full
def test_other_children_compile_a_graph_for_each_doubling_of_the_tokens():
    original = make_saved_down()
    module = patch_copy(original, chunk_tokens=8)
    compiled, graphs = compile_with_graph_list(module, dynamic=True)
    for length in (17, 20, 27, 32):
        x = make_input(length, 16, device=DEVICE)
        actual = run_forward_backward(module, x, lambda _, x: compiled(x))
        torch.testing.assert_close(actual, run_forward_backward(original, x), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_fsdp_with_different_token_counts_on_two_ranks(tmp_path):
    for printed in run_two_ranks("recompute_processes.py", tmp_path):
        assert "8 checks passed" in printed
