"""Properties of every patched model with relative attention."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from attention_models import MODELS, make_inputs, make_ragged_mask
from dense_tensors import OpRecorder
from patching import OpCounter, assert_compiled_ops, patch_copy, run_forward_backward
from sublayers._testing.comparator import check_accuracy

parametrize_all_models = pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}  # Some originals compute norms or scales in float32.


@pytest.fixture(autouse=True)
def _fuse_short_inputs(monkeypatch):
    """Short inputs are tested in test_patch_xlnet.py and *_caches.py (T5)."""
    monkeypatch.setattr("sublayers.adapters.models.attention.common._MAX_SHORT_QUERIES", 0)
    monkeypatch.setattr("sublayers.adapters.models.attention.common._MAX_SHORT_SCORES", 0)
    monkeypatch.setattr("sublayers.adapters.models.attention.common._MAX_SHORT_SCORES_CPU", 0)
    monkeypatch.setattr("sublayers.adapters.models.attention.xlnet._MAX_DENSE_KEYS", 0)


def parametrize_models(*names):
    return pytest.mark.parametrize("case", [MODELS[name] for name in names], ids=names)


parametrize_architectures = parametrize_models(
    "t5", "deberta-v3", "mpnet", "xlnet", "wavlm", "w2v-bert", "nemotron"
)


def is_layer(module):
    return type(module).__name__.endswith(("Layer", "Block"))


def count_op_calls(function, backend="torch"):
    """The result, and the number of op calls. Forcing a backend fuses even these short inputs."""
    with sublayers.use_backend(backend), OpCounter() as counter:
        result = function()
    return result, counter.counts["rel_attention"]


def assert_matches_original(case, original, x, num_calls=None):
    original, x = original.double(), x.double()
    model = patch_copy(original)
    actual, count = count_op_calls(lambda: run_forward_backward(model, x, case.call))
    assert count == (case.num_calls if num_calls is None else num_calls)
    torch.testing.assert_close(actual, run_forward_backward(original, x, case.call), **CLOSE)


@pytest.mark.quick
@parametrize_all_models
def test_outputs_and_gradients_on_a_ragged_batch(case, device):
    assert_matches_original(case, case.build(device), make_inputs(device))


@parametrize_models("t5", "deberta-v3", "xlnet", "wavlm", "w2v-bert")
def test_on_the_kernels(case, device):
    original, x = case.build(device), make_inputs(device)
    actual, count = count_op_calls(lambda: run_forward_backward(patch_copy(original), x, case.call), "triton")
    assert count == case.num_calls
    torch.testing.assert_close(actual, run_forward_backward(original, x, case.call), rtol=1e-4, atol=1e-4)


@parametrize_models("t5", "w2v-bert")
def test_the_eager_implementation(case, device):
    assert_matches_original(case, case.build(device, attn_implementation="eager"), make_inputs(device))


def assert_output_matches_original(case, original, x):
    """Outputs only: on a fully masked row, the originals give gradients to scores that have no effect."""
    actual, count = count_op_calls(lambda: case.call(patch_copy(original), x))
    assert count == case.num_calls
    torch.testing.assert_close(actual, case.call(original, x), **CLOSE)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@parametrize_models("t5")
def test_a_decoder_whose_start_token_is_masked(case, implementation, device):
    def run(model, x):
        masks = {"attention_mask": make_ragged_mask(x), "decoder_attention_mask": make_ragged_mask(x).flip(1)}
        return model(inputs_embeds=x, decoder_inputs_embeds=x.flip(1), use_cache=False, **masks)

    original = case.build(device, attn_implementation=implementation)
    assert_output_matches_original(case._replace(run=run), original, make_inputs(device))


@parametrize_models("seamless-v2")
def test_a_chunk_that_is_all_padding(case, device):
    assert_output_matches_original(
        case, case.build(device, speech_encoder_left_chunk_num=0), make_inputs(device)
    )


@parametrize_models("deberta-v3", "mpnet", "xlnet")
def test_a_replay_ignores_hooks_registered_after_forward(case, device):
    original = case.build(device).double().train()
    model, x = patch_copy(original), make_inputs(device).double().requires_grad_()
    apply_activation_checkpointing(model, check_fn=is_layer)
    loss = case.call(model, x).sin().sum()
    with FlopCounterMode(display=False):
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(case.call(original, x).sin().sum(), x)[0], **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("counts_forward", [False, True])
@parametrize_architectures
def test_a_flop_counter_around_one_pass_changes_no_checkpointed_gradient(
    case, counts_forward, reentrant, device
):
    model, gradients = patch_copy(case.build(device).double().train()), []
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.2
    for call in (case.call, functools.partial(checkpoint, case.call, use_reentrant=reentrant)):
        x = make_inputs(device).double().requires_grad_()
        torch.manual_seed(0)
        with FlopCounterMode(display=False) if counts_forward else contextlib.nullcontext():
            loss = call(model, x).sin().sum()
        with contextlib.nullcontext() if counts_forward else FlopCounterMode(display=False):
            loss.backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("scope", ["wrapper", "global"])
@parametrize_models("t5")
def test_a_pre_hook_outside_the_layer_gets_dense_masks(case, scope, device):
    model = patch_copy(case.build(device))
    apply_activation_checkpointing(model, check_fn=is_layer)
    register = model.encoder.block[0].register_forward_pre_hook
    with (register if scope == "wrapper" else register_module_forward_pre_hook)(lambda *_: None):
        assert count_op_calls(lambda: case.call(model, make_inputs(device)))[1] == (
            2 if scope == "wrapper" else 0
        )


@parametrize_models("mpnet")
def test_distances_beyond_the_last_bucket(case, device):
    assert_matches_original(case, case.build(device), make_inputs(device, 140))


@pytest.mark.parametrize(
    "options",
    [
        {"pos_att_type": ["c2p"]},
        {"pos_att_type": ["p2c"], "share_att_key": False},
        {"position_buckets": 7},
        {"position_buckets": 4, "max_relative_positions": 30},
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [1, 40])
@parametrize_models("deberta-v3")
def test_deberta_options(case, options, length, device):
    assert_matches_original(case, case.build(device, **options), make_inputs(device, length))


# These pass their layers a differentiable tensor by keyword, so the originals fail under reentrant mode too.
NOT_REENTRANT = ("deberta-v3", "wavlm", "wavlm-large")


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [(name, False) for name in MODELS] + [(name, True) for name in MODELS if name not in NOT_REENTRANT],
)
def test_gradients_under_checkpointing(name, reentrant, device):
    """Backward runs outside `use_backend`, and must replay the same calls."""
    case = MODELS[name]
    original = case.build(device).double().train()
    model = patch_copy(original)
    layers = [module for module in model.modules() if hasattr(type(module), "gradient_checkpointing")]
    for layer in layers:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=reentrant)
    checkpointed_call = functools.partial(
        checkpoint, case.call, use_reentrant=reentrant
    )  # For the other models.

    def compute_gradients(module, call):
        x = make_inputs(device).double().requires_grad_()
        count_op_calls(lambda: call(module, x))[0].sin().sum().backward()
        return {name: p.grad for name, p in [("x", x), *module.named_parameters()] if p.grad is not None}

    with OpCounter() as counter:
        actual = compute_gradients(model, case.call if layers else checkpointed_call)
    assert counter.counts["rel_attention"] == 2 * case.num_calls
    torch.testing.assert_close(actual, compute_gradients(original, case.call), **CLOSE)


@parametrize_all_models
def test_accuracy_under_autocast(case, device):
    original, x = case.build(device), make_inputs(device, 100)  # The maximum of a few errors is noisy.
    model = patch_copy(original)
    actual, count = count_op_calls(lambda: run_forward_backward(model, x, case.call, torch.bfloat16))
    assert count == case.num_calls
    if case.model_type == "deberta":  # The original raises under autocast, so it is cast instead.
        eager = run_forward_backward(copy.deepcopy(original).bfloat16(), x.bfloat16(), case.call)
        eager = {name: tensor.float() for name, tensor in eager.items()}
    else:
        eager = run_forward_backward(original, x, case.call, torch.bfloat16)
    reference = run_forward_backward(copy.deepcopy(original).double(), x.double(), case.call)
    for name in ("output", "input"):
        check_accuracy(name, actual[name], eager[name], reference[name], reduction=16)


def record_ops(case, model, x):
    with OpRecorder(x.shape[1]) as recorder:
        case.call(model, x).sum().backward()
    return recorder


@parametrize_all_models
def test_no_tensor_is_quadratic_in_the_length(case, device):
    original, x = case.build(device), make_inputs(device, 200).requires_grad_()
    assert not record_ops(case, patch_copy(original), x).dense
    assert record_ops(case, original, x).dense or case.model_type == "granite_speech"


@parametrize_all_models
def test_no_layer_synchronises_to_read_a_mask(case, device):
    model, x = patch_copy(case.build(device, **get_eager_options(case))), make_inputs(device, 200)
    case.call(model, x)  # Granite Speech reads its buffer once.
    with OpRecorder(200) as recorder:
        case.call(model, x)
    # XLNet reads its segments and its padding.
    assert recorder.num_syncs <= (2 if case.model_type == "xlnet" else 0)


def get_eager_options(case):
    """The eager implementation's masks are additive, so a layer would have to inspect their values."""
    return (
        {}
        if case.model_type in ("seamless_m4t_v2", "nemotron_asr_streaming")
        else {"attn_implementation": "eager"}
    )


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("t5", "dropout_rate"),
        ("deberta-v3", "attention_probs_dropout_prob"),
        ("mpnet", "attention_probs_dropout_prob"),
        ("wavlm", "attention_dropout"),
        ("w2v-bert", "attention_dropout"),
    ],
)
def test_attention_dropout_reaches_the_op_in_training(name, option, device, monkeypatch):
    from sublayers.adapters.models.attention import common

    def rel_attention(*args, dropout_p, **options):
        rates.append(dropout_p)
        return sublayers.rel_attention(*args, dropout_p=dropout_p, **options)

    case, rates = MODELS[name], []
    monkeypatch.setattr(common, "rel_attention", rel_attention)
    model = patch_copy(case.build(device, **{option: 0.25}))
    for training in (False, True):
        rates.clear()
        count_op_calls(lambda: case.call(model.train(training), make_inputs(device)))  # noqa: B023
        assert set(rates) == {0.25 if training else 0.0}


