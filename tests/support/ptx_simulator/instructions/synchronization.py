"""Barriers, fences and the collectives of a warp."""

import numpy as np

from ..block import WARP_SIZE, Block
from ..errors import DeadlockError, UnsupportedInstructionError
from ..parser import Instruction
from .registry import register_handler

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def check_block_converged(block: Block) -> None:
    if block.mask is not None:
        raise DeadlockError(f"only {block.mask.sum()} of {block.thread_count} threads reach this instruction")


def _check_warps_converged(block: Block, member_mask: str) -> None:
    if (block.select_active(block.read_bits(member_mask, "s32")) != -1).any():
        raise UnsupportedInstructionError(f"membermask {member_mask} must name all {WARP_SIZE} lanes")
    if block.mask is not None and (block.mask.reshape(-1, WARP_SIZE).sum(axis=1) % WARP_SIZE).any():
        raise DeadlockError("only some lanes of a warp reach this instruction")


@register_handler("(bar|barrier)( cta)? sync( aligned)?")
def execute_block_barrier(block: Block, instruction: Instruction) -> None:
    if len(instruction.operands) != 1:
        raise UnsupportedInstructionError("a barrier with a thread count needs warp specialization")
    check_block_converged(block)
    block.shared_memory.apply_barrier()


@register_handler("bar warp sync")
def execute_warp_barrier(block: Block, instruction: Instruction) -> None:
    _check_warps_converged(block, instruction.operands[0])


@register_handler("fence proxy async( shared::cta)?")
def execute_proxy_fence(block: Block, instruction: Instruction) -> None:
    block.shared_memory.apply_proxy_fence()


@register_handler("shfl sync (up|down|bfly|idx)")
def execute_shuffle(block: Block, instruction: Instruction) -> None:
    destinations, source, lane_operand, control_operand, member_mask = instruction.operands
    _check_warps_converged(block, member_mask)
    lanes, mode = block.lane_ids, instruction.modifiers[1]
    argument, control = block.read_bits(lane_operand, "s32") & 31, block.read_bits(control_operand, "s32")
    segment_mask = control >> 8 & 31
    lane_limit = lanes & segment_mask | control & 31 & ~segment_mask
    match mode:
        case "up":
            source_lanes = lanes - argument
        case "down":
            source_lanes = lanes + argument
        case "bfly":
            source_lanes = lanes ^ argument
        case "idx":
            source_lanes = lanes & segment_mask | argument & ~segment_mask
    in_range = source_lanes >= lane_limit if mode == "up" else source_lanes <= lane_limit
    source_threads = block.thread_ids + np.where(in_range, source_lanes - lanes, 0)
    results = block.read_bits(source, "b32")[source_threads], in_range
    for register, bits in zip(destinations.split("|"), results, strict=False):
        block.write_bits(register, bits)


@register_handler(f"redux sync ({'|'.join(_REDUCTIONS)})")
def execute_warp_reduction(block: Block, instruction: Instruction) -> None:
    (destination, source, member_mask), (ptx_type,) = instruction.operands, instruction.types
    _check_warps_converged(block, member_mask)
    by_warp = block.read_bits(source, ptx_type).reshape(-1, WARP_SIZE)
    reduced = _REDUCTIONS[instruction.modifiers[1]].reduce(by_warp, axis=1)
    block.write_values(destination, reduced.repeat(WARP_SIZE), ptx_type)


@register_handler("vote sync ballot")
def execute_ballot(block: Block, instruction: Instruction) -> None:
    destination, predicate, member_mask = instruction.operands
    _check_warps_converged(block, member_mask)
    ballots = np.packbits(block.read_bits(predicate, "pred"), bitorder="little").view(np.uint32)
    block.write_bits(destination, ballots.repeat(WARP_SIZE))


@register_handler("elect sync")
def execute_elect(block: Block, instruction: Instruction) -> None:
    destinations, member_mask = instruction.operands
    _check_warps_converged(block, member_mask)
    leader_lane, is_leader = destinations.split("|")
    block.write_bits(leader_lane, np.zeros(block.thread_count, np.uint32))
    block.write_bits(is_leader, block.lane_ids == 0)
