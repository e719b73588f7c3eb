"""Requests to stop. A signal only sets a flag; the ranks agree on it after the step."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from common.distributed import activity
from common.errors import ExitStatus, Interrupted

STOP_COMMAND = "anyrank stop"

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# Launchers deliver one signal twice in quick succession; a person who insists is slower.
_INSISTING_SECONDS = 2.0


class StopRequest:
    def __init__(self) -> None:
        self._reason: str | None = None
        self._launcher: int | None = None
        self._first_interrupt: float | None = None
        self._file: Path | None = None
        self._spares_the_process = False

    def listen(self, spares_the_process: bool = False) -> None:
        self._spares_the_process = spares_the_process
        for number in STOP_SIGNALS:
            # nohup ignores SIGHUP on purpose.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        if "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ:
            self._launcher = os.getppid()

    def forget(self) -> None:
        self._reason = self._first_interrupt = None

    def handles_with(self, handler: object) -> bool:
        return handler == self._on_signal

    @contextmanager
    def watching(self, file: Path | None) -> Iterator[None]:
        """Meanwhile, `file` appearing is a request too."""
        self._file = file
        try:
            yield
        finally:
            self._file = None

    @property
    def orphaned(self) -> bool:
        return self._launcher is not None and os.getppid() != self._launcher

    @property
    def is_signalled(self) -> bool:
        return self._reason is not None

    @property
    def reason(self) -> str | None:
        if (file := self._file) and os.access(file, os.F_OK):
            return STOP_COMMAND
        return self._reason or ("the launcher died" if self.orphaned else None)

    def raise_if_requested(self) -> None:
        """For long work before training, where there is nothing to save."""
        activity.current.advances += 1
        if self.reason:
            raise Interrupted(self.reason)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self._reason = self._reason or signal.Signals(number).name
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _INSISTING_SECONDS:
                if self._spares_the_process:
                    raise KeyboardInterrupt
                os._exit(ExitStatus.STOPPED)


stop_request = StopRequest()
