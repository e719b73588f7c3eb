"""An attempt's hold on a bucket. Until `take` or `succeed`, it does nothing."""

import logging
import time
from contextlib import suppress

from common.distributed.signals import stop_request
from common.errors import Refusal
from common.identity import JobId, ProcessId
from common.runs.lease import Lease, succeed_to
from common.runs.remote import claims
from common.runs.remote.folder import RemoteFolder, checkpoint_of
from common.runs.remote.uploader import Uploader

log = logging.getLogger("anyrank")


class BucketMirror:
    def __init__(self, folder: RemoteFolder, job: JobId, patience: float) -> None:
        self.folder = folder
        self.job = job
        self.patience = patience
        self._claims = claims.claims_in(folder.bucket, on_beat=folder.look_for_stop)
        self._lease: Lease | None = None
        self._uploader: Uploader | None = None

    def take(self) -> None:
        """The lease, and the run's state. A server that is away gets some time to come back."""
        deadline, has_warned = time.monotonic() + self.patience, False
        with self.folder.bucket.refusing("use"):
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

    def begin(self) -> None:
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
        """Raises unless the bucket then equals the folder."""
        if self._uploader:
            self._uploader.finish(self.patience)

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
