"""Selects the matmul algorithm: a backend's kernels or, for a long non-causal weight, cuBLAS or an FFT."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from ..._runtime.dispatch.candidates import Candidate, Priority
from . import fft
from .args import MixProblem
from .cublas import CublasStages
from .passes import run_stages
from .stages import StagedPass, Stages

_MIN_CUBLAS_HEAD_DIM = 64  # cuBLAS is called once per head


def make_candidates[**Inputs, Results](
    backend: str,
    pass_name: str,
    run: StagedPass[Inputs, Results],
    problem: MixProblem,
    variants: Mapping[str, Stages],
) -> list[Candidate[Callable[Inputs, Results]]]:
    """`variants` holds the backend's stages for each config. It and the result are ordered best first."""
    use_fft = problem.is_toeplitz and fft.is_fft_faster(problem.seqlen_in, problem.dtype, is_gpu=True)
    has_large_heads = problem.num_channels >= _MIN_CUBLAS_HEAD_DIM * problem.num_heads
    use_cublas = problem.is_long and (use_fft or has_large_heads)
    # Without tensor cores the matmuls dominate, and cuBLAS's are faster.
    use_cublas |= problem.dtype == torch.float32 and not problem.is_tf32
    priority = Priority.LOW if use_cublas else Priority.NORMAL
    ranked = [(name, stages, priority) for name, stages in variants.items()]

    # token_matmul has no other stages, so its cuBLAS candidate is the PyTorch backend.
    if problem.is_long and not pass_name.startswith("token_matmul"):
        default = next(iter(variants.values()))
        for name, is_fft in [("cublas", False), ("fft", True)][: 1 + problem.is_toeplitz]:
            priority = Priority.HIGH if use_cublas and is_fft == use_fft else Priority.LOW
            ranked.append((f"{name}+passes", CublasStages(is_fft, backend_stages=default), priority))
    return [
        Candidate(f"{backend}/{name}", partial(run_stages, run, each), rank, isinstance(each, CublasStages))
        for name, each, rank in sorted(ranked, key=lambda entry: -entry[2])
    ]
