"""The OpInfos of the gated experts, and of the per-expert linear layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops.common import quantization
from ..._ops.experts import reference
from ..._ops.experts.api import ExpertLinearFunction, GLUExpertsFunction, expert_linear, glu_experts
from ..._ops.experts.args import validate_experts_args, validate_linear_args
from ..opinfo import Arguments, BadInput, Causality, Mutation, OpInfo, Sample, TensorFactory
from .builders import BF16, F16, F32, map_input, sample_builder, set_value, shorten_axis

# The dtypes of the values and of the scale, and the number of the scale's axes.
WEIGHT_FORMATS = {
    "fp8": (torch.float8_e4m3fn, torch.float32, 3),
    "fp8-e8m0": (torch.float8_e4m3fn, torch.float8_e8m0fnu, 3),
    "fp8-split": (torch.float8_e4m3fn, torch.float32, 4),
    "mxfp4": (torch.uint8, torch.uint8, 3),
    "mxfp4-e8m0": (torch.uint8, torch.float8_e8m0fnu, 3),
}


def make_expert_index(
    factory: TensorFactory, tokens: int, experts: int, top_k: int, skew: float = 0
) -> Tensor:
    """A router's top-k indices. With `skew`, an expert's load falls about exponentially with its index."""
    scores = factory.normal(tokens, experts).float()
    return (scores - skew * torch.linspace(0, 1, experts, device=factory.device)).topk(top_k).indices


def make_adapter(factory: TensorFactory, shape: Sequence[int], rank: int) -> tuple[Tensor, Tensor]:
    """For a weight of the logical `shape`. `b` interleaves the experts, as peft's does."""
    experts, N, K = shape
    return factory.weight(experts, rank, K), factory.normal(N, rank, experts, std=rank**-0.5).permute(2, 0, 1)


def make_quantized_weight(
    factory: TensorFactory, shape: Sequence[int], weight_format: str
) -> tuple[Tensor, Tensor]:
    """The values and the scale of a weight of the logical `shape`, in one of `WEIGHT_FORMATS`."""
    dtype, scale_dtype, scale_ndim = WEIGHT_FORMATS[weight_format]
    values, scale = torch.empty(1, 1, 1, dtype=dtype), torch.empty((1,) * scale_ndim, dtype=scale_dtype)
    shapes = quantization.get_stored_shapes(values, scale, shape)
    values, scale = (
        like.new_empty(each, device=factory.device)
        for like, each in zip((values, scale), shapes, strict=True)
    )
    if factory.generator is None:
        return values, scale
    return (
        quantization.make_random_values(values, factory.generator),
        quantization.make_random_scale(scale, shape[2], factory.generator),
    )


def with_flat_adapters(
    function: Callable[..., Tensor], validate: Callable[..., Any]
) -> Callable[..., Tensor]:
    """`function` with the arguments of its Function: the generic tests take no pair of tensors."""
    names = inspect.signature(function).parameters
    adapters = [name for name in ("lora", "lora_in", "lora_down") if name in names]

    def call_with_pairs(*tensors: Tensor, **arguments: Any) -> Tensor:
        for name in adapters:
            a, b = arguments.pop(f"{name}_a", None), arguments.pop(f"{name}_b", None)
            if a is not None or b is not None:
                arguments[name] = a, b
        if "recompute" not in names:
            arguments.pop("recompute", None)
        return function(*tensors, **arguments)

    call_with_pairs.__name__ = function.__name__
    call_with_pairs.__signature__ = inspect.signature(validate)  # type: ignore[attr-defined]
    return call_with_pairs


