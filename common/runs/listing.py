"""Which steps a folder of checkpoints holds, without reading all its names at every save."""

import os
import re
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(r"step-(\d{8,})")


def steps_in(folder: Path) -> list[int]:
    return _steps_among(_entries_of(folder))


class Listing:
    """Follows what one writer adds and removes, and notices what anyone else does.

    A folder has two links, and one more for each folder in it. Unlike its times, that count also
    shows a change that was made during a save. Where the file system keeps no such count, it never
    fits, and the folder is read each time.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # In order. Call `refresh` first.
        self.steps: list[int] = []
        self._other_links: int | None = None

    def __contains__(self, step: object) -> bool:
        place = bisect_left(self.steps, step) if isinstance(step, int) else len(self.steps)
        return self.steps[place : place + 1] == [step]

    def refresh(self, insist: bool = False) -> None:
        with suppress(OSError):
            if not insist and self.folder.stat().st_nlink - len(self.steps) == self._other_links:
                return
        entries = _entries_of(self.folder)
        self.steps = _steps_among(entries)
        # A partial one is about to go, and must not make up for a checkpoint that comes.
        others = (
            e for e in entries if not (_NAME.fullmatch(e.name) or e.name.startswith(".partial-"))
        )
        self._other_links = 2 + sum(entry.is_dir(follow_symlinks=False) for entry in others)

    def add(self, step: int) -> None:
        if step not in self:
            self.steps.insert(bisect_left(self.steps, step), step)

    def remove(self, step: int) -> None:
        del self.steps[bisect_left(self.steps, step)]


def _entries_of(folder: Path) -> list[os.DirEntry[str]]:
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        os.scandir(folder) as found,
    ):
        return list(found)
    return []


def _steps_among(entries: list[os.DirEntry[str]]) -> list[int]:
    matches = (_NAME.fullmatch(entry.name) for entry in entries)
    return sorted(int(match[1]) for match in matches if match)
