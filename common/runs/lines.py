"""Files of one JSON object a line, each with a step, that survive kills, damage and full disks."""

import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.files import replacing

_MOST_REMEMBERED = 1000
_TAIL_BYTES = 4096
_LEADING_STEP = re.compile(rb'\{"step": (\d{1,18}),')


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
        lines: list[bytes] = []
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            start, wanted = file.seek(0, os.SEEK_END), _TAIL_BYTES
            while start and len(lines) < count:
                start, wanted = file.seek(max(0, start - wanted)), 2 * wanted
                lines = file.read().split(b"\n")[bool(start) : -1]
        return [record for record in map(_parsed, lines[-count:]) if record]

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
            if after_step is None:
                return True
            # Nearly all are, which shows without parsing them.
            if (leading := _LEADING_STEP.match(line)) and int(leading[1]) <= after_step:
                return True
            return bool((_parsed(line) or {}).get("step", 0) <= after_step)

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


class Tail:
    """Reads each line of a growing file once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The last line that was read, where it begins, and the file's facts at that time.
        self._last, self._start = b"", 0
        self._facts: tuple[int, int, int] | None = None

    def news(self) -> list[dict[str, Any]] | None:
        """The records since the last call. None if more has happened to the file than appending."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return None if self._last else []
        with file:
            stat, before = os.fstat(file.fileno()), self._facts
            self._facts = now = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if before and before != now and (before[0] != now[0] or before[1] >= now[1]):
                return None
            file.seek(self._start)
            if file.read(len(self._last)) != self._last:
                return None
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._last, self._start = line, self._start + len(self._last)
        return [record for record in map(_parsed, lines) if record]


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
            return record
    return None


def strict_json(value: object, indent: int | None = None) -> str:
    """NaN and infinity become null, since JSON has neither."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
