"""patch on transformers' speech models with relative attention."""

import functools
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import sublayers
from patching import (
    CompiledOpCounter,
    OpCounter,
    assert_compiled_ops,
    assert_same_attention,
    assert_same_results,
    make_input,
    patch_copy,
    randomize_parameters,
    run_forward_backward,
    with_backward_ops,
)
from sublayers._tools.bench.memory import measure_peak_bytes

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.quick

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
SPEECH = SIZES | {"num_mel_bins": 8, "subsampling_factor": 2, "subsampling_conv_channels": 2}
NO_DROPOUT = {"dropout": 0.0, "layerdrop": 0.0, "activation_dropout": 0.0, "attention_dropout": 0.0}
TWO_LAYERS = with_backward_ops(rel_attention=2)


def import_modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def init_model(model, device):
    return randomize_parameters(model).to(device).eval()


def make_mask(device, length, *lengths):
    return (torch.arange(length) < torch.tensor(lengths)[:, None]).to(device, torch.long)


def build_parakeet(device, **options):
    config = transformers.ParakeetEncoderConfig(**SPEECH | NO_DROPOUT | options)
    return init_model(transformers.ParakeetEncoder(config), device)


def get_unpadded_output(encoder, features, **options):
    """The output without padded frames, on which transformers' implementations differ."""
    output = encoder(features, make_mask(features.device, features.shape[1], 22, 13), **options)
    return output.last_hidden_state[output.attention_mask.bool()]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_parakeet_with_padding(implementation, device):
    original = build_parakeet(device, attn_implementation=implementation)
    exact = build_parakeet(device, attn_implementation="sdpa").double()  # Eager gives NaN on padded frames.
    assert_same_attention(
        original, make_input(2, 22, 8, device=device), TWO_LAYERS, get_unpadded_output, exact
    )


def test_parakeet_skips_its_padded_queries(device, monkeypatch):
    def rel_attention(*args, **options):
        query_masks.append(options["query_mask"])
        return sublayers.rel_attention(*args, **options)

    model, query_masks = patch_copy(build_parakeet(device)), []
    monkeypatch.setattr("sublayers.adapters.models.attention.common.rel_attention", rel_attention)
    mask = model(make_input(2, 22, 8, device=device), make_mask(device, 22, 22, 13)).attention_mask.bool()
    torch.testing.assert_close(query_masks, [mask, mask])


def test_parakeet_layer_on_the_kernels_with_grouped_keys_and_a_dense_mask(device):
    attention = build_parakeet(device, attention_bias=False).layers[0].self_attn
    attention.config.num_key_value_heads = 1
    attention = init_model(type(attention)(attention.config, 0), device)
    table, mask = make_input(2, 13, 16, device=device), make_input(2, 1, 7, 7, device=device) < 1

    def call(module, x):
        return module(x, table.to(x.dtype), mask)[0]

    x = make_input(2, 7, 16, device=device)
    assert_same_results(patch_copy(attention), attention, x, with_backward_ops(rel_attention=1), call=call)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_parakeet_uses_the_same_dropout_outside_attention(device):
    options = {"dropout": 0.2, "dropout_positions": 0.2, "layerdrop": 0.5, "num_hidden_layers": 4}
    original, features = build_parakeet(device, **options).train(), make_input(2, 22, 8, device=device)
    model = patch_copy(original)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    actual, expected = (
        run_forward_backward(encoder, features, get_unpadded_output) for encoder in (model, original)
    )
    assert len(expected) < len(list(original.parameters()))  # A layer was dropped.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_parakeet_is_linear_in_memory_with_its_mask(device):
    encoder = patch_copy(build_parakeet(device, num_hidden_layers=1, num_attention_heads=1))

    def measure_peak(frames):
        features = make_input(2, 2 * frames, 8, device=device)
        with torch.no_grad():
            return measure_peak_bytes(
                lambda: encoder(features, make_mask(device, 2 * frames, 2 * frames, 9)), device
            )

    assert measure_peak(6000) < 2 * 6000**2 / 2  # Half the size of the original's mask alone.


@pytest.mark.parametrize(("frames", "num_calls"), [(512, 0), (513, 1)])
@torch.no_grad()
def test_inference_without_kernels_is_fused_only_where_it_saves_memory(frames, num_calls):
    original = build_parakeet("cpu").layers[0].self_attn
    inputs = make_input(1, frames, 16, device="cpu"), make_input(1, 2 * frames - 1, 16, device="cpu")
    with OpCounter() as counter:
        torch.testing.assert_close(patch_copy(original)(*inputs)[0], original(*inputs)[0])
    assert counter.counts["rel_attention"] == num_calls


