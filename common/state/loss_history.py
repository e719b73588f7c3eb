"""Noticing a loss that spikes or runs away, and remembering the last step from before."""

from pydantic import BaseModel

# Of the first loss, or of 1 if that is more: healthy losses may start near 0 and then swing.
_RAISED, _DIVERGED = 10, 1000
_CALM = 3
_TREND_SMOOTHING = 0.02
_FEWEST_SEEN = 5
_DEVIATIONS = 10
_LEVEL_SMOOTHING = 0.05
# By what share of its usual size a spike is higher, at the least.
_LOSS_RISE, _NORM_RISE = 0.5, 4.0
GRADIENT_NORM = "grad_norm"


class Trend(BaseModel):
    """Of one phase's loss, by magnitude."""

    first: float
    level: float
    calm_step: int
    is_raised: bool = False
    is_diverged: bool = False
    # The last calm step before the latest divergence. It stays, since the damage may too.
    diverged_after: int | None = None

    def observe(self, size: float, step: int) -> bool:
        """Whether the loss has diverged just now."""
        scale = max(self.first, 1)
        self.is_raised = size > _RAISED * scale
        if not self.is_raised:
            self.is_diverged = False
            self.calm_step = step if size <= _CALM * self.level else self.calm_step
            self.level += _TREND_SMOOTHING * (size - self.level)
        elif size > _DIVERGED * scale and not self.is_diverged:
            self.is_diverged, self.diverged_after = True, self.calm_step
            return True
        return False

    @property
    def steps_to_keep(self) -> set[int]:
        steps = {self.diverged_after, self.calm_step if self.is_raised else None}
        return {step for step in steps if step is not None}


class Level(BaseModel):
    """A running mean, and the mean distance from it."""

    mean: float = 0
    deviation: float = 0
    seen: int = 0

    def observe(self, name: str, value: float) -> float | None:
        """The usual value, if this one is a spike."""
        usual, seen = self.mean, self.seen + 1
        rise = _NORM_RISE if name.endswith(GRADIENT_NORM) else _LOSS_RISE
        limit = max(_DEVIATIONS * self.deviation, rise * abs(usual))
        is_spike = seen > _FEWEST_SEEN and value - usual > limit > 0
        # Cap the step, so that one spike does not hide the next.
        gap, share = limit if is_spike else value - usual, max(_LEVEL_SMOOTHING, 1 / seen)
        deviation = self.deviation + share * (abs(gap) - self.deviation) if seen > 1 else 0.0
        vars(self).update(mean=usual + share * gap, deviation=deviation, seen=seen)
        return usual if is_spike else None
