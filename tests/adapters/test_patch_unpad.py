"""`patch(unpad=True)`: real tokens match the original, and padded positions are zero."""

import contextlib
import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from attention_models import MODELS, WIDTH
from dense_tensors import OpRecorder
from patching import CompiledOpCounter, LlamaLike, OpCounter, make_input, patch_copy, run_forward_backward
from sublayers._ops.rel_attention.validate_args import validate_varlen_args
from sublayers._testing.comparator import check_accuracy
from sublayers.adapters import restore_patched

pytestmark = pytest.mark.filterwarnings("error:unpad=True")

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
ARCHITECTURES = ("t5", "deberta-v3", "mpnet")
ATTENTION_CLASS_NAMES = ("T5Attention", "DisentangledSelfAttention", "MPNetSelfAttention")
parametrize_all_encoders = pytest.mark.parametrize(
    "name", [*ARCHITECTURES, "mt5", "umt5", "deberta-v1", "deberta-v2"]
)
parametrize_architectures = pytest.mark.parametrize("name", ARCHITECTURES)
# The first and the end index of each sample: right padding, left padding, empty, both sides and full.
SPANS = ((0, 5), (6, 13), (0, 0), (2, 3), (0, 13))


def build_encoder(name, device, **options):
    model = MODELS[name].build(device, **options)
    return model.encoder if name.endswith("t5") else model


def make_batch(device, spans=SPANS, length=13, dtype=torch.float32, width=WIDTH):
    positions, (starts, ends) = torch.arange(length), torch.tensor(spans).T[..., None]
    mask = ((starts <= positions) & (positions < ends)).to(device, torch.long)
    return make_input(len(spans), length, width, device=device, dtype=dtype), mask


def encode(mask, model, x):
    return model(inputs_embeds=x, attention_mask=mask)[0]


def encode_real_tokens(mask, model, x):
    return encode(mask, model, x) * mask[..., None]


class PackedCallRecorder(OpCounter):
    """Records the token count of each packed forward call of the attention op."""

    def __init__(self):
        super().__init__()
        self.token_counts = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.sublayers.rel_attention.default and args[0].ndim == 3:
            self.token_counts.append(args[0].shape[0])
        return super().__torch_dispatch__(op, types, args, kwargs)


def assert_unpadded(model, original, x, mask, tolerances=CLOSE):
    with PackedCallRecorder() as recorder:
        actual = run_forward_backward(model, x, functools.partial(encode, mask))
    assert recorder.token_counts[:2] == 2 * [mask.sum()]
    assert not actual["output"][mask == 0].any()
    expected = run_forward_backward(original, x, functools.partial(encode_real_tokens, mask))
    torch.testing.assert_close(actual, expected, **tolerances)


def assert_warns_once_and_stays_padded(model, original, call, match):
    with warnings.catch_warnings(record=True) as caught, PackedCallRecorder() as recorder:
        warnings.simplefilter("always")
        outputs = [call(model), call(model)]
    messages = [str(warning.message) for warning in caught if "unpad=True" in str(warning.message)]
    assert len(messages) == 1
    assert match in messages[0]
    assert not recorder.token_counts
    torch.testing.assert_close(outputs, 2 * [call(original)], **CLOSE)


@pytest.mark.quick
@parametrize_all_encoders
def test_real_tokens_match_the_original_and_padding_is_zero(name, device):
    original = build_encoder(name, device).double()
    assert_unpadded(patch_copy(original, unpad=True), original, *make_batch(device, dtype=torch.float64))


@parametrize_architectures
def test_a_batch_without_real_tokens(name, device):
    original = build_encoder(name, device)
    assert_unpadded(patch_copy(original, unpad=True), original, *make_batch(device, ((0, 0), (0, 0))))


@parametrize_architectures
def test_a_batch_without_padding_needs_no_warning(name, device):
    original, (x, mask) = build_encoder(name, device), make_batch(device, ((0, 13), (0, 13)))
    model = patch_copy(original, unpad=True)
    for each_mask in (mask, None):
        torch.testing.assert_close(encode(each_mask, model, x), encode(each_mask, original, x), **CLOSE)


@pytest.mark.parametrize("name", ["deberta-v3", pytest.param("t5", marks=pytest.mark.full)])
def test_on_the_kernels(name, device):
    original, batch = build_encoder(name, device), make_batch(device, SPANS[:3])
    with sublayers.use_backend("triton"):
        assert_unpadded(patch_copy(original, unpad=True), original, *batch, {"rtol": 1e-4, "atol": 1e-4})