def test_parakeet_returns_the_requested_outputs(device):
    original, features = (
        build_parakeet(device, attn_implementation="eager"),
        make_input(1, 12, 8, device=device),
    )
    model = patch_copy(original)
    for options, num_calls in [
        ({"output_hidden_states": True}, 2),
        ({"return_dict": False}, 2),
        ({"output_attentions": True}, 0),
        ({"is_causal": True}, 0),
    ]:
        with OpCounter() as counter:
            output = model(features, **options)
        assert counter.counts["rel_attention"] == num_calls
        torch.testing.assert_close(output, original(features, **options))
    model.config.output_attentions = True
    assert len(model(features).attentions) == 2


def test_parakeet_for_ctc_is_saved_copied_and_unpatched(device, tmp_path):
    config = transformers.ParakeetCTCConfig(vocab_size=9, pad_token_id=8, encoder_config=SPEECH)
    original = init_model(transformers.ParakeetForCTC(config), device)
    inputs = make_input(2, 22, 8, device=device), make_mask(device, 22, 22, 13)
    model = patch_copy(original)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)

    model = pickle.loads(pickle.dumps(model))
    with sublayers.use_backend("torch"), OpCounter() as counter:
        assert torch.equal(model.generate(*inputs), original.generate(*inputs))
    assert counter.counts == {"rel_attention": 2}
    assert sublayers.patch(model).patched == ["encoder", *(f"encoder.layers.{i}.self_attn" for i in (0, 1))]
    sublayers.unpatch(model)
    assert torch.equal(model(*inputs).logits, original(*inputs).logits)


def test_parakeet_compiles_to_one_graph(device):
    inputs = make_input(2, 22, 8, device=device), make_mask(device, 22, 22, 13)
    original = build_parakeet(device, num_hidden_layers=1)
    assert_compiled_ops(original, lambda model: model(*inputs)[0][0], {"rel_attention": 1})


@pytest.mark.parametrize("owner", ["class", "instance"])
def test_compiled_parakeet_falls_back_after_a_method_is_replaced(owner, device, monkeypatch):
    attention, counter = patch_copy(build_parakeet(device).layers[0].self_attn), CompiledOpCounter()
    inputs = make_input(1, 5, 16, device=device), make_input(1, 9, 16, device=device), None
    torch.compiler.reset()
    compiled = torch.compile(attention, backend=counter, fullgraph=True)
    fused_output = compiled(*inputs)[0]
    if owner == "class":
        monkeypatch.setattr(type(attention).__bases__[-1], "_rel_shift", skip_shift)
    else:
        attention._rel_shift = functools.partial(skip_shift, attention)
    expected = attention(*inputs)[0]
    assert not torch.allclose(expected, fused_output, atol=1e-3)
    torch.testing.assert_close(compiled(*inputs)[0], expected)
    assert counter.counts == {"rel_attention": 1}


