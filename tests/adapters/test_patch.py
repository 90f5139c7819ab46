"""The mechanism of patch and unpatch, and what a patched module does as its children change."""

import copy
import functools
import inspect
import io
import pickle
import pickletools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import environment
import sublayers
from patching import (
    FUSED,
    GATE_ALONE,
    UNFUSED,
    LlamaLike,
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    run_forward_backward,
)

pytestmark = pytest.mark.quick


@pytest.fixture
def original(device):
    return LlamaLike().to(device)


@pytest.fixture
def x(device):
    return make_input(2, 5, 16, device=device)


def test_only_the_given_instance_changes(original, x):
    module = copy.deepcopy(original)
    parameters, text = dict(module.named_parameters()), repr(module)
    assert sublayers.patch(module).patched == [""]

    assert all(parameters[name] is p for name, p in module.named_parameters())
    assert list(module.state_dict()) == list(original.state_dict())
    assert isinstance(module, LlamaLike)
    assert repr(module) == text
    assert_same_results(module, original, x, FUSED)
    assert_same_results(original, original, x, UNFUSED)


def test_patching_twice_is_undone_by_one_unpatch(original, x):
    module = copy.deepcopy(original)
    assert sublayers.patch(module) == sublayers.patch(module)
    assert_same_results(module, original, x, FUSED)
    sublayers.unpatch(module)
    assert type(module) is LlamaLike
    assert vars(module).keys() == vars(original).keys()
    assert_same_results(module, original, x, UNFUSED)


def test_forward_keeps_its_argument_name(original, x):
    module = patch_copy(original)
    assert inspect.signature(module.forward) == inspect.signature(original.forward)
    assert_same_results(module, original, x, FUSED, call=lambda m, x: m(hidden_states=x))
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        module(x=x)


@pytest.mark.parametrize("function", [sublayers.patch, sublayers.unpatch])
def test_anything_but_a_module_raises(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        function({})


def test_report_is_a_table_with_repeated_layers_grouped():
    model = nn.Sequential(LlamaLike(), LlamaLike(), LlamaLike(), nn.Linear(16, 16))
    model[2].act = nn.Mish()
    report = sublayers.patch(model)
    assert report.patched == ["0", "1"]
    assert list(report.skipped) == ["2"]
    assert str(report).splitlines() == [
        "status   module  count  detail",
        "patched  *           2  silu feed-forward",
        "skipped  2           1  its activation, Mish, is not one that is fused",
        "2 patched, 1 skipped",
    ]
    assert "no module of a kind" in str(sublayers.patch(nn.Linear(2, 2)))


def test_report_groups_one_kind_of_layer_across_a_models_parts():
    names = ["unet.down.0.blocks.0.ff", "unet.mid.blocks.0.ff", "unet.up.1.blocks.3.ff", "text.0.mlp"]
    report = sublayers.PatchReport(names, {}, dict.fromkeys(names, "gate"))
    assert [line.split()[1:3] for line in str(report).splitlines()[1:-1]] == [
        ["unet.*.blocks.*.ff", "3"],
        ["text.0.mlp", "1"],
    ]


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, save_and_load])
def test_copies_are_patched_and_independent(duplicate, original, x):
    module = patch_copy(original)
    duplicated = duplicate(module)
    sublayers.unpatch(module)
    assert_same_results(duplicated, original, x, FUSED)
    sublayers.unpatch(duplicated)
    assert type(duplicated) is LlamaLike


