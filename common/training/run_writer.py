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
from common.errors import Interrupted, Refusal
from common.files import becomes_visible, remove_partials, write_atomically
from common.identity import ProcessId
from common.runs import frozen
from common.runs.folder import RunFolder, Status
from common.runs.lease import Lease, current_claim, shows_life
from common.runs.lines import JsonLines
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
        # What continues this attempt, in advice.
        self.same_command = "The same command"
        self._processes = [member.process for member in world.members]
        self._job = world.job
        self.status = Status()
        self._lease: Lease | None = None
        self._created = False
        # Whether a break has finished the run at this step, with this length.
        self.was_left_here = False
        self._writing = threading.Lock()

    def take(self, timeout: float) -> bool:
        """Returns whether the launcher, not the user, began this attempt after an earlier one."""
        restarted, claim = self.world.on_main(self._take_lease)
        self.world.together(lambda: self._require_shared(claim, min(timeout, _VISIBILITY_SECONDS)))
        return restarted

    @property
    def holds_lease(self) -> bool:
        return bool(self._lease and self._lease.is_held())

    def succeed(self, maybe_alive: list[ProcessId]) -> bool:
        """Become the writer in place of a rank that is lost. False if another is or was it."""
        if self._lease:
            return self.holds_lease
        folder, claim = self.folder, current_claim(self.folder.lease)
        if not claim or (holder := claim.holder.process) not in self._processes:
            return False
        if holder in maybe_alive and shows_life(folder.lease):
            return False
        with suppress(OSError, Refusal, Interrupted):
            self._lease = Lease(folder.lease, self._job, replaces=holder, once_free=self._tidy)
            self._lease.announce_leaving()
            self.status = folder.read_status() or Status()
            folder.metrics.catch_up()
            folder.scores.catch_up()
        return self.holds_lease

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

    def add_line(self, lines: JsonLines, record: dict[str, Any]) -> None:
        """Call this on every rank."""
        if self.world.is_main:
            self.check()
            lines.append(record)
        else:
            lines.remember(record)

    def update_status(self, **changes: Any) -> None:
        with self._writing:
            if self._lease:
                self._lease.check()
                self.status = self.status.model_copy(update=changes)
                self.folder.write_status(self.status)

    def release(self) -> None:
        if self._lease:
            self._lease.release()

    def withdraw(self) -> None:
        """After a refusal, leave no trace of a run that never was."""
        if self._created and self._lease and not self.folder.attempts.path.exists():
            shutil.rmtree(self.folder.path, ignore_errors=True)
        self.release()

    def _take_lease(self) -> tuple[bool, int]:
        try:
            self._created = not self.folder.path.exists()
            self.folder.lease.mkdir(parents=True, exist_ok=True)
            with long_work("waiting for the run folder"):
                self._lease = Lease(self.folder.lease, self._job, once_free=self._tidy)
            self.folder.require_checkpoints_not_lost()
            for needed in (self.folder.logs, self.folder.samples, self.folder.checkpoints.folder):
                needed.mkdir(exist_ok=True)
            self.status = self.folder.read_status() or Status()
            last_job = self.folder.last_job()
            restarted = last_job is not None and self._job.restarts(last_job)
            if not restarted:
                self.folder.stop_file.unlink(missing_ok=True)
            return restarted, self._lease.number
        except OSError as error:
            raise self._unwritable(error) from None

    def _tidy(self) -> None:
        """Before anything is written, since an interrupted save may have filled the disk."""
        folder = self.folder
        if remove_partials(folder.checkpoints.folder, only_abandoned=False):
            level = logging.DEBUG if self.world.generation else logging.WARNING
            log.log(level, "A save was interrupted earlier. Finished checkpoints are unharmed.")
        for littered in (folder.path, folder.samples, folder.path / frozen.FOLDER):
            remove_partials(littered, only_abandoned=False)

    def _require_shared(self, number: int, timeout: float) -> None:
        with long_work("looking for the run folder"):
            is_there = becomes_visible(self.folder.lease / str(number), timeout)
            claim = current_claim(self.folder.lease)
            if not is_there or not claim or claim.holder.process != self._processes[0]:
                host = self.world.members[self.world.rank].process.host
                raise Refusal(
                    f"Rank {self.world.rank} on {host} cannot see rank 0's {self.folder.path}.",
                    "Give --run-dir a folder on a file system that all nodes share.",
                )

    def _rewind(self, step: int) -> None:
        folder = self.folder
        aside = folder.checkpoints.set_aside_after(step)
        if aside:
            log.warning("Checkpoints after step %d were moved to %s.", step, aside)
        elif (saved := self.status.saved_step or 0) > step:
            aside = folder.checkpoints.new_aside()
            log.warning(
                "The checkpoint of step %d is gone. Its metrics are kept in %s.", saved, aside
            )
        if aside:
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
        attempt = max(len(self.folder.attempts.read()), earlier.attempt) + 1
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
