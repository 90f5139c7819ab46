"""Patched attention matches the original on fully masked rows, and in what unknown hooks receive."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.nn import functional as F
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import speech_toolkits
import sublayers
from attention_models import MODELS, WIDTH, ModelCase, make_inputs, make_ragged_mask
from dense_tensors import OpRecorder
from patching import OpCounter, make_input, patch_copy, randomize_parameters, run_forward_backward
from sublayers.adapters.models.attention import common

pytestmark = pytest.mark.quick

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
_PARAKEET = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
_PARAKEET |= {"num_mel_bins": WIDTH, "subsampling_factor": 2, "subsampling_conv_channels": 2}
CASES = MODELS | {
    "parakeet": ModelCase(
        "parakeet", "ParakeetEncoder", "ParakeetEncoderConfig", _PARAKEET, MODELS["wavlm"].run
    )
}
ESPNET = "espnet2.legacy.nets.pytorch_backend.transformer.attention"


@pytest.fixture(autouse=True)
def _fuse_short_inputs(monkeypatch):
    for name in ("_MAX_SHORT_QUERIES", "_MAX_SHORT_SCORES", "_MAX_SHORT_SCORES_CPU"):
        monkeypatch.setattr(common, name, 0)


def build_model(name, device, implementation=None, **options):
    options |= {} if implementation is None else {"attn_implementation": implementation}
    return CASES[name].build(device, **options)


def build_toolkit_layer(module_name, class_name, device, *args, **options):
    return (
        randomize_parameters(
            getattr(speech_toolkits.import_module(module_name), class_name)(*args, **options)
        )
        .to(device)
        .eval()
    )


def make_tokens(device, length=13):
    return make_input(3, length, WIDTH, device=device)


def make_padding_mask(x):
    """Sample 0 has no padding, sample 1 is padded over its last two thirds, and sample 2 is all padding."""
    length = x.shape[1]
    return (torch.arange(length) < torch.tensor([[length], [length // 3], [0]])).to(x.device, torch.long)


def run_padded_batch(model, x):
    mask = make_padding_mask(x)
    if hasattr(model, "decoder"):  # Left padding masks the first rows of causal attention.
        decoder = {"decoder_inputs_embeds": x[:, 2:].flip(1), "decoder_attention_mask": mask[:, 2:].flip(1)}
        output = model(inputs_embeds=x, attention_mask=mask, use_cache=False, **decoder)
        return torch.cat((output.encoder_last_hidden_state, output.last_hidden_state), 1)
    if hasattr(model, "embeddings") or hasattr(model, "word_embedding"):
        return model(inputs_embeds=x, attention_mask=mask)[0]
    options = {"num_lookahead_tokens": 1} if hasattr(model, "_resolve_attn_context") else {}
    output = model(x.clone(), mask.bool(), **options)
    return output if torch.is_tensor(output) else output[0]


class ConstantMaskedRows(TorchFunctionMode):
    """Makes the scores of each row that a finite mask absorbed constant, so that autograd is exact."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.softmax:
            args = args[0].masked_fill(find_absorbed_rows(args[0]), 0), *args[1:]
        elif function is F.scaled_dot_product_attention:
            q, k, v, mask = (*args, kwargs.pop("attn_mask", None))[:4]
            if mask is not None and mask.is_floating_point():
                rows = find_absorbed_rows(mask)
                q, mask = q.masked_fill(rows, 0), mask.masked_fill(rows, 0)
            args = q, k, v, mask
        return function(*args, **kwargs)


def find_absorbed_rows(scores):
    row_max = scores.amax(-1, keepdim=True)
    return (row_max < -1e29) & row_max.isfinite()


