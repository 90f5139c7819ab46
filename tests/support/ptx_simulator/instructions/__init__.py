"""The instruction set. Each module registers a handler for each opcode that it implements."""

from . import arithmetic, async_copy, bitwise, data_movement, synchronization, tensor_core
from .registry import Handler, get_handler

__all__ = [
    "Handler",
    "arithmetic",
    "async_copy",
    "bitwise",
    "data_movement",
    "get_handler",
    "synchronization",
    "tensor_core",
]
