"""A patched feed-forward compared with peft's, in each state that peft's layers can have."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sublayers
from adapted import ALL_PROJECTIONS, WITH_LORA, Packed, add_lora, cast_base_layers, peft
from environment import DEVICE
from patching import (
    FUSED,
    GATE_ALONE,
    LlamaLike,
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    run_forward_backward,
)

X = make_input(2, 5, 16, device=DEVICE)


def get_layers(module):
    return [getattr(module, name) for name in ALL_PROJECTIONS]


SUPPORTED = {
    "all": add_lora,
    "gate": lambda: add_lora(targets=ALL_PROJECTIONS[:1]),
    "up and down": lambda: add_lora(targets=ALL_PROJECTIONS[1:]),
    "down": lambda: add_lora(targets=ALL_PROJECTIONS[2:]),
    "packed": lambda: add_lora(Packed(), ("gate_up_proj", "down_proj")),
    "packed, down": lambda: add_lora(Packed(), ("down_proj",)),
    "ranks to 256": lambda: add_lora(rank_pattern={"gate_proj": 256, "up_proj": 1}),
    "rank-stabilised": lambda: add_lora(use_rslora=True, alpha_pattern={"down_proj": 1}),
    "trained biases": lambda: add_lora(bias="all"),
    "dropout in eval mode": lambda: add_lora(lora_dropout=0.5).eval(),
}


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("make", SUPPORTED.values(), ids=SUPPORTED)
def test_adapters_are_fused(make, backend):
    original = make()
    assert sublayers.patch(copy.deepcopy(original)).details == {"": "silu gate with LoRA"}
    assert_same_results(patch_copy(original), original, X, WITH_LORA, backend=backend)


@pytest.mark.parametrize(
    ("base", "autocast"),
    [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
    ids=str,
)
def test_float32_adapters(base, autocast):
    original = cast_base_layers(add_lora(), base)
    assert_same_results(patch_copy(original), original, X.to(base), WITH_LORA, autocast=autocast)


def test_swiglu_module_supports_lora():
    original, swiglu = add_lora(), add_lora(sublayers.nn.SwiGLU(16, 24, bias=True))
    swiglu.load_state_dict(original.state_dict())
    assert_same_results(swiglu, original, X, WITH_LORA)


def test_adapters_with_a_norm_and_a_cast():
    transformers = pytest.importorskip("transformers")
    bitnet = transformers.models.bitnet.modeling_bitnet.BitNetMLP
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    original = add_lora(bitnet(transformers.BitNetConfig(**sizes)))
    assert_same_results(patch_copy(original), original, X, WITH_LORA)

    config = transformers.T5Config(d_model=16, d_ff=24, feed_forward_proj="gated-gelu", dropout_rate=0.0)
    t5 = transformers.models.t5.modeling_t5.T5DenseGatedActDense(config)
    original = cast_base_layers(add_lora(t5, ("wi_0", "wi_1", "wo")), torch.bfloat16)
    assert_same_results(patch_copy(original), original, X.bfloat16(), WITH_LORA)
    original.wo.float()
    actual, expected = (
        run_forward_backward(module, X.bfloat16()) for module in (patch_copy(original), original)
    )
    assert actual["output"].dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=2**-5, atol=2**-5)


def test_state_is_read_on_each_call():
    original = add_lora(add_lora(), name="other", r=2)
    module = patch_copy(original)

    def check_after(change, ops):
        for layer in (*get_layers(module), *get_layers(original)):
            change(layer)
        assert_same_results(module, original, X, ops)

    check_after(lambda layer: layer.set_adapter("default"), WITH_LORA)
    check_after(lambda layer: layer.set_adapter("other"), WITH_LORA)
    check_after(lambda layer: layer.scale_layer(3.0), WITH_LORA)
    check_after(lambda layer: layer.set_adapter(["default", "other"]), GATE_ALONE)
    check_after(lambda layer: layer.set_adapter([]), FUSED)
    check_after(lambda layer: layer.set_adapter("other"), WITH_LORA)
    check_after(lambda layer: layer.enable_adapters(False), FUSED)
    check_after(lambda layer: layer.enable_adapters(True), WITH_LORA)
    check_after(lambda layer: layer.merge(), FUSED)
    check_after(lambda layer: layer.enable_adapters(False), GATE_ALONE)  # This call undoes the merge.
    assert not module.gate_proj.merged


def make_hooked(path):
    def make():
        module = add_lora(targets=ALL_PROJECTIONS[:1])
        module.get_submodule(path).register_forward_hook(lambda _, args, output: 2 * output)
        return module

    return make


UNSUPPORTED = {
    "dora": lambda: add_lora(use_dora=True),
    "bias of the adapter": lambda: add_lora(lora_bias=True),
    "hooked layer": make_hooked("gate_proj"),
    "hooked a": make_hooked("gate_proj.lora_A.default"),
    "hooked b": make_hooked("gate_proj.lora_B.default"),
    "hooked dropout": make_hooked("gate_proj.lora_dropout.default"),
}


@pytest.mark.parametrize("make", UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_unsupported_adapters_fall_back(make):
    original = make()
    assert_same_results(patch_copy(original), original, X, GATE_ALONE)


def test_hooked_base_is_called_and_the_adapter_fused():
    original = make_hooked("gate_proj.base_layer")()
    assert_same_results(patch_copy(original), original, X, WITH_LORA)


def test_unequal_dropout_rates_use_pefts_masks():
    original = add_lora(lora_dropout=0.5)
    original.up_proj.lora_dropout.default.p = 0.25
    torch.testing.assert_close(
        run_forward_backward(patch_copy(original), X), run_forward_backward(original, X)
    )


def test_each_sample_with_its_own_adapter():
    def make_config(rank):
        return peft.LoraConfig(r=rank, target_modules=list(ALL_PROJECTIONS), init_lora_weights=False)

    original = peft.get_peft_model(nn.Sequential(LlamaLike()), make_config(2))
    original.add_adapter("other", make_config(3))
    original.to(DEVICE).eval()
    with sublayers.use_backend("triton"):
        outputs = [m(X, adapter_names=["other", "__base__"]) for m in (patch_copy(original), original)]
    torch.testing.assert_close(*outputs)


def test_dropout_has_pefts_mean_and_std():
    original = add_lora(lora_dropout=0.3)
    x = X[0, :1].expand(20_000, 16)
    torch.manual_seed(0)
    actual, expected = (module(x).detach() for module in (patch_copy(original), original))
    std = expected.std(0)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * std * (2 / len(x)) ** 0.5).all()
    torch.testing.assert_close(actual.std(0), std, rtol=0.05, atol=0)


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"chunk_tokens": 3}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_replays_the_masks(reentrant, options):
    module, gradients = add_lora(lora_dropout=0.5), []
    sublayers.patch(module, **options)
    for call in (module, functools.partial(checkpoint, module, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        module.zero_grad()
        call(x).square().sum().backward()
        gradients.append([x.grad, *(p.grad for p in module.parameters() if p.requires_grad)])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 3}], ids=str)
def test_gradient_with_dropout_is_that_of_the_output(options):
    module = add_lora(lora_dropout=0.5).double()
    module.drop.p = 0.25
    sublayers.patch(module, **options)
    x = X[0].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and module(x), x, fast_mode=True)


@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 4}], ids=str)
def test_compiles_to_one_graph(options):
    original = add_lora()
    module = patch_copy(original, **options)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.profiler.profile() as profiler:
        actual = run_forward_backward(module, X, lambda _, x: compiled(x))
    assert {"sublayers::lora_gate", "sublayers::lora_gate_backward"} <= {
        event.name for event in profiler.events()
    }
    torch.testing.assert_close(actual, run_forward_backward(original, X))


REPLAYS = pytest.mark.parametrize("options", [{"recompute": True}, {"chunk_tokens": 4}], ids=str)


@REPLAYS
def test_replay_takes_the_weights_of_a_functional_call(options):
    original = add_lora()
    frozen = {name: 2 * weight for name, weight in original.named_parameters() if not weight.requires_grad}

    def compute_gradients(module):
        x = X.clone().requires_grad_()
        output = torch.func.functional_call(module, frozen, (x,))
        return torch.autograd.grad(output.sum(), [x, *(p for p in module.parameters() if p.requires_grad)])

    torch.testing.assert_close(
        compute_gradients(patch_copy(original, **options)), compute_gradients(original)
    )


@REPLAYS
def test_replay_is_correct_after_a_change_of_adapter(options):
    def compute_gradient(module):
        x = X.clone().requires_grad_()
        output = module(x)
        for layer in get_layers(module):
            layer.enable_adapters(False)
        return torch.autograd.grad(output.sum(), x)

    original = add_lora()
    torch.testing.assert_close(compute_gradient(patch_copy(original, **options)), compute_gradient(original))


@REPLAYS
def test_replay_raises_for_a_base_modified_in_place(options):
    module = patch_copy(add_lora(), **options)
    output = module(X)
    module.up_proj.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="weight of a Linear was modified in place"):
        output.sum().backward()


@REPLAYS
@pytest.mark.parametrize("safe_merge", [False, True])
def test_replay_raises_for_an_adapter_merged_after_forward(safe_merge, options):
    module = patch_copy(add_lora(), **options)
    output = module(X)
    module.up_proj.merge(safe_merge)
    with pytest.raises(RuntimeError, match=r"merged adapters .* from \[\] to \['default'\] after forward"):
        output.sum().backward()


@REPLAYS
def test_replay_is_correct_after_a_merge_that_is_undone(options):
    original, x = add_lora(), X.clone().requires_grad_()
    module = patch_copy(original, **options)
    outputs = module(x), original(x)
    module.up_proj.merge()
    module.up_proj.unmerge()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


@REPLAYS
def test_replay_in_a_checkpoint_releases_streamed_weights(options):
    original = add_lora()
    module = patch_copy(original, **options)
    output = checkpoint(module, x := X.clone().requires_grad_(), use_reentrant=False)
    base = module.up_proj.base_layer
    weight_reference = weakref.ref(base.weight)
    base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
    assert weight_reference() is None
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (output, original(x))))


class CountingLinear(nn.Linear):
    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


@REPLAYS
def test_replayed_base_may_update_its_buffers(options):
    original, x = add_lora(), X.clone().requires_grad_()
    base = original.up_proj.base_layer
    base.__class__, base.calls = CountingLinear, nn.Buffer(torch.zeros(()))
    outputs = patch_copy(original, **options)(x), original(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


def test_exported_program_names_no_private_op():
    original = add_lora()
    program = torch.export.export(patch_copy(original), (X,))
    assert "lora_gate" not in str(program.graph)
    torch.testing.assert_close(program.module()(X), original(X))


def make_bitsandbytes(bits):
    bnb = pytest.importorskip("bitsandbytes")
    module = LlamaLike(64, 128)
    for name, linear in zip(ALL_PROJECTIONS, get_layers(module), strict=True):
        sizes = linear.in_features, linear.out_features
        if bits == 4:
            layer = bnb.nn.Linear4bit(*sizes, compute_dtype=torch.bfloat16, quant_type="nf4")
        else:
            layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
        layer.load_state_dict(linear.state_dict())
        setattr(module, name, layer.to(DEVICE))
    setattr(module, f"is_loaded_in_{bits}bit", True)
    return add_lora(module)


def make_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    module = add_lora(LlamaLike(64, 128))
    config = quantization.Int8WeightOnlyConfig()
    quantization.quantize_(module, config, lambda _, name: name.endswith("base_layer"))
    return module


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 4}], ids=str)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "make",
    [lambda: make_bitsandbytes(4), lambda: make_bitsandbytes(8), make_torchao],
    ids=["4 bits", "8 bits", "torchao"],
)
def test_quantised_bases(make, autocast, options):
    module, x = make(), make_input(2, 5, 64, device=DEVICE)
    expected = run_forward_backward(module, x, autocast=autocast)
    sublayers.patch(module, **options)
    with sublayers.use_backend("triton"), OpCounter() as counter:
        actual = run_forward_backward(module, x, autocast=autocast)
    # Under autocast torchao returns float32, which the op would downcast.
    is_fused = not (make is make_torchao and autocast)
    assert counter.counts["lora_gate_backward"] == is_fused * (3 if options else 1)
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        # These bases round their inputs, to 8 bits at worst.
        assert value.dtype == expected[name].dtype
        assert (value - expected[name]).float().norm() < 2**-5 * expected[name].float().norm(), name


def test_sft_trainer_gives_the_unpatched_losses(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = ["<end>", *"abcdefg"]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), eos_token="<end>", pad_token="<end>"
    )
    rows = [torch.randint(1, 8, (3 + row,), generator=torch.manual_seed(row)).tolist() for row in range(8)]

    def compute_losses(**options):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 8}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
        model = transformers.LlamaForCausalLM(config)
        if options:
            sublayers.patch(model, **options)
        arguments = trl.SFTConfig(
            str(tmp_path),
            **{"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.05, "bf16": False},
            **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
            use_cpu=DEVICE.type == "cpu",
        )
        trainer = trl.SFTTrainer(
            model,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=4, target_modules=list(ALL_PROJECTIONS), task_type="CAUSAL_LM"),
        )
        with sublayers.use_backend("triton"), OpCounter() as counter:
            trainer.train()
        assert bool(counter.counts["lora_gate_backward"]) == bool(options)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = compute_losses()
    assert len(expected) == 4
    for options in ({"recompute": False}, {"chunk_tokens": 12}):
        assert compute_losses(**options) == pytest.approx(expected, rel=1e-4)
