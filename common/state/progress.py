"""The counters of a run. They are equal on every rank, and saved with every checkpoint."""

from typing import Any

from pydantic import BaseModel

from common.state.loss_history import Level, Trend

# Starts the names of metrics that the engine logs by itself.
UNASKED = "(anyrank) "
# Names the part of a checkpoint with the modules' attributes, as no tracked object can be named.
ATTRIBUTES = "module-attributes"
_GROWTH_INTERVAL = 2000
_SCALES = (1.0, 2.0**24)


class LossScale(BaseModel):
    """The factor that keeps fp16 gradients from underflowing."""

    value: float = 2.0**14
    clean_updates: int = 0

    def grow(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= _GROWTH_INTERVAL:
            self.value, self.clean_updates = min(self.value * 2, _SCALES[1]), 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is at its floor, so that it cannot be what overflowed."""
        could_fall = self.value > _SCALES[0]
        self.value, self.clean_updates = max(self.value / 2, _SCALES[0]), 0
        return could_fall


class StreamMark(BaseModel):
    """How many items and whole passes of a stream had been read, and its state if it has one."""

    position: int = 0
    passes: int = 0
    state: Any = None


class StreamPlace(BaseModel):
    """Where a step began, and what it read. A resume reads those items again, to be sure."""

    step: StreamMark
    pass_start: StreamMark
    count: int
    digest: str


class ListedEpoch(BaseModel):
    """An epoch of a script's own sampler: its positions, and how many of its items are used."""

    epoch: int
    start: int
    end: int
    used: int = 0
    digest: str = ""
    # If so, a resume must run the sampler through the epochs before.
    has_memory: bool = False


class EarlierBatch(BaseModel):
    """The sizes with which an epoch began. They decide its order up to the position `end`."""

    batch: int
    micro_batch: int
    end: int


class Progress(BaseModel):
    step: int = 0
    samples: int = 0
    skipped_updates: int = 0
    skips_in_a_row: dict[str, int] = {}
    loss_scale: LossScale = LossScale()
    # The optimised parameters that have not had a gradient yet. None before the first step.
    without_gradient: list[str] | None = None
    # Sum and count of each logged value since the last line of metrics.
    logged: dict[str, tuple[float, int]] = {}
    trends: dict[str, Trend] = {}
    # What is usual for each phase's loss and gradient norm.
    levels: dict[str, Level] = {}
    stream: StreamPlace | None = None
    listed: ListedEpoch | None = None
    earlier_batch: EarlierBatch | None = None
    # In a checkpoint, for a library's loop: what its rank 0 needs to find its place again.
    notes: str | None = None

    @property
    def healthy_steps(self) -> set[int]:
        """The last ones before a loss rose. Their checkpoints are kept."""
        return {step for trend in self.trends.values() for step in trend.steps_to_keep}

    def log(self, name: str, value: float) -> None:
        total, count = self.logged.get(name, (0.0, 0))
        self.logged[name] = (total + value, count + 1)

    def take_means(self) -> dict[str, float]:
        logged, self.logged = self.logged, {}
        # A script's own metric of that name comes later, and so wins.
        ours_first = sorted(logged.items(), key=lambda item: not item[0].startswith(UNASKED))
        means = {name.removeprefix(UNASKED): total / count for name, (total, count) in ours_first}
        return dict(sorted(means.items()))
