"""A stable counting sort of the assignments by expert, without host synchronization.

A CTA owns a chunk of assignments. The first kernel computes each chunk's histogram. The second turns the
histograms into the chunk's first row for each expert, and scatters its assignments. A single chunk needs only
the second.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.sizes import cdiv, round_up
from ..launch import launch
from .operands import Routing

_BLOCK = 128
_MIN_CHUNK_SIZE = 512
_MAX_CHUNKS = 128  # every CTA reads all histograms


@triton.jit
def _load_bins(index: tl.tensor, offs: tl.tensor, end: tl.tensor, num_experts: tl.tensor) -> tl.tensor:
    """Each assignment's expert, or `num_experts` if that is out of range."""
    value = tl.load(index + offs, offs < end, other=-1)
    return tl.where((value >= 0) & (value < num_experts), value, num_experts).to(tl.int32)


@triton.jit
def _compute_histogram(
    index: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    num_experts: tl.tensor,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Padding lanes count as out of range. Only the last chunk has any, so no row depends on that count."""
    count = tl.zeros((NUM_BINS,), tl.int32)
    for off in range(start, end, BLOCK):
        count += tl.histogram(_load_bins(index, off + tl.arange(0, BLOCK), end, num_experts), NUM_BINS)
    return count


@triton.jit(do_not_specialize=["num_rows", "chunk_size", "num_experts"])
def experts_count_kernel(
    index: tl.tensor,
    counts: tl.tensor,  # [num_chunks, NUM_BINS]
    num_rows: tl.tensor,
    chunk_size: tl.tensor,
    num_experts: tl.tensor,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0) * chunk_size
    end = tl.minimum(start + chunk_size, num_rows)
    count = _compute_histogram(index, start, end, num_experts, NUM_BINS, BLOCK)
    tl.store(counts + tl.program_id(0) * NUM_BINS + tl.arange(0, NUM_BINS), count)


@triton.jit(do_not_specialize=["num_rows", "chunk_size", "num_experts"])
def experts_scatter_kernel(
    index: tl.tensor,
    counts: tl.tensor,  # None for one chunk
    order: tl.tensor,
    position: tl.tensor,
    offsets: tl.tensor,
    num_rows: tl.tensor,
    chunk_size: tl.tensor,
    num_experts: tl.tensor,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0) * chunk_size
    end = tl.minimum(start + chunk_size, num_rows)
    bins = tl.arange(0, NUM_BINS)
    prefix = tl.zeros((NUM_BINS,), tl.int32)
    if counts is None:
        total = _compute_histogram(index, start, end, num_experts, NUM_BINS, BLOCK)
    else:
        total = tl.zeros((NUM_BINS,), tl.int32)
        for off_chunk in range(0, tl.num_programs(0), 8):
            chunks = off_chunk + tl.arange(0, 8)[:, None]
            count = tl.load(counts + chunks * NUM_BINS + bins[None, :], chunks < tl.num_programs(0), other=0)
            total += tl.sum(count, 0)
            prefix += tl.sum(tl.where(chunks < tl.program_id(0), count, 0), 0)
    starts = tl.cumsum(total, 0) - total
    if tl.program_id(0) == 0:
        tl.store(offsets + bins, starts, bins <= num_experts)

    next_rows = starts + prefix
    lanes = tl.arange(0, BLOCK)
    for off in range(start, end, BLOCK):
        offs = off + lanes
        expert = _load_bins(index, offs, end, num_experts)
        is_earlier = (expert[:, None] == expert[None, :]) & (lanes[:, None] < lanes[None, :])
        row = tl.gather(next_rows, expert, 0) + tl.sum(is_earlier.to(tl.int32), 0)
        tl.store(order + row, offs, offs < end)
        tl.store(position + offs, tl.where(expert < num_experts, row, -1), offs < end)
        next_rows += tl.histogram(expert, NUM_BINS)


def launch_route(index: Tensor, routing: Routing) -> None:
    num_rows, num_experts = routing.num_rows, routing.num_experts
    chunk_size = max(round_up(cdiv(num_rows, _MAX_CHUNKS), _BLOCK), _MIN_CHUNK_SIZE)
    num_chunks, num_bins = max(cdiv(num_rows, chunk_size), 1), max(1 << num_experts.bit_length(), 32)
    counts = routing.order.new_empty((num_chunks, num_bins)) if num_chunks > 1 else None
    arguments = {"index": index.contiguous(), "counts": counts, "num_rows": num_rows, "BLOCK": _BLOCK}
    arguments |= {"chunk_size": chunk_size, "num_experts": num_experts, "NUM_BINS": num_bins}
    if counts is not None:
        launch(experts_count_kernel, (num_chunks,), index.device, **arguments)
    launch(experts_scatter_kernel, (num_chunks,), index.device, **routing._asdict(), **arguments)
