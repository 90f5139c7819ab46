"""cp.async, TMA and mbarriers. A copy completes as late as it may: at the wait for it."""

import struct
from typing import NamedTuple

import numpy as np

from ..block import PARAMETER_STRIDE, Block, MBarrier
from ..errors import DeadlockError, MisalignedAccessError, RaceError, UnsupportedInstructionError
from ..memory import CHUNK_BYTES, check_alignment, swizzle_addresses
from ..parser import Address, Instruction
from .registry import register_handler
from .synchronization import check_block_converged

_MBARRIER_BYTES = 8
_TMA_SHARED_ALIGNMENT = 128
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType


@register_handler("cp async c[ag] shared global")
def execute_async_copy(block: Block, instruction: Instruction) -> None:
    destination, source, size_operand, *source_size_operands = instruction.operands
    size = int(size_operand, 0)
    source_sizes = block.select_active(block.read_bits((*source_size_operands, size_operand)[0], "u32"))
    is_copied = source_sizes == size  # the other threads write zeros
    if source_sizes[~is_copied].any():
        raise UnsupportedInstructionError(f"src-size must be 0 or {size}, got {np.unique(source_sizes)}")
    data = np.zeros((len(source_sizes), size), np.uint8)
    if is_copied.any():
        source_addresses = block.select_active(block.read_addresses(source, is_shared=False))
        data[is_copied] = block.global_memory.load(source_addresses[is_copied], size)
    addresses = block.select_active(block.read_addresses(destination, is_shared=True))
    access = block.shared_memory.begin_async_write(addresses, data, block.select_active(block.warp_bits))
    block.async_copies.add_access(access)


@register_handler("cp async commit_group")
def execute_async_copy_commit(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)
    block.async_copies.commit_group()


@register_handler("cp async wait_group")
def execute_async_copy_wait(block: Block, instruction: Instruction) -> None:
    check_block_converged(block)
    for access in block.async_copies.retire_groups(max_pending=int(instruction.operands[0], 0)):
        block.shared_memory.end_async_write(access)


class TensorMap(NamedTuple):
    """The axes are in NumPy's order, innermost last."""

    address: int
    dtype: np.dtype
    shape: np.ndarray
    byte_strides: np.ndarray
    box_shape: np.ndarray
    swizzle_bytes: int


def _decode_tensor_map(parameter: bytes, rank: int) -> TensorMap:
    """Reads the encoding of the stub driver's `cuTensorMapEncodeTiled`."""
    address, flags, *words = struct.unpack("<16q", parameter)
    data_type, interleave, swizzle, nan_fill = flags & 0xFF, flags >> 8 & 15, flags >> 12 & 15, flags >> 20
    if interleave or nan_fill:
        raise UnsupportedInstructionError(f"a tensor map with interleave={interleave}, oobFill={nan_fill}")
    dtype = np.dtype(f"u{_ELEMENT_BYTES[data_type]}")
    shape, box_shape, byte_strides = words[:5], words[5:10], [dtype.itemsize, *words[10:]]
    axes = (np.flip(values[:rank]) for values in (shape, byte_strides, box_shape))
    return TensorMap(address, dtype, *axes, swizzle_bytes=CHUNK_BYTES << swizzle)


class TmaBox(NamedTuple):
    """What one TMA copy transfers."""

    values: np.ndarray  # a buffer of the box's shape, initially zero
    in_bounds_values: np.ndarray  # a view of the part of `values` that is inside the tensor
    global_values: np.ndarray  # the same part, as a view of global memory
    shared_addresses: np.ndarray  # of each chunk of `values`

    def get_chunks(self) -> np.ndarray:
        return self.values.view(np.uint8).reshape(-1, CHUNK_BYTES)


def _locate_box(block: Block, thread: int, global_operand: Address, shared_operand: Address) -> TmaBox:
    parameter_index = block.read_addresses(global_operand, is_shared=False)[thread] // PARAMETER_STRIDE
    tensor_map = _decode_tensor_map(block.parameters[parameter_index], rank=len(global_operand.coordinates))
    origin = np.flip(block.read_vector(global_operand.coordinates, "s32")[:, thread]).astype(np.int64)
    if origin[-1] * tensor_map.dtype.itemsize % CHUNK_BYTES:
        raise MisalignedAccessError(
            f"TMA coordinate {origin[-1]} is not at a multiple of {CHUNK_BYTES} bytes"
        )

    values = np.zeros(tensor_map.box_shape, tensor_map.dtype)
    start, stop = np.maximum(origin, 0), np.minimum(origin + tensor_map.box_shape, tensor_map.shape)
    if (start < stop).all():
        in_bounds_values = values[tuple(map(slice, start - origin, stop - origin))]
        address = tensor_map.address + int(start @ tensor_map.byte_strides)
        global_values = block.global_memory.get_strided_view(
            address, stop - start, tensor_map.byte_strides, tensor_map.dtype
        )
    else:
        in_bounds_values = global_values = values[:0]

    shared_start = block.read_addresses(shared_operand, is_shared=True)[[thread]]
    check_alignment(shared_start, _TMA_SHARED_ALIGNMENT, "shared")
    addresses = shared_start + np.arange(0, values.nbytes, CHUNK_BYTES)
    return TmaBox(
        values, in_bounds_values, global_values, swizzle_addresses(addresses, tensor_map.swizzle_bytes)
    )


