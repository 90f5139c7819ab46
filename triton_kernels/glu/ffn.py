"""The two matmuls of the gated feed-forward that have the gate as their epilogue.

    forward:   gate = x w_gate^T + b_gate,  up = x w_up^T + b_up,  postact = dropout(act(gate) * up)
    backward:  grad_postact = grad w_down,  then grad_gate, grad_up and the recomputed postact

`x` and `grad` are [M, K], and every result is [M, N], for M tokens and the hidden size N. A CTA computes one
tile of the results at a time, and with TMA it is persistent. Forward saves `gate` and `up`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._ops.common.dropout import Dropout, get_dropout_kernel_args
from ..._ops.common.gating import Gating, get_gating_kernel_args, split_gate_up
from ..._runtime.hardware import get_gpu, is_tma_addressable
from ..._runtime.sizes import cdiv
from ..launch import get_alignment, get_dot_precision, get_row_strides, launch
from ..tiles import copy_registers, load_tile, match_layout, split_columns, split_subtiles, store_tile
from .configs import Config
from .gate import apply_gating_dropout
from .operands import GateOperands, InProjOperands


@triton.jit
def _get_tile_offsets(
    tile_id: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Grouped ordering with GROUP_M = 8, so that concurrent CTAs share their operands in L2."""
    tiles_per_group = 8 * tl.cdiv(N, BLOCK_N)
    first_tile_m = tile_id // tiles_per_group * 8
    group_size_m = tl.minimum(tl.cdiv(M, BLOCK_M) - first_tile_m, 8)
    off_m = (first_tile_m + tile_id % tiles_per_group % group_size_m) * BLOCK_M
    return off_m, tile_id % tiles_per_group // group_size_m * BLOCK_N


