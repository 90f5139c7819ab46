"""Padding, ignored targets, caches and generation in Transformer-XL and the sandwich. All in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn import functional as F

from patching import randomize_parameters
from sublayers import models
from sublayers.nn import RelativeAttention

SIZES = {"vocab_size": 20, "width": 16, "heads": 2, "hidden": 24}
parametrize_models = pytest.mark.parametrize("name", ["txl", "sandwich"])


def build_model(name, device="cpu", **overrides):
    if name == "sandwich":
        model = models.Sandwich(**SIZES | {"order": "sfsf", "feed_forward": "swiglu"} | overrides)
    else:
        model = models.TransformerXL(
            **SIZES | {"depth": 2, "memory_length": None, "cutoffs": (8,)} | overrides
        )
    for module in randomize_parameters(model).modules():
        if isinstance(module, nn.LayerNorm):
            module.weight.data += 1
    return model.to(device, torch.float64).eval()


def run_model(model, tokens, **kwargs):
    output = model(tokens, **kwargs)
    return output if isinstance(model, models.Sandwich) else output[0]


@pytest.fixture
def tokens(device):
    return torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(1)).to(device)


@pytest.fixture
def padded(tokens):
    """-1 pads the second row on the left and the third on the right."""
    padded = tokens.clone()
    padded[1, :5] = padded[2, 7:] = -1
    return padded


def test_create_returns_the_exported_classes():
    classes = {type(models.create(name, device="meta")) for name in ("mixer_s32", "gmlp_ti16", "amlp_base")}
    assert classes == {models.Mixer, models.ImageGMLP, models.TextGMLP}


@pytest.mark.quick
@parametrize_models
def test_padding_changes_no_loss_and_no_gradient(name, tokens, padded, device):
    model, mask, targets = build_model(name, device), padded >= 0, tokens.flip(1)
    losses = run_model(model, padded, token_mask=mask, targets=targets.where(mask, 99))
    rows = [(ids[keep][None], row[keep][None]) for ids, row, keep in zip(tokens, targets, mask, strict=True)]
    expected = torch.cat([run_model(model, ids, targets=row)[0] for ids, row in rows])
    torch.testing.assert_close(losses[mask], expected)
    assert not losses[~mask].any()
    gradients = (torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (losses, expected))
    torch.testing.assert_close(*gradients)


@parametrize_models
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_losses_ignore_targets_as_cross_entropy_does(name, dtype, tokens, device):
    model, targets = build_model(name, device), tokens.flip(1).where(tokens % 3 > 0, -100)
    losses = run_model(model, tokens.to(dtype), targets=targets.to(dtype))
    expected = F.cross_entropy(run_model(model, tokens).mT, targets, reduction="none")
    torch.testing.assert_close(losses, expected)
    gradients = (torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (losses, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("options", [{}, {"memory_length": 5, "same_length": True}], ids=str)
@pytest.mark.parametrize("padding", [slice(0, 3), slice(4, 6)], ids=["first segment", "second segment"])
def test_memory_carries_the_mask(use_cache, options, padding, tokens, device):
    model, memory, outputs = build_model("txl", device, **options), None, []
    tokens[1, padding] = -1
    with torch.set_grad_enabled(not use_cache):
        for segment in tokens.split(3, 1):
            output, memory = model(segment, memory, token_mask=segment >= 0 if segment.min() < 0 else None)
            outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, 1), model(tokens, token_mask=tokens >= 0)[0])


def test_mask_reaches_attention_inside_a_wrapper(padded, device):
    model = build_model("sandwich", device)
    expected = model(padded, padded >= 0)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, RelativeAttention))
    torch.testing.assert_close(model(padded, padded >= 0), expected)


@pytest.mark.quick
@torch.no_grad()
def test_sandwich_cache_equals_one_pass_and_projects_each_token_once(padded, device):
    model, cache, lengths = build_model("sandwich", device), models.SandwichCache(), []
    expected = model(padded, padded >= 0)
    model.blocks[2].inner.k_proj.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    outputs = [
        model(segment, segment >= 0 if segment.min() < 0 else None, cache=cache)
        for segment in padded.split([5, 1, 1, 4, 1], 1)
    ]
    torch.testing.assert_close(torch.cat(outputs, 1), expected)
    assert (cache.length, lengths) == (12, [5, 1, 1, 4, 1])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
@torch.no_grad()
def test_copy_of_a_sandwich_cache_is_independent(duplicate, tokens, device):
    model, cache = build_model("sandwich", device), models.SandwichCache()
    for segment in tokens[:, :9].split(8, 1):  # The second leaves spare capacity.
        model(segment, cache=cache)
    texts = {cache: tokens, duplicate(cache): torch.cat((tokens[:, :9], 19 - tokens[:, 9:]), 1)}
    for index in (9, 10):
        for branch, text in texts.items():
            torch.testing.assert_close(model(text[:, index, None], cache=branch), model(text)[:, index, None])


@torch.no_grad()
def test_sandwich_cache_is_unchanged_by_a_call_that_raises(tokens, device):
    model, cache = build_model("sandwich", device), models.SandwichCache()
    model(tokens[:, :8], cache=cache)
    with model.blocks[3].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(tokens[:, :2], cache=cache)
    torch.testing.assert_close(model(tokens[:, 8:], cache=cache), model(tokens)[:, 8:])
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="weights changed"):
        model(tokens, cache=cache)


def test_sandwich_generates_the_argmax(tokens, device):
    model = build_model("sandwich", device)
    model.embedding.weight.data *= 0.05  # Or tied embeddings would predict the input token.
    generated = model.generate(tokens, 9, temperature=0)
    assert torch.equal(generated, model(torch.cat((tokens, generated), 1))[:, 11:-1].argmax(-1))
    assert (generated[:, 1:] != generated[:, :-1]).any()


@pytest.mark.parametrize(("name", "options"), [("sandwich", {}), ("txl", {}), ("txl", {"memory_length": 3})])
def test_padded_prompts_give_the_hidden_states_of_unpadded_ones(name, options, padded, device):
    model, outputs = build_model(name, device, **options), []
    model.blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output[:, -1]))
    generated = model.generate(padded, 4, temperature=0, token_mask=padded >= 0)
    hidden = torch.stack(outputs[-4:], 1)
    for index, prompt in enumerate(padded):
        assert torch.equal(generated[index], model.generate(prompt[prompt >= 0][None], 4, temperature=0)[0])
        torch.testing.assert_close(hidden[index], torch.cat(outputs[-4:]))


@pytest.mark.parametrize(
    ("name", "options", "prompt_length", "backend"),
    [
        pytest.param("txl", {"depth": 1, "memory_length": 64}, 8, "eager", marks=pytest.mark.quick),
        *(
            pytest.param(*values, marks=pytest.mark.full)
            for values in (
                ("txl", {"memory_length": 512}, 8, "aot_eager"),
                ("txl", {"depth": 1}, 1, "eager"),
                ("txl", {"depth": 1, "memory_length": 32, "same_length": True, "clamp_len": 9}, 1, "eager"),
                ("txl", {"depth": 1, "memory_length": 32}, 40, "eager"),
                ("sandwich", {"order": "sf"}, 8, "eager"),
            )
        ),
    ],
    ids=str,
)
@torch.no_grad()
def test_compiled_decoding_of_600_tokens_takes_at_most_5_graphs(
    name, options, prompt_length, backend, device
):
    torch.compiler.reset()
    model, graphs = build_model(name, device, **options), []
    text = torch.randint(20, (2, prompt_length + 600), generator=torch.Generator().manual_seed(1)).to(device)

    def compile_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def decode_text(module):
        memory, cache = None, models.SandwichCache()
        for segment in text.split([prompt_length, *600 * [1]], 1):
            output, memory = (
                module(segment, memory) if name == "txl" else (module(segment, cache=cache), None)
            )
            yield output

    compiled = torch.compile(model, fullgraph=True, backend=compile_graph)
    torch.testing.assert_close(*(torch.cat(list(decode_text(module)), 1) for module in (compiled, model)))
    assert len(graphs) <= 5


TOKENS = torch.zeros(2, 5, dtype=torch.int64)
MASK = torch.tensor([[True], [False]]).expand(2, 5)


@parametrize_models
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"targets": TOKENS - 1}, ValueError, "targets must be -100 or from 0 to 19, got -1"),
        ({"targets": TOKENS.float()}, TypeError, "targets must be a tensor of torch.int64"),
        ({"targets": TOKENS[:1]}, ValueError, r"targets must .* \[2, 5\], got \[1, 5\]"),
        ({"token_mask": TOKENS}, TypeError, "token_mask must be torch.bool"),
        ({"token_mask": MASK[:1]}, ValueError, r"token_mask must .* \[2, 5\], got \[1, 5\]"),
    ],
)
def test_bad_masks_and_targets(name, arguments, error, message):
    with pytest.raises(error, match=message):
        build_model(name)(TOKENS, **arguments)


def test_bad_caches_and_prompts():
    sandwich, txl, cache = build_model("sandwich"), build_model("txl"), models.SandwichCache()
    with pytest.raises(ValueError, match=r"got none in the rows \[1\]"):
        sandwich.generate(TOKENS, 1, token_mask=MASK)
    with pytest.raises(ValueError, match="each of 2 layers, got Tensor"):
        txl(TOKENS, MASK)
    with pytest.raises(ValueError, match=r"mask of the earlier tokens .* \[2, 0\], got \[2, 5\]"):
        txl(TOKENS, [None, None, MASK])
    with pytest.raises(TypeError, match="cache must be a SandwichCache or None, got list"):
        sandwich(TOKENS, cache=[])
    with pytest.raises(ValueError, match=r"use it under torch\.no_grad"):
        sandwich(TOKENS, cache=cache)
    with torch.no_grad():
        sandwich(TOKENS, cache=cache)
        with pytest.raises(ValueError, match="cache must be of a model with 2 blocks, got 4"):
            build_model("sandwich", order="sf")(TOKENS, cache=cache)
