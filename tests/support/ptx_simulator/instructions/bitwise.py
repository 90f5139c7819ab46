"""Logic, shifts and bit fields."""

import numpy as np

from ..block import Block
from ..datatypes import get_bit_width
from ..parser import Instruction
from .registry import register_handler

_LOGIC_FUNCTIONS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


def _read_sources(block: Block, instruction: Instruction) -> list[np.ndarray]:
    return [block.read_bits(operand, instruction.types[0]) for operand in instruction.operands[1:]]


def _concatenate_words(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low | high.astype(np.uint64) << 32


@register_handler("and|or|xor|not")
def execute_logic(block: Block, instruction: Instruction) -> None:
    result = _LOGIC_FUNCTIONS[instruction.opcode](*_read_sources(block, instruction))
    block.write_bits(instruction.operands[0], result)


@register_handler("lop3")
def execute_lop3(block: Block, instruction: Instruction) -> None:
    a, b, c, _ = _read_sources(block, instruction)
    truth_table, result = int(instruction.operands[4], 0), np.zeros_like(a)
    for row in range(8):
        if truth_table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    block.write_bits(instruction.operands[0], result)


@register_handler("shl|shr")
def execute_shift(block: Block, instruction: Instruction) -> None:
    (destination, source, amount), (ptx_type,) = instruction.operands, instruction.types
    value = block.read_bits(source, ptx_type)
    # As in PTX, NumPy shifts every bit out if the amount is at least the width.
    amounts = np.minimum(block.read_bits(amount, "u32"), 64).astype(value.dtype)
    block.write_bits(destination, value << amounts if instruction.opcode == "shl" else value >> amounts)


@register_handler("shf [lr] (clamp|wrap)")
def execute_funnel_shift(block: Block, instruction: Instruction) -> None:
    (direction, mode), (low, high, amount) = instruction.modifiers, _read_sources(block, instruction)
    value, amount = _concatenate_words(low, high), np.minimum(amount, 32) if mode == "clamp" else amount & 31
    result = value << amount >> 32 if direction == "l" else value >> amount
    block.write_values(instruction.operands[0], result, "b32")


@register_handler("bfe")
def execute_bit_field_extract(block: Block, instruction: Instruction) -> None:
    (destination, source, *field), (ptx_type,) = instruction.operands, instruction.types
    value, width = block.read_bits(source, ptx_type), get_bit_width(ptx_type)
    start, length = ((block.read_bits(operand, "u32") & 0xFF).astype(value.dtype) for operand in field)
    padding = width - np.minimum(length, width)
    block.write_bits(destination, value >> start << padding >> padding)


@register_handler("bfi")
def execute_bit_field_insert(block: Block, instruction: Instruction) -> None:
    field, base, start, length = _read_sources(block, instruction)
    field_mask = ((1 << (length & 0xFF)) - 1) << (start & 0xFF)
    block.write_bits(instruction.operands[0], base & ~field_mask | field << (start & 0xFF) & field_mask)


@register_handler("prmt")
def execute_byte_permute(block: Block, instruction: Instruction) -> None:
    low, high, selectors = _read_sources(block, instruction)
    selectors = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    selected = (_concatenate_words(low, high)[:, None] >> (selectors & 7) * 8).astype(np.int8)
    result = np.where(selectors & 8, selected >> 7, selected)  # bit 3 replicates the byte's sign
    block.write_bits(instruction.operands[0], result.view(np.uint32).ravel())


@register_handler("popc")
def execute_population_count(block: Block, instruction: Instruction) -> None:
    block.write_values(instruction.operands[0], np.bitwise_count(*_read_sources(block, instruction)), "u32")