def assert_matches_original(original, x, call, num_calls):
    """The output is the original's in float32, and the gradients are the derivatives of that output."""
    model, reference = patch_copy(original), copy.deepcopy(original).double()
    with OpCounter() as counter:
        actual = run_forward_backward(model, x, call)
    assert counter.counts["rel_attention"] == num_calls
    torch.testing.assert_close(actual["output"], call(original, x), rtol=1e-4, atol=1e-4)
    model = patch_copy(reference)
    with ConstantMaskedRows():
        expected = run_forward_backward(reference, x.double(), call)
    torch.testing.assert_close(run_forward_backward(model, x.double(), call), expected, **CLOSE)


_WITH_BOTH_IMPLEMENTATIONS = ("t5", "mt5", "w2v-bert", "wav2vec2-conformer", "seamless")
FINITE_ORIGINALS = [
    *((name, implementation) for name in _WITH_BOTH_IMPLEMENTATIONS for implementation in ("eager", "sdpa")),
    *((name, "eager") for name in ("umt5", "deberta-v1", "deberta-v2", "deberta-v3", "mpnet", "xlnet")),
    *((name, "sdpa") for name in ("seamless-v2", "nemotron", "parakeet")),
]


@pytest.mark.parametrize(("name", "implementation"), FINITE_ORIGINALS)
def test_fully_masked_rows_match_the_original(name, implementation, device):
    original = build_model(name, device, implementation)
    assert_matches_original(original, make_tokens(device), run_padded_batch, CASES[name].num_calls)


def test_eager_parakeet_matches_sdpa_on_padded_frames(device):
    """Releases that mask with `-inf` give NaN under "eager", and the others agree with "sdpa"."""
    x, model = make_tokens(device), patch_copy(build_model("parakeet", device, "eager"))
    expected = run_padded_batch(build_model("parakeet", device, "sdpa"), x)
    torch.testing.assert_close(run_padded_batch(model, x), expected, **CLOSE)


def test_wavlm_is_finite_on_a_fully_masked_sample(device):
    original, x = build_model("wavlm", device), make_tokens(device)
    actual, expected = (run_padded_batch(model, x) for model in (patch_copy(original), original))
    assert actual.isfinite().all()
    torch.testing.assert_close(torch.where(expected.isfinite(), expected, actual), actual, **CLOSE)


@pytest.mark.parametrize("name", ["parakeet", "w2v-bert"])
def test_fully_masked_rows_of_a_dense_mask_match_the_original(name, device):
    original = build_model(name, device, "sdpa")
    original.layers[0].register_forward_hook(lambda *_: None)  # The encoder then builds its dense mask.
    assert_matches_original(original, make_tokens(device), run_padded_batch, 2)


@pytest.mark.parametrize("change", ["inference", "unpatched layer"])
def test_parakeet_padded_frames_match_when_the_original_attention_runs(change, device):
    original, x = build_model("parakeet", device), make_tokens(device)
    model = patch_copy(original)
    if change == "unpatched layer":
        sublayers.unpatch(model.layers[1])
    with torch.set_grad_enabled(change != "inference"):
        torch.testing.assert_close(run_padded_batch(model, x), run_padded_batch(original, x), **CLOSE)


@pytest.mark.parametrize(
    ("fill_value", "has_masked_row", "num_calls"),
    [(torch.finfo(torch.float32).min, True, 1), (-torch.inf, True, 0), (-torch.inf, False, 1)],
)
def test_additive_masks_match_the_original(fill_value, has_masked_row, num_calls, device):
    original, x = build_model("w2v-bert", device).layers[0].self_attn, make_inputs(device)
    mask = torch.full((13, 13), fill_value, device=device).triu(0 if has_masked_row else 1)[None, None]
    with OpCounter() as counter:
        torch.testing.assert_close(patch_copy(original)(x, mask)[0], original(x, mask)[0])
    assert counter.counts["rel_attention"] == num_calls


