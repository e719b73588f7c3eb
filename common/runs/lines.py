"""Files of one JSON object a line that survive kills and full disks."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""

    def read(self) -> list[dict[str, Any]]:
        return [record for _, record in self._records()]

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
        length = 0
        for end, record in self._records():
            if after_step is not None and record.get("step", 0) > after_step:
                break
            length = end
        with suppress(FileNotFoundError):
            os.truncate(self.path, length)

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        end = 0
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                end += len(line)
                with suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
                        yield end, record


def strict_json(value: object, indent: int | None = None) -> str:
    """NaN and infinity become null, since JSON has neither."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
