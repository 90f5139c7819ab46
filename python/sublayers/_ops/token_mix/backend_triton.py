"""The Triton candidates. The kernels are imported lazily, since Triton may not be installed."""

from collections.abc import Callable, Sequence

from ..._runtime.dispatch.candidates import Candidate
from ..._runtime.hardware import Gpu
from . import algorithm
from .args import MixProblem
from .stages import StagedPass

_FUSED_KERNELS = ("mlp_gradients", "gate_input_grad")


def get_candidates[**Inputs, Results](
    pass_name: str, run: StagedPass[Inputs, Results], kernels: Sequence[str], problem: MixProblem, gpu: Gpu
) -> list[Candidate[Callable[Inputs, Results]]]:
    from ...triton_kernels.token_mix.configs import ProblemShape, get_configs
    from .triton_stages import TritonStages

    shape = ProblemShape(problem.seqlen_in, problem.seqlen_out, problem.dtype, problem.input_activation)
    if pass_name == "token_matmul.backward":  # grad_x = W^T grad
        shape = shape._replace(seqlen_in=problem.seqlen_out, seqlen_out=problem.seqlen_in)
    stages = {
        config.name: TritonStages(config, gpu)
        for kernel in kernels
        if problem.is_fusable or kernel not in _FUSED_KERNELS
        for config in get_configs(kernel, shape, gpu)
    }
    return algorithm.make_candidates("triton", pass_name, run, problem, stages)
