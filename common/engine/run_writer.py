"""An attempt's hold on its run folder. Rank 0 has the lease, and does nearly all the writing."""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any

import torch

from common.credentials import without_credentials
from common.distributed.activity import SAVING, long_work
from common.distributed.world import World
from common.engine import resume_checks
from common.engine.session import Session
from common.errors import Interrupted, Refusal
from common.files import remove_partials, write_atomically
from common.identity import ProcessId
from common.runs import frozen
from common.runs.checkpoints import Checkpoint
from common.runs.claims import FolderClaims
from common.runs.folder import RunFolder, Status
from common.runs.lease import Lease, succeed_to
from common.runs.lines import JsonLines
from common.runs.remote.mirror import Mirror
from common.settings.documents import dump_document
from common.settings.run import OPEN_LENGTH

log = logging.getLogger("anyrank")


class RunWriter:
    def __init__(self, folder: RunFolder, world: World, mirrors: Sequence[Mirror] = ()) -> None:
        self.folder = folder
        self.world = world
        self.mirrors = mirrors
        # What continues this attempt, in advice.
        self.same_command = "The same command"
        self._processes = [member.process for member in world.members]
        self._job = world.job
        self.status = Status()
        # Of the status, what every rank knows. A successor may have read an older one.
        self._known_to_all: dict[str, Any] = {}
        self._lease: Lease | None = None
        self._leads = world.is_main
        self._created = False
        self.was_left_here = False
        # A start that will take no step changes no record.
        self.is_idle = False
        self._first_step = 0
        self._started = time.time()
        self._writing = threading.Lock()

    def take(self) -> bool:
        """Returns whether the launcher, not the user, began this attempt after an earlier one."""
        world, self._created = self.world, not self.folder.path.exists()
        world.on_main(self._take_lease)
        for mirror in self.mirrors:
            mirror.take(self._take_lease)
        restarted = world.on_main(self._open)
        if self._lease and not world.is_main:
            self.folder.stop_file.unlink(missing_ok=True)
        return restarted

    def fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        for mirror in self.mirrors:
            checkpoint = mirror.fetch(checkpoint)
        return checkpoint

    @property
    def has_found_a_culprit(self) -> bool:
        return any(check.is_pending for check in self._known_to_all.get("doubts", ()))

    @property
    def holds_lease(self) -> bool:
        return bool(self._lease and self._lease.is_held())

    def succeed(self, maybe_alive: list[ProcessId]) -> bool:
        """Become the writer in place of a rank that is lost. False if another is or was it."""
        if self._leads:
            return self.holds_lease
        folder, claims = self.folder, FolderClaims(self.folder.lease)
        with suppress(OSError, Refusal, Interrupted):
            self._lease = self._lease or succeed_to(
                claims, self._job, self._processes, maybe_alive, self._tidy
            )
            if self._lease:
                self._leads, self.status = True, folder.read_status() or Status()
                for lines in folder.by_step:
                    lines.catch_up()
                for mirror in self.mirrors:
                    mirror.succeed(self._processes, maybe_alive)
        return self.holds_lease

    def begin(self, session: Session) -> None:
        """Call this on every rank. Unless it refuses, the folder then describes this attempt."""
        self._first_step = session.progress.step
        self.is_idle = self.world.on_main(lambda: self._begin(session))
        for mirror in self.mirrors:
            mirror.begin(
                None if self.is_idle else self._first_step, session.settings.keep_checkpoints
            )

    def record_settings(self, session: Session) -> None:
        """Once a step has used them."""
        if self._lease:
            with suppress(OSError):
                settings = session.program.settings.model_dump(mode="json")
                write_atomically(self.folder.config, dump_document(without_credentials(settings)))

    def check(self) -> None:
        if self._lease:
            self._lease.check()
        for mirror in self.mirrors:
            mirror.check()

    def add_line(self, lines: JsonLines, record: dict[str, Any]) -> None:
        """Call this on every rank."""
        if self.is_idle:
            return
        if self.world.is_main or (self._lease and record["step"] > self._first_step):
            self.check()
            lines.append(record)
        else:
            lines.remember(record)

    def update_status(self, **changes: Any) -> None:
        with self._writing:
            if self._lease and not self.is_idle:
                self.check()
                self.status = self.status.model_copy(update=self._known_to_all | changes)
                self.folder.write_status(self.status)

    def update_status_on_all(self, **changes: Any) -> None:
        """Call this on every rank, for what must not be lost with rank 0."""
        self._known_to_all |= changes
        self.update_status()

    def flush(self) -> None:
        """Waits until the mirrors have all that has been saved."""
        with long_work(SAVING):
            for mirror in self.mirrors:
                mirror.flush()

    def release(self) -> None:
        with long_work(SAVING):
            for mirror in self.mirrors:
                mirror.release()
        if self._lease:
            self._lease.release()

    def withdraw(self) -> None:
        """After a refusal, leave no trace of a run that never was."""
        self.release()
        if self._created and self._lease and not self.folder.attempts.path.exists():
            shutil.rmtree(self.folder.path, ignore_errors=True)

    def _take_lease(self) -> None:
        folder = self.folder
        with self._refusing_if_unwritable(), long_work("waiting for the run folder"):
            folder.lease.mkdir(parents=True, exist_ok=True)
            self._lease = Lease(folder.lease, self._job, once_free=self._tidy)
            if not self.world.is_main:
                self._make_folders()

    def _open(self) -> bool:
        folder = self.folder
        with self._refusing_if_unwritable():
            folder.require_checkpoints_not_lost()
            self._make_folders()
            self.status = folder.read_status() or Status()
            last_job = folder.last_job()
            restarted = last_job is not None and self._job.restarts(last_job)
            if not restarted:
                folder.clear_stop()
            return restarted

    def _make_folders(self) -> None:
        for needed in (self.folder.logs, self.folder.samples, self.folder.checkpoints.folder):
            needed.mkdir(exist_ok=True)

    def _begin(self, session: Session) -> bool:
        resume_checks.require_same_data(session, self.folder, self.status)
        self.was_left_here = resume_checks.was_left_here(session, self.status)
        if not (is_idle := resume_checks.has_nothing_to_do(session, self.folder, self.status)):
            with self._refusing_if_unwritable():
                ending = self._last_ending()
                self._rewind(session.progress.step)
                for warning in resume_checks.dropped_changes(self.folder, session):
                    log.warning("%s", warning)
                self._record(session, ending)
        return is_idle

    def _tidy(self) -> None:
        """Before anything is written, since an interrupted save may have filled the disk."""
        folder = self.folder
        if remove_partials(folder.checkpoints.folder, only_abandoned=False):
            level = logging.DEBUG if self.world.takeovers else logging.WARNING
            log.log(level, "A save was interrupted earlier. Finished checkpoints are unharmed.")
        for littered in (folder.path, folder.samples, folder.path / frozen.FOLDER):
            remove_partials(littered, only_abandoned=False)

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
            for lines in folder.by_step:
                with suppress(FileNotFoundError):
                    shutil.copy(lines.path, aside)
        if step == 0 and self.status.step and not aside:
            log.warning(
                "This run reached step %d, but has no checkpoint: starting again.", self.status.step
            )
        for lines in folder.by_step:
            lines.truncate(after_step=step)
        folder.attempts.truncate()

    def _last_ending(self) -> dict[str, Any] | None:
        """How the last attempt ended. One that was killed could not write that down."""
        status, logged = self.status, (line["step"] for line in self.folder.metrics.last())
        ending = status.model_dump(include={"state", "reason", "updated"})
        ending["saved_step"] = max(self.folder.checkpoints.steps(), default=0)
        return ending | {"step": max([status.step, *logged])} if status.attempt else None

    def _record(self, session: Session, last_ending: dict[str, Any] | None) -> None:
        earlier, step, program = self.status, session.progress.step, session.program
        attempt = max(len(self.folder.attempts.read()), earlier.attempt) + 1
        if step == 0 or not self.folder.config.exists():
            self.record_settings(session)
        self.folder.attempts.append(
            {
                "attempt": attempt,
                # Time, host and pid can all be equal, as in containers that start together.
                "id": secrets.token_hex(8),
                "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "step": step,
                "host": self.world.members[0].process.host,
                "pid": self.world.members[0].process.pid,
                "launcher": self.world.placement.launcher,
                "world_size": self.world.size,
                "torch": str(torch.__version__),
                "changes": without_credentials(session.changes),
                **({"arguments": program.arguments} if program.arguments else {}),
                "code": dict(program.code),
                **({"weights_from": str(session.weights_from)} if session.weights_from else {}),
                **({"data": session.probe.model_dump()} if session.probe else {}),
                "job": self.world.job.model_dump(),
                "started": round(self._started, 3),
                "previous": last_ending,
            }
        )
        killed = earlier.attempt and earlier.state == "running"
        total = session.schedule.total_steps(session.progress)
        self.status = Status(
            attempt=attempt,
            trainer=program.name,
            world_size=self.world.size,
            total_steps=total % OPEN_LENGTH,
            checked_step=earlier.checked_step and min(earlier.checked_step, step),
            doubts=[
                doubt.model_copy(update={"is_pending": False})
                for doubt in earlier.doubts
                if step > max(doubt.after, doubt.back_to)
            ],
            faulty=earlier.faulty,
            last_error=f"Attempt {earlier.attempt} was killed." if killed else earlier.last_error,
        )
        self.update_status(step=step, saved_step=step or None)

    @contextmanager
    def _refusing_if_unwritable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(
                f"Cannot write to {self.folder.path}: {error.strerror or error}.",
                "Free some space or fix the permissions, or choose another --run-dir.",
            ) from None