@sample_builder
def make_sample(
    factory: TensorFactory,
    sizes: tuple[int, int, int, int],  # tokens, width, hidden, out
    experts: int,
    top_k: int,
    features: str = "",
    formats: tuple[str | None, str | None] = (None, None),  # of `w_in` and `w_down`
    ranks: tuple[int, int] = (0, 0),
    **options: Any,
) -> Arguments:
    (tokens, width, hidden, out), traits = sizes, features.split()

    def make_weight(out_features: int, in_features: int) -> Tensor:
        weight = factory.weight(experts, out_features, in_features)
        return weight.mT.contiguous().mT if "transposed" in traits else weight

    index = make_expert_index(factory, tokens, experts, top_k, skew=4 * ("skew" in traits))
    if "unused" in traits:  # The second expert gets no token, and some tokens choose the first twice.
        index = index.masked_fill(index == 1, 0)
    if "invalid" in traits:
        for start, invalid in enumerate((experts, -1, 2**32, -(2**63))):
            index.view(-1)[start::11] = invalid
    scales = factory.normal(tokens, top_k, std=0.3, mean=0.6)
    is_fp32 = "float32" in traits and factory.dtype.itemsize == 2
    arguments = {
        "x": factory.normal(tokens, width, std=1.5),
        "w_in": make_weight(2 * hidden, width),
        "w_down": make_weight(out, hidden),
        "expert_index": index.int() if "int32" in traits else index,
        "expert_weight": scales.float() if is_fp32 else scales,
        **({"b_in": factory.normal(experts, 2 * hidden)} if "b_in" in traits else {}),
        **({"b_down": factory.normal(experts, out)} if "b_down" in traits else {}),
    }
    for name, weight_format, rank in zip(("in", "down"), formats, ranks, strict=True):
        shape = arguments[f"w_{name}"].shape
        if weight_format:
            values, scale = make_quantized_weight(factory, shape, weight_format)
            arguments |= {f"w_{name}": values, f"w_{name}_scale": scale}
        if rank:
            a, b = (each.float() if is_fp32 else each for each in make_adapter(factory, shape, rank))
            arguments |= {f"lora_{name}_a": a, f"lora_{name}_b": b}
    return arguments | options


_GPT_OSS: dict[str, Any] = {"activation": "quick_gelu", "interleaved": True, "limit": 2.0, "up_offset": 1.0}
_BASIC = make_sample("basic", BF16, (7, 40, 32, 24), 3, 2, "b_in b_down unused")
_LORA = make_sample("lora", BF16, (7, 40, 32, 24), 3, 2, "b_in invalid", ranks=(8, 3), lora_scale=0.7)
_SAMPLES = (
    # Several tiles of rows and of columns.
    make_sample("tiles", BF16, (130, 72, 136, 72), 3, 2, "skew unused invalid float32"),
    make_sample("gpt-oss", F16, (50, 72, 72, 136), 3, 2, "b_in b_down transposed float32", **_GPT_OSS),
    make_sample("decode", F16, (1, 136, 40, 72), 9, 3, "int32", activation="gelu_tanh", gate_first=False),
    make_sample("recompute", BF16, (20, 24, 72, 16), 2, 2, "transposed invalid", recompute=True),
    make_sample("odd", BF16, (37, 33, 35, 67), 2, 1, "b_in invalid", activation="relu2", gate_scale=0.5),
    make_sample("even", F16, (70, 34, 38, 22), 2, 2, "invalid", interleaved=True, activation="identity"),
    make_sample("up-first", F32, (9, 20, 18, 12), 3, 3, "b_down", interleaved=True, gate_first=False),
    make_sample("float32", F32, (70, 36, 40, 20), 2, 2, "b_in transposed", activation="gelu", recompute=True),
    make_sample("one-of-each", F32, (3, 1, 1, 1), 1, 1, "b_in b_down", activation="sigmoid"),
    make_sample("two-chunks", BF16, (260, 8, 8, 8), 3, 2, "invalid"),  # of the sort
    make_sample("no-hidden-units", BF16, (4, 16, 0, 16), 2, 2, "b_in b_down"),
    make_sample("no-width", BF16, (4, 0, 16, 8), 2, 1, "b_in b_down"),
    _LORA,
    # Several tiles of rows, and several steps over the rank.
    make_sample(
        "lora-tiles", F16, (70, 24, 72, 16), 2, 2, "transposed skew float32", ranks=(20, 72), interleaved=True
    ),
    make_sample(
        "lora-odd", F32, (9, 21, 11, 13), 2, 2, "b_down", ranks=(1, 0), recompute=True, lora_scale=-2.0
    ),
    make_sample("1024-experts", BF16, (300, 16, 16, 16), 1024, 8, "skew invalid", slow=True),
    make_sample("large-k", BF16, (1200, 520, 328, 264), 5, 2, "b_in b_down skew unused", slow=True),
)
_MXFP4 = make_sample(
    "mxfp4-decode", BF16, (3, 160, 96, 24), 3, 3, "b_in b_down invalid", ("mxfp4",) * 2, **_GPT_OSS
)
_FP8 = make_sample("fp8-partial-blocks", F16, (40, 136, 136, 24), 2, 2, "skew", ("fp8-split", "fp8-e8m0"))
_PACKED_SAMPLES = (
    _MXFP4,
    _FP8,
    # Enough rows for the scratch to be the default.
    make_sample("packed-tiles", BF16, (260, 96, 40, 24), 2, 2, "b_in invalid", ("mxfp4-e8m0", "fp8"), (8, 0)),
    make_sample("packed-odd", F32, (9, 35, 32, 7), 2, 2, "b_down", ("fp8", "mxfp4"), recompute=True),
)


