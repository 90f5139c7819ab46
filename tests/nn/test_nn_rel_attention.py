import copy
import pickle

import pytest
import torch
from torch import nn

from patching import assert_same_results, randomise, sample
from sublayers.nn import AttentionCache, RelativeAttention

pytestmark = pytest.mark.quick


class Paper(RelativeAttention):
    """Equation by equation from section 3.3 of the paper, with a sinusoid for every pair of tokens."""

    def forward(self, x, memory=None, key_mask=None):
        context = x if memory is None else torch.cat((memory, x), 1)
        keys = torch.arange(context.shape[1], device=x.device)
        distance = keys[-x.shape[1] :, None] - keys
        left, right = self.window or (99, 99)
        keep = (distance <= left) & (distance >= (0 if self.causal else -right))
        if key_mask is not None:
            keep = keep & key_mask[:, None, None]
        if self.clamp_len is not None:
            distance = distance.clamp(-self.clamp_len, self.clamp_len)
        steps = torch.arange(0, self.features, 2, dtype=torch.float64, device=x.device)
        angles = distance[..., None] * 10000 ** (-steps / self.features)
        sinusoids = torch.cat((angles.sin(), angles.cos()), -1)[..., : self.features].to(x.dtype)
        projected = self.q_proj(x), self.k_proj(context), self.v_proj(context), self.r_proj(sinusoids)
        q, k, v, r = (tensor.unflatten(-1, (self.heads, -1)) for tensor in projected)
        scores = torch.einsum("bihd,bjhd->bhij", q + self.content_bias, k)
        scores = scores + torch.einsum("bihd,ijhd->bhij", q + self.position_bias, r)
        weights = (scores * self.head_size**-0.5).masked_fill(~keep, -torch.inf).softmax(-1)
        return self.out_proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


def layer(device, cls=RelativeAttention, features=12, **options):
    return randomise(cls(features, 2, device=device, **options))


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ({}, 0),
        ({"causal": True, "head_size": 5, "features": 9}, 6),
        ({"causal": True, "window": (5, 0), "clamp_len": 3}, 6),
        ({"window": (4, 2), "clamp_len": 1}, 3),
    ],
    ids=["two-sided", "memory", "same-length", "clamped-both-ways"],
)
def test_matches_the_paper(device, options, memory):
    module, paper = layer(device, **options), layer(device, Paper, **options)
    key_mask = torch.ones(2, memory + 7, dtype=torch.bool, device=device)
    key_mask[1, 1] = False

    def call(attention, tokens):
        return attention(tokens[:, memory:], tokens[:, :memory] if memory else None, key_mask=key_mask)

    tokens = sample(2, memory + 7, module.features, device=device)
    ops = {"rel_attention": 1, "rel_attention_backward": 1}
    assert_same_results(module, paper, tokens, ops, call=call, backend="auto")


def test_positions_past_256_stay_distinct_in_bfloat16(device):
    module = layer(device, causal=True, dtype=torch.bfloat16)
    seen = []
    module.r_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tokens = sample(1, 600, 12, device=device, dtype=torch.bfloat16)
    module(tokens[:, -1:], tokens[:, :-1])
    expected = torch.arange(599, -1, -1, dtype=torch.float64, device=device).sin()
    torch.testing.assert_close(seen[0][:, 0].double(), expected, rtol=0, atol=2**-8)


@pytest.mark.parametrize("memory_length", [None, 0, 5])
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (3, 0), "clamp_len": 2}, {"bias": True}])
@torch.no_grad()
def test_cache_gives_the_results_of_memory(device, options, memory_length):
    module, cache = layer(device, **options), AttentionCache(memory_length)
    tokens, done = sample(2, 30, 12, device=device), 0
    for segment in tokens.split([3, 1, 1, 0, 4, 9, 1, 1, 1, 2, 7], 1):
        held = done if memory_length is None else min(done, memory_length)
        assert cache.length == held
        expected = module(segment, tokens[:, done - held : done])
        torch.testing.assert_close(module(segment, cache=cache), expected)
        done += segment.shape[1]


@torch.no_grad()
def test_cache_projects_each_token_once_and_the_table_rarely(device):
    module, cache = layer(device, causal=True), AttentionCache()
    rows = {module.k_proj: [], module.r_proj: []}
    for child in rows:
        child.register_forward_pre_hook(lambda child, inputs: rows[child].append(inputs[0].shape[-2]))
    for token in sample(1, 100, 12, device=device).split(1, 1):
        module(token, cache=cache)
    assert sum(rows[module.k_proj]) == 100
    assert sum(rows[module.r_proj]) < 500


