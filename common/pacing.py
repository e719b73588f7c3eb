"""Saying how far long work has come, without flooding a log."""

import logging
import time

from common.durations import duration

_SECONDS_BETWEEN_LINES = 10.0

log = logging.getLogger("anyrank")


class Pace:
    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self._began = self._last_line = time.monotonic()
        self._first: int | None = None

    def reached(self, done: int) -> None:
        now = time.monotonic()
        self._first = first = done if self._first is None else self._first
        if first < done < self.total and now - self._last_line > _SECONDS_BETWEEN_LINES:
            left = duration((now - self._began) * (self.total - done) / (done - first))
            log.info("%s: %s of %s, %s left", self.label, f"{done:,}", f"{self.total:,}", left)
            self._last_line = now
