"""A script's signals, uncaught exceptions and exit, which its `Run` handles while it is open."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from types import TracebackType
from typing import Any

from common.distributed.signals import STOP_SIGNALS, stop_request
from common.errors import ExitStatus, ExplainedError
from common.runs.remote.mirror import Mirror
from common.training.command import exit_at_once

# The mirrors of runs that are closed, by their folders.
_closed: dict[Path, Sequence[Mirror]] = {}


class ProcessHooks:
    def __init__(self, on_uncaught: Callable[[BaseException], None], on_exit: Callable[[], None]):
        self._on_uncaught = on_uncaught
        self._on_exit = on_exit
        self._excepthook = sys.excepthook
        self._handlers: dict[signal.Signals, Any] = {}
        self._is_at_a_prompt = False
        self.take_signals()
        self.take_exceptions()
        atexit.register(self._at_exit, os.getpid())
        # A child of multiprocessing runs neither of those, and would wait for the data's readers.
        self._finalizer = Finalize(None, self._at_exit, (os.getpid(),), exitpriority=100)

    def take_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            stop_request.listen(spares_the_process=self._is_at_a_prompt)

    def leave_to_the_prompt(self) -> None:
        """A mistyped line or an interrupt there ends nothing."""
        self._is_at_a_prompt, sys.excepthook = True, self._excepthook
        self.restore_signals()

    def take_exceptions(self) -> None:
        sys.excepthook = self._at_uncaught

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if stop_request.handles_with(handler) else handler)
        self._handlers = {}
        if self._is_at_a_prompt:
            stop_request.forget()

    def remove(self) -> None:
        sys.excepthook = self._excepthook
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self.restore_signals()

    def _at_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._on_uncaught(error)
        if isinstance(error, ExplainedError):
            print(error.message, file=sys.stderr)
        else:
            self._excepthook(kind, error, traceback)

    def _at_exit(self, pid: int) -> None:
        try:
            if os.getpid() == pid:
                self._on_exit()
        except SystemExit as ending:
            exit_at_once(int(ending.code or 0))


def flush_files_in(folder: Path) -> None:
    """Python would flush the files that a script leaves open only after the last upload."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, TypeError, AttributeError):
                if Path(file.name).absolute().is_relative_to(folder.absolute()):
                    file.flush()


def finish_again_at_exit(folder: Path, mirrors: Sequence[Mirror]) -> None:
    """A script may still write into `run.folder` after it has closed the run."""
    _closed[folder] = mirrors
    if mirrors:
        atexit.unregister(_finish_closed_runs)
        atexit.register(_finish_closed_runs, os.getpid())


def _finish_closed_runs(pid: int) -> None:
    try:
        for folder, mirrors in _closed.items():
            if mirrors and folder.exists() and os.getpid() == pid:
                flush_files_in(folder)
                for mirror in mirrors:
                    mirror.finish()
    except ExplainedError as error:
        print(error.message, file=sys.stderr)
        exit_at_once(ExitStatus.FAILED)
