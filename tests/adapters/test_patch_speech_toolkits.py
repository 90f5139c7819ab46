"""patch on the relative attention of SpeechBrain, NeMo, ESPnet, Enformer and Borzoi."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import speech_hosts
import sublayers
from patching import (
    OpCounter,
    assert_compiled_ops,
    assert_same_attention,
    assert_same_results,
    both_ways,
    patched_copy,
    randomise,
    sample,
)
from sublayers._tools.bench.memory import peak_bytes

pytestmark = pytest.mark.quick

ONCE = both_ways(rel_attention=1)
NEMO = "nemo.collections.asr.parts.submodules.multi_head_attention"
ESPNET = "espnet2.legacy.nets.pytorch_backend"


def build(module, name, device, *args, **options):
    return randomise(getattr(speech_hosts.load(module), name)(*args, **options)).to(device).eval()


def table(x, keys):
    return sample(1, 2 * keys - 1, 16, device=x.device, dtype=x.dtype)


def padded(device, length=7):
    """True on the second sample's last three tokens."""
    return torch.arange(length, device=device) >= torch.tensor([[length], [length - 3]], device=device)


def future(device, length=7):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(2)


@pytest.fixture
def x(device):
    return sample(2, 7, 16, device=device)


def speechbrain(device, **options):
    return build("speechbrain.nnet.attention", "RelPosMHAXL", device, 16, 2, **options)


def in_float64(model):
    """SpeechBrain takes the softmax in float32 whatever the dtype, and does not cast it back."""
    exact = copy.deepcopy(model).double()
    for name, module in exact.named_modules():
        if name.endswith("dropout_att"):
            module.register_forward_hook(lambda module, inputs, output: output.double())
    return exact


@pytest.mark.parametrize(
    ("options", "mask", "queries"),
    [
        ({}, future, 7),
        ({"vbias": True, "mask_pos_future": True}, lambda device: None, 7),
        ({"mask_pos_future": True}, lambda device: sample(4, 3, 7, device=device) > 1, 3),
        ({}, lambda device: torch.where(future(device), -torch.inf, 0), 7),
    ],
    ids=["boolean mask", "value bias", "fewer queries", "additive mask"],
)
def test_speechbrain(options, mask, queries, x):
    def call(module, x):
        masks = padded(x.device), mask(x.device)
        return module(x[:, -queries:], x, x, table(x, 7), *masks, return_attn_weights=False)

    original = speechbrain(x.device, **options)
    assert_same_results(patched_copy(original), original, x, ONCE, call=call, exact=in_float64(original))


@pytest.mark.parametrize(("options", "ops"), [({}, ONCE), ({"return_attn_weights": True}, {})])
def test_speechbrain_weights_and_their_gradients(options, ops, x):
    def call(module, x):
        output, weights = module(x, x, x, table(x, 7), padded(x.device), future(x.device), **options)
        return torch.cat((output.flatten(), weights.flatten()))

    original = speechbrain(x.device)
    exact = in_float64(original)
    assert_same_results(patched_copy(original), original, x, ops, call=call, exact=exact, backend="auto")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_speechbrain_weights_are_those_of_the_call_however_late_they_are_read(mode, x):
    original = speechbrain(x.device)
    module = patched_copy(original)
    with mode(), sublayers.use_backend("torch"):
        weights, expected = (attention(x, x, x, table(x, 7))[1] for attention in (module, original))
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
        for parameter in module.parameters():
            parameter.zero_()
        assert weights.shape == (2, 2, 7, 7)
    assert weights.requires_grad == expected.requires_grad
    torch.testing.assert_close(torch.stack([weights]), expected[None])
    torch.testing.assert_close(pickle.loads(pickle.dumps(weights)), expected)


