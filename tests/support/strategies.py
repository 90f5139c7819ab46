"""Hypothesis strategies for each function's arguments, with descriptions in place of tensors."""

import itertools
from typing import NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st

from sublayers._ops.common.activations import ACTIVATIONS
from sublayers._testing.opinfos.experts import get_in_proj_arguments

# Shrinking a failure would run kernels for minutes.
SEEDED = hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)


class Normal(NamedTuple):
    shape: tuple
    std: float = 1.0


class Mask(NamedTuple):
    shape: tuple
    kind: str


class SequenceLengths(NamedTuple):
    lengths: list


class ExpertIndex(NamedTuple):
    """Indices of experts, some of which name none."""

    shape: tuple
    experts: int


def make_weight(*shape, fan_in=None):
    return Normal(shape, max(fan_in or shape[-1], 1) ** -0.5)


def sizes(max_size, min_size=0):
    """Often at the edge of a tile or of an alignment."""
    edges = [
        size for size in (8, 16, 24, 33, 63, 64, 65, 72, 127, 128, 129, 136) if min_size <= size <= max_size
    ]
    return st.integers(max(min_size, 1), max_size) | st.sampled_from([*edges * 2, min_size])


def masks(*shape):
    return st.builds(Mask, st.just(shape), st.sampled_from(["holes", "left", "right", "nothing", "all"]))


def or_none(value):
    return st.sampled_from([value, None])


leading_shapes = st.sampled_from([(2,), (), (1,), (3,), (2, 1), (1, 2, 2), (0,)])
activations = st.sampled_from(list(ACTIVATIONS))
gating = st.fixed_dictionaries(
    {"activation": activations},
    optional={"limit": st.just(1.5), "up_offset": st.just(1.0), "gate_scale": st.just(0.5)},
)
# Rounding decides on which side of a non-smooth point an adapter's sum falls, and the gradient jumps there.
smooth_gating = gating.filter(lambda options: options["activation"] != "relu" and "limit" not in options)
dropout = st.sampled_from([0.0, 0.0, 0.3])


@st.composite
def gate(draw, packed):
    shape, hidden = (*draw(leading_shapes), draw(sizes(20))), draw(sizes(140))
    if packed:
        tensors = {"z": Normal((*shape, 2 * hidden)), "gate_first": draw(st.booleans())}
    else:
        tensors = dict.fromkeys(("gate", "up"), Normal((*shape, hidden)))
    return tensors | draw(gating)


