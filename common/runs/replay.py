"""What `anyrank replay` asks of the ranks that it starts, and what they find."""

import math
import statistics
from pathlib import Path

from pydantic import BaseModel, ConfigDict

REPLAY_VARIABLE = "ANYRANK_REPLAY"


class Found(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class MicroResult(Found):
    index: int
    # None after a plain backward(), which does not show the loss.
    loss: float | None
    norm: float
    # How many times the phase's median its loss or its norm is, whichever is more.
    excess: float = 1.0


class PhaseResult(Found):
    """`worst_first` is empty if the phase raised an error."""

    name: str
    samples: list[list[str]]
    worst_first: list[MicroResult] = []


class Findings(Found):
    phases: list[PhaseResult] = []
    # By step: the metrics that it would have logged, and the values of its spikes.
    lines: dict[int, dict[str, float]] = {}
    spikes: dict[int, dict[str, float | None]] = {}


class ReplayPlan(BaseModel):
    """One start of the ranks, which look closely at `step` and leave after `until`."""

    scratch: Path
    step: int
    until: int
    saves: bool
    # The steps at which the run wrote a line of metrics.
    logged: set[int]
    # The number of a phase in `step`, and the micro-batch of it in which to stop.
    debug_at: tuple[int, int] | None = None

    @property
    def findings(self) -> Path:
        return self.scratch / "findings.json"

    def pictures_of(self, phase: int) -> Path:
        return self.scratch / f"worst-{phase}.png"

    def mark_of(self, micro_batch: int | str) -> Path:
        """It exists while that micro-batch is being computed."""
        return self.scratch / f"computing-{micro_batch}"

    def read_findings(self) -> Findings:
        found = self.findings
        return Findings.model_validate_json(found.read_bytes()) if found.exists() else Findings()


def worst_first(results: list[MicroResult]) -> list[MicroResult]:
    def excesses(values: list[float]) -> list[float]:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        # A GAN's loss may be about 0, or negative.
        usual, size = statistics.median_low(finite), statistics.median_low(map(abs, finite))
        size = size or max(map(abs, finite)) or 1.0
        return [1 + (v - usual) / size if math.isfinite(v) else math.inf for v in values]

    losses, norms = [result.loss or 0.0 for result in results], [r.norm for r in results]
    judged = [
        result.model_copy(update={"excess": max(of_loss, of_norm)})
        for result, of_loss, of_norm in zip(results, excesses(losses), excesses(norms), strict=True)
    ]
    return sorted(judged, key=lambda result: (-result.excess, -result.norm, result.index))
