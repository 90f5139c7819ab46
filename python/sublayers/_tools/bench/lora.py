"""A whole feed-forward with frozen weights, and with float32 LoRA on each projection as peft makes it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._ops.common.gating import Gating
from ..._testing.opinfo import Arguments, Sample, TensorFactory
from ..._testing.opinfos import lora_gate
from ...adapters import patch
from ...nn._adapted import Layers, run_layers
from ...nn._lora import Projection
from .case import Case, Implementation, ShapeFormat, SkipError, Workload, make_fp8_case
from .timm_models import drop_compiled

_NAMES = ("gate", "up", "down")
_SCALING = 0.5

Forward = Callable[[Tensor], Tensor]


def get_cases(small: bool) -> list[Case]:
    if small:
        return [drop_compiled(_make_case(128, 64, 192, 8))]
    return [
        _make_case(8192, 4096, 14336, 16),
        _make_case(8192, 4096, 14336, 16, True),
        _make_case(8192, 4096, 14336, 64),
        _make_case(8192, 4096, 14336, 16, fp8=True),
    ]


def get_shape_formats() -> dict[str, ShapeFormat]:
    return {"lora_gate": ShapeFormat(("tokens", "width", "hidden", "rank"), _make_case, ("fp8", "dropout"))}


def _make_case(
    tokens: int, width: int, hidden: int, rank: int, dropout: bool = False, fp8: bool = False
) -> Case:
    def make_arguments(factory: TensorFactory) -> Arguments:
        arguments = lora_gate.make_arguments(
            factory, (tokens, width), hidden, (rank,) * 3, is_packed=False, is_fp32=True
        )
        return arguments | {"lora_dropout_p": 0.05 * dropout}

    implementations = {
        "eager": _wrap_builder(_build_eager),
        "sublayers": _wrap_builder(_build_fused),
        "torch.compile": _wrap_builder(lambda layers: _compile_forward(_build_eager(layers))),
        "peft": _wrap_builder(_build_peft),
        "peft-compiled": _wrap_builder(lambda layers: _compile_forward(_build_peft(layers))),
        "peft-patched": _wrap_builder(lambda layers: _build_peft(layers, patched=True)),
    }
    sample = Sample(f"{'dropout-' * dropout}{tokens}x{width}x{hidden}x{rank}", make_arguments)
    case = Case("lora_gate", sample, implementations)
    if not fp8:
        return case
    fused = _wrap_builder(lambda layers: _build_fused(layers, "fp8"))
    patched = _wrap_builder(lambda layers: _build_peft(layers, patched=True, precision="fp8"))
    return make_fp8_case(case, (width, hidden, width), fused, {"peft-patched": patched})


def _wrap_builder(build: Callable[[list[Projection]], Forward]) -> Implementation:
    def prepare(arguments: Arguments) -> Workload:
        x, (hidden, rank) = arguments["x"].detach().requires_grad_(), arguments["b_gate"].shape
        factory, width = TensorFactory(x.dtype, x.device), x.shape[-1]
        weights = arguments | {"b_down": factory.weight(width, rank).to(arguments["a_down"].dtype)}
        layers, leaves = [], [x]
        for name, shape in zip(_NAMES, [(hidden, width), (hidden, width), (width, hidden)], strict=True):
            base = nn.Linear(*shape[::-1], bias=False, device="meta")
            base.weight = nn.Parameter(factory.weight(*shape), requires_grad=False)
            a, b = (nn.Parameter(weights[f"{matrix}_{name}"]) for matrix in "ab")
            layers.append(Projection(base, a, b, _SCALING, arguments["lora_dropout_p"]))
            leaves += a, b
        forward = build(layers)
        # Under `autograd.grad`, the roofline's `FlopCounterMode` rejects a module whose input is a leaf.
        return Workload(lambda: forward(x.view_as(x) if torch.is_grad_enabled() else x), leaves)

    return prepare


def _build_eager(layers: list[Projection]) -> Forward:
    def project(layer: Any, x: Tensor) -> Tensor:
        dropped = F.dropout(x.to(layer.a.dtype), layer.dropout_p)
        return (layer.base(x) + F.linear(F.linear(dropped, layer.a), layer.b) * layer.scaling).to(x.dtype)

    gate, up, down = layers
    return lambda x: project(down, F.silu(project(gate, x)) * project(up, x))


def _build_fused(layers: list[Projection], precision: str | None = None) -> Forward:
    return functools.partial(run_layers, Layers(layers[:2], layers[2], precision), Gating("silu"), True, 0.0)


class _FeedForward(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.down = gate, up, down

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _build_peft(layers: list[Any], patched: bool = False, precision: str | None = None) -> Forward:
    try:
        peft = importlib.import_module("peft")
    except ImportError as error:
        raise SkipError("peft is not installed") from error
    rank, module = len(layers[0].a), _FeedForward(*(layer.base for layer in layers))
    options = {"r": rank, "lora_alpha": _SCALING * rank, "lora_dropout": layers[0].dropout_p}
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(_NAMES), **options), module)
    for name, layer in zip(_NAMES, layers, strict=True):
        wrapper = getattr(module, name)
        wrapper.lora_A.default.weight, wrapper.lora_B.default.weight = layer.a, layer.b
    if patched:
        patch(module, precision=precision)
    return module


def _compile_forward(forward: Forward) -> Forward:
    torch.compiler.reset()
    return torch.compile(forward, fullgraph=True, dynamic=False)
