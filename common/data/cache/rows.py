"""A cache entry's array: mapped into memory, and checked row by row as it is read."""

import io
import logging
import math
import mmap
import os
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from common.errors import TransientFailure
from common.files import remove_atomically, write_atomically

ROWS, PIXELS, CHECKSUMS = "rows.npy", "pixels.npy", "checksums.crc32"
_DAMAGED = "damaged"
# A fault maps neighbouring pages too, but only those of one page table.
_PAGE_TABLE = mmap.PAGESIZE**2 // 8
# How much of an entry is checked when it is opened.
_SPOT_BYTES, _SPOT_ROWS = 64 << 20, 100_000
_SECONDS_BETWEEN_TOUCHES = 600.0
log = logging.getLogger("anyrank")


@dataclass
class _Checks:
    folder: Path
    checksums: np.ndarray
    address: int
    strides: tuple[int, ...]
    touched: float = field(default_factory=time.monotonic)


# By the map, which all views of an array share.
_checks: WeakKeyDictionary[mmap.mmap, _Checks] = WeakKeyDictionary()


def array_file(folder: Path) -> Path:
    return folder / (PIXELS if (folder / PIXELS).exists() else ROWS)


def checksums_of(rows: np.ndarray, numbers: Any) -> np.ndarray:
    """Each begins with its row's number, so that rows which have changed places fail too."""
    flat: Any = np.ascontiguousarray(rows).reshape(len(rows), math.prod(rows.shape[1:]))
    return np.fromiter(map(zlib.crc32, flat, numbers), "<u4", len(rows))


def open_rows(folder: Path) -> np.memmap:
    """Whatever `take_rows` takes from it is checked."""
    rows = np.load(array_file(folder), mmap_mode="r")
    if len(rows):
        checksums = np.memmap(folder / CHECKSUMS, "<u4", "r", shape=len(rows))
        _checks[rows.base] = _Checks(folder, checksums, rows.ctypes.data, rows.strides)
    _touch(folder)
    return rows


def is_sound(folder: Path) -> bool:
    """By a spot check. A damaged entry is removed, so that it will be made again."""
    if not folder.exists():
        return False
    with suppress(FileNotFoundError, ValueError, EOFError, TransientFailure):
        rows = open_rows(folder)
        most = min(len(rows), _SPOT_ROWS, 1 + _SPOT_BYTES // max(1, rows[:1].nbytes))
        spots = np.linspace(0, len(rows) - 1, most).round().astype(np.int64)
        for some in np.array_split(spots, 16):
            take_rows(rows, some)
        if not (folder / _DAMAGED).exists():
            return True
    discard(folder)
    return False


def discard(folder: Path) -> None:
    log.warning("The cached data in %s is damaged, and is made again.", folder)
    with suppress(FileNotFoundError):
        remove_atomically(folder)


def take_rows(array: Any, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of some rows, after which a memory map counts for nothing in this process's size."""
    taken = np.array(array[rows])
    if (pages := getattr(array, "_mmap", None)) is not None:
        for start, stop in _mapped_for(array, rows):
            pages.madvise(mmap.MADV_DONTNEED, start, stop - start)
        if (checks := _checks.get(pages)) and taken.size and array.strides == checks.strides:
            _check(checks, array, rows, taken)
    return taken


def _check(checks: _Checks, view: np.ndarray, rows: np.ndarray | slice, taken: np.ndarray) -> None:
    own = (
        np.arange(*rows.indices(len(view))) if isinstance(rows, slice) else np.mod(rows, len(view))
    )
    numbers = np.ravel(own) + (view.ctypes.data - checks.address) // view.strides[0]
    found = checksums_of(taken.reshape(len(numbers), -1), numbers.tolist())
    if len(wrong := numbers[found != checks.checksums[numbers]]):
        # Not removed yet: on NFS that would crash the other ranks, which have it mapped.
        with suppress(OSError):
            (checks.folder / _DAMAGED).touch()
        raise TransientFailure(
            f"Row {wrong[0]:,} of the cached data in {checks.folder} does not match its checksum.",
            "The same command makes it again, and resumes. If this recurs, check that disk.",
        )
    if time.monotonic() - checks.touched > _SECONDS_BETWEEN_TOUCHES:
        checks.touched = time.monotonic()
        _touch(checks.folder)


def _touch(folder: Path) -> None:
    """So that `anyrank cache prune` sees it in use."""
    with suppress(OSError):
        os.utime(folder)


def _mapped_for(array: Any, rows: np.ndarray | slice) -> list[tuple[int, int]]:
    """The bytes of the map that reading these rows may bring in. All would take 0.15 ms a GiB."""
    length, origin = len(array._mmap), np.frombuffer(array._mmap, np.uint8).ctypes.data
    if not array.flags.c_contiguous:
        return [(0, length)]
    if isinstance(rows, slice):
        chosen = range(len(array))[rows]
        runs = [sorted((chosen[0], chosen[-1]))] if chosen else []
    else:
        runs = [[row, row] for row in np.unique(np.mod(rows, len(array))).tolist()]
    spans: list[tuple[int, int]] = []
    address, stride = array.ctypes.data, array.strides[0]
    for first, last in runs:
        start = (address + first * stride) // _PAGE_TABLE * _PAGE_TABLE - origin
        stop = -(-(address + (last + 1) * stride) // _PAGE_TABLE) * _PAGE_TABLE - origin
        start = spans.pop()[0] if spans and spans[-1][1] >= start else max(start, 0)
        spans.append((start, min(stop, length)))
    return [(start, stop) for start, stop in spans if start < stop]


def save_array(values: np.ndarray, path: Path) -> None:
    encoded = io.BytesIO()
    np.save(encoded, values)
    write_atomically(path, encoded.getvalue())
