"""Keeps a bucket up with its local folder, in the background.

A checkpoint is published by its manifest, which goes last and is removed first.
"""

import json
import logging
import math
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from common.errors import ExplainedError, Failure, TransientFailure
from common.runs import frozen
from common.runs.lease import Lease
from common.runs.manifest import FILE_NAME as MANIFEST
from common.runs.remote.folder import RemoteFolder, checkpoint_of
from common.runs.remote.stamps import Stamp, stamp_of

_RECORDS_SECONDS = 15.0
# Interim checkpoints may come every few seconds, and a store may bill each long after it is gone.
_INTERIM_SECONDS = 300.0
_READ_WHOLE_BYTES = 32 << 20
# Looking through all files takes longer as the run grows. In the background it gets this share.
_WALKING_SHARE = 0.01

log = logging.getLogger("anyrank")


class Uploader:
    """`take_lease` may fail while the bucket is away, and gives None if another writes there."""

    def __init__(self, folder: RemoteFolder, take_lease: Callable[[], Lease | None]) -> None:
        self.folder = folder
        self.bucket = folder.bucket
        # Once this is set, nothing more is written.
        self.lost: ExplainedError | None = None
        self._take_lease = take_lease
        self._lease: Lease | None = None
        # The files that this attempt has had. One that the script deletes leaves the bucket too.
        self._seen = set(folder.own_files_at_first)
        self._is_away = self._has_given_up = False
        self._last_published = self._next_walk = -math.inf
        # Within an attempt, a checkpoint's manifest never changes.
        self._local: dict[str, bytes] = {}
        self._working = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="uploader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def flush(self, patience: float, work: Callable[[], None] | None = None) -> None:
        """Returns once the bucket has everything. It may be away for `patience` seconds."""
        deadline = None
        while not self._has_given_up and (trouble := self._try(work)):
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() >= deadline:
                self._has_given_up = True
                raise TransientFailure(
                    f"The run is saved in {self.folder.path}, but {self.folder.name} lacks its "
                    f"last {'files' if work else 'steps'}: {trouble}.",
                    "The same command on this node uploads them. What was published is unharmed.",
                )
            time.sleep(1)
        if self.lost:
            raise self.lost

    def close(self) -> None:
        """Sends the last status and lines of the log, unless the bucket is known to be away."""
        if not (self._closed.is_set() or self._is_away):
            self._try()
        self._closed.set()
        if self._lease:
            self._lease.release()

    def finish(self, patience: float) -> None:
        """After `close`, sends what that could not, and what a script has written since."""

        def send() -> None:
            self._check()
            self._send_files()
            self._send_status()

        self.flush(patience, send)

    def _keep_up(self) -> None:
        checkpoints, seen, last = self.folder.checkpoints, None, 0.0
        steps, listed_at = list[int](), Stamp()
        while not self._closed.wait(0.5):
            with suppress(OSError):
                if not (stamp := stamp_of(checkpoints.folder.stat())) or stamp != listed_at:
                    steps, listed_at = checkpoints.steps(), stamp
            if steps != seen or self._is_away or time.monotonic() - last > _RECORDS_SECONDS:
                seen, last = steps, time.monotonic()
                if self._try(may_put_off=True):
                    self._closed.wait(2)

    def _try(
        self, work: Callable[[], None] | None = None, may_put_off: bool = False
    ) -> OSError | None:
        with self._working:
            try:
                if work and not self.lost:
                    work()
                elif not (self.lost or self._closed.is_set()):
                    self._catch_up(may_put_off)
            except ExplainedError as error:
                self.lost = error
            except OSError as error:
                if not self._is_away:
                    log.warning("Cannot upload to %s: %s. Trying on.", self.folder.name, error)
                self._is_away = True
                return error
            if self._is_away and not self.lost:
                log.info("%s has caught up.", self.folder.name)
            self._is_away = False
        return None

    def _catch_up(self, may_put_off: bool) -> None:
        folder = self.folder
        self._lease = self._lease or self._take_lease()
        self._check()
        local = self._local = folder.manifests(self._local if may_put_off else None)
        aside = sorted(name for name in local if "set-aside" in name)
        # Before the metrics that no longer have those steps.
        for name in aside:
            self._publish(name, local[name])
        for name in [*folder.published.keys() - local.keys()]:
            if folder.published[name] in map(local.get, aside):
                self._withdraw(name)
        # A checkpoint's metrics must be there before it is.
        self._send_files(only_records=True)
        best = [
            f"checkpoints/{folder.checkpoints.path(s).name}"
            for s in folder.checkpoints.best_steps()
        ]
        if not (may_put_off and self._can_wait(local, best)):
            self._send_checkpoints(local, best)
        if not may_put_off or time.monotonic() >= self._next_walk:
            self._send_files()
        self._send_status()

    def _can_wait(self, local: dict[str, bytes], best: list[str]) -> bool:
        """Whether the bucket lacks only interim checkpoints, and got one a short while ago."""
        lacking = [name for name in local if self.folder.published.get(name) != local[name]]
        is_recent = time.monotonic() - self._last_published < _INTERIM_SECONDS
        spare = (name not in best and _is_interim(local[name]) for name in lacking)
        return is_recent and bool(lacking) and all(spare)

    def _send_checkpoints(self, local: dict[str, bytes], best: list[str]) -> None:
        folder = self.folder
        current = sorted((name for name in local if "set-aside" not in name), reverse=True)
        needed = [name for name in (*current[:1], *best) if name in local]
        arrived = [self._publish(name, local[name]) for name in needed]
        for name in [name for name in current if folder.published.get(name) != local[name]]:
            # On a slow link, a newer one matters more.
            if max(folder.manifests(local), key=lambda n: ("set-aside" not in n, n)) != current[0]:
                break
            self._publish(name, local[name])
        # Also what an interrupted upload has left.
        strays = (name for name in folder.sizes if name.rpartition("/")[0] not in local)
        there = {*filter(None, map(checkpoint_of, strays))}
        if arrived and all(arrived):
            for name in there:
                self._withdraw(name)

    def _check(self) -> None:
        if not self._lease:
            raise Failure(f"Other ranks hold {self.folder.name}.", "See `anyrank status`.")
        self._lease.check()

    def _publish(self, name: str, content: bytes) -> bool:
        """False if it has been pruned meanwhile."""
        folder = self.folder
        if folder.published.get(name) == content:
            return True
        self._withdraw(name)
        if source := next((n for n, c in folder.published.items() if c == content), None):
            for file in folder.files_of(source):
                if Path(file).name != MANIFEST:
                    self.bucket.copy(file, copy := f"{name}/{Path(file).name}")
                    folder.sizes[copy] = folder.sizes[file]
        elif not self._upload(name):
            return False
        self._check()
        # If the answer is lost, it is still removed first.
        folder.sizes[f"{name}/{MANIFEST}"] = len(content)
        self.bucket.write(f"{name}/{MANIFEST}", content)
        folder.published[name], self._last_published = content, time.monotonic()
        return True

    def _upload(self, name: str) -> bool:
        folder, links = self.folder, self.folder.path / f".partial-{secrets.token_hex(8)}"
        try:
            # Through links, so that pruning cannot take the files away.
            try:
                shutil.copytree(folder.path / name, links, copy_function=_link)
            except (FileNotFoundError, shutil.Error):
                if (folder.path / name).exists():
                    raise
            if not (folder.path / name).exists():
                return False
            files = {
                n: folder.path / n for n in frozen.frozen_files_of(links) if n not in folder.sizes
            }
            files |= {f"{name}/{f.name}": f for f in links.iterdir() if f.name != MANIFEST}
            for target, file in files.items():
                self._check()
                self.bucket.upload(file, target)
                folder.sizes[target] = file.stat().st_size
            return True
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def _withdraw(self, name: str) -> None:
        folder = self.folder
        if files := sorted(folder.files_of(name), key=lambda file: not file.endswith(MANIFEST)):
            self._check()
        for file in files:
            self.bucket.remove(file)
            folder.published.pop(name, None)
            del folder.sizes[file]

    def _send_files(self, only_records: bool = False) -> None:
        folder, began = self.folder, time.thread_time()
        names = [file.name for file in folder.records] if only_records else folder.own_files()
        if not only_records:
            self._next_walk = time.monotonic() + (time.thread_time() - began) / _WALKING_SHARE
        try:
            for name in names:
                if name != folder.status.name and (folder.path / name).is_file():
                    self._send_file(name)
        finally:
            folder.stamps.save()
        if not only_records:
            self._seen.update(names)
            self._remove_deleted(self._seen - {*names})

    def _send_file(self, name: str) -> None:
        folder, file = self.folder, self.folder.path / name
        facts = file.stat()
        if folder.sizes.get(name) == facts.st_size and folder.stamps.is_known(name, facts):
            return
        stamp = stamp_of(facts)
        if facts.st_size > _READ_WHOLE_BYTES and file not in folder.records:
            self.bucket.upload(file, name)
        else:
            self.bucket.write(name, file.read_bytes())  # It may be growing.
        folder.sizes[name] = facts.st_size
        folder.stamps.note(name, stamp)

    def _remove_deleted(self, names: set[str]) -> None:
        folder = self.folder
        # Where the records have gone too, somebody is clearing the cache.
        if not all(file.exists() for file in (folder.lease, folder.config, folder.attempts.path)):
            return
        for name in names:
            if name in folder.sizes and not (checkpoint_of(name) or (folder.path / name).exists()):
                self.bucket.remove(name)
                del folder.sizes[name]
            self._seen.discard(name)

    def _send_status(self) -> None:
        if status := self.folder.read_status():
            names = (name for name in self.folder.published if "set-aside" not in name)
            status.saved_step = max((int(name.rpartition("-")[2]) for name in names), default=None)
            self._check()
            self.bucket.write("status.json", f"{status.model_dump_json(indent=1)}\n".encode())


def _is_interim(manifest: bytes) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        return bool(json.loads(manifest)["interim"])
    return False


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except PermissionError:
        shutil.copyfile(source, target)