def test_xlnet_query_stream_with_a_fully_masked_row_matches_the_original(device):
    order = torch.tensor([[3, 0, 5, 1, 4, 2], [5, 4, 3, 2, 1, 0]], device=device)
    perm_mask, target_mapping = order[:, :, None] <= order[:, None], torch.eye(6, device=device)[order]

    def call(model, x):
        masks = {"perm_mask": perm_mask.to(x.dtype), "target_mapping": target_mapping.to(x.dtype)}
        # XLNet's two-stream path does not cast its float32 table.
        encode = functools.partial(type(model).relative_positional_encoding, model)
        model.relative_positional_encoding = lambda *args, **kwargs: encode(*args, **kwargs).to(x.dtype)
        output = model(inputs_embeds=x, **masks)[0]
        del model.relative_positional_encoding
        return output

    assert_matches_original(build_model("xlnet", device), make_inputs(device, 6), call, 4)


@pytest.mark.parametrize("use_sdpa", [False, True])
@pytest.mark.parametrize(("prefix", "table_length"), [("", 25), ("Legacy", 13)])
def test_espnet_fully_masked_rows_match_the_original(prefix, table_length, use_sdpa, device):
    def call(module, x):
        table = make_input(1, table_length, WIDTH, device=device, dtype=x.dtype)
        return module(x, x, x, table, make_padding_mask(x)[:, None])

    original = build_toolkit_layer(ESPNET, f"{prefix}RelPositionMultiHeadedAttention", device, 2, WIDTH, 0.0)
    original.use_sdpa = use_sdpa
    assert_matches_original(original, make_tokens(device), call, 1)


def build_speechbrain_layer(device, **options):
    return build_toolkit_layer("speechbrain.nnet.attention", "RelPosMHAXL", device, WIDTH, 2, **options)


def test_speechbrain_with_a_finite_mask_and_left_padding_matches_the_original(device):
    original, x = build_speechbrain_layer(device), make_tokens(device)
    lookahead = torch.full((13, 13), torch.finfo(x.dtype).min, device=device).triu(1)
    inputs = x, x, x, make_input(1, 25, WIDTH, device=device), make_padding_mask(x).flip(1) == 0, lookahead
    torch.testing.assert_close(patch_copy(original)(*inputs), original(*inputs))


def test_speechbrain_returns_the_weights_after_dropout(device):
    module, x = patch_copy(build_speechbrain_layer(device, dropout=0.5)).train(), make_inputs(device)
    with OpCounter() as counter:
        output, weights = module(x, x, x, make_input(1, 25, WIDTH, device=device))
    assert counter.counts["rel_attention"] == 1
    assert 0.4 < (weights == 0).float().mean() < 0.6
    v = F.linear(x, module.in_proj_weight).unflatten(-1, (2, -1)).chunk(3, -1)[2].transpose(1, 2)
    torch.testing.assert_close(output, module.out_proj((weights @ v).transpose(1, 2).flatten(2)))


def test_dropout_applies_to_the_uniform_weights_of_a_fully_masked_row(device):
    """With one-hot values, the output of a query is its row of weights."""
    key_length, dropout_p = 32, 0.25
    v = torch.eye(key_length, device=device).expand(50, 2, -1, -1)
    spec = common.MaskSpec(torch.zeros(50, key_length, dtype=torch.bool, device=device))
    torch.manual_seed(0)
    weights = common.call_attention(
        v, v, v, None, mask=spec.add_mean_fallback(key_length), dropout_p=dropout_p
    )
    is_dropped = weights == 0
    assert is_dropped.float().mean().item() == pytest.approx(dropout_p, abs=0.03)
    torch.testing.assert_close(weights, ~is_dropped / (key_length * (1 - dropout_p)))


