"""A lease in a bucket, which rests on a write that fails if the object exists."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from common.runs.claims import Claim, Claims, FolderClaims, Holder, State
from common.runs.remote.bucket import Bucket

FOLDER = ".lease"


class _Record(Holder):
    state: State


def claims_in(bucket: Bucket, on_beat: Callable[[], object] = lambda: None) -> Claims:
    """A folder has one lease, whether it is named by its path or by a file:// address."""
    if bucket.local_path:
        return _LocalClaims(bucket.local_path / FOLDER, on_beat)
    return BucketClaims(bucket, on_beat)


class _LocalClaims(FolderClaims):
    def __init__(self, folder: Path, on_beat: Callable[[], object]) -> None:
        super().__init__(folder)
        self.on_beat = on_beat

    def beat(self, number: int, holder: Holder, state: State) -> None:
        super().beat(number, holder, state)
        self.on_beat()


class BucketClaims(Claims):
    beat_seconds = 3.0

    def __init__(self, bucket: Bucket, on_beat: Callable[[], object]) -> None:
        self.bucket = bucket
        self.name = bucket.address
        self.on_beat = on_beat

    def numbers(self) -> list[int]:
        found = (re.fullmatch(rf"{FOLDER}/(\d+)\.json", name) for name in self.bucket.sizes(FOLDER))
        return [int(match[1]) for match in found if match]

    def current(self) -> Claim | None:
        # The newest may be replaced meanwhile, or be half written where there are folders.
        for _ in range(3):
            if not (newest := self.newest()):
                return None
            with suppress(FileNotFoundError, ValidationError):
                record = _Record.model_validate_json(self.bucket.read(_name(newest)))
                if record.state == "released":
                    return None
                holder = Holder(process=record.process, job=record.job)
                heartbeat = self.bucket.modified(_name(newest))
                return Claim(holder, heartbeat, record.state == "leaving", self)
            time.sleep(0.3)
        return None

    def publish(self, number: int, holder: Holder) -> None:
        self.bucket.create(_name(number), _content(holder, "held"))

    def beat(self, number: int, holder: Holder, state: State) -> None:
        # Without this check, it would bring back a run that has been deleted.
        if self.newest() == number:
            self.bucket.write(_name(number), _content(holder, state))
            self.on_beat()

    def remove(self, number: int) -> None:
        self.bucket.remove(_name(number))

    def now(self) -> float:
        self.bucket.write(f"{FOLDER}/clock", b"")
        return self.bucket.modified(f"{FOLDER}/clock")


def _name(number: int) -> str:
    return f"{FOLDER}/{number}.json"


def _content(holder: Holder, state: State) -> bytes:
    return _Record(process=holder.process, job=holder.job, state=state).model_dump_json().encode()