def get_in_proj_arguments(experts: Arguments) -> Arguments:
    """The arguments of `expert_linear` for the first of the gated experts' two matmuls."""
    names = {"x": "x", "w_in": "weight", "expert_index": "expert_index", "b_in": "bias"}
    names |= {
        "w_in_scale": "weight_scale",
        "lora_in_a": "lora_a",
        "lora_in_b": "lora_b",
        "lora_scale": "lora_scale",
    }
    return {names[name]: value for name, value in experts.items() if name in names}


def _make_linear_sample(sample: Sample) -> Sample:
    return sample._replace(make=lambda factory: get_in_proj_arguments(sample.make(factory)))


def _set_expert_count(count: int) -> BadInput:
    message = f"hold from 1 to 1024 experts, got {count}"
    return map_input("w_in", f"{count}-experts", lambda w: w[:1].expand(count, -1, -1), message)


_BAD_INPUTS = (
    map_input("x", "batched", lambda x: x[None], r"have the shape \[tokens, width\], got \[1, 7, 40\]"),
    map_input("w_in", "matrix", lambda w: w[0], r"have the shape \[experts, .* got \[64, 40\]"),
    shorten_axis("w_in", 2, r"\[experts, 2 \* hidden, width\] = \[3, 64, 40\], got \[3, 64, 39\]"),
    BadInput(
        "w_in-odd",
        lambda arguments: {"w_in": arguments["w_in"][:, 1:], "b_in": None},
        ValueError,
        r"w_in must have the shape \[experts, 2 \* hidden, width\], got \[3, 63, 40\]",
    ),
    _set_expert_count(0),
    _set_expert_count(1025),
    shorten_axis("w_down", 0, r"\[experts, out, hidden\] = \[3, 24, 32\], got \[2, 24, 32\]"),
    shorten_axis("w_down", 2, r"\[experts, out, hidden\] = \[3, 24, 32\], got \[3, 24, 31\]"),
    shorten_axis("b_in", 1, r"\[experts, 2 \* hidden\] = \[3, 64\], got \[3, 63\]"),
    shorten_axis("b_down", 0, r"\[experts, out\] = \[3, 24\], got \[2, 24\]"),
    shorten_axis("expert_index", 0, r"\[tokens, top_k\] = \[7, 2\], got \[6, 2\]"),
    shorten_axis("expert_weight", 1, r"\[tokens, top_k\] = \[7, 2\], got \[7, 1\]"),
    map_input(
        "expert_index", "float", Tensor.float, "be torch.int32 or torch.int64, got torch.float32", TypeError
    ),
    map_input("expert_index", "list", Tensor.tolist, "be a tensor, got list", TypeError),
    map_input("expert_index", "flat", lambda i: i[:, 0], r"have the shape \[tokens, top_k\], got \[7\]"),
    map_input("expert_index", "none", lambda i: i[:, :0], "choose at least 1 expert for a token"),
    map_input("expert_index", "meta", lambda i: i.to("meta"), "be on the device of x, .* got meta"),
    map_input(
        "expert_weight", "float64", Tensor.double, "have the dtype of x, .* got torch.float64", TypeError
    ),
    set_value("lora_scale", "2", TypeError, "lora_scale must be a number, got '2'"),
    set_value("activation", "swish", ValueError, "activation must be one of 'silu', .* got 'swish'"),
    set_value("limit", -7, ValueError, "limit must be above 0, or None, got -7"),
    set_value("interleaved", 1, TypeError, "interleaved must be True or False, got 1"),
)

