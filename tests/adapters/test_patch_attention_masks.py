"""Dense masks stay fused, Switch Transformers is patched, and the report names unsupported attention."""

import functools

import pytest
import torch

import sublayers
from attention_models import MODELS, WIDTH, ModelCase, make_inputs, make_ragged_mask, transformers
from patching import OpCounter, patch_copy, run_forward_backward

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
_SWITCH = MODELS["t5"].options | {"num_decoder_layers": 2, "num_experts": 2, "expert_capacity": 4}
_SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "router_jitter_noise": 0.0}
del _SWITCH["feed_forward_proj"]
SWITCH = ModelCase(
    "switch_transformers", "SwitchTransformersModel", "SwitchTransformersConfig", _SWITCH, MODELS["t5"].run, 4
)


def make_block_mask(device, length=13, padded_count=0):
    """`[2, L, L]`: each sample is several texts, which do not attend to each other."""
    positions = torch.arange(length, device=device)
    text_ids, is_real = torch.stack((positions // 5, positions // 7)), positions < length - padded_count
    return (text_ids[:, :, None] == text_ids[:, None]) & is_real & is_real[:, None]


def convert_mask(mask, kind):
    """`kind` is "bool", or the value that masks a score."""
    return mask if kind == "bool" else torch.where(mask, 0.0, kind)


def encode(name, mask, model, x):
    if name.startswith("deberta"):  # As GLiNER calls it.
        return model.encoder(x, mask)[0]
    return (model.encoder if name.endswith("t5") else model)(inputs_embeds=x, attention_mask=mask)[0]


def assert_matches_original(original, x, call, num_calls):
    with sublayers.use_backend("torch"), OpCounter() as counter:
        actual = run_forward_backward(patch_copy(original), x, call)
    assert counter.counts["rel_attention"] == num_calls
    torch.testing.assert_close(actual, run_forward_backward(original, x, call), rtol=1e-4, atol=1e-4)


MINIMUM = torch.finfo(torch.float32).min
DENSE_CASES = [
    ("deberta-v1", "eager", "bool"),
    ("deberta-v3", "eager", "bool"),
    ("mpnet", "eager", MINIMUM),
    ("t5", "eager", MINIMUM),
    ("t5", "sdpa", MINIMUM),
    ("t5", "sdpa", "bool"),
    ("umt5", "eager", MINIMUM),
]


@pytest.mark.quick
@pytest.mark.parametrize(("name", "implementation", "kind"), [*DENSE_CASES, ("mpnet", "eager", -torch.inf)])
def test_a_block_diagonal_mask_is_fused(name, implementation, kind, device):
    original = MODELS[name].build(device, attn_implementation=implementation)
    call = functools.partial(encode, name, convert_mask(make_block_mask(device)[:, None], kind))
    assert_matches_original(original, make_inputs(device), call, 2)


@pytest.mark.parametrize(("name", "implementation", "kind"), DENSE_CASES)
def test_fully_masked_rows_of_a_dense_mask_match_the_original(name, implementation, kind, device):
    original, x = MODELS[name].build(device, attn_implementation=implementation), make_inputs(device)
    mask = convert_mask(make_block_mask(device, padded_count=4)[:, None], kind)
    with sublayers.use_backend("torch"), OpCounter() as counter:
        actual = encode(name, mask, patch_copy(original), x)
    assert counter.counts["rel_attention"] == 2
    torch.testing.assert_close(actual, encode(name, mask, original, x), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_deberta_takes_a_3d_mask_of_any_dtype_and_saves_no_scores(dtype, device):
    def count_saved_bytes(model):
        def record(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            output = call(model, x)
        assert output.requires_grad
        return sum(storages.values())

    original, x = MODELS["deberta-v3"].build(device), make_inputs(device, 300)
    call = functools.partial(encode, "deberta-v3", make_block_mask(device, 300).to(dtype))
    assert_matches_original(original, x, call, 2)
    scores_bytes = 2 * 2 * 300**2 * 4  # of one layer
    assert count_saved_bytes(patch_copy(original)) < scores_bytes < count_saved_bytes(original)


@pytest.mark.parametrize(("name", "kind"), [("mpnet", "bool"), ("mpnet", -2.0), ("t5", "bool"), ("t5", -2.0)])
def test_a_mask_that_acts_as_a_bias_runs_the_original(name, kind, device):
    """The eager implementation adds a boolean mask to the scores."""
    call = functools.partial(encode, name, convert_mask(make_block_mask(device)[:, None], kind))
    assert_matches_original(
        MODELS[name].build(device, attn_implementation="eager"), make_inputs(device), call, 0
    )


def test_wavlm_rejects_a_dense_mask_as_the_original_does(device):
    original = MODELS["wavlm"].build(device)
    for model in (original, patch_copy(original)):
        with pytest.raises(RuntimeError, match="repeat"):
            model(make_inputs(device), make_block_mask(device))


def test_t5_decoder_takes_noncausal_and_cross_attention_masks(device):
    def call(model, x):
        masks = {"attention_mask": mask, "encoder_attention_mask": mask[..., 2:].flip(0)}
        return model(inputs_embeds=x, encoder_hidden_states=x[:, 2:].flip(1), use_cache=False, **masks)[0]

    mask = make_block_mask(device)[:, None]
    assert_matches_original(MODELS["t5"].build(device).decoder, make_inputs(device), call, 4)


@pytest.mark.parametrize("max_positions", [5, 40])
@pytest.mark.parametrize("terms", [["c2p"], ["p2c"], ["c2p", "p2c"]], ids="+".join)
@pytest.mark.parametrize("name", ["deberta-v1"])
def test_position_terms_and_table_sizes(name, terms, max_positions, device):
    original = MODELS[name].build(device, pos_att_type=terms, max_relative_positions=max_positions)
    assert_matches_original(original, make_inputs(device), MODELS[name].call, 2)


@pytest.mark.parametrize("name", ["deberta-v1"])
def test_talking_heads_are_skipped(name, device):
    report = sublayers.patch(MODELS[name].build(device, talking_head=True))
    assert not report.patched
    assert "talking heads" in report.skipped["encoder.layer.0.attention.self"]


@pytest.mark.quick
def test_switch_transformers_matches_the_original(device):
    """Left padding takes up the capacity of the experts, so its outputs matter too."""

    def call(model, x):
        masks = {"attention_mask": make_ragged_mask(x).flip(1), "decoder_attention_mask": make_ragged_mask(x)}
        return model(inputs_embeds=x, decoder_inputs_embeds=x.flip(1), use_cache=False, **masks)[0]

    for each_call in (call, SWITCH.call):
        assert_matches_original(SWITCH.build(device), make_inputs(device), each_call, SWITCH.num_calls)


def test_switch_transformers_generates_the_same_logits_and_is_not_unpadded(device):
    original = SWITCH._replace(cls="SwitchTransformersForConditionalGeneration").build(device)
    with pytest.warns(UserWarning, match="unpad=True is not applied"):
        model = patch_copy(original, unpad=True)
    x, options = make_inputs(device), {"output_logits": True, "return_dict_in_generate": True}
    with sublayers.use_backend("torch"), OpCounter() as counter:
        actual, expected = (
            each.generate(
                inputs_embeds=x, attention_mask=make_ragged_mask(x), max_new_tokens=3, **options
            ).logits
            for each in (model, original)
        )
    assert counter.counts["rel_attention"] == 2 + 2 * len(actual)
    torch.testing.assert_close(actual, expected, **CLOSE)


_LAYERS = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
_LONG_T5 = {"num_layers": 1, "encoder_attention_type": "transient-global"}


@pytest.mark.parametrize(
    ("prefix", "options", "class_names"),
    [
        ("LongT5", {"num_layers": 1}, {"LongT5Attention", "LongT5LocalAttention"}),
        ("LongT5", _LONG_T5, {"LongT5TransientGlobalAttention"}),
        ("Swinv2", {}, {"Swinv2SelfAttention"}),
        ("Levit", {}, {"LevitAttention", "LevitAttentionSubsample"}),
        ("LayoutLMv3", _LAYERS, {"LayoutLMv3Encoder"}),
    ],
)
def test_the_report_names_unsupported_relative_attention(prefix, options, class_names):
    with torch.device("meta"):
        model = getattr(transformers, f"{prefix}Model")(getattr(transformers, f"{prefix}Config")(**options))
    skipped = sublayers.patch(model).skipped
    names = [name for name, module in model.named_modules() if type(module).__name__ in class_names]
    assert {skipped[name] for name in names} == {
        f"{class_name} is not a supported relative attention" for class_name in class_names
    }
