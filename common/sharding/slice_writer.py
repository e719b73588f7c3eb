"""One rank's slices of a checkpoint, written in the background by torch's checkpoint writer.

No collective is used, so that no rank's death can hold up another's thread. A receipt says
when the files are whole.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.distributed.checkpoint import HuggingFaceStorageWriter, SavePlan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from common.files import sha256_of, write_atomically
from common.runs.sliced_files import Piece
from common.runs.tensor_files import write_frozen

# The writer makes a file in memory first.
_FEWEST_FILES, _SMALLEST_FILE, _LARGEST_FILE = 24, 1 << 24, 1 << 28
_LONGEST_PAUSE = 8.0


class Slice(NamedTuple):
    """A copy, in CPU memory."""

    rows: Tensor
    start: int
    shape: torch.Size
    is_frozen: bool


class Receipt(BaseModel):
    checksums: dict[str, str] = {}
    pieces: dict[str, Piece] = {}


def receipt_path(staging: Path, rank: int) -> Path:
    return staging / f"receipt-{rank}.json"


class SliceWriter:
    """After an error it leaves the reason in the name of an empty file, and tries again."""

    def __init__(self, slices: dict[str, Slice], staging: Path, rank: int, retries: bool) -> None:
        self.trouble: str | None = None
        self.cost = 0.0
        self._slices = slices
        self._staging = staging
        self._rank = rank
        self._tried, self._cancelled = threading.Event(), threading.Event()
        if not retries:
            self._cancelled.set()
        self._thread = threading.Thread(target=self._write_until_done, name="slices", daemon=True)
        self._thread.start()

    def wait(self) -> str | None:
        """For the first try. Returns what has gone wrong, if it is still not written."""
        self._tried.wait()
        return self.trouble

    def close(self, patience: float | None = None) -> None:
        self._cancelled.set()
        self._thread.join(patience)

    def _write_until_done(self) -> None:
        pause = 0.5
        while not self._try() and not self._cancelled.wait(pause):
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._slices = {}

    def _try(self) -> bool:
        began = time.thread_time()
        try:
            write_atomically(
                receipt_path(self._staging, self._rank), self._write().model_dump_json()
            )
            self.trouble, self.cost = None, time.thread_time() - began
        except Exception as error:
            self.trouble = getattr(error, "strerror", None) or str(error) or type(error).__name__
            with suppress(OSError):
                for file in self._own_files():
                    file.unlink()
                (self._staging / f"trouble-{self.trouble.replace('/', ' '):.200}").touch()
        self._tried.set()
        return self.trouble is None

    def _write(self) -> Receipt:
        slices = self._slices
        files = self._write_changing({n: s for n, s in slices.items() if not s.is_frozen})
        if frozen := {name: of.rows for name, of in slices.items() if of.is_frozen}:
            files |= dict.fromkeys(frozen, write_frozen(self._staging.parent.parent, frozen))
        return Receipt(
            checksums={file.name: sha256_of(file) for file in self._own_files()},
            pieces={n: Piece(files[n], s.start, s.start + len(s.rows)) for n, s in slices.items()},
        )

    def _write_changing(self, slices: dict[str, Slice]) -> dict[str, str]:
        """Returns each one's file."""
        total = sum(of.rows.nbytes for of in slices.values())
        size, filled, numbers = (
            min(max(total // _FEWEST_FILES, _SMALLEST_FILE), _LARGEST_FILE),
            0,
            {},
        )
        for name, of in slices.items():
            numbers[name], filled = 1 + filled // size, filled + of.rows.nbytes
        writer = HuggingFaceStorageWriter(str(self._staging), save_distributed=True)
        writer.per_thread_copy_ahead = 0  # Copying ahead opens a stream on the first GPU.
        placing = {"shard_index": self._rank + 1, "fqn_to_index_mapping": numbers}
        plan = SavePlan([_item(name, of) for name, of in slices.items()], storage_data=placing)
        planner: Any = SimpleNamespace(resolve_data=lambda item: slices[item.index.fqn].rows)
        results = writer.write_data(plan, planner).wait()
        return {result.index.fqn: result.storage_data.relative_path for result in results}

    def _own_files(self) -> list[Path]:
        return list(self._staging.glob(f"shard-{self._rank + 1:05d}-*"))


def _item(name: str, of: Slice) -> WriteItem:
    offsets = torch.Size([of.start] + [0] * (of.rows.ndim - 1))
    chunk, kind = ChunkStorageMetadata(offsets, of.rows.shape), TensorProperties(of.rows.dtype)
    data = TensorWriteData(chunk, kind, of.shape)
    return WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)