@pytest.mark.parametrize("route", ["reentrant checkpoint", "checkpoint", "backward hook"])
def test_speechbrain_weights_keep_their_gradient_through_autograd_functions(route, x):
    def gradient(module):
        y = x.clone().requires_grad_()
        if route == "backward hook":
            module.register_full_backward_hook(lambda *_: None)
            output, weights = module(y, y, y, table(x, 7))
        else:
            output, weights = checkpoint(module, y, y, y, table(x, 7), use_reentrant="reentrant" in route)
        (output.sin().sum() + weights.square().sum()).backward()
        return y.grad, module.pos_bias_v.grad

    torch.testing.assert_close(gradient(patched_copy(speechbrain(x.device))), gradient(speechbrain(x.device)))


def test_speechbrain_leaves_a_bias_to_the_original(x):
    original, inputs = speechbrain(x.device), (x, x, x, table(x, 7), None, sample(7, 7, device=x.device))
    torch.testing.assert_close(patched_copy(original)(*inputs), original(*inputs), rtol=0, atol=0)


def speechbrain_encoder(device):
    conformer = "speechbrain.lobes.models.transformer.Conformer"
    return build(conformer, "ConformerEncoder", device, 2, 16, 8, 2, kernel_size=3)


def test_speechbrain_encoder_with_padding(x):
    def call(encoder, x):
        return encoder(x, src_key_padding_mask=padded(x.device), pos_embs=table(x, 7))[0]

    original = speechbrain_encoder(x.device)
    assert_same_attention(original, x, both_ways(rel_attention=2), call, exact=in_float64(original))


@torch.no_grad()
def test_speechbrain_encoder_streams(x):
    config = speech_hosts.load("speechbrain.utils.dynamic_chunk_training").DynChunkTrainConfig(2, 2)

    def stream(encoder):
        context = encoder.make_streaming_context(config)
        chunks = zip(x[:, :6].split(2, 1), (2, 4, 6), strict=True)
        return [encoder.forward_streaming(chunk, context, table(x, keys))[0] for chunk, keys in chunks]

    original = speechbrain_encoder(x.device)
    with sublayers.use_backend("torch"), OpCounter() as counter:
        torch.testing.assert_close(stream(patched_copy(original)), stream(original))
    assert counter.counts == {"rel_attention": 6}


@torch.no_grad()
def test_speechbrain_encoder_never_forms_the_weights_that_it_collects(device):
    encoder, x = patched_copy(speechbrain_encoder(device)), sample(1, 3000, 16, device=device)
    one_layer = 2 * 3000**2 * 4
    assert peak_bytes(lambda: encoder(x, pos_embs=table(x, 3000)), device) < one_layer / 2


def nemo(device, dropout=0.0, **options):
    return build(NEMO, "RelPositionMultiHeadAttention", device, 2, 16, dropout, None, None, **options)


@pytest.mark.parametrize("sdpa", [False, True])
def test_nemo_with_padding_and_a_band(sdpa, x):
    pad = padded(x.device)
    blocked = pad[:, None] | pad[:, :, None] | future(x.device)

    def call(module, x):
        return module(query=x, key=x, value=x, mask=blocked, pos_emb=table(x, 7))

    assert_same_attention(nemo(x.device, use_pytorch_sdpa=sdpa), x, ONCE, call)


def test_nemo_streams_with_its_cache(x):
    def call(module, x):
        cache, outputs = x.new_zeros(2, 4, 16), []
        for done, chunk in enumerate(x[:, :6].split(2, 1)):
            unfilled = torch.arange(6, device=x.device) < 4 - 2 * done
            output, cache = module(chunk, chunk, chunk, unfilled.expand(2, 2, 6), table(x, 6), cache)
            outputs.append(output)
        return torch.cat([*outputs, cache], 1)

    original = nemo(x.device, use_bias=False)
    original.cache_drop_size = 0
    assert_same_results(patched_copy(original), original, x, both_ways(rel_attention=3), call=call)


def nemo_local(device, dropout=0.0, window=(2, 2), **options):
    name = "RelPositionMultiHeadAttentionLongformer"
    return build(NEMO, name, device, 2, 16, dropout, None, None, list(window), **options)


