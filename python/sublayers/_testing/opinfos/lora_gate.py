"""The OpInfo of the gate with adapters."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._ops.lora_gate import reference
from ..._ops.lora_gate.api import LoRAGateFunction, lora_gate
from ..opinfo import Arguments, Causality, Mutation, OpInfo, TensorFactory, with_concatenated_outputs
from .builders import BF16, F16, F32, map_input, sample_builder, set_value, shorten_axis


def make_arguments(
    factory: TensorFactory,
    shape: Sequence[int],
    hidden: int,
    ranks: Sequence[int],
    is_packed: bool = False,
    is_fp32: bool = False,
    **options: Any,
) -> Arguments:
    """A rank of 0 omits an adapter. If `is_fp32`, the adapters are float32."""
    *leading, width = shape
    rows, (gate_rank, up_rank, down_rank) = hidden * (1 + is_packed), ranks
    sizes = {"a_gate": (gate_rank, width), "b_gate": (rows, gate_rank)} if gate_rank else {}
    sizes |= {"a_up": (up_rank, width), "b_up": (rows, up_rank)} if up_rank else {}
    sizes |= {"a_down": (down_rank, hidden)} if down_rank else {}
    dtype = torch.promote_types(factory.dtype, F32) if is_fp32 else factory.dtype
    return {
        "gate": factory.normal(*leading, rows),
        "up": None if is_packed else factory.normal(*leading, rows),
        "x": factory.normal(*shape) if gate_rank or up_rank else None,
        **{name: factory.weight(*size).to(dtype) for name, size in sizes.items()},
        **{"gate_scaling": 0.75, "up_scaling": 1.5, "down_scaling": 2.0},
        **options,
    }


_make_sample = sample_builder(make_arguments)
_BASIC = _make_sample("basic", BF16, (3, 7, 40), 48, (16, 8, 16))
_SAMPLES = (
    # A CTA loops over several tiles along both axes, and each reduction is split among several CTAs.
    _make_sample("tiles", BF16, (70, 136), 776, (16, 16, 16), is_fp32=True, lora_dropout_p=0.25),
    _make_sample("float16-float32", F16, (2, 20, 72), 72, (8, 8, 8), is_fp32=True, lora_dropout_p=0.1),
    _make_sample("odd", F16, (37, 35), 67, (1, 5, 31), activation="gelu", product_dropout_p=0.2),
    _make_sample("float32", F32, (33, 70), 70, (32, 4, 12), activation="gelu_tanh", lora_dropout_p=0.3),
    _make_sample(
        "packed", F16, (2, 21, 24), 136, (12, 0, 4), is_packed=True, gate_first=False, lora_dropout_p=0.1
    ),
    _make_sample("packed-64", BF16, (9, 24), 40, (64, 0, 0), is_packed=True, is_fp32=True, up_offset=1.0),
    # In 16 bits, rounding decides on which side of a non-differentiable point a pre-activation falls.
    _make_sample("clamped", F32, (9, 24), 40, (8, 8, 8), limit=1.5, up_offset=1.0),
    _make_sample("relu", F32, (9, 24), 40, (8, 8, 8), activation="relu"),
    _make_sample("gate-only", F16, (5, 24), 40, (8, 0, 0), activation="quick_gelu", gate_scale=0.5),
    _make_sample("up-only", BF16, (24,), 40, (0, 20, 0), lora_dropout_p=0.5, product_dropout_p=0.5),
    _make_sample("down-only", F16, (35, 24), 40, (0, 0, 16), activation="relu2", lora_dropout_p=0.1),
    _make_sample("rank-256", F16, (70, 24), 136, (256, 33, 130), lora_dropout_p=0.1, product_dropout_p=0.1),
    _make_sample("rank-48-float32", F16, (9, 24), 40, (48, 48, 48), is_fp32=True),
    _make_sample(
        "large", BF16, (1100, 520), 2730, (16, 16, 16), is_fp32=True, slow=True, lora_dropout_p=0.05
    ),
)


def _get_reduction_size(arguments: Arguments) -> int:
    width = 0 if arguments["x"] is None else arguments["x"].shape[-1]
    return max(math.prod(arguments["gate"].shape[:-1]), arguments["gate"].shape[-1], width, 256)


OPINFOS = (
    OpInfo(
        function=with_concatenated_outputs(lora_gate),
        autograd_function=LoRAGateFunction,
        reference=with_concatenated_outputs(reference.lora_gate),
        basic=_BASIC,
        samples=_SAMPLES,
        reduction=_get_reduction_size,
        batched=("gate", "up", "x"),
        bad_inputs=(
            shorten_axis("x", 1, r".* = \[3, 7, 40\], got \[3, 6, 40\]"),
            shorten_axis("b_up", 1, r".* = \[48, 8\], got \[48, 7\]"),
            set_value("b_gate", None, ValueError, "a_gate and b_gate must be given together"),
            map_input("a_down", "rank-0", lambda a: a[:0], "have a rank of at least 1, got 0"),
            set_value("up_scaling", "2", TypeError, "up_scaling must be a number, got '2'"),
            set_value("lora_dropout_p", 2, ValueError, "lora_dropout_p must be from 0 to 1, got 2"),
        ),
        mutations=(
            Mutation("lora_gate.gate", "(acc_up, dup", "(acc_up, dgate"),
            Mutation("lora_gate.gate", "grad_tile += down_factor * ", "grad_tile += "),
            Mutation("lora_gate.lora_a", "acc_up * up_factor", "acc_up * gate_factor"),
            Mutation("lora_gate.lora_a", "grad_tile += apply_mask(", "grad_tile = apply_mask("),
            Mutation("lora_gate.reduce", "tl.sum(acc, 0) * factors[item]", "tl.sum(acc, 0)"),
            Mutation("lora_gate.large_rank", "+ update).to(up_tile", "- update).to(up_tile"),
        ),
        causality=Causality(_BASIC, dict.fromkeys(("gate", "up", "x"), 1), output_axis=1),
    ),
)
