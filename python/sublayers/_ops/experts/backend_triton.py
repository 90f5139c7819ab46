"""The Triton candidates. Each function imports its kernels, since Triton may be absent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch.candidates import Candidate, Priority
from ..._runtime.hardware import Gpu
from ...triton_kernels.experts import configs
from ...triton_kernels.experts.operands import Routing
from . import passes
from .args import ExpertsArgs, ExpertsProblem

# From this hidden size on, the matmuls dominate the gather and the gate.
_MIN_GROUPED_HIDDEN_SIZE = 2048
# PyTorch tests the major version. Elsewhere `grouped_mm` is a loop that synchronizes.
_GROUPED_ARCHS = range(90, 110)
_MAX_GROUPS = 1023
# Without tensor cores, an expert's matmul of this many multiply-adds outlasts its launch on any GPU. With
# more rows than this it is compute-bound too, so the loop over cuBLAS is worth its one synchronization.
_MIN_CUBLAS_FMAS, _MAX_MEMORY_BOUND_ROWS = 2**30, 64
# Each CTA of the GEMV kernels scans all assignments, and a tensor core's narrow operand has 8 columns.
_MAX_GEMV_TOKENS, _MAX_GEMV_TOP_K = 8, 16
# Decoding in the main loop about halves the tensor cores' rate. With HBM, decoding into scratch costs less
# from some 300 rows per expert on. Each chunk launches the whole grid, though, whose unused CTAs add up.
_MIN_SCRATCH_ROWS, _MAX_SCRATCH_CHUNKS = 512, 8


def get_fused_candidates(run_pass: Callable[..., Any], problem: ExpertsProblem, gpu: Gpu) -> list[Candidate]:
    """`run_pass` is one of the functions in `passes`."""
    from ...triton_kernels.experts.stages import FusedStages

    priority = Priority.LOW if _is_cublas_faster(problem) else Priority.NORMAL
    return [
        Candidate(f"triton/{config.name}", partial(run_pass, partial(FusedStages, config)), priority)
        for config in _get_configs(problem, gpu)
    ]


def get_all_candidates(run_pass: Callable[..., Any], problem: ExpertsProblem, gpu: Gpu) -> list[Candidate]:
    from ...triton_kernels.experts.stages import GroupedStages

    candidates = get_fused_candidates(run_pass, problem, gpu)
    is_supported = problem.alignment == 8 and not problem.biased and problem.experts <= _MAX_GROUPS
    is_supported &= not problem.is_quantized
    if is_supported and gpu.arch in _GROUPED_ARCHS and problem.dtype.itemsize == 2:
        is_large = problem.hidden >= _MIN_GROUPED_HIDDEN_SIZE and problem.rows_per_expert >= 256
        uses_library = problem.dtype == torch.bfloat16  # see `GroupedStages`
        priority = Priority.HIGH if is_large and uses_library else Priority.LOW
        run = partial(run_pass, partial(GroupedStages, _get_configs(problem, gpu)[0]))
        candidates.append(Candidate("triton/grouped+gate", run, priority, uses_library))
    if run_pass is passes.run_experts_forward and _supports_gemv(problem):
        candidates.insert(0, Candidate("triton/gemv", _run_gemv_forward))
    return candidates


def _supports_gemv(problem: ExpertsProblem) -> bool:
    is_small = problem.tokens <= _MAX_GEMV_TOKENS and problem.top_k <= _MAX_GEMV_TOP_K
    return is_small and problem.dtype.itemsize == 2 and problem.alignment == 8 and not problem.has_lora


def _run_gemv_forward(args: ExpertsArgs, save: bool) -> list[Tensor]:
    from ...triton_kernels.experts import gemv
    from ...triton_kernels.experts.routing import launch_route

    results, index = args.make_empty_results(save), args.expert_index.contiguous()
    position = preact = None
    if save:  # only backward needs the sort
        routing = Routing(*results[1:4])
        launch_route(index, routing)
        if not args.recompute:
            position, preact = routing.position, results[4]
    x = passes.ensure_vectorizable(args.x)
    postact = x.new_empty((index.numel(), args.w_in.shape[1] // 2))
    gemv.launch_up(x, args.in_proj.operand, args.b_in, index, args.gate, position, preact, postact)
    gemv.launch_down(postact, args.down_proj.operand, args.b_down, index, args.expert_weight, results[0])
    return results


def _is_cublas_faster(problem: ExpertsProblem) -> bool:
    rows = problem.rows_per_expert
    is_large = rows > _MAX_MEMORY_BOUND_ROWS and rows * problem.width * problem.hidden >= _MIN_CUBLAS_FMAS
    return is_large and problem.dtype == torch.float32 and not problem.tf32


def _get_configs(problem: ExpertsProblem, gpu: Gpu) -> list[configs.Config]:
    rows = problem.rows_per_expert
    options = configs.get_configs(gpu, problem.dtype, rows, problem.hidden, problem.alignment)
    if not problem.is_quantized:
        return options
    in_loop = configs.get_packed_config(gpu, options[0], problem.dtype, problem.alignment)
    if rows <= _MAX_MEMORY_BOUND_ROWS or 0 in (problem.width, problem.hidden, problem.out):
        return [in_loop]
    scratch = [configs.get_scratch_config(config) for config in options]
    expert_bytes = 2 * problem.hidden * problem.width * problem.dtype.itemsize
    has_few_chunks = configs.count_scratch_chunks(problem.experts, expert_bytes) <= _MAX_SCRATCH_CHUNKS
    has_hbm = gpu.arch == 80 or gpu.has_large_smem
    return (
        [*scratch, in_loop]
        if rows >= _MIN_SCRATCH_ROWS and has_few_chunks and has_hbm
        else [in_loop, *scratch]
    )
