"""Budgets and intervals, in steps, epochs or kimg."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from common.errors import Refusal
from common.settings.schema import Span, parse_span, samples_in
from common.state.progress import Progress


@dataclass(frozen=True)
class Schedule:
    budget: Span
    dataset_size: int
    samples_per_step: int
    # Where epochs differ in size: the count of samples as if all had `dataset_size`.
    evened: Callable[[int], int] = int

    def total_steps(self, progress: Progress) -> int:
        """The step at which the budget is spent, if the batch stays as it is."""
        amount, unit = _measure(self.budget, self.dataset_size)
        if unit == "steps":
            return amount
        left = amount - (self.evened(progress.samples) if unit == "epochs" else progress.samples)
        return progress.step + math.ceil(left / self.samples_per_step)

    def epoch_of(self, samples: int) -> int:
        return self.evened(samples) // _known(self.dataset_size)

    def is_finished(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps(progress)

    def is_due_next(self, interval: int | str | None, step: int, samples: int) -> bool:
        """Whether the step after these completes the interval or, without one, the run."""
        after = Progress(step=step + 1, samples=samples + self.samples_per_step)
        return self.is_finished(after) if interval is None else self.is_due(interval, after)

    def is_due(self, interval: Span, progress: Progress) -> bool:
        """Whether the step just taken reached a multiple of `interval`."""
        amount, unit = _measure(interval, self.dataset_size)
        before, now = progress.samples - self.samples_per_step, progress.samples
        if unit == "steps":
            before, now = progress.step - 1, progress.step
        elif unit == "epochs":
            before, now = self.evened(before), self.evened(now)
        return amount > 0 and now // amount > before // amount


@lru_cache(typed=True)
def _measure(span: Span, dataset_size: int) -> tuple[int, str]:
    size = _known(dataset_size) if parse_span(span)[1] == "epochs" else 0
    amount = samples_in(span, per_step=1, per_epoch=size)
    return math.ceil(round(amount, 6)), parse_span(span)[1]


def _known(dataset_size: int) -> int:
    if not dataset_size:
        raise Refusal(
            "The data has no length, so there are no epochs to count.",
            "Count in steps or kimg, or give a stream as anyrank.Stream(dataset, length=N).",
        )
    return dataset_size
