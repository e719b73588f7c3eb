"""One writer per run, without file locks."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from common.distributed.signals import stop_request
from common.errors import Failure, Refusal
from common.identity import JobId, ProcessId
from common.runs.claims import EXPIRY_SECONDS, Claim, Claims, FolderClaims, Holder, State

_LEAVING_SECONDS = 600.0

log = logging.getLogger("anyrank")


class Lease:
    def __init__(
        self,
        folder: Path | Claims,
        job: JobId,
        expiry: float = EXPIRY_SECONDS,
        replaces: ProcessId | None = None,
        once_free: Callable[[], object] = lambda: None,
    ) -> None:
        """Take the lease, waiting if its holder is leaving or may be dead."""
        self.claims = claims = FolderClaims(folder) if isinstance(folder, Path) else folder
        self._holder = holder = Holder(process=ProcessId.of(os.getpid()), job=job)
        while True:
            self.number = claims.newest() + 1
            _wait_until_free(claims, job, expiry, replaces)
            once_free()
            with suppress(FileExistsError):
                claims.publish(self.number, holder)
            claim_now = claims.current()
            if self.is_held() and claim_now and claim_now.holder == holder:
                break
        for number in claims.numbers():
            if number < self.number:
                claims.remove(number)
        self._state: State = "held"
        self._released = threading.Event()
        self._beating = threading.Lock()
        threading.Thread(target=self._keep_alive, name="lease", daemon=True).start()

    def is_held(self) -> bool:
        return self.claims.newest() == self.number

    def check(self) -> None:
        if not self.is_held():
            raise Failure(
                f"Another attempt has taken over {self.claims.name}, or it was deleted.",
                "This attempt ends without writing there. See `anyrank status`.",
            )

    def announce_leaving(self) -> None:
        """Have a successor wait for this attempt's last save instead of being refused."""
        self._beat("leaving")

    def release(self) -> None:
        self._beat("released")
        self._released.set()

    def _beat(self, state: State | None) -> None:
        with self._beating, suppress(OSError):
            if self._state != "released":
                self._state = state or self._state
                self.claims.beat(self.number, self._holder, self._state)

    def _keep_alive(self) -> None:
        while not self._released.wait(self.claims.beat_seconds):
            self._beat("leaving" if stop_request.reason else None)


def succeed_to(
    claims: Claims,
    job: JobId,
    peers: list[ProcessId],
    maybe_alive: list[ProcessId],
    once_free: Callable[[], object] = lambda: None,
) -> Lease | None:
    """The lease of one of this attempt's ranks, unless that still shows life."""
    claim = claims.current()
    if not claim or (holder := claim.holder.process) not in peers:
        return None
    if holder in maybe_alive and claims.show_life():
        return None
    lease = Lease(claims, job, replaces=holder, once_free=once_free)
    lease.announce_leaving()
    return lease


def _wait_until_free(claims: Claims, job: JobId, expiry: float, replaces: ProcessId | None) -> None:
    first, began, told = claims.current(), time.monotonic(), False
    last_beat, last_change = first and first.heartbeat, began
    while first and (claim := claims.current()):
        holder, waited = claim.holder, time.monotonic() - began
        is_gone = holder.process == replaces or holder.process.is_alive() is False
        if is_gone or job.restarts(holder.job):
            return
        # By this node's own clock where possible. Another's may be wrong in either direction.
        still_for = time.monotonic() - last_change if claim.heartbeat == last_beat else 0
        looks_old = still_for > claims.missed_beats_seconds and _age_of(claim) > expiry
        if still_for > expiry or looks_old:
            return
        who = f"process {holder.process.pid} on {holder.process.host}"
        orphaned = any(agent.is_alive() is False for agent in holder.job.agents)
        leaving = (claim.leaving or orphaned) and waited < _LEAVING_SECONDS
        if claim.heartbeat != first.heartbeat and not leaving:
            raise Refusal(
                f"{claims.name} is in use by a live run ({who}).",
                "Choose another --run-dir, or end that run with `anyrank stop`.",
            )
        if claim.heartbeat != last_beat:
            last_beat, last_change = claim.heartbeat, time.monotonic()
        if waited > claims.missed_beats_seconds and not told:
            log.info("Waiting for %s to leave, or for its lease to expire (%g s).", who, expiry)
            told = True
        stop_request.raise_if_requested()
        time.sleep(claims.beat_seconds / 10)


def _age_of(claim: Claim) -> float:
    with suppress(OSError):
        return claim.claims.now() - claim.heartbeat
    return 0