@parametrize_models("deberta-v3")
def test_deberta_drops_the_same_rows_of_its_table(case, device):
    assert_matches_original(case, case.build(device, hidden_dropout_prob=0.3).train(), make_inputs(device))


@parametrize_models("t5", "deberta-v3", "mpnet", "xlnet", "nemotron")
def test_hidden_states_are_fused_and_weights_come_from_the_original(case, device):
    original, x = case.build(device, **get_eager_options(case)), make_inputs(device)
    model = patch_copy(original)
    for option, num_calls in [("output_hidden_states", case.num_calls), ("output_attentions", 0)]:
        output, count = count_op_calls(functools.partial(case.run, model, x, **{option: True}))
        assert count == num_calls
        expected = case.run(original, x, **{option: True})
        assert len(expected) > 1
        torch.testing.assert_close(dict(output), dict(expected), **CLOSE)


def find_last_attention(model):
    names = ("SelfAttention", "RelativeAttention", "Attention")
    report = sublayers.patch(model)
    return [m for m in map(model.get_submodule, report.patched) if type(m).__name__.endswith(names)][-1]


def assert_no_mask_spec(module, args, kwargs):
    assert not any(isinstance(value, tuple) for value in (*args, *kwargs.values()))


@pytest.mark.parametrize("change", ["pre-hook", "unpatched", "forward"])
@parametrize_architectures
def test_encoder_builds_dense_masks_if_one_layer_needs_them(case, change, device):
    original, x = case.build(device), make_inputs(device)
    model = copy.deepcopy(original)
    attention = find_last_attention(model)
    if change == "pre-hook":
        attention.register_forward_pre_hook(assert_no_mask_spec, with_kwargs=True)
    elif change == "unpatched":
        sublayers.unpatch(attention)
    else:
        attention.forward = functools.partial(type(attention).__mro__[2].forward, attention)
    torch.testing.assert_close(
        count_op_calls(lambda: case.call(model, x))[0], case.call(original, x), **CLOSE
    )


