"""Ends an attempt when any rank hangs or fails, and has exactly one rank say why."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TextIO

from common.distributed import activity, diagnosis
from common.distributed.board import Board, Note
from common.distributed.diagnosis import Incident, RankReport
from common.distributed.world import World
from common.errors import ExitStatus, PeerLost

_TICK = 0.5
_ROLL_CALL_SECONDS = 3.0
_WARM_UP_FACTOR = 5

Explain = Callable[[list[RankReport]], Incident]


class Responder(Protocol):
    def hush(self) -> None:
        """Called on every rank first: stop drawing progress and writing status."""

    def announce(self, incident: Incident) -> None:
        """Called on one rank only."""

    def leave(self) -> None:
        """Called on every rank last: finish what can still be saved."""


class Watchdog:
    def __init__(self, world: World, board: Board, timeout: float, responder: Responder) -> None:
        self.world = world
        self.board = board
        self.timeout = timeout
        self.responder = responder
        self._stacks: TextIO | None = None
        self._closed = threading.Event()
        self._ending = threading.Lock()
        self._beat = 0
        self._idle = 0.0
        self._earlier_notes: dict[int, Note] | None = None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def dump_stacks_to(self, log_file: TextIO) -> None:
        self._stacks = log_file
        faulthandler.register(signal.SIGUSR2, log_file)
        self._post()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._stacks:
            faulthandler.unregister(signal.SIGUSR2)

    def report(self, error: BaseException) -> None:
        """Handle an error of the main thread, which should exit afterwards."""
        self._ending.acquire()
        self._closed.set()
        if isinstance(error, PeerLost):
            self._end(lambda ranks: diagnosis.explain_lost_peer(error, ranks), waiting=True)
        else:
            self._end(lambda ranks: diagnosis.explain_error(error, ranks[self.world.rank]))

    def _watch(self) -> None:
        advances, ticks_per_note = -1, max(1, int(min(self.timeout / 4, 10) / _TICK))
        while not self._closed.wait(_TICK):
            now = activity.current
            moved = now.advances != advances or (now.long and not now.waiting)
            # Ticks are counted, not seconds, so that suspending the whole job is no hang.
            advances, self._idle = now.advances, 0.0 if moved else self._idle + _TICK
            if self._beat % ticks_per_note == 0:
                self._post()
            self._beat += 1
            if (self.board.alarm_raised or self._is_hung()) and self._ending.acquire(False):
                try:
                    self._dump_stacks()
                    self._end(lambda ranks: diagnosis.explain_hang(self.timeout, ranks))
                finally:
                    os._exit(ExitStatus.FAILED)

    def _is_hung(self) -> bool:
        now = activity.current
        if not now.waiting:
            return self._idle >= self.timeout * (_WARM_UP_FACTOR if now.warming_up else 1)
        if self._idle < self.timeout / 2:
            self._earlier_notes = None
        elif self._earlier_notes is None:
            self._earlier_notes = self._notes()
        elif self._idle >= self.timeout:
            earlier, self._earlier_notes = self._earlier_notes, self._notes()
            # A rank that is alive and not waiting will raise the alarm itself if it is stuck.
            if not any(
                (rank not in earlier or note.beat > earlier[rank].beat)
                and (not note.waiting or note.idle_seconds < self.timeout / 4)
                for rank, note in self._earlier_notes.items()
                if rank != self.world.rank
            ):
                return True
            self._idle = self.timeout / 2
        return False

    def _end(self, explain: Explain, waiting: bool = False) -> None:
        first = self.board.raise_alarm()
        self.responder.hush()
        own = self._post(answered=True, waiting=waiting)
        if first:
            ranks = self._roll_call(own)
            self.responder.announce(explain(ranks))
            self._end_frozen(ranks)
            self.board.close_alarm()
        else:
            # Leaving earlier would make launchers blame this rank and kill the one that reports.
            _wait_until(lambda: self.board.alarm_closed, 3 * _ROLL_CALL_SECONDS)
            time.sleep(0.2)
        self.responder.leave()

    def _roll_call(self, own: Note) -> list[RankReport]:
        def report_of(rank: int) -> RankReport:
            process = self.world.members[rank].process
            note = own if rank == self.world.rank else self.board.read(rank)
            return RankReport(rank, process.host, note, process.is_alive())

        def all_heard() -> bool:
            reports = map(report_of, range(self.world.size))
            return all(not report.silent or report.alive is False for report in reports)

        _wait_until(all_heard, _ROLL_CALL_SECONDS)
        return [report_of(rank) for rank in range(self.world.size)]

    def _end_frozen(self, ranks: list[RankReport]) -> None:
        """A frozen process ignores TERM, and torchrun would wait 30 s before it sends KILL."""
        # Without a board nobody can answer, so silence proves nothing.
        frozen = [r for r in ranks if r.silent and r.alive and self.board.alarm_raised]
        for numbers in ((signal.SIGUSR2, signal.SIGCONT), (signal.SIGKILL,)):
            for report in frozen:
                process = self.world.members[report.rank].process
                for number in numbers if process.is_alive() else ():
                    with suppress(OSError):
                        os.kill(process.pid, number)
            time.sleep(0.1 if frozen else 0)

    def _notes(self) -> dict[int, Note]:
        notes = {rank: self.board.read(rank) for rank in range(self.world.size)}
        return {rank: note for rank, note in notes.items() if note}

    def _post(self, answered: bool = False, waiting: bool = False) -> Note:
        now = activity.current
        note = Note(
            beat=self._beat,
            step=now.step,
            doing=now.label[:200],
            waiting=waiting or now.waiting,
            idle_seconds=self._idle,
            answered=answered,
        )
        self.board.post(self.world.rank, note)
        return note

    def _dump_stacks(self) -> None:
        if self._stacks:
            with suppress(OSError):
                print("Stacks when the attempt was ended:", file=self._stacks, flush=True)
                faulthandler.dump_traceback(self._stacks)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
