"""A deterministic multi-tensor reduction of float32 partial sums."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv
from ..launch import launch

_BLOCK_K, _BLOCK_N = 8, 256


class Reduction(NamedTuple):
    """`out = factor * partials.sum(0)`, both contiguous."""

    partials: Tensor
    out: Tensor
    factor: float = 1.0


@triton.jit(do_not_specialize=["num_partials"])
def lora_reduce_kernel(
    partials: tl.tuple,
    outs: tl.tuple,
    sizes: tl.tuple,
    factors: tl.tuple,
    num_partials: tl.tensor,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    off_n = tl.program_id(0).to(tl.int64) * BLOCK_N
    offs_n = off_n + tl.arange(0, BLOCK_N)
    for item in tl.static_range(len(partials)):
        if off_n < sizes[item]:
            mask_n = offs_n < sizes[item]
            acc = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
            for off_k in range(0, num_partials, BLOCK_K):
                offs_k = off_k + tl.arange(0, BLOCK_K)[:, None]
                offsets = offs_k.to(tl.int64) * sizes[item] + offs_n[None, :]
                acc += tl.load(partials[item] + offsets, (offs_k < num_partials) & mask_n[None, :], other=0.0)
            out = tl.sum(acc, 0) * factors[item]
            tl.store(outs[item] + offs_n, out.to(outs[item].dtype.element_ty), mask_n)


def launch_reduce(reductions: Sequence[Reduction]) -> None:
    """All `reductions` must have the same number of partial sums."""
    if not (reductions := [each for each in reductions if each.out.numel()]):
        return
    partials, outs, factors = zip(*reductions, strict=True)
    sizes = tuple(out.numel() for out in outs)
    launch(
        lora_reduce_kernel,
        (cdiv(max(sizes), _BLOCK_N),),
        outs[0].device,
        partials=partials,
        outs=outs,
        sizes=sizes,
        factors=factors,
        num_partials=len(partials[0]),
        BLOCK_K=_BLOCK_K,
        BLOCK_N=_BLOCK_N,
        maxnreg=255,  # without it, ptxas spills on sm_80 to stay within 40 registers
    )
