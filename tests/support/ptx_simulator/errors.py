"""The errors that end a simulation. The executor adds a note with the kernel, block and instruction."""


class SimulationError(Exception):
    pass


class OutOfBoundsError(SimulationError):
    pass


class MisalignedAccessError(SimulationError):
    pass


class RaceError(SimulationError):
    pass


class DeadlockError(SimulationError):
    pass


class UnsupportedInstructionError(SimulationError):
    """The simulator lacks an opcode, modifier or operand. The kernel may be correct."""