def call_nemo_local(module, x):
    positions = sample(1, sum(module.att_context_size) + 1, 16, device=x.device, dtype=x.dtype)
    return module(query=x, key=x, value=x, pad_mask=padded(x.device), pos_emb=positions)


@pytest.mark.parametrize("window", [(2, 2), (3, 1), (1, 3), (2, 0), (9, 9)], ids=str)
def test_nemo_local_attention_with_padding(window, x):
    assert_same_attention(nemo_local(x.device, window=window), x, ONCE, call_nemo_local)


def test_nemo_local_attention_falls_back_after_its_cached_method_is_replaced(x, monkeypatch):
    original = nemo_local(x.device)
    module, cls = patched_copy(original), type(original)
    cached_method = cls._get_invalid_locations_mask
    monkeypatch.setattr(cls, cached_method.__name__, functools.cache(lambda *args: cached_method(*args)))
    with OpCounter() as counter:
        assert torch.equal(call_nemo_local(module, x), call_nemo_local(original, x))
    assert not counter.counts


def espnet(device, dropout=0.0, name="RelPositionMultiHeadedAttention", **options):
    return build(f"{ESPNET}.transformer.attention", name, device, 2, 16, dropout, **options)


@pytest.mark.parametrize("zero_triu", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_espnet_with_padding(dense, zero_triu, x):
    keep = ~padded(x.device)[:, None]
    keep = (keep & ~future(x.device)).byte() if dense else keep

    def call(module, x):
        return module(x, x, x, table(x, 7), keep)

    assert_same_attention(espnet(x.device, zero_triu=zero_triu), x, ONCE, call)


def legacy_espnet(device, dropout=0.0, **options):
    return espnet(device, dropout, "LegacyRelPositionMultiHeadedAttention", **options)


def call_legacy_espnet(module, x):
    length = x.shape[1]
    return module(x, x, x, table(x, 7)[:, :length], ~padded(x.device)[:, None, :length])


@pytest.mark.parametrize("zero_triu", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_legacy_espnet_wraps_around_as_the_original_does(length, zero_triu, x):
    assert_same_attention(
        legacy_espnet(x.device, zero_triu=zero_triu), x[:, :length], ONCE, call_legacy_espnet
    )


def test_espnet_layer_steps_with_its_cache(x):
    layer = speech_hosts.load(f"{ESPNET}.conformer.encoder_layer").EncoderLayer
    original = randomise(layer(16, espnet("cpu"), torch.nn.Identity(), None, None, 0.0)).to(x.device)

    def call(module, x):
        return module((x, table(x, 7)), None, cache=x[:, :-1])[0][0]

    assert_same_attention(original, x, ONCE, call)


def test_espnet_hook_reads_the_weights(x):
    module, seen = patched_copy(espnet(x.device)), []
    with module.register_forward_hook(lambda module, *_: seen.append(module.attn.shape)):
        module(x, x, x, table(x, 7), None)
    assert seen == [(2, 2, 7, 7)]
    module(x, x, x, table(x, 7), None)
    assert module.attn is None


def transducer(device, dropout=0.0, **options):
    attention = "espnet2.asr_transducer.encoder.modules.attention"
    return build(attention, "RelPositionMultiHeadedAttention", device, 2, 16, dropout, **options)


@pytest.mark.parametrize("left_context", [0, 4])
def test_espnet_transducer(left_context, x):
    def call(module, x):
        masks = padded(x.device), future(x.device)[left_context:]
        return module(x[:, left_context:], x, x, table(x, 7), *masks, left_context=left_context)

    assert_same_attention(transducer(x.device), x, ONCE, call)


def genomic(module, device, dropout):
    pytest.importorskip("einops")
    sizes = {"num_rel_pos_features": 6, "heads": 2, "dim_key": 8, "dim_value": 24}
    return build(module, "Attention", device, 16, dropout=dropout, pos_dropout=0.5, **sizes)


def enformer(device, dropout=0.0):
    return genomic("enformer_pytorch.modeling_enformer", device, dropout)


def borzoi(device, dropout=0.0):
    return genomic("borzoi_pytorch.pytorch_borzoi_transformer", device, dropout)


def call_borzoi(module, x):
    if module.positions is None and x.dtype == torch.float64:  # It builds them in float32.
        embed = sys.modules[type(module).__module__].get_positional_embed
        module.positions = embed(x.shape[1], 4096, 6, x.device).double()
    return module(x)


def test_borzoi_keeps_the_positions_of_its_first_call(x):
    original = borzoi(x.device)
    module = patched_copy(original)
    with OpCounter() as counter:
        for tokens in (x, x[:, :4]):
            torch.testing.assert_close(module(tokens), original(tokens))
    assert counter.counts == {"rel_attention": 1}
    assert torch.equal(module.positions, original.positions)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("module", "call"),
    [
        (nemo_local, call_nemo_local),
        (legacy_espnet, call_legacy_espnet),
        (enformer, lambda module, x: module(x)),
        (borzoi, call_borzoi),
    ],
    ids=["nemo local", "legacy espnet", "enformer", "borzoi"],
)
def test_outputs_and_gradients_under_checkpointing(module, call, reentrant, x):
    """In training, so Enformer and Borzoi must drop the same positions as the originals."""

    def step(module):
        torch.manual_seed(0)
        y = x.double().requires_grad_()
        output = checkpoint(call, module, y, use_reentrant=reentrant)
        output.sin().sum().backward()
        return output, y.grad, [parameter.grad for parameter in module.parameters()]

    original = module(x.device).double().train()
    with OpCounter() as counter:
        actual = step(patched_copy(original))
    assert counter.counts == {"rel_attention": 2, "rel_attention_backward": 1}
    torch.testing.assert_close(actual, step(original))


LAYERS = {
    "speechbrain": (speechbrain, lambda module, x: module(x, x, x, table(x, 7))[0]),
    "nemo": (nemo, lambda module, x: module(x, x, x, None, table(x, 7))),
    "espnet": (espnet, lambda module, x: module(x, x, x, table(x, 7), None)),
    "transducer": (transducer, lambda module, x: module(x, x, x, table(x, 7), padded(x.device))),
    "nemo local": (nemo_local, call_nemo_local),
    "legacy espnet": (legacy_espnet, call_legacy_espnet),
    "enformer": (enformer, lambda module, x: (module.pos_dropout.eval(), module(x))[1]),
}


COMPILED_LAYERS = LAYERS | {
    "speechbrain": (speechbrain, lambda module, x: module(x, x, x, table(x, 7), return_attn_weights=False)),
    "borzoi": (borzoi, call_borzoi),
}


@pytest.mark.parametrize(("build_layer", "call"), COMPILED_LAYERS.values(), ids=COMPILED_LAYERS)
def test_layer_compiles_to_one_graph(build_layer, call, x):
    assert_compiled_ops(build_layer(x.device), lambda module: call(module, x), {"rel_attention": 1})


@pytest.mark.parametrize(("module", "call"), LAYERS.values(), ids=LAYERS)
def test_a_pickled_module_is_fused_and_drops_out_in_training(module, call, x):
    module = pickle.loads(pickle.dumps(patched_copy(module(x.device, dropout=0.3))))
    with OpCounter() as counter:
        assert torch.equal(call(module, x), call(module, x))
        assert not torch.equal(call(module.train(), x), call(module, x))
    assert counter.counts == {"rel_attention": 4}


def test_a_table_that_would_wrap_around_is_left_to_the_original(x):
    original, inputs = nemo(x.device), (x, x, x, None, table(x, 4))
    assert torch.equal(patched_copy(original)(*inputs), original(*inputs))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (lambda: transducer("cpu", simplified_attention_score=True), "simplified attention score"),
        (lambda: speechbrain("cpu", vdim=8), "vdim"),
        (lambda: nemo_local("cpu", global_tokens=1), "global tokens"),
    ],
)
def test_other_attention_is_skipped(module, reason):
    assert reason in sublayers.patch(module()).skipped[""]