@register_handler(
    r"cp async bulk tensor \dd shared::(cta|cluster) global( tile)? mbarrier::complete_tx::bytes"
)
def execute_tma_load(block: Block, instruction: Instruction) -> None:
    destination, source, mbarrier_operand = instruction.operands
    for thread in block.select_active(block.thread_ids):
        box = _locate_box(block, thread, source, destination)
        box.in_bounds_values[...] = box.global_values
        warp_bits = block.warp_bits[thread].repeat(len(box.shared_addresses))
        access = block.shared_memory.begin_async_write(box.shared_addresses, box.get_chunks(), warp_bits)
        # Every warp waits on the mbarrier, so none needs a further barrier to read the data.
        mbarrier = _get_mbarrier(block, block.read_addresses(mbarrier_operand, is_shared=True)[thread])
        mbarrier.copies.append(access._replace(warp_bits=np.zeros_like(warp_bits)))


@register_handler(r"cp async bulk tensor \dd global shared::cta( tile)? bulk_group")
def execute_tma_store(block: Block, instruction: Instruction) -> None:
    destination, source = instruction.operands
    for thread in block.select_active(block.thread_ids):
        box = _locate_box(block, thread, destination, source)
        warp_bits = block.warp_bits[thread].repeat(len(box.shared_addresses))
        access = block.shared_memory.begin_async_read(box.shared_addresses, CHUNK_BYTES, warp_bits)
        box.get_chunks()[...] = access.data
        box.global_values[...] = box.in_bounds_values
        block.tma_stores.add_access(access)


@register_handler("cp async bulk commit_group")
def execute_tma_store_commit(block: Block, instruction: Instruction) -> None:
    block.tma_stores.commit_group()


@register_handler("cp async bulk wait_group( read)?")
def execute_tma_store_wait(block: Block, instruction: Instruction) -> None:
    for access in block.tma_stores.retire_groups(max_pending=int(instruction.operands[0], 0)):
        block.shared_memory.end_async_read(access)


def _get_mbarrier(block: Block, address: int) -> MBarrier:
    if address not in block.mbarriers:
        raise DeadlockError(f"no mbarrier is initialized at shared address {address:#x}")
    return block.mbarriers[address]


def _read_mbarrier_operands(block: Block, address: Address, value: str) -> tuple[np.ndarray, np.ndarray]:
    addresses, values = block.read_addresses(address, is_shared=True), block.read_bits(value, "u32")
    return block.select_active(addresses), block.select_active(values)


@register_handler("mbarrier init shared(::cta)?")
def execute_mbarrier_init(block: Block, instruction: Instruction) -> None:
    addresses, counts = _read_mbarrier_operands(block, *instruction.operands)
    # As a store, so that a wait by another warp with no barrier in between is a race.
    state = np.zeros((len(addresses), _MBARRIER_BYTES), np.uint8)
    block.shared_memory.store(addresses, state, block.select_active(block.warp_bits))
    block.mbarriers.update(zip(addresses.tolist(), map(MBarrier, counts.tolist()), strict=True))


@register_handler("mbarrier inval shared(::cta)?")
def execute_mbarrier_invalidate(block: Block, instruction: Instruction) -> None:
    for address in np.unique(
        block.select_active(block.read_addresses(instruction.operands[0], is_shared=True))
    ):
        if _get_mbarrier(block, address).copies:
            raise RaceError(
                f"the mbarrier at shared address {address:#x} is invalidated with a copy in flight"
            )
        del block.mbarriers[address]


@register_handler("mbarrier arrive expect_tx shared(::cta)?")
def execute_mbarrier_arrive(block: Block, instruction: Instruction) -> None:
    for address, byte_count in zip(*_read_mbarrier_operands(block, *instruction.operands[1:]), strict=True):
        mbarrier = _get_mbarrier(block, address)
        mbarrier.arrivals += 1
        mbarrier.expected_bytes += int(byte_count)


@register_handler("mbarrier try_wait parity shared(::cta)?")
def execute_mbarrier_wait(block: Block, instruction: Instruction) -> None:
    """The threads are in lockstep, so a phase that cannot complete now never will."""
    check_block_converged(block)
    addresses, parities = _read_mbarrier_operands(block, *instruction.operands[1:3])
    block.shared_memory.load(addresses, _MBARRIER_BYTES, block.warp_bits)
    for address, parity in set(zip(addresses.tolist(), parities.tolist(), strict=True)):
        mbarrier = _get_mbarrier(block, address)
        if mbarrier.parity != parity & 1:
            continue
        copied_bytes = sum(access.data.size for access in mbarrier.copies)
        if (mbarrier.arrivals, copied_bytes) != (mbarrier.expected_arrivals, mbarrier.expected_bytes):
            raise DeadlockError(
                f"the mbarrier at shared address {address:#x} has {mbarrier.arrivals} of "
                f"{mbarrier.expected_arrivals} arrivals and {copied_bytes} of {mbarrier.expected_bytes} bytes"
            )
        for access in mbarrier.copies:
            block.shared_memory.end_async_write(access)
        block.mbarriers[address] = MBarrier(mbarrier.expected_arrivals, parity=mbarrier.parity ^ 1)
    block.write_bits(instruction.operands[0], np.ones(block.thread_count, bool))
