"""Finds, in sm_90 SASS, writes to a register that a `wgmma` in flight still reads.

A `wgmma` (HGMMA) runs asynchronously, and may take its left operand from four registers. They belong to it
until a wait retires its group. When such a matmul is pipelined across the iterations of a loop, Triton and
ptxas may put the next iteration's operand in the same registers first. Results are then intermittently
wrong, and the interpreter cannot show it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import networkx

# The first register that these name is one that they read.
_WITHOUT_DESTINATION = re.compile(r".*SETP2?|FCHK|BAR|BRX|CALL|RET|WARPSYNC|NANOSLEEP")
_UNCOMMITTED, _MAX_NEWER_GROUPS = -1, 8


class Instruction(NamedTuple):
    predicate: str
    opcode: str
    modifiers: str
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.predicate}{self.opcode}{self.modifiers} {', '.join(self.operands)}"


def find_hazards(code: Sequence[Instruction], flow: networkx.DiGraph) -> list[str]:
    """A line for each offending write. `flow` has an edge from each instruction to those that may follow."""
    matches = {}
    for start, matmul in enumerate(code):
        if matmul.opcode != "HGMMA" or (first := _parse_register(matmul.operands[1])) is None:
            continue
        for index in _find_in_flight(start, code, flow):
            if {*_get_written_registers(code[index])} & {*range(first, first + 4)}:
                matches[index] = f"{code[index]} overwrites an operand of {matmul}"
    return [matches[index] for index in sorted(matches)]


def _find_in_flight(start: int, code: Sequence[Instruction], flow: networkx.DiGraph) -> Iterator[int]:
    """The instructions that may run, on any path, before the matmul at `start` has been waited for."""
    seen, pending = set(), [(start, _UNCOMMITTED)]
    while pending:
        index, newer_groups = pending.pop()
        predicate, opcode, modifiers, operands = code[index]
        if opcode == "HGMMA" and "gsb0" in operands:  # commits a group
            newer_groups = min(newer_groups + 1, _MAX_NEWER_GROUPS)
        waits = opcode == "WARPGROUP" and modifiers.startswith(".DEPBAR") and not predicate
        if waits and newer_groups >= int(operands[1], 16):  # it leaves only so many groups running
            continue
        for successor in flow.successors(index):
            if (successor, newer_groups) not in seen:
                seen.add((successor, newer_groups))
                pending.append((successor, newer_groups))
                yield successor


def _get_written_registers(instruction: Instruction) -> range:
    """Of a result of up to 16 bytes only the first register: it is aligned, and so is an operand."""
    _, opcode, modifiers, operands = instruction
    destination = next((operand for operand in operands if not re.fullmatch(r"!?U?P[\dT]", operand)), "")
    if _WITHOUT_DESTINATION.fullmatch(opcode) or (first := _parse_register(destination)) is None:
        return range(0)
    return range(first, first + (int(modifiers.split("x")[1]) // 2 if opcode == "HGMMA" else 1))


def _parse_register(operand: str) -> int | None:
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return int(match[1]) if match else None
