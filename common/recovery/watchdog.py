"""Noticing that this rank is stuck, or that those it waits for are."""

import os
import threading
import time
from contextlib import suppress

import psutil

from common.distributed import activity
from common.distributed.signals import stop_request
from common.errors import ExitStatus
from common.recovery import diagnosis
from common.recovery.rank_status import RankStatus
from common.recovery.takeover import Takeover

_TICK = 0.5
_WARM_UP_FACTOR = 5
# Spinning looks like computing, so in training it counts as progress only this much longer.
_BUSY_FACTOR = 12
# Launchers kill 30 s after TERM.
_SECONDS_AFTER_SIGNAL = 20.0
# A takeover waits for silent ranks and their lease, which must not count as a second hang.
_REGROUPING_SECONDS = 20.0
_LAST_RITES_SECONDS = 900.0


class Watchdog:
    """Ticks are counted, not seconds, so that suspending the whole job is no hang."""

    def __init__(self, takeover: Takeover, timeout: float) -> None:
        self.takeover = takeover
        self.timeout = timeout
        self._closed = threading.Event()
        # Since the main thread last said what it does, and since any sign that all is well.
        self._quiet = self._idle = 0.0
        self._effort: tuple[float, int] | None = None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        # A daemon thread that frees the run's tensors while Python exits would abort the process.
        self._thread.join(_TICK)

    def _watch(self) -> None:
        advances, interval = -1, _TICK * max(1, int(min(self.timeout / 4, 5) / _TICK))
        while not self._closed.wait(_TICK):
            now = activity.current
            if now.advances != advances or (now.long and not now.watched and not now.waiting):
                advances, self._quiet, self._idle, self._effort = now.advances, 0.0, 0.0, None
                now.is_idle = False
                continue
            self._quiet, self._idle = self._quiet + _TICK, self._idle + _TICK
            if self._quiet % interval == 0:
                self._look_for_signs(now, interval)
            if now.advances == advances and not self._closed.is_set():
                self._act_if_overdue(now)

    def _look_for_signs(self, now: activity.Activity, interval: float) -> None:
        now.is_idle = not (now.watched and not now.waiting and self._is_working(interval))
        excused = (now.waiting or now.watched) and now.is_idle and self._idle >= self.timeout / 2
        if not now.is_idle or (excused and self._another_is_at_work(now.waiting)):
            self._idle = 0.0

    def _act_if_overdue(self, now: activity.Activity) -> None:
        if now.waiting:
            if self._idle >= self.timeout + _REGROUPING_SECONDS * self.takeover.has_begun:
                self.takeover.gave_up_after, self._idle = self.timeout, 0.0
                self.takeover.raise_alarm()
            return
        limit = self.timeout * (_WARM_UP_FACTOR if now.warming_up else 1)
        if now.watched and stop_request.is_signalled:
            limit = min(limit, _SECONDS_AFTER_SIGNAL)
        if self._idle >= limit:
            self._end(limit)
        elif now.step and self._quiet >= _BUSY_FACTOR * self.timeout:
            self._end(_BUSY_FACTOR * self.timeout)

    def _end(self, seconds: float) -> None:
        # Saving may itself wait for the GPU or the disk that this rank is stuck on.
        threading.Timer(_LAST_RITES_SECONDS, os._exit, [ExitStatus.FAILED]).start()
        try:
            self.takeover.report(diagnosis.explain_stuck(self.takeover.name, seconds))
        finally:
            os._exit(ExitStatus.FAILED)

    def _is_working(self, seconds: float) -> bool:
        """Whether this process and its children compute or write, as a deadlock would not."""
        computing, written = 0.0, 0
        for process in (own := psutil.Process(), *own.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):
                computing += sum(process.cpu_times()[:4])
                written += process.io_counters().write_chars
        computing -= time.thread_time()
        before, self._effort = self._effort, (computing, written)
        return before is not None and (
            computing - before[0] > 0.05 * seconds or written - before[1] > 10_000 * seconds
        )

    def _another_is_at_work(self, even_if_idle: bool) -> bool:
        """An idle one will end itself if it is stuck."""
        peer_server, own = self.takeover.peer_server, self.takeover.rank
        others = [rank for rank in self.takeover.decision.ranks if rank != own]
        # Most often it is the first, and then a large job need not ask all.
        for ranks in (others[:1], others[1:]):
            if peer_server:
                for note in peer_server.ask(ranks).values():
                    if isinstance(note, RankStatus) and (
                        not note.waiting if even_if_idle else note.progressing
                    ):
                        return True
        return False
