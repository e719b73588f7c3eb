"""Experiment trackers, chosen by import path. They run on rank 0, and cannot end a run."""

import logging
import pkgutil
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.distributed.activity import long_work
from common.distributed.signals import STOP_SIGNALS
from common.errors import Refusal
from common.settings.run import RunSettings

log = logging.getLogger("anyrank")


@dataclass(frozen=True)
class TrackedRun:
    """`id` is the same in every attempt. This one continues from `step`.

    A killed attempt may already have sent later steps, which now come again.
    """

    id: str
    trainer: str
    folder: Path
    settings: dict[str, Any]
    step: int


class Tracker:
    """Made at the start of each attempt. Override what you need."""

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    def add_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """One line of metrics.jsonl, with any scores."""

    def add_preview(self, step: int, path: Path) -> None:
        """A file that was just written to samples/."""

    def close(self) -> None:
        """The attempt has finished or stopped. After a failure or a kill this is not called."""


def tracker_classes(settings: RunSettings) -> list[type[Tracker]]:
    own = ["common.monitoring.tensorboard:TensorBoardTracker"] if settings.tensorboard else []
    return [_imported(path) for path in (*own, *settings.trackers)]


def _imported(path: str) -> type[Tracker]:
    remedy = "Write it as module:Class, for a subclass of anyrank.Tracker that Python can import."
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise Refusal(f"Cannot import the tracker {path}: {error}.", remedy) from None
    if not (isinstance(found, type) and issubclass(found, Tracker)):
        raise Refusal(f"{path} is not a tracker.", remedy)
    return found


class Trackers:
    def __init__(self, classes: list[type[Tracker]], run: TrackedRun) -> None:
        self._trackers: list[Tracker] = []
        self._warned: set[type] = set()
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        for kind in classes:
            with self._guarded(kind, "could not start, so this attempt goes on without it"):
                self._trackers.append(kind(run))
        # ClearML, for one, takes these over, and a time warning would then kill the run unsaved.
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)

    def tell(self, method: str, *arguments: object) -> None:
        for tracker in self._trackers:
            with self._guarded(type(tracker), f"failed in {method}, but training goes on"):
                getattr(tracker, method)(*arguments)

    @contextmanager
    def _guarded(self, kind: type, consequence: str) -> Iterator[None]:
        try:
            with long_work(f"waiting for the tracker {kind.__name__}"):
                yield
        except Exception as error:
            log.debug("The tracker's error:", exc_info=error)
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("The tracker %s %s: %r", kind.__name__, consequence, error)
