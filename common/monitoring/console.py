"""Where messages go: every rank has a log file, and only rank 0 talks."""

import logging
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from common.credentials import without_credentials
from common.errors import refusing_os_errors

log = logging.getLogger("anyrank")


class Console(logging.Handler):
    """Handles the `anyrank` logger. A closed pipe or a full disk never ends training."""

    def __init__(self, speaks: bool) -> None:
        super().__init__()
        self.speaks = speaks
        self.is_terminal = speaks and sys.stdout.isatty()
        self._file: TextIO | None = None
        self._unfiled: list[str] = []
        self._bar: Progress | None = None
        self._bar_allowed = self.is_terminal

    def __enter__(self) -> "Console":
        log.setLevel(logging.DEBUG)
        log.propagate = False
        log.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.hide_progress()
        log.removeHandler(self)
        log.setLevel(logging.NOTSET)
        log.propagate = True
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def log_to(self, path: Path) -> TextIO:
        with refusing_os_errors(f"write {path}", "Check the run folder."):
            self._file = path.open("a", encoding="utf-8", errors="backslashreplace")
        return self._file

    def emit(self, record: logging.LogRecord) -> None:
        text = without_credentials(self.format(record))
        if record.levelno >= logging.WARNING:
            text = f"Warning: {text}"
        self._file_away(text)
        if self.speaks and record.levelno >= logging.INFO:
            self._print(text, sys.stderr if record.levelno >= logging.WARNING else sys.stdout)

    def shout(self, text: str) -> None:
        """Show why the attempt ended, whichever rank this is."""
        text = without_credentials(text)
        self._file_away(text)
        self._print(text, sys.stderr)

    def show_progress(self, step: int, total: int | None, pace: str) -> None:
        if not self._bar_allowed:
            return
        if self._bar is None:
            columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=rich.console.Console(), refresh_per_second=2)
            self._bar.add_task(pace, total=total, completed=step)
            self._bar.start()
            # A killed process could not bring the cursor back.
            self._bar.console.show_cursor(True)
        self._bar.update(self._bar.task_ids[0], completed=step, description=pace)

    def hide_progress(self) -> None:
        self._bar_allowed = False
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def _file_away(self, text: str) -> None:
        self._unfiled.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        if self._file:
            lines, self._unfiled = self._unfiled, []
            with suppress(OSError):
                self._file.writelines(lines)
                self._file.flush()

    def _print(self, text: str, stream: TextIO) -> None:
        with suppress(OSError):
            stream.write(text.encode(errors="backslashreplace").decode() + "\n")
            stream.flush()
