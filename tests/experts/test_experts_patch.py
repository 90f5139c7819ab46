"""`patch` and `experts_implementation="sublayers"` on transformers' mixtures of experts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

import sublayers
from environment import assert_success, run_python
from mixtures import (
    HIDDEN,
    MODEL_TYPES,
    NUM_EXPERTS,
    TOP_K,
    WIDTH,
    copy_to_float64,
    get_experts,
    make_input_ids,
    make_mixture,
    run_training_step,
)
from patching import (
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    randomize_parameters,
    with_backward_ops,
)
from stacks import assert_close
from sublayers._testing.comparator import check_accuracy
from sublayers._tools.bench.memory import measure_peak_bytes

transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")
pytest.importorskip("sublayers.transformers")

FUSED_OPS, MATMUL_OPS = with_backward_ops(glu_experts=1), with_backward_ops(expert_linear=2)


def get_expert_ops(counter):
    return {name: count for name, count in counter.counts.items() if "expert" in name}


def assert_same_step(model, original, ids, ops=FUSED_OPS, backend="torch", **options):
    with sublayers.use_backend(backend), OpCounter() as counter:
        actual = run_training_step(model, ids, **options)
    assert get_expert_ops(counter) == ops
    torch.testing.assert_close(actual, run_training_step(original, ids, **options), rtol=1e-4, atol=2e-6)
    return actual


def call_experts(module, x):
    """With a router whose weights are float32 and need a gradient."""
    scores = make_input(len(x), NUM_EXPERTS, device=x.device)
    index = scores.topk(TOP_K).indices
    weights = x[:, :TOP_K].to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
    return module(x, index, weights)


@pytest.fixture
def ids(device):
    return make_input_ids(device)


@pytest.fixture
def x(device):
    return make_input(9, WIDTH, device=device)


@pytest.fixture
def experts(device):
    return get_experts(make_mixture("mixtral")).to(device)


@pytest.mark.quick
@pytest.mark.parametrize("name", MODEL_TYPES)
def test_model_trains_as_the_original_with_the_routers_loss(name, ids):
    original = make_mixture(name, router_aux_loss_coef=0.5).to(ids.device)
    model = copy.deepcopy(original)
    assert not sublayers.patch(model).skipped
    model = pickle.loads(pickle.dumps(model))
    results = assert_same_step(model, original, ids, backend="triton", output_router_logits=True)
    if name != "llama4_text":  # which has no such loss
        assert results["loss"] > run_training_step(model, ids)["loss"] + 0.5


@pytest.mark.parametrize(
    ("name", "autocast"), [("mixtral", None), ("gpt_oss", None), ("mixtral", torch.bfloat16)], ids=str
)
def test_16_bits_are_as_accurate_as_the_original(name, autocast, x):
    model = make_mixture(name).to(x.device, torch.float32 if autocast else torch.bfloat16)
    model.config._experts_implementation = "eager"  # `grouped_mm` ignores autocast
    original, exact = get_experts(model), get_experts(copy_to_float64(model))
    x = x.to(model.dtype)
    module = patch_copy(original)
    assert_same_results(module, original, x, FUSED_OPS, call=call_experts, autocast=autocast, exact=exact)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize(("reentrant", "recompute"), [(False, False), (False, True), (True, False)])
def test_checkpointing(name, reentrant, recompute, ids):
    original = make_mixture(name).to(ids.device)
    model = patch_copy(original, recompute=recompute)
    for each in (model, original):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ops = FUSED_OPS | {"glu_experts": 2}
    assert_same_step(model, original, ids, ops, output_router_logits=not reentrant)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_recompute_saves_no_pre_activations(name, ids):
    def measure_saved(**options):
        model, shapes = make_mixture(name).to(ids.device), []
        sublayers.patch(model, **options)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
            model(input_ids=ids)
        return shapes.count((ids.numel() * TOP_K, 2 * HIDDEN))

    assert (measure_saved(), measure_saved(recompute=True), measure_saved(chunk_tokens=4)) == (1, 0, 0)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_one_graph_serves_other_lengths(name, device):
    torch.compiler.reset()
    original = get_experts(model := make_mixture(name).to(device))
    call = call_experts
    if name == "llama4_text":
        original, call = model.model.layers[0].feed_forward, lambda module, x: module(x)[0]
    module, graphs = patch_copy(original), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    module.compile(fullgraph=True, dynamic=True, backend=backend)
    for length in (9, 13):
        x = make_input(length, WIDTH, device=device)
        assert_close(call(module, x), call(original, x))
    (graph,) = graphs
    assert "sublayers.glu_experts" in graph.code


def test_generate(ids):
    original = make_mixture("qwen3_moe").to(ids.device).eval()
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with sublayers.use_backend("triton"), OpCounter() as counter:
        actual = patch_copy(original).generate(ids[:1], **options)
    assert counter.counts == {"glu_experts": 3}
    assert_close(actual.logits, original.generate(ids[:1], **options).logits)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_step_has_a_lower_peak(name, device):
    original, ids = make_mixture(name).to(device), make_input_ids(device, 16, 16)
    patched_result, original_result = (
        measure_peak_bytes(lambda m=m: run_training_step(m, ids), device)
        for m in (patch_copy(original), original)
    )
    assert patched_result < original_result


def count_saved_bytes(module, forward):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        forward()
    storages = {tensor.untyped_storage() for tensor in saved}
    storages -= {parameter.untyped_storage() for parameter in module.parameters()}
    return sum(storage.nbytes() for storage in storages)


def test_transformers_saves_over_four_times_as_much_at_qwen3s_sizes():
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    with torch.device("meta"):
        original = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).bfloat16()
        x = torch.empty(32768, 2048, dtype=torch.bfloat16, requires_grad=True)
        weights, index = x[:, :128].topk(8)

    def measure_saved(module):
        return count_saved_bytes(module, lambda: module(x, index, weights)) / 1e9

    original_result, patched_result = measure_saved(original), measure_saved(patch_copy(original))
    print(f"{original_result:.2f} GB, and patched {patched_result:.2f} GB")
    assert original_result / 4 > patched_result == pytest.approx(0.94, abs=0.005)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("count", [1, 8, 32, 256])
def test_autocast_saves_no_more_than_grouped_mm(experts, count, is_training, device):
    experts.config._experts_implementation = "grouped_mm"
    x = make_input(count, WIDTH, device=device).requires_grad_()

    def measure_saved(module):
        with torch.autocast(device.type, torch.bfloat16):
            return count_saved_bytes(module, lambda: call_experts(module, x))

    assert measure_saved(patch_copy(experts.requires_grad_(is_training))) < measure_saved(experts)


@pytest.mark.quick
def test_compiled_autocast_copies_no_weights_for_one_token(experts, x):
    experts.config._experts_implementation = "grouped_mm"
    module = torch.compile(patch_copy(experts), backend="eager", fullgraph=True)
    with torch.autocast(x.device.type, torch.bfloat16), sublayers.use_backend("torch"):
        actual = call_experts(module, x[:1])
    assert_close(actual, call_experts(experts, x[:1]))  # This tolerance requires float32 matmuls.


def test_inference_under_autocast_copies_no_weights(experts, x):
    module = patch_copy(experts).eval()
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16), sublayers.use_backend("triton"):
        with OpCounter() as counter:
            actual = call_experts(module, x)
        assert counter.counts == {"glu_experts": 1}
    assert_close(actual, call_experts(experts, x))  # This tolerance requires float32 matmuls.


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("routing_weight", "grad_value"), [(2**-8, 2**18), (2**20, 2**-20)], ids=["backward", "forward"]
)
def test_float16_autocast_applies_routing_weights_in_float32(routing_weight, grad_value, backend, experts, x):
    experts.config._experts_implementation = "eager"
    index = make_input(len(x), NUM_EXPERTS, device=x.device).topk(TOP_K).indices

    def compute_results(module):
        weights = torch.full(index.shape, float(routing_weight), device=x.device, requires_grad=True)
        with torch.autocast(x.device.type, torch.float16):
            output = module(x.requires_grad_(), index, weights)
        inputs = x, weights, *module.parameters()
        return output, *torch.autograd.grad(output, inputs, torch.full_like(output, grad_value))

    with sublayers.use_backend(backend), OpCounter() as counter:
        results = compute_results(patch_copy(experts))
    assert get_expert_ops(counter) == FUSED_OPS
    for actual, expected in zip(results, compute_results(experts), strict=True):
        assert expected.isfinite().all()
        assert (actual - expected).norm() < 4 * torch.finfo(torch.float16).eps * expected.norm()


def test_a_float32_input_is_cast_to_the_weights(experts, x):
    actual = call_experts(patch_copy(experts.bfloat16()), x)
    assert actual.dtype == torch.float32
    assert torch.equal(actual, actual.bfloat16().float())
    eager = call_experts(experts, x.bfloat16())
    experts.config._experts_implementation = "eager"
    check_accuracy("output", actual.bfloat16(), eager, call_experts(experts.double(), x.bfloat16().double()))


def apply_soft_capped_gate(self, preact):
    gate, up = preact.chunk(2, -1)
    return self.act_fn(gate) * up.tanh()


CHANGES = {
    "a gate on the instance": lambda module: vars(module).update(
        _apply_gate=apply_soft_capped_gate.__get__(module)
    ),
    "a hook on the activation": lambda module: module.act_fn.register_forward_hook(lambda *call: call[2] + 1),
    "another activation": lambda module: setattr(module, "act_fn", nn.PReLU().to(module.down_proj.device)),
}


@pytest.mark.quick
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_unsupported_gate_is_called_between_expert_matmuls(change, ids):
    original = make_mixture("mixtral").to(ids.device)
    model = patch_copy(original)
    for each in (model, original):
        change(get_experts(each))
    assert_same_step(model, original, ids, MATMUL_OPS)
    assert [*sublayers.patch(model).details.values()] == ["expert matmuls, around the original gate"]


@pytest.mark.parametrize(("constants", "ops"), [({"limit": 0.3}, FUSED_OPS), ({"alpha": 1.0}, MATMUL_OPS)])
def test_a_gates_constants_are_read_on_each_call(constants, ops, ids):
    original = make_mixture("gpt_oss").to(ids.device)
    model = patch_copy(original)
    for each in (model, original):
        vars(get_experts(each)).update(constants)
    assert_same_step(model, original, ids, ops)


def test_an_index_of_another_process_adds_nothing_around_an_unsupported_gate(x):
    module = patch_copy(get_experts(make_mixture("gpt_oss")).to(x.device))
    index = torch.tensor([[1, NUM_EXPERTS]] * len(x), device=x.device)
    weights, module.alpha = torch.full(index.shape, 0.5, device=x.device, requires_grad=True), 1.0
    output = module(x, index, weights)
    assert_close(output, module(x, index[:, :1], weights[:, :1]))
    assert not torch.autograd.grad(output.sum(), weights)[0][:, 1].any()


def test_a_kernel_that_the_user_has_chosen_stays(experts, x, monkeypatch):
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "custom", lambda module, x, *_: 2 * x)
    experts.config._experts_implementation = "custom"
    assert sublayers.patch(experts).details == {
        "": "nothing is fused while its experts implementation is 'custom'"
    }
    assert torch.equal(call_experts(experts, x), 2 * x)


def test_experts_that_compute_something_else_are_reported(experts):
    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    @moe.use_experts_implementation(experts_interface=moe.ExpertsInterface())
    class Quantised(nn.Module):
        def __init__(self, config):
            super().__init__()

    @moe.use_experts_implementation(is_concatenated=False)
    class Interleaved(nn.Module):
        def __init__(self, config):
            super().__init__()

    model = nn.ModuleList([cls(experts.config) for cls in (Doubled, Quantised, Interleaved)])
    assert sublayers.patch(model).skipped == {
        "0": "Doubled does not have the forward that transformers gives experts",
        "1": "its experts have functions of their own: for quantised ones, use load_quantized",
        "2": "its halves are not concatenated, but it has no `_apply_gate` of its own",
    }


@pytest.mark.quick
def test_from_pretrained_takes_the_sublayers_implementation(ids, tmp_path):
    original = make_mixture("qwen3_moe").to(ids.device).eval()
    original.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="sublayers")
    assert_same_step(model.to(ids.device), original, ids)
    model.set_experts_implementation("eager")
    assert_same_step(model, original, ids, ops={})


def copy_with_sublayers_implementation(experts):
    module = copy.deepcopy(experts)
    module.config._experts_implementation, experts.config._experts_implementation = "sublayers", "eager"
    return module


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore")
def test_the_sublayers_implementation_supports_tracing(experts, x):
    module = copy_with_sublayers_implementation(experts)
    weights, index = make_input(len(x), NUM_EXPERTS, device=x.device).topk(TOP_K)
    traced = torch.jit.trace(module, (x, index * 0, weights), check_trace=False)
    assert_close(traced(x, index, weights), experts(x, index, weights))


@pytest.mark.filterwarnings("ignore")
def test_the_sublayers_implementation_supports_forward_mode(experts, x):
    module = copy_with_sublayers_implementation(experts)
    weights, index = make_input(len(x), NUM_EXPERTS, device=x.device).topk(TOP_K)
    patched_result, original_result = (
        torch.func.jvp(lambda x, m=m: m(x, index, weights), (x,), (x,)) for m in (module, experts)
    )
    assert_close(patched_result, original_result)


def test_importing_the_package_imports_no_transformers():
    assert_success(run_python("-c", "import sys, sublayers; assert 'transformers' not in sys.modules"))


def test_the_module_loads_transformers_state_dict(experts, x):
    module = sublayers.nn.GLUExperts(NUM_EXPERTS, WIDTH, HIDDEN, device=x.device)
    module.load_state_dict(experts.state_dict())
    assert_close(call_experts(module, x), call_experts(experts, x))

    gate = {"activation": "quick_gelu", "limit": 7.0, "up_offset": 1.0, "interleaved": True}
    module = sublayers.nn.GLUExperts(
        NUM_EXPERTS, WIDTH, HIDDEN, bias=True, transposed=True, device=x.device, **gate
    )
    experts = randomize_parameters(get_experts(make_mixture("gpt_oss"))).to(x.device)
    module.load_state_dict(experts.state_dict())
    assert_close(call_experts(module, 5 * x), call_experts(experts, 5 * x))


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_multiplies_only_for_the_selected_experts(top_k, x):
    original = (
        make_mixture("llama4_text", num_experts_per_tok=top_k).model.layers[0].feed_forward.to(x.device)
    )

    class Flops(OpCounter):
        """`FlopCounterMode` hooks every module, and so would see the original."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if formula := flop_registry.get(op.overloadpacket):
                self.counts["flops"] += formula(*args, **kwargs or {}, out_val=result)
            return result

    def run(module):
        with Flops() as counter, torch.no_grad():
            return module(x), counter.counts["flops"]

    (actual, patched_result), (expected, original_result) = run(patch_copy(original)), run(original)
    assert_close(actual, expected)
    assert original_result - patched_result == (NUM_EXPERTS - top_k) * len(x) * 6 * WIDTH * HIDDEN


LLAMA4_CHANGES = {
    "dense scores": lambda block: block.router.register_forward_hook(lambda *c: (c[2][0] + 1, c[2][1])),
    "hooked experts": lambda block: block.experts.register_forward_hook(lambda *call: call[2] + 1),
    "hooked activation": lambda block: block.experts.act_fn.register_forward_hook(lambda *call: call[2] + 1),
    "unpatched experts": lambda block: sublayers.unpatch(block.experts),
}


@pytest.mark.parametrize("change", LLAMA4_CHANGES.values(), ids=LLAMA4_CHANGES)
def test_llama4_runs_the_original_when_hooked_or_unpatched(change, ids):
    original = make_mixture("llama4_text").to(ids.device)
    model = patch_copy(original)
    for each in (model, original):
        change(each.model.layers[0].feed_forward)
    assert_same_step(model, original, ids, ops={})


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_device_hooks_do_not_prevent_fusion(name, ids):
    hooks = pytest.importorskip("accelerate.hooks")
    original = make_mixture(name).to(ids.device)
    model = copy.deepcopy(original)
    hooks.attach_execution_device_hook(model, ids.device)
    sublayers.patch(model)
    assert_same_step(model, original, ids)
