"""Lengths of time for people, and saying how far long work has come without flooding a log."""

import logging
import time

# What the time of a step goes to. `other` is evaluation and previews.
TIME_PARTS = ("data", "computing", "waiting", "saving", "other")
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


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return (
        f"{hours}:{minutes:02d}:{whole_seconds:02d}" if hours else f"{minutes}:{whole_seconds:02d}"
    )
