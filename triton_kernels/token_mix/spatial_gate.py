"""gMLP's gate:  y = input_act(u) * gate_act(preact),  with  preact = W norm(input_act(v)) + bias + extra.

`u` and `v` are the halves of z, read in place. A block owns one tile of `y`. Forward saves only z and the
norm's statistics, and backward recomputes `preact`. With SKIP_MATMUL, `v` holds the matmul's result, and the
kernels are pointwise.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activations import activate
from ..launch import launch
from .block import Block, Heads, Tokens, count_n_tiles, get_block, get_grid, get_heads, wrap_norm, wrap_tokens
from .configs import Config
from .mainloop import run_mainloop
from .operands import Gate, GateBackward, Layer, Norm, Source
from .subtiles import SUBTILE_M, split_tile
from .tile import add_bias, get_token_mask, load_tile, prefetch_tile, store_tile
from .weights import Weight, prepare_weights


@triton.jit(do_not_specialize=["seqlen"], do_not_specialize_on_alignment=["bias", "v_mask", "mask"])
def spatial_gate_kernel(
    u: Tokens,
    v: Tokens,
    v_norm: Norm,  # this, `v_mask` and V_ACTIVATION are no-ops if `v` is already normalised
    v_mask: tl.tensor,
    weight: Weight,  # None with SKIP_MATMUL; Triton 3.6 cannot test it for None
    bias: tl.tensor,
    extra: Tokens,
    mask: tl.tensor,
    y: Tokens,
    heads: Heads,
    seqlen: tl.tensor,
    V_ACTIVATION: tl.constexpr,
    U_ACTIVATION: tl.constexpr,
    GATE_ACTIVATION: tl.constexpr,
    SKIP_MATMUL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    dtype: tl.constexpr = y.base.dtype.element_ty
    if SKIP_MATMUL:
        block, acc = _load_mixed(v, heads, seqlen, BLOCK_N, BLOCK_M)
    else:
        block = get_block(tl.cdiv(seqlen, BLOCK_M), heads, weight.triangle, BLOCK_N)
        prefetch_tile(u, block, heads, seqlen, BLOCK_M)
        acc = run_mainloop(
            v, weight, block, seqlen, PRECISION, BLOCK_M, BLOCK_K, v_norm, v_mask, V_ACTIVATION
        )

    subtiles = split_tile(acc)
    for idx in tl.static_range(len(subtiles)):
        offs_m = block.pid_m * BLOCK_M + idx * SUBTILE_M + tl.arange(0, SUBTILE_M)
        preact, unmasked = compute_preact(subtiles[idx], bias, extra, mask, block, offs_m, seqlen)
        gate = activate(preact, GATE_ACTIVATION, dtype)[0]
        tile = activate(load_tile(u, block, offs_m, unmasked), U_ACTIVATION, dtype)[0] * gate
        store_tile(y, block, offs_m, offs_m < seqlen, zero_masked(tile, mask, unmasked))


@triton.jit(do_not_specialize=["seqlen"], do_not_specialize_on_alignment=["bias", "v_mask", "mask"])
def spatial_gate_backward_kernel(
    grad: Tokens,
    u: Tokens,
    v: Tokens,
    v_norm: Norm,
    v_mask: tl.tensor,
    weight: Weight,  # None with SKIP_MATMUL; Triton 3.6 cannot test it for None
    bias: tl.tensor,
    extra: Tokens,
    mask: tl.tensor,
    grad_u: Tokens,
    grad_preact: Tokens,
    normalized: Tokens,  # for the weight's gradient, or None
    bias_partials: tl.tensor,  # [batch * channel tiles, heads, seqlen], or None
    heads: Heads,
    seqlen: tl.tensor,
    V_ACTIVATION: tl.constexpr,
    U_ACTIVATION: tl.constexpr,
    GATE_ACTIVATION: tl.constexpr,
    SKIP_MATMUL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    dtype: tl.constexpr = u.base.dtype.element_ty
    if SKIP_MATMUL:
        block, acc = _load_mixed(v, heads, seqlen, BLOCK_N, BLOCK_M)
    else:
        block = get_block(tl.cdiv(seqlen, BLOCK_M), heads, weight.triangle, BLOCK_N)
        prefetch_tile(u, block, heads, seqlen, BLOCK_M)
        prefetch_tile(grad, block, heads, seqlen, BLOCK_M)
        acc = run_mainloop(
            v, weight, block, seqlen, PRECISION, BLOCK_M, BLOCK_K, v_norm, v_mask, V_ACTIVATION, normalized
        )

    subtiles = split_tile(acc)
    for idx in tl.static_range(len(subtiles)):
        offs_m = block.pid_m * BLOCK_M + idx * SUBTILE_M + tl.arange(0, SUBTILE_M)
        preact, unmasked = compute_preact(subtiles[idx], bias, extra, mask, block, offs_m, seqlen)
        gate, gate_dact = activate(preact, GATE_ACTIVATION, dtype)
        u_act, dact = activate(load_tile(u, block, offs_m, unmasked), U_ACTIVATION, dtype)
        g = load_tile(grad, block, offs_m, unmasked)
        mask_m = offs_m < seqlen
        if grad_u is not None:
            store_tile(grad_u, block, offs_m, mask_m, zero_masked(g * gate * dact, mask, unmasked))
        dpreact = zero_masked(g * u_act * gate_dact, mask, unmasked)
        store_tile(grad_preact, block, offs_m, mask_m, dpreact)
        if bias_partials is not None:
            tl.store(bias_partials + block.partial_idx * seqlen + offs_m, tl.sum(dpreact, 0), mask_m)


@triton.jit
def _load_mixed(
    mixed: Tokens, heads: Heads, seqlen: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[Block, tl.tensor]:
    block = get_block(tl.cdiv(seqlen, BLOCK_M), heads, "full", BLOCK_N)
    offs_m = block.pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    return block, load_tile(mixed, block, offs_m, offs_m < seqlen)


@triton.jit
def compute_preact(
    acc: tl.tensor,
    bias: tl.tensor,
    extra: Tokens,
    mask: tl.tensor,
    block: Block,
    offs_m: tl.tensor,
    seqlen: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `preact`, and which of its tokens are in bounds and unmasked."""
    unmasked = get_token_mask(mask, block.batch_idx, offs_m, seqlen)
    preact = add_bias(acc, bias, block, offs_m, seqlen)
    if extra is not None:
        preact += load_tile(extra, block, offs_m, unmasked)
    return preact, unmasked


