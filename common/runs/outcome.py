"""How one attempt ended, for launchers and scripts: torchrun hides its workers' exit statuses."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from common.errors import ExitStatus
from common.files import write_atomically

OUTCOME_VARIABLE = "ANYRANK_OUTCOME_FILE"
# Set by launchers that never restart healthy workers, so that a signal means what it says.
SIGNALS_ARE_FINAL_VARIABLE = "ANYRANK_SIGNALS_ARE_FINAL"


class Culprit(BaseModel, frozen=True):
    """A card that has computed wrongly or, without GPUs, a node."""

    host: str
    gpu_uuid: str | None = None
    # What the last attempt that had it called it, such as "cuda:1 (card 7)".
    device: str = "cpu"

    @property
    def name(self) -> str:
        return self.gpu_uuid or self.host

    def __str__(self) -> str:
        return f"{self.device} on {self.host}" if self.gpu_uuid else f"the node {self.host}"


class Outcome(BaseModel):
    """An attempt that was killed leaves the state `running`."""

    state: Literal["running", "finished", "stopped", "refused", "failed"]
    reason: str | None = None
    step: int | None = None
    run_dir: str | None = None
    # Whether a scheduler should start the same command again.
    retry: bool = False
    # If it was refused for these, it can start again without them.
    faulty: list[Culprit] = []

    @property
    def exit_status(self) -> ExitStatus:
        return ExitStatus.FAILED if self.state == "running" else ExitStatus[self.state.upper()]

    @classmethod
    def read(cls, path: Path) -> "Outcome | None":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None

    def publish(self) -> None:
        if name := os.environ.get(OUTCOME_VARIABLE):
            self._write(Path(name))

    def forbid_restart_if_final(self) -> None:
        signals_are_final = bool(os.environ.get(SIGNALS_ARE_FINAL_VARIABLE))
        stopped_for_good = self.state == "stopped" and (not self.retry or signals_are_final)
        if (self.state == "refused" or stopped_for_good) and (path := _agent_memo()):
            self._write(path)

    def _write(self, path: Path) -> None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, self.model_dump_json(indent=1) + "\n")


def final_outcome_of_this_launch() -> Outcome | None:
    """The refusal or stop after which torchrun started this worker again, if there was one."""
    path = _agent_memo()
    return Outcome.read(path) if path else None


def _agent_memo() -> Path | None:
    # <the agent's own log folder>/attempt_N/<local rank>/error.json
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if len(error_file.parents) > 2 and error_file.parents[1].name.startswith("attempt_"):
        return error_file.parents[2] / "anyrank-outcome.json"
    return None
