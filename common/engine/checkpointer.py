"""Decides when a run saves, and checks the state first. A CheckpointWriter does the writing."""

import logging
import time
from dataclasses import replace

import torch

from common.data.streams.dataset import Stream
from common.distributed.activity import SAVING, doing, long_work
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.errors import Failure
from common.runs.checkpoint_writer import CheckpointWriter
from common.runs.manifest import Manifest
from common.state.digests import digest_of
from common.state.replicas import STATE_TREES, not_finite_in, require_equal_replicas, require_finite
from common.state.state import Captured, Tensors

_ABANDON_SECONDS = 120.0
_LEAST_INTERIM_SECONDS = 5.0
# Ranks wait for the save of a best step that is larger, rather than each holding a copy.
_MOST_COPIED_BYTES = 1 << 30

log = logging.getLogger("anyrank")


class Checkpointer:
    def __init__(self, session: Session, writer: RunWriter) -> None:
        self.session = session
        self.world = session.world
        self.folder = writer.folder
        self.settings = session.settings
        self.writer = CheckpointWriter(
            self.folder.checkpoints, self.settings.keep_checkpoints, writer.check
        )
        # Equal on all ranks. It also counts a step that was found unfit to be saved.
        self.last_step = session.progress.step
        self._is_overdue = False
        self._last_regular = self._last_of_any = time.monotonic()
        self._stall = 0.0
        at_first = replace(self.capture(), tensors=session.state.tensors())
        # What was not finite from the start is meant so: an attention mask, or a best loss so far.
        self._never_finite = not_finite_in(at_first, (*STATE_TREES, "constructed"))
        # A copy of the best step, until it is on disk. Any rank that survives can write it.
        self._best: tuple[Captured, Manifest] | None = None

    def reserve(self) -> None:
        tensors = self.capture().tensors
        if self.world.is_main:
            self.writer.reserve(tensors)

    def clocks(self) -> list[bool]:
        """This rank's votes: a regular save is due, an interim one is, the best step is on disk."""
        now, share = time.monotonic(), self.settings.save_share
        waited, cost = now - self._last_of_any, self._stall + self.writer.cost
        is_cheap = waited > _LEAST_INTERIM_SECONDS and cost < share * waited
        return [
            now - self._last_regular > 60 * self.settings.save_minutes,
            self.world.is_main and is_cheap and self.writer.is_idle,
            self.world.is_main and self._best is not None and self._is_on_disk(self._best[1].step),
        ]

    def is_due(self, clocks: list[bool], must_save: bool, wants_interim: bool = False) -> bool:
        progress, (regular, interim, is_best_saved) = self.session.progress, clocks
        if is_best_saved:
            self._best = None
        self._is_overdue |= must_save or regular or self.session.is_due(self.settings.save_every)
        # While updates are being skipped, new checkpoints would push out the healthy ones.
        is_wanted = (self._is_overdue or interim or wants_interim) and not progress.skips_in_a_row
        return (must_save or is_wanted) and self.last_step != progress.step

    def secure_best(self) -> None:
        """Call this on every rank, once the save of a new best step has begun.

        The state will move on, so rank 0's death or a full disk must not lose that one save.
        """
        step, world = self.session.progress.step, self.world
        if world.retry_on_peer_loss(lambda: world.on_main(lambda: self._is_on_disk(step))):
            self._best = None
            return
        if self._can_copy():
            captured = self.capture()
            self._best = replace(captured, tensors=_copied(captured.tensors)), self._manifest(False)
            return
        with long_work(SAVING):
            self.world.retry_on_peer_loss(self._wait_for_the_disk)

    def capture(self) -> Captured:
        self.session.state.follow(self.session.program.state())
        return self.session.state.capture()

    def require_equal(self, captured: Captured | None = None) -> None:
        require_equal_replicas(self.session.state, self.world, captured)

    def finish(self) -> None:
        """On every rank, at the end. Rank 0 may have become so only after the last save."""

        def insist() -> None:
            self._insist_on_this_step()
            self._insist_on_the_best()
            self.writer.finish(0)

        self._catch_up()
        self.world.on_main(insist)

    def wait_for_this_step(self) -> bool:
        """On every rank. Returns whether its save has succeeded."""

        def wait() -> bool:
            self._catch_up()
            self.world.on_main(self.writer.wait)
            return self.world.on_main(lambda: self._is_on_disk(self.session.progress.step))

        with long_work(SAVING):
            return self.world.retry_on_peer_loss(wait)

    def abandon(self) -> None:
        self.writer.abandon(_ABANDON_SECONDS)

    def salvage(self, saves_this_step: bool) -> None:
        """After a failure, on the one rank that is left to act."""
        self.abandon()
        if not self.writer.is_idle:
            return
        self._insist_on_the_best()
        if saves_this_step:
            captured = self.capture()
            require_finite(captured, self._never_finite)
            self._start(captured, interim=False)
            self.writer.insist(self.settings.disk_patience)

    def save(self) -> None:
        began, interim = time.monotonic(), not self._is_overdue
        doing("comparing the ranks' state")
        captured = self.capture()
        try:
            self.world.retry_on_peer_loss(lambda: self._check(captured))
        except Failure:
            self.last_step = self.session.progress.step
            raise
        self.last_step = self.session.progress.step
        self._start(captured, interim)
        self._last_of_any = time.monotonic()
        self._stall = self._last_of_any - began
        if not interim:
            self._last_regular, self._is_overdue = self._last_of_any, False

    def _catch_up(self) -> None:
        """On every rank, before rank 0 waits for the disk."""

    def _check(self, captured: Captured) -> None:
        self.require_equal(captured)
        self._require_finite(captured)
        if isinstance(data := self.session.program.data, Stream) and self.session.progress.stream:
            data.warn_unless_same_on(self.world, self.session.progress.stream)

    def _require_finite(self, captured: Captured) -> None:
        self.world.on_main(lambda: require_finite(captured, self._never_finite))

    def _start(self, captured: Captured, interim: bool) -> None:
        if self.world.is_main:
            manifest = self._manifest(interim)
            with long_work(SAVING):
                self._start_the_best_if_missing()
                self.writer.start(captured.tensors, manifest, captured.records, captured.frozen)

    def _can_copy(self) -> bool:
        tensors = self.session.state.tensors()
        return (
            sum(t.nbytes for part in tensors.values() for t in part.values()) <= _MOST_COPIED_BYTES
        )

    def _is_on_disk(self, step: int) -> bool:
        return self.folder.checkpoints.path(step).exists()

    def _wait_for_the_disk(self) -> None:
        def insist() -> None:
            try:
                self._insist_on_this_step()
            except Failure as failure:
                self.writer.may_publish()
                log.warning("The best step so far is lost. %s", failure.cause)

        self._catch_up()
        self.world.on_main(insist)

    def _insist_on_this_step(self) -> None:
        self.writer.wait()
        step = self.session.progress.step
        if step not in (0, self.writer.started_step) and not self._is_on_disk(step):
            self._start(self.capture(), interim=False)
        self.writer.insist(self.settings.disk_patience)

    def _insist_on_the_best(self) -> None:
        if self._start_the_best_if_missing():
            self.writer.insist(self.settings.disk_patience)

    def _start_the_best_if_missing(self) -> bool:
        if not self._best:
            return False
        self.writer.wait()
        captured, manifest = self._best
        if self._is_on_disk(manifest.step) or not _is_still_frozen(captured):
            return False
        self.folder.scores.flush()
        self.writer.start(captured.tensors, manifest, captured.records, captured.frozen)
        return True

    def _manifest(self, interim: bool) -> Manifest:
        # Pruning spares the best checkpoint only if its score has reached the disk.
        if self.world.is_main:
            self.folder.scores.flush()
        return self.session.manifest().model_copy(update={"interim": interim})


def _copied(tensors: Tensors) -> Tensors:
    return {
        part: {
            key: torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t.detach())
            for key, t in of.items()
        }
        for part, of in tensors.items()
    }


def _is_still_frozen(captured: Captured) -> bool:
    """Frozen weights are not copied, and training may since have thawed them."""
    return all(
        digest_of(tensor) == captured.records[part]["frozen"][key]
        for part, tensors in captured.frozen.items()
        for key, tensor in tensors.items()
    )
