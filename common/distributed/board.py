"""A folder in which ranks leave notes for each other, for when collectives no longer work."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

_NOTE_BYTES = 1024


class Note(BaseModel):
    beat: int
    step: int
    doing: str
    waiting: bool
    idle_seconds: float
    answered: bool


class Board:
    """Every operation tolerates a missing folder and a full disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, rank: int, note: Note) -> None:
        # Rewritten in place, which needs no free space.
        with suppress(OSError):
            handle = os.open(self._note_path(rank), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(handle, note.model_dump_json().encode().ljust(_NOTE_BYTES))
            finally:
                os.close(handle)

    def read(self, rank: int) -> Note | None:
        try:
            return Note.model_validate_json(self._note_path(rank).read_bytes())
        except (OSError, ValidationError):
            return None

    def raise_alarm(self) -> bool:
        """True for the one rank that was first, or for every rank if the board is unusable."""
        try:
            (self.folder / "alarm").mkdir()
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def close_alarm(self) -> None:
        with suppress(OSError):
            (self.folder / "alarm" / "reported").touch()

    @property
    def alarm_raised(self) -> bool:
        return os.path.exists(self.folder / "alarm")

    @property
    def alarm_closed(self) -> bool:
        return os.path.exists(self.folder / "alarm" / "reported")

    def _note_path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.json"
