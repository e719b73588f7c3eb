"""Arrays in .npy, .npz, HDF5 and IDX files, read a few rows at a time and without pickle."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.errors import Refusal
from common.extras import import_extra
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import require_modest_expansion

# Has `shape` and `dtype`, and can be sliced along its first axis.
Stack = Any
ARRAY_NAME = re.compile(r".*(\.(np[yz]|h5|hdf5?)|idx\d.*ubyte(\.gz)?)", re.IGNORECASE)

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class Stream:
    """An array inside a compressed stream, which is only quick to read from front to back."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.file = file
        self.shape = shape
        self.dtype = dtype
        self.start = file.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.file.seek(self.start + first * row_bytes)
        raw = self.file.read((stop - first) * row_bytes)
        if len(raw) < (stop - first) * row_bytes:
            raise EOFError("it ends early")
        return np.frombuffer(raw, self.dtype).reshape(stop - first, *self.shape[1:])


def open_stacks(path: Path, settings: PictureSettings) -> dict[str, Stack]:
    """Every array in the file, by its name in lower case. Empty if it is no array file."""
    with explaining_damage(path):
        with path.open("rb") as file:
            head = file.read(8)
        if head.startswith(b"\x93NUMPY"):
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        if head.startswith(b"\x89HDF"):
            stacks = _in_hdf5(path)
        elif head.startswith(b"PK"):
            stacks = _in_npz(path, settings)
        else:
            stacks = _in_idx(path, packed=head.startswith(b"\x1f\x8b"))
    unpacked = sum(math.prod(stack.shape) * stack.dtype.itemsize for stack in stacks.values())
    require_modest_expansion(path, unpacked, settings)
    return {name.lower(): stack for name, stack in stacks.items()}


def first_of(stacks: Mapping[str, Stack], names: str) -> Stack | None:
    return next((stacks[name] for name in ["", *names.split()] if name in stacks), None)


def read_label_array(path: Path, settings: PictureSettings) -> np.ndarray:
    stack = first_of(open_stacks(path, settings), "labels label y arr_0")
    if stack is None:
        raise Refusal(
            f"{path} holds no labels.", "Give data.labels a CSV, dataset.json, .npy or IDX file."
        )
    with explaining_damage(path):
        return np.array(stack[:])


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.",
            "Check that the file is whole, and holds plain arrays rather than Python objects.",
        ) from None


def _in_hdf5(path: Path) -> dict[str, Stack]:
    h5py = import_extra("h5py", "hdf5", "Reading HDF5")
    # Shared file systems often have no locks, and nothing is written.
    file = h5py.File(path, "r", locking=False)
    return {name: item for name, item in file.items() if getattr(item, "shape", None)}


def _in_npz(path: Path, settings: PictureSettings) -> dict[str, Stack]:
    archive, stacks = zipfile.ZipFile(path), dict[str, Stack]()
    require_modest_expansion(path, sum(e.file_size for e in archive.infolist()), settings)
    for name in [name for name in archive.namelist() if name.endswith(".npy")]:
        member, formats = archive.open(name), np.lib.format
        is_old = formats.read_magic(member) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
        shape, by_columns, dtype = read_header(member)
        if dtype.hasobject:
            raise ValueError(f"{name} is a pickle")
        if shape and by_columns:
            stacks[name[:-4]] = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
        elif shape:
            stacks[name[:-4]] = Stream(member, shape, dtype)
    return stacks


def _in_idx(path: Path, packed: bool) -> dict[str, Stack]:
    file: Any = gzip.open(path) if packed else path.open("rb")  # noqa: SIM115
    zeros, kind, axes = struct.unpack(">HBB", file.read(4).ljust(4))
    if zeros or kind not in _IDX_TYPES or not axes:
        file.close()
        return {}
    shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_IDX_TYPES[kind])
    if packed:
        return {"": Stream(file, shape, dtype)}
    with file:
        return {"": np.memmap(path, dtype, "r", file.tell(), shape)}
