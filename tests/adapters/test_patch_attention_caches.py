"""Patched attention with caches: T5's decoder, and Nemotron's streams."""

import functools
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sublayers
from attention_models import MODELS, make_inputs, make_ragged_mask
from patching import OpCounter, make_input, patch_copy
from sublayers.adapters.models.attention import common, conformers

pytestmark = pytest.mark.quick


def build_seq2seq(name, device):
    case = MODELS[name]
    return case._replace(cls=case.cls.replace("Model", "ForConditionalGeneration")).build(device).double()


def make_encoder_inputs(device, length=13):
    x = make_inputs(device, length).double()
    return {"inputs_embeds": x, "attention_mask": make_ragged_mask(x)}


@pytest.mark.parametrize("name", ["t5", "umt5"])
@torch.no_grad()
def test_a_decoder_continues_its_cache_by_any_number_of_tokens(name, device):
    target = torch.arange(24, device=device).view(2, 12) % 11
    mask = torch.ones_like(target)
    mask[1, 2] = 0

    def compute_logits(model, chunk_sizes):
        cache, outputs, end = None, [], 0
        for chunk in target.split(chunk_sizes, 1):
            end += chunk.shape[1]
            decoder = {"decoder_input_ids": chunk, "decoder_attention_mask": mask[:, :end]}
            output = model(**make_encoder_inputs(device), **decoder, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            outputs.append(output.logits)
        return torch.cat(outputs, 1)

    original = build_seq2seq(name, device)
    with sublayers.use_backend("torch"), OpCounter() as counter:
        actual = compute_logits(patch_copy(original), [4, 1, 7])
    assert counter.counts["rel_attention"] == 3 * 4
    torch.testing.assert_close(actual, compute_logits(original, [12]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "decoder_calls"),
    [({}, 10), ({"num_beams": 2}, 10), ({"use_cache": False}, 10), ({"cache_implementation": "static"}, 0)],
    ids=["greedy", "beams", "no cache", "static cache"],
)
def test_t5_generation_matches_the_original(options, decoder_calls, device):
    options = options | {"min_new_tokens": 5, "max_new_tokens": 5, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    original = build_seq2seq("t5", device)
    with sublayers.use_backend("torch"), OpCounter() as counter:
        actual = patch_copy(original).generate(**make_encoder_inputs(device), **options)
    assert counter.counts["rel_attention"] == 2 + decoder_calls
    expected = original.generate(**make_encoder_inputs(device), **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize(
    ("source_length", "target_length", "num_calls"), [(128, 1, 0), (129, 1, 2), (2000, 16, 2), (2000, 17, 4)]
)
def test_t5_falls_back_to_sdpa_on_short_inputs(source_length, target_length, num_calls, device, monkeypatch):
    monkeypatch.setattr(common, "_MAX_SHORT_SCORES_CPU", common._MAX_SHORT_SCORES)
    model = patch_copy(build_seq2seq("t5", device))
    target = torch.ones(2, target_length, dtype=torch.long, device=device)
    with OpCounter() as counter:
        model(**make_encoder_inputs(device, source_length), decoder_input_ids=target)
    assert counter.counts["rel_attention"] == num_calls
    assert counter.counts["glu_ffn"] == 4


def test_t5_replay_uses_the_same_dropout_after_a_forced_backend(device):
    encoder = patch_copy(MODELS["t5"].build(device, dropout_rate=0.5).encoder.train())
    gradients = []
    for wrap in (lambda function, x: function(x), functools.partial(checkpoint, use_reentrant=True)):
        x = make_inputs(device).requires_grad_()
        torch.manual_seed(0)
        with sublayers.use_backend("torch"):
            output = wrap(lambda x: encoder(inputs_embeds=x)[0], x)
        output.sin().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_t5_trains_lora_under_a_padding_mask_and_a_4d_mask(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["q", "v", "relative_attention_bias"], init_lora_weights=False
    )
    original = peft.inject_adapter_in_model(config, build_seq2seq("t5", device).encoder)
    model, inputs = patch_copy(original), make_encoder_inputs(device)
    dense = make_input(2, 1, 13, 13, device=device) < 1
    for mask, num_calls in [(inputs["attention_mask"], 2), (dense, 2)]:
        with sublayers.use_backend("torch"), OpCounter() as counter:
            outputs = [encoder(**inputs | {"attention_mask": mask})[0] for encoder in (model, original)]
        assert counter.counts["rel_attention"] == num_calls
        actual, expected = (
            torch.autograd.grad(output.sin().sum(), [p for p in encoder.parameters() if p.requires_grad])
            for output, encoder in zip(outputs, (model, original), strict=True)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_umt5_decoder_under_sdpa_matches_the_original(device):
    original = MODELS["umt5"].build(device, attn_implementation="sdpa").decoder
    with sublayers.use_backend("torch"):
        actual = patch_copy(original)(inputs_embeds=make_inputs(device))[0]
    torch.testing.assert_close(actual, original(inputs_embeds=make_inputs(device))[0], rtol=1e-5, atol=1e-5)


def run_stream(encoder, features):
    """The output frames, the final state, and the number of table rows projected for each chunk."""
    state, frames, row_counts = {}, [], []
    with pytest.MonkeyPatch.context() as patch:
        project = conformers.project_table
        patch.setattr(conformers, "project_table", lambda f, table, size: count_rows(project(f, table, size)))

        def count_rows(r):
            row_counts[-1] += r.shape[0] * r.shape[2]
            return r

        for chunk in features.split([3, 4, 4, 4, 4], 1):
            row_counts.append(0)
            output = encoder(chunk, use_cache=True, **state)
            state = {name: value for name, value in output.items() if not torch.is_tensor(value)}
            frames.append(output.last_hidden_state)
    return torch.cat(frames, 1), state, row_counts


@torch.no_grad()
def test_a_nemotron_stream_projects_each_table_once_for_all_samples_and_chunks(device):
    original, features = MODELS["nemotron"].build(device), make_inputs(device, 19)
    model = patch_copy(original)
    frames, state, row_counts = run_stream(model, features)
    torch.testing.assert_close(frames, run_stream(original, features)[0])
    assert row_counts == [2 * 3, 2 * 7, 0, 0, 0]  # Two layers, until the cache is full.

    # The tables are freed with their stream, so the next stream uses the new weights.
    del state
    gc.collect()
    assert not conformers._STREAM_TABLES
    for encoder in (model, original):
        encoder.layers[0].self_attn.relative_k_proj.weight.data.neg_()
    torch.testing.assert_close(run_stream(model, features)[0], run_stream(original, features)[0])


@torch.no_grad()
def test_resetting_a_nemotron_cache_discards_its_tables(device):
    original, chunk = MODELS["nemotron"].build(device), make_inputs(device, 3)
    outputs = []
    for encoder in (patch_copy(original), original):
        ((name, cache),) = (
            item for item in encoder(chunk, use_cache=True).items() if hasattr(item[1], "get_seq_length")
        )
        cache.reset()
        if cache.layers[0].keys is not None and cache.layers[0].keys.numel():
            pytest.skip("this transformers keeps a reset cache's keys, which no model can continue")
        encoder.layers[0].self_attn.relative_k_proj.weight.data.mul_(-9)
        outputs.append(encoder(chunk, use_cache=True, **{name: cache}).last_hidden_state)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("update", ["load_state_dict", "fused optimiser"])
@torch.no_grad()
def test_a_nemotron_stream_projects_its_table_again_after_a_weight_update(update, device):
    original, outputs = MODELS["nemotron"].build(device), []
    for encoder in (patch_copy(original), original):
        state = run_stream(encoder, make_inputs(device, 19))[1]
        projection = encoder.layers[0].self_attn.relative_k_proj
        if update == "load_state_dict":
            projection.load_state_dict({"weight": -9 * projection.weight})
        else:
            projection.weight.grad = projection.weight.clone()
            torch.optim.SGD(projection.parameters(), lr=10, fused=True).step()
        outputs.append(encoder(make_inputs(device, 4), use_cache=True, **state).last_hidden_state)
    torch.testing.assert_close(*outputs)


def test_a_nemotron_stream_with_gradients_projects_for_each_chunk(device):
    original, features = MODELS["nemotron"].build(device), make_inputs(device, 19)
    model = patch_copy(original)
    for encoder in (model, original):
        run_stream(encoder, features)[0].sin().sum().backward()
    actual, expected = (
        encoder.layers[0].self_attn.relative_k_proj.weight.grad for encoder in (model, original)
    )
    torch.testing.assert_close(actual, expected)