@triton.jit
def _add_bias(tile: tl.tensor, bias: tl.tensor, off_n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        offs_n = off_n + tl.arange(0, tile.shape[1])
        tile += tl.load(bias + offs_n, offs_n < N, other=0.0).to(tl.float32)[None, :]
    return tile


@triton.jit
def _round_to_storage(tile: tl.tensor, matrix: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    if TMA:
        rounded = tile.to(matrix.dtype)
    else:
        rounded = tile.to(matrix.dtype.element_ty)
    return rounded


@triton.jit
def _shift_subtiles(subtiles: tl.tuple) -> tl.tuple:
    """Move each subtile to the previous index, since a loop cannot index registers dynamically."""
    if len(subtiles) == 2:
        shifted = (copy_registers(subtiles[1]), subtiles[1])
    else:
        left = (copy_registers(subtiles[1]), copy_registers(subtiles[2]))
        shifted = (left[0], left[1], copy_registers(subtiles[3]), subtiles[3])  # type: ignore[assignment]
    return shifted


@triton.jit(do_not_specialize=["M", "drop_threshold"])
def glu_ffn_forward_kernel(
    x: tl.tensor,
    w_gate: tl.tensor,  # describes both weights, as [2, N, K], when `w_up` is None
    w_up: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    gate: tl.tensor,  # None, and `up` too, when nothing is saved
    up: tl.tensor,
    postact: tl.tensor,
    x_stride: tl.tensor,
    w_gate_stride: tl.tensor,
    w_up_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    postact_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> None:
    num_tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        off_m, off_n = _get_tile_offsets(tile_id, M, N, BLOCK_M, BLOCK_N)
        if w_up is None:
            acc = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
            for k_tile in range(tl.cdiv(K, BLOCK_K)):
                x_tile = x.load([off_m, k_tile * BLOCK_K])
                w_tile = w_gate.load([0, off_n, k_tile * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
                acc = tl.dot(x_tile, w_tile.T, acc, input_precision=PRECISION)
            if GATE_FIRST:
                acc_gate, acc_up = split_columns(acc, False)
            else:
                acc_up, acc_gate = split_columns(acc, False)
        else:
            acc_gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            acc_up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k_tile in range(tl.cdiv(K, BLOCK_K)):
                off_k = k_tile * BLOCK_K
                x_tile = load_tile(x, x_stride, (off_m, off_k), (M, K), BLOCK_M, BLOCK_K, ALIGN_K, TMA)
                wg_tile = load_tile(
                    w_gate, w_gate_stride, (off_n, off_k), (N, K), BLOCK_N, BLOCK_K, ALIGN_K, TMA
                )
                wu_tile = load_tile(w_up, w_up_stride, (off_n, off_k), (N, K), BLOCK_N, BLOCK_K, ALIGN_K, TMA)
                acc_gate = tl.dot(x_tile, wg_tile.T, acc_gate, input_precision=PRECISION)
                acc_up = tl.dot(x_tile, wu_tile.T, acc_up, input_precision=PRECISION)

        # `postact` is computed from the rounded values, so that backward recomputes it bit for bit.
        gate_tile = _round_to_storage(_add_bias(acc_gate, b_gate, off_n, N), x, TMA)
        up_tile = _round_to_storage(_add_bias(acc_up, b_up, off_n, N), x, TMA)
        tile_offset, shape = (off_m, off_n), (M, N)
        if gate is not None:
            store_tile(gate, gate_stride, tile_offset, shape, gate_tile, ALIGN_N, TMA)
            store_tile(up, up_stride, tile_offset, shape, up_tile, ALIGN_N, TMA)
        postact_tile, _, _ = apply_gating_dropout(
            gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
        )
        store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN_N, TMA)


@triton.jit(do_not_specialize=["M", "drop_threshold"])
def glu_ffn_backward_kernel(
    grad: tl.tensor,
    w_down: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,  # each output is None when it is not needed
    grad_up: tl.tensor,
    postact: tl.tensor,
    grad_stride: tl.tensor,
    w_down_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_gate_stride: tl.tensor,
    grad_up_stride: tl.tensor,
    postact_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    seed: tl.tensor,
    drop_threshold: tl.tensor,
    keep_scale: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    NUM_SUBTILES: tl.constexpr,
    EPILOGUE_STAGES: tl.constexpr,
) -> None:
    SUBTILE_N: tl.constexpr = BLOCK_N // NUM_SUBTILES
    num_tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        off_m, off_n = _get_tile_offsets(tile_id, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k_tile in range(tl.cdiv(K, BLOCK_K)):
            off_k = k_tile * BLOCK_K
            grad_tile = load_tile(grad, grad_stride, (off_m, off_k), (M, K), BLOCK_M, BLOCK_K, ALIGN_K, TMA)
            w_tile = load_tile(w_down, w_down_stride, (off_k, off_n), (K, N), BLOCK_K, BLOCK_N, ALIGN_N, TMA)
            acc = tl.dot(grad_tile, w_tile, acc, input_precision=PRECISION)

        # Subtiling leaves enough registers for a second CTA, whose main loop overlaps with this epilogue.
        # As a pipelined loop it prefetches later subtiles. A flattened loop may contain only one inner loop.
        subtiles, shape = split_subtiles(_round_to_storage(acc, grad, TMA), NUM_SUBTILES), (M, N)
        for index in tl.range(
            NUM_SUBTILES, num_stages=EPILOGUE_STAGES, loop_unroll_factor=NUM_SUBTILES if FLATTEN else 1
        ):
            tile_offset = off_m, off_n + index * SUBTILE_N
            gate_tile = load_tile(gate, gate_stride, tile_offset, shape, BLOCK_M, SUBTILE_N, ALIGN_N, TMA)
            up_tile = load_tile(up, up_stride, tile_offset, shape, BLOCK_M, SUBTILE_N, ALIGN_N, TMA)
            postact_tile, dout_dgate, dout_dup = apply_gating_dropout(
                gate_tile, up_tile, tile_offset, seed, drop_threshold, keep_scale, gating, ACTIVATION
            )
            grad_postact = subtiles[0].to(tl.float32)
            if postact is not None:
                postact_tile = match_layout(postact_tile, grad_postact)
                store_tile(postact, postact_stride, tile_offset, shape, postact_tile, ALIGN_N, TMA)
            if grad_gate is not None:
                store_tile(
                    grad_gate, grad_gate_stride, tile_offset, shape, grad_postact * dout_dgate, ALIGN_N, TMA
                )
            if grad_up is not None:
                store_tile(grad_up, grad_up_stride, tile_offset, shape, grad_postact * dout_dup, ALIGN_N, TMA)
            subtiles = _shift_subtiles(subtiles)


def launch_forward(config: Config, operands: InProjOperands, gating: Gating, dropout: Dropout) -> None:
    x, weights, gate_first, b_gate, b_up, gate, up, postact = operands
    w_up: Tensor | None
    w_block: tuple[int, ...] = config.block_n, config.block_k
    if not config.stack_weights:
        w_gate, w_up = split_gate_up(weights, gate_first, dim=0)
    else:
        # Using the weights' address difference as a stride would avoid the copy, but it varies per replay.
        w_gate = torch.stack(list(weights)) if len(weights) == 2 else weights[0].unflatten(0, (2, -1))
        w_up, w_block = None, (2, *w_block)
    _launch(
        glu_ffn_forward_kernel,
        config,
        k_major={
            "x": (_ensure_addressable(x, config), (config.block_m, config.block_k)),
            "w_gate": (w_gate, w_block),
            "w_up": (w_up, w_block),
        },
        n_major=_get_epilogue_operands(config, gate=gate, up=up, postact=postact),
        sizes=(*postact.shape, x.shape[1]),
        GATE_FIRST=gate_first or not config.stack_weights,
        b_gate=None if b_gate is None else b_gate.contiguous(),
        b_up=None if b_up is None else b_up.contiguous(),
        **get_dropout_kernel_args(dropout),
        **get_gating_kernel_args(gating),
    )


def launch_backward(
    config: Config, w_down: Tensor, operands: GateOperands, gating: Gating, dropout: Dropout
) -> None:
    """Here `operands.grad` is the gradient of the down projection's output."""
    matrices = operands._asdict()
    grad, results = matrices.pop("grad"), _get_epilogue_operands(config, **matrices)
    _launch(
        glu_ffn_backward_kernel,
        config,
        k_major={"grad": (_ensure_addressable(grad, config), (config.block_m, config.block_k))},
        n_major={"w_down": (w_down, (config.block_k, config.block_n)), **results},
        sizes=(*operands.gate.shape, grad.shape[1]),
        NUM_SUBTILES=config.num_subtiles,
        EPILOGUE_STAGES=config.epilogue_stages or config.num_subtiles,
        **get_dropout_kernel_args(dropout),
        **get_gating_kernel_args(gating),
    )


Operands = dict[str, tuple[Any, tuple[int, ...]]]  # name -> (matrix or None, block shape)


def _get_epilogue_operands(config: Config, **matrices: Tensor | None) -> Operands:
    block_shape = config.block_m, config.block_n // config.num_subtiles
    return {name: (matrix, block_shape) for name, matrix in matrices.items()}


def _launch(
    kernel: Any, config: Config, k_major: Operands, n_major: Operands, sizes: Sequence[int], **arguments: Any
) -> None:
    (M, N, K), use_tma = sizes, config.ctas_per_sm > 0
    num_ctas = cdiv(M, config.block_m) * cdiv(N, config.block_n)
    if num_ctas == 0:
        return
    a = next(iter(k_major.values()))[0]
    for operands, size, alignment_name in ((k_major, K, "ALIGN_K"), (n_major, N, "ALIGN_N")):
        strides = get_row_strides({name: matrix for name, (matrix, _) in operands.items()})
        arguments |= strides | {alignment_name: get_alignment(size, *strides.values())}
        for name, (matrix, block_shape) in operands.items():
            if use_tma and matrix is not None:
                matrix = TensorDescriptor(matrix, matrix.shape, matrix.stride(), list(block_shape))
            arguments[name] = matrix
    if use_tma:
        num_ctas = min(num_ctas, config.ctas_per_sm * get_gpu(a.device).num_sms)
    launch(
        kernel,
        (num_ctas,),
        a.device,
        M=M,
        N=N,
        K=K,
        **arguments,
        PRECISION=get_dot_precision(a.dtype),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        TMA=use_tma,
        FLATTEN=config.flatten,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


def _ensure_addressable(matrix: Tensor, config: Config) -> Tensor:
    """For `x` and `grad`. The other operands' alignment was checked when the config was selected."""
    if config.ctas_per_sm and not is_tma_addressable(matrix):
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix
