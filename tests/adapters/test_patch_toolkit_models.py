"""patch on whole encoders of NeMo and ESPnet, and on whole Enformers and Borzois."""

import functools
import pickle
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import speech_hosts
import sublayers
from dense_tensors import Watcher
from patching import (
    OpCounter,
    assert_compiled_ops,
    assert_same_attention,
    both_ways,
    patched_copy,
    randomise,
    results,
    sample,
)

TWO_LAYERS = both_ways(rel_attention=2)
# Importing NeMo 3.0's encoder calls torch.jit.script.
needs_nemo_encoder = pytest.mark.torchscript


def features(device, length=13):
    return sample(2, length, 16, device=device)


def lengths(x):
    return torch.tensor([x.shape[1], x.shape[1] - x.shape[1] // 3], device=x.device)


def dense_tensors(model, call, x, frames):
    with Watcher(frames) as watcher:
        torch.manual_seed(0)
        call(model, x.requires_grad_()).sum().backward()
    return watcher.dense


def assert_linear(original, call, x, frames):
    assert not dense_tensors(patched_copy(original), call, x, frames)
    assert dense_tensors(original, call, x, frames)


def nemo(device, **options):
    file = speech_hosts.load("nemo.collections.asr.modules.conformer_encoder")
    sizes = {"n_heads": 2, "subsampling_factor": 1, "conv_kernel_size": 3, "pos_emb_max_len": 8}
    return randomise(file.ConformerEncoder(16, 2, 16, **sizes | options)).to(device).eval()


def call_nemo(encoder, x):
    random.seed(0)
    return encoder(audio_signal=x.mT, length=lengths(x))[0]


NEMOS = {
    "padding": {},
    "sdpa": {"use_pytorch_sdpa": True},
    "window": {"att_context_size": [3, 1]},
    "no limit on the left": {"att_context_size": [-1, 0]},
    "chunks": {"att_context_style": "chunked_limited", "att_context_size": [6, 2]},
    "all earlier chunks": {"att_context_style": "chunked_limited", "att_context_size": [-1, 2]},
    "reduction": {"reduction": "pooling", "reduction_factor": 2, "reduction_position": 0},
}


@pytest.mark.parametrize("name", NEMOS)
@needs_nemo_encoder
def test_nemo_on_a_ragged_batch_in_linear_memory(name, device):
    original = nemo(device, **NEMOS[name])
    assert_same_attention(original, features(device), TWO_LAYERS, call_nemo)
    assert_linear(original, call_nemo, features(device, 200), 200)


@needs_nemo_encoder
def test_nemo_draws_the_same_contexts_and_layers_in_training(device):
    options = {"att_context_size": [[4, 1], [2, 0], [6, 2]], "att_context_probs": [0.25, 0.25, 0.5]}
    original = nemo(device, stochastic_depth_drop_prob=0.5, **options).train()
    assert_same_attention(original, features(device), TWO_LAYERS, call_nemo)


@needs_nemo_encoder
@pytest.mark.parametrize("has_caller", [False, True], ids=["alone", "inside a compiled function"])
def test_nemo_compiles(has_caller, device):
    torch.compiler.reset()
    original, x, graphs = nemo(device), features(device), []
    expected = call_nemo(original, x)  # This also grows its table of positions.

    def record_graph(graph, example_inputs):
        graphs.append(graph.code)
        return graph.forward

    model = patched_copy(original)
    compiled = torch.compile(
        (lambda **inputs: model(**inputs)) if has_caller else model, backend=record_graph
    )
    torch.testing.assert_close(call_nemo(compiled, x), expected)
    assert "".join(graphs).count("torch.ops.sublayers.rel_attention") == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(call_nemo(compiled, x), expected)


@needs_nemo_encoder
def test_nemo_with_local_attention(device):
    original = nemo(device, self_attention_model="rel_pos_local_attn", att_context_size=[3, 3])
    assert_same_attention(original, features(device), TWO_LAYERS, call_nemo)
    assert not dense_tensors(patched_copy(original), call_nemo, features(device, 200), 200)


@pytest.mark.parametrize(
    ("style", "sizes"), [("chunked_limited_with_rc", [2, 3, 1]), ("chunked_limited", [3, -1])]
)
@needs_nemo_encoder
def test_nemo_with_a_context_that_is_set_after_it_is_built(style, sizes, device):
    original = nemo(device)
    original.att_context_style, original.att_context_size = style, sizes
    assert_same_attention(original, features(device), TWO_LAYERS, call_nemo)


@needs_nemo_encoder
def test_nemo_streams_with_its_caches(device):
    def stream(encoder, x):
        names = ("cache_last_channel", "cache_last_time", "cache_last_channel_len")
        state, frames = encoder.get_initial_cache_state(2, x.dtype, x.device), []
        for chunk in x.split(2, 1):
            length = torch.full((2,), 2, device=x.device)
            output, _, *state = encoder(
                audio_signal=chunk.mT, length=length, **dict(zip(names, state, strict=True))
            )
            frames.append(output)
        return torch.cat(frames, 2)

    options = {
        "att_context_style": "chunked_limited",
        "att_context_size": [4, 1],
        "conv_context_size": "causal",
    }
    assert_same_attention(nemo(device, **options), features(device, 8), both_ways(rel_attention=8), stream)


@needs_nemo_encoder
def test_nemo_still_checks_its_types_and_can_be_pickled_and_unpatched(device):
    original, x = nemo(device), features(device, 200)
    model = pickle.loads(pickle.dumps(patched_copy(original)))
    assert not dense_tensors(model, call_nemo, x, 200)
    assert call_nemo(model, x).neural_type == call_nemo(original, x).neural_type
    with pytest.raises(TypeError, match="kwargs only"):
        model(x.mT, lengths(x))
    with pytest.raises(TypeError, match="Input shape mismatch"):
        model(audio_signal=x[0], length=lengths(x))
    assert type(patched_copy(original)) is type(model)
    sublayers.unpatch(model)
    assert torch.equal(call_nemo(model, x), call_nemo(original, x))


@needs_nemo_encoder
def test_nemo_hands_its_adapters_the_dense_mask(device, monkeypatch):
    model, masks = patched_copy(nemo(device)), []
    layer = type(model.layers[0])
    monkeypatch.setattr(layer, "is_adapter_available", lambda _: True)
    monkeypatch.setattr(layer, "forward_enabled_adapters", lambda _, x: masks.append(x.get("att_mask")) or x)
    call_nemo(model, features(device))
    assert masks[0].shape == (2, 13, 13)


@needs_nemo_encoder
def test_a_forward_that_a_foreign_wrapt_decorator_wraps_is_left_alone(device, monkeypatch):
    original, x = nemo(device), features(device)
    model, cls, wrapt = patched_copy(original), type(original), speech_hosts.load("wrapt")
    doubled = wrapt.FunctionWrapper(
        vars(cls)["forward"], lambda f, _, args, kwargs: (2 * f(*args, **kwargs)[0],)
    )
    monkeypatch.setattr(cls, "forward", doubled)
    torch.testing.assert_close(call_nemo(model, x), call_nemo(original, x), rtol=1e-4, atol=1e-4)
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(call_nemo(compiled, x), call_nemo(original, x), rtol=1e-4, atol=1e-4)
    assert sublayers.patch(model).skipped[""] == "ConformerEncoder.forward was replaced"


def espnet(file, name, device, **options):
    cls = getattr(speech_hosts.load(f"espnet2.asr.encoder.{file}_encoder"), f"{name}Encoder")
    sizes = {"output_size": 16, "attention_heads": 2, "num_blocks": 2, "input_layer": "conv2d2"}
    if file == "conformer":
        sizes |= {"linear_units": 8, "cnn_module_kernel": 3}
    else:
        sizes |= {"cgmlp_linear_units": 8, "cgmlp_conv_kernel": 3}
    return randomise(cls(16, **sizes | options)).to(device).eval()


def call_espnet(encoder, x):
    return encoder(x, lengths(x))[0]


@pytest.mark.parametrize(
    ("file", "name", "options"),
    [
        ("conformer", "Conformer", {}),
        ("conformer", "Conformer", {"rel_pos_type": "latest"}),
        ("branchformer", "Branchformer", {}),
        ("e_branchformer", "EBranchformer", {}),
    ],
    ids=["legacy conformer", "conformer", "branchformer", "e-branchformer"],
)
def test_espnet_on_a_ragged_batch_in_linear_memory(file, name, options, device):
    original = espnet(file, name, device, **options)
    assert_same_attention(original, features(device, 30), TWO_LAYERS, call_espnet)
    assert_linear(original, call_espnet, features(device, 1000), 500)


def test_espnet_leaves_an_empty_sample_to_its_own_mask(device):
    original, inputs = espnet("conformer", "Conformer", device), (features(device), torch.tensor([13, 0]))
    torch.testing.assert_close(patched_copy(original)(*inputs)[:2], original(*inputs)[:2])


def transducer(device, block="conformer", **options):
    body = {"block_type": block, "hidden_size": 16, "linear_size": 8, "conv_mod_kernel_size": 3}
    main = {"dynamic_chunk_training": True, "short_chunk_size": 3, "short_chunk_threshold": 1.0} | options
    cls = speech_hosts.load("espnet2.asr_transducer.encoder.encoder").Encoder
    encoder = cls(16, [body | {"heads": 2, "num_blocks": 2}], {"subsampling_factor": 2, "conv_size": 2}, main)
    return randomise(encoder).to(device).eval()


@pytest.mark.parametrize(("block", "left"), [("conformer", 0), ("branchformer", 1), ("ebranchformer", 2)])
def test_espnet_transducer_draws_the_same_chunks_in_linear_memory(block, left, device):
    original = transducer(device, block, num_left_chunks=left)
    assert_same_attention(original, features(device, 40), TWO_LAYERS, call_espnet)
    assert_linear(original, call_espnet, features(device, 400), 200)


@pytest.mark.parametrize(
    "build_encoder",
    [functools.partial(espnet, "conformer", "Conformer"), transducer],
    ids=["conformer", "transducer"],
)
def test_espnet_compiles(build_encoder, device):
    def call(encoder):
        torch.manual_seed(0)  # The transducer draws its chunk size.
        return call_espnet(encoder, features(device, 30))

    assert_compiled_ops(build_encoder(device), call, {"rel_attention": 2}, fullgraph=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("build", "call"),
    [pytest.param(nemo, call_nemo, marks=needs_nemo_encoder), (transducer, call_espnet)],
    ids=["nemo", "espnet"],
)
def test_gradients_under_checkpointing(build, call, reentrant, device):
    def gradients(encoder):
        torch.manual_seed(0)
        x = features(device, 30).double().requires_grad_()
        checkpoint(call, encoder, x, use_reentrant=reentrant).sin().sum().backward()
        return x.grad, [parameter.grad for parameter in encoder.parameters()]

    original = build(device).double().train()
    with OpCounter() as counter:
        actual = gradients(patched_copy(original))
    assert counter.counts == {"rel_attention": 4, "rel_attention_backward": 2}
    torch.testing.assert_close(actual, gradients(original))


def test_a_whole_enformer(device):
    pytest.importorskip("transformers")
    file = speech_hosts.load("enformer_pytorch.modeling_enformer")
    sizes = {
        "dim": 24,
        "depth": 2,
        "heads": 2,
        "attn_dim_key": 8,
        "dim_divisible_by": 2,
        "num_downsamples": 3,
    }
    original = file.Enformer.from_hparams(output_heads={"human": 3}, target_length=6, **sizes)

    def call(model, x):
        return model(x)["human"]

    assert_same_attention(
        randomise(original).to(device).eval(), sample(2, 80, 4, device=device), TWO_LAYERS, call
    )


def test_a_whole_borzoi(device):
    """In float32, the only precision in which its head runs."""
    pytest.importorskip("transformers")
    file = speech_hosts.load("borzoi_pytorch.pytorch_borzoi_model")
    sizes = {"dim": 16, "depth": 2, "heads": 2, "attn_dim_key": 8, "attn_dim_value": 24, "bins_to_return": 4}
    original = file.Borzoi(file.BorzoiConfig(**sizes)).requires_grad_(False).to(device).eval()
    randomise(original.transformer).requires_grad_()
    x, model = sample(1, 4, 640, device=device), patched_copy(original)
    with OpCounter() as counter:
        actual = results(model, x)
    assert counter.counts == TWO_LAYERS
    torch.testing.assert_close(actual, results(original, x), rtol=1e-4, atol=1e-4)
