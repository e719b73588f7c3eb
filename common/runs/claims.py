"""Where a lease is kept.

Each holder publishes a numbered claim, and the highest number holds the lease. Only one contender
can publish a given number, so taking over from a dead holder is free of races.
"""

import os
import shutil
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from common.files import building
from common.identity import JobId, ProcessId

EXPIRY_SECONDS = 60.0
State = Literal["held", "leaving", "released"]


class Holder(BaseModel):
    process: ProcessId
    job: JobId


@dataclass(frozen=True)
class Claim:
    holder: Holder
    heartbeat: float
    leaving: bool
    claims: "Claims"

    def is_alive(self) -> bool:
        if self.holder.process.is_alive() is False:
            return False
        # One that looks too old or too new may only come from a clock that is wrong.
        return abs(time.time() - self.heartbeat) < EXPIRY_SECONDS or self.claims.show_life()


class Claims(ABC):
    # Of the run, for messages.
    name: str
    beat_seconds = 1.0

    @abstractmethod
    def numbers(self) -> list[int]: ...

    @abstractmethod
    def current(self) -> Claim | None:
        """None if the lease is free."""

    @abstractmethod
    def publish(self, number: int, holder: Holder) -> None:
        """FileExistsError if another has been quicker."""

    @abstractmethod
    def beat(self, number: int, holder: Holder, state: State) -> None: ...

    @abstractmethod
    def remove(self, number: int) -> None: ...

    @abstractmethod
    def now(self) -> float:
        """By the clock that stamps the heartbeat, which need not agree with this node's."""

    @property
    def missed_beats_seconds(self) -> float:
        return 3 * self.beat_seconds

    def newest(self) -> int:
        return max(self.numbers(), default=0)

    def show_life(self) -> bool:
        """Whether the holder's heart beats, or it lets go, within a few seconds."""
        first, deadline = self.current(), time.monotonic() + self.missed_beats_seconds
        while self.current() == first and time.monotonic() < deadline:
            time.sleep(self.beat_seconds / 10)
        return self.current() != first


class FolderClaims(Claims):
    """The holder's file is renamed to tell its state, which works on a full disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = str(folder.parent)

    def numbers(self) -> list[int]:
        try:
            return [int(name) for name in os.listdir(self.folder) if name.isdecimal()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def current(self) -> Claim | None:
        newest = self.newest()
        for state in ("held", "leaving"):
            # Opening the file makes NFS fetch its true modification time.
            with suppress(OSError, ValidationError), self._file(newest, state).open("rb") as file:
                holder = Holder.model_validate_json(file.read())
                return Claim(holder, os.fstat(file.fileno()).st_mtime, state == "leaving", self)
        return None

    def publish(self, number: int, holder: Holder) -> None:
        with building(self.folder / str(number)) as claim:
            (claim / "held.json").write_text(holder.model_dump_json())

    def beat(self, number: int, holder: Holder, state: State) -> None:
        for earlier in ("held", "leaving")[: ("held", "leaving", "released").index(state)]:
            with suppress(FileNotFoundError):
                self._file(number, earlier).rename(self._file(number, state))
        os.utime(self._file(number, state))

    def remove(self, number: int) -> None:
        shutil.rmtree(self.folder / str(number), ignore_errors=True)

    def now(self) -> float:
        (probe := self.folder / "clock").touch()
        return probe.stat().st_mtime

    def _file(self, number: int, state: str) -> Path:
        return self.folder / str(number) / f"{state}.json"
