"""Files of one JSON object a line, each with a step, that survive kills, damage and full disks."""

import json
import math
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.files import write_atomically

_MOST_REMEMBERED = 1000


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""
        self._recent: deque[dict[str, Any]] = deque(maxlen=_MOST_REMEMBERED)

    def read(self) -> list[dict[str, Any]]:
        return [record for record in map(_parsed, self._lines()) if record is not None]

    def remember(self, record: dict[str, Any]) -> None:
        """On the ranks that do not write, in case one of them must take over."""
        self._recent.append(record)

    def catch_up(self) -> None:
        """Append what the last writer had not got to."""
        self.truncate()
        written = max((record.get("step", 0) for record in self.read()[-3:]), default=0)
        for record in self._recent:
            if record["step"] > written:
                self.append(record)
        self._recent.clear()

    def append(self, record: dict[str, Any]) -> None:
        """What does not fit on the disk now is written with the next record."""
        self._unwritten += strict_json(record).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        with suppress(OSError), self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]

    def truncate(self, after_step: int | None = None) -> None:
        """Drop a torn last line, and the records beyond `after_step`."""
        lines, limit = self._lines(), math.inf if after_step is None else after_step
        kept = [line for line in lines if (_parsed(line) or {}).get("step", 0) <= limit]
        if kept != lines[: len(kept)]:
            write_atomically(self.path, b"".join(kept))  # A line in the middle has a wrong step.
        elif self.path.exists():
            os.truncate(self.path, sum(map(len, kept)))

    def _lines(self) -> list[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return [line for line in file if line.endswith(b"\n")]
        return []


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and type(record.get("step")) is int:
            return record
    return None


def strict_json(value: object, indent: int | None = None) -> str:
    """NaN and infinity become null, since JSON has neither."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