def test_the_mean_fallback_saves_one_more_output_for_backward(device):
    def count_saved_bytes(spec):
        def record(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            output = F.linear(common.call_attention(q, q, q, None, mask=spec), weight)
        assert output.requires_grad
        return sum(storages.values())

    q = make_input(2, 40, 2, 16, device=device).transpose(1, 2).requires_grad_()
    weight = make_input(32, 32, device=device).requires_grad_()
    spec = common.MaskSpec(torch.ones(2, 40, dtype=torch.bool, device=device))
    spec_with_fallback = spec.add_mean_fallback(40)
    added_bytes = count_saved_bytes(spec_with_fallback) - count_saved_bytes(spec)
    assert added_bytes == q.nbytes + spec_with_fallback.has_key.nbytes


@pytest.mark.parametrize("name", ["t5", "mpnet", "w2v-bert", "parakeet"])
def test_fully_masked_rows_need_no_dense_tensor_and_no_synchronisation(name, device):
    model = patch_copy(build_model(name, device))
    x = make_tokens(device, 400 if name == "parakeet" else 200).requires_grad_()
    with OpRecorder(200) as recorder:
        run_padded_batch(model, x).sum().backward()
    assert (recorder.dense, recorder.num_syncs) == ([], 0)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["t5", "parakeet"])
def test_fully_masked_rows_compile_to_one_graph_with_output_capture_hooks(name, device):
    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    original, x, targets = build_model(name, device), make_tokens(device), []
    model = patch_copy(original)
    CASES[name].run(
        model, make_inputs(device), output_hidden_states=True
    )  # This installs transformers' hooks.
    torch.compiler.reset()
    output = run_padded_batch(torch.compile(model, backend=backend, fullgraph=True), x)
    assert targets.count("sublayers.rel_attention.default") == CASES[name].num_calls
    torch.testing.assert_close(output, run_padded_batch(original, x), **CLOSE)


def copy_hook_argument(value):
    """A tensor is compared by value. `assert_close` takes no other object, so those become None."""
    return value.clone() if torch.is_tensor(value) else None


def record_calls(case, model, x, names):
    """The arguments and outputs that forward hooks on the modules `names` receive in one call."""

    def record(name, module, *values):
        calls[name].append(tree_map(copy_hook_argument, values))

    calls = {name: [] for name in names}
    with contextlib.ExitStack() as hooks, torch.no_grad(), sublayers.use_backend("torch"):
        for name in names:
            hook = functools.partial(record, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        case.run(model, x)
    return calls


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "eager") for name in ("t5", "umt5", "w2v-bert", "wav2vec2-conformer")),
        *((name, None) for name in ("deberta-v1", "deberta-v2", "deberta-v3", "mpnet", "xlnet")),
        *((name, None) for name in ("wavlm", "granite")),
        *((name, "sdpa") for name in ("seamless-v2", "nemotron", "parakeet")),
    ],
)
def test_a_forward_hook_on_any_module_receives_the_originals_values(name, implementation, device):
    case, original, x = CASES[name], build_model(name, device, implementation), make_inputs(device)
    model = patch_copy(original)
    # The second layer repeats the first.
    names = [
        path
        for path, _ in original.named_modules()
        if not any(f"{layers}.1" in path for layers in ("block", "layers", "encoder.layer"))
    ]
    expected = record_calls(case, original, x, names)
    for path in filter(expected.get, names):
        actual = record_calls(case, model, x, [path])
        torch.testing.assert_close(actual, {path: expected[path]}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["parakeet", "nemotron"])
def test_a_hook_on_an_eager_layer_receives_the_weights(name, device):
    original, x, weights = build_model(name, device, "eager").layers[0].self_attn, make_inputs(device), []
    for module in (patch_copy(original), original):
        module.register_forward_hook(lambda module, args, output: weights.append(output[1]))
        module(x, make_input(2, 25, WIDTH, device=device))
    assert weights[0].shape == (2, 2, 13, 13)
    torch.testing.assert_close(*weights)