@parametrize_architectures
def test_a_pickle_under_accelerates_hooks_and_checkpoint_wrappers_stays_fused(case, device):
    hooks = pytest.importorskip("accelerate.hooks")

    original, x = case.build(device), make_inputs(device, 200)
    model = patch_copy(original)
    # WavLM has a parametrisation, which PyTorch does not pickle.
    model = copy.deepcopy(model) if case.model_type == "wavlm" else pickle.loads(pickle.dumps(model))
    apply_activation_checkpointing(model, check_fn=is_layer)
    for module in filter(is_layer, model.modules()):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(x.device))
    with OpRecorder(200) as recorder:
        output = case.call(model, x)
    assert not recorder.dense
    torch.testing.assert_close(output, case.call(original, x), rtol=1e-4, atol=1e-4)


@parametrize_models("t5", "w2v-bert")
def test_a_replaced_mask_builder_is_called(case, device, monkeypatch):
    original, x = case.build(device), make_inputs(device)
    model, before = patch_copy(original), case.call(original, x)
    module_name = f"transformers.models.{case.model_type}.modeling_{case.model_type}"
    monkeypatch.setattr(f"{module_name}.create_bidirectional_mask", lambda **_: None)
    assert not torch.allclose(case.call(original, x), before, atol=1e-3)
    torch.testing.assert_close(
        count_op_calls(lambda: case.call(model, x))[0], case.call(original, x), **CLOSE
    )
    assert any("create_bidirectional_mask" in reason for reason in sublayers.patch(model).skipped.values())


