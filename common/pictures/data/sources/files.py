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

from common.data.cache.cache import key_of, stamp_of
from common.data.shards.splits import METADATA
from common.errors import Refusal
from common.files import is_litter
from common.pictures.data.decoding import Unreadable
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource, require_modest_expansion
from common.pictures.data.sources.downloads import left_out
from common.pictures.data.sources.label_files import LabelFiles
from common.pictures.data.sources.labels import Labels, path_parts
from common.pictures.data.sources.names import is_camera_raw, is_picture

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
        self._left_out: set[str] = set()
        if not self._are_chosen():
            self._keep_the_training_split()

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int) -> bytes:
        if is_camera_raw(self.names[index]):
            raise Unreadable("a camera's raw file; export it as JPEG or TIFF")
        return self._contents(self.names[index])

    def labels(self) -> Labels:
        files = LabelFiles(self, self.names, self._contents, self._left_out)
        labels, self.names = files.read_labels()
        return labels

    @property
    def listing(self) -> list[str]:
        return self.names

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

    def _are_chosen(self) -> bool:
        """By a list that the user names, unless it is the metadata of the whole repository."""
        file = Path(self.settings.labels).expanduser().absolute()
        is_of_all = file.name in METADATA and file.parent == self.path.absolute()
        return self.settings.labels not in ("auto", "folders", "none") and not is_of_all

    def _keep_the_training_split(self) -> None:
        try:
            out = left_out(str(self.path), self.names, self.ignored, self._contents, self.warnings)
        except Unreadable as error:
            cause = f"Cannot read the README.md of {self.path}: {error}."
            raise Refusal(cause, "Repair or remove it.") from None
        self.names = [name for name in self.names if name not in out]
        self.ignored = [name for name in self.ignored if name not in out]
        self._left_out = out

    def _ignore_developed_raws(self) -> None:
        if raws := set(filter(is_camera_raw, self.names)):
            stems = {os.path.splitext(name)[0] for name in self.names if name not in raws}
            twins = {name for name in raws if os.path.splitext(name)[0] in stems}
            self.ignored += twins
            self.names = [name for name in self.names if name not in twins]


class Folder(Files):
    def __init__(
        self, path: Path, settings: PictureSettings, names: list[str] | None = None
    ) -> None:
        super().__init__(path, settings, () if names else _walk(path, "", ()))
        self.names = names or self.names

    @property
    def witness(self) -> object:
        some = (self.path / name for name in self.names[:: len(self.names) // 16 + 1])
        return [stamp_of(path) for path in some if path.exists()]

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
    def __init__(
        self, path: Path, settings: PictureSettings, names: list[str] | None = None
    ) -> None:
        self._zip = zipfile.ZipFile(path)
        entries = self._zip.infolist()
        require_modest_expansion(path, sum(entry.file_size for entry in entries), settings)
        if any(entry.flag_bits & 1 for entry in entries):
            raise Refusal(f"{path} needs a password.", "Unpack it, and name the folder.")
        self._members = {_true_name(entry): entry for entry in entries}
        super().__init__(path, settings, (n for n in self._members if n[-1:] not in "/\\"))
        self.names = [name for name in names if name in self._members] if names else self.names

    @property
    def stamp(self) -> object:
        return [stamp_of(self.path), key_of(self.names)]

    def _size(self, name: str) -> int:
        return self._members[name].file_size

    def _read(self, name: str, most: int) -> bytes:
        try:
            with self._zip.open(self._members[name]) as member:
                return member.read(most)
        except _ZIP_ERRORS as error:
            raise Unreadable(str(error)) from None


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
