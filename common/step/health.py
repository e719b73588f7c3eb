"""What a phase's loss and gradient say of the run: spikes, divergence and skipped updates."""

import logging
import math
from typing import Any

from common.errors import Failure
from common.state.loss_history import GRADIENT_NORM, Level, Trend
from common.state.progress import UNASKED
from common.step.context import StepContext

log = logging.getLogger("anyrank")


class Health:
    """Of one phase. `label` is what messages call it."""

    def __init__(self, context: StepContext, name: str, label: str) -> None:
        self.context = context
        self.progress = context.progress
        self.name = name
        self.label = label
        self.step = context.progress.step + 1

    def note_update(self, loss: float | None, norm: float, largest: float) -> None:
        """`largest` is the gradient's largest element."""
        prefix = self.name and f"{self.name}/"
        if scaler := self.context.own_scaler:
            norm, largest = (value / scaler.get_scale() for value in (norm, largest))
        if math.isfinite(norm):
            self.progress.log(UNASKED + prefix + GRADIENT_NORM, norm)
            self._watch_for_spike(prefix + GRADIENT_NORM, norm)
        if loss is not None:
            self._watch_for_spike(f"{prefix}loss", loss)
        self._watch_for_divergence(*(("gradient", largest) if loss is None else ("loss", loss)))

    def note_skip(self, culprits: str, is_scaled: bool) -> None:
        progress, what = self.progress, f"{culprits} of {self.label}"
        progress.skipped_updates += 1
        if (scaler := self.context.own_scaler) and scaler.get_scale() > 1:
            log.debug("Overflow in %s, at the loss scale %g.", what, scaler.get_scale())
            return
        if is_scaled and progress.loss_scale.back_off():
            log.debug("Overflow in %s: the loss scale is now %g.", what, progress.loss_scale.value)
            return
        streak = progress.skips_in_a_row[self.name] = progress.skips_in_a_row.get(self.name, 0) + 1
        if streak >= self.context.settings.max_skips:
            raise Failure(
                f"Not finite {streak} times in a row, up to step {self.step}: {what}.",
                "Check the data, lower the learning rate or use --set precision=fp32; then resume.",
            )
        if streak == 1:
            log.warning("Not finite at step %d: %s. Update skipped.", self.step, what)
            self._record(name=what, value=None)

    def _watch_for_spike(self, name: str, value: float) -> None:
        levels = self.progress.levels
        level = levels.get(name) or levels.setdefault(name, Level())
        if (usual := level.observe(name, value)) is not None:
            log.debug("A spike at step %d: %s is %.3g, not %.3g.", self.step, name, value, usual)
            self._record(name=name, value=value, usual=usual)

    def _record(self, **facts: Any) -> None:
        self.context.events.append({"step": self.step, **facts})

    def _watch_for_divergence(self, what: str, size: float) -> None:
        trends = self.progress.trends
        if not (trend := trends.get(self.name)):
            trends[self.name] = Trend(first=abs(size), level=abs(size), calm_step=self.step)
        elif trend.observe(abs(size), self.step):
            log.warning(
                "Diverging: the %s of %s is %.3g at step %d, and was about %.3g up to step %d. "
                "The last checkpoint from before is kept.",
                *(what, self.label, size, self.step, trend.level, trend.calm_step),
            )