@pytest.mark.parametrize(
    "case",
    [
        # These three share their adapters with T5 and DeBERTa-v2.
        pytest.param(case, id=name, marks=[pytest.mark.full] * (name in ("mt5", "umt5", "deberta-v3")))
        for name, case in MODELS.items()
    ],
)
def test_compiles_to_one_graph(case, device):
    original, x, expected_counts = case.build(device), make_inputs(device), {"rel_attention": case.num_calls}
    if case.model_type.endswith("t5"):
        expected_counts["glu_ffn"] = 4
    elif case.model_type == "xlnet":  # Segments require reading `token_type_ids`, which a graph cannot do.
        case = case._replace(run=MODELS["mpnet"].run)
    elif (
        case.model_type == "granite_speech"
    ):  # The same for `attention_dists`. Its original is linear in memory.
        expected_counts = {}
    case.call(original, x)  # Dynamo cannot fill Nemotron's cached properties.
    assert_compiled_ops(original, functools.partial(case.call, x=x), expected_counts, **CLOSE)


class TextEncoder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x, mask):
        return self.encoder(inputs_embeds=x, attention_mask=mask)[0]


@parametrize_models("t5", "deberta-v3", "xlnet")
def test_an_exported_program_supports_other_lengths(case, device):
    original, x, longer = case.build(device), make_inputs(device), make_inputs(device, 50)
    original, axes = (
        TextEncoder(original.encoder if case.model_type == "t5" else original),
        {1: torch.export.Dim.DYNAMIC},
    )
    program = torch.export.export(patch_copy(original), (x, make_ragged_mask(x)), dynamic_shapes=(axes, axes))
    assert str(program.graph).count("sublayers.rel_attention") == 2
    torch.testing.assert_close(
        program.module()(longer, make_ragged_mask(longer)),
        original(longer, make_ragged_mask(longer)),
        **CLOSE,
    )


@parametrize_models("granite")
def test_granite_falls_back_on_non_toeplitz_indices(case, device):
    original, x = case.build(device), make_inputs(device)
    model = patch_copy(original)
    assert count_op_calls(lambda: case.call(model, x))[1] == 2
    for encoder in (original, model):
        encoder.attention_dists[2, 3] = 0
    output, count = count_op_calls(lambda: case.call(model, x))
    assert count == 0
    assert torch.equal(output, case.call(original, x))
