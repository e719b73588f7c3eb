"""When a run saves, and what it checks first."""

import time

from common.data.streams.dataset import Stream
from common.distributed.activity import SAVING, doing, long_work
from common.distributed.world import World
from common.errors import Failure
from common.runs.manifest import Manifest
from common.runs.saver import Saver
from common.step.replicas import not_finite_in, require_equal_replicas, require_finite
from common.step.state import Captured
from common.training.run_writer import RunWriter
from common.training.session import Session

_LEAST_INTERIM_SECONDS = 5.0


class Saving:
    def __init__(self, session: Session, world: World, writer: RunWriter) -> None:
        self.session = session
        self.world = world
        self.folder = writer.folder
        self.settings = session.engine
        self.saver = Saver(self.folder.checkpoints, self.settings.keep_checkpoints, writer.check)
        # Equal on all ranks. It also counts a step that was found unfit to be saved.
        self.last_step = session.progress.step
        self._is_overdue = False
        self._last_regular = self._last_of_any = time.monotonic()
        self._stall = 0.0
        # An attention mask, say.
        self._never_finite = not_finite_in(session.state.tensors())

    def reserve(self) -> None:
        tensors = self.capture().tensors
        if self.world.is_main:
            self.saver.reserve(tensors)

    def clocks(self) -> list[bool]:
        """Whether this rank finds a regular save due, and an interim one."""
        now, share = time.monotonic(), self.settings.save_share
        waited, cost = now - self._last_of_any, self._stall + self.saver.cost
        is_cheap = waited > _LEAST_INTERIM_SECONDS and cost < share * waited
        return [
            now - self._last_regular > 60 * self.settings.save_minutes,
            self.world.is_main and is_cheap and self.saver.is_idle,
        ]

    def is_due(self, clocks: list[bool], must_save: bool) -> bool:
        progress, (regular, interim) = self.session.progress, clocks
        self._is_overdue |= (
            must_save or regular or self.session.schedule.is_due(self.settings.save_every, progress)
        )
        # While updates are being skipped, new checkpoints would push out the healthy ones.
        is_wanted = (self._is_overdue or interim) and not progress.skips_in_a_row
        return (must_save or is_wanted) and self.last_step != progress.step

    def capture(self) -> Captured:
        return self.session.state.capture()

    def require_equal(self, captured: Captured | None = None) -> None:
        require_equal_replicas(self.session.state, self.world, captured)

    def finish_together(self) -> None:
        """On every rank, before `finish`."""

    def finish(self) -> None:
        """On rank 0, which may have become so only after the last save."""
        self.saver.wait()
        step = self.session.progress.step
        if step not in (0, self.saver.started_step, *self.folder.checkpoints.steps()):
            self._start(self.capture(), interim=False)
        self.saver.finish(self.settings.disk_patience)

    def salvage(self) -> None:
        """After a failure, on the one rank that is left to act."""
        captured = self.session.state.capture()
        require_finite(captured.tensors, self._never_finite)
        self._start(captured, interim=False)
        self.saver.finish(self.settings.disk_patience)

    def save(self) -> None:
        began, interim = time.monotonic(), not self._is_overdue
        doing("comparing the ranks' state")
        captured = self.capture()
        try:
            self.world.repeating(lambda: self._check(captured))
        except Failure:
            self.last_step = self.session.progress.step
            raise
        self.last_step = self.session.progress.step
        self._start(captured, interim)
        self._last_of_any = time.monotonic()
        self._stall = self._last_of_any - began
        if not interim:
            self._last_regular, self._is_overdue = self._last_of_any, False

    def _check(self, captured: Captured) -> None:
        self.require_equal(captured)
        self._require_finite(captured)
        if isinstance(data := self.session.trainer.data, Stream) and self.session.progress.stream:
            data.warn_unless_same_on(self.world, self.session.progress.stream)

    def _require_finite(self, captured: Captured) -> None:
        self.world.on_main(lambda: require_finite(captured.tensors, self._never_finite))

    def _start(self, captured: Captured, interim: bool) -> None:
        if self.world.is_main:
            manifest = self._manifest(interim)
            with long_work(SAVING):
                self.saver.start(captured.tensors, manifest, captured.records, captured.frozen)

    def _manifest(self, interim: bool) -> Manifest:
        # Pruning spares the best checkpoint only if its score has reached the disk.
        if self.world.is_main:
            self.folder.scores.flush()
        return self.session.manifest().model_copy(update={"interim": interim})
