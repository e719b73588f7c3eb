"""Where things are in a run folder, and its status file."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from common.errors import Refusal
from common.files import write_atomically
from common.identity import JobId
from common.runs.checkpoints import Checkpoints
from common.runs.claims import Claims, FolderClaims
from common.runs.lines import JsonLines
from common.runs.outcome import Culprit
from common.runs.scores import ScoreHistory


class FailedCheck(BaseModel):
    """A spot check has failed. `after` is the last step that passed one, or 0."""

    cause: str
    has_culprit: bool
    after: int
    # The newest checkpoint from no later, and the step at which the attempt began.
    kept: int | None
    began: int
    # Whether the next attempt is to go back.
    is_pending: bool = False

    @property
    def back_to(self) -> int:
        return self.kept or self.began

    @property
    def consequence(self) -> str:
        passed = f"Step {self.after} was the last to pass" if self.after else "No step had passed"
        if self.is_pending:
            way = f"The run goes on from step {self.back_to}, and without that card or node."
        elif self.kept:
            way = f"--checkpoint {self.kept} goes back to a sound checkpoint, which is kept."
        elif self.began:
            way = f"--checkpoint {self.began} goes back to where these ranks began, which is kept."
        else:
            way = "No checkpoint is from before: to be sure, start again in another --run-dir."
        return f"{passed} a spot check, so the steps since may be wrong too. {way}"


class Status(BaseModel):
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    step: int = 0
    reason: str | None = None
    attempt: int = 0
    trainer: str = ""
    total_steps: int = 0
    saved_step: int | None = None
    world_size: int = 1
    samples_per_second: float | None = None
    seconds_left: float | None = None
    last_error: str | None = None
    # What went untrained or unsaved in the last attempt.
    omissions: list[str] = []
    # What it has not trained so far, which may be meant.
    advice: list[str] = []
    # The last step that passed a spot check, and the checks that failed.
    checked_step: int | None = None
    doubts: list[FailedCheck] = []
    faulty: list[Culprit] = []
    # Seconds of a recent step, by what they went to, and who kept the others waiting.
    step_seconds: dict[str, float] = {}
    slow_rank: str | None = None
    updated: float = 0.0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # As the user would write it.
        self.name = str(path)
        self.config = path / "config.yaml"
        self.status = path / "status.json"
        self.metrics = JsonLines(path / "metrics.jsonl")
        self.scores = ScoreHistory(path)
        self.attempts = JsonLines(path / "attempts.jsonl")
        self.timing = JsonLines(path / "timing.jsonl")
        self.spikes = JsonLines(path / "spikes.jsonl")
        # Those that lose their last lines when the run goes back.
        self.by_step = (self.metrics, self.scores, self.timing, self.spikes)
        self.checkpoints = Checkpoints(path / "checkpoints", self.scores)
        self.samples = path / "samples"
        self.profiles = path / "profiles"
        self.logs = path / "logs"
        self.stop_file = path / "stop-requested"
        self.lease = path / ".lease"
        self.claims: Claims = FolderClaims(self.lease)
        self.real_pictures = path / "real.png"
        self.witnesses = path / "witnesses.json"
        lines = (*self.by_step, self.attempts)
        self.records = (self.config, *(of.path for of in lines), self.witnesses, self.status)

    def request_stop(self) -> None:
        self.stop_file.touch()

    def clear_stop(self) -> None:
        self.stop_file.unlink(missing_ok=True)

    def read_status(self) -> Status | None:
        try:
            return Status.model_validate_json(self.status.read_bytes())
        except (OSError, ValidationError):
            return None

    def write_status(self, status: Status) -> None:
        status.updated = round(time.time(), 3)
        # A full disk is reported by the next save, and must not end training.
        with suppress(OSError):
            write_atomically(self.status, status.model_dump_json(indent=1) + "\n")

    def last_job(self) -> JobId | None:
        """The job behind the last attempt that got as far as training."""
        for attempt in reversed(self.attempts.read()):
            with suppress(ValidationError):
                return JobId.model_validate(attempt.get("job"))
        return None

    def require_checkpoints_not_lost(self) -> None:
        """Starting again from step 0 would erase what is left of the run."""
        status = self.read_status() or Status()
        resumed = (attempt["step"] for attempt in self.attempts.read()[-1:])
        if any(doubt.is_pending and not doubt.back_to for doubt in status.doubts):
            return
        if not self.checkpoints.steps() and (step := max([status.saved_step or 0, *resumed])):
            raise Refusal(
                f"The run saved step {step}, but {self.name}/checkpoints is empty or gone.",
                "Restore that folder, or start again in another --run-dir.",
            )

    def identity(self) -> str:
        """Follows from the first attempt, so it survives restarts and moving the folder."""
        first = json.dumps(self.attempts.read()[:1], sort_keys=True)
        return hashlib.sha256(first.encode()).hexdigest()[:16]

    def require_run_or_new(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise Refusal(f"{self.path} is a file.", "Give --run-dir a folder.")
        if self.lease.exists() or self.checkpoints.steps():
            return
        for path in (self.config, self.status, self.metrics.path, self.scores.path):
            if path.exists():
                raise Refusal(
                    f"{self.path} is not a run, and a run would overwrite its {path.name}.",
                    "Choose another --run-dir.",
                )


def numbered(first: Path, number: int) -> Path:
    """The folder of one of a script's several runs, which are counted from 1."""
    return first if number == 1 else Path(f"{os.path.normpath(first)}.run-{number}")
