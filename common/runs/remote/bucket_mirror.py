"""A run in a bucket. Only the rank that holds its lease does anything here."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from common.distributed.activity import long_work
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Refusal
from common.identity import ProcessId
from common.runs.lease import Lease, succeed_to
from common.runs.remote import claims
from common.runs.remote.folder import RemoteFolder, checkpoint_of
from common.runs.remote.mirror import Mirror
from common.runs.remote.uploader import Uploader

log = logging.getLogger("anyrank")


class BucketMirror(Mirror):
    """`patience` is how long the bucket may be away, at the start and at the end."""

    def __init__(self, folder: RemoteFolder, world: World, patience: float) -> None:
        self.folder = folder
        self.world = world
        self.job = world.job
        self.patience = patience
        self._claims = claims.claims_in(folder.bucket, on_beat=folder.look_for_stop)
        self._lease: Lease | None = None
        self._uploader: Uploader | None = None

    def take(self, lease_own_folder: Callable[[], None]) -> None:
        self.world.on_main(self._take_patiently)

    def begin(self, step: int | None, keep: int) -> None:
        if self.world.is_main:
            self._uploader = Uploader(self.folder, lambda: self._lease)
            self._uploader.start()

    def succeed(self, peers: list[ProcessId], maybe_alive: list[ProcessId]) -> None:
        """In the background, so that the step is saved locally even while the bucket is away."""

        def take_lease() -> Lease | None:
            self._lease = self._lease or succeed_to(self._claims, self.job, peers, maybe_alive)
            if self._lease:
                self.folder.look()
                self.folder.pull_manifests()
            return self._lease

        self._uploader = Uploader(self.folder, take_lease)
        self._uploader.start()

    def check(self) -> None:
        if self._uploader and self._uploader.lost:
            raise self._uploader.lost

    def flush(self) -> None:
        if self._uploader:
            self._uploader.flush(self.patience)

    def release(self) -> None:
        if self._uploader:
            self._uploader.close()
        elif self._lease:
            self._lease.release()
            if self._lease.number == 1:
                with suppress(OSError):
                    self._claims.remove(1)

    def finish(self) -> None:
        if self._uploader:
            self._uploader.finish(self.patience)

    def _take_patiently(self) -> None:
        """The lease, and the run's state. A server that is away gets some time to come back."""
        deadline, has_warned = time.monotonic() + self.patience, False
        with self.folder.bucket.refusing("use"), long_work("waiting for the run folder"):
            while True:
                try:
                    return self._take()
                except (PermissionError, FileNotFoundError):
                    raise
                except OSError as error:
                    if time.monotonic() >= deadline:
                        raise
                    if not has_warned:
                        log.warning("Cannot reach %s: %s. Trying on.", self.folder.name, error)
                has_warned = True
                stop_request.raise_if_requested()
                time.sleep(1)

    def _take(self) -> None:
        if not self._lease:
            self._require_run_or_new()
            self._lease = Lease(self._claims, self.job)
        self.folder.catch_up(is_new=self._lease.number == 1)

    def _require_run_or_new(self) -> None:
        names = self.folder.bucket.sizes()
        is_run = any(name.startswith(claims.FOLDER) or checkpoint_of(name) for name in names)
        for file in () if is_run else self.folder.records:
            if file.name in names:
                raise Refusal(
                    f"{self.folder.name} is not a run, and a run would overwrite its {file.name}.",
                    "Choose another --run-dir.",
                )
