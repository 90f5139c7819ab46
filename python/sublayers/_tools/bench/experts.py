"""Cases of the gated experts, at the sizes of Qwen3-30B-A3B, gpt-oss-20b and Mixtral-8x7B."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.common.quantization import dequantize
from ..._ops.experts import reference
from ..._ops.experts.api import expert_linear, glu_experts
from ..._ops.glu.reference import glu
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from ..._testing.opinfos.experts import make_adapter, make_expert_index, make_quantized_weight
from ..._testing.registry import OPINFOS
from .case import (
    Case,
    Implementation,
    ShapeFormat,
    SkipError,
    Workload,
    check_16_bits,
    import_baseline,
    wrap_function,
)
from .glu import import_liger

# width, hidden, experts, top_k
_QWEN3, _GPT_OSS, _MIXTRAL = (2048, 768, 128, 8), (2880, 2880, 32, 4), (4096, 14336, 8, 2)
_SKEW = 3.0  # the busiest expert then gets three to five times the mean
_LORA_RANK, _LORA_SCALE = 16, 2.0
_MAX_BATCHED_TOKENS = 8


def get_cases(small: bool) -> list[Case]:
    if small:
        return [_make_case(64, 32, 48, 4, 2), _make_linear_case(64, 32, 48, 4, 2)]
    models = [(_QWEN3, False), (_GPT_OSS, True), (_MIXTRAL, False)]
    cases = [
        _make_case(tokens, *sizes, gptoss=gptoss, skewed=skewed)._replace(directions=directions)
        for tokens, directions in ((8192, ("forward", "train")), (16, ("forward",)))
        for sizes, gptoss in models
        for skewed in (False, True)
    ]
    decoding = [
        case._replace(directions=("forward",))
        for tokens in (1, 8)
        for case in (
            _make_case(tokens, *_QWEN3),
            _make_case(tokens, *_QWEN3, fp8=True),
            _make_case(tokens, *_GPT_OSS, gptoss=True),
            _make_case(tokens, *_GPT_OSS, gptoss=True, mxfp4=True),
        )
    ]
    adapted = [
        _make_case(8192, *_QWEN3, lora=True),
        _make_case(2048, *_QWEN3, lora=True, fp8=True),
        _make_case(8192, *_GPT_OSS, gptoss=True, lora=True, mxfp4=True),
    ]
    return [*cases, *decoding, *adapted, _make_linear_case(8192, *_QWEN3)]


def get_shape_formats() -> dict[str, ShapeFormat]:
    return {
        "glu_experts": ShapeFormat(
            ("tokens", "width", "hidden", "experts", "top_k"),
            _make_case,
            ("fp8", "mxfp4", "lora", "gptoss", "skewed"),
        ),
        "expert_linear": ShapeFormat(("tokens", "width", "out", "experts", "top_k"), _make_linear_case),
    }


def _make_case(
    tokens: int,
    width: int,
    hidden: int,
    experts: int,
    top_k: int,
    gptoss: bool = False,
    skewed: bool = False,
    lora: bool = False,
    fp8: bool = False,
    mxfp4: bool = False,
) -> Case:
    """`gptoss` has that model's gate, biases and layout. `lora` trains adapters on frozen weights."""
    _check_experts(experts, top_k)
    if fp8 and mxfp4:
        raise ValueError("the weights must be either fp8 or mxfp4, got both")
    if mxfp4 and (width % 32 or hidden % 32):
        raise ValueError(f"width and hidden must be multiples of 32 in mxfp4, got {width} and {hidden}")
    weight_format = "fp8" * fp8 + "mxfp4" * mxfp4

    def make_arguments(factory: TensorFactory) -> Arguments:
        arguments: Arguments = {
            "x": factory.normal(tokens, width),
            "w_in": factory.weight(experts, 2 * hidden, width),
            "w_down": factory.weight(experts, width, hidden),
            "expert_index": make_expert_index(factory, tokens, experts, top_k, _SKEW * skewed),
            "expert_weight": factory.normal(tokens, top_k).softmax(1),
        }
        if gptoss:
            arguments |= {name: arguments[name].mT.contiguous().mT for name in ("w_in", "w_down")}
            arguments |= {
                "b_in": factory.normal(experts, 2 * hidden),
                "b_down": factory.normal(experts, width),
            }
            arguments |= {"activation": "quick_gelu", "interleaved": True, "limit": 7.0, "up_offset": 1.0}
        for projection in ("in", "down") if lora else ():
            a, b = make_adapter(factory, arguments[f"w_{projection}"].shape, _LORA_RANK)
            arguments |= {f"lora_{projection}_a": a, f"lora_{projection}_b": b / 8, "lora_scale": _LORA_SCALE}
        for name in ("w_in", "w_down") if weight_format else ():
            values, scale = make_quantized_weight(factory, arguments[name].shape, weight_format)
            arguments |= {name: values, f"{name}_scale": scale}
        return arguments

    name = (
        f"{'lora-' * lora}{'gptoss-' * gptoss}{'skewed-' * skewed}{tokens}x{width}x{hidden}x{experts}x{top_k}"
    )
    implementations: dict[str, Implementation]
    if weight_format:
        name, implementations = f"{weight_format}-{name}", _get_packed_implementations()
    elif lora:
        implementations = _get_lora_implementations()
    else:
        implementations = {
            "eager": wrap_function(reference.glu_experts),
            "sublayers": wrap_function(glu_experts),
        }
        implementations |= {
            "grouped_mm": _prepare_grouped_mm,
            "liger": _prepare_liger,
            "sonicmoe": _prepare_sonicmoe,
        }
        if tokens <= _MAX_BATCHED_TOKENS:
            implementations["batched_mm"] = wrap_function(_run_batched_mm)
    implementations["sublayers"] = partial(_add_forward_bytes, implementations["sublayers"])
    return Case("glu_experts", Sample(name, make_arguments), implementations)