@pytest.mark.quick
@pytest.mark.parametrize("return_dict", [True, False])
@parametrize_architectures
def test_hidden_states_from_token_ids(name, return_dict, device):
    original, mask = build_encoder(name, device), make_batch(device)[1]
    token_ids = torch.randint(2, 4, mask.shape, device=device)
    actual, expected = (
        model(token_ids, mask, output_hidden_states=True, return_dict=return_dict)
        for model in (patch_copy(original, unpad=True), original)
    )
    assert (type(actual), len(actual)) == (type(expected), len(expected))
    assert actual[-1][-1] is actual[0]
    torch.testing.assert_close(actual[-1], [state * mask[..., None] for state in expected[-1]], **CLOSE)


def test_t5_generates_the_same_logits(device):
    original = MODELS["t5"]._replace(cls="T5ForConditionalGeneration").build(device)
    (x, mask), options = (
        make_batch(device, SPANS[:2]),
        {"output_logits": True, "return_dict_in_generate": True},
    )
    with PackedCallRecorder() as recorder:
        actual, expected = (
            model.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=3, **options).logits
            for model in (patch_copy(original, unpad=True), original)
        )
    assert recorder.token_counts == [12, 12]
    torch.testing.assert_close(actual, expected, **CLOSE)


@parametrize_architectures
def test_accuracy_under_autocast(name, device):
    original, (x, mask) = build_encoder(name, device), make_batch(device, ((0, 100), (30, 100)), 100)
    call = functools.partial(encode_real_tokens, mask)
    with PackedCallRecorder() as recorder:
        actual = run_forward_backward(patch_copy(original, unpad=True), x, call, torch.bfloat16)
    assert recorder.token_counts == [170, 170]
    eager = run_forward_backward(original, x, call, torch.bfloat16)
    reference = run_forward_backward(copy.deepcopy(original).double(), x.double(), call)
    for key in ("output", "input"):
        check_accuracy(key, actual[key], eager[key], reference[key], reduction=16)


@pytest.mark.parametrize(
    ("name", "use_dora"), [*((name, False) for name in ARCHITECTURES), ("deberta-v3", True)]
)
def test_lora(name, use_dora, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    original = peft.inject_adapter_in_model(config, build_encoder(name, device).double())
    model = patch_copy(original, unpad=True)
    model.enable_input_require_grads()  # This hook is on the embedding, which stays padded.
    assert_unpadded(model, original, *make_batch(device, dtype=torch.float64))


@pytest.mark.parametrize(
    ("name", "scope", "reentrant"),
    [
        *((name, "model", reentrant) for name in ARCHITECTURES for reentrant in (False, True)),
        *(("t5", "layers", reentrant) for reentrant in (False, True)),
        ("deberta-v3", "layers", False),  # Its original fails in reentrant mode, and MPNet's has neither.
    ],
)
def test_checkpointing_with_dropout_changes_no_gradient(name, scope, reentrant, device):
    """A hook that is registered between the two passes must not change the replay."""
    options = (
        ["dropout_rate"] if name.endswith("t5") else ["hidden_dropout_prob", "attention_probs_dropout_prob"]
    )
    model = patch_copy(build_encoder(name, device, **dict.fromkeys(options, 0.2)).train(), unpad=True)
    mask, layer_norm = make_batch(device)[1], [m for m in model.modules() if "Norm" in type(m).__name__][1]

    def compute_gradient(call):
        x = make_batch(device)[0].requires_grad_()
        torch.manual_seed(0)
        with PackedCallRecorder() as recorder:
            loss = call(mask, model, x).sin().sum()
            with layer_norm.register_forward_hook(lambda *_: None):
                loss.backward()
        return x.grad, len(recorder.token_counts)

    expected, _ = compute_gradient(encode)
    if scope == "layers":
        for layer in (m for m in model.modules() if hasattr(type(m), "gradient_checkpointing")):
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=reentrant)
    call = encode if scope == "layers" else functools.partial(checkpoint, encode, use_reentrant=reentrant)
    actual, call_count = compute_gradient(call)
    assert call_count == 4
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "option"), [("t5", "dropout_rate"), ("mpnet", "attention_probs_dropout_prob")]
)
def test_attention_dropout_reaches_the_op_in_training(name, option, device, monkeypatch):
    def record_rate(*args, dropout_p, **options):
        rates.append(dropout_p)
        return sublayers.rel_attention_varlen(*args, dropout_p=dropout_p, **options)

    monkeypatch.setattr("sublayers.adapters.models.attention.common.rel_attention_varlen", record_rate)
    model, rates = patch_copy(build_encoder(name, device, **{option: 0.25}), unpad=True), []
    x, mask = make_batch(device)
    for training in (False, True):
        encode(mask, model.train(training), x)
    assert rates == [0, 0, 0.25, 0.25]


