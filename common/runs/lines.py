"""Files of one JSON object a line, each with a step, that survive kills, damage and full disks."""

import itertools
import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.files import replacing

_MOST_REMEMBERED = 1000


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""
        # The records that a full disk has kept out so far.
        self.waiting: list[dict[str, Any]] = []
        self._recent: deque[dict[str, Any]] = deque(maxlen=_MOST_REMEMBERED)

    def read(self) -> list[dict[str, Any]]:
        return list(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (record for record in map(_parsed, self._lines()) if record is not None)

    def last(self, count: int = 1) -> list[dict[str, Any]]:
        """Lines that are damaged count too."""
        return [record for record in map(_parsed, deque(self._lines(), count)) if record]

    def remember(self, record: dict[str, Any]) -> None:
        """On the ranks that do not write, in case one of them must take over."""
        self._recent.append(record)

    def catch_up(self) -> None:
        """Append what the last writer had not got to."""
        self.truncate()
        written = max((record.get("step", 0) for record in self.last(3)), default=0)
        for record in self._recent:
            if record["step"] > written:
                self.append(record)
        self._recent.clear()

    def append(self, record: dict[str, Any]) -> None:
        """What does not fit on the disk now is written with the next record."""
        line = strict_json(record)
        self._unwritten += line.encode() + b"\n"
        self.waiting.append(json.loads(line))
        self.flush()

    def flush(self) -> None:
        with suppress(OSError), self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
            self.waiting = []

    def truncate(self, after_step: int | None = None) -> None:
        """Drop a torn last line, and the records beyond `after_step`."""

        def is_kept(line: bytes) -> bool:
            return after_step is None or (_parsed(line) or {}).get("step", 0) <= after_step

        lines = self._lines()
        size = sum(map(len, itertools.takewhile(is_kept, lines)))
        if any(map(is_kept, lines)):  # A line in the middle has a wrong step.
            with replacing(self.path) as aside, aside.open("wb") as file:
                file.writelines(line for line in self._lines() if is_kept(line))
        elif self.path.exists():
            os.truncate(self.path, size)

    def _lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
            return record
    return None


def strict_json(value: object, indent: int | None = None) -> str:
    """NaN and infinity become null, since JSON has neither."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
