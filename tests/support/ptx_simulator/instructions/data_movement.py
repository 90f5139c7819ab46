"""Moves, loads, stores and atomics."""

import numpy as np

from ..block import PARAMETER_STRIDE, Block, get_register_names
from ..datatypes import STORAGE_DTYPES, get_bit_width
from ..memory import check_alignment
from ..parser import Instruction
from .registry import register_handler

# Blocks run one at a time, so memory ordering and cache hints have no effect.
_HINTS = r"( (relaxed|acquire|release|acq_rel|volatile|cta|gpu|sys|nc|c[agsv]|w[bt]|L1::\w+))*"
_ACCESS = rf"{_HINTS} (global|shared|shared::cta){_HINTS}"


def _is_shared(instruction: Instruction) -> bool:
    return "global" not in instruction.modifiers


@register_handler("mov|cvta( to)? (param|global)")
def execute_mov(block: Block, instruction: Instruction) -> None:
    """A vector operand packs or unpacks a register, lowest bits first."""
    (destination, source), (ptx_type,) = instruction.operands, instruction.types
    if isinstance(destination, tuple):
        (bits,) = block.read_vector(source, ptx_type)
        block.write_vector(
            destination, bits.view(f"u{bits.itemsize // len(destination)}").reshape(len(bits), -1).T
        )
    elif isinstance(source, tuple):
        elements = block.read_vector(source, f"b{get_bit_width(ptx_type) // len(source)}")
        block.write_bits(destination, elements.T.ravel().view(STORAGE_DTYPES[ptx_type]))
    else:
        block.write_bits(destination, block.read_bits(source, ptx_type))


@register_handler("ld param(::entry)?( v[24])?")
def execute_load_parameter(block: Block, instruction: Instruction) -> None:
    destination, address = instruction.operands
    index, offset = divmod(int(block.read_addresses(address, is_shared=False)[0]), PARAMETER_STRIDE)
    count, dtype = len(get_register_names(destination)), STORAGE_DTYPES[instruction.types[0]]
    values = np.frombuffer(block.parameters[index], dtype, count, offset)
    block.write_vector(destination, values[:, None].repeat(block.thread_count, axis=1))


@register_handler(f"ld{_ACCESS}( v[24])?")
def execute_load(block: Block, instruction: Instruction) -> None:
    (destination, address), dtype = instruction.operands, STORAGE_DTYPES[instruction.types[0]]
    size = dtype.itemsize * len(get_register_names(destination))
    addresses = block.select_active(block.read_addresses(address, _is_shared(instruction)))
    if _is_shared(instruction):
        data = block.shared_memory.load(addresses, size, block.select_active(block.warp_bits))
    else:
        data = block.global_memory.load(addresses, size)
    block.write_vector(destination, block.scatter_active(data).view(dtype).T)


@register_handler(f"st{_ACCESS}( v[24])?")
def execute_store(block: Block, instruction: Instruction) -> None:
    address, source = instruction.operands
    addresses = block.select_active(block.read_addresses(address, _is_shared(instruction)))
    data = block.select_active(block.read_vector(source, instruction.types[0]).T).copy().view(np.uint8)
    if _is_shared(instruction):
        block.shared_memory.store(addresses, data, block.select_active(block.warp_bits))
    else:
        block.global_memory.store(addresses, data)


@register_handler(f"(atom|red){_ACCESS} add( v[24])?")
def execute_atomic_add(block: Block, instruction: Instruction) -> None:
    *destinations, address, source = instruction.operands
    addends = block.select_active(block.read_vector(source, instruction.types[0]).T)
    vector_length = addends.shape[1]
    addresses = block.select_active(block.read_addresses(address, _is_shared(instruction)))
    check_alignment(addresses, vector_length * addends.itemsize, "atomic")
    addresses = (addresses[:, None] + np.arange(vector_length) * addends.itemsize).ravel()
    if _is_shared(instruction):
        warp_bits = block.select_active(block.warp_bits).repeat(vector_length)
        previous = block.shared_memory.add_atomically(addresses, addends.ravel(), warp_bits)
    else:
        previous = block.global_memory.add_atomically(addresses, addends.ravel())
    for destination in destinations:
        block.write_vector(destination, block.scatter_active(previous.reshape(addends.shape)).T)


@register_handler(f"(atom|red){_ACCESS} max")
def execute_atomic_max(block: Block, instruction: Instruction) -> None:
    *destinations, address, source = instruction.operands
    assert not _is_shared(instruction), "only global memory is implemented"
    values = block.select_active(block.read_values(source, instruction.types[0]))
    addresses = block.select_active(block.read_addresses(address, False))
    previous = block.global_memory.maximize_atomically(addresses, values)
    for destination in destinations:
        block.write_bits(destination, block.scatter_active(previous))


@register_handler("prefetch (global L2|(param )?tensormap)")
def execute_prefetch(block: Block, instruction: Instruction) -> None:
    """A prefetch has no effect, and an invalid address does not fault."""
