"""`precision="fp8"` in `patch` and `GLUFeedForward`: it is applied, or one warning gives the reason."""

import copy
import functools
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sublayers
from adapted import ALL_PROJECTIONS, Packed, add_lora, cast_base_layers
from environment import DEVICE, run_two_ranks
from fp8_support import (
    EMULATION_RTOL,
    EXACT_RTOL,
    assert_relative_errors,
    count_products,
    get_row_counts,
    requires_fp8,
)
from patching import LlamaLike, make_input, patch_copy, randomize_parameters, run_forward_backward
from sublayers._ops.fp8 import precision as fp8
from sublayers.nn import GEGLU, GLUExperts, GLUFeedForward

WIDTH, HIDDEN = 64, 96
X = make_input(2, 20, WIDTH, device=DEVICE, dtype=torch.bfloat16)
pytestmark = [pytest.mark.filterwarnings("error:.*precision"), requires_fp8]


def make_dense():
    return LlamaLike(WIDTH, HIDDEN).to(DEVICE, torch.bfloat16)


def make_lora(module=None, targets=ALL_PROJECTIONS, **options):
    module = add_lora(module or LlamaLike(WIDTH, HIDDEN), targets, r=16, lora_alpha=16, **options)
    return cast_base_layers(module, torch.bfloat16)


def make_stack(depth=3):
    blocks = [nn.Sequential(nn.Identity(), make_dense()) for _ in range(depth)]
    return nn.ModuleDict({"layers": nn.Sequential(*blocks)})


FACTORIES = {  # with the FP8 products of forward plus backward
    "dense": (make_dense, 5),
    "packed": (lambda: Packed(WIDTH, HIDDEN).to(DEVICE, torch.bfloat16), 4),
    "lora": (make_lora, 5),
    "lora on up alone": (lambda: make_lora(targets=["up_proj"]), 5),
    "lora with trained biases": (lambda: make_lora(bias="all"), 5),
    "packed lora": (lambda: make_lora(Packed(WIDTH, HIDDEN), ["gate_up_proj", "down_proj"]), 4),
}
DENSE_AND_LORA = pytest.mark.parametrize("make", [make_dense, make_lora], ids=["dense", "lora"])


@pytest.fixture
def small_size_rule(monkeypatch):
    """With it "auto" selects FP8 from 16 tokens on."""
    for name in ("MIN_TOKENS", "MIN_SIZE", "MIN_NARROW_TOKENS"):
        monkeypatch.setattr(fp8, name, 16)


def run_counted(module, x=X, backend="torch", **options):
    with sublayers.use_backend(backend), count_products() as spy:
        return run_forward_backward(module, x, **options), get_row_counts(spy)


def run_in_float32(module, x):
    return run_forward_backward(copy.deepcopy(module).float(), x.float())


@pytest.mark.quick
@pytest.mark.parametrize("name", FACTORIES)
def test_results_are_within_the_tolerance_of_fp8(name):
    make, product_count = FACTORIES[name]
    original = make()
    module = patch_copy(original, precision="fp8")
    actual, products = run_counted(module)
    assert products == product_count * [40]
    assert_relative_errors(actual, run_in_float32(original, X), EXACT_RTOL)
    torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert run_counted(patch_copy(original))[1] == []


@DENSE_AND_LORA
def test_triton_kernels_match_the_emulation(make):
    module = patch_copy(make(), precision="fp8")
    actual, products = run_counted(module, backend="triton")
    assert products
    assert_relative_errors(actual, run_counted(module)[0], EMULATION_RTOL)


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize(
    ("options", "row_counts"), [({"recompute": True}, {40}), ({"chunk_tokens": 16}, {16, 8})], ids=str
)
def test_recomputation_stays_in_fp8(name, options, row_counts):
    original = FACTORIES[name][0]()
    expected, unchunked = run_counted(patch_copy(original, precision="fp8"))
    actual, products = run_counted(patch_copy(original, precision="fp8", **options))
    assert {*products} == row_counts
    assert sum(products) == sum(unchunked) + 40 * (1 if "packed" in name else 2)
    assert_relative_errors(actual, expected, EMULATION_RTOL)


