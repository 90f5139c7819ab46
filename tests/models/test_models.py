"""The papers' models: parameter counts, parity with timm, and training on the kernels."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from patching import OpCounter, make_input, randomize_parameters
from sublayers import models
from sublayers._tools.bench import models as model_cases
from sublayers._tools.bench import timm_models
from sublayers._tools.bench.runner import make_step

# The image models' counts are timm's. The others round to the papers' figures.
NUM_PARAMETERS = {
    "mixer_s32": 19_104_624,
    "mixer_s16": 18_528_264,
    "mixer_b32": 60_293_428,
    "mixer_b16": 59_880_472,
    "mixer_l32": 206_939_264,
    "mixer_l16": 208_196_168,
    "mixer_h14": 432_350_952,
    "gmlp_ti16": 5_867_328,
    "gmlp_s16": 19_422_656,
    "gmlp_b16": 73_075_392,
    "gmlp_base": 130_105_552,
    "gmlp_large": 365_306_528,
    "gmlp_xlarge": 940_614_768,
    "amlp_base": 108_823_516,
    "amlp_large": 315_659_960,
    "txl_enwik8_base": 41_082_112,
    "txl_enwik8_large": 277_285_120,
    "txl_wt103_base": 151_107_538,
    "txl_wt103_large": 285_170_506,
    "sandwich": 147_334_656,
}
IMAGE = {"depth": 2, "width": 16, "image_size": 12, "patch_size": 4, "classes": 5}
TEXT = {"width": 16, "hidden": 48, "vocab_size": 20}
SMALL = {
    "mixer_b16": IMAGE,
    "gmlp_s16": IMAGE | {"hidden": 32},
    "gmlp_base": TEXT | {"depth": 2, "max_length": 12},
    "amlp_base": TEXT | {"depth": 1, "max_length": 12, "attention_size": 16, "causal": True},
    "txl_wt103_large": TEXT | {"depth": 1, "heads": 1, "cutoffs": (8, 14), "div_val": 2, "init_std": 0.2},
    "sandwich": TEXT | {"order": "sf", "heads": 1, "feed_forward": "geglu"},
}
OPS = {
    "mixer_b16": {"token_mlp"},
    "gmlp_s16": {"spatial_gate"},
    "gmlp_base": {"spatial_gate"},
    "amlp_base": {"spatial_gate"},
    "txl_wt103_large": {"rel_attention"},
    "sandwich": {"rel_attention", "glu_ffn"},
}


def build_small(name, device="cpu", **overrides):
    torch.manual_seed(0)
    return models.create(name, device=device, **SMALL[name] | overrides)


def make_tokens(batch, length, device):
    return torch.randint(20, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def compute_loss(name, model, device):
    if "classes" in SMALL[name]:
        return F.cross_entropy(model(make_input(3, 3, 12, 12, device=device)), torch.arange(3, device=device))
    tokens = make_tokens(2, 11, device)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    if name.startswith("txl"):
        with torch.no_grad():
            _, memory = model(inputs[:, :4])
        return model(inputs[:, 4:], memory, targets=targets[:, 4:])[0].mean()
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def test_parameter_counts():
    assert {
        name: count_parameters(models.create(name, device="meta")) for name in models.names()
    } == NUM_PARAMETERS


@pytest.mark.quick
@pytest.mark.parametrize("name", SMALL)
def test_reset_parameters_initialises_a_model_from_the_meta_device(name):
    model, built = build_small(name, "meta").to_empty(device="cpu"), build_small(name)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    for module in (model, built):
        torch.manual_seed(3)
        module.reset_parameters()
    torch.testing.assert_close(model.state_dict(), built.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", SMALL)
def test_training_on_the_kernels_matches_pytorch(name, device):
    """With the paper's dropout, whose masks are the same on all backends."""
    initial_model = randomize_parameters(build_small(name)).to(device)

    def train(backend):
        model, losses = copy.deepcopy(initial_model), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
        torch.manual_seed(4)
        with sublayers.use_backend(backend), OpCounter() as counter:
            for _ in range(3):
                loss = compute_loss(name, model, device)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        assert set(counter.counts) == {op + suffix for op in OPS[name] for suffix in ("", "_backward")}
        changes = {key: value - initial_model.get_parameter(key) for key, value in model.named_parameters()}
        return losses, changes

    (losses, changes), (expected_losses, expected_changes) = train("triton"), train("torch")
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for key, expected in expected_changes.items():
        if not key.endswith("mlp_tokens.fc2.bias"):  # Every norm cancels it.
            assert (changes[key] - expected).norm() < 1e-3 * expected.norm(), key


