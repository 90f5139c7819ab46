"""Transformer-XL: recurrence, the cache, the adaptive vocabulary and generation. All in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from patching import randomize_parameters
from sublayers import models
from sublayers.nn import AttentionCache

VOCABULARIES = {
    "no clusters": {"cutoffs": ()},
    "clusters": {"cutoffs": (8, 14)},
    "narrowing clusters": {"cutoffs": (8, 14), "div_val": 2},
}


def build_xl(device="cpu", **overrides):
    sizes = {"vocab_size": 20, "depth": 2, "width": 16, "heads": 2, "hidden": 24, "memory_length": None}
    model = randomize_parameters(models.create("txl_enwik8_base", **sizes | overrides))
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.weight.data += 1
    return model.to(device, torch.float64).eval()


@pytest.fixture
def tokens(device):
    return torch.randint(20, (2, 23), generator=torch.Generator().manual_seed(1)).to(device)


def run_segments(model, tokens, length, use_cache):
    memory, outputs = None, []
    with torch.set_grad_enabled(not use_cache):
        for segment in tokens.split(length, 1):
            output, memory = model(segment, memory)
            outputs.append(output)
    assert all(isinstance(layer, AttentionCache) == use_cache for layer in memory)
    return torch.cat(outputs, 1)


def run_reference(model, tokens, mask_fn, clamp_len):
    """The paper's equations on an entire sequence, where query i attends to key j if `mask_fn(i, j)`."""
    table, width, heads = model.vocabulary.tables[0], 16, 2
    i, j = torch.meshgrid(2 * [torch.arange(tokens.shape[1], device=tokens.device)], indexing="ij")
    frequencies = 10000 ** -(torch.arange(0, width, 2).to(table) / width)
    angles = (i - j).clamp(max=clamp_len)[..., None] * frequencies
    x = table[tokens] * width**0.5
    for block in model.blocks:
        attention, ffn = block.attention, block.feed_forward
        q, k, v = (
            f(x).unflatten(-1, (heads, -1)) for f in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        r = attention.r_proj(torch.cat((angles.sin(), angles.cos()), -1)).unflatten(-1, (heads, -1))
        scores = torch.einsum("bihd,bjhd->bhij", q + model.content_bias, k)
        scores += torch.einsum("bihd,ijhd->bhij", q + model.position_bias, r)
        weights = (
            (scores / (width / heads) ** 0.5).masked_fill((j > i) | ~mask_fn(i, j), -torch.inf).softmax(-1)
        )
        x = block.attention_norm(
            x + attention.out_proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        )
        x = block.feed_forward_norm(x + ffn.fc2(ffn.fc1(x).relu()))
    return F.linear(x, table, model.vocabulary.biases[0]).log_softmax(-1)


@pytest.mark.quick
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("length", [1, 5])
def test_segments_with_full_memory_equal_one_pass(length, use_cache, tokens, device):
    model = build_xl(device)
    torch.testing.assert_close(run_segments(model, tokens, length, use_cache), model(tokens)[0])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("options", "mask_fn"),
    [
        ({"memory_length": 0}, lambda i, j: j >= i // 5 * 5),
        ({"memory_length": 7}, lambda i, j: j >= i // 5 * 5 - 7),
        ({"memory_length": 7, "same_length": True}, lambda i, j: i - j < 7),
        ({"memory_length": 9, "same_length": True, "clamp_len": 4}, lambda i, j: i - j < 9),
    ],
    ids=["no memory", "short memory", "same_length", "clamp_len"],
)
def test_limited_memory_matches_the_reference(options, mask_fn, use_cache, tokens, device):
    model = build_xl(device, memory_length=2, same_length=True, clamp_len=1)
    model.set_memory(**{"same_length": False, "clamp_len": None} | options)
    expected = run_reference(model, tokens, mask_fn, options.get("clamp_len", 99))
    torch.testing.assert_close(run_segments(model, tokens, 5, use_cache), expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    "change", [{}, {"memory_length": 7}, {"same_length": False}, {"clamp_len": None}], ids=str
)
def test_set_memory_keeps_omitted_arguments(change, tokens, device):
    options = {"memory_length": 4, "same_length": True, "clamp_len": 2}
    model = build_xl(device, **options)
    model.set_memory(**change)
    expected = run_segments(build_xl(device, **options | change), tokens, 5, use_cache=True)
    torch.testing.assert_close(run_segments(model, tokens, 5, use_cache=True), expected)


@pytest.mark.quick
@pytest.mark.parametrize(("memory_length", "is_compiled"), [(None, False), (6, False), (None, True)])
@torch.no_grad()
def test_memory_is_unmodified_by_each_branch(memory_length, is_compiled, tokens, device):
    model = build_xl(device, memory_length=memory_length, same_length=memory_length is not None, depth=1)
    run_model = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    _, memory = model(tokens[:, :8])
    _, memory = model(tokens[:, 8:9], memory)  # Its buffers now have spare capacity.
    _, alias = model(tokens[:, :0], memory)
    texts = [torch.cat((tokens[:, :9], (tokens[:, 9:11] + shift) % 20), 1) for shift in range(3)]
    memories = [memory, memory, alias]
    for index in (9, 10):
        for branch, text in enumerate(texts):
            actual, memories[branch] = run_model(text[:, index, None], memories[branch])
            torch.testing.assert_close(actual, model(text)[0][:, index, None])
    assert memory[0].length == (memory_length or 9)


@pytest.mark.quick
@pytest.mark.parametrize("memory_length", [None, 20])
@torch.no_grad()
def test_one_stream_copies_each_token_a_constant_number_of_times(memory_length, tokens, device):
    model, memory, buffer, num_copied = build_xl(device, depth=1, memory_length=memory_length), None, None, 0
    for _ in range(100):
        _, memory = model(tokens[:, :1], memory)
        if memory[0]._tokens.keys is not buffer:
            buffer, num_copied = memory[0]._tokens.keys, num_copied + memory[0].length
    assert num_copied <= 3 * 100


@pytest.mark.quick
@torch.no_grad()
def test_memory_raises_after_load_state_dict(tokens, device):
    model = build_xl(device)
    _, memory = model(tokens)
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    with pytest.raises(RuntimeError, match=r"weights changed .* memory=None"):
        model(tokens, memory)


def test_memory_is_detached_and_the_shared_biases_get_gradients(tokens, device):
    model = build_xl(device, memory_length=4).train()
    _, memory = model(tokens[:, :9])
    assert [(layer.shape, layer.requires_grad) for layer in memory] == 2 * [((2, 4, 16), False)]
    model(tokens[:, 9:-1], memory, targets=tokens[:, 10:])[0].sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_cache_projects_each_token_and_the_table_once(tokens, device):
    model, rows = build_xl(device, memory_length=4, same_length=True), {"k_proj": [], "r_proj": []}
    for name, lengths in rows.items():
        projection = model.blocks[1].attention.get_submodule(name)
        projection.register_forward_hook(
            lambda _, args, __, lengths=lengths: lengths.append(args[0].shape[-2])
        )
    run_segments(model, tokens, 5, use_cache=True)
    assert rows == {"k_proj": [5, 5, 5, 5, 3], "r_proj": [4]}


@pytest.mark.parametrize("options", VOCABULARIES.values(), ids=VOCABULARIES)
def test_losses_match_the_normalised_log_probabilities(options, tokens, device):
    model, targets = build_xl(device, **options), tokens.flip(1)
    log_probabilities, losses = model(tokens)[0], model(tokens, targets=targets)[0]
    torch.testing.assert_close(log_probabilities.exp().sum(-1), torch.ones_like(losses))
    expected = F.nll_loss(log_probabilities.mT, targets, reduction="none")
    torch.testing.assert_close(losses, expected)
    gradients = (torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (losses, expected))
    torch.testing.assert_close(*gradients)


def test_adaptive_embedding_projects_each_cluster_table(device):
    vocabulary = build_xl(device, **VOCABULARIES["narrowing clusters"]).vocabulary
    assert [table.shape for table in vocabulary.tables] == [(8, 16), (6, 8), (6, 4)]
    rows = [
        table @ matrix.T for table, matrix in zip(vocabulary.tables, vocabulary.projections, strict=False)
    ]
    torch.testing.assert_close(vocabulary(torch.arange(20, device=device)), 4 * torch.cat(rows))


def test_a_cluster_without_targets_still_gets_gradients(tokens, device):
    """DistributedDataParallel waits for every parameter's."""
    model = build_xl(device, **VOCABULARIES["narrowing clusters"])
    model(tokens % 8, targets=tokens % 8)[0].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-9}])