@torch.no_grad()
def test_cache_follows_a_change_of_clamp_len(device):
    module, cache, tokens = layer(device, causal=True), AttentionCache(0), sample(1, 6, 12, device=device)
    module(tokens, cache=cache)
    module.clamp_len = 1
    torch.testing.assert_close(module(tokens, cache=cache), module(tokens))


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was(device):
    module, cache, tokens = layer(device, causal=True), AttentionCache(), sample(2, 6, 12, device=device)
    module(tokens[:, :4], cache=cache)
    with pytest.raises(ValueError, match=r"key_mask must have the shape \[B, Lk\] = \[2, 6\]"):
        module(tokens[:, :2], cache=cache, key_mask=torch.ones(2, 2, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match=r"cache holds .* \[2, 4, 12\].* gives .* \[1, 6, 12\]"):
        module(tokens[:1], cache=cache)
    torch.testing.assert_close(module(tokens[:, 4:], cache=cache), module(tokens)[:, 4:])


@pytest.mark.parametrize(
    ("options", "memory_length", "pieces"),
    [
        ({"chunk": (4, 1)}, 5, [4, 4, 8, 4]),
        ({"chunk": (4, 1), "causal": True}, 7, [1, 2, 6, 1, 1, 0, 3, 1, 5]),
        ({"chunk": (3, None), "window": (2, 0)}, 2, [1] * 20),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_streaming_in_chunks_equals_the_whole_sequence(device, options, memory_length, pieces, masked):
    module, cache, done = layer(device, **options), AttentionCache(memory_length), 0
    tokens, pairs = sample(2, 20, 12, device=device), sample(20, 20, device=device) < 1
    keep = tokens[..., 0] < 1
    whole = module(tokens, key_mask=keep, attn_mask=pairs) if masked else module(tokens)
    for count in pieces:
        new, seen = slice(done, done + count), slice(done - cache.length, done + count)
        masks = {"key_mask": keep[:, seen], "attn_mask": pairs[new, seen]} if masked else {}
        torch.testing.assert_close(module(tokens[:, new], cache=cache, **masks), whole[:, new])
        cache, done = copy.copy(cache) if done % 2 else cache, done + count


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
@torch.no_grad()
def test_a_copy_of_a_cache_is_a_stream_of_its_own(device, duplicate):
    module, cache, tokens = layer(device, causal=True), AttentionCache(), sample(1, 9, 12, device=device)
    for piece in tokens[:, :7].split(6, 1):  # The second piece leaves spare room.
        module(piece, cache=cache)
    branches = {cache: tokens, duplicate(cache): torch.cat((tokens[:, :7], -tokens[:, 7:]), 1)}
    for step in (7, 8):
        for branch, text in branches.items():
            torch.testing.assert_close(module(text[:, step, None], cache=branch), module(text)[:, step, None])


def step_optimizer(module, **options):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(module.parameters(), **options).step()


def load_doubled_weights(module, **options):
    module.load_state_dict({name: 2 * value for name, value in module.state_dict().items()}, **options)


WEIGHT_CHANGES = {
    "load_state_dict": load_doubled_weights,
    "assign": lambda module: load_doubled_weights(module, assign=True),
    "load_child": lambda module: load_doubled_weights(module.v_proj),
    "step": step_optimizer,
    "fused_step": lambda module: step_optimizer(module, fused=True),
    "fused_step_of_child": lambda module: step_optimizer(module.r_proj, fused=True),
    "in_place": lambda module: module.k_proj.weight.mul_(2),
}


@pytest.mark.parametrize("duplicate", [lambda cache: cache, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("change_weights", WEIGHT_CHANGES.values(), ids=WEIGHT_CHANGES)
@torch.no_grad()
def test_cache_raises_after_the_weights_change(device, change_weights, duplicate):
    module, x = pickle.loads(pickle.dumps(layer(device, causal=True))), sample(1, 6, 12, device=device)
    for _ in range(2):
        cache = AttentionCache()
        outputs = [module(piece, cache=cache) for piece in x.split(3, 1)]
        torch.testing.assert_close(torch.cat(outputs, 1), module(x))
        cache = duplicate(cache)
        change_weights(module)
        with pytest.raises(RuntimeError, match="weights changed after cache was filled"):
            module(x, cache=cache)


@torch.no_grad()
def test_cache_stays_valid_when_other_weights_change(device):
    original, original_cache = layer(device, causal=True), AttentionCache()
    x = sample(1, 6, 12, device=device)
    original(x[:, :3], cache=original_cache)
    module, cache = copy.deepcopy((original, original_cache))
    for index in range(3, 6):
        step_optimizer(original, fused=True)
        step_optimizer(module.q_proj, fused=True)
        module.load_state_dict({"content_bias": module.content_bias + 1}, strict=False)
        torch.testing.assert_close(module(x[:, index, None], cache=cache), module(x)[:, index, None])


@torch.no_grad()
def test_compiled_layer_detects_weight_changes_without_recompiling(device):
    module, x, graphs = layer(device, causal=True), sample(1, 6, 12, device=device), []
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    stale_caches = []
    for name in 2 * ["fused_step", "load_state_dict"]:
        stale_caches.append(cache := AttentionCache())
        outputs = [compiled(piece, cache=cache) for piece in x.split(3, 1)]
        torch.testing.assert_close(torch.cat(outputs, 1), module(x))
        WEIGHT_CHANGES[name](module)
    assert len(graphs) == 2  # for an empty cache and for a filled one
    for cache in stale_caches[:2]:
        with pytest.raises(RuntimeError, match="weights changed"):
            torch.compile(module, backend="eager")(x[:, :3], cache=cache)


@pytest.mark.parametrize("memory_length", [None, 0])
@pytest.mark.parametrize("window", [None, (None, 1)])
@torch.no_grad()
def test_piece_after_a_partial_chunk_raises(device, window, memory_length):
    module, cache = layer(device, chunk=(8, 0), window=window), AttentionCache(memory_length)
    x = sample(1, 14, 12, device=device)
    outputs = [module(piece, cache=cache) for piece in x.split([8, 6, 0], 1)]
    torch.testing.assert_close(torch.cat(outputs, 1), module(x))
    with pytest.raises(ValueError, match=r"ends inside a chunk, after 14 tokens.* chunk size, 8"):
        module(x[:, :2], cache=cache)


@torch.no_grad()
def test_a_cache_serves_one_layer(device):
    first, second, cache, x = layer(device), layer(device), AttentionCache(), sample(1, 3, 12, device=device)
    first(x, cache=cache)
    with pytest.raises(ValueError, match="cache holds the keys of another layer"):
        second(x, cache=cache)
    assert cache.length == 3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_passes_between_inference_mode_and_no_grad(device, compiled):
    module, cache, tokens = layer(device, causal=True), AttentionCache(), sample(1, 9, 12, device=device)
    run = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    modes, outputs = [torch.inference_mode, torch.inference_mode, torch.no_grad, torch.inference_mode], []
    for mode, piece in zip(modes, tokens.split([6, 1, 1, 1], 1), strict=True):
        with mode():
            outputs.append(run(piece, cache=cache))
    torch.testing.assert_close(torch.cat(outputs, 1), module(tokens))


def test_layers_share_their_biases(device):
    apart = nn.Sequential(layer(device), layer(device))
    tied = copy.deepcopy(apart)
    tied[1].content_bias = tied[0].content_bias
    for model in (apart, tied):
        model(sample(2, 5, 12, device=device)).square().sum().backward()
    expected = apart[0].content_bias.grad + apart[1].content_bias.grad
    torch.testing.assert_close(tied[0].content_bias.grad, expected)


@pytest.mark.parametrize("option", ["dropout_p", "table_dropout_p"])
def test_dropout_acts_only_in_training(device, option):
    module, x = layer(device, **{option: 0.5}), sample(2, 5, 12, device=device)
    expected = layer(device)(x)
    assert not torch.allclose(module(x), expected)
    assert torch.equal(module.eval()(x), expected)


def test_autocast_and_compile(device):
    module, x = layer(device, causal=True), sample(2, 9, 12, device=device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        output = module(x[:, 4:], x[:, :4])
        assert output.dtype == torch.bfloat16
        torch.testing.assert_close(compiled(x[:, 4:], x[:, :4]), output)


def test_state_dict_and_initialisation_from_meta(device):
    module = RelativeAttention(12, 2, device="meta").to_empty(device=device)
    for parameter in module.parameters():
        parameter.data.fill_(torch.nan)
    module.reset_parameters()
    assert module(sample(1, 3, 12, device=device)).isfinite().all()
    weights = {f"{name}_proj.weight" for name in ("q", "k", "v", "r", "out")}
    assert module.state_dict().keys() == weights | {"content_bias", "position_bias"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RelativeAttention(12, 5), "heads must divide features, 12.*got 5"),
        (lambda: RelativeAttention(12, 0), "heads must be a positive integer, got 0"),
        (lambda: RelativeAttention(12, 2, window=4), "window must be a pair"),
        (lambda: RelativeAttention(12, 2, clamp_len=-1), "clamp_len must be an integer of at least 0"),
        (lambda: RelativeAttention(12, 2, dropout_p=2), "dropout_p must be from 0 to 1"),
        (lambda: AttentionCache(2.5), "memory_length must be an integer"),
        (lambda: layer("cpu")(torch.ones(3, 12)), r"x must have the shape \[B, L, 12\], got \[3, 12\]"),
        (lambda: layer("cpu")(torch.ones(1, 3, 12).double()), "the dtype of x, torch.float64"),
        (lambda: layer("cpu")(torch.ones(1, 3, 12), torch.ones(2, 3, 12)), r"memory .* \[1, M, 12\]"),
        (lambda: layer("cpu")(torch.ones(1, 3, 12), cache={}), "cache must be an AttentionCache"),
        (lambda: layer("cpu")(torch.ones(1, 3, 12), cache=AttentionCache()), "no_grad"),
        (lambda: layer("cpu")(*torch.ones(2, 1, 3, 12), cache=AttentionCache()), "not both"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