def test_parakeet_trains_lora_under_autocast(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "relative_k_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    original = peft.inject_adapter_in_model(config, build_parakeet(device).layers[0].self_attn)

    def call(module, x):
        return module(x, make_input(1, 21, 16, device=device, dtype=x.dtype).expand(2, -1, -1))[0]

    x, ops = make_input(2, 11, 16, device=device), with_backward_ops(rel_attention=1)
    assert_same_results(patch_copy(original), original, x, ops, call=call, autocast=torch.bfloat16)


def build_nemotron(device):
    options = SPEECH | NO_DROPOUT | {"sliding_window": 5, "default_num_lookahead_tokens": 1}
    config = transformers.NemotronAsrStreamingEncoderConfig(**options)
    return init_model(transformers.NemotronAsrStreamingEncoder(config), device)


def test_nemotron_with_padding_and_chunks(device):
    assert_same_attention(
        build_nemotron(device), make_input(2, 22, 8, device=device), TWO_LAYERS, get_unpadded_output
    )


def test_nemotron_streams_with_its_caches(device):
    def run_stream(encoder, features):
        state, frames = {}, []
        for chunk in features.split([3, 4, 4, 4, 4], 1):
            output = encoder(chunk, use_cache=True, **state)
            state = {name: value for name, value in output.items() if not torch.is_tensor(value)}
            frames.append(output.last_hidden_state)
        assert len(state) == 2
        return torch.cat(frames, 1)

    original, features = build_nemotron(device), make_input(2, 19, 8, device=device)
    with torch.no_grad(), sublayers.use_backend("torch"), OpCounter() as counter:
        torch.testing.assert_close(run_stream(patch_copy(original), features), run_stream(original, features))
    assert counter.counts == {"rel_attention": 10}


CONFORMERS = {
    "wav2vec2_conformer": ("Wav2Vec2ConformerEncoder", "Wav2Vec2ConformerConfig"),
    "wav2vec2_bert": ("Wav2Vec2BertEncoder", "Wav2Vec2BertConfig"),
    "seamless_m4t": ("SeamlessM4TConformerEncoder", "SeamlessM4TConfig"),
}


def build_conformer(name, device, **options):
    encoder, config = CONFORMERS[name]
    sizes = SIZES | {"conv_depthwise_kernel_size": 3, "max_source_positions": 16}
    if name == "seamless_m4t":
        sizes |= {f"speech_encoder_{size}": 2 for size in ("layers", "attention_heads", "intermediate_size")}
    options = sizes | {"position_embeddings_type": "relative", "attn_implementation": "sdpa"} | options
    return init_model(
        getattr(import_modeling(name), encoder)(getattr(transformers, config)(**options)), device
    )


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", CONFORMERS)
def test_conformer_with_padding(name, implementation, device):
    def call(encoder, x):
        output = encoder(x.clone(), make_mask(device, 9, 9, 5).bool())
        return getattr(output, "last_hidden_state", output)

    original = build_conformer(name, device, attn_implementation=implementation)
    assert_same_attention(original, make_input(2, 9, 16, device=device), TWO_LAYERS, call)


def test_conformer_falls_back_on_a_bias_or_output_attentions(device):
    original = build_conformer("wav2vec2_conformer", device, attn_implementation="eager").layers[0].self_attn
    x, table, bias = (make_input(*shape, device=device) for shape in [(2, 5, 16), (1, 9, 16), (2, 1, 5, 5)])
    for mask, options in [(bias, {}), (bias > 0, {}), (None, {"output_attentions": True})]:
        output = patch_copy(original)(x, mask, table, **options)
        torch.testing.assert_close(output, original(x, mask, table, **options), rtol=0, atol=0)


def test_wav2vec2_conformer_model_returns_requested_weights(device):
    options = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (3,), "attn_implementation": "eager"}
    config = transformers.Wav2Vec2ConformerConfig(**SIZES, **options)
    model = patch_copy(init_model(transformers.Wav2Vec2ConformerModel(config), device))
    with OpCounter() as counter:
        output = model(make_input(1, 20, device=device))
        with_weights = model(make_input(1, 20, device=device), output_attentions=True)
    assert counter.counts == {"rel_attention": 2}
    assert [weights.shape for weights in with_weights.attentions] == [(1, 2, 9, 9)] * 2
    torch.testing.assert_close(output.last_hidden_state, with_weights.last_hidden_state)


def build_fastspeech2(device):
    sizes = {"encoder_layers": 2, "encoder_linear_units": 8, "hidden_size": 16}
    config = transformers.FastSpeech2ConformerConfig(**sizes)
    encoder = import_modeling("fastspeech2_conformer").FastSpeech2ConformerEncoder(
        config, config.encoder_config
    )
    return init_model(encoder, device)


@pytest.mark.parametrize("weights", [False, True])
def test_fastspeech2_with_padding(weights, device):
    def call(encoder, x):
        mask = make_mask(device, 9, 9, 5)[:, None]
        return encoder(x, mask, output_attentions=weights, return_dict=True).last_hidden_state

    x = make_input(2, 9, 16, device=device)
    assert_same_attention(build_fastspeech2(device), x, {} if weights else TWO_LAYERS, call)


def test_fastspeech2_compiles_to_one_graph(device):
    inputs = make_input(2, 9, 16, device=device), make_mask(device, 9, 9, 5)[:, None]
    assert_compiled_ops(build_fastspeech2(device), lambda encoder: encoder(*inputs)[0], {"rel_attention": 2})


@pytest.mark.parametrize(
    ("build", "name", "tables"),
    [
        (functools.partial(build_parakeet, attention_dropout=0.3), "layers.0.self_attn", 1),
        (
            functools.partial(build_conformer, "wav2vec2_conformer", attention_dropout=0.3),
            "layers.0.self_attn",
            2,
        ),
        (build_fastspeech2, "conformer_layers.0.self_attn", 2),
    ],
    ids=["parakeet", "wav2vec2", "fastspeech2"],
)
def test_attention_dropout_is_applied_in_training(build, name, tables, device):
    attention = patch_copy(build(device).get_submodule(name))
    x, table = make_input(1, 5, 16, device=device), make_input(1, 9, 16, device=device)
    inputs = (x, table) if tables == 1 else (x, None, table)
    with OpCounter() as counter:
        assert torch.equal(attention(*inputs)[0], attention(*inputs)[0])
        assert not torch.equal(attention.train()(*inputs)[0], attention(*inputs)[0])
    assert counter.counts == {"rel_attention": 4}


def test_other_positions_and_implementations_are_reported(device):
    rotary = build_conformer("wav2vec2_conformer", device, position_embeddings_type="rotary")
    assert "'rotary', not 'relative'" in sublayers.patch(rotary).skipped["layers.0.self_attn"]
    flex = build_parakeet(device, attn_implementation="flex_attention")
    assert "'flex_attention'" in sublayers.patch(flex).skipped["layers.0.self_attn"]


