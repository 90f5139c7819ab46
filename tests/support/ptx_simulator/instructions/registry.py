"""Maps instructions to their handlers. An unknown modifier is an error, so that none is silently ignored."""

import functools
import re
from collections.abc import Callable

from ..block import Block
from ..errors import UnsupportedInstructionError
from ..parser import Instruction

type Handler = Callable[[Block, Instruction], None]

_handlers: list[tuple[re.Pattern[str], Handler]] = []


def register_handler(pattern: str) -> Callable[[Handler], Handler]:
    """`pattern` is a regular expression for the opcode and modifiers, without types and joined by spaces."""

    def add_handler(handler: Handler) -> Handler:
        _handlers.append((re.compile(pattern), handler))
        return handler

    return add_handler


def get_handler(instruction: Instruction) -> Handler:
    handler = _find_handler(instruction.opcode, instruction.modifiers)
    if handler is None:
        raise UnsupportedInstructionError(f"no handler for `{instruction.text[:200]}`")
    return handler


@functools.cache
def _find_handler(opcode: str, modifiers: tuple[str, ...]) -> Handler | None:
    mnemonic = " ".join((opcode, *modifiers))
    return next((handler for pattern, handler in _handlers if pattern.fullmatch(mnemonic)), None)
