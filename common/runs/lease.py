"""One writer per run folder, without file locks.

Each holder publishes a numbered folder, and the highest number holds the lease. Only one contender
can publish a given number, so taking over from a dead holder is free of races.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from common.distributed.signals import stop_request
from common.errors import Failure, Refusal
from common.files import building
from common.identity import JobId, ProcessId

EXPIRY_SECONDS = 60.0
_HEARTBEAT_SECONDS = 1.0
_MISSED_BEATS_SECONDS = 3.0
_LEAVING_SECONDS = 600.0
# The holder's file is renamed to tell its state, which works on a full disk.
_HELD, _LEAVING, _RELEASED = "held.json", "leaving.json", "released.json"

log = logging.getLogger("anyrank")


class Holder(BaseModel):
    process: ProcessId
    job: JobId


@dataclass(frozen=True)
class Claim:
    holder: Holder
    heartbeat: float
    leaving: bool
    folder: Path

    def is_alive(self) -> bool:
        if self.holder.process.is_alive() is False:
            return False
        # One that looks too old or too new may only come from a clock that is wrong.
        return abs(time.time() - self.heartbeat) < EXPIRY_SECONDS or shows_life(self.folder)


def current_claim(folder: Path) -> Claim | None:
    """None if the lease is free."""
    newest = folder / str(_newest(folder))
    for name in (_HELD, _LEAVING):
        # Opening the file makes NFS fetch its true modification time.
        with suppress(OSError, ValidationError), (newest / name).open("rb") as file:
            holder = Holder.model_validate_json(file.read())
            return Claim(holder, os.fstat(file.fileno()).st_mtime, name == _LEAVING, folder)
    return None


class Lease:
    def __init__(
        self,
        folder: Path,
        job: JobId,
        expiry: float = EXPIRY_SECONDS,
        replaces: ProcessId | None = None,
        once_free: Callable[[], object] = lambda: None,
    ) -> None:
        """Take the lease, waiting if its holder is leaving or may be dead."""
        self.folder = folder
        holder = Holder(process=ProcessId.of(os.getpid()), job=job)
        while True:
            self.number = _newest(folder) + 1
            _wait_until_free(folder, job, expiry, replaces)
            once_free()
            with suppress(FileExistsError), building(folder / str(self.number)) as claim:
                (claim / _HELD).write_text(holder.model_dump_json())
            self._file = folder / str(self.number) / _HELD
            claim_now = current_claim(folder)
            if self.is_held() and claim_now and claim_now.holder == holder:
                break
        for number in _numbers(folder):
            if number < self.number:
                shutil.rmtree(folder / str(number), ignore_errors=True)
        self._released = threading.Event()
        self._renaming = threading.Lock()
        threading.Thread(target=self._keep_alive, name="lease", daemon=True).start()

    def is_held(self) -> bool:
        return _newest(self.folder) == self.number

    def check(self) -> None:
        if not self.is_held():
            raise Failure(
                f"Another attempt has taken over {self.folder.parent}, or it was deleted.",
                "This attempt ends without writing there. See `anyrank status`.",
            )

    def announce_leaving(self) -> None:
        """Have a successor wait for this attempt's last save instead of being refused."""
        self._rename(_LEAVING)

    def release(self) -> None:
        self._rename(_RELEASED)
        self._released.set()

    def _rename(self, name: str) -> None:
        with self._renaming, suppress(OSError):
            if self._file.name != _RELEASED:
                self._file = self._file.rename(self._file.with_name(name))

    def _keep_alive(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            if stop_request.reason:
                self.announce_leaving()
            with suppress(OSError):
                os.utime(self._file)


def _wait_until_free(folder: Path, job: JobId, expiry: float, replaces: ProcessId | None) -> None:
    first, began, told = current_claim(folder), time.monotonic(), False
    last_beat, last_change = first and first.heartbeat, began
    while first and (claim := current_claim(folder)):
        holder, waited = claim.holder, time.monotonic() - began
        is_gone = holder.process == replaces or holder.process.is_alive() is False
        if is_gone or job.restarts(holder.job):
            return
        # By this node's own clock where possible. Another's may be wrong in either direction.
        still_for = time.monotonic() - last_change if claim.heartbeat == last_beat else 0
        looks_old = still_for > _MISSED_BEATS_SECONDS and _age_of(claim, folder) > expiry
        if still_for > expiry or looks_old:
            return
        who = f"process {holder.process.pid} on {holder.process.host}"
        orphaned = any(agent.is_alive() is False for agent in holder.job.agents)
        leaving = (claim.leaving or orphaned) and waited < _LEAVING_SECONDS
        if claim.heartbeat != first.heartbeat and not leaving:
            raise Refusal(
                f"{folder.parent} is in use by a live run ({who}).",
                "Choose another --run-dir, or end that run with `anyrank stop`.",
            )
        if claim.heartbeat != last_beat:
            last_beat, last_change = claim.heartbeat, time.monotonic()
        if waited > _MISSED_BEATS_SECONDS and not told:
            log.info("Waiting for %s to leave, or for its lease to expire (%g s).", who, expiry)
            told = True
        stop_request.raise_if_requested()
        time.sleep(0.1)


def shows_life(folder: Path) -> bool:
    """Whether the holder's heart beats, or it lets go, within a few seconds."""
    first, deadline = current_claim(folder), time.monotonic() + _MISSED_BEATS_SECONDS
    while current_claim(folder) == first and time.monotonic() < deadline:
        time.sleep(0.1)
    return current_claim(folder) != first


def _age_of(claim: Claim, folder: Path) -> float:
    """By the clock that stamps the heartbeat, which need not agree with this node's."""
    with suppress(OSError):
        (probe := folder / "clock").touch()
        return probe.stat().st_mtime - claim.heartbeat
    return 0


def _numbers(folder: Path) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _newest(folder: Path) -> int:
    return max(_numbers(folder), default=0)
