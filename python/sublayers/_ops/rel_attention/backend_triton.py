"""The Triton candidates. The kernels are imported lazily, since Triton may not be installed."""

from collections.abc import Callable
from functools import partial

import torch

from ..._runtime.dispatch.candidates import Candidate, Priority
from ..._runtime.hardware import Gpu
from . import passes
from .args import AttentionProblem

MAX_HEAD_DIM = 256


def get_candidates(problem: AttentionProblem, gpu: Gpu, is_backward: bool = False) -> list[Candidate]:
    from ...triton_kernels.rel_attention import bwd, configs, fwd

    passes.check_size_limits(problem, MAX_HEAD_DIM)
    head_dim, priority = max(problem.head_size, problem.value_size), _get_priority(problem)
    variants = {"r_key": "r_key" in problem.options, "clamp": problem.clamp, "packed": problem.is_packed}
    variant = next(filter(variants.get, variants), None)
    by_pass = configs.get_configs(gpu, problem.dtype, problem.tf32, head_dim, variant, _is_short(problem))
    launch: Callable[..., None] = bwd.launch_backward if is_backward else fwd.launch_forward
    return [
        Candidate(f"triton/{config.name}", partial(launch, config), priority)
        for config in (by_pass.backward if is_backward else by_pass.forward)
    ]


def _get_priority(problem: AttentionProblem) -> Priority:
    """Above a head size of 64, float32 tiles have 16 rows, and three times the instructions for each pair.

    PyTorch still loses where launches dominate, and for packed sequences, whose lengths it cannot read.
    """
    is_fp32 = problem.dtype == torch.float32 and not problem.tf32
    is_slow = is_fp32 and max(problem.head_size, problem.value_size) > 64
    return Priority.LOW if is_slow and not (problem.is_packed or _is_short(problem)) else Priority.NORMAL


def _is_short(problem: AttentionProblem) -> bool:
    return problem.query_length <= 128 or problem.num_distances <= 256
