"""Noticing a value that is far above what has been usual."""

from pydantic import BaseModel

_FEWEST_SEEN = 5
_DEVIATIONS = 10
_SMOOTHING = 0.05
# By what share of its usual size a spike is higher, at the least.
_LOSS_RISE, _NORM_RISE = 0.5, 4.0
GRADIENT_NORM = "grad_norm"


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
        # Or one spike would hide those that follow.
        gap, share = limit if is_spike else value - usual, max(_SMOOTHING, 1 / seen)
        deviation = self.deviation + share * (abs(gap) - self.deviation) if seen > 1 else 0.0
        vars(self).update(mean=usual + share * gap, deviation=deviation, seen=seen)
        return usual if is_spike else None