def install_hook(kind, attention, observe):
    """Pass the output of `attention`, or its gradient, to `observe`."""
    if kind == "global forward hook":
        return torch_module.register_module_forward_hook(
            lambda module, args, output: observe(output) if module is attention else None
        )
    if kind == "backward hook":
        return attention.register_full_backward_hook(lambda module, _, grad_output: observe(grad_output))
    if kind == "forward wrapper":
        forward = attention.forward
        attention.forward = lambda *args, **kwargs: observe(output := forward(*args, **kwargs)) or output
    else:
        hooks = pytest.importorskip("accelerate.hooks")

        class Observer(hooks.ModelHook):
            def post_forward(self, module, output):
                return observe(output) or output

        hooks.add_hook_to_module(attention, hooks.SequentialHook(hooks.ModelHook(), Observer()))
    return contextlib.nullcontext()


@pytest.mark.parametrize("kind", ["global forward hook", "backward hook", "forward wrapper", "accelerate"])
@pytest.mark.parametrize(
    ("name", "path"), [("t5", "encoder.block.0.layer.0.SelfAttention"), ("w2v-bert", "layers.0.self_attn")]
)
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_other_kinds_of_hook_receive_the_originals_values(name, path, kind, device):
    original, observed = build_model(name, device, "eager"), []
    for model in (patch_copy(original), original):
        with install_hook(kind, model.get_submodule(path), observed.append):
            CASES[name].call(model, make_inputs(device).requires_grad_()).sin().sum().backward()
    torch.testing.assert_close(*observed, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
def test_a_hook_during_one_pass_of_a_checkpoint_leaves_the_gradient_unchanged(hooked_pass, reentrant, device):
    def add_hook_during(current_pass):
        is_hooked = current_pass == hooked_pass
        return attention.register_forward_hook(lambda *_: None) if is_hooked else contextlib.nullcontext()

    def compute_gradient(wrap):
        x = make_inputs(device).requires_grad_()
        torch.manual_seed(0)
        with add_hook_during("forward"):
            output = wrap(lambda x: attention(x)[0], x)
        with add_hook_during("backward"):
            output.sin().sum().backward()
        return x.grad

    original = build_model("w2v-bert", device, "eager", attention_dropout=0.5).layers[0].self_attn
    attention = patch_copy(original).train()
    actual = compute_gradient(functools.partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(actual, compute_gradient(lambda function, x: function(x)))


def test_espnet_stores_its_weights_for_a_global_hook(device):
    original = build_toolkit_layer(ESPNET, "RelPositionMultiHeadedAttention", device, 2, WIDTH, 0.0)
    module, x = patch_copy(original), make_inputs(device)
    with torch_module.register_module_forward_hook(lambda *_: None):
        for attention in (module, original):
            attention(x, x, x, make_input(1, 25, WIDTH, device=device), make_ragged_mask(x)[:, None])
    torch.testing.assert_close(module.attn, original.attn)


def test_speechbrain_weights_get_a_gradient_in_a_forward_hook(device):
    original, x, gradients = build_speechbrain_layer(device), make_inputs(device), []
    for module in (patch_copy(original), original):
        module.register_forward_hook(lambda module, args, output: output[1].retain_grad())
        output, weights = module(x, x, x, make_input(1, 25, WIDTH, device=device))
        output.sin().sum().backward()
        gradients.append(weights.grad)
    assert gradients[1] is not None
    torch.testing.assert_close(*gradients)


def test_fusion_resumes_when_a_hook_is_removed_and_the_report_names_it(device):
    def count_op_calls():
        with OpCounter() as counter:
            model(inputs_embeds=make_inputs(device))
        return counter.counts["rel_attention"]

    model = patch_copy(build_model("t5", device).encoder)
    attention = model.block[0].layer[0].SelfAttention
    with attention.relative_attention_bias.register_forward_hook(lambda *_: None):
        assert "its relative_attention_bias has a hook" in sublayers.patch(model).details[""]
        assert count_op_calls() == 0
    assert count_op_calls() == 2


def test_compiled_layers_do_not_count_as_hooked(device):
    model = patch_copy(build_model("w2v-bert", device))
    model.layers[0] = torch.compile(model.layers[0], backend="eager")
    assert sublayers.patch(model).details[""] == "padding mask in linear memory"
