"""A program that is ready for its next step, with its state and its place in the run."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from common.data.loader import Loader
from common.data.probe import Probe
from common.distributed.world import World
from common.engine.program import Program
from common.runs.manifest import Manifest
from common.settings.run import DataSettings, RunSettings, ScoreSettings
from common.state.hyperparameters import Changes
from common.state.progress import Progress
from common.state.state import State
from common.step.schedule import Schedule

_STOP_RULES = {f"scores.{name}" for name in ScoreSettings.model_fields}

log = logging.getLogger("anyrank")


@dataclass
class Session:
    program: Program
    world: World
    settings: RunSettings
    preset: str | None
    changes: Changes
    state: State
    progress: Progress
    schedule: Schedule
    # The checkpoint or file that `init_from` meant, if this attempt begins with it.
    weights_from: Path | None = None
    # On rank 0: what tells this data from other, and whether the checkpoint had other data.
    probe: Probe | None = None
    # That is None where it cannot be told.
    has_other_data: bool | None = False
    # What was changed on purpose since the checkpoint, and may change the results.
    edits: list[str] = field(default_factory=list)
    # What goes untrained or unsaved. `anyrank verify` fails on these.
    omissions: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    # Spikes and skipped updates that have not been written down yet.
    events: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.first_step = self.progress.step

    @property
    def workers(self) -> int:
        """A DataLoader's own number counts unless the setting was changed."""
        asked, usual = self.settings.data.workers, self.program.data.usual_workers
        return usual if usual is not None and asked == DataSettings().workers else asked

    @property
    def has_other_scoring_method(self) -> bool:
        return any(key.startswith("scores.") for key in self.changes.keys() - _STOP_RULES)

    @cached_property
    def loader(self) -> Loader:
        data, batches, now = self.program.data, self.program.batches_per_step, self.progress
        place = now.samples, self.workers, now.step, now.earlier_batch
        return Loader(data, self.world, self.settings, batches, *place)

    def is_due(self, interval: int | str) -> bool:
        """Whether the step just taken reached a multiple of the interval."""
        return self.schedule.is_due(interval, self.progress)

    def note_omissions(self, *sentences: str) -> None:
        """Warns of each one once."""
        for sentence in sentences:
            if sentence not in self.omissions:
                self.omissions.append(sentence)
                log.warning("%s", sentence)

    def manifest(self) -> Manifest:
        return Manifest(
            trainer=self.program.name,
            preset=self.preset,
            step=self.progress.step,
            progress=self.progress.model_copy(update={"notes": self.program.notes()}, deep=True),
            config=self.program.settings.model_dump(mode="json"),
            data=self.program.data.facts,
        )
