"""Experts with block-FP8 or MXFP4 weights, which `sublayers.transformers.load_quantized` creates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...._ops.common.quantization import FP8_BLOCK_SIZE
from ...._ops.experts.api import GLUExpertsFunction
from ...._runtime.autograd.function import apply_function
from ...._runtime.hardware import get_autocast_dtype
from .gates import FusedGate
from .lora import ActiveLoRA, get_factors
from .stacked import Stack, get_op_arguments

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by item size


class PackedLoRALayer:
    """A base of the only adapter layers that may wrap a `PackedModule`."""


class PackedModule(nn.Module):
    """Each parameter in `weight_names` is quantised, and has the scale `{name}_scale_inv`, as on disk."""

    weight_names: tuple[str, ...]

    def get_packed_tensors(self) -> list[Tensor]:
        return [getattr(self, name + suffix) for name in self.weight_names for suffix in ("", "_scale_inv")]

    def get_operands(self, name: str) -> tuple[Tensor, Tensor]:
        """The values and the scale of a weight, in the dtypes and shapes that `glu_experts` takes."""
        values, scale = getattr(self, name), getattr(self, f"{name}_scale_inv")
        if values.dtype != torch.float8_e4m3fn:
            return values.view(torch.uint8).flatten(2), scale
        return values, scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale.float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to(dtype)` would expand FP8 values and round their scales, so `fn` sees these as integers."""
        packed_ids = {id(tensor) for tensor in self.get_packed_tensors()}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in packed_ids:
                return fn(tensor)
            return fn(tensor.view(_INTEGER_DTYPES[tensor.itemsize])).view(tensor.dtype)

        return super()._apply(convert, recurse)


def find_packed_parameters(model: nn.Module) -> dict[str, Tensor]:
    modules = (module for module in model.modules() if isinstance(module, PackedModule))
    packed_ids = {id(tensor) for module in modules for tensor in module.get_packed_tensors()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) in packed_ids}


class PackedExperts(PackedModule):
    """It takes the place of transformers' experts, and has their names for its parameters."""

    weight_names = "gate_up_proj", "down_proj"  # peft nests its wrappers in this order

    def __init__(self, tensors: dict[str, Tensor | None], gate: FusedGate) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))
        self.gate, self.num_experts = gate, self.get_weight_shape("down_proj")[0]

    def get_weight_shape(self, name: str) -> tuple[int, ...]:
        """`[experts, out, in]` of the dequantised weight."""
        values = getattr(self, name)
        values_per_byte = 1 if values.dtype == torch.float8_e4m3fn else 2
        return *values.shape[:2], values_per_byte * math.prod(values.shape[2:])

    @property
    def has_split_scale(self) -> bool:
        """Whether the gate and up projections, which are quantised separately, end in partial blocks."""
        return (
            self.gate_up_proj.dtype == torch.float8_e4m3fn
            and not self.gate.interleaved
            and self.get_weight_shape("down_proj")[2] % FP8_BLOCK_SIZE != 0
        )

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        lora: ActiveLoRA | None = None,
        recompute: bool = False,
    ) -> Tensor:
        dtype = get_autocast_dtype(hidden_states.device) or hidden_states.dtype
        (w_in, w_in_scale), (w_down, w_down_scale) = map(self.get_operands, self.weight_names)
        if self.has_split_scale:
            w_in_scale = w_in_scale.unflatten(1, (2, -1))
        biases = (getattr(self, f"{name}_bias") for name in self.weight_names)
        b_in, b_down = (None if bias is None else bias.to(dtype) for bias in biases)
        stack = Stack(w_in, w_down, b_in, b_down, get_factors(lora, False), w_in_scale, w_down_scale)
        arguments = get_op_arguments(stack, self.gate, hidden_states, top_k_index, top_k_weights, recompute)
        return apply_function(GLUExpertsFunction, arguments).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        experts, width, hidden = self.get_weight_shape("down_proj")
        weight_format = "fp8" if self.down_proj.dtype == torch.float8_e4m3fn else "mxfp4"
        return f"{experts}, {width}, {hidden}, format={weight_format!r}"


@dataclass(frozen=True)
class PackedReplacement:
    recompute: bool

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return PackedExperts.forward(module, *args, **kwargs, recompute=self.recompute)

    def describe(self, module: Any, /) -> str:
        return "fused quantised experts"