@pytest.mark.parametrize("name", SMALL)
def test_compiles_without_a_graph_break(name, device):
    model = build_small(name, device).eval()
    if name.startswith("txl"):  # Without clusters: selecting their targets is data-dependent.
        model = build_small(name, device, cutoffs=(), dropout_p=0.0, attention_dropout_p=0.0)
    torch.compiler.reset()
    compiled = torch.compile(randomize_parameters(model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compute_loss(name, compiled, device), compute_loss(name, model, device))


@pytest.mark.parametrize("name", SMALL)
def test_autocast_gives_finite_gradients_for_all_parameters(name, device):
    model = build_small(name, device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = compute_loss(name, model, device)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        "mixer_s32",
        "gmlp_ti16",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("mixer_b16", "gmlp_s16")),
    ],
)
def test_timm_state_dict_gives_timm_logits(name, device):
    timm = pytest.importorskip("timm")
    timm_model = randomize_parameters(timm.create_model(f"{name}_224", img_size=64, num_classes=7)).eval()
    ported_model = models.create(name, image_size=64, classes=7).eval()
    ported_model.load_state_dict(timm_model.state_dict())
    images = make_input(2, 3, 64, 64, device=device, dtype=torch.float64)
    with torch.no_grad():
        actual, expected = (model.to(device, torch.float64)(images) for model in (ported_model, timm_model))
    torch.testing.assert_close(actual, expected, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("name", ["mixer_b16", "gmlp_s16"])
def test_drop_path_drops_entire_samples_in_later_blocks(name, device):
    first_block, last_block = randomize_parameters(build_small(name, drop_path_p=0.5)).to(device).blocks
    x = make_input(64, 9, 16, device=device)
    assert torch.equal(first_block(x), first_block.eval()(x))
    assert 4 < (last_block(x) == x).flatten(1).all(1).sum() < 48
    assert not (last_block.eval()(x) == x).flatten(1).all(1).any()


@pytest.mark.parametrize("name", ["gmlp_base", "amlp_base"])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_does_not_change_the_logits(name, causal, device):
    model = randomize_parameters(build_small(name, causal=causal)).to(device, torch.float64)
    tokens = make_tokens(2, 12, device)
    tokens[1, 5:] = -1
    padded = model(tokens, tokens >= 0)
    torch.testing.assert_close(padded[:1], model(tokens[:1]))
    torch.testing.assert_close(padded[1:, :5], model(tokens[1:, :5]))


@pytest.mark.parametrize(
    ("name", "options", "causal"),
    [
        ("gmlp_base", {}, False),
        ("gmlp_base", {"causal": True}, True),
        ("amlp_base", {}, True),
        ("sandwich", {}, True),
    ],
)
def test_only_noncausal_models_depend_on_later_tokens(name, options, causal, device):
    model = randomize_parameters(build_small(name, **options)).to(device).eval()
    tokens = make_tokens(2, 12, device)
    changed = torch.cat((tokens[:, :-1], (tokens[:, -1:] + 1) % 20), 1)
    assert torch.equal(model(tokens)[:, :-1], model(changed)[:, :-1]) == causal


def test_sandwich_orders():
    assert [models.sandwich_order(3, k) for k in range(3)] == ["sfsfsf", "ssfsff", "sssfff"]
    model = build_small("sandwich", order="fssf")
    assert [isinstance(block.inner, sublayers.nn.RelativeAttention) for block in model.blocks] == [0, 1, 1, 0]


def test_feed_forwards_have_equal_parameters_and_the_papers_formulas():
    ungated = {"relu": F.relu, "gelu": F.gelu, "swish": F.silu}
    gated = {"glu": F.sigmoid, "bilinear": lambda x: x, "reglu": F.relu, "geglu": F.gelu, "swiglu": F.silu}
    x = make_input(3, 768, device="cpu")
    for name, activation in (ungated | gated).items():
        ffn = models.create("sandwich", order="f", vocab_size=2, feed_forward=name).eval().blocks[0].inner
        assert count_parameters(ffn) == 2 * 768 * 3072 == 3 * 768 * 2048
        if name in ungated:
            expected = ffn.fc2(activation(ffn.fc1(x)))
        else:
            expected = ffn.down_proj(activation(ffn.gate_proj(x)) * ffn.up_proj(x))
        torch.testing.assert_close(ffn(x), expected)


@pytest.mark.parametrize(
    "case", [*model_cases.get_cases(True), *timm_models.get_cases(True)], ids=lambda case: case.sample.name
)
def test_benchmark_case_trains_all_parameters(case, device):
    if case.op == "timm":
        pytest.importorskip("timm")
    workload = case.implementations["sublayers"](case.sample.make_arguments(device, torch.float32))
    with sublayers.use_backend("torch" if device.type == "cpu" else "auto"), OpCounter() as counter:
        results = make_step(workload, "train")()
    assert counter.counts
    assert all(result.any() and result.isfinite().all() for result in results)
    with FlopCounterMode(display=False) as flops:  # As the benchmark's roofline does.
        make_step(workload, "train")()
    assert flops.get_total_flops() > 0


TOKENS = torch.zeros(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: models.create("mixer"), ValueError, "name must be one of mixer_s32, .* got 'mixer'"),
        (
            lambda: models.create("mixer_s16", layers=2),
            TypeError,
            "options of mixer_s16 are depth, .* got layers",
        ),
        (lambda: models.create("sandwich", dtype=torch.int8), TypeError, "dtype must be"),
        (lambda: models.sandwich_order(4, 4), ValueError, "k must be less than n, 4, got 4"),
        (lambda: build_small("mixer_b16", image_size=13), ValueError, "multiple of patch_size, 4, got 13"),
        (lambda: build_small("mixer_b16", depth=0), ValueError, "depth must be a positive integer, got 0"),
        (lambda: build_small("gmlp_s16", drop_path_p=2), ValueError, "drop_path_p must be from 0 to 1"),
        (lambda: build_small("gmlp_base", hidden=7), ValueError, "hidden must be even"),
        (
            lambda: build_small("sandwich", order="sxf"),
            ValueError,
            "order must be a string of 's' and 'f', got 'sxf'",
        ),
        (
            lambda: build_small("sandwich", feed_forward="silu"),
            ValueError,
            "feed_forward must be one of relu",
        ),
        (
            lambda: build_small("mixer_b16")(torch.zeros(2, 3, 8, 8)),
            ValueError,
            r"\[2, 3, 12, 12\], got \[2, 3, 8, 8\]",
        ),
        (lambda: build_small("gmlp_base", max_length=4)(TOKENS), ValueError, "at most max_length, 4, got 5"),
        (
            lambda: build_small("gmlp_base", toeplitz=False)(TOKENS),
            ValueError,
            "exactly max_length, 12, got 5",
        ),
        (
            lambda: build_small("gmlp_base")(TOKENS, token_mask=TOKENS),
            TypeError,
            "token_mask must be torch.bool",
        ),
        (lambda: build_small("sandwich")(TOKENS + 20), ValueError, "tokens must be from 0 to 19, got 20"),
        (
            lambda: build_small("sandwich")(TOKENS.float()),
            TypeError,
            "tokens must be a tensor of torch.int64",
        ),
        (lambda: build_small("sandwich")(TOKENS[0]), ValueError, r"\[batch, length\], got \[5\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
