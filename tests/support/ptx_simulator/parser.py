"""Parses the text of a PTX module with one entry."""

import collections
import dataclasses
import functools
import re
from typing import NamedTuple

_TYPE = re.compile(r"[bus](8|16|32|64)|f(16|32|64)|bf16|(bf|[fsu])16x2|e4m3x2|tf32|pred")
_SCOPE_OR_LABEL = re.compile(r"\s*([{}]|[$\w]+:(?!:))")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` in a TMA copy."""

    base: str
    offset: int
    coordinates: tuple[str, ...]


@dataclasses.dataclass(slots=True)
class Instruction:
    text: str
    line_number: int
    predicate: str | None
    is_negated: bool  # `@!predicate`
    opcode: str
    modifiers: tuple[str, ...]  # the suffixes of the opcode that are not types
    types: tuple[str, ...]
    operands: tuple[str | tuple[str, ...] | Address, ...]  # a vector operand is a tuple of names
    branch_target: int | None = None  # an index in `Kernel.instructions`


class Kernel(NamedTuple):
    name: str
    parameter_names: list[str]
    thread_count: int
    instructions: list[Instruction]


def parse_kernel(ptx: str) -> Kernel:
    ptx = re.sub(r"//.*|^[ \t]*\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    header = re.search(r"\.entry (\w+)\((.*?)\).*?\.reqntid (\d+).*?\{", ptx, re.DOTALL)
    name, parameters, thread_count = header.groups()
    body = ptx[header.end() :].partition(".section")[0]
    instructions = _parse_body(body, first_line_number=ptx.count("\n", 0, header.end()) + 1)
    return Kernel(name, re.findall(r"\w+_param_\d+", parameters), int(thread_count), instructions)


def _parse_body(body: str, first_line_number: int) -> list[Instruction]:
    instructions, branches, line_number = [], [], first_line_number
    labels = collections.ChainMap()  # inline assembly repeats its labels, each time in a new scope
    for statement in body.split(";"):
        line_number += statement.count("\n")
        while prefix := _SCOPE_OR_LABEL.match(statement):
            if prefix[1] == "{":
                labels = labels.new_child()
            elif prefix[1] == "}":
                labels = labels.parents
            else:
                labels[prefix[1].removesuffix(":")] = len(instructions)
            statement = statement[prefix.end() :]
        text = " ".join(statement.split())
        if text and not text.startswith("."):
            instructions.append(_parse_instruction(text, line_number))
            if instructions[-1].opcode == "bra":
                branches.append((instructions[-1], labels))
    for branch, visible_labels in branches:
        branch.branch_target = visible_labels[branch.operands[0]]
    return instructions


def _parse_instruction(text: str, line_number: int) -> Instruction:
    negation, predicate, mnemonic, operand_text = _INSTRUCTION.fullmatch(text).groups()
    operands = tuple(map(_parse_operand, _OPERAND.findall(operand_text.replace(" ", ""))))
    return Instruction(text, line_number, predicate, bool(negation), *_split_mnemonic(mnemonic), operands)


@functools.cache
def _split_mnemonic(mnemonic: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    opcode, *suffixes = mnemonic.split(".")
    types = tuple(filter(_TYPE.fullmatch, suffixes))
    return opcode, tuple(suffix for suffix in suffixes if suffix not in types), types


def _parse_operand(text: str) -> str | tuple[str, ...] | Address:
    if text.startswith("{"):
        return tuple(text[1:-1].split(","))
    if text.startswith("["):
        address, _, coordinates = text[1:-1].partition(",")
        base, _, offset = address.partition("+")
        return Address(base, int(offset or "0", 0), _parse_operand(coordinates) if coordinates else ())
    return text