@st.composite
def feed_forward(draw, packed):
    alignment = draw(st.sampled_from([8, 1]))  # some candidates need every size aligned
    width, hidden, out = (draw(sizes(max_size)) // alignment * alignment for max_size in (72, 140, 40))
    out_features = {"in": 2 * hidden} if packed else {"gate": hidden, "up": hidden}
    shapes = {name: (size, width) for name, size in out_features.items()} | {"down": (out, hidden)}
    return {
        "x": Normal((*draw(leading_shapes), draw(sizes(4) | sizes(70)), width)),
        **{f"w_{name}": make_weight(*shape) for name, shape in shapes.items()},
        **{f"b_{name}": draw(or_none(Normal(shape[:1]))) for name, shape in shapes.items()},
        **({"gate_first": draw(st.booleans())} if packed else {}),
        **draw(gating),
        "dropout_p": draw(dropout),
        "recompute": draw(st.booleans()),
        "chunk_tokens": draw(st.sampled_from([None, None, None, 48])),
    }


@st.composite
def glu_experts(draw):
    alignment = draw(st.sampled_from([8, 1]))
    width, hidden, out = (draw(sizes(max_size)) // alignment * alignment for max_size in (72, 72, 40))
    experts, index_shape = draw(st.integers(1, 4)), (draw(sizes(4) | sizes(70)), draw(st.integers(1, 3)))
    adapters = {}
    for name, (N, K) in {"in": (2 * hidden, width), "down": (out, hidden)}.items():
        if rank := draw(st.sampled_from([0, 0, 0, 3, 8, 24])):
            adapters[f"lora_{name}_a"] = make_weight(experts, rank, K)
            adapters[f"lora_{name}_b"] = make_weight(experts, N, rank)
    return {
        "x": Normal((index_shape[0], width)),
        "w_in": make_weight(experts, 2 * hidden, width),
        "w_down": make_weight(experts, out, hidden),
        "expert_index": ExpertIndex(index_shape, experts),
        "expert_weight": Normal(index_shape),
        "b_in": draw(or_none(Normal((experts, 2 * hidden)))),
        "b_down": draw(or_none(Normal((experts, out)))),
        **adapters,
        **draw(smooth_gating if adapters else gating),
        **{flag: draw(st.booleans()) for flag in ("gate_first", "interleaved", "recompute")},
    }


@st.composite
def lora_gate(draw):
    shape, width, hidden = (*draw(leading_shapes), draw(sizes(70))), draw(sizes(140)), draw(sizes(140))
    packed, ranks = draw(st.booleans()), st.sampled_from([16, 0, 1, 8, 20, 32, 40])
    rows, weights = hidden * (1 + packed), {}
    for name in ("gate",) if packed else ("gate", "up"):
        if rank := draw(ranks):
            weights |= {f"a_{name}": make_weight(rank, width), f"b_{name}": make_weight(rows, rank)}
    return {
        "gate": Normal((*shape, rows)),
        "up": None if packed else Normal((*shape, rows)),
        "x": Normal((*shape, width)) if weights else None,
        **weights,
        "a_down": make_weight(rank, hidden) if (rank := draw(ranks)) else None,
        **{"up_scaling": 0.5, "down_scaling": 2.0, "gate_first": draw(st.booleans())},
        **draw(smooth_gating if weights else gating),
        "lora_dropout_p": draw(dropout),
        "product_dropout_p": draw(dropout),
    }


@st.composite
def token_shapes(draw, min_channels=0):
    heads = draw(st.sampled_from([(), (), (1,), (2,), (3,)]))
    return draw(sizes(140)), heads, draw(sizes(40, min_channels)) * (heads[0] if heads else 1)


@st.composite
def mixing_weight(draw, tokens, heads, is_square):
    toeplitz, causal = draw(st.booleans()), draw(st.booleans())
    if toeplitz or causal:
        rows = max(tokens, 1) + draw(st.sampled_from([0, 1, 70]))
        shape = (2 * rows - 1,) if toeplitz else (rows, rows)
    else:
        shape = (rows := tokens if is_square else draw(sizes(70)), tokens)
    bias = draw(or_none(Normal((*heads, rows))))
    return {
        "weight": make_weight(*heads, *shape, fan_in=tokens),
        "bias": bias,
        "toeplitz": toeplitz,
        "causal": causal,
    }


def norm(channels):
    # With two channels or fewer, a norm's input gradient is zero but for rounding.
    variants = [
        {"norm_weight": Normal((channels,)), "norm_bias": bias} for bias in (Normal((channels,)), None)
    ]
    return st.sampled_from([*variants, {}] if channels > 2 or not channels else [{}])


@st.composite
def token_matmul(draw):
    tokens, heads, channels = draw(token_shapes())
    return {"x": Normal((*draw(leading_shapes), tokens, channels))} | draw(
        mixing_weight(tokens, heads, is_square=False)
    )


@st.composite
def token_mlp(draw):
    (tokens, heads, channels), hidden, residual = (
        draw(token_shapes()),
        draw(sizes(72)),
        draw(st.booleans()),
    )
    outputs = tokens if residual else draw(sizes(70))
    return {
        "x": Normal((*draw(leading_shapes), tokens, channels)),
        "w1": make_weight(*heads, hidden, tokens),
        "b1": draw(or_none(Normal((*heads, hidden)))),
        "w2": make_weight(*heads, outputs, hidden),
        "b2": draw(or_none(Normal((*heads, outputs)))),
        **draw(norm(channels)),
        "activation": draw(activations),
        "dropout_p": draw(dropout),
        "residual": residual,
    }


@st.composite
def spatial_gate(draw):
    batch, (tokens, heads, channels) = draw(leading_shapes), draw(token_shapes())
    extras = [None, *map(Normal, [(*batch, tokens, channels), (tokens, 1), (channels,)])]
    return {
        "z": Normal((*batch, tokens, 2 * channels)),
        **draw(mixing_weight(tokens, heads, is_square=True)),
        **draw(norm(channels)),
        "token_mask": draw(st.none() | masks(*batch, tokens)),
        "extra": draw(st.sampled_from(extras)),
        "input_activation": draw(activations),
        "gate_activation": draw(activations),
    }


@st.composite
def attention_options(draw, gate_shape, queries, keys, size, table_batch):
    heads, padding, window_size = gate_shape[1], draw(st.sampled_from([0, 1, 9])), st.none() | sizes(140)
    rows, zero_index = max(queries + keys - 1, 1) + 2 * padding, max(keys - 1, 0) + padding
    if clamp := draw(st.booleans()):  # with unmasked rows on both sides: softmax ignores a constant term
        rows, zero_index = draw(st.sampled_from([(4, 1), (9, 4), (73, 64), (150, 70)]))
    table = Normal((*table_batch, draw(st.sampled_from([heads, heads, 1])), rows, size))
    terms = draw(
        st.sampled_from(["r", "r", "r", "r r_key", "r_key bias", "bias gate", "r r_key bias gate", ""])
    ).split()
    return {
        "r": table if "r" in terms else None,
        "r_key": table if "r_key" in terms else None,
        "distance_bias": Normal(table.shape[-3:-1]) if "bias" in terms else None,
        "bias_gate": Normal(gate_shape) if "gate" in terms else None,
        "clamp": clamp,
        "zero_index": zero_index,
        "content_bias": draw(or_none(Normal((heads, size)))),
        "position_bias": draw(or_none(Normal((heads, size)))) if "r" in terms else None,
        "scale": draw(st.sampled_from([None, None, 0.05, -0.1])),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(window_size, window_size)),
        "chunk": draw(st.none() | st.tuples(sizes(72, min_size=1), st.sampled_from([None, 0, 1, 3]))),
        "dropout_p": draw(dropout),
    }


@st.composite
def rel_attention(draw):
    batch, heads = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2), (0, 2), (2, 0)]))
    queries, keys = draw(sizes(72)), draw(sizes(140))
    size, value_size = draw(sizes(72, min_size=1)), draw(sizes(72))
    table_batch = draw(st.sampled_from([(), (1,), (batch,)]))
    mask_shapes = [
        (queries, keys),
        (batch, 1, queries, keys),
        (heads, 1, keys),
        (batch, heads, queries, keys),
    ]
    return {
        "q": Normal((batch, heads, queries, size)),
        "k": Normal((batch, heads, keys, size)),
        "v": Normal((batch, heads, keys, value_size)),
        **draw(attention_options((batch, heads, queries), queries, keys, size, table_batch)),
        "query_mask": draw(st.none() | st.none() | masks(batch, queries)),
        "key_mask": draw(st.none() | masks(batch, keys)),
        "attn_mask": draw(st.none() | st.none() | st.sampled_from(mask_shapes).flatmap(lambda s: masks(*s))),
    }


