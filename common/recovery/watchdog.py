"""Noticing that this rank is stuck, or that those it waits for are. Every wait ends here."""

import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import psutil

from common.distributed import activity, cards
from common.distributed.signals import stop_request
from common.errors import ExitStatus
from common.recovery import diagnosis
from common.recovery.rank_status import RankStatus
from common.recovery.takeover import Takeover

_TICK = 0.5
_WARM_UP_FACTOR = 5
# Launchers kill 30 s after TERM.
_SECONDS_AFTER_SIGNAL = 20.0
# A takeover waits for silent ranks and their lease, which must not count as a second hang.
_REGROUPING_SECONDS = 20.0
_LAST_RITES_SECONDS = 900.0


class Watchdog:
    """Ticks are counted, not seconds, so that suspending the whole job is no hang."""

    def __init__(self, takeover: Takeover) -> None:
        self.takeover = takeover
        self.limits = takeover.limits
        self._closed = threading.Event()
        self._restart()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        # A daemon thread that frees the run's tensors while Python exits would abort the process.
        self._thread.join(_TICK)

    def _restart(self) -> None:
        # Seconds since the main thread said what it does, since any sign that all is well, since
        # this process computed or moved bytes, and since the alarm.
        self._quiet = self._idle = self._dormant = self._alarmed = 0.0
        self._effort: tuple[float, int] | None = None
        self._card: Future[None] | None = None

    def _watch(self) -> None:
        advances, interval = -1, _TICK * max(1, int(min(self.limits.hang / 4, 5) / _TICK))
        while not self._closed.wait(_TICK):
            now = activity.current
            if now.advances != advances:
                advances, now.is_idle = now.advances, False
                self._restart()
                continue
            self._quiet, self._idle = self._quiet + _TICK, self._idle + _TICK
            self._alarmed = (self._alarmed + _TICK) * self.takeover.is_alarmed
            if self._quiet % interval == 0:
                self._look_for_signs(now, interval)
            if now.advances == advances and not self._closed.is_set():
                self._act_if_overdue(now)

    def _look_for_signs(self, now: activity.Activity, interval: float) -> None:
        takeover = self.takeover
        # Once it has given up, answering the roll call would pass for work.
        may_work = now.long and not (takeover.gave_up_after and takeover.is_alarmed)
        works = (may_work or takeover.is_answering) and self._is_working(interval)
        self._dormant = 0 if works else self._dormant + interval
        is_alive = now.long and not now.waiting and (works or not now.watched)
        now.is_idle = not (is_alive and self._card_answers())
        excused = (now.waiting or now.long) and now.is_idle and self._idle >= self.limits.hang / 2
        if not now.is_idle or (excused and self._another_is_at_work(now.waiting)):
            self._idle = 0.0

    def _act_if_overdue(self, now: activity.Activity) -> None:
        takeover, limits = self.takeover, self.limits
        if takeover.is_answering:
            if self._dormant >= limits.longest + _LAST_RITES_SECONDS:
                os._exit(ExitStatus.FAILED)
        elif not now.waiting:
            seconds = self._limit_passed(now)
            # Any call to CUDA may be waiting for a peer's part of a collective. An abort tells.
            if seconds and takeover.world.uses_nccl and self._alarmed < limits.abort:
                self._raise_alarm(seconds)
            elif seconds:
                self._end(seconds)
        elif self._alarmed >= limits.abort:
            self._end(limits.abort)
        elif self._idle >= limits.hang + _REGROUPING_SECONDS * takeover.has_begun:
            self._raise_alarm(limits.hang)

    def _limit_passed(self, now: activity.Activity) -> float | None:
        limit = self.limits.hang * (_WARM_UP_FACTOR if now.warming_up else 1)
        if now.watched and stop_request.is_signalled:
            limit = min(limit, _SECONDS_AFTER_SIGNAL)
        if self._idle >= limit:
            return limit
        # Spinning looks like computing, so in training it counts as progress only so long.
        spent = self._quiet * bool(now.step) if now.watched else self._dormant
        return self.limits.longest if now.long and spent >= self.limits.longest else None

    def _raise_alarm(self, waited: float) -> None:
        if not self.takeover.is_alarmed:
            self.takeover.gave_up_after = waited
            self.takeover.raise_alarm()

    def _end(self, seconds: float) -> None:
        # Saving may itself wait for the disk that this rank is stuck on.
        threading.Timer(_LAST_RITES_SECONDS, os._exit, [ExitStatus.FAILED]).start()
        try:
            self.takeover.report(diagnosis.explain_stuck(self.takeover.name, seconds))
        finally:
            os._exit(ExitStatus.FAILED)

    def _card_answers(self) -> bool:
        """A wait for a card spins, and so looks like work. Asking is rare: it spoils a capture."""
        device = self.takeover.world.device
        if device.type != "cuda" or self._quiet < self.limits.hang / 2:
            return True
        has_answered = not self._card or self._card.done()
        if has_answered:
            self._card = cards.finishing(device)
        return has_answered

    def _is_working(self, seconds: float) -> bool:
        """Whether this process and its children compute, read or write, as a deadlock would not."""
        own = psutil.Process()
        efforts = [start := _effort_of(own), *map(_effort_of, own.children(recursive=True))]
        computing, moved = (
            sum(e[0] for e in efforts) - time.thread_time(),
            sum(e[1] for e in efforts),
        )
        # Looking has read files too.
        before, self._effort = self._effort, (computing, moved + _effort_of(own)[1] - start[1])
        return before is not None and (
            computing - before[0] > 0.05 * seconds or moved - before[1] > 10_000 * seconds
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


def _effort_of(process: psutil.Process) -> tuple[float, int]:
    computing, moved = 0.0, 0
    with suppress(psutil.Error, AttributeError):
        computing = sum(process.cpu_times()[:4])
        moved = (counts := process.io_counters()).read_chars + counts.write_chars
    return computing, moved