@DENSE_AND_LORA
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_replays_fp8_outside_the_forced_backend(make, use_reentrant):
    module = patch_copy(make(), precision="fp8")
    gradients = []
    for run in (module, functools.partial(checkpoint, module, use_reentrant=use_reentrant)):
        x = X.clone().requires_grad_()
        module.zero_grad()
        with count_products() as spy:
            with sublayers.use_backend("torch"):
                y = run(x)
            y.backward(X)
        gradients.append([x.grad, *(p.grad for p in module.parameters())])
    assert spy.call_count == (8 if use_reentrant else 7)  # The other replay skips the down projection.
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"chunk_tokens": 16}], ids=str)
def test_lora_dropout_has_the_masks_of_16_bits(options):
    original = make_lora(lora_dropout=0.5)
    expected, _ = run_counted(patch_copy(original, **options))
    actual, products = run_counted(patch_copy(original, precision="fp8", **options))
    assert products
    assert_relative_errors(actual, expected, EXACT_RTOL)
    with pytest.raises(AssertionError):
        assert_relative_errors(actual, run_in_float32(original.eval(), X), EXACT_RTOL)


@DENSE_AND_LORA
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_applies_fp8_to_float32_weights(make, dtype):
    original = make().float()
    actual, products = run_counted(patch_copy(original, precision="fp8"), X.float(), autocast=dtype)
    assert len(products) == 5
    assert (actual["output"].dtype, actual["input"].dtype) == (dtype, torch.float32)
    assert_relative_errors(actual, run_in_float32(original, X), EXACT_RTOL)


@DENSE_AND_LORA
@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(o, marks=pytest.mark.full) for o in ({"recompute": True}, {"chunk_tokens": 20}))],
    ids=str,
)
def test_compiled_graphs_run_fp8(make, options):
    """Dynamo cannot trace a spy, so the results show the precision."""
    module = patch_copy(make(), precision="fp8", **options)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with sublayers.use_backend("torch"):
        actual = run_forward_backward(module, X, lambda _, x: compiled(x))
    assert_relative_errors(actual, run_counted(module)[0], EMULATION_RTOL)
    with pytest.raises(AssertionError):
        assert_relative_errors(actual, run_in_float32(make(), X), EMULATION_RTOL)


@DENSE_AND_LORA
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_auto_applies_the_size_rule_to_each_call(make, is_compiled, small_size_rule):
    module = patch_copy(make(), precision="fp8")
    torch.compiler.reset()
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if is_compiled else module
    for num_tokens, product_count in ((20, 3), (15, 0), (16, 3), (2, 0)):
        with torch.no_grad(), count_products() as spy:
            run(X[0, :num_tokens])
        assert spy.call_count == product_count


@pytest.mark.parametrize("name", ["dense", "lora", "lora with trained biases"])
def test_the_size_rule_counts_the_tokens_of_a_whole_chunk(name, small_size_rule):
    make = FACTORIES[name][0]
    large, small = (patch_copy(make(), precision="fp8", chunk_tokens=size) for size in (16, 15))
    assert {*run_counted(large, backend="auto")[1]} == {16, 8}
    with pytest.warns(UserWarning, match="chunk_tokens=15 is too few"):
        assert run_counted(small, backend="auto")[1] == []


@pytest.mark.full
def test_compiled_chunks_that_are_below_the_size_rule_stay_in_fp8(small_size_rule):
    module = patch_copy(make_lora(bias="all"), precision="fp8", chunk_tokens=16)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert {*run_counted(module, X[0], "auto", call=lambda _, x: compiled(x))[1]} == {10}


def test_merging_and_unmerging_change_the_quantised_weights():
    module = patch_copy(make_lora(), precision="fp8")
    expected = {"output": run_in_float32(make_lora(), X)["output"]}
    for method in ("merge", "unmerge"):
        run_counted(module)
        for name in ALL_PROJECTIONS:
            getattr(module.get_submodule(name), method)()
        actual, products = run_counted(module)
        assert len(products) == 5
        assert_relative_errors({"output": actual["output"]}, expected, EXACT_RTOL)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_and_fsdp2_get_the_gradients_of_one_process(tmp_path):
    for printed in run_two_ranks("fp8_processes.py", tmp_path):
        assert "8 checks passed" in printed


def test_a_language_model_keeps_its_loss_and_the_direction_of_its_gradient():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 4, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=2, initializer_range=0.1, **sizes)
    original = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16)
    tokens = torch.randint(64, (2, 32), device=DEVICE)
    (actual, products), (expected, _) = (
        run_counted(model, tokens, call=lambda model, tokens: model(tokens, labels=tokens).loss)
        for model in (patch_copy(original, precision="fp8"), original)
    )
    assert len(products) == 4 * 5
    assert 0 < abs(actual.pop("output") - expected.pop("output")) <= 0.06
    gradients = [torch.cat([g.flatten().float() for g in results.values()]) for results in (actual, expected)]
    assert torch.cosine_similarity(*gradients, dim=0) >= 0.96


