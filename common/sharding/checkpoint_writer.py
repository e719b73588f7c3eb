"""A checkpoint to which every rank adds its slices. Rank 0 publishes it once all have."""

import errno
import itertools
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from common.distributed.slices import is_sharded, local, rows_of
from common.distributed.world import World
from common.runs.checkpoint_writer import CheckpointWriter
from common.runs.checkpoints import Checkpoints
from common.runs.frozen import SLICES_FILE, find_frozen
from common.runs.manifest import SLICED_FORMAT_VERSION, Manifest
from common.runs.sliced_files import Entry, Index
from common.runs.tensor_files import write_checkpoint
from common.sharding.slice_writer import Receipt, Slice, SliceWriter, receipt_path
from common.state.state import Captured, Tensors

_POLL_SECONDS = 0.05
# After a failure, the ranks that are left may still finish. torchrun kills them after 30 s.
_GRACE_SECONDS = 15.0


class ShardedCheckpointWriter(CheckpointWriter):
    """With `one_disk` the groups share the work. Otherwise the group of rank 0 does it all."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        may_publish: Callable[[], None],
        world: World,
        one_disk: bool,
    ) -> None:
        super().__init__(checkpoints, keep, may_publish)
        self.world = world
        self.one_disk = one_disk
        self.takeovers = world.takeovers
        self._writer: SliceWriter | None = None
        self._staging: Path | None = None
        self._index = Index()
        self._writers = world.members
        # What another rank has said of its last try.
        self._reported: str | None = None
        self._is_whole = cache(lambda file: bool(find_frozen(checkpoints.path(0), file)))

    def reserve(self, tensors: Tensors) -> None:
        """No memory is set aside, since a sharded run has none to spare."""
        self.cost = self.cost_of(local(t) for of_part in tensors.values() for t in of_part.values())

    def catch_up(self) -> None:
        """On every rank: let rank 0 know of any trouble, since a full disk takes no note of it."""
        troubles = self.world.gather_objects(self._writer.wait() if self._writer else None)
        self._reported = next(filter(None, troubles), None)

    def start_together(self, captured: Captured, manifest: Manifest) -> None:
        """Returns as soon as training may change the tensors again."""
        world = self.world
        name, stored = world.retry_on_peer_loss(self._end_the_last)
        self._staging, self._reported = self.checkpoints.folder / name, None
        self._writers = world.members if self.one_disk else world.members[: world.group_size]
        self.takeovers, self._index, own = world.takeovers, Index(), dict[str, Slice]()
        groups = itertools.cycle(range(len(self._writers) // world.group_size))
        for part, key, tensor, digest in _sharded_in(captured):
            entries, name = self._index.tensors.setdefault(part, {}), f"{part}.{key}"
            if digest and (known := stored.get(name)) and known.digest == digest:
                entries[key] = known
                continue
            entries[key] = Entry(shape=list(tensor.shape), digest=digest)
            if next(groups) == world.rank // world.group_size and (rows := rows_of(tensor)):
                copy = torch.empty(local(tensor).shape, dtype=tensor.dtype, device="cpu").copy_(
                    local(tensor).detach()
                )
                own[name] = Slice(copy, rows.start, tensor.shape, bool(digest))
        if world.rank < len(self._writers):
            self._writer = SliceWriter(own, self._staging, world.rank, not manifest.interim)
        if world.is_main:
            sliced = manifest.model_copy(update={"format_version": SLICED_FORMAT_VERSION})
            whole = whole_of(captured)
            self.start(whole.tensors, sliced, whole.records, whole.frozen)

    def abandon(self, patience: float) -> None:
        if self._writer:
            self._writer.close(patience)
        super().abandon(patience)

    def finish(self, patience: float) -> None:
        try:
            super().finish(patience)
        finally:
            self._clear_staging()

    def _end_the_last(self) -> tuple[str, dict[str, Entry]]:
        def prepare() -> tuple[str, dict[str, Entry]]:
            self.wait()
            self._clear_staging()
            name, stored = f".partial-{secrets.token_hex(8)}", self._frozen_stored()
            with suppress(OSError):  # The writers then say why.
                (self.checkpoints.folder / name).mkdir()
            return name, stored

        self.catch_up()
        if self._writer:
            self._writer.close()
        return self.world.on_main(prepare)

    def _frozen_stored(self) -> dict[str, Entry]:
        with suppress(OSError, ValueError):
            newest = self.checkpoints.path(self.checkpoints.newest() or 0)
            return {
                f"{part}.{key}": entry
                for part, entries in Index.read(newest).tensors.items()
                for key, entry in entries.items()
                if entry.digest and all(self._is_whole(piece.file) for piece in entry.pieces)
            }
        return {}

    def _write(self, manifest: Manifest, quiet: bool = False) -> None:
        super()._write(manifest, quiet)
        self.cost += self._writer.cost if self._writer else 0

    def _write_checkpoint(self, target: Path, manifest: Manifest) -> None:
        add = partial(self._add_slices, self._await_receipts())
        write_checkpoint(target, self._snapshot, manifest, self.may_publish, self._records, add)
        self._clear_staging()

    def _await_receipts(self) -> list[Receipt]:
        assert self._staging
        paths = [receipt_path(self._staging, rank) for rank in range(len(self._writers))]
        deadline = None
        while True:
            # Listing a folder makes NFS forget that a name in it was missing.
            names = set(os.listdir(self._staging))
            missing = [rank for rank, path in enumerate(paths) if path.name not in names]
            if not missing:
                return [Receipt.model_validate_json(path.read_bytes()) for path in paths]
            if troubles := [name for name in names if name.startswith("trouble-")]:
                (self._staging / troubles[0]).unlink()
                raise OSError(troubles[0].removeprefix("trouble-"))
            if self._reported:
                time.sleep(1)
                raise OSError(self._reported)
            if self.world.is_severed or self.world.takeovers != self.takeovers:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS * self.world.is_severed
                is_dead = any(self._writers[rank].process.is_alive() is False for rank in missing)
                if is_dead or time.monotonic() >= deadline:
                    raise OSError(
                        errno.EHOSTDOWN, f"rank {missing[0]} was lost before it had written"
                    )
            time.sleep(_POLL_SECONDS)

    def _add_slices(self, receipts: list[Receipt], folder: Path) -> dict[str, str]:
        assert self._staging
        index = self._index.model_copy(deep=True)
        for part, entries in index.tensors.items():
            for key, entry in entries.items():
                entry.pieces += filter(None, (r.pieces.get(f"{part}.{key}") for r in receipts))
        (folder / SLICES_FILE).write_text(index.model_dump_json(exclude_none=True) + "\n")
        checksums = {name: value for r in receipts for name, value in r.checksums.items()}
        for name in checksums:
            (self._staging / name).rename(folder / name)
        return checksums

    def _clear_staging(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)


def whole_of(captured: Captured) -> Captured:
    """Without what is sharded. The rest of a sharded part's frozen weights counts as changing."""
    tensors, frozen = {}, {}
    for part, changing in captured.tensors.items():
        base = captured.frozen.get(part, {})
        if base and not any(map(is_sharded, base.values())):
            frozen[part], base = base, {}
        tensors[part] = {key: t for key, t in (changing | base).items() if not is_sharded(t)}
    return Captured(tensors, captured.records, frozen)


def _sharded_in(captured: Captured) -> list[tuple[str, str, Tensor, str | None]]:
    return [
        (part, key, tensor, captured.records[part].get("frozen", {}).get(key))
        for part, changing in captured.tensors.items()
        for key, tensor in (changing | captured.frozen.get(part, {})).items()
        if is_sharded(tensor)
    ]
