"""Executes the PTX that Triton emits for sm_80 to sm_90a on CPU memory, with NumPy.

Blocks run one after another. The threads of a block run in lockstep, so each instruction is a few array
operations. Asynchronous copies complete only at their wait, and unwritten shared memory holds NaN.

It detects out-of-bounds and misaligned accesses, shared-memory races between warps, missing proxy fences and
deadlocks. It does not detect races in global memory or between the lanes of one warp, nor bugs in ptxas.
"""

from .errors import (
    DeadlockError,
    MisalignedAccessError,
    OutOfBoundsError,
    RaceError,
    SimulationError,
    UnsupportedInstructionError,
)
from .executor import run_kernel
from .parser import parse_kernel

__all__ = [
    "DeadlockError",
    "MisalignedAccessError",
    "OutOfBoundsError",
    "RaceError",
    "SimulationError",
    "UnsupportedInstructionError",
    "parse_kernel",
    "run_kernel",
]
