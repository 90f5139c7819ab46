"""peft's `target_parameters` on patched experts: peft's gradients, without `W + BA`."""

import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves

import sublayers
from mixtures import HIDDEN, NUM_EXPERTS, WIDTH, get_experts, make_input_ids, make_mixture, run_training_step
from patching import CompiledOpCounter, OpCounter, make_input, run_forward_backward, with_backward_ops
from stacks import assert_close
from sublayers._testing.comparator import check_accuracy
from sublayers._tools.bench.memory import measure_peak_bytes
from sublayers.adapters._call_hooks import register_call_hook

peft = pytest.importorskip("peft")
pytest.importorskip("sublayers.transformers")

STACKS = ("gate_up_proj", "down_proj")
FUSED_OPS = with_backward_ops(glu_experts=1)


class WeightCounter(OpCounter):
    """Also counts the new tensors that have the size of a stacked weight."""

    weight_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        shapes = [sorted(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not op.is_view:
            self.weight_count += sum(
                shapes.count([NUM_EXPERTS, WIDTH, size]) for size in (HIDDEN, 2 * HIDDEN)
            )
        return result


@pytest.fixture
def ids(device):
    return make_input_ids(device)


def make_config(stacks=STACKS, **options):
    targets = [f"experts.{name}" for name in stacks]
    return peft.LoraConfig(
        **{"r": 2, "target_modules": [], **options}, target_parameters=targets, init_lora_weights=False
    )


def add_lora(model, *args, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, make_config(*args, **options))


def make_pair(name, device, *args, order="patch_first", **options):
    """The model under test, and the original with the same adapter."""
    model, original = (make_mixture(name).to(device) for _ in range(2))
    if order == "implementation":
        model.set_experts_implementation("sublayers")
    elif order == "patch_first":
        sublayers.patch(model)
    model = add_lora(model, *args, **options)
    if order == "peft_first":
        assert not sublayers.patch(model).skipped
    return model, add_lora(original, *args, **options)


def assert_same_step(model, original, ids, ops=FUSED_OPS, backend="torch", forms_weights=False):
    with sublayers.use_backend(backend), WeightCounter() as counter:
        actual = run_training_step(model, ids)
    assert {name: count for name, count in counter.counts.items() if "expert" in name} == ops
    assert (counter.weight_count > 0) == forms_weights
    torch.testing.assert_close(actual, run_training_step(original, ids), rtol=1e-4, atol=1e-5)
    return sum(bool(value.any()) for name, value in actual.items() if "lora_" in name)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *(
            (name, order)
            for name in ("qwen3_moe", "gpt_oss")
            for order in ("patch_first", "peft_first", "implementation")
        ),
        ("llama4_text", "patch_first"),
        ("llama4_text", "peft_first"),
    ],
)
def test_both_weights_train_in_either_order(name, order, ids):
    model, original = make_pair(name, ids.device, order=order)
    assert (
        assert_same_step(model, original, ids, backend="triton" if order == "patch_first" else "torch") == 4
    )
    assert model.state_dict().keys() == original.state_dict().keys()


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("stack", STACKS)
def test_one_weight(name, stack, ids):
    assert assert_same_step(*make_pair(name, ids.device, [stack]), ids) == 2


def test_an_adapter_on_a_bias_runs_as_in_peft(ids):
    assert assert_same_step(*make_pair("gpt_oss", ids.device, [*STACKS, "gate_up_proj_bias"]), ids) == 6


def test_each_weight_has_its_own_rank_and_scaling(ids):
    options = {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 1}}
    assert assert_same_step(*make_pair("gpt_oss", ids.device, **options), ids) == 4


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_adapters_are_switched_combined_disabled_and_merged(name, ids):
    pair = make_pair(name, ids.device)
    for model in pair:
        torch.manual_seed(1)
        model.add_adapter("second", make_config(r=3, lora_alpha=2))
        model.add_adapter("attention", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model.enable_input_require_grads()
    for names, gradient_count in ((["second"], 4), (["attention"], 2), (["default", "second"], 8)):
        for model in pair:
            model.base_model.set_adapter(names)
        assert assert_same_step(*pair, ids) == gradient_count
    for model in pair:
        model.set_adapter("second")
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert assert_same_step(*pair, ids) == 0
    for method, gradient_count in (("merge_adapter", 0), ("unmerge_adapter", 4)):
        for model in pair:
            getattr(model, method)()
        assert assert_same_step(*pair, ids) == gradient_count
    assert_same_step(*(model.merge_and_unload() for model in pair), ids)


@pytest.mark.parametrize(
    ("name", "order", "reentrant"),
    [
        ("qwen3_moe", "patch_first", True),
        ("gpt_oss", "implementation", False),
        ("llama4_text", "peft_first", False),
    ],
)
def test_checkpointing(name, order, reentrant, ids):
    pair = make_pair(name, ids.device, order=order)
    for model in pair:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        model.train()
    assert assert_same_step(*pair, ids, FUSED_OPS | {"glu_experts": 2}) == 4


@pytest.mark.parametrize("order", ["patch_first", "implementation"])
def test_a_replay_passes_the_factors_after_unpatch(order, ids):
    def compute_gradients(model, change):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        change(model)
        return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    model, original = make_pair("qwen3_moe", ids.device, order=order)
    assert_close(compute_gradients(model, sublayers.unpatch), compute_gradients(original, id))


def test_an_unsupported_gate_keeps_the_rank_sized_products(ids):
    pair = make_pair("gpt_oss", ids.device)
    for model in pair:
        get_experts(model).get_base_layer().alpha = 1.0
    assert assert_same_step(*pair, ids, with_backward_ops(expert_linear=2)) == 4


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_hooks_between_the_wrappers_run(name, ids):
    pair = make_pair(name, ids.device)
    for model in pair:
        pytest.importorskip("accelerate.hooks").attach_execution_device_hook(model, ids.device)
        if name == "mixtral":
            for layer in (get_experts(model).base_layer, get_experts(model).get_base_layer()):
                layer.register_forward_hook(lambda module, args, output: 2 * output)
    assert assert_same_step(*pair, ids) == 4


def choose_other_kernel(experts, monkeypatch):
    moe = pytest.importorskip("transformers.integrations.moe")
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "custom", moe.batched_mm_experts_forward)
    experts.config._experts_implementation = "custom"


