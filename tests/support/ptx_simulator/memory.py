"""Global and shared memory. An access is one address for each active thread, and a size in bytes."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .errors import MisalignedAccessError, OutOfBoundsError, RaceError

SHARED_BASE = 1024  # the first KiB of a block's shared memory is reserved
CHUNK_BYTES = 16  # the widest access of a thread, and the unit that swizzling permutes
_NAN_BYTE = 0xFF  # repeated, a NaN in every float format


def check_alignment(addresses: np.ndarray, alignment: int, space: str) -> None:
    if np.bitwise_or.reduce(addresses) % alignment:
        address = addresses[addresses % alignment != 0][0]
        raise MisalignedAccessError(f"{space} address {address:#x} is not a multiple of {alignment}")


def swizzle_addresses(addresses: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """The shared-memory layout of TMA and wgmma. `swizzle_bytes=CHUNK_BYTES` is the identity."""
    return addresses ^ (addresses >> 3 & swizzle_bytes - CHUNK_BYTES)


class GlobalMemory:
    """This process's own memory, restricted to the half-open address ranges of a launch's tensors."""

    def __init__(self, address_ranges: Sequence[tuple[int, int]]) -> None:
        self._ranges = address_ranges
        self._base = min(start for start, _ in address_ranges) // CHUNK_BYTES * CHUNK_BYTES
        size = max(end for _, end in address_ranges) - self._base
        size += -size % CHUNK_BYTES
        self._bytes = np.frombuffer((ctypes.c_uint8 * size).from_address(self._base), np.uint8)

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Returns uint8 [len(addresses), size]."""
        return self._bytes.reshape(-1, size).take(self._get_rows(addresses, size), axis=0)

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        self._bytes.reshape(-1, size)[self._get_rows(addresses, size)] = data

    def add_atomically(self, addresses: np.ndarray, addends: np.ndarray) -> np.ndarray:
        """Returns the previous values."""
        indices = self._get_rows(addresses, addends.itemsize)
        return _add_at_indices(self._bytes.view(addends.dtype), indices, addends)

    def maximize_atomically(self, addresses: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Returns the values before the first update."""
        # `ufunc.at` on `_bytes`, which spans the heap and so overlaps `values`, would copy and rewrite it.
        words = self._bytes.view(values.dtype)
        rows, indices = np.unique(self._get_rows(addresses, values.itemsize), return_inverse=True)
        maxima = words[rows]
        previous = maxima[indices]
        np.maximum.at(maxima, indices, values)
        words[rows] = maxima
        return previous

    def get_strided_view(
        self, address: int, shape: Sequence[int], byte_strides: Sequence[int], dtype: np.dtype
    ) -> np.ndarray:
        row_starts = address + np.tensordot(byte_strides[:-1], np.indices(shape[:-1]), 1).astype(np.int64)
        self._check_bounds(row_starts.ravel(), shape[-1] * dtype.itemsize)
        return np.ndarray(shape, dtype, self._bytes, address - self._base, byte_strides)

    def _get_rows(self, addresses: np.ndarray, size: int) -> np.ndarray:
        check_alignment(addresses, size, "global")
        self._check_bounds(addresses, size)
        return (addresses - self._base) // size

    def _check_bounds(self, addresses: np.ndarray, size: int) -> None:
        low, high = int(addresses.min()), int(addresses.max()) + size
        if any(start <= low and high <= end for start, end in self._ranges):
            return
        in_bounds = np.any(
            [(start <= addresses) & (addresses + size <= end) for start, end in self._ranges], 0
        )
        if not in_bounds.all():
            address = addresses[~in_bounds][0]
            raise OutOfBoundsError(
                f"{size} bytes at global address {address:#x} are in no tensor of the launch"
            )


class AsyncAccess(NamedTuple):
    """A read or write of shared memory that has been issued and not yet waited for."""

    rows: np.ndarray
    data: np.ndarray
    warp_bits: np.ndarray


class SharedMemory:
    """Records for each byte, as bit masks, the warps that have read and written it since the last barrier.

    Two accesses race if they come from different warps and one of them changes the byte. `warp_bits` has, for
    each address, the bit of the warp that accesses it.
    """

    def __init__(self, size: int, warp_bits_dtype: np.dtype) -> None:
        self._size = size
        capacity = SHARED_BASE + size + -size % CHUNK_BYTES
        self._bytes = np.full(capacity, _NAN_BYTE, np.uint8)
        self._readers = np.zeros(capacity, warp_bits_dtype)
        self._writers = np.zeros(capacity, warp_bits_dtype)
        self._is_updated_atomically = np.zeros(capacity, bool)
        self._is_unfenced = np.zeros(capacity, bool)  # stored to since the last proxy fence

    def load(self, addresses: np.ndarray, size: int, warp_bits: np.ndarray) -> np.ndarray:
        """Returns uint8 [len(addresses), size]."""
        rows = self._get_rows(addresses, size)
        self._check_writers(rows, size, warp_bits)
        is_updated = _take_rows(self._is_updated_atomically, rows, size)
        _check_no_race(is_updated, rows, "is read after an atomic update, with no barrier in between")
        _record_warps(self._readers, rows, size, warp_bits)
        return _take_rows(self._bytes, rows, size)

    def store(self, addresses: np.ndarray, data: np.ndarray, warp_bits: np.ndarray) -> None:
        size = data.shape[1]
        rows = self._get_rows(addresses, size)
        self._check_overwrite(rows, data, warp_bits)
        self._write_rows(rows, data, warp_bits)
        self._is_unfenced.reshape(-1, size)[rows] = True
        is_lost = _take_rows(self._bytes, rows, size) != data
        if is_lost.any():
            # Lanes of one warp may disagree: a shuffle reduction with an FMA rounds differently in each.
            _, first_lanes = np.unique(rows << 32 | warp_bits, return_index=True)
            rows, data = rows[first_lanes], data[first_lanes]
            self._bytes.reshape(-1, size)[rows] = data
            is_lost = _take_rows(self._bytes, rows, size) != data
            _check_no_race(is_lost, rows, "is written with different values by two warps at once")

    def add_atomically(self, addresses: np.ndarray, addends: np.ndarray, warp_bits: np.ndarray) -> np.ndarray:
        """Returns the previous values. Atomics race with plain accesses, but not with each other."""
        size = addends.itemsize
        rows = self._get_rows(addresses, size)
        accessors = _take_rows(self._readers, rows, size) | _take_rows(self._writers, rows, size)
        description = "is updated atomically after another warp's access, with no barrier in between"
        _check_no_race(accessors & ~warp_bits[:, None] != 0, rows, description)
        self._is_updated_atomically.reshape(-1, size)[rows] = True
        return _add_at_indices(self._bytes.view(addends.dtype), rows, addends)

    def begin_async_write(
        self, addresses: np.ndarray, data: np.ndarray, warp_bits: np.ndarray
    ) -> AsyncAccess:
        """The destination holds NaN until `end_async_write`."""
        size = data.shape[1]
        rows = self._get_rows(addresses, size)
        self._check_overwrite(rows, data, warp_bits)
        self._bytes.reshape(-1, size)[rows] = _NAN_BYTE
        self._is_unfenced.reshape(-1, size)[rows] = False
        return AsyncAccess(rows, data, warp_bits)

    def end_async_write(self, access: AsyncAccess) -> None:
        self._write_rows(*access)

    def begin_async_read(self, addresses: np.ndarray, size: int, warp_bits: np.ndarray) -> AsyncAccess:
        """A read by wgmma or TMA, which are in the async proxy."""
        rows = self._get_rows(addresses, size)
        self._check_writers(rows, size, warp_bits)
        is_unfenced = _take_rows(self._is_unfenced, rows, size)
        _check_no_race(
            is_unfenced, rows, "is read by the async proxy after a store, with no fence.proxy.async"
        )
        return AsyncAccess(rows, _take_rows(self._bytes, rows, size), warp_bits)

    def end_async_read(self, access: AsyncAccess) -> None:
        rows, data, warp_bits = access
        size = data.shape[1]
        is_changed = _take_rows(self._bytes, rows, size) != data
        _check_no_race(is_changed, rows, "was overwritten while an asynchronous read was in flight")
        _record_warps(self._readers, rows, size, warp_bits)

    def apply_barrier(self) -> None:
        self._readers.fill(0)
        self._writers.fill(0)
        self._is_updated_atomically.fill(False)

    def apply_proxy_fence(self) -> None:
        self._is_unfenced.fill(False)

    def _get_rows(self, addresses: np.ndarray, size: int) -> np.ndarray:
        check_alignment(addresses, size, "shared")
        for offset in (addresses.min() - SHARED_BASE, addresses.max() - SHARED_BASE):
            if not 0 <= offset <= self._size - size:
                raise OutOfBoundsError(
                    f"{size} bytes at shared offset {offset} are outside the block's {self._size} bytes"
                )
        return addresses // size

    def _write_rows(self, rows: np.ndarray, data: np.ndarray, warp_bits: np.ndarray) -> None:
        size = data.shape[1]
        self._bytes.reshape(-1, size)[rows] = data
        _record_warps(self._writers, rows, size, warp_bits)

    def _check_writers(self, rows: np.ndarray, size: int, warp_bits: np.ndarray) -> None:
        writers = _take_rows(self._writers, rows, size)
        if writers.any():
            # Where several warps stored the same value, each of them may read it back.
            is_racing = (writers != 0) & (warp_bits[:, None] & ~writers != 0)
            _check_no_race(is_racing, rows, "is read after another warp's write, with no barrier in between")

    def _check_overwrite(self, rows: np.ndarray, data: np.ndarray, warp_bits: np.ndarray) -> None:
        size = data.shape[1]
        for history, access_name in ((self._readers, "read"), (self._writers, "write")):
            other_warps = _take_rows(history, rows, size) & ~warp_bits[:, None]
            if other_warps.any():
                is_racing = (other_warps != 0) & (_take_rows(self._bytes, rows, size) != data)
                description = f"is written after another warp's {access_name}, with no barrier in between"
                _check_no_race(is_racing, rows, description)


def _take_rows(array: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Aligned accesses are rows of a [-1, size] view, which is much faster than indexing each byte."""
    return array.reshape(-1, size).take(rows, axis=0)


def _add_at_indices(array: np.ndarray, indices: np.ndarray, addends: np.ndarray) -> np.ndarray:
    """`np.add.at` that also returns the value before each addition."""
    previous, remaining = np.empty_like(addends), np.arange(len(indices))
    while remaining.size:
        distinct_indices, first_occurrences = np.unique(indices[remaining], return_index=True)
        selected = remaining[first_occurrences]
        previous[selected] = array[distinct_indices]
        array[distinct_indices] += addends[selected]
        remaining = np.delete(remaining, first_occurrences)
    return previous


def _record_warps(history: np.ndarray, rows: np.ndarray, size: int, warp_bits: np.ndarray) -> None:
    # `history[rows] |= warp_bits` would keep only one of several warps that access the same row.
    row_bits = np.zeros(len(history) // size, history.dtype)
    np.bitwise_or.at(row_bits, rows, warp_bits)
    history.reshape(-1, size)[rows] = _take_rows(history, rows, size) | row_bits[rows, None]


def _check_no_race(is_racing: np.ndarray, rows: np.ndarray, description: str) -> None:
    if is_racing.any():
        index, byte = np.argwhere(is_racing)[0]
        raise RaceError(
            f"shared offset {rows[index] * is_racing.shape[1] + byte - SHARED_BASE} {description}"
        )
