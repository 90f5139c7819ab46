"""Forward for a few tokens: two matrix-vector kernels without a sort, which read each chosen expert once.

In the first, the CTAs of an expert's first assignment compute `postact` for all tokens that chose it. In the
second, a CTA owns some columns of the output and loops over the distinct experts, so it can sum their
results without atomics.

The weight is the tensor cores' left operand, and the tokens are the narrow right one. Accumulators are
`[warp, row of the weight, token]`: each warp has its own range of the reduction axis, or its own expert.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..activations import apply_gating
from ..launch import launch
from ..tiles import assume_aligned, split_columns
from .configs import get_gemv_tile
from .dequantize import load_packed_tile
from .gate import get_gate_args, get_preact_columns
from .operands import ExpertWeight, GateOptions
from .tiles import add_bias, get_weight_args


@triton.jit
def _load_experts(
    index: tl.tensor,
    num_tokens: tl.tensor,
    num_experts: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The assignments by token and top-k rank, and their experts: -1 for padding and out-of-range indices."""
    tokens, ranks = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_R)[None, :]
    assignments = tokens * TOP_K + ranks
    experts = tl.load(index + assignments, (tokens < num_tokens) & (ranks < TOP_K), other=-1)
    return assignments, tl.where((experts >= 0) & (experts < num_experts), experts, -1).to(tl.int32)


@triton.jit
def _multiply_tokens(
    weight: tl.tensor,
    strides: tl.tuple,
    expert: tl.tensor,
    offs_n: tl.tensor,
    mask_n: tl.tensor,
    token_ptrs: tl.tensor,
    mask_t: tl.tensor,
    K: tl.tensor,
    NUM_WARPS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANS_B: tl.constexpr,
) -> tl.tensor:
    """`weight[expert, offs_n]` times the vectors at `token_ptrs`. NUM_SPLITS adjacent warps share a sum."""
    first_k = (tl.arange(0, NUM_WARPS) % NUM_SPLITS * BLOCK_K)[:, None, None]
    offs_k = tl.arange(0, BLOCK_K)
    IS_PACKED: tl.constexpr = not isinstance(weight, tl.tensor)
    if IS_PACKED:
        # A thread holds 8 of each 32 columns of the left operand. Permute the reduction axis of both operands
        # so that those are 32 consecutive values, which share a scale.
        offs_k = offs_k // 8 % 4 * 32 + offs_k // 32 * 8 + offs_k % 8
    else:
        stride = tl.cast(assume_aligned(strides[1], 8), tl.int64)
        weight += expert.to(tl.int64) * assume_aligned(strides[0], 8) + offs_n * (1 if TRANS_B else stride)
    K = assume_aligned(K, 8)
    acc = tl.zeros((NUM_WARPS, offs_n.shape[1], token_ptrs.shape[2]), tl.float32)
    for k_tile in range(tl.cdiv(K, NUM_SPLITS * BLOCK_K)):
        off_k = first_k + k_tile * (NUM_SPLITS * BLOCK_K)
        rows_k, columns_k = off_k + offs_k[None, :, None], off_k + offs_k[None, None, :]
        vectors = tl.load(token_ptrs + rows_k, mask_t & (rows_k < K), other=0.0)
        if IS_PACKED:
            tile = load_packed_tile(weight, expert, offs_n, mask_n, off_k, BLOCK_K, vectors.dtype, True)
            tile = (
                tile.reshape(NUM_WARPS, offs_n.shape[1], 4, 4, 8).permute(0, 1, 3, 2, 4).reshape(tile.shape)
            )
        else:
            tile = tl.load(
                weight + columns_k * (stride if TRANS_B else 1), mask_n & (columns_k < K), other=0.0
            )
        acc = tl.dot(tile, vectors, acc)
    return acc


@triton.jit(do_not_specialize=["num_tokens", "num_experts"])
def experts_gemv_up_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    position: tl.tensor,  # None, and `preact` too, unless the pre-activations are saved
    preact: tl.tensor,  # by row
    postact: tl.tensor,  # by assignment
    source_stride: tl.tensor,
    w_strides: tl.tuple,
    num_tokens: tl.tensor,
    num_experts: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    gating: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    TRANS_B: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    assignments, experts = _load_experts(index, num_tokens, num_experts, TOP_K, BLOCK_T, BLOCK_R)
    expert = tl.load(index + tl.program_id(1))
    is_chosen = (experts == expert) & (experts >= 0)
    if tl.min(tl.where(is_chosen, assignments, BLOCK_T * BLOCK_R)) != tl.program_id(1):
        return
    hidden, off_h = assume_aligned(N, 8), tl.program_id(0) * BLOCK_N
    offs_n, mask_n = get_preact_columns(off_h, hidden, BLOCK_N, INTERLEAVED)
    tokens = tl.arange(0, BLOCK_T)[None, None, :]
    token_ptrs = source + tokens.to(tl.int64) * assume_aligned(source_stride, 8)
    acc = _multiply_tokens(
        *(weight, w_strides, expert, offs_n[None, :, None], mask_n[None, :, None]),
        *(token_ptrs, tokens < num_tokens, K, NUM_WARPS, NUM_WARPS, BLOCK_K, TRANS_B),
    )
    tile = add_bias(tl.sum(acc, 0).T, bias, expert, 2 * hidden, offs_n, mask_n).to(postact.dtype.element_ty)
    is_chosen = is_chosen[:, :, None]
    if preact is not None:
        rows = tl.load(position + assignments[:, :, None], is_chosen, other=0)
        tl.store(preact + rows * (2 * hidden) + offs_n, tile[:, None, :], is_chosen & mask_n)

    gate_tile, up_tile = split_columns(tile, INTERLEAVED)
    if not GATE_FIRST:
        gate_tile, up_tile = up_tile, gate_tile
    postact_tile, _, _ = apply_gating(gate_tile, up_tile, gating, ACTIVATION)
    offs_h = off_h + tl.arange(0, BLOCK_N)
    out_ptrs = postact + assignments[:, :, None] * hidden + offs_h
    tl.store(out_ptrs, postact_tile.to(tile.dtype)[:, None, :], is_chosen & (offs_h < hidden))


