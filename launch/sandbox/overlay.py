"""A view of the file system in which whatever is changed lies in a scratch folder."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto

_MOST_LINKS = 40
# Devices and the kernel's tables are no one's files. Shared memory may be.
_SYSTEM, _SHARED_MEMORY = ("/dev", "/proc", "/sys"), "/dev/shm"


class Use(Enum):
    """What a system call does with a path."""

    READ = auto()
    ENTER = auto()
    LIST = auto()
    CHANGE = auto()
    CHANGE_OR_CREATE = auto()
    OVERWRITE = auto()
    CREATE = auto()
    CREATE_PRIVATE = auto()
    MOVE = auto()
    REMOVE = auto()


READING = (Use.READ, Use.ENTER, Use.LIST)


class Overlay:
    """Paths under those that are `free` are left alone."""

    def __init__(self, scratch: str, free: Iterable[str]) -> None:
        self.scratch = os.path.realpath(scratch)
        self._free = {*_SYSTEM, *map(os.path.realpath, free)}
        self._temporary = os.path.realpath(tempfile.gettempdir())
        # These paths, and all below them, are as they are in the scratch folder.
        self._taken: set[str] = set()
        # The real folders in which something was taken.
        self._mixed: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._mixed

    def forget(self) -> None:
        self._taken, self._mixed = set(), set()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def redirect(self, path: str, use: Use, follows: bool, pid: int) -> str | None:
        """The path that the call is to get in place of this absolute one, if any."""
        seen, is_diverted = self._resolve(path, follows, pid)
        if use not in READING and not (self._is_taken(seen) or self._is_free(seen)):
            self._prepare(seen, use)
        is_mixed = seen in self._mixed and use is not Use.ENTER and not self._is_taken(seen)
        if is_mixed and use is Use.LIST:
            self._list_in_scratch(seen)
        actual = self.scratch + seen if is_mixed else self._actual(seen)
        return actual if is_diverted or actual != seen else None

    def _prepare(self, path: str, use: Use) -> None:
        """Takes what the call would change. One that is bound to fail is left to do so."""
        if not os.path.lexists(path):
            if use is Use.CREATE_PRIVATE and os.path.dirname(path) == self._temporary:
                self._free.add(path)  # Sockets go there, whose paths must be short.
            elif use not in (Use.CHANGE, Use.MOVE) and os.path.isdir(os.path.dirname(path)):
                self._take(path, copies=False)
        elif use in (Use.CREATE, Use.CREATE_PRIVATE):
            return
        elif _is_folder(path) and use is not Use.MOVE:
            self._list_in_scratch(path)
            if not os.listdir(self.scratch + path):
                self._take(path, copies=False)
        elif use in (Use.MOVE, Use.REMOVE) or os.path.isfile(path) or os.path.islink(path):
            self._take(path, copies=use not in (Use.OVERWRITE, Use.REMOVE))

    def _take(self, path: str, copies: bool) -> None:
        parent, copy = os.path.dirname(path), self.scratch + path
        os.makedirs(self.scratch + parent, exist_ok=True)
        self._stand_in_for(path)
        if copies and _is_folder(path):
            for inner in {f"{path}/{name}" for name in os.listdir(path)} - self._taken:
                self._take(inner, copies=True)
        elif copies and os.path.isfile(path) and not os.path.islink(path):
            shutil.copy2(path, copy)
        self._taken.add(path)
        self._mixed.add(parent)

    def _list_in_scratch(self, folder: str) -> None:
        """Gives its scratch folder an entry for each real one, so that a listing has both kinds."""
        self._mixed.add(folder)
        os.makedirs(self.scratch + folder, exist_ok=True)
        for name in {*os.listdir(folder)} - {*os.listdir(self.scratch + folder)}:
            if (path := os.path.join(folder, name)) not in self._taken:
                self._stand_in_for(path)

    def _stand_in_for(self, path: str) -> None:
        with suppress(FileExistsError):
            if os.path.islink(path):
                os.symlink(os.readlink(path), self.scratch + path)
            elif os.path.isdir(path):
                os.mkdir(self.scratch + path)
            elif os.path.exists(path):
                open(self.scratch + path, "x").close()

    def _resolve(self, path: str, follows: bool, pid: int) -> tuple[str, bool]:
        """The path without links as the program sees it, and whether it led through the scratch."""
        seen, left, links, is_diverted = "", path.split("/")[::-1], 0, False
        while left:
            name = left.pop()
            if name in ("", "."):
                continue
            if name == "..":
                is_diverted |= self._is_taken(seen)
                seen = seen.rpartition("/")[0]
                continue
            is_own = seen == "/proc" and name in ("self", "thread-self")
            seen = f"{seen}/{pid if is_own else name}"
            if seen == self.scratch:
                seen, is_diverted = "", True
            elif (left or follows) and os.path.islink(actual := self._actual(seen)):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError("too many links")
                target, is_diverted = os.readlink(actual), is_diverted or actual != seen
                seen = "" if target.startswith("/") else seen.rpartition("/")[0]
                left += target.split("/")[::-1]
        return seen or "/", is_diverted

    def _actual(self, path: str) -> str:
        return self.scratch + path if self._is_taken(path) else path

    def _is_taken(self, path: str) -> bool:
        return _is_under(path, self._taken)

    def _is_free(self, path: str) -> bool:
        free = self._free - {"/dev"} if path.startswith(f"{_SHARED_MEMORY}/") else self._free
        return _is_under(path, free)


def _is_under(path: str, folders: set[str]) -> bool:
    while path and path not in folders:
        path = path.rpartition("/")[0]
    return bool(path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