@st.composite
def rel_attention_varlen(draw):
    lengths, heads, size = (
        draw(st.lists(sizes(72), max_size=3)),
        draw(st.integers(1, 2)),
        draw(sizes(72, min_size=1)),
    )
    rows, max_seqlen = (sum(lengths) + draw(st.sampled_from([0, 5])), heads), max(lengths, default=0)
    return {
        **dict.fromkeys("qk", Normal((*rows, size))),
        "v": Normal((*rows, draw(sizes(72)))),
        "cu_seqlens": SequenceLengths(lengths),
        "max_seqlen": max_seqlen,
        **draw(attention_options(rows, max_seqlen, max_seqlen, size, ())),
    }


ARGUMENTS = {
    "glu": gate(packed=False),
    "glu_packed": gate(packed=True),
    "glu_ffn": feed_forward(packed=False),
    "glu_ffn_packed": feed_forward(packed=True),
    "glu_experts": glu_experts(),
    "expert_linear": glu_experts().map(get_in_proj_arguments),
    "lora_gate": lora_gate(),
    "token_matmul": token_matmul(),
    "token_mlp": token_mlp(),
    "spatial_gate": spatial_gate(),
    "rel_attention": rel_attention(),
    "rel_attention_varlen": rel_attention_varlen(),
}


def materialize_arguments(specs, factory):
    """The arguments with tensors, and with NaN and infinity wherever a mask makes padding."""
    arguments = {name: materialize_value(value, factory) for name, value in specs.items()}
    padded = {}
    if (mask := arguments.get("token_mask")) is not None:
        padded["z"] = mask[..., None]
    if (mask := arguments.get("key_mask")) is not None:
        padded["k"] = padded["v"] = mask[:, None, :, None]
    for name, valid in padded.items():
        poison = torch.where(arguments[name] > 0, torch.nan, -torch.inf).to(factory.dtype)
        arguments[name] = torch.where(valid, arguments[name], poison)
    return arguments


def materialize_value(value, factory):
    if isinstance(value, Normal):
        return factory.normal(*value.shape, std=value.std)
    if isinstance(value, SequenceLengths):
        return torch.tensor(
            [0, *itertools.accumulate(value.lengths)], dtype=torch.int32, device=factory.device
        )
    if isinstance(value, ExpertIndex):
        middle = value.experts / 2
        return factory.normal(*value.shape, std=0.7 * middle, mean=middle).floor().long()
    if not isinstance(value, Mask):
        return value
    *rows, length = value.shape
    uniform = torch.special.ndtr(factory.normal(*rows, length if value.kind == "holes" else 1).float())
    positions = torch.arange(length, device=factory.device) / max(length, 1)
    valid = {"left": positions >= uniform, "right": positions < uniform, "holes": uniform > 0.3}
    return valid.get(value.kind, torch.full(value.shape, value.kind == "all", device=factory.device))
