"""An error in `run.evaluate()` must cost no step, although it comes in the middle of one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from common.distributed import activity
from common.errors import ExplainedError, Failure, is_transient
from common.recovery.diagnosis import explain_error
from common.state.progress import Progress
from common.step.schedule import Schedule
from common.step.step import Step


class EvaluationForecast:
    """Tells whether the next step may evaluate, so that the step before it can be saved."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        # The intervals that the script asks about, and those that came without an evaluation.
        self._asked: set[int | str | None] = set()
        self._harmless: set[int | str | None] = set()
        self._last_step, self._next_step = 0, 0

    def after_step(self, step: Step, progress: Progress, has_evaluated: bool) -> bool:
        self._asked |= step.asked.keys()
        if has_evaluated:
            self._last_step, self._next_step = progress.step, 2 * progress.step - self._last_step
        else:
            self._harmless |= {interval for interval, is_due in step.asked.items() if is_due}
        return self._next_step == progress.step + 1 or any(
            self.schedule.is_due_next(interval, progress.step, progress.samples)
            for interval in self._asked - self._harmless
        )


class MissingScores(Mapping[str, Any]):
    """What a failed evaluation returns, so that its step can end. They can only be printed."""

    def __getitem__(self, name: str) -> "MissingScores":
        return self

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def __format__(self, _spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "(the evaluation failed)"

    def _refuse(self) -> NoReturn:
        raise TypeError("the evaluation failed, so it has no scores")


@contextmanager
def explained_to_all() -> Iterator[None]:
    """Turns an error that would recur into one that every rank learns of, and can outlive."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ExplainedError) or is_transient(error):
            raise
        incident = explain_error(error, "run.evaluate()", f"step {activity.current.step}")
        raise Failure(incident.headline, incident.details) from error