class Normed(LlamaLike):
    def __init__(self):
        super().__init__(WIDTH, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)

    def forward(self, x):
        return self.down_proj(self.norm(self.act(self.gate_proj(x)) * self.up_proj(x)))


class CustomLinear(nn.Linear):
    pass


def add_hook(module, path):
    module.get_submodule(path).register_forward_hook(lambda *_: None)
    return module


def subclass_down(module):
    module.down_proj.__class__ = CustomLinear
    return module


def make_quantized_lora():
    quantization, module = pytest.importorskip("torchao.quantization"), make_lora()
    quantization.quantize_(
        module, quantization.Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer")
    )
    return module


def make_unequal_dropout():
    module = make_lora(lora_dropout=0.5).eval()
    module.up_proj.lora_dropout.train()
    return module


FALLBACKS = {
    "hooked projection": (lambda: add_hook(make_dense(), "up_proj"), "has a hook"),
    "hooked base layer": (lambda: add_hook(make_lora(), "up_proj.base_layer"), "has a hook"),
    "hooked activation": (lambda: add_hook(make_dense(), "act"), "act is hooked"),
    "subclass": (lambda: subclass_down(make_dense()), "CustomLinear, and not an nn.Linear"),
    "quantised base": (make_quantized_lora, "quantised or sharded weight"),
    "dora": (lambda: make_lora(use_dora=True), "is a peft.tuners.lora.layer.Linear"),
    "unequal dropout": (make_unequal_dropout, "dropout rates of its adapters differ"),
    "norm": (lambda: Normed().to(DEVICE, torch.bfloat16), "not lie directly between"),
    "lora and norm": (lambda: make_lora(Normed()), "not lie directly between"),
    "float32": (lambda: make_dense().float(), "got torch.float32"),
    "float32 lora": (lambda: make_lora().float(), "got torch.float32"),
    "indivisible size": (lambda: make_lora(LlamaLike(WIDTH, 100)), "multiple of 16, got 100"),
}


@pytest.mark.parametrize("name", FALLBACKS)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fallback_warns_once_and_a_forced_backend_raises(name, recompute, small_size_rule):
    make, reason = FALLBACKS[name]
    original = make()
    x = X.float() if "float32" in name else X
    module = patch_copy(original, precision="fp8", recompute=recompute)
    with warnings.catch_warnings(record=True, action="always") as caught:
        (actual, products), _ = (run_counted(module, x, "auto") for _ in range(2))
        expected, _ = run_counted(patch_copy(original, recompute=recompute), x, "auto")
    (message,) = (str(each.message) for each in caught if "precision" in str(each.message))
    assert reason in message
    assert products == []
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=reason):
        run_counted(module, x)


def test_a_fallback_warns_without_a_graph_break():
    module = patch_copy(subclass_down(make_dense()), precision="fp8")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="CustomLinear, and not an nn.Linear"):
        torch.compile(module, backend="eager", fullgraph=True)(X)


@pytest.mark.quick
@pytest.mark.parametrize("names", [["layers.2"], ("2.1",), {"layers.2.1"}], ids=str)
def test_excluded_layers_are_patched_without_fp8(names):
    model = make_stack()
    report = sublayers.patch(model, precision="fp8", precision_exclude=names)
    assert ["FP8" in detail for detail in report.details.values()] == [True, True, False]
    for copied in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [len(run_counted(block)[1]) for block in copied.layers] == [5, 5, 0]
    sublayers.patch(model)
    assert run_counted(model.layers)[1] == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int8"}, ValueError, "precision must be None or 'fp8', got 'int8'"),
        ({"precision": True}, TypeError, "precision must be None or 'fp8', got True"),
        ({"precision_exclude": ["layers.3"]}, ValueError, "last components, got 'layers.3'"),
        ({"precision_exclude": ["ayers.2"]}, ValueError, "last components, got 'ayers.2'"),
        ({"precision_exclude": "layers.2"}, TypeError, "list of module names, got 'layers.2'"),
        ({"precision_exclude": [2]}, TypeError, r"list of module names, got \[2\]"),
        ({"precision_exclude": ["layers.2"], "precision": None}, ValueError, 'needs precision="fp8"'),
    ],
)
def test_bad_options_leave_the_model_unchanged(options, error, message):
    model = make_stack()
    with pytest.raises(error, match=message):
        sublayers.patch(model, **{"precision": "fp8"} | options)
    assert {type(block[1]) for block in model.layers} == {LlamaLike}


