"""The cache: what is slow to derive from data, under names that follow from its contents."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import Refusal, refusing_os_errors
from common.files import building, remove_partials, sha256_of, write_atomically

# A fault maps neighbouring pages too, but only those of one page table.
_PAGE_TABLE = mmap.PAGESIZE**2 // 8


def cache_root() -> Path:
    if chosen := os.environ.get("ANYRANK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyrank"


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def entry(kind: str, *facts: object) -> Path:
    """The folder for what follows from `facts`. If it exists, it is complete."""
    return cache_root() / kind / key_of(*facts)


@contextmanager
def filling(target: Path) -> Iterator[Path]:
    """A folder that becomes the entry `target`, unless another process has been quicker."""
    with explaining_a_full_disk():
        remove_partials(target.parent, only_abandoned=True)
        with suppress(FileExistsError), building(target) as folder:
            yield folder


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError) as error:
        raise Refusal(
            f"The cached data in {folder} cannot be read: {error}",
            "Delete that folder, and it will be made again.",
        ) from None


def remembered(stamp: object, compute: Callable[[], Any]) -> Any:
    """A JSON value that holds as long as `stamp` does. None is not remembered."""
    memo = cache_root() / "memos" / f"{key_of(stamp)}.json"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    if (value := compute()) is not None:
        with explaining_a_full_disk():
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(memo, json.dumps(value))
    return value


def stamp_of(path: Path) -> list[object]:
    """Changes whenever the file's contents may have."""
    stat = path.stat()
    return [str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def digest_of(path: Path) -> str:
    with refusing_os_errors(f"read {path}", "Check the path."):
        return remembered(["sha256", stamp_of(path)], lambda: sha256_of(path))


def digest_of_array(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


class RowWriter:
    """Streams rows into an .npy file. A memory map would meet a full disk with SIGBUS."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._header: dict[str, Any] = {}
        self._count = 0

    def append(self, rows: np.ndarray) -> None:
        self._count += len(rows)
        is_first = not self._header
        shape = (self._count, *rows.shape[1:])
        self._header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
        if is_first:
            np.lib.format.write_array_header_1_0(self._file, self._header)
        self._file.write(rows.tobytes())

    def __enter__(self) -> "RowWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # An error in closing must not hide the one that ended the writing.
        with suppress(*([OSError] if error_type else [])), self._file:
            if self._header:
                # NumPy pads its header so that the number of rows can change in place.
                self._file.seek(0)
                np.lib.format.write_array_header_1_0(self._file, self._header)


def take_rows(array: Any, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of some rows, after which a memory map counts for nothing in this process's size."""
    taken = np.array(array[rows])
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
        for start, stop in _mapped_for(array, rows):
            array.base.madvise(mmap.MADV_DONTNEED, start, stop - start)
    return taken


def _mapped_for(array: Any, rows: np.ndarray | slice) -> list[tuple[int, int]]:
    """The bytes of the map that reading these rows may bring in. All would take 0.15 ms a GiB."""
    length, origin = len(array.base), np.frombuffer(array.base, np.uint8).ctypes.data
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


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    with refusing_os_errors(
        f"write to the cache in {cache_root()}",
        "Free some space there, or set ANYRANK_CACHE to another folder.",
    ):
        yield