@triton.jit(do_not_specialize=["num_tokens", "num_experts"])
def experts_gemv_down_kernel(
    source: tl.tensor,  # `postact`
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    expert_weight: tl.tensor,
    out: tl.tensor,
    w_strides: tl.tuple,
    num_tokens: tl.tensor,
    num_experts: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    TRANS_B: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    NUM_SPLITS: tl.constexpr = max(NUM_WARPS // BLOCK_R, 1)
    assignments, experts = _load_experts(index, num_tokens, num_experts, TOP_K, BLOCK_T, BLOCK_R)
    routing_weights = tl.load(expert_weight + assignments, experts >= 0, other=0.0).to(tl.float32)
    lanes, flat_experts = tl.arange(0, BLOCK_T * BLOCK_R), experts.reshape(BLOCK_T * BLOCK_R)
    is_repeat = (flat_experts[:, None] == flat_experts[None, :]) & (lanes[:, None] < lanes[None, :])
    is_first = ((tl.sum(is_repeat.to(tl.int32), 0) == 0) & (flat_experts >= 0)).to(tl.int32)
    distinct_index = tl.cumsum(is_first, 0) * is_first - 1

    warps, N = tl.arange(0, NUM_WARPS), assume_aligned(N, 8)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < N
    total = tl.zeros((NUM_WARPS, BLOCK_N, BLOCK_T), tl.float32)
    for first_index in range(0, tl.sum(is_first), NUM_WARPS // NUM_SPLITS):
        is_selected = distinct_index[None, :] == (first_index + warps // NUM_SPLITS)[:, None]
        expert = tl.max(tl.where(is_selected, flat_experts[None, :], -1), 1)[:, None, None]
        is_chosen = (experts[None] == expert) & (expert >= 0)  # a token may choose an expert several times
        rows = tl.max(tl.where(is_chosen, assignments[None], -1), 2)[:, None, :]
        routing_weight = tl.sum(tl.where(is_chosen, routing_weights[None], 0.0), 2)[:, None, :]
        mask = mask_n[None, :, None] & (expert >= 0)
        acc = _multiply_tokens(
            *(weight, w_strides, expert, offs_n[None, :, None], mask, source + rows * assume_aligned(K, 8)),
            *(rows >= 0, K, NUM_WARPS, NUM_SPLITS, BLOCK_K, TRANS_B),
        )
        if bias is not None:
            mask &= (warps % NUM_SPLITS == 0)[:, None, None]
            acc += tl.load(bias + expert.to(tl.int64) * N + offs_n[None, :, None], mask, other=0.0).to(
                tl.float32
            )
        total += tl.where(rows >= 0, acc * routing_weight, 0.0)  # a NaN weight must not reach other tokens
    tokens = tl.arange(0, BLOCK_T)[None, :]
    out_tile = tl.sum(total, 0).to(out.dtype.element_ty)
    tl.store(out + tokens * N + offs_n[:, None], out_tile, mask_n[:, None] & (tokens < num_tokens))


def launch_up(
    x: Tensor,
    weight: ExpertWeight,
    bias: Tensor | None,
    index: Tensor,
    gate: GateOptions,
    position: Tensor | None,
    preact: Tensor | None,
    postact: Tensor,
) -> None:
    """Sizes and strides are multiples of 8, and `index` is contiguous."""
    arguments, N = _get_common_args(False, x, weight, bias, index), postact.shape[1]
    arguments["BLOCK_N"] //= 2  # it has both the gate's and the up projection's rows
    launch(
        experts_gemv_up_kernel,
        (cdiv(N, arguments["BLOCK_N"]), index.numel()),
        x.device,
        **arguments,
        position=position,
        preact=preact,
        postact=postact,
        source_stride=x.stride(0),
        N=N,
        **get_gate_args(gate),
    )


def launch_down(
    postact: Tensor,
    weight: ExpertWeight,
    bias: Tensor | None,
    index: Tensor,
    expert_weight: Tensor,
    out: Tensor,
) -> None:
    arguments, N = _get_common_args(True, postact, weight, bias, index), out.shape[1]
    launch(
        experts_gemv_down_kernel,
        (cdiv(N, arguments["BLOCK_N"]) if len(out) else 0,),
        out.device,
        **arguments,
        expert_weight=expert_weight.contiguous(),
        out=out,
        N=N,
    )


def _get_common_args(
    is_down: bool, source: Tensor, weight: ExpertWeight, bias: Tensor | None, index: Tensor
) -> dict[str, Any]:
    (num_tokens, top_k), weight_args = index.shape, get_weight_args(weight)
    tile = get_gemv_tile(is_down, num_tokens, weight.format, weight_args["TRANS_B"])
    return weight_args | {
        "source": source,
        "bias": None if bias is None else bias.contiguous(),
        "index": index,
        "num_tokens": num_tokens,
        "num_experts": weight.shape[0],
        "K": source.shape[1],
        "TOP_K": top_k,
        "NUM_WARPS": tile.num_warps,
        "BLOCK_T": tile.block_m,
        "BLOCK_R": triton.next_power_of_2(top_k),
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
        "maxnreg": tile.max_registers,
    }
