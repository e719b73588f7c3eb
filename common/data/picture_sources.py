"""Finding the pictures in a folder or zip, and their classes."""

import itertools
import os
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from common.errors import Refusal

_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
_LITTER = {"__macosx", "@eadir", "$recycle.bin"}
_LARGEST_FILE = 1 << 30


@dataclass(frozen=True)
class PictureFile:
    name: str
    size: int
    # Changes whenever the contents may have.
    stamp: tuple[int, ...]


class PictureSource(ABC):
    def __init__(self, path: Path, files: list[PictureFile]) -> None:
        if not files:
            raise Refusal(
                f"{path} holds no pictures.",
                f"Give a folder or zip with files ending in {', '.join(sorted(_SUFFIXES))}.",
            )
        self.path = path
        self.files = sorted(files, key=lambda file: _parts(file.name))

    def read(self, file: PictureFile) -> bytes:
        if file.size > _LARGEST_FILE:
            raise OSError("larger than 1 GiB")
        return self._read(file.name)

    def classes(self) -> tuple[list[str], list[int]]:
        """Sorted subfolder names, and each file's label. A folder around all of them is none."""
        folders = [_parts(file.name)[:-1] for file in self.files]
        levels = zip(*folders, strict=False)
        depth = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        owners = [folder[depth] if len(folder) > depth else None for folder in folders]
        names = sorted({owner for owner in owners if owner is not None})
        if names and None in owners:
            loose = self.files[owners.index(None)].name
            raise Refusal(
                f"{self.path} has class folders, but {loose} is in none.",
                "Move every picture into a class folder, or all of them into one folder.",
            )
        numbers = {name: number for number, name in enumerate(names)}
        return names, [0 if owner is None else numbers[owner] for owner in owners]

    @abstractmethod
    def _read(self, name: str) -> bytes: ...


class Folder(PictureSource):
    def __init__(self, path: Path) -> None:
        files = []
        for parent, children, names in os.walk(path, onerror=_raise, followlinks=True):
            here = Path(parent)
            children[:] = [c for c in children if not _is_litter(c) and not _loops(here / c)]
            for file in (here / name for name in names if _is_picture(name)):
                stat = file.stat() if file.exists() else file.lstat()
                stamp = (stat.st_mtime_ns, stat.st_ctime_ns)
                files.append(PictureFile(file.relative_to(path).as_posix(), stat.st_size, stamp))
        super().__init__(path, files)

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


class Archive(PictureSource):
    def __init__(self, path: Path) -> None:
        self._zip = zipfile.ZipFile(path)
        entries = [entry for entry in self._zip.infolist() if not entry.is_dir()]
        changed = path.stat().st_ctime_ns
        files = [
            PictureFile(e.filename, e.file_size, (e.CRC, changed))
            for e in entries
            if _is_picture(e.filename)
        ]
        super().__init__(path, files)

    def _read(self, name: str) -> bytes:
        try:
            return self._zip.read(name)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise OSError(str(error)) from error


def open_source(path: Path) -> PictureSource:
    try:
        return Folder(path) if path.is_dir() else Archive(path)
    except zipfile.BadZipFile:
        cause = f"{path} is neither a folder nor a whole zip file."
    except OSError as error:
        cause = f"Cannot read {error.filename or path}: {error.strerror}."
    raise Refusal(cause, "Give --data a folder or zip of pictures, with one subfolder per class.")


def _parts(name: str) -> tuple[str, ...]:
    # macOS decomposes accents, and some Windows tools write backslashes into zips.
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def _is_litter(part: str) -> bool:
    return part.startswith(".") or part.lower() in _LITTER


def _is_picture(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES and not any(map(_is_litter, _parts(name)))


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and any(
        folder.resolve() == p.resolve() for p in folder.absolute().parents
    )


def _raise(error: OSError) -> None:
    raise error
