"""An attempt's hold on its run folder. Rank 0 has the lease, and does nearly all the writing."""

import logging
import shutil
import threading
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import torch

from common.distributed.activity import long_work
from common.distributed.world import World
from common.errors import Refusal
from common.files import becomes_visible, remove_partials, write_atomically
from common.runs import frozen
from common.runs.folder import RunFolder, Status
from common.runs.lease import Lease, current_claim
from common.settings.documents import dump_document
from common.training.session import Session

# How long NFS may go on denying that a new folder exists.
_VISIBILITY_SECONDS = 60.0
LEFT_THE_LOOP = "the script left its loop"

log = logging.getLogger("anyrank")


class RunWriter:
    def __init__(self, folder: RunFolder, world: World) -> None:
        self.folder = folder
        self.world = world
        self.board = folder.boards / world.token
        self.status = Status()
        self._lease: Lease | None = None
        self._created = False
        # Whether a break has finished the run at this step, with this length.
        self.was_left_here = False
        self._silent = False
        self._writing = threading.Lock()

    def take(self, timeout: float) -> bool:
        """Returns whether the launcher, not the user, began this attempt after an earlier one."""
        restarted = self.world.on_main(self._take_lease)
        self.world.together(lambda: self._require_shared(min(timeout, _VISIBILITY_SECONDS)))
        return restarted

    def begin(self, session: Session) -> None:
        """Nothing can be refused any more: make the folder describe this attempt."""
        try:
            self._rewind(session.progress.step)
            self._record(session)
        except OSError as error:
            raise self._unwritable(error) from None

    def check(self) -> None:
        if self._lease:
            self._lease.check()

    def update_status(self, **changes: Any) -> None:
        with self._writing:
            if self._lease and not self._silent:
                self._lease.check()
                self.status = self.status.model_copy(update=changes)
                self.folder.write_status(self.status)

    def fall_silent(self) -> None:
        with self._writing:
            self._silent = True
        if self._lease:
            self._lease.announce_leaving()

    def record_failure(self, reason: str, step: int) -> None:
        """From any rank, since rank 0 may be the one that died."""
        claim, status = current_claim(self.folder.lease), self.folder.read_status()
        if status and claim and claim.holder.process == self.world.members[0].process:
            saved = self.folder.checkpoints.steps()
            status.state, status.step, status.saved_step = "failed", step, max(saved, default=None)
            status.reason = status.last_error = reason
            self.folder.write_status(status)

    def release(self, *, tidy: bool) -> None:
        if tidy and self.world.is_main:
            shutil.rmtree(self.board, ignore_errors=True)
        if self._lease:
            self._lease.release()

    def withdraw(self) -> None:
        """After a refusal, leave no trace of a run that never was."""
        if self._created and self._lease and not self.folder.attempts.path.exists():
            shutil.rmtree(self.folder.path, ignore_errors=True)
        self.release(tidy=True)

    def _take_lease(self) -> bool:
        try:
            self._created = not self.folder.path.exists()
            self.board.mkdir(parents=True)
            with long_work("waiting for the run folder"):
                self._lease = Lease(self.folder.lease, self.world.job)
            for board in self.folder.boards.iterdir():
                if board != self.board:
                    shutil.rmtree(board, ignore_errors=True)
            for needed in (self.folder.logs, self.folder.samples, self.folder.checkpoints.folder):
                needed.mkdir(exist_ok=True)
            self.status = self.folder.read_status() or Status()
            last_job = self.folder.last_job()
            restarted = last_job is not None and self.world.job.restarts(last_job)
            if not restarted:
                self.folder.stop_file.unlink(missing_ok=True)
            return restarted
        except OSError as error:
            raise self._unwritable(error) from None

    def _require_shared(self, timeout: float) -> None:
        with long_work("looking for the run folder"):
            if not becomes_visible(self.board, timeout):
                host = self.world.members[self.world.rank].process.host
                raise Refusal(
                    f"Rank {self.world.rank} on {host} cannot see rank 0's {self.folder.path}.",
                    "Give --run-dir a folder on a file system that all nodes share.",
                )

    def _rewind(self, step: int) -> None:
        folder = self.folder
        if remove_partials(folder.checkpoints.folder, only_abandoned=False):
            log.warning("A save was interrupted earlier. Finished checkpoints are unharmed.")
        for littered in (folder.path, folder.samples, folder.path / frozen.FOLDER):
            remove_partials(littered, only_abandoned=False)
        if aside := folder.checkpoints.set_aside_after(step):
            log.warning("Checkpoints after step %d were moved to %s.", step, aside)
            for lines in (folder.metrics, folder.scores):
                with suppress(FileNotFoundError):
                    shutil.copy(lines.path, aside)
        if step == 0 and self.status.step:
            log.warning(
                "This run reached step %d, but has no checkpoint: starting again.", self.status.step
            )
        folder.metrics.truncate(after_step=step)
        folder.scores.truncate(after_step=step)
        folder.attempts.truncate()

    def _record(self, session: Session) -> None:
        earlier, step = self.status, session.progress.step
        attempt = len(self.folder.attempts.read()) + 1
        write_atomically(
            self.folder.config, dump_document(session.settings.model_dump(mode="json"))
        )
        self.folder.attempts.append(
            {
                "attempt": attempt,
                "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "step": step,
                "host": self.world.members[0].process.host,
                "pid": self.world.members[0].process.pid,
                "launcher": self.world.placement.launcher,
                "world_size": self.world.size,
                "torch": str(torch.__version__),
                "changes": session.changes,
                "job": self.world.job.model_dump(),
            }
        )
        killed = earlier.attempt and earlier.state == "running"
        total = session.schedule.total_steps(session.progress)
        self.was_left_here = (earlier.reason, earlier.step, earlier.total_steps) == (
            LEFT_THE_LOOP,
            step,
            total,
        ) and step > 0
        self.status = Status(
            attempt=attempt,
            trainer=session.trainer.name,
            world_size=self.world.size,
            total_steps=total,
            last_error=f"Attempt {earlier.attempt} was killed." if killed else earlier.last_error,
        )
        self.update_status(step=step, saved_step=step or None)

    def _unwritable(self, error: OSError) -> Refusal:
        return Refusal(
            f"Cannot write to {self.folder.path}: {error.strerror or error}.",
            "Free some space or fix the permissions, or choose another --run-dir.",
        )
