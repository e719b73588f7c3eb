"""What this process's main thread is doing, for the watchdog to read."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

SAVING = "saving"


@dataclass
class Activity:
    step: int = 0
    label: str = "starting"
    advances: int = 0
    waiting: bool = False
    # The seconds that it has waited for other ranks so far.
    waited: float = 0.0
    long: bool = False
    # Long work that must show signs of life, and whether the watchdog has seen none lately.
    watched: bool = False
    is_idle: bool = False
    # The first step also compiles and tunes kernels, and so is given more time.
    warming_up: bool = False
    # What the first collective that broke said.
    lost: str = ""


current = Activity()
_thread = threading.local()


def doing(label: str) -> None:
    """Name the work that begins now. Each call is a sign of progress."""
    current.label = label
    current.advances += 1


def long_work(label: str) -> AbstractContextManager[None]:
    """Mark work that may rightly outlast `hang_timeout`; other ranks wait for it too.

    It is a hang only once it has done nothing at all for many times that.
    """
    return _working(label, watched=False)


def watched_work(label: str) -> AbstractContextManager[None]:
    """Like `long_work`, but it is a hang if it does nothing for `hang_timeout`."""
    return _working(label, watched=current.watched or not current.long)


@contextmanager
def _working(label: str, watched: bool) -> Iterator[None]:
    outer_label, outer = current.label, (current.long, current.watched)
    doing(label)
    current.long, current.watched = True, watched
    try:
        yield
    finally:
        doing(outer_label)
        current.long, current.watched = outer


@contextmanager
def waiting_for_peers(after: Callable[[], object] | None = None) -> Iterator[None]:
    """Mark a wait for other ranks, so that a hang is not blamed on this one.

    `after` waits for this rank's own GPU, the time of which counts as computing.
    """
    waiter = getattr(_thread, "activity", current)
    if after:
        after()
    outer, waiter.waiting = waiter.waiting, True
    began = time.perf_counter()
    try:
        yield
    finally:
        waiter.waiting = outer
        waiter.waited += 0 if outer else time.perf_counter() - began
        current.advances += 1


def keep_waits_apart() -> None:
    """For a helper thread: that it waits does not excuse a main thread that hangs."""
    _thread.activity = Activity()