def make_skipped():
    module = make_dense()
    module.act = nn.Tanh()
    return module


@pytest.mark.parametrize(
    ("make", "names", "message"),
    [
        (lambda: nn.Linear(16, 16), [], "Linear has no gated feed-forward"),
        (lambda: nn.Sequential(make_dense(), GLUExperts(2, 16, 16)), [], "to 1: stacked experts have no FP8"),
        (lambda: nn.Sequential(GEGLU(16, 16), GEGLU(16, 16)), [], "0 and 1 more: GLUFeedForward takes"),
        (make_skipped, [], "to the model: patch skipped it, because its activation, Tanh"),
        (lambda: nn.Sequential(GEGLU(16, 16, precision="fp8")), ["0"], "no effect on '0'"),
        (make_stack, ["down_proj"], "no effect on 'down_proj'"),
    ],
)
def test_patch_warns_where_it_cannot_apply_the_option(make, names, message):
    with pytest.warns(UserWarning, match=message) as caught:
        sublayers.patch(make(), precision="fp8", precision_exclude=names)
    assert len(caught) == 1


@pytest.mark.quick
@pytest.mark.parametrize("has_lora", [False, True])
def test_module_runs_fp8_with_every_gate_option(has_lora):
    options = {"activation": "gelu_tanh", "bias": True, "limit": 5.0, "up_offset": 1.0, "gate_scale": 1.25}
    modules = [
        randomize_parameters(GLUFeedForward(WIDTH, HIDDEN, out_features=32, precision=precision, **options))
        for precision in ("fp8", None)
    ]
    module, original = (make_lora(m) if has_lora else m.to(DEVICE, torch.bfloat16) for m in modules)
    actual, products = run_counted(module)
    assert len(products) == 5
    assert_relative_errors(actual, run_in_float32(original, X), EXACT_RTOL)
    assert ("precision='fp8'" in repr(module), "precision" in repr(original)) == (True, False)


def test_module_runs_fp8_in_inference_and_warns_of_fallbacks(small_size_rule):
    module = GEGLU(WIDTH, HIDDEN, precision="fp8", device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad(), count_products() as spy:
        module(X)
        with pytest.warns(UserWarning, match="forward-mode AD"), torch.autograd.forward_ad.dual_level():
            module(X)
        with pytest.warns(UserWarning, match="a projection has a hook"):
            add_hook(module, "down_proj")(X)
    assert spy.call_count == 3
    with pytest.raises(ValueError, match="precision must be None or 'fp8', got 'fp4'"):
        GEGLU(WIDTH, HIDDEN, precision="fp4")


@pytest.mark.parametrize("has_lora", [False, True])
def test_module_checks_an_assigned_precision_and_replays_that_of_forward(has_lora, small_size_rule):
    module = GEGLU(WIDTH, HIDDEN)
    module = make_lora(module) if has_lora else module.to(DEVICE, torch.bfloat16)
    y = checkpoint(module, X, use_reentrant=False)
    module.precision = "fp8"
    with count_products() as spy:
        y.backward(X)
    assert not spy.called
    module.precision = "bf16"
    with pytest.raises(ValueError, match="precision must be None or 'fp8', got 'bf16'"):
        module(X)


def test_compare_shows_the_precision_of_each_layer(small_size_rule):
    model = make_stack(4)
    add_hook(model, "layers.2.1.up_proj")

    def step(model):
        first, second, *others = model.layers
        return others[1](others[0](second(first(X)[0, :5])))

    with pytest.warns(UserWarning, match="has a hook"):
        result = sublayers.compare(model, step, runs=1, precision="fp8", precision_exclude=["layers.3"])
    routes = [route.split(" | ")[0] for route in result.routes.values()]
    assert routes[0].endswith("; ran in FP8 at 40 tokens x 64 x 96")
    assert routes[1].endswith("; no FP8, since 5 tokens x 64 x 96 is below the size rule")
    assert routes[2].endswith("; no FP8, since a projection has a hook, which FP8 would bypass")
    assert "FP8" not in routes[3]