def drop_keywords_on_the_instance(experts, monkeypatch):
    forward = experts.forward
    experts.forward = lambda *args, **kwargs: forward(*args)


def drop_keywords_on_the_class(experts, monkeypatch):
    cls = type(experts).__bases__[-1]
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: forward(*args))


@pytest.mark.parametrize(
    ("change", "ops"),
    [
        (choose_other_kernel, {}),
        (drop_keywords_on_the_instance, FUSED_OPS),
        (drop_keywords_on_the_class, {}),
        (lambda experts, _: sublayers.unpatch(experts), {}),
    ],
)
def test_the_adapter_still_applies_where_the_factors_cannot_be_passed(change, ops, ids, monkeypatch):
    model, original = make_pair("qwen3_moe", ids.device)
    change(get_experts(model).get_base_layer(), monkeypatch)
    assert assert_same_step(model, original, ids, ops, forms_weights=True) == 4


def test_copies_stay_fused_and_other_models_keep_pefts_class(ids):
    model, original = make_pair("qwen3_moe", ids.device)
    assert type(get_experts(original)) is peft.tuners.lora.ParamWrapper
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(each, original, ids)
    sublayers.unpatch(model)
    assert type(get_experts(model)) is peft.tuners.lora.ParamWrapper


def test_inference_without_kernels_forms_no_weight(ids):
    model, original = make_pair("qwen3_moe", ids.device)
    with torch.no_grad():
        with WeightCounter() as counter:
            actual = model.eval()(input_ids=ids).logits
        assert_close(actual, original(input_ids=ids).logits)
    assert counter.weight_count == 0


def call_experts(module, x):
    return module(x, x[:, -NUM_EXPERTS:].topk(2).indices, x[:, :2].sigmoid())


def test_the_peak_is_near_that_of_frozen_experts(device):
    model = make_mixture("qwen3_moe", hidden_size=256, moe_intermediate_size=96, num_experts=32).to(device)
    x = make_input(512, 256, device=device)
    weights, index = x[:, :32].softmax(-1).topk(2)

    def measure_peak():
        experts = get_experts(model)
        return measure_peak_bytes(
            lambda: run_forward_backward(experts, x, lambda m, x: m(x, index, weights)), device
        )

    sublayers.patch(model.requires_grad_(False))
    frozen_bytes = measure_peak()
    add_lora(model, r=8)
    lora_bytes = measure_peak()
    sublayers.unpatch(model)
    assert lora_bytes < min(1.6 * frozen_bytes, measure_peak() / 2)


def test_compare_runs_the_same_path(ids):
    model, original = make_pair("qwen3_moe", ids.device)
    outcomes = []
    with register_call_hook(model, lambda module, outcome: outcomes.append(outcome)):
        assert_same_step(model, original, ids)
    assert sorted(outcomes) == [*["LoRA inside the fused experts"] * 2, "fused experts"]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_bfloat16_is_as_accurate_as_peft(autocast, device):
    def build(dtype):
        model = make_mixture("gpt_oss", experts_implementation="eager").to(device, torch.bfloat16)
        return get_experts(add_lora(model)).to(dtype) if dtype else get_experts(add_lora(model))

    module, x = build(None), make_input(9, WIDTH, device=device, dtype=torch.bfloat16)
    eager = run_forward_backward(module, x, call_experts, autocast)
    exact = run_forward_backward(build(torch.float64), x.double(), call_experts)
    sublayers.patch(module)
    with sublayers.use_backend("triton"), OpCounter() as counter:
        actual = run_forward_backward(module, x, call_experts, autocast)
    assert counter.counts == FUSED_OPS
    for name, value in eager.items():
        assert actual[name].dtype == value.dtype
        check_accuracy(name, actual[name].bfloat16(), value.bfloat16(), exact[name])


@pytest.mark.parametrize("order", ["patch_first", "implementation"])
def test_one_graph_has_the_adapters(order, device):
    module, original = map(get_experts, make_pair("gpt_oss", device, order=order))
    x, counter = make_input(9, WIDTH, device=device), CompiledOpCounter()
    torch.compiler.reset()
    compiled = torch.compile(call_experts, backend=counter, fullgraph=True)
    assert_close(run_forward_backward(module, x, compiled), run_forward_backward(original, x, call_experts))
    assert counter.counts == {"glu_experts": 1}
