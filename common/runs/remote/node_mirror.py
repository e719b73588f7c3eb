"""Nodes that cannot see rank 0's run folder keep a copy, at the same path on their own disks."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from common.distributed.activity import long_work
from common.distributed.world import World
from common.errors import Refusal, refusing_os_errors
from common.files import becomes_visible, remove_atomically
from common.runs.checkpoints import Checkpoint
from common.runs.folder import RunFolder
from common.runs.frozen import frozen_files_of
from common.runs.manifest import FILE_NAME, Damaged, Manifest
from common.runs.remote.mirror import Mirror

_PIECE_BYTES = 32 << 20
# How long NFS may go on denying that a new file exists.
_VISIBILITY_SECONDS = 60.0
_REMEDY = "Free some space or fix the permissions there, or choose another --run-dir."

log = logging.getLogger("anyrank")


class Standing(NamedTuple):
    """Of two copies of one run, the greater is the newer."""

    attempts: int
    step: int
    identity: str


class NodeMirror(Mirror):
    """The first rank on each file system keeps its copy. With a bucket, each `is_cache` of that."""

    def __init__(self, folder: RunFolder, world: World, patience: float, is_cache: bool) -> None:
        self.folder = folder
        self.world = world
        self.patience = min(patience, _VISIBILITY_SECONDS)
        self.is_cache = is_cache
        self.keepers = [0]

    def take(self, lease_own_folder: Callable[[], None]) -> None:
        world = self.world
        self.disks = tuple(self._find_disks())
        self.keepers = sorted({self.disks.index(disk) for disk in self.disks})
        if len(self.keepers) > 1:
            world.together(lambda: lease_own_folder() if world.rank in self.keepers[1:] else None)
            self._bring_in_the_newest()

    def fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        self._spread([checkpoint.manifest.step])
        path = self.folder.checkpoints.folder / checkpoint.path.name
        for name in checkpoint.manifest.checksums:
            becomes_visible(path / name, self.patience)
        return Checkpoint(path, checkpoint.manifest, checkpoint.warnings)

    def begin(self, step: int | None, keep: int) -> None:
        if step is None:
            return
        self._spread([])
        if self.world.rank in self.keepers[1:]:
            with suppress(OSError):
                self.folder.checkpoints.set_aside_after(step)
                self.folder.checkpoints.prune(keep)

    def hand_over(self, will_restore: bool) -> None:
        """Afterwards any node can continue the run, or restore from it."""
        checkpoints = self.folder.checkpoints
        if len(self.keepers) > 1 and self.world.is_main and (will_restore or not self.is_cache):
            self._spread([*checkpoints.steps()[-1:], *checkpoints.best_steps()[-1:]])
        else:
            self._spread([])

    def _bring_in_the_newest(self) -> None:
        """A takeover may have saved on another node, or rank 0 may be on another now."""
        world, folder = self.world, self.folder
        steps = folder.checkpoints.steps()
        own = Standing(len(folder.attempts.read()), max(steps, default=0), folder.identity())
        everyone = world.gather_objects(own)
        copies = {rank: everyone[rank] for rank in self.keepers if everyone[rank].step}
        chief = everyone[0] if self.is_cache or 0 in copies else max(copies.values(), default=own)
        if foreign := [rank for rank, copy in copies.items() if copy.identity != chief.identity]:
            world.together(lambda: self._meet_another_run(foreign))
        rivals = [rank for rank in copies if rank not in foreign]
        newest = max(rivals, key=lambda rank: copies[rank], default=0)
        if newest == 0 or (0 in copies and copies[newest] <= copies[0]):
            return
        host, step = world.members[newest].process.host, copies[newest].step
        log.info("The newest copy of this run, at step %d, is on %s.", step, host)
        world.on_main(lambda: folder.checkpoints.set_aside_after(step))
        whole = filter(self._is_whole, steps) if world.rank == newest else ()
        self._send(newest, [0], world.gather_objects(list(whole))[newest])

    def _spread(self, steps: list[int]) -> None:
        """Sends rank 0's records, and its checkpoints of these steps."""
        if len(self.keepers) > 1:
            self._send(0, self.keepers[1:], self.world.on_main(lambda: steps))

    def _find_disks(self) -> list[int]:
        """By creating one file, which NFS decides at the server. Looking for it would be cached."""
        world, marker = self.world, self.folder.lease / f"seen-{self.world.token}"

        def create() -> None:
            with refusing_os_errors(f"write to {self.folder.path} on {self._host}", _REMEDY):
                with suppress(FileExistsError):
                    os.makedirs(marker.parent)
                becomes_visible(marker.parent, self.patience)
                with suppress(FileExistsError), marker.open("x") as file:
                    file.write(str(world.rank))

        world.on_main(create)
        world.together(create)
        becomes_visible(marker, self.patience)
        creators = world.gather_objects(int(marker.read_text()))
        if world.rank in creators:
            marker.unlink()
        return creators

    @property
    def _host(self) -> str:
        return self.world.members[self.world.rank].process.host

    def _meet_another_run(self, ranks: list[int]) -> None:
        if self.world.rank in ranks and self.is_cache:
            for step in self.folder.checkpoints.steps():
                remove_atomically(self.folder.checkpoints.path(step))
        elif self.world.rank in ranks:
            raise Refusal(
                f"{self.folder.path} on {self._host} holds another run than on the other nodes.",
                "Move one of them away, or choose another --run-dir.",
            )

    def _is_whole(self, step: int) -> bool:
        with suppress(Damaged, Refusal):
            return bool(Manifest.read(self.folder.checkpoints.path(step), verify_files=True))
        return False

    def _send(self, source: int, receivers: list[int], steps: list[int]) -> None:
        world, folder = self.world, self.folder
        receives, staging = world.rank in receivers, folder.path / f".partial-{world.token}"
        with long_work("copying the run between nodes"):
            offer = world.gather_objects(self._offer(steps) if world.rank == source else {})[source]
            lacking = self._lacking(offer) if receives else []
            wanted = {name for names in world.gather_objects(lacking) for name in names}
            errors = [
                self._pass_on(source, name, offer[name][0], staging if name in lacking else None)
                for name in sorted(wanted)
            ]
            error = next(filter(None, errors), None)
            world.together(lambda: self._install(staging, error) if receives else None)

    def _offer(self, steps: list[int]) -> dict[str, tuple[int, bytes]]:
        """Each file's size and, if it is part of a checkpoint, that one's manifest."""
        folder = self.folder
        files = dict.fromkeys((file for file in folder.records if file.exists()), b"")
        for path in map(folder.checkpoints.path, steps):
            files |= {folder.path / name: b"" for name in frozen_files_of(path)}
            files |= dict.fromkeys(path.iterdir(), (path / FILE_NAME).read_bytes())
        return {
            file.relative_to(folder.path).as_posix(): (file.stat().st_size, manifest)
            for file, manifest in files.items()
            if file.exists()
        }

    def _lacking(self, offer: dict[str, tuple[int, bytes]]) -> list[str]:
        @cache
        def has_checkpoint(path: Path, manifest: bytes) -> bool:
            same = (path / FILE_NAME).read_bytes() == manifest
            return same and self._is_whole(int(path.name.removeprefix("step-")))

        def has(file: Path, size: int, manifest: bytes) -> bool:
            with suppress(OSError):
                if manifest:
                    return has_checkpoint(file.parent, manifest)
                return file not in self.folder.records and file.stat().st_size == size
            return False

        return [name for name, facts in offer.items() if not has(self.folder.path / name, *facts)]

    def _pass_on(self, source: int, name: str, size: int, staging: Path | None) -> OSError | None:
        """An error waits until all ranks are through, so that they stay in step."""
        error = None
        for start in range(0, max(size, 1), _PIECE_BYTES):
            piece = torch.zeros(min(_PIECE_BYTES, size - start), dtype=torch.uint8, device="cpu")
            if self.world.rank == source:
                with (self.folder.path / name).open("rb") as file:
                    file.seek(start)
                    file.readinto(piece.numpy().data)
            self.world.broadcast_(piece, source)
            try:
                if staging and not error:
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    with (staging / name).open("ab") as copy:
                        copy.write(piece.numpy().data)
            except OSError as raised:
                error = raised
        return error

    def _install(self, staging: Path, error: OSError | None) -> None:
        folder = self.folder
        with refusing_os_errors(f"copy the run to {folder.path} on {self._host}", _REMEDY):
            try:
                if error:
                    raise error
                # Without this, lines of another history would stay where the sender has none.
                for record in folder.records:
                    if not (staging / record.name).exists():
                        record.unlink(missing_ok=True)
                for pattern in ("frozen/*", "checkpoints/*", "*.*"):
                    for new in sorted(staging.glob(pattern)):
                        target = folder.path / new.relative_to(staging)
                        target.parent.mkdir(exist_ok=True)
                        if target.is_dir():
                            remove_atomically(target)
                        new.replace(target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
