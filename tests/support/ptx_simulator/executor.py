"""Runs a grid of blocks: control flow, predication and reconvergence."""

import itertools
from collections.abc import Sequence

import numpy as np

from .block import Block
from .errors import DeadlockError, RaceError
from .instructions import Handler, get_handler
from .memory import GlobalMemory
from .parser import Instruction, Kernel

MAX_INSTRUCTIONS_PER_BLOCK = 10_000_000
_CONTROL_FLOW_OPCODES = frozenset({"bra", "ret", "exit"})
# Threads wait at these until the other threads of the block have reconverged.
_COLLECTIVE_OPCODES = frozenset(
    {"bar", "barrier", "elect", "ldmatrix", "match", "mma", "redux", "shfl", "stmatrix", "vote", "wgmma"}
)


def run_kernel(
    kernel: Kernel,
    grid: Sequence[int],
    shared_bytes: int,
    parameters: Sequence[bytes],
    address_ranges: Sequence[tuple[int, int]],
) -> None:
    """`grid` has three sizes. `address_ranges` are the half-open ranges that the kernel may access."""
    handlers = [
        None if instruction.opcode in _CONTROL_FLOW_OPCODES else get_handler(instruction)
        for instruction in kernel.instructions
    ]
    named_parameters = dict(zip(kernel.parameter_names, parameters, strict=True))
    global_memory = GlobalMemory(address_ranges)
    for block_index in itertools.product(*map(range, grid)):
        block = Block(kernel.thread_count, block_index, grid, shared_bytes, named_parameters, global_memory)
        try:
            with np.errstate(all="ignore"):
                _run_block(block, kernel.instructions, handlers)
        except Exception as error:
            error.add_note(f"in block {block_index} of {kernel.name}")
            raise


def _run_block(block: Block, instructions: Sequence[Instruction], handlers: Sequence[Handler | None]) -> None:
    program_counter, active = 0, None  # a mask of threads; None is all of them
    suspended: dict[int, np.ndarray] = {}  # the diverged threads, by program counter
    for _ in range(MAX_INSTRUCTIONS_PER_BLOCK):
        instruction, handler = instructions[program_counter], handlers[program_counter]
        if suspended:
            if program_counter in suspended:
                active = _simplify_mask(active | suspended.pop(program_counter))
            if instruction.opcode in _COLLECTIVE_OPCODES and (
                runnable := _find_runnable(suspended, instructions)
            ):
                suspended[program_counter] = active
                program_counter = min(runnable)
                active = suspended.pop(program_counter)
                continue

        mask = active
        if instruction.predicate:
            mask = block.read_bits(instruction.predicate, "pred") ^ instruction.is_negated
            if active is not None:
                mask &= active
            if not mask.any():
                program_counter += 1
                continue
            mask = _simplify_mask(mask)

        if handler is not None:
            block.mask = mask
            try:
                handler(block, instruction)
            except Exception as error:
                error.add_note(f"at PTX line {instruction.line_number}: {instruction.text[:200]}")
                raise
            program_counter += 1
        elif mask is None and instruction.opcode == "bra":
            program_counter = instruction.branch_target
        else:
            if mask is not None:
                _suspend_threads(suspended, program_counter + 1, ~mask if active is None else active & ~mask)
                if instruction.opcode == "bra":
                    _suspend_threads(suspended, instruction.branch_target, mask)
            if not suspended:
                return _check_no_tma_in_flight(block)
            program_counter = min(suspended)  # the threads that are behind run first, so that all reconverge
            active = _simplify_mask(suspended.pop(program_counter))
    raise DeadlockError(f"no exit after MAX_INSTRUCTIONS_PER_BLOCK={MAX_INSTRUCTIONS_PER_BLOCK}")


def _simplify_mask(mask: np.ndarray) -> np.ndarray | None:
    return None if mask.all() else mask


def _find_runnable(suspended: dict[int, np.ndarray], instructions: Sequence[Instruction]) -> list[int]:
    return [index for index in suspended if instructions[index].opcode not in _COLLECTIVE_OPCODES]


def _suspend_threads(suspended: dict[int, np.ndarray], program_counter: int, mask: np.ndarray) -> None:
    if mask.any():
        suspended[program_counter] = suspended.get(program_counter, False) | mask


def _check_no_tma_in_flight(block: Block) -> None:
    if block.tma_stores or any(mbarrier.copies for mbarrier in block.mbarriers.values()):
        raise RaceError("the block exits, and releases its shared memory, with a TMA copy in flight")