@parametrize_architectures
def test_a_call_synchronises_once(name, device, monkeypatch):
    def count_call(function):
        return lambda *args, **kwargs: calls.append(function.__name__) or function(*args, **kwargs)

    model, (x, mask), calls = patch_copy(build_encoder(name, device), unpad=True), make_batch(device), []
    encode(mask, model, x)
    # The PyTorch backend reads `cu_seqlens` on a CPU, so the op is replaced. `torch.tensor` copies to a GPU.
    monkeypatch.setattr(
        "sublayers.adapters.models.attention.common.rel_attention_varlen", lambda q, *_, **__: q
    )
    for owner, attribute in ((torch.Tensor, "tolist"), (torch.Tensor, "nonzero"), (torch, "tensor")):
        monkeypatch.setattr(owner, attribute, count_call(getattr(owner, attribute)))
    with OpRecorder(200) as recorder:
        encode(mask, model, x)
    assert (calls, recorder.num_syncs) == (["tolist"], 0)


def test_token_counts_within_a_power_of_two_share_one_problem(device, monkeypatch):
    """Kernels are selected, validated and timed once for each problem."""

    def record_problem(*args, **options):
        problems.append(validate_varlen_args(*args, **options).get_problem())
        return sublayers.rel_attention_varlen(*args, **options)

    monkeypatch.setattr("sublayers.adapters.models.attention.common.rel_attention_varlen", record_problem)
    model, problems = patch_copy(build_encoder("deberta-v3", device), unpad=True), []
    with sublayers.use_backend("torch"):
        for lengths in ((6, 6, 5), (13, 13, 6), (13, 3, 4)):
            x, mask = make_batch(device, [(0, length) for length in lengths])
            encode(mask, model, x)
    assert (len(problems), len(set(problems))) == (6, 1)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "deberta-v1"])
def test_flops_are_those_of_running_each_sample_alone(name, device):
    def count_flops(model, x, mask):
        with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(math_backend):
            encode(mask, model, x.requires_grad_()).sum().backward()
        return counter.get_total_flops()

    sizes = {"d_model": 192, "d_kv": 96, "d_ff": 768} if name == "t5" else {}
    original = build_encoder(name, device, **sizes or {"hidden_size": 192, "intermediate_size": 768})
    lengths, math_backend = (48, 3, 9, 20, 6), torch.nn.attention.SDPBackend.MATH
    x, mask = make_batch(device, [(0, length) for length in lengths], 64, width=192)
    alone = sum(
        count_flops(original, x[i : i + 1, :length].clone(), None) for i, length in enumerate(lengths)
    )
    assert count_flops(patch_copy(original, unpad=True), x, mask) < 1.15 * alone


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "fullgraph"),
    [
        ("mpnet", False),
        pytest.param("t5", True, marks=pytest.mark.full),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in (("t5", False), ("mpnet", True), ("deberta-v2", False), ("deberta-v3", True))
        ),
    ],
)
def test_a_new_token_count_compiles_nothing(name, fullgraph, device):
    original, counter = build_encoder(name, device), CompiledOpCounter()
    torch.compiler.reset()
    model = torch.compile(patch_copy(original, unpad=True), backend=counter, fullgraph=fullgraph)
    for index, spans in enumerate((SPANS[:3], SPANS[2:], 3 * SPANS[-1:])):
        x, mask = make_batch(device, spans)
        with torch.compiler.set_stance("fail_on_recompile") if index else contextlib.nullcontext():
            actual = run_forward_backward(model, x, functools.partial(encode, mask))
        expected = run_forward_backward(original, x, functools.partial(encode_real_tokens, mask))
        torch.testing.assert_close(list(actual.values()), list(expected.values()), rtol=1e-4, atol=1e-4)
    assert counter.counts["rel_attention"] == 6


