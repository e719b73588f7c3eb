"""real.png: the first pictures that a run trains on, for the report to show beside its own."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from common.data.pictures_in import pictures_in, save_sheet

_MOST_PICTURES, _MOST_NUMBERS = 64, 1 << 24


class RealPictures:
    """They stay on their device until there are enough, so that only one step waits for it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path if path and not path.exists() else None
        self._batches: list[Tensor] = []
        self._room = _MOST_PICTURES

    def add(self, batch: Any) -> None:
        if not (self._path and self._room) or batch is None:
            return
        if (found := pictures_in(batch)) is None:
            self._room = 0
            return
        if not self._batches:
            self._room = min(self._room, max(1, _MOST_NUMBERS // found[0].numel()))
        self._batches.append(found[: self._room].clone())
        self._room -= len(self._batches[-1])

    def save_if_complete(self) -> None:
        if not self._room:
            self.save()

    def save(self) -> None:
        (path, self._path), (batches, self._batches) = (self._path, None), (self._batches, [])
        if path and batches:
            with suppress(OSError):
                save_sheet(batches, path)
