"""The Triton candidates. Each function imports its kernels, since Triton may be absent."""

from functools import partial

from ..._runtime.dispatch.candidates import BackwardFunction, Candidate, ForwardFunction, Priority
from ..._runtime.hardware import Gpu
from ..fp8.backend_triton import get_quantizer
from .args import FFNArgs, FFNProblem, GateArgs, GateProblem
from .fp8_passes import FP8Passes
from .passes import FFNPasses, GatePasses

# Above this K the matmul dominates, and fusion is faster only within a few percent of cuBLAS's throughput.
# No recorded benchmark shows that the fused kernels reach that.
_MAX_FUSED_K = 2048
# Up to this K, a problem that does not occupy all SMs is bound by launch overhead.
_MAX_LAUNCH_BOUND_K = 512
# From this token count on, stacking the two weights costs under 5% of the kernel's time.
_MIN_STACKED_TOKENS = 8192


def get_gate_forward_candidates(problem: GateProblem, gpu: Gpu) -> list[Candidate[ForwardFunction[GateArgs]]]:
    from ...triton_kernels.glu.gate import launch_gate

    return [Candidate("triton/gate", GatePasses(launch_gate).forward)]


def get_gate_backward_candidates(
    problem: GateProblem, gpu: Gpu
) -> list[Candidate[BackwardFunction[GateArgs]]]:
    from ...triton_kernels.glu.gate import launch_gate

    return [Candidate("triton/gate", GatePasses(launch_gate).backward)]


def get_ffn_forward_candidates(problem: FFNProblem, gpu: Gpu) -> list[Candidate[ForwardFunction[FFNArgs]]]:
    from ...triton_kernels.glu import configs, ffn, gate

    if problem.fp8:
        return _get_fp8_candidates(problem, gpu, "forward")
    unfused: ForwardFunction[FFNArgs] = FFNPasses(gate.launch_gate).forward
    candidates = [Candidate("triton/cublas+gate", unfused, uses_library=True)]
    for config in configs.get_forward_configs(gpu, problem.dtype, problem.aligned):
        priority = _get_fusion_priority(problem, problem.width, gpu, config.ctas_per_sm > 0)
        if config.stack_weights and not problem.packed and problem.tokens < _MIN_STACKED_TOKENS:
            priority = Priority.LOW
        passes = FFNPasses(gate.launch_gate, partial(ffn.launch_forward, config))
        candidates.append(Candidate(f"triton/{config.name}", passes.forward, priority))
    return candidates


def get_ffn_backward_candidates(problem: FFNProblem, gpu: Gpu) -> list[Candidate[BackwardFunction[FFNArgs]]]:
    from ...triton_kernels.glu import configs, ffn, gate

    if problem.fp8:
        return _get_fp8_candidates(problem, gpu, "backward")
    unfused: BackwardFunction[FFNArgs] = FFNPasses(gate.launch_gate).backward
    candidates = [Candidate("triton/cublas+gate", unfused, uses_library=True)]
    for config in configs.get_backward_configs(gpu, problem.dtype, problem.aligned):
        priority = _get_fusion_priority(problem, problem.out, gpu, config.ctas_per_sm > 0)
        passes = FFNPasses(gate.launch_gate, partial(ffn.launch_backward, config))
        candidates.append(Candidate(f"triton/{config.name}", passes.backward, priority))
    return candidates


def _get_fp8_candidates(problem: FFNProblem, gpu: Gpu, direction: str) -> list[Candidate]:
    """Both give the same results, so timing may choose between them."""
    from ...triton_kernels.fp8 import gate as fp8_gate
    from ...triton_kernels.glu import gate

    passes = FP8Passes(get_quantizer(gpu), gate.launch_gate)
    separate = Candidate("triton/fp8-separate", getattr(passes, direction), uses_library=True)
    num_elements = problem.hidden * (1 if direction == "forward" else 2)
    if num_elements > fp8_gate.MAX_ROW_ELEMENTS:
        return [separate]
    priority = Priority.HIGH if num_elements <= fp8_gate.MAX_UNSPILLED_ELEMENTS else Priority.LOW
    passes = passes._replace(launch_fused=fp8_gate.launch_gate)
    return [Candidate("triton/fp8-fused", getattr(passes, direction), priority), separate]


def _get_fusion_priority(problem: FFNProblem, K: int, gpu: Gpu, use_tma: bool) -> Priority:
    """HIGH if the fused kernel is expected to be faster than cuBLAS and a gate kernel, otherwise LOW."""
    if problem.dtype.itemsize != 2 or not problem.aligned:
        return Priority.LOW
    if problem.tokens * problem.hidden >= 2 * gpu.num_sms * 128 * 128:
        return Priority.HIGH if K <= _MAX_FUSED_K else Priority.LOW
    # Encoding TMA descriptors takes as much host time as the launches that fusion saves.
    return Priority.HIGH if K <= _MAX_LAUNCH_BOUND_K and not use_tma else Priority.LOW