def test_a_class_with_overridden_methods_is_skipped(device, monkeypatch):
    attention = build_parakeet(device).layers[0].self_attn
    cls, config = type(attention), attention.config

    class Inherits(cls):
        pass

    class NoShift(cls):
        def _rel_shift(self, scores):
            return scores

    class Scales(cls):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)[0], None

    def get_reason(module):
        return sublayers.patch(module).skipped.get("")

    assert sublayers.patch(Inherits(config, 0)).patched == [""]
    assert get_reason(NoShift(config, 0)) == "NoShift._rel_shift was replaced"
    assert get_reason(Scales(config, 0)) == "Scales is not a supported relative attention"

    monkeypatch.setattr(cls, "forward", functools.wraps(cls.forward)(lambda *args, **kwargs: None))
    assert get_reason(attention) == "ParakeetEncoderAttention.forward was replaced"


def skip_shift(module, scores):
    return scores


@pytest.mark.parametrize("scope", ["class", "instance", "file", "registry"])
def test_a_helper_replaced_after_patching_is_called(scope, device, monkeypatch):
    original = build_parakeet(device, attn_implementation="sdpa" if scope == "registry" else "eager")
    model, features = patch_copy(original), make_input(1, 12, 8, device=device)
    before, modeling = model(features)[0], import_modeling("parakeet")
    cls, eager = modeling.ParakeetEncoderAttention, modeling.eager_attention_forward

    @functools.wraps(eager)
    def attend_with_larger_scale(*args, scaling, **kwargs):
        return eager(*args, scaling=4 * scaling, **kwargs)

    if scope == "class":
        monkeypatch.setattr(cls, "_rel_shift", functools.wraps(cls._rel_shift)(lambda _, scores: scores))
    elif scope == "instance":
        for layer in (*original.layers, *model.layers):
            layer.self_attn._rel_shift = functools.partial(skip_shift, layer.self_attn)
    elif scope == "file":
        monkeypatch.setattr(modeling, "eager_attention_forward", attend_with_larger_scale)
    else:
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend_with_larger_scale)
    assert not torch.allclose(original(features)[0], before, atol=1e-3)
    assert torch.equal(model(features)[0], original(features)[0])
    assert not sublayers.patch(model).patched


@pytest.mark.parametrize(
    ("owner", "name", "implementation"),
    [
        (nn.functional, "scaled_dot_product_attention", "sdpa"),
        (nn.functional, "softmax", "eager"),
        (torch, "matmul", "eager"),
    ],
)
def test_a_pytorch_function_replaced_after_patching_is_called(
    owner, name, implementation, device, monkeypatch
):
    original = build_parakeet(device, attn_implementation=implementation)
    model, features = patch_copy(original), make_input(1, 12, 8, device=device)
    before, function = model(features)[0], getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(function)(lambda *a, **k: 2 * function(*a, **k)))
    assert not torch.allclose(original(features)[0], before, atol=1e-3)
    assert torch.equal(model(features)[0], original(features)[0])
    assert {*sublayers.patch(model).details.values()} == {
        f"nothing is fused while PyTorch's {name} is replaced"
    }


def test_parakeet_supports_per_sample_gradients_by_expanded_weights(device):
    """As Opacus computes them. It has no rule for the two biases, so they are frozen."""

    def compute_gradients(attention):
        attention.bias_u.requires_grad = attention.bias_v.requires_grad = False
        inputs = make_input(3, 5, 16, device=device), make_input(1, 9, 16, device=device).expand(3, -1, -1)
        call_for_per_sample_grads(attention)(*inputs)[0].sin().sum().backward()
        return [p.grad_sample for p in attention.parameters() if p.requires_grad]

    original = build_parakeet(device).layers[0].self_attn
    with OpCounter() as counter:
        torch.testing.assert_close(compute_gradients(patch_copy(original)), compute_gradients(original))
    assert counter.counts == with_backward_ops(rel_attention=1)


def test_report_names_relative_attention_of_other_kinds():
    sizes = {"d_model": 8, "d_kv": 4, "num_heads": 2, "num_layers": 2, "d_ff": 8, "vocab_size": 4}
    long_t5 = transformers.LongT5EncoderModel(transformers.LongT5Config(**sizes))
    reasons = [*sublayers.patch(long_t5).skipped.values()]
    assert reasons.count("LongT5LocalAttention is not a supported relative attention") == 2


def test_parakeet_encoder_with_an_unsupported_submodule_is_skipped(device):
    encoder = build_parakeet(device)
    encoder.layers[1].conv = nn.Identity()
    report = sublayers.patch(encoder)
    assert report.skipped[""] == "its layers.*.conv, Identity, is not supported"
    assert len(report.patched) == 2
