"""Launches the kernels of csrc/glu/ on matrices with contiguous rows."""

import torch

from ..._runtime.dispatch.candidates import Candidate, Priority, UnsupportedProblemError
from ..._runtime.hardware import Gpu, is_tma_addressable
from ..._runtime.launch import extension
from ...triton_kernels.glu.operands import GateOperands, InProjOperands
from ..common.cuda_params import DTYPE_CODES, make_dropout_params, make_gating_params
from ..common.dropout import Dropout
from ..common.gating import Gating, split_gate_up
from .args import FFNProblem, GateProblem
from .cuda_params import DecodeParams, GluParams, make_matrices
from .passes import FFNPasses, GatePasses

MAX_DECODE_TOKENS = 16


def launch_gate(operands: GateOperands, gating: Gating, dropout: Dropout) -> None:
    gate = operands.gate
    if 0 in gate.shape:
        return
    params = GluParams(
        **make_matrices(**operands._asdict()),
        gating=make_gating_params(gating),
        dropout=make_dropout_params(dropout),
        num_rows=gate.shape[0],
        num_cols=gate.shape[1],
        dtype=DTYPE_CODES[gate.dtype],
    )
    extension.launch_kernel("glu", gate.device, params)


def launch_decode(operands: InProjOperands, gating: Gating, dropout: Dropout) -> None:
    """The weights must be aligned to 16 bytes."""
    x, weights, gate_first, b_gate, b_up, gate, up, postact = operands
    if 0 in (*postact.shape, x.shape[1]):
        return
    if not is_tma_addressable(x):  # `cp.async` needs the same 16-byte alignment
        x = x.clone(memory_format=torch.contiguous_format)
    w_gate, w_up = split_gate_up(weights, gate_first, dim=0)
    params = DecodeParams(
        **make_matrices(x=x, w_gate=w_gate, w_up=w_up, b_gate=b_gate, b_up=b_up),
        **make_matrices(gate=gate, up=up, postact=postact),
        num_tokens=postact.shape[0],
        hidden_size=postact.shape[1],
        width=x.shape[1],
        gating=make_gating_params(gating),
        dropout=make_dropout_params(dropout),
        dtype=DTYPE_CODES[x.dtype],
    )
    extension.launch_kernel("glu_ffn_decode", x.device, params)


def get_gate_forward_candidates(problem: GateProblem, gpu: Gpu) -> list[Candidate]:
    return [Candidate("cuda/gate", GatePasses(launch_gate).forward)]


def get_gate_backward_candidates(problem: GateProblem, gpu: Gpu) -> list[Candidate]:
    return [Candidate("cuda/gate", GatePasses(launch_gate).backward)]


def get_ffn_forward_candidates(problem: FFNProblem, gpu: Gpu) -> list[Candidate]:
    _check_precision(problem)
    unfused = Candidate("cuda/cublas+gate", FFNPasses(launch_gate).forward, uses_library=True)
    if problem.tokens > MAX_DECODE_TOKENS or problem.dtype.itemsize != 2 or not problem.aligned:
        return [unfused]
    # Decoding is bound by reading the weights, and this kernel replaces three launches.
    return [Candidate("cuda/decode", FFNPasses(launch_gate, launch_decode).forward, Priority.HIGH), unfused]


def get_ffn_backward_candidates(problem: FFNProblem, gpu: Gpu) -> list[Candidate]:
    _check_precision(problem)
    return [Candidate("cuda/cublas+gate", FFNPasses(launch_gate).backward, uses_library=True)]


def _check_precision(problem: FFNProblem) -> None:
    if problem.fp8:
        raise UnsupportedProblemError('it has no kernel for precision="fp8"')
