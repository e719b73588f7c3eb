"""Which local files the bucket is known to have as they are, kept from one attempt to the next."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from common.files import write_atomically

FILE_NAME = ".uploaded.json"
# A file's times are this coarse, so a second write may not show in them.
_TICK_SECONDS = 2.0

Stamp = list[int]


def stamp_of(facts: os.stat_result, is_at_rest: bool = False) -> Stamp:
    """Empty for a file that is so new that it may change unseen."""
    is_settled = is_at_rest or time.time() - facts.st_ctime > _TICK_SECONDS
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns] if is_settled else []


class Stamps:
    def __init__(self, run: Path) -> None:
        self.path = run / FILE_NAME
        self._stamps: dict[str, Stamp] = {}
        self._is_saved = True

    def load(self) -> None:
        self._stamps = {}
        with suppress(OSError, ValueError):
            self._stamps = json.loads(self.path.read_bytes())

    def is_known(self, name: str, facts: os.stat_result) -> bool:
        return self._stamps.get(name) == stamp_of(facts, is_at_rest=True)

    def note(self, name: str, stamp: Stamp) -> None:
        self._stamps[name], self._is_saved = stamp, False

    def save(self) -> None:
        with suppress(OSError):
            if not self._is_saved:
                write_atomically(self.path, json.dumps(self._stamps))
            self._is_saved = True
