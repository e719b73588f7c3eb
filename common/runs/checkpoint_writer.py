"""Checkpoints, written in the background from a snapshot in CPU memory."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from common.distributed.activity import SAVING, doing
from common.errors import Failure, Refusal
from common.runs.checkpoints import Checkpoints
from common.runs.frozen import CHECKSUM, find_frozen
from common.runs.manifest import Manifest
from common.runs.tensor_files import read_records, write_checkpoint, write_frozen
from common.state.state import Tensors
from common.state.values import Record

_BYTES_A_SECOND = 200e6

log = logging.getLogger("anyrank")


class CheckpointWriter:
    """`may_publish` raises if the folder is no longer this attempt's."""

    def __init__(
        self, checkpoints: Checkpoints, keep: int, may_publish: Callable[[], None]
    ) -> None:
        self.checkpoints = checkpoints
        self.keep = keep
        self.may_publish = may_publish
        self.saved_step = max(checkpoints.steps(), default=None)
        self.started_step = self.saved_step
        # Seconds of a processor that the last save took in the background, or a guess.
        self.cost = 0.0
        self._snapshot: Tensors = {}
        self._manifest: Manifest | None = None
        self._pool = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None
        self._trouble: str | None = None
        self._has_made_room = False
        self._records: dict[str, Record] = {}
        # Frozen weights: those still to be written, and each file's checksum by what it holds.
        self._unwritten: Tensors = {}
        self._frozen_files: dict[str, str] | None = None

    def reserve(self, tensors: Tensors) -> None:
        """Touch the snapshot's memory in the background, so that the first save is quick too."""

        def allocate() -> None:
            for part, of_part in tensors.items():
                buffers = {
                    k: torch.zeros(t.shape, dtype=t.dtype, device="cpu") for k, t in of_part.items()
                }
                self._snapshot[part] = buffers

        self.cost = self.cost_of(t for of_part in tensors.values() for t in of_part.values())
        self._pending = self._pool.submit(allocate)

    @staticmethod
    def cost_of(tensors: Iterable[Tensor]) -> float:
        return sum(tensor.nbytes for tensor in tensors) / _BYTES_A_SECOND

    @property
    def is_idle(self) -> bool:
        return not self._pending or self._pending.done()

    def start(
        self,
        tensors: Tensors,
        manifest: Manifest,
        records: dict[str, Record] | None = None,
        frozen: Tensors | None = None,
    ) -> None:
        """Returns as soon as training may change the tensors again."""
        self.wait()
        self._snapshot = {
            part: {key: self._copy(part, key, tensor) for key, tensor in of_part.items()}
            for part, of_part in tensors.items()
        }
        self._manifest, self._records = manifest, records or {}
        self._unwritten = {
            part: {
                key: torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t)
                for key, t in of_part.items()
            }
            for part, of_part in (frozen or {}).items()
            if not self._link_frozen(part)
        }
        self.started_step = manifest.step
        try:
            self._pending = self._pool.submit(self._write, manifest)
        except RuntimeError:
            self._write(manifest)  # The interpreter is shutting down, and starts no more work.

    def copy_scores(self, step: int) -> None:
        """Into that step's checkpoint, once it is written."""
        self._pool.submit(self.checkpoints.copy_scores, step)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def finish(self, patience: float) -> None:
        self.insist(patience)
        self._pool.shutdown()

    def insist(self, patience: float) -> None:
        """Wait for the last save. If it failed, keep trying for `patience` seconds."""
        self.wait()
        deadline = time.monotonic() + patience
        if self._trouble and patience:
            log.warning("Trying again for %g s: free some space to keep these steps.", patience)
        while self._trouble and self._manifest:
            if time.monotonic() >= deadline:
                raise Failure(
                    f"Step {self._manifest.step} could not be saved: {self._trouble}.",
                    "Free some space. Earlier checkpoints are unharmed.",
                )
            time.sleep(1)
            doing(SAVING)
            self._write(self._manifest, quiet=True)

    def abandon(self, patience: float) -> None:
        """After a failure: a save that is under way holds healthy state, so let it finish."""
        wait([self._pending] if self._pending else [], patience)
        self._pool.shutdown(wait=False)

    def _copy(self, part: str, key: str, tensor: Tensor) -> Tensor:
        # Reusing the buffers spares the page faults, which cost more than the copy.
        buffer = self._snapshot.get(part, {}).get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return buffer.copy_(tensor.detach())

    def _link_frozen(self, part: str) -> bool:
        """Name the file that holds these frozen weights, if the run has it already."""
        if self._frozen_files is None:
            self._frozen_files, newest = (
                {},
                self.checkpoints.path(max(self.checkpoints.steps(), default=0)),
            )
            with suppress(Refusal, ValueError):
                for record in read_records(newest).values():
                    if CHECKSUM in record and find_frozen(newest, record[CHECKSUM]):
                        self._frozen_files[_contents_of(record)] = record[CHECKSUM]
        if checksum := self._frozen_files.get(_contents_of(self._records[part])):
            self._records[part][CHECKSUM] = checksum
        return bool(checksum)

    def _write_frozen(self) -> None:
        for part in list(self._unwritten):
            assert self._frozen_files is not None
            record = self._records[part]
            record[CHECKSUM] = write_frozen(self.checkpoints.folder.parent, self._unwritten[part])
            self._frozen_files[_contents_of(record)] = record[CHECKSUM]
            del self._unwritten[part]

    def _write(self, manifest: Manifest, quiet: bool = False) -> None:
        began = time.thread_time()
        try:
            self._write_making_room(manifest)
        except OSError as error:
            self.may_publish()
            self._trouble = error.strerror or str(error)
            kept = f"Step {self.saved_step} is unharmed" if self.saved_step else "None exists yet"
            log.log(
                logging.DEBUG if quiet or manifest.interim else logging.WARNING,
                "Could not save a checkpoint of step %d: %s. %s.",
                *(manifest.step, self._trouble, kept),
            )
            return
        self._trouble, self.saved_step = None, max(manifest.step, self.saved_step or 0)
        log.debug("Saved %s.", self.checkpoints.path(manifest.step))
        self.may_publish()  # A rank that has lost the lease must not prune its successor's work.
        self.checkpoints.note_saved(manifest.step)
        try:
            self.checkpoints.prune(self.keep, manifest.progress.healthy_steps)
        except OSError as error:
            log.warning("Could not remove an old checkpoint: %s.", error)
        self.cost = time.thread_time() - began

    def _write_checkpoint(self, target: Path, manifest: Manifest) -> None:
        write_checkpoint(target, self._snapshot, manifest, self.may_publish, self._records)

    def _write_making_room(self, manifest: Manifest) -> None:
        target = self.checkpoints.path(manifest.step)
        while True:
            try:
                self._write_frozen()
                self._write_checkpoint(target, manifest)
                return
            except FileExistsError:
                return  # A rank that has since been lost wrote it.
            except OSError as error:
                if manifest.interim or not _is_full(error):
                    raise
                self.may_publish()
                if not (step := self.checkpoints.make_room(manifest.progress.healthy_steps)):
                    raise
                level = logging.DEBUG if self._has_made_room else logging.WARNING
                log.log(
                    level, "The disk is full: old checkpoints make room, from step %d on.", step
                )
                self._has_made_room = True


def _is_full(error: OSError) -> bool:
    """safetensors gives the reason only as text."""
    return any(
        error.errno == n or os.strerror(n) in str(error) for n in (errno.ENOSPC, errno.EDQUOT)
    )


def _contents_of(record: Record) -> str:
    return repr([record["frozen"], record.get("tied")])
