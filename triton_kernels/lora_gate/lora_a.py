"""The LoRA A projections of the gate and up adapters, with their dropout.

    forward:   s = factor * mask(x) a^T
    backward:  grad_x = sum of mask(grad_s a),  grad_a = grad_s^T mask(x)

`x` is [M, N], each `a` is [rank, N], and each `s` is [M, rank]. A forward CTA owns BLOCK_M rows. A backward
CTA owns BLOCK_N columns and one split of M, and writes partial sums of `grad_a`.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import get_alignment, launch
from ..tiles import load_tile, store_tile
from . import adapters
from .adapters import GATE_SALT, UP_SALT, accumulate_wgrad, apply_mask, load_low_rank
from .gate import Grid
from .operands import Operands


@triton.jit(do_not_specialize=["M", "lora_threshold"])
def lora_a_kernel(
    x: tl.tensor,
    a_gate: tl.tensor,  # None, and so is its `s`, where a projection has no adapter
    a_up: tl.tensor,
    s_gate: tl.tensor,
    s_up: tl.tensor,
    gate_factor: tl.tensor,
    up_factor: tl.tensor,
    x_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    lora_seed: tl.tensor,
    lora_threshold: tl.tensor,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    RANK_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    off_m = tl.program_id(0) * BLOCK_M
    key = None if lora_seed is None else tl.load(lora_seed)
    acc_gate, acc_up = tl.zeros((BLOCK_M, BLOCK_R), tl.float32), tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for off_n in range(0, N, BLOCK_N):
        tile_offset = off_m, off_n
        x_tile = load_tile(x, x_stride, tile_offset, (M, N), BLOCK_M, BLOCK_N, ALIGN, False).to(RANK_DTYPE)
        if a_gate is not None:
            a = load_tile(a_gate, N, (0, off_n), (GATE_RANK, N), BLOCK_R, BLOCK_N, ALIGN, False)
            masked = apply_mask(x_tile, tile_offset, key, lora_threshold, GATE_SALT)
            acc_gate = tl.dot(masked, a.to(RANK_DTYPE).T, acc_gate, input_precision=PRECISION)
        if a_up is not None:
            a = load_tile(a_up, N, (0, off_n), (UP_RANK, N), BLOCK_R, BLOCK_N, ALIGN, False)
            masked = apply_mask(x_tile, tile_offset, key, lora_threshold, UP_SALT)
            acc_up = tl.dot(masked, a.to(RANK_DTYPE).T, acc_up, input_precision=PRECISION)
    if a_gate is not None:
        store_tile(s_gate, GATE_RANK, (off_m, 0), (M, GATE_RANK), acc_gate * gate_factor, 1, False)
    if a_up is not None:
        store_tile(s_up, UP_RANK, (off_m, 0), (M, UP_RANK), acc_up * up_factor, 1, False)


@triton.jit(do_not_specialize=["M", "rows_per_split", "lora_threshold"])
def lora_a_backward_kernel(
    x: tl.tensor,
    a_gate: tl.tensor,
    a_up: tl.tensor,
    grad_s_gate: tl.tensor,  # each gradient is None when it is not needed
    grad_s_up: tl.tensor,
    grad_x: tl.tensor,
    grad_a_gate: tl.tensor,  # [num_m_splits, rank, N]
    grad_a_up: tl.tensor,
    x_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    rows_per_split: tl.tensor,
    lora_seed: tl.tensor,
    lora_threshold: tl.tensor,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    RANK_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    off_n, split, shape = tl.program_id(0) * BLOCK_N, tl.program_id(1), (M, N)
    key = None if lora_seed is None else tl.load(lora_seed)
    gate_shape, up_shape = (GATE_RANK, N), (UP_RANK, N)
    if grad_s_gate is not None:
        a_gate_tile = load_tile(a_gate, N, (0, off_n), gate_shape, BLOCK_R, BLOCK_N, ALIGN, False).to(
            RANK_DTYPE
        )
    if grad_s_up is not None:
        a_up_tile = load_tile(a_up, N, (0, off_n), up_shape, BLOCK_R, BLOCK_N, ALIGN, False).to(RANK_DTYPE)
    acc_gate, acc_up = tl.zeros((BLOCK_R, BLOCK_N), tl.float32), tl.zeros((BLOCK_R, BLOCK_N), tl.float32)

    m_min = split * rows_per_split
    for off_m in tl.range(
        m_min, m_min + tl.minimum(rows_per_split, M - m_min), BLOCK_M, num_stages=NUM_STAGES
    ):
        tile_offset, grad_tile = (off_m, off_n), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if x is not None:
            x_tile = load_tile(x, x_stride, tile_offset, shape, BLOCK_M, BLOCK_N, ALIGN, False).to(RANK_DTYPE)
        if grad_s_gate is not None:
            grad_s = load_low_rank(grad_s_gate, off_m, M, GATE_RANK, BLOCK_M, BLOCK_R)
            update = tl.dot(grad_s, a_gate_tile, input_precision=PRECISION)
            grad_tile = apply_mask(update, tile_offset, key, lora_threshold, GATE_SALT)
            if grad_a_gate is not None:
                masked = apply_mask(x_tile, tile_offset, key, lora_threshold, GATE_SALT)
                acc_gate = accumulate_wgrad(acc_gate, masked, grad_s_gate, off_m, M, GATE_RANK, PRECISION)
        if grad_s_up is not None:
            grad_s = load_low_rank(grad_s_up, off_m, M, UP_RANK, BLOCK_M, BLOCK_R)
            update = tl.dot(grad_s, a_up_tile, input_precision=PRECISION)
            grad_tile += apply_mask(update, tile_offset, key, lora_threshold, UP_SALT)
            if grad_a_up is not None:
                masked = apply_mask(x_tile, tile_offset, key, lora_threshold, UP_SALT)
                acc_up = accumulate_wgrad(acc_up, masked, grad_s_up, off_m, M, UP_RANK, PRECISION)
        if grad_x is not None:
            store_tile(grad_x, N, tile_offset, shape, grad_tile, ALIGN, False)

    off_split = split.to(tl.int64) * N
    if grad_a_gate is not None:
        store_tile(grad_a_gate + off_split * GATE_RANK, N, (0, off_n), gate_shape, acc_gate, ALIGN, False)
    if grad_a_up is not None:
        store_tile(grad_a_up + off_split * UP_RANK, N, (0, off_n), up_shape, acc_up, ALIGN, False)


def launch_forward(operands: Operands, x: Tensor, s: Sequence[Tensor]) -> None:
    arguments = _get_kernel_args(operands, x, x.shape[1])
    arguments |= dict.fromkeys(("s_gate", "s_up", "gate_factor", "up_factor"))
    for adapter, out in zip(operands.adapters, s, strict=True):
        arguments |= {f"s_{adapter.name}": out, f"{adapter.name}_factor": adapter.factor}
    grid, num_stages = (cdiv(len(x), adapters.FUSED_BLOCK_M),), adapters.get_fused_num_stages(operands)
    launch(lora_a_kernel, grid, x.device, **arguments, num_warps=4, num_stages=num_stages)


def launch_backward(operands: Operands, grid: Grid, x: Tensor | None, **gradients: Tensor | None) -> None:
    """`gradients` are the kernel's five `grad_*` arguments."""
    N = operands.adapters[0].a.shape[1]
    launch(
        lora_a_backward_kernel,
        (cdiv(N, adapters.get_fused_block_n(operands)), grid.num_m_splits),
        operands.gate.device,
        **_get_kernel_args(operands, x, N) | gradients,
        rows_per_split=grid.rows_per_split,
        NUM_STAGES=adapters.get_fused_num_stages(operands),
        num_warps=4,
    )


def _get_kernel_args(operands: Operands, x: Tensor | None, N: int) -> dict[str, Any]:
    a = {each.name: each.a.contiguous() for each in operands.adapters}
    x_stride = 0 if x is None else x.stride(0)
    return {
        **{"x": x, "a_gate": a.get("gate"), "a_up": a.get("up"), "x_stride": x_stride, "N": N},
        **{"GATE_RANK": operands.ranks[0], "UP_RANK": operands.ranks[1], "ALIGN": get_alignment(N, x_stride)},
        **adapters.get_adapter_args(operands) | adapters.get_fused_tile_args(operands),
    }