def count_saved_hidden_tensors(module, x):
    sizes = []
    with (
        sublayers.use_backend("triton"),
        torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None),
    ):
        module(x)
    hidden = x[..., 0].numel() * module.up_proj.out_features
    return sum(size // hidden for size in sizes if size % hidden == 0)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, save_and_load])
def test_recompute_saves_no_hidden_tensor_until_it_is_patched_away(duplicate, original, x):
    module = patch_copy(original)
    assert sublayers.patch(module, recompute=True).details == {"": "silu feed-forward, recomputed"}
    module = duplicate(module)
    assert count_saved_hidden_tensors(module, x) == 0
    assert_same_results(module, original, x, FUSED)
    sublayers.patch(module)
    assert count_saved_hidden_tensors(module, x) == 2


def test_a_bad_option_changes_nothing(original):
    with pytest.raises(TypeError, match="recompute must be True or False, got 'yes'"):
        sublayers.patch(original, recompute="yes")
    assert type(original) is LlamaLike


def test_pickle_names_one_function_of_sublayers_and_nothing_else():
    data = pickle.dumps(patch_copy(LlamaLike()), protocol=2)
    global_names = [text for _, text, _ in pickletools.genops(data) if str(text).startswith("sublayers")]
    assert global_names == ["sublayers.adapters restore_patched"]


def test_pickle_of_a_module_that_is_no_longer_supported_is_unpatched(original):
    module = patch_copy(original)
    module.act = nn.Mish()
    assert type(save_and_load(module)) is LlamaLike


def test_new_instance_of_the_patched_class_is_unpatched(original, x):
    fresh = type(patch_copy(original))().to(x.device)
    assert_same_results(fresh, original, x, UNFUSED)
    assert type(save_and_load(fresh)) is LlamaLike


def test_data_parallel_replica_uses_its_own_children(original, x):
    module = patch_copy(original)
    replica = module._replicate_for_data_parallel()
    replica.down_proj = original.down_proj = nn.Linear(24, 16, device=x.device)
    assert_same_results(replica, original, x, FUSED)


def test_unpatch_works_under_a_class_derived_as_fsdp_does(original, x):
    module = patch_copy(original)
    module.__class__ = sharded = type("Sharded", (type(module),), {})
    sublayers.unpatch(module)
    assert_same_results(module, original, x, UNFUSED)
    sublayers.patch(module)
    assert type(module) is sharded
    assert_same_results(module, original, x, FUSED)


def test_class_forward_replaced_after_patching_takes_effect(original, x, monkeypatch):
    module = patch_copy(original)
    monkeypatch.setattr(LlamaLike, "forward", lambda self, x: self.up_proj(x))
    assert_same_results(module, original, x, UNFUSED)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def double_output(module, inputs, output):
    return 2 * output


def double_first(module, values, *_):
    return (2 * values[0],)


def halve_linear_on_instance(child):
    child.forward = functools.partial(lambda child, x: nn.Linear.forward(child, x) / 2, child)


CHANGES = {
    "forward hook": (lambda m: m.gate_proj.register_forward_hook(double_output), GATE_ALONE),
    "forward pre-hook": (lambda m: m.up_proj.register_forward_pre_hook(double_first), GATE_ALONE),
    "backward hook": (lambda m: m.down_proj.register_full_backward_hook(double_first), GATE_ALONE),
    "backward pre-hook": (lambda m: m.up_proj.register_full_backward_pre_hook(double_first), GATE_ALONE),
    "subclass": (lambda m: setattr(m.down_proj, "__class__", DoubledLinear), GATE_ALONE),
    "instance forward": (lambda m: halve_linear_on_instance(m.gate_proj), GATE_ALONE),
    "parametrisation": (lambda m: parametrizations.weight_norm(m.up_proj), GATE_ALONE),
    "wrapper": (lambda m: setattr(m, "up_proj", nn.Sequential(m.up_proj, nn.Tanh())), GATE_ALONE),
    "hooked dropout": (lambda m: m.drop.register_forward_hook(double_output), GATE_ALONE),
    "dropout swapped": (lambda m: setattr(m, "drop", nn.Tanh()), GATE_ALONE),
    "hooked activation": (lambda m: m.act.register_forward_hook(double_output), UNFUSED),
    "unsupported activation": (lambda m: setattr(m, "act", nn.Mish()), UNFUSED),
    "attribute": (lambda m: setattr(m, "limit", 0.1), UNFUSED),
    "supported activation": (lambda m: setattr(m, "act", nn.GELU("tanh")), FUSED),
    "hook on the module": (lambda m: m.register_forward_hook(double_output), FUSED),
    "bias removed": (lambda m: setattr(m.up_proj, "bias", None), FUSED),
    "frozen": (lambda m: m.gate_proj.requires_grad_(False), FUSED),
}


@pytest.mark.parametrize("patch_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize(("change", "ops"), CHANGES.values(), ids=CHANGES)
def test_change_to_a_child_takes_effect(change, ops, patch_first, original, x):
    module = patch_copy(original) if patch_first else copy.deepcopy(original)
    change(module)
    change(original)
    if not patch_first:
        sublayers.patch(module)
    assert_same_results(module, original, x, ops)


def test_global_hook_sees_every_child(original, x):
    module = patch_copy(original)
    with nn.modules.module.register_module_forward_hook(double_output):
        assert_same_results(module, original, x, UNFUSED)


def test_multiplication_that_broadcasts_is_unfused(original, x):
    original.up_proj = nn.Linear(16, 1, device=x.device)
    assert_same_results(patch_copy(original), original, x, UNFUSED)


class Tagged(torch.Tensor):
    pass


def test_tensor_subclasses_never_reach_an_op(original, x):
    module = patch_copy(original)
    with OpCounter() as counter:
        assert torch.equal(module(x.as_subclass(Tagged)), original(x))
        module.up_proj.weight = nn.Parameter(module.up_proj.weight.detach().as_subclass(Tagged))
        assert torch.equal(module(x), original(x))
    assert counter.counts == UNFUSED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_half_input", [False, True])
def test_autocast(dtype, is_half_input, device):
    # Float32 gradients get no atol for 16-bit rounding, and the maximum error of a short bias is noisy.
    original = LlamaLike(64, 256).to(device)
    x = make_input(2, 16, 64, device=device, dtype=dtype if is_half_input else torch.float32)
    assert_same_results(patch_copy(original), original, x, FUSED, autocast=dtype)


def test_dropout_follows_the_mode_of_its_child(original, x):
    original.drop.p = 0.25
    original.down_proj = nn.Linear(24, 24, bias=False, device=x.device)
    nn.init.eye_(original.down_proj.weight)
    module = patch_copy(original)
    x = make_input(200, 16, device=x.device)
    with OpCounter() as counter:
        dropped = module(x)
    assert counter.counts == {"glu_ffn": 1}
    keep_mask = dropped != 0
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.03)

    module.drop.eval()
    torch.testing.assert_close(dropped[keep_mask], module(x)[keep_mask] / 0.75)
    assert_same_results(module, original.eval(), x[:5], FUSED)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant, original, x):
    original.drop.p = 0.5
    gradients = []
    for call in (lambda m, x: m(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        module = patch_copy(original)
        torch.manual_seed(0)
        call(module, x.requires_grad_()).sum().backward()
        gradients.append([p.grad for p in module.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_compiles_to_one_graph_that_follows_later_changes(original, x):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "sublayers" in str(node.target)])
        return graph

    torch.compiler.reset()
    module = patch_copy(original)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for change in (lambda m: None, CHANGES["wrapper"][0], CHANGES["attribute"][0]):
        change(module)
        change(original)
        torch.testing.assert_close(
            run_forward_backward(module, x, lambda _, x: compiled(x)), run_forward_backward(original, x)
        )
    assert graphs == [["sublayers.glu_ffn.default"], ["sublayers.glu.default"], []]


@pytest.mark.parametrize("child_name", ["gate_proj", "down_proj", "act", "drop"])
def test_compiled_module_uses_a_forward_assigned_to_a_child_later(child_name, original, x):
    torch.compiler.reset()
    module = patch_copy(original)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    previous_output = compiled(x)
    for model in (module, original):
        child = model.get_submodule(child_name)
        child.forward = lambda x, child=child: 2 * type(child).forward(child, x)
    assert not torch.allclose(original(x), previous_output)
    torch.testing.assert_close(compiled(x), original(x))


def test_compiled_chunks_around_a_subclassed_or_hooked_child(original, x):
    original.up_proj.__class__ = type("CustomLinear", (nn.Linear,), {})
    module = patch_copy(original, chunk_tokens=8)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    actual = run_forward_backward(module, x, lambda _, x: compiled(x))
    torch.testing.assert_close(actual, run_forward_backward(original, x))
    module.down_proj.register_forward_hook(lambda *_: None)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="chunk_tokens=8 to a feed-forward, since down_proj has a hook"):
        torch.testing.assert_close(compiled(x), original(x))


def test_symbolic_tracing_sees_the_original(original, x):
    traced = torch.fx.symbolic_trace(nn.Sequential(patch_copy(original)))
    assert torch.equal(traced(x), original(x))


def test_import_and_patch_need_neither_transformers_nor_timm():
    script = (
        "import sys, sublayers, torch; sublayers.patch(torch.nn.Linear(1, 1));"
        "assert not {'transformers', 'timm'} & set(sys.modules)"
    )
    environment.assert_success(environment.run_python("-c", script))
