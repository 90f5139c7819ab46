"""ldmatrix, stmatrix, mma.sync and wgmma.

All use one fragment layout: a register across a warp is a matrix of 8 rows of 16 bytes, in which lane `i`
holds 4 bytes of row `i // 4`.
"""

import functools
import re

import numpy as np

from ..block import WARP_SIZE, Block, get_register_names
from ..datatypes import decode_values
from ..errors import SimulationError, UnsupportedInstructionError
from ..memory import CHUNK_BYTES, swizzle_addresses
from ..parser import Address, Instruction
from .registry import register_handler
from .synchronization import check_block_converged

_WARPS_PER_GROUP = 4
_WGMMA_ROWS = 64
_SWIZZLE_BYTES = (16, 128, 64, 32)  # by the top two bits of a matrix descriptor


def _read_row_addresses(block: Block, address: Address, matrix_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the addresses and warp bits of the lanes that supply a row."""
    check_block_converged(block)
    has_row = block.lane_ids < 8 * matrix_count
    return block.read_addresses(address, is_shared=True)[has_row], block.warp_bits[has_row]


def _transpose_matrices(matrices: np.ndarray) -> np.ndarray:
    """Transposes each consecutive 8 x 8 matrix of 16-bit elements."""
    return matrices.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).copy()


@register_handler("ldmatrix sync aligned m8n8 x[124]( trans)? shared(::cta)?")
def execute_ldmatrix(block: Block, instruction: Instruction) -> None:
    destination, address = instruction.operands
    matrix_count = len(get_register_names(destination))
    addresses, warp_bits = _read_row_addresses(block, address, matrix_count)
    matrices = block.shared_memory.load(addresses, CHUNK_BYTES, warp_bits)
    if "trans" in instruction.modifiers:
        matrices = _transpose_matrices(matrices)
    words = matrices.view(np.uint32).reshape(block.warp_count, matrix_count, WARP_SIZE)
    block.write_vector(destination, words.swapaxes(0, 1).reshape(matrix_count, -1))


@register_handler("stmatrix sync aligned m8n8 x[124]( trans)? shared(::cta)?")
def execute_stmatrix(block: Block, instruction: Instruction) -> None:
    address, source = instruction.operands
    words = block.read_vector(source, "b32").reshape(-1, block.warp_count, WARP_SIZE)
    addresses, warp_bits = _read_row_addresses(block, address, matrix_count=len(words))
    matrices = words.swapaxes(0, 1).copy()
    if "trans" in instruction.modifiers:
        matrices = _transpose_matrices(matrices)
    block.shared_memory.store(addresses, matrices.view(np.uint8).reshape(-1, CHUNK_BYTES), warp_bits)


def _read_operand(block: Block, registers: tuple[str, ...], ptx_type: str, row_count: int) -> np.ndarray:
    """Returns float32 [warp, row_count, K]. The registers cover the rows first, then K."""
    values = decode_values(block.read_vector(registers, "b32"), ptx_type)
    row_groups = row_count // 8
    fragments = values.reshape(len(registers) // row_groups, row_groups, block.warp_count, 8, -1)
    return fragments.transpose(2, 1, 3, 0, 4).reshape(block.warp_count, row_count, -1)


def _read_accumulator(block: Block, registers: tuple[str, ...]) -> np.ndarray:
    """Returns float32 [warp, 16, N]."""
    # The axes are column // 8, row // 8, column % 2, warp, row % 8 and column % 8 // 2.
    fragments = block.read_vector(registers, "f32").reshape(-1, 2, 2, block.warp_count, 8, 4)
    return fragments.transpose(3, 1, 4, 0, 5, 2).reshape(block.warp_count, 16, -1)


def _write_accumulator(block: Block, registers: tuple[str, ...], values: np.ndarray) -> None:
    fragments = values.reshape(block.warp_count, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    block.write_vector(registers, fragments.reshape(len(registers), -1))


def _get_operand_type(instruction: Instruction) -> str:
    accumulator_type, a_type, b_type = instruction.types[:3]
    if accumulator_type != "f32" or a_type != b_type or a_type not in ("f16", "bf16", "tf32"):
        raise UnsupportedInstructionError(f"a matrix product with the types {instruction.types}")
    return a_type


@register_handler("mma sync aligned m16n8k(8|16) row col")
def execute_mma(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)
    (d, a, b, c), ptx_type = instruction.operands, _get_operand_type(instruction)
    product = _read_operand(block, a, ptx_type, 16) @ _read_operand(block, b, ptx_type, 8).swapaxes(1, 2)
    _write_accumulator(block, d, product + _read_accumulator(block, c))


@functools.lru_cache(maxsize=1024)
def _get_chunk_addresses(descriptor: int, row_count: int, is_transposed: bool) -> np.ndarray:
    """The shared addresses of a wgmma operand, in the order [row, K], or [K, row] if `is_transposed`."""
    start, leading_offset, stride_offset = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle_bytes, base_offset = _SWIZZLE_BYTES[descriptor >> 62], descriptor >> 49 & 7
    is_swizzled = swizzle_bytes > CHUNK_BYTES
    if is_swizzled and base_offset:
        raise UnsupportedInstructionError(f"matrix descriptor {descriptor:#x} has base offset {base_offset}")
    if is_transposed and not is_swizzled:
        leading_offset, stride_offset = stride_offset, leading_offset
    outer_count, inner_bytes = (16, 2 * row_count) if is_transposed else (row_count, 32)
    outer, inner = np.arange(outer_count)[:, None], np.arange(0, inner_bytes, CHUNK_BYTES)
    outer_offsets = outer % 8 * swizzle_bytes + outer // 8 * stride_offset
    inner_offsets = inner % swizzle_bytes + inner // swizzle_bytes * leading_offset
    return swizzle_addresses((start + outer_offsets + inner_offsets).ravel(), swizzle_bytes)


def _read_shared_operand(
    block: Block, descriptor_register: str, ptx_type: str, row_count: int, is_transposed: bool
) -> np.ndarray:
    """Returns float32 [warp group, row_count, K]."""
    group_size = _WARPS_PER_GROUP * WARP_SIZE
    descriptors = block.read_bits(descriptor_register, "u64").reshape(-1, group_size)
    if (descriptors != descriptors[:, :1]).any():
        raise SimulationError(f"matrix descriptor {descriptor_register} differs within a warp group")
    group_bits = np.bitwise_or.reduce(block.warp_bits.reshape(-1, group_size), axis=1)
    matrices = []
    for descriptor, warp_bits in zip(descriptors[:, 0].tolist(), group_bits, strict=True):
        addresses = _get_chunk_addresses(descriptor, row_count, is_transposed)
        access = block.shared_memory.begin_async_read(
            addresses, CHUNK_BYTES, warp_bits.repeat(len(addresses))
        )
        block.wgmma_reads.add_access(access)
        values = decode_values(access.data, ptx_type)
        matrices.append(values.reshape(-1, row_count).T if is_transposed else values.reshape(row_count, -1))
    return np.array(matrices)


@register_handler(r"wgmma mma_async sync aligned m64n\d+k(8|16)")
def execute_wgmma(block: Block, instruction: Instruction) -> None:
    """Computes the product at once. The wait checks that the operands in shared memory have not changed."""
    check_block_converged(block)
    (d, a, b, scale_d, scale_a, scale_b, *transposes), ptx_type = (
        instruction.operands,
        _get_operand_type(instruction),
    )
    column_count = int(re.search(r"n(\d+)", instruction.modifiers[-1])[1])
    if isinstance(a, tuple):
        left = _read_operand(block, a, ptx_type, 16).reshape(
            block.warp_count // _WARPS_PER_GROUP, _WGMMA_ROWS, -1
        )
    else:
        left = _read_shared_operand(block, a, ptx_type, _WGMMA_ROWS, is_transposed=transposes[:1] == ["1"])
    right = _read_shared_operand(block, b, ptx_type, column_count, is_transposed=transposes[-1:] == ["1"])
    product = (left @ right.swapaxes(1, 2)).reshape(block.warp_count, 16, -1) * (int(scale_a) * int(scale_b))
    accumulates = block.read_bits(scale_d, "pred")[::WARP_SIZE, None, None]
    _write_accumulator(block, d, np.where(accumulates, product + _read_accumulator(block, d), product))


@register_handler("wgmma fence sync aligned")
def execute_wgmma_fence(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)


@register_handler("wgmma commit_group sync aligned")
def execute_wgmma_commit(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)
    block.wgmma_reads.commit_group()


@register_handler("wgmma wait_group sync aligned")
def execute_wgmma_wait(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)
    for access in block.wgmma_reads.retire_groups(max_pending=int(instruction.operands[0], 0)):
        block.shared_memory.end_async_read(access)