def _add_forward_bytes(prepare: Implementation, arguments: Arguments) -> Workload:
    """Forward reads `x`, and the chosen experts' part of each stacked tensor."""
    fraction = len(arguments["expert_index"].unique()) / len(arguments["w_in"])
    stacks = [
        value for name, value in arguments.items() if name.startswith(("w_", "b_", "lora_in", "lora_down"))
    ]
    num_bytes = arguments["x"].nbytes + round(fraction * sum(stack.nbytes for stack in stacks))
    return prepare(arguments)._replace(forward_bytes=num_bytes)


def _get_packed_implementations() -> dict[str, Implementation]:
    """The last two get weights that were dequantised beforehand, as transformers loads them to train."""
    opinfo = OPINFOS["glu_experts"]

    def prepare_grouped_mm(arguments: Arguments) -> Workload:
        function = partial(run_merged, run_grouped_mm) if "lora_scale" in arguments else run_grouped_mm
        return _prepare_frozen(function, _check_aligned(_dequantize_weights(arguments)))

    return {
        "eager": partial(_prepare_frozen, opinfo.reference),
        "sublayers": partial(_prepare_frozen, opinfo.function),
        "unpacked": lambda arguments: _prepare_frozen(opinfo.function, _dequantize_weights(arguments)),
        "grouped_mm": prepare_grouped_mm,
    }


def _dequantize_weights(arguments: Arguments) -> Arguments:
    arguments = arguments.copy()
    for name in ("w_in", "w_down"):
        arguments[name] = dequantize(arguments[name], arguments.pop(f"{name}_scale"), arguments["x"].dtype)
    return arguments


def _run_batched_mm(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    interleaved: bool = False,
    **gating: Any,
) -> Tensor:
    """A copy of each assignment's weights through batched matmuls, which transformers uses to decode."""

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = (weight[expert_index] @ rows.unsqueeze(3)).squeeze(3)
        return rows if bias is None else rows + bias[expert_index]

    preact = project(x.unsqueeze(1), w_in, b_in).flatten(0, 1)
    postact = glu(*reference.split_preact(preact, True, interleaved), **gating).unflatten(
        0, expert_index.shape
    )
    return (project(postact, w_down, b_down) * expert_weight.unsqueeze(2)).sum(1)


def _get_lora_implementations() -> dict[str, Implementation]:
    """peft forms each adapted weight, and then runs `grouped_mm`, or any other experts such as ours."""
    opinfo = OPINFOS["glu_experts"]
    return {
        "eager": partial(_prepare_frozen, opinfo.reference),
        "sublayers": partial(_prepare_frozen, opinfo.function),
        "grouped_mm": lambda arguments: _prepare_frozen(
            partial(run_merged, run_grouped_mm), _check_aligned(arguments)
        ),
        "merged": partial(_prepare_frozen, partial(run_merged, glu_experts)),
    }