@triton.jit
def zero_masked(tile: tl.tensor, mask: tl.tensor, unmasked: tl.tensor) -> tl.tensor:
    if mask is not None:
        tile = tl.where(unmasked[None, :], tile, 0.0)
    return tile


def launch_forward(config: Config, source: Source | Tensor, layer: Layer, gate: Gate, y: Tensor) -> None:
    """Write `y`. `source` is the layer's input, with its statistics computed, or else the matmul's result."""
    kernel_args = _get_kernel_args(config, source, layer, gate)
    launch(spatial_gate_kernel, get_grid(y, layer, config), y.device, y=wrap_tokens(y), **kernel_args)


def launch_backward(
    config: Config,
    backward: GateBackward,
    source: Source | Tensor,
    layer: Layer,
    gate: Gate,
    grad_preact: Tensor,
    normalized: Tensor | None = None,
) -> Tensor | None:
    """Write `grad_u`, `grad_preact` and `normalized`. Return the partials of the bias gradient, if needed."""
    grad, grad_u, needs_grad = backward
    shape = count_n_tiles(grad, layer, config), layer.num_heads, layer.seqlen_out
    bias_partials = grad.new_empty(shape, dtype=torch.float32) if "bias" in needs_grad else None
    launch(
        spatial_gate_backward_kernel,
        get_grid(grad, layer, config),
        grad.device,
        grad=wrap_tokens(grad),
        grad_u=wrap_tokens(grad_u),
        grad_preact=wrap_tokens(grad_preact),
        normalized=wrap_tokens(normalized),
        bias_partials=bias_partials,
        **_get_kernel_args(config, source, layer, gate),
    )
    return bias_partials


def _get_kernel_args(config: Config, source: Source | Tensor, layer: Layer, gate: Gate) -> dict[str, Any]:
    weight = prepare_weights(config, layer)[0] if isinstance(source, Source) else None
    source = source if isinstance(source, Source) else Source(source)
    return dict(
        u=wrap_tokens(gate.u),
        v=wrap_tokens(source.x),
        v_norm=wrap_norm(source.norm),
        v_mask=source.mask,
        weight=weight,
        SKIP_MATMUL=weight is None,
        bias=layer.bias,
        extra=wrap_tokens(gate.extra),
        mask=gate.mask,
        heads=get_heads(gate.u, layer),
        seqlen=layer.seqlen_in,
        V_ACTIVATION=source.activation,
        U_ACTIVATION=gate.input_activation,
        GATE_ACTIVATION=gate.activation,
        **config.get_kernel_args(gate.u.dtype),
    )
