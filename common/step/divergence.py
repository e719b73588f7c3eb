"""Noticing a loss that runs away, and remembering the last step from before."""

from pydantic import BaseModel

# Of the first loss, or of 1 if that is more: healthy losses may start near 0 and then swing.
_RAISED, _DIVERGED = 10, 1000
_CALM = 3
_SMOOTHING = 0.02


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
            self.level += _SMOOTHING * (size - self.level)
        elif size > _DIVERGED * scale and not self.is_diverged:
            self.is_diverged, self.diverged_after = True, self.calm_step
            return True
        return False

    @property
    def steps_to_keep(self) -> set[int]:
        steps = {self.diverged_after, self.calm_step if self.is_raised else None}
        return {step for step in steps if step is not None}