def _prepare_frozen(function: Callable[..., Tensor], arguments: Arguments) -> Workload:
    frozen = {name: value for name, value in arguments.items() if name.startswith(("w_", "b_"))}
    return wrap_function(partial(function, **frozen))(
        {name: value for name, value in arguments.items() if name not in frozen}
    )


def run_merged(function: Callable[..., Tensor], lora_scale: float, **arguments: Any) -> Tensor:
    """`function` with `w + lora_scale * b @ a` in place of each weight and its adapter."""
    for name in ("in", "down"):
        a, b = arguments.pop(f"lora_{name}_a"), arguments.pop(f"lora_{name}_b")
        arguments[f"w_{name}"] = torch.baddbmm(arguments[f"w_{name}"], b, a, alpha=lora_scale)
    return function(**arguments)


def _make_linear_case(tokens: int, width: int, out: int, experts: int, top_k: int) -> Case:
    _check_experts(experts, top_k)

    def make_arguments(factory: TensorFactory) -> Arguments:
        return {
            "x": factory.normal(tokens, width),
            "weight": factory.weight(experts, out, width),
            "expert_index": make_expert_index(factory, tokens, experts, top_k),
        }

    implementations = {
        "eager": wrap_function(reference.expert_linear),
        "sublayers": wrap_function(expert_linear),
    }
    return Case(
        "expert_linear", Sample(f"{tokens}x{width}x{out}x{experts}x{top_k}", make_arguments), implementations
    )


def _check_experts(experts: int, top_k: int) -> None:
    if not top_k <= experts <= 1024:
        raise ValueError(f"experts must be from top_k to 1024, got {experts} experts and a top_k of {top_k}")


def _check_aligned(arguments: Arguments) -> Arguments:
    if any(size % 8 for size in arguments["w_down"].shape[1:]):
        raise SkipError("grouped_mm needs aligned widths")
    return arguments


def _prepare_grouped_mm(arguments: Arguments) -> Workload:
    return wrap_function(run_grouped_mm)(_check_aligned(arguments))


def run_grouped_mm(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    interleaved: bool = False,
    **gating: Any,
) -> Tensor:
    """A sorted copy of the tokens through PyTorch's grouped matmuls, under autograd."""
    experts, order = expert_index.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w_in), device=x.device), right=True, out_int32=True)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = F.grouped_mm(rows, weight.mT, offs=ends)
        return rows if bias is None else rows + bias[experts]

    preact = project(x[order // expert_index.shape[1]], w_in, b_in)
    rows = project(glu(*reference.split_preact(preact, True, interleaved), **gating), w_down, b_down)
    expanded = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, expert_index.shape)
    return (expanded * expert_weight.unsqueeze(2)).sum(1)


def _prepare_liger(arguments: Arguments) -> Workload:
    function = import_liger("LigerFusedMoEFunction", arguments["x"])
    if "b_in" in arguments:
        raise SkipError("Liger's experts have only SwiGLU, without biases")

    def run_experts(
        x: Tensor, w_in: Tensor, w_down: Tensor, expert_index: Tensor, expert_weight: Tensor
    ) -> Tensor:
        return function.apply(x, w_in, w_down, expert_index, expert_weight)

    return wrap_function(run_experts)(arguments | {"expert_index": arguments["expert_index"].int()})


def _prepare_sonicmoe(arguments: Arguments) -> Workload:
    x, (tokens, top_k) = arguments["x"], arguments["expert_index"].shape
    sonicmoe = import_baseline("sonicmoe", x)
    check_16_bits("sonicmoe", x)
    if "b_in" in arguments:
        raise SkipError("sonicmoe has no clamped gate")
    token_index = torch.arange(tokens, dtype=torch.int32, device=x.device).repeat_interleave(top_k)

    def run_experts(
        x: Tensor, w_in: Tensor, w_down: Tensor, expert_index: Tensor, expert_weight: Tensor
    ) -> Tensor:
        output, _ = sonicmoe.moe_general_routing_inputs(
            x,
            router_scores=expert_weight.flatten(),
            token_indices=token_index,
            expert_indices=expert_index.flatten(),
            w1=w_in.permute(1, 2, 0),
            b1=None,
            w2=w_down.permute(1, 2, 0),
            b2=None,
            E=len(w_in),
            stream_id=None,  # unused
            activation_type=sonicmoe.enums.ActivationType.SWIGLU,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            concat_layout=True,
        )
        return output

    return wrap_function(run_experts)(arguments | {"expert_index": arguments["expert_index"].int()})
