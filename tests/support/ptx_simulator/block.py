"""The state of one thread block: registers, memory and asynchronous operations in flight."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .datatypes import STORAGE_DTYPES, decode_values, encode_values, reinterpret_bits
from .errors import UnsupportedInstructionError
from .memory import SHARED_BASE, AsyncAccess, GlobalMemory, SharedMemory
from .parser import Address

WARP_SIZE = 32
PARAMETER_STRIDE = 1024  # parameter `i` has the address `i * PARAMETER_STRIDE`
_UNDEFINED_BITS = 0x7FFF7FFF7FFF7FFF  # NaN in every float format
_VIRTUAL_REGISTER = re.compile(r"%(p|rs|r|rd|f|fd)\d+")


class CommitGroups:
    """Asynchronous accesses, batched by `commit_group` and retired in order by `wait_group`."""

    def __init__(self) -> None:
        self._uncommitted: list[AsyncAccess] = []
        self._committed: collections.deque[list[AsyncAccess]] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._uncommitted) or any(self._committed)

    def add_access(self, access: AsyncAccess) -> None:
        self._uncommitted.append(access)

    def commit_group(self) -> None:
        self._committed.append(self._uncommitted)
        self._uncommitted = []

    def retire_groups(self, max_pending: int) -> Iterator[AsyncAccess]:
        while len(self._committed) > max_pending:
            yield from self._committed.popleft()


@dataclasses.dataclass
class MBarrier:
    expected_arrivals: int
    arrivals: int = 0
    expected_bytes: int = 0
    parity: int = 0  # of the current, incomplete phase
    copies: list[AsyncAccess] = dataclasses.field(default_factory=list)


class Block:
    """A register is an array with one element for each thread. It is replaced, never modified in place."""

    def __init__(
        self,
        thread_count: int,
        block_index: Sequence[int],
        grid: Sequence[int],
        shared_bytes: int,
        parameters: Mapping[str, bytes],
        global_memory: GlobalMemory,
    ) -> None:
        self.thread_count, self.warp_count = thread_count, thread_count // WARP_SIZE
        self.thread_ids = np.arange(thread_count)
        self.lane_ids = self.thread_ids % WARP_SIZE
        warp_bits_dtype = np.min_scalar_type(2**self.warp_count - 1)
        self.warp_bits = (1 << self.thread_ids // WARP_SIZE).astype(warp_bits_dtype)
        self.mask: np.ndarray | None = None  # the threads that execute the current instruction; None is all

        self.parameters = list(parameters.values())
        self.global_memory = global_memory
        self.shared_memory = SharedMemory(shared_bytes, warp_bits_dtype)
        self.async_copies, self.tma_stores, self.wgmma_reads = CommitGroups(), CommitGroups(), CommitGroups()
        self.mbarriers: dict[int, MBarrier] = {}

        symbols = {
            "%tid.x": self.thread_ids,
            "%ntid.x": thread_count,
            "%laneid": self.lane_ids,
            **{f"%ctaid.{axis}": index for axis, index in zip("xyz", block_index, strict=True)},
            **{f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)},
            **{name: index * PARAMETER_STRIDE for index, name in enumerate(parameters)},
            "global_smem": SHARED_BASE,
        }
        self.registers = {name: np.full(thread_count, value, np.uint32) for name, value in symbols.items()}

    def read_bits(self, operand: str, ptx_type: str) -> np.ndarray:
        bits = self.registers.get(operand)
        if bits is None:
            return _make_constant(operand, ptx_type, self.thread_count)
        dtype = STORAGE_DTYPES[ptx_type]
        return bits if bits.dtype is dtype else reinterpret_bits(bits, dtype)

    def write_bits(self, register: str, bits: np.ndarray) -> None:
        if self.mask is not None:
            previous = self.registers.get(register)
            if previous is None:
                previous = _make_constant(str(_UNDEFINED_BITS), f"b{8 * bits.itemsize}", self.thread_count)
            if previous.itemsize > bits.itemsize:  # a load into a wider register
                bits = reinterpret_bits(bits, previous.dtype)
            bits = np.where(self.mask, bits, reinterpret_bits(previous, bits.dtype))
        self.registers[register] = bits

    def read_values(self, operand: str, ptx_type: str) -> np.ndarray:
        return decode_values(self.read_bits(operand, ptx_type), ptx_type)

    def write_values(self, register: str, values: np.ndarray, ptx_type: str) -> None:
        self.write_bits(register, encode_values(values, ptx_type))

    def read_vector(self, operand: str | Sequence[str], ptx_type: str) -> np.ndarray:
        """Returns bits [register, thread]."""
        return np.array([self.read_bits(name, ptx_type) for name in get_register_names(operand)])

    def write_vector(self, operand: str | Sequence[str], bits: np.ndarray) -> None:
        for name, register_bits in zip(get_register_names(operand), np.ascontiguousarray(bits), strict=True):
            self.write_bits(name, register_bits)

    def read_addresses(self, address: Address, is_shared: bool) -> np.ndarray:
        """Returns int64 for every thread. Shared addresses have 32 bits, and wrap."""
        if is_shared:
            return (self.read_bits(address.base, "s32") + address.offset).astype(np.int64)
        return self.read_bits(address.base, "s64") + address.offset

    def select_active(self, per_thread: np.ndarray) -> np.ndarray:
        return per_thread if self.mask is None else per_thread[self.mask]

    def scatter_active(self, per_active_thread: np.ndarray) -> np.ndarray:
        """The inverse of `select_active`, with zeros for inactive threads."""
        if self.mask is None:
            return per_active_thread
        per_thread = np.zeros((self.thread_count, *per_active_thread.shape[1:]), per_active_thread.dtype)
        per_thread[self.mask] = per_active_thread
        return per_thread


def get_register_names(operand: str | Sequence[str]) -> Sequence[str]:
    return (operand,) if isinstance(operand, str) else operand


@functools.lru_cache(maxsize=4096)
def _make_constant(operand: str, ptx_type: str, thread_count: int) -> np.ndarray:
    """The bits of an immediate, or of a register that has not been written."""
    if operand[:2] in ("0f", "0F", "0d", "0D"):
        value = int(operand[2:], 16)
    elif operand[0] in "-0123456789":
        value = int(operand.removesuffix("U"), 0)
    elif operand.startswith("global_smem+"):
        value = SHARED_BASE + int(operand.partition("+")[2])
    elif _VIRTUAL_REGISTER.fullmatch(operand):
        value = _UNDEFINED_BITS
    else:
        raise UnsupportedInstructionError(f"unknown operand {operand!r}")
    bits = np.full(thread_count, value % 2**64, np.uint64)
    return bits != 0 if ptx_type == "pred" else reinterpret_bits(bits, STORAGE_DTYPES[ptx_type])