@pytest.mark.full
@pytest.mark.compiles
@parametrize_architectures
def test_an_exported_program_supports_other_masks(name, device):
    class Encoder(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, mask):
            return encode(mask, self.model, x)

    original, (x, mask) = build_encoder(name, device), make_batch(device)
    program = torch.export.export(Encoder(patch_copy(original, unpad=True)), (x, mask))
    mask[0, 2] = 0  # A graph without breaks also skips a gap.
    torch.testing.assert_close(program.module()(x, mask), encode_real_tokens(mask, original, x), **CLOSE)


@pytest.mark.parametrize("reason", ["gap", "dense mask", "weights", "hook", "global hook", "unpatched layer"])
@parametrize_architectures
def test_a_call_that_cannot_be_packed_warns_once_and_stays_padded(name, reason, device):
    original, (x, mask), options = (
        build_encoder(name, device, attn_implementation="eager"),
        make_batch(device),
        {},
    )
    model, hooks = patch_copy(original, unpad=True), contextlib.ExitStack()
    linear = [module for module in model.modules() if type(module) is nn.Linear][-2]
    if reason == "gap":
        mask[0, 2], match = 0, "padding between two real tokens"
    elif reason == "dense mask":
        mask, match = mask[:, None, None].float(), "shape [batch, length]"
        if name == "deberta-v3":  # Its embeddings multiply by the mask, so only its encoder takes this one.
            model, original = model.encoder, original.encoder
    elif reason == "weights":
        options, match = {"output_attentions": True}, "attention weights"
    elif reason == "hook":
        hooks.enter_context(linear.register_forward_hook(lambda _, __, output: output.cumsum(1)))
        other = [module for module in original.modules() if type(module) is nn.Linear][-2]
        other.register_forward_hook(lambda _, __, output: output.cumsum(1))
        match = "(Linear) has a hook"
    elif reason == "global hook":
        hooks.enter_context(nn.modules.module.register_module_forward_hook(lambda *_: None))
        match = "all modules have a hook"
    else:
        sublayers.unpatch(next(m for m in model.modules() if type(m).__name__ in ATTENTION_CLASS_NAMES))
        match = "is not patched"

    def call(encoder):
        tokens = {"hidden_states" if type(encoder).__name__ == "DebertaV2Encoder" else "inputs_embeds": x}
        return encoder(**tokens, attention_mask=mask, **options)[0]

    with hooks:
        assert_warns_once_and_stays_padded(model, original, call, match)


class TokenMixer(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


@pytest.mark.parametrize(
    ("name", "path"), [("t5", "final_layer_norm"), ("mpnet", "encoder.layer.1.output.dropout")]
)
def test_an_unknown_module_receives_padded_tokens(name, path, device):
    original, (x, mask) = build_encoder(name, device), make_batch(device)
    original.set_submodule(path, nn.Sequential(TokenMixer()))
    model = copy.deepcopy(original)
    assert "not unpadded while its 0 (TokenMixer) may mix" in sublayers.patch(model, unpad=True).details[""]
    assert_warns_once_and_stays_padded(
        model, original, functools.partial(encode, mask, x=x), "may mix tokens"
    )


@pytest.mark.quick
def test_patch_warns_if_no_encoder_can_be_unpadded(device):
    with pytest.warns(UserWarning, match="unpad=True is not applied: LlamaLike has no encoder of DeBERTa"):
        sublayers.patch(LlamaLike(), unpad=True)
    with pytest.warns(UserWarning, match="patch skipped encoder, because it has no relative positions"):
        sublayers.patch(build_encoder("deberta-v3", device, relative_attention=False), unpad=True)
    with pytest.raises(TypeError, match="unpad"):
        sublayers.patch(LlamaLike(), unpad=1)


@pytest.mark.quick
def test_a_pickle_keeps_the_option_and_earlier_pickles_lack_it(device):
    original = build_encoder("mpnet", device)
    model = pickle.loads(pickle.dumps(patch_copy(original, unpad=True)))
    assert_unpadded(model, original, *make_batch(device))
    restored = restore_patched(LlamaLike, {"recompute": True, "chunk_tokens": None})
    assert restored._sublayers_patch.options.unpad is False
