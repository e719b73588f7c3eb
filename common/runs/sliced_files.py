"""The sharded tensors of a checkpoint: slices.json says which file has which of their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import Refusal
from common.runs.frozen import FOLDER, SLICES_FILE, find_frozen

_LARGE_BYTES = 1 << 16


class Piece(NamedTuple):
    """`file` is a name in the checkpoint, or the checksum of a file in frozen/."""

    file: str
    start: int
    stop: int


class Entry(BaseModel):
    shape: list[int]
    pieces: list[Piece] = []
    # Only frozen weights have one.
    digest: str | None = None


class Index(BaseModel):
    """By part and key. In the files, those are joined by a dot."""

    tensors: dict[str, dict[str, Entry]] = {}

    @classmethod
    def read(cls, checkpoint: Path) -> "Index":
        path = checkpoint / SLICES_FILE
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()


@dataclass(frozen=True)
class Sliced:
    """A stored tensor of which only the rows that are asked for are read."""

    name: str
    entry: Entry
    path_of: Callable[[str], Path]
    was_sharded: bool = True

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.entry.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = sorted(self.entry.pieces, key=lambda piece: piece.start)
        needed = [piece for piece in pieces if piece.start < stop and start < piece.stop]
        parts = (
            self._read(piece)[max(0, start - piece.start) : max(0, stop - piece.start)]
            for piece in needed or pieces[:1]
        )
        return torch.cat(list(parts))[: stop - start]

    def _read(self, piece: Piece) -> Tensor:
        try:
            with safe_open(self.path_of(piece.file), "pt") as file:
                return file.get_tensor(self.name)
        except (OSError, SafetensorError) as error:
            raise Refusal(
                f"Cannot read {self.name} from {piece.file}: {error}.",
                "The folder must be readable on every node.",
            ) from None


def unread(tensors: dict[str, Tensor], file: Path) -> dict[str, Any]:
    """In place of a file's large tensors, whose pages would stay in memory once they were read."""

    def of(key: str, tensor: Tensor) -> Sliced:
        entry = Entry(shape=list(tensor.shape), pieces=[Piece(file.name, 0, len(tensor))])
        return Sliced(key, entry, lambda _: file, was_sharded=False)

    return {key: of(key, t) if t.nbytes > _LARGE_BYTES else t for key, t in tensors.items()}


def sliced_in(checkpoint: Path, frozen: bool) -> dict[str, dict[str, Sliced]]:
    @cache
    def path_of(file: str) -> Path:
        if file.endswith(".safetensors"):
            return checkpoint / Path(file).name
        if not (found := find_frozen(checkpoint, file)):
            raise Refusal(
                f"The frozen weights {FOLDER}/{file}.safetensors are missing or damaged.",
                f"They lie in the run folder: copy {FOLDER}/ along with a checkpoint.",
            )
        return found

    return {
        part: {
            key: Sliced(f"{part}.{key}", entry, path_of)
            for key, entry in entries.items()
            if frozen or not entry.digest
        }
        for part, entries in Index.read(checkpoint).tensors.items()
    }
