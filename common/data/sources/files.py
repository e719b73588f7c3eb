"""Pictures as files, in a folder or a zip."""

import hashlib
import lzma
import os
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from common.data.cache import stamp_of
from common.data.decoding import Unreadable
from common.data.picture_settings import PictureSettings
from common.data.sources import labels, tables
from common.data.sources.base import PictureSource, require_modest_expansion
from common.data.sources.labels import Labels, path_parts
from common.data.sources.names import is_camera_raw, is_litter, is_picture
from common.data.sources.stacks import read_label_array
from common.errors import Refusal

TABLE_SUFFIXES = (".csv", ".tsv")
_LARGEST_FILE = 1 << 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, EOFError)


class Files(PictureSource):
    def __init__(self, path: Path, settings: PictureSettings, listing: Iterable[str]) -> None:
        super().__init__(path, settings)
        self.names: list[str] = []
        for name in listing:
            found = is_picture(name, partial(self._first_bytes, name))
            (self.names if found else self.ignored).append(name)
        self._ignore_developed_raws()
        # The order of the parts, without a list of them for each of a million names.
        self.names.sort(key=lambda name: "\0".join(path_parts(name)))
        self.ignored.sort()

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int) -> bytes:
        if is_camera_raw(self.names[index]):
            raise Unreadable("a camera's raw file; export it as JPEG or TIFF")
        return self._contents(self.names[index])

    def labels(self) -> Labels:
        choice = self.settings.labels
        if choice not in ("auto", "folders"):
            return self._from_chosen_file(Path(choice).expanduser())
        listed = self._from_files_beside() if choice == "auto" else None
        return listed or labels.from_folders(self.names, str(self.path), choice == "folders")

    @abstractmethod
    def _read(self, name: str, most: int) -> bytes: ...

    @abstractmethod
    def _size(self, name: str) -> int: ...

    def _contents(self, name: str) -> bytes:
        if (size := self._size(name)) > _LARGEST_FILE:
            raise Unreadable("larger than 1 GiB")
        return self._read(name, size + 1)

    def _first_bytes(self, name: str) -> bytes:
        with suppress(OSError, Unreadable):
            return self._read(name, 16)
        return b""

    def _ignore_developed_raws(self) -> None:
        if raws := set(filter(is_camera_raw, self.names)):
            stems = {os.path.splitext(name)[0] for name in self.names if name not in raws}
            twins = {name for name in raws if os.path.splitext(name)[0] in stems}
            self.ignored += twins
            self.names = [name for name in self.names if name not in twins]

    def _from_chosen_file(self, path: Path) -> Labels:
        if not path.is_file():
            raise Refusal(f"data.labels is {path}, which is no file.", "Check the path.")
        if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt", ".json"):
            return labels.from_array(read_label_array(path, self.settings), len(self), str(path))
        return self._from_label_file(path.read_bytes(), str(path)) or self._names_none(str(path))

    def _from_files_beside(self) -> Labels | None:
        """Label files count if they lie no deeper than the folder around all pictures."""
        depth, found = labels.shared_depth(self.names), {}
        for name in self.ignored:
            parts = path_parts(name.lower())
            is_label_file = parts[-1] == "dataset.json" or parts[-1].endswith(TABLE_SUFFIXES)
            if is_label_file and len(parts) <= depth + 1 and not any(map(is_litter, parts)):
                found[name] = parts[-1] in ("dataset.json", "labels.csv", "labels.tsv")
        chosen = [name for name, is_meant in found.items() if is_meant] or list(found)
        read = {}
        for name in chosen:
            origin = f"{self.path}/{name}"
            try:
                listed = self._from_label_file(self._contents(name), origin)
            except Unreadable as error:
                raise Refusal(f"Cannot read {origin}: {error}.", "Repair or remove it.") from None
            if listed or found[name]:
                read[name] = listed or self._names_none(origin)
        if len(read) > 1:
            raise Refusal(
                f"{self.path} has several label files: {', '.join(read)}.",
                "Name one with data.labels.",
            )
        self.ignored = [name for name in self.ignored if name not in read]
        return next(iter(read.values()), None)

    def _from_label_file(self, raw: bytes, origin: str) -> Labels | None:
        matcher = tables.Matcher(self.names)
        if not origin.lower().endswith(".json"):
            rows = tables.parse_table(raw, matcher, origin, self.settings.label_column)
            return tables.match_labels(rows, matcher, origin, self.warnings) if rows else None
        pairs, order = labels.parse_dataset_json(raw, origin)
        if not pairs:
            return Labels.absent(len(self))
        matched = tables.match_labels(pairs, matcher, origin, self.warnings)
        if not order:
            return matched
        return Labels(order, np.array([order.index(n) for n in matched.names])[matched.numbers])

    def _names_none(self, origin: str) -> Labels:
        raise Refusal(
            f"{origin} has no column that names these pictures, such as {self.names[0]}.",
            f"Give each row a file's name and its class; {labels.WITHOUT_CLASSES}",
        )


class Folder(Files):
    def __init__(self, path: Path, settings: PictureSettings) -> None:
        super().__init__(path, settings, _walk(path, "", ()))

    @property
    def stamp(self) -> str:
        digest = hashlib.sha256(os.fsencode(self.path.absolute()))
        for name in self.names:
            digest.update(os.fsencode(name))
            with suppress(OSError):
                stat = os.stat(f"{self.path}/{name}")
                digest.update(f" {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} ".encode())
        return digest.hexdigest()

    def _size(self, name: str) -> int:
        with suppress(OSError):
            return os.path.getsize(f"{self.path}/{name}")
        return 0

    def _read(self, name: str, most: int) -> bytes:
        path = f"{self.path}/{name}"
        if not os.path.isfile(path):
            raise Unreadable("a broken link, or no regular file")
        with open(path, "rb") as file:
            return file.read(most)


class Archive(Files):
    def __init__(self, path: Path, settings: PictureSettings) -> None:
        self._zip = zipfile.ZipFile(path)
        entries = self._zip.infolist()
        require_modest_expansion(path, sum(entry.file_size for entry in entries), settings)
        self._members = {_true_name(entry): entry for entry in entries}
        super().__init__(path, settings, (n for n in self._members if n[-1:] not in "/\\"))

    @property
    def stamp(self) -> object:
        return stamp_of(self.path)

    def _size(self, name: str) -> int:
        return self._members[name].file_size

    def _read(self, name: str, most: int) -> bytes:
        try:
            with self._zip.open(self._members[name]) as member:
                return member.read(most)
        except _ZIP_ERRORS as error:
            locked = self._members[name].flag_bits & 1
            raise Unreadable("needs a password" if locked else str(error)) from None


def _true_name(entry: zipfile.ZipInfo) -> str:
    """macOS and `zip` write UTF-8 without saying so, which zipfile then takes for cp437."""
    if not (entry.flag_bits & 0x800 or entry.filename.isascii()):
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _walk(folder: Path, prefix: str, outer: tuple[Path, ...]) -> Iterator[str]:
    """Follows links, but not in circles. A folder of litter is given as one name."""
    if (real := folder.resolve()) in outer:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
            elif is_litter(entry.name):
                yield f"{prefix}{entry.name}/"
            else:
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*outer, real))