_ROW_PAST_THE_END = Mutation("experts.project", "= offs_m < m_max,", "= offs_m <= m_max,")
_ROW_LEFT_OUT = Mutation("experts.weight_grad", "in range(k_min, k_max,", "in range(k_min + 1, k_max,")

OPINFOS = (
    OpInfo(
        function=with_flat_adapters(glu_experts, validate_experts_args),
        autograd_function=GLUExpertsFunction,
        reference=with_flat_adapters(reference.glu_experts, validate_experts_args),
        basic=_BASIC,
        samples=_SAMPLES + _PACKED_SAMPLES,
        reduction=lambda arguments: max(
            arguments["expert_index"].numel(), *arguments["w_in"].shape, *arguments["w_down"].shape
        ),
        batched=("x", "expert_index", "expert_weight"),
        causality=Causality(_BASIC, {"x": 0}, output_axis=0),
        bad_inputs=_BAD_INPUTS,
        mutations=(
            Mutation("experts.gemv", "mask &= (warps % NUM_SPLITS == 0)", "mask &= (warps >= 0)"),
            Mutation(
                "experts.gemv", "tl.sum(tl.where(is_chosen, routing", "tl.max(tl.where(is_chosen, routing"
            ),
            Mutation("experts.dequantize", "(row_offsets.to(tl.int32) & 3) + ", "", _MXFP4),
            Mutation(
                "experts.dequantize", "tile * _repeat_columns(scales, values)", "tile * tl.max(scales)", _FP8
            ),
            Mutation("experts.routing", "(lanes[:, None] <", "(lanes[:, None] + 1 <"),
            Mutation("experts.gate", "= scale * grad_postact", "= grad_postact"),
            _ROW_PAST_THE_END,
            _ROW_LEFT_OUT,
            Mutation("experts.combine", "acc += tl.sum(acc_bias, 1)", "acc -= tl.sum(acc_bias, 1)"),
            Mutation("experts.gate", "factor, expert, hidden,", "factor, expert * 0, hidden,", _LORA),
            Mutation("experts.gate", "factor, expert, 2 * hidden,", "factor, expert, hidden,", _LORA),
            Mutation("experts.project", "tile = add_low_rank(", "_ = add_low_rank(", _LORA),
            Mutation("experts.low_rank", "tl.load(order + offs_m, mask, other=0)", "offs_m", _LORA),
        ),
    ),
    OpInfo(
        function=with_flat_adapters(expert_linear, validate_linear_args),
        autograd_function=ExpertLinearFunction,
        reference=with_flat_adapters(reference.expert_linear, validate_linear_args),
        basic=_make_linear_sample(_BASIC),
        # The others differ from these in the gate.
        samples=tuple(
            _make_linear_sample(sample)
            for sample in (*_SAMPLES, _MXFP4)
            if sample.name not in ("recompute", "even", "up-first", "two-chunks", "lora-tiles")
        ),
        reduction=lambda arguments: max(arguments["expert_index"].numel(), *arguments["weight"].shape),
        batched=("x", "expert_index"),
        causality=Causality(_make_linear_sample(_BASIC), {"x": 0}, output_axis=0),
        bad_inputs=(
            shorten_axis("weight", 2, r"\[experts, out, width\] = \[3, 64, 40\], got \[3, 64, 39\]"),
            shorten_axis("bias", 1, r"\[experts, out\] = \[3, 64\], got \[3, 63\]"),
            *(bad for bad in _BAD_INPUTS if bad.name.startswith(("x-", "expert_index-"))),
        ),
        mutations=(
            _ROW_PAST_THE_END,
            _ROW_LEFT_OUT,
            Mutation("experts.combine", "acc += tile", "acc = tile"),
        ),
    ),
)
