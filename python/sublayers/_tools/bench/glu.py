"""Cases of the gate and of the gated feed-forward."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.glu import api as ops
from ..._ops.glu import reference
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from .case import (
    Case,
    Implementation,
    ShapeFormat,
    SkipError,
    Workload,
    check_16_bits,
    import_baseline,
    make_fp8_case,
    wrap_compiled,
    wrap_function,
)


def get_cases(small: bool) -> list[Case]:
    if small:
        return [
            _make_gate(128, 512),
            _make_packed_gate(128, 512),
            _make_ffn(128, 64, 192),
            _make_packed_ffn(128, 64, 192),
        ]
    return [
        _make_ffn(16384, 768, 2048),
        _make_ffn(8192, 4096, 14336),
        _make_ffn(8192, 4096, 14336, fp8=True),
        _make_gate(8192, 14336),
        _make_ffn(8192, 2048, 5632),
        _make_ffn(8192, 1280, 3420),
        _make_ffn(8, 4096, 14336)._replace(directions=("forward",)),
        _make_packed_ffn(16384, 768, 1152),
        _make_packed_gate(16384, 2730),
    ]


def get_shape_formats() -> dict[str, ShapeFormat]:
    gate, ffn = ("tokens", "hidden"), ("tokens", "width", "hidden")
    return {
        "glu": ShapeFormat(gate, _make_gate),
        "glu_packed": ShapeFormat(gate, _make_packed_gate),
        "glu_ffn": ShapeFormat(ffn, _make_ffn, ("fp8",)),
        "glu_ffn_packed": ShapeFormat(ffn, _make_packed_ffn),
    }


def _make_case(op: str, sample: Sample, baselines: Mapping[str, Implementation], **fields: Any) -> Case:
    eager, fused = getattr(reference, op), getattr(ops, op)
    implementations = {"eager": wrap_function(eager), "sublayers": wrap_function(fused)}
    return Case(op, sample, implementations | {"torch.compile": wrap_compiled(eager), **baselines}, **fields)


def _make_gate(tokens: int, hidden: int) -> Case:
    sample = Sample(
        f"{tokens}x{hidden}",
        lambda factory: {name: factory.normal(tokens, hidden) for name in ("gate", "up")},
    )
    return _make_case("glu", sample, {"liger": _prepare_liger_gate, "copy": _prepare_copy}, bounds=("copy",))


def _make_packed_gate(tokens: int, hidden: int) -> Case:
    sample = Sample(f"{tokens}x{hidden}", lambda factory: {"z": factory.normal(tokens, 2 * hidden)})
    return _make_case("glu_packed", sample, {})


def _make_ffn_sample(tokens: int, width: int, hidden: int, out_features: dict[str, int]) -> Sample:
    def make_arguments(factory: TensorFactory) -> Arguments:
        in_proj = {name: factory.weight(size, width) for name, size in out_features.items()}
        return {"x": factory.normal(tokens, width), **in_proj, "w_down": factory.weight(width, hidden)}

    return Sample(f"{tokens}x{width}x{hidden}", make_arguments)


def _make_ffn(tokens: int, width: int, hidden: int, fp8: bool = False) -> Case:
    sample = _make_ffn_sample(tokens, width, hidden, {"w_gate": hidden, "w_up": hidden})
    if fp8:
        case = _make_case("glu_ffn", sample, {}, op_options={"precision": "fp8"})
        fused = wrap_function(functools.partial(ops.glu_ffn, **case.op_options))
        return make_fp8_case(case, (width, hidden, width), fused, {"torchao-compiled": _prepare_torchao})
    baselines = {"liger": _prepare_liger_ffn, "liger-mlp": _prepare_liger_mlp, "quack": _prepare_quack}
    return _make_case("glu_ffn", sample, baselines)


def _make_packed_ffn(tokens: int, width: int, hidden: int) -> Case:
    sample = _make_ffn_sample(tokens, width, hidden, {"w_in": 2 * hidden})
    return _make_case("glu_ffn_packed", sample, {"quack": _prepare_quack})


class _Copy(torch.autograd.Function):
    """Copies that move as many bytes as the gate must: 3 tensors' worth forward, and 5 backward."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, source: Tensor, target: Tensor) -> Tensor:
        ctx.buffers = source, target
        target[: 3 * gate.numel() // 2].copy_(source[: 3 * gate.numel() // 2])
        return gate.view_as(gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        source, target = ctx.buffers
        target.copy_(source)
        return grad, None, None


def _prepare_copy(arguments: Arguments) -> Workload:
    gate = arguments["gate"].detach().requires_grad_()
    source, target = (gate.new_empty(5 * gate.numel() // 2).normal_() for _ in range(2))
    return Workload(lambda: _Copy.apply(gate, source, target), [gate])


def import_liger(name: str, tensor: Tensor) -> Any:
    if (function := getattr(import_baseline("liger_kernel.ops", tensor), name, None)) is None:
        raise SkipError(f"this version of liger_kernel has no {name}")
    return function


def _prepare_liger_gate(arguments: Arguments) -> Workload:
    function = import_liger("LigerSiLUMulFunction", arguments["gate"])
    # Its backward overwrites its inputs, so it gets copies.
    copies = {name: tensor.clone() for name, tensor in arguments.items()}
    return wrap_function(lambda gate, up: function.apply(gate, up))(copies)


def _prepare_liger_ffn(arguments: Arguments) -> Workload:
    function = import_liger("LigerSiLUMulFunction", arguments["x"])

    def run_ffn(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        return F.linear(function.apply(F.linear(x, w_gate), F.linear(x, w_up)), w_down)

    return wrap_function(run_ffn)(arguments)


def _prepare_liger_mlp(arguments: Arguments) -> Workload:
    function = import_liger("LigerMLPFunction", arguments["x"])
    if any(size % 8 for size in arguments["w_down"].shape):
        raise SkipError("Liger's fused MLP needs aligned widths")

    def run_ffn(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        return function.apply(x[None], w_gate, w_up, w_down).squeeze(0)

    return wrap_function(run_ffn)(arguments)


def _prepare_torchao(arguments: Arguments) -> Workload:
    """torchao's recipe with rowwise scales and 16-bit weight gradients, which is the closest to ours."""
    float8 = import_baseline("torchao.float8", arguments["x"])
    check_16_bits("torchao", arguments["x"])
    layers = torch.nn.ModuleList()
    for name in ("w_gate", "w_up", "w_down"):
        out_features, in_features = arguments[name].shape
        layers.append(torch.nn.Linear(in_features, out_features, bias=False, device="meta"))
        layers[-1].weight = torch.nn.Parameter(arguments[name])
    recipe = float8.Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    gate, up, down = float8.convert_to_float8_training(layers, config=recipe)
    torch.compiler.reset()
    run_ffn = torch.compile(lambda x: down(F.silu(gate(x)) * up(x)), fullgraph=True, dynamic=False)
    x = arguments["x"].detach().requires_grad_()
    return Workload(lambda: run_ffn(x), [x, gate.weight, up.weight, down.weight])


class _UsePacked(torch.autograd.Function):
    """Returns `packed`, a copy of the two weights, in place of them, at no cost in either direction."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        return packed.view_as(packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.chunk(2)


def _prepare_quack(arguments: Arguments) -> Workload:
    """quack takes one packed weight, so separate ones are concatenated before the timing."""
    mlp = import_baseline("quack.mlp", arguments["x"])
    check_16_bits("quack", arguments["x"])
    if any(size % 8 for size in arguments["w_down"].shape):
        raise SkipError("quack needs aligned widths")

    def run_packed(x: Tensor, w_in: Tensor, w_down: Tensor) -> Tensor:
        return mlp.mlp_func(x, w_in, w_down, "swiglu", concat_layout=True)

    if "w_in" in arguments:
        return wrap_function(run_packed)(arguments)
    packed = torch.cat([arguments["w_gate"], arguments["w_up"]])

    def run_separate(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        return run_packed(x, _UsePacked.apply(packed, w_gate, w_up), w_down)

    return wrap_function(run_separate)(arguments)
