"""What this process's main thread is doing, for the watchdog to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Activity:
    step: int = 0
    label: str = "starting"
    advances: int = 0
    waiting: bool = False
    long: bool = False
    # The first step also compiles and tunes kernels, and so is given more time.
    warming_up: bool = False


current = Activity()


def doing(label: str) -> None:
    """Name the work that begins now. Each call is a sign of progress."""
    current.label = label
    current.advances += 1


@contextmanager
def long_work(label: str) -> Iterator[None]:
    """Mark work that may rightly outlast `hang_timeout`; other ranks wait for it too."""
    outer_label, outer_long = current.label, current.long
    doing(label)
    current.long = True
    try:
        yield
    finally:
        doing(outer_label)
        current.long = outer_long


@contextmanager
def waiting_for_peers() -> Iterator[None]:
    """Mark a wait for other ranks, so that a hang is not blamed on this one."""
    outer, current.waiting = current.waiting, True
    try:
        yield
    finally:
        current.waiting = outer
        current.advances += 1
