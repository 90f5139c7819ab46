"""The Triton candidates. Each function imports its kernels, since Triton may be absent."""

from collections.abc import Callable

import torch

from ..._runtime.dispatch.candidates import BackwardFunction, Candidate, ForwardFunction, Priority
from ..._runtime.hardware import Gpu
from .args import LoRAGateProblem

# Above this rank, the partial sums over the hidden axis cause more L2 traffic than fusion saves.
MAX_FUSED_RANK = 32
# Up to this many pre-activations, the candidate with the fewest launches is the fastest.
_MAX_LAUNCH_BOUND_ELEMENTS = 2**20


def get_forward_candidates(problem: LoRAGateProblem, gpu: Gpu) -> list[Candidate[ForwardFunction]]:
    from .triton_passes import LARGE_RANK_PASSES, run_fused_forward

    return _make_candidates(problem, run_fused_forward, LARGE_RANK_PASSES.forward)


def get_backward_candidates(problem: LoRAGateProblem, gpu: Gpu) -> list[Candidate[BackwardFunction]]:
    from .triton_passes import LARGE_RANK_PASSES, run_fused_backward

    return _make_candidates(problem, run_fused_backward, LARGE_RANK_PASSES.backward)


def _make_candidates[F: Callable](problem: LoRAGateProblem, fused: F, large_rank: F) -> list[Candidate[F]]:
    is_compute_bound = (
        problem.dtype == torch.float32  # without tensor cores
        and not problem.tf32
        and problem.tokens * problem.hidden > _MAX_LAUNCH_BOUND_ELEMENTS
    )
    if max(problem.ranks) <= MAX_FUSED_RANK:
        return [
            Candidate("triton/fused", fused, Priority.LOW if is_compute_bound else Priority.NORMAL),
            Candidate("triton/cublas+gate", large_rank, uses_library=True),
        ]
    # The gate kernel's own matmuls are no longer small, so PyTorch's candidate is the library candidate. But
    # that one is slow to generate a dropout mask.
    priority = Priority.LOW if is_compute_bound and not problem.dropout else Priority.NORMAL
    return [Candidate("triton/cublas+gate", large_rank, priority)]