def test_greedy_generation_selects_the_argmax(options, tokens, device):
    model = build_xl(device, memory_length=6, same_length=True, **VOCABULARIES["clusters"])
    generated = model.generate(tokens, 9, **options)
    assert torch.equal(generated, model(torch.cat((tokens, generated), 1))[0][:, 22:-1].argmax(-1))


def test_sampling_matches_top_k_with_temperature(tokens, device):
    model, prompt = build_xl(device), tokens[:1, :2]
    scores, top_tokens = model(prompt)[0][0, -1].detach().topk(5)
    expected = scores.new_zeros(20).scatter(0, top_tokens, (scores / 0.5).softmax(0))
    samples = [
        model.generate(
            prompt.expand(2000, -1),
            1,
            temperature=0.5,
            top_k=5,
            generator=torch.Generator(device).manual_seed(0),
        )
        for _ in range(2)
    ]
    assert torch.equal(*samples)
    assert (samples[0].flatten().bincount(minlength=20) / 2000 - expected).abs().max() < 0.04


TOKENS = torch.zeros(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: build_xl(cutoffs=(8, 8)), ValueError, r"cutoffs must increase.*=20\), got \(8, 8\)"),
        (lambda: build_xl(cutoffs=(8, 14), div_val=5), ValueError, "div_val=5 reduces width=16 to 0"),
        (lambda: build_xl(heads=3), ValueError, "heads must divide width, 16, got 3"),
        (lambda: build_xl(same_length=True), TypeError, "with same_length, memory_length must be a positive"),
        (
            lambda: build_xl().set_memory(-1),
            ValueError,
            "memory_length must be an integer of at least 0, got -1",
        ),
        (
            lambda: build_xl()(TOKENS, targets=TOKENS + 20),
            ValueError,
            "targets must be -100 or from 0 to 19, got 20",
        ),
        (
            lambda: build_xl()(TOKENS, targets=TOKENS[:1]),
            ValueError,
            r"targets must .* \[2, 5\], got \[1, 5\]",
        ),
        (lambda: build_xl()(TOKENS, [None]), ValueError, "each of 2 layers, got 1 entries"),
        (
            lambda: build_xl()(TOKENS, build_xl()(TOKENS[:1])[1]),
            ValueError,
            r"memory must have the shape \[2, M, 16\]",
        ),
        (lambda: build_xl().generate(TOKENS[:, :0], 3), ValueError, "prompt must have at least one token"),
        (lambda: build_xl().generate(TOKENS, 3, temperature=-1), ValueError, "temperature must be"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
