"""Reads resource use and loops out of a compiled kernel, with the tools that Triton ships."""

import collections
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import networkx
from triton import knobs

from wgmma_hazards import Instruction, find_hazards

MATRIX_OPCODES = ("HGMMA", "HMMA", "UTCHMMA")

_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)([\w.]*)([^;]*);")
_LABEL = re.compile(r"^(\.L_\w+):")
_TARGET = re.compile(r"\.L_\w+")
_CONDITION = re.compile(r"^@|\bU?P\d|\.DIV|\.CONV")


def analyze_cubin(cubin: Path) -> Iterator[dict[str, Any]]:
    """For each kernel in the file: its symbol, its resources, and the opcode counts of its loops.

    `loops` holds every innermost loop with matrix instructions, or if there is none, the whole kernel.
    `loop` is the main one: that with the most of them, and of equals the shortest (the unmasked one).
    `copies_in_flight` is the minimum number of asynchronous copy groups pending after a wait in those loops.
    `wgmma_hazards` must be empty.
    """
    usage = _run_command(knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
    sections = re.split(r"\.section\s+\.text\.(\w+),", _run_command(knobs.nvidia.nvdisasm.path, "-c", cubin))
    for symbol, text in zip(sections[1::2], sections[2::2], strict=True):
        match = re.search(rf"Function {symbol}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
        assert match, usage
        code, flow = parse_control_flow(text)
        bodies = _find_matrix_loops(code, flow)
        loops = [_count_opcodes(body) for body in bodies]
        yield {
            "symbol": symbol,
            "registers": int(match[1]),
            "stack_bytes": int(match[2]),
            "shared_bytes": int(match[3]),
            "instructions": sum(instruction.opcode != "NOP" for instruction in code),
            "loop": max(loops, key=lambda loop: (count_matrix_instructions(loop), -sum(loop.values()))),
            "loops": loops,
            "copies_in_flight": min(
                (left for body in bodies for left in _find_copy_waits(body)), default=None
            ),
            "wgmma_hazards": find_hazards(code, flow),
        }


def count_matrix_instructions(loop: dict[str, int]) -> int:
    return sum(loop.get(opcode, 0) for opcode in MATRIX_OPCODES)


def _run_command(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _find_matrix_loops(code: list[Instruction], flow: networkx.DiGraph) -> list[list[Instruction]]:
    loops = [
        body
        for body in _find_natural_loops(flow)
        if any(code[index].opcode in MATRIX_OPCODES for index in body)
    ]
    innermost = [body for body in loops if not any(other < body for other in loops)]
    return [[code[index] for index in body] for body in innermost] or [code]


def _count_opcodes(body: list[Instruction]) -> dict[str, int]:
    return dict(collections.Counter(each.opcode for each in body if each.opcode != "NOP").most_common())


def _find_copy_waits(body: list[Instruction]) -> list[int]:
    """`cp.async.wait_group N` is `DEPBAR.LE SB0, N`."""
    return [
        int(each.operands[1].split()[0], 16)
        for each in body
        if (each.opcode, each.operands[0]) == ("DEPBAR", "SB0")
    ]


def parse_control_flow(text: str) -> tuple[list[Instruction], networkx.DiGraph]:
    """The instructions of a disassembled kernel, and which of them may follow which."""
    labels: dict[str, int] = {}
    code: list[Instruction] = []
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif match := _INSTRUCTION.search(line):
            predicate, opcode, modifiers, operands = match.groups("")
            code.append(Instruction(predicate, opcode, modifiers, re.split(r",\s*", operands.strip())))

    flow = networkx.DiGraph()
    flow.add_nodes_from(range(len(code)))
    for index, instruction in enumerate(code):
        is_jump = instruction.opcode in ("BRA", "BRX", "EXIT", "RET")
        if is_jump or instruction.opcode == "CALL":  # by which a long loop may end
            flow.add_edges_from((index, labels[target]) for target in _TARGET.findall(str(instruction)))
        if (not is_jump or _CONDITION.search(str(instruction))) and index + 1 < len(code):
            flow.add_edge(index, index + 1)
    return code, flow


def _find_natural_loops(flow: networkx.DiGraph) -> list[set[int]]:
    """Not every backward branch is a loop: barrier waits jump back from the end of the kernel."""
    dominator = networkx.immediate_dominators(flow, 0)
    bodies: dict[int, set[int]] = {}
    for latch, head in flow.edges:
        if flow.in_degree(head) < 2:
            continue
        index = latch
        while index != head and dominator.get(index, index) != index:
            index = dominator[index]
        if index == head:
            rest = networkx.restricted_view(flow, [head], [])
            inside = {latch, *networkx.ancestors(rest, latch)} if latch != head else set()
            bodies.setdefault(head, {head}).update(inside)
    return list(bodies.values())
