"""A cache entry that is being filled. If that is cut short, the next attempt goes on with it."""

import hashlib
import json
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from common.data.cache.cache import explaining_a_full_disk
from common.data.cache.rows import CHECKSUMS, PIXELS, ROWS, checksums_of
from common.errors import Refusal, TransientFailure
from common.files import remove_partials, sync
from common.identity import JobId, ProcessId

UNFINISHED = ".unfinished-"
DIGEST = "sha256.txt"
_OWNER, _JOURNAL = "owner.json", "journal.jsonl"
_SECONDS_BETWEEN_SYNCS = 1.0
_SILENCE_SECONDS = 300.0


class Piece(NamedTuple):
    """What became of the items up to `reached`: some rows, and a JSON value."""

    reached: int
    rows: np.ndarray
    note: Any = None


class _Owner(BaseModel):
    process: ProcessId
    job: JobId


class EntryBuilder:
    """Rows are written, not mapped: a memory map would meet a full disk with SIGBUS.

    The journal has a line for each piece, which is added only once its rows are on the disk.
    """

    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(target.name + UNFINISHED + secrets.token_hex(4))
        self._array = self.path / (PIXELS if target.parent.name == "pictures" else ROWS)
        self._lines: list[dict[str, Any]] = []
        self._synced, self._sync_time = 0, time.monotonic()

    def __enter__(self) -> "EntryBuilder":
        with explaining_a_full_disk():
            remove_partials(self.target.parent, only_abandoned=True)
            self._adopt()
            self.path.mkdir(parents=True, exist_ok=True)
            owner = _Owner(process=ProcessId.of(os.getpid()), job=JobId.of_this_process())
            (self.path / _OWNER).write_text(owner.model_dump_json())
            for file in (self._array, self.path / CHECKSUMS):
                file.touch()
            (self.path / _JOURNAL).write_text(_as_lines(self._lines))
        self._synced = len(self._lines)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # What was refused would be refused again, and a full disk needs the room.
        if error is None or isinstance(error, Refusal):
            shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self._sync()
            (self.path / _OWNER).unlink()

    @property
    def reached(self) -> int:
        return self._lines[-1]["reached"] if self._lines else 0

    @property
    def notes(self) -> list[Any]:
        return [line["note"] for line in self._lines]

    def append(self, piece: Piece) -> None:
        rows, count = piece.rows, self._lines[-1]["shape"][0] if self._lines else 0
        line = {"dtype": rows.dtype.str, "shape": [count + len(rows), *rows.shape[1:]]}
        if self._lines and (shape := self._lines[-1]["shape"][1:]) != line["shape"][1:]:
            raise ValueError(f"rows of shape {rows.shape[1:]} cannot follow those of {shape}")
        with explaining_a_full_disk():
            self._require_own()
            with self._array.open("r+b") as file:
                # NumPy pads its header, so that the number of rows can change in place.
                header = {"descr": line["dtype"], "shape": tuple(line["shape"])}
                np.lib.format.write_array_header_1_0(file, header | {"fortran_order": False})
                file.seek(count * np.empty(rows.shape[1:], rows.dtype).nbytes, os.SEEK_CUR)
                file.write(rows.tobytes())
                file.truncate()
            with (self.path / CHECKSUMS).open("r+b") as file:
                file.seek(4 * count)
                file.write(checksums_of(rows, range(count, count + len(rows))).tobytes())
            self._lines.append(line | {"reached": piece.reached, "note": piece.note})
            if time.monotonic() - self._sync_time > _SECONDS_BETWEEN_SYNCS:
                self._sync()

    def publish(self, texts: dict[str, str]) -> None:
        """With further files. If another job has been quicker, its entry stays."""
        with explaining_a_full_disk():
            self._require_own()
            if self._array.name == ROWS:
                texts = texts | {DIGEST: digest_of_file(self._array)}
            for name, text in texts.items():
                (self.path / name).write_text(text)
            for file in self.path.iterdir():
                sync(file)
            try:
                self.path.rename(self.target)
            except OSError:
                if not self.target.exists():
                    raise
            for name in (_OWNER, _JOURNAL):
                (self.target / name).unlink(missing_ok=True)
        for other in filter(is_abandoned, self._siblings()):
            shutil.rmtree(other, ignore_errors=True)

    def _siblings(self) -> list[Path]:
        return list(self.target.parent.glob(f"{self.target.name}{UNFINISHED}*"))

    def _adopt(self) -> None:
        """The one that has come furthest. Of two jobs that try, only one can rename it."""
        free = {other: _journal_of(other) for other in filter(is_abandoned, self._siblings())}
        for other in sorted(free, key=lambda other: -len(free[other])):
            with suppress(FileNotFoundError):
                other.rename(self.path)
                self._lines = free[other]
                return

    def _require_own(self) -> None:
        if not self.path.exists():
            raise TransientFailure(
                f"{self.path} was removed, or taken over by another job, while it was filled.",
                "The same command continues.",
            )

    def _sync(self) -> None:
        sync(self._array)
        sync(self.path / CHECKSUMS)
        with (self.path / _JOURNAL).open("a") as journal:
            journal.write(_as_lines(self._lines[self._synced :]))
        self._synced, self._sync_time = len(self._lines), time.monotonic()


def is_abandoned(staging: Path) -> bool:
    try:
        owner = _Owner.model_validate_json((staging / _OWNER).read_bytes())
        if (alive := owner.process.is_alive()) is not None:
            return not alive
        silence = time.time() - (staging / _JOURNAL).stat().st_mtime
    except (OSError, ValueError):
        return (staging / _JOURNAL).exists()
    return silence > _SILENCE_SECONDS or JobId.of_this_process().restarts(owner.job)


def digest_of_file(array: Path) -> str:
    """Of its rows alone."""
    digest = hashlib.sha256()
    with array.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def _journal_of(staging: Path) -> list[dict[str, Any]]:
    """Its last line may have been cut short."""
    lines = []
    with suppress(OSError, ValueError):
        for line in (staging / _JOURNAL).read_bytes().splitlines():
            lines.append(json.loads(line))
    return lines


def _as_lines(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
