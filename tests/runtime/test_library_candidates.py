"""Which candidate leads without any timing, and which one first-use timing takes for the library's."""

import pytest
import torch

from sublayers._ops.experts.args import ExpertsProblem
from sublayers._ops.glu.args import FFNProblem
from sublayers._ops.lora_gate.args import LoRAGateProblem
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.registry import OPINFOS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MIXTRAL = ExpertsProblem(F32, 4096, 2, 8, 4096, 14336, 4096, False, False, tf32=False, alignment=8)
LORA = LoRAGateProblem(F32, F32, 4096, 1024, 4096, (16, 16, 16), "silu", False, dropout=False, tf32=False)
LARGE_RANK = LORA._replace(ranks=(128, 128, 128))
FFN = FFNProblem(F32, 4096, 768, 2048, 768, "silu", False, False, False, False, tf32=False, aligned=True)


@pytest.mark.parametrize(
    ("name", "problem", "default", "library"),
    [
        ("glu_experts", MIXTRAL, "torch", "torch"),
        ("expert_linear", MIXTRAL, "torch", "torch"),
        ("glu_experts", MIXTRAL._replace(tokens=16), "triton/gather", "torch"),
        ("glu_experts", MIXTRAL._replace(tf32=True), "triton/gather", "torch"),
        ("glu_experts", MIXTRAL._replace(dtype=F16), "triton/gather", "torch"),
        ("glu_experts", MIXTRAL._replace(dtype=BF16), "triton/grouped+gate", "triton/grouped+gate"),
        ("glu_experts", MIXTRAL._replace(dtype=BF16, tokens=16), "triton/gather", "triton/grouped+gate"),
        ("lora_gate", LORA, "triton/cublas+gate", "triton/cublas+gate"),
        ("lora_gate", LORA._replace(tokens=16), "triton/fused", "triton/cublas+gate"),
        ("lora_gate", LORA._replace(dtype=BF16), "triton/fused", "triton/cublas+gate"),
        ("lora_gate", LARGE_RANK, "torch", "torch"),
        ("lora_gate", LARGE_RANK._replace(dtype=BF16), "triton/cublas+gate", "torch"),
        ("glu_ffn", FFN, "triton/cublas+gate", "triton/cublas+gate"),
    ],
)
def test_default_and_library_candidate(name, problem, default, library):
    with simulate_gpu(gpu := KNOWN_GPUS[90], ("triton",)):
        for op_pass in OPINFOS[name].op.passes:
            candidates, _ = selection.rank_candidates(op_pass, problem, "auto", torch.device("meta"), gpu)
            libraries = [each.name for each in candidates if each.uses_library]
            assert candidates[0].name.startswith(default)
            assert min(libraries, key=lambda each: each == "torch") == library
