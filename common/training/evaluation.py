"""An error in `run.evaluate()` must cost no step, although it comes in the middle of one."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from common.distributed import activity
from common.engine.hooks import Hook
from common.engine.session import Session
from common.errors import ExplainedError, Failure, is_transient
from common.recovery.diagnosis import explain_error
from common.state.fingerprint import Fingerprints, changed_parts
from common.step.step import Step


class Evaluations(Hook):
    """Has the step before an evaluation saved, where it can foresee one.

    After any other evaluation that fails, it has that step end, be saved and be the last.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.error: ExplainedError | None = None
        self.has_evaluated = False
        self._scores = MissingScores()
        self._at_failure: Fingerprints = {}
        # The intervals that the script asks about, and those that came without an evaluation.
        self._asked: set[int | str | None] = set()
        self._harmless: set[int | str | None] = set()
        self._last_step, self._next_step = 0, 0

    def note_failure(self, error: ExplainedError, now: Fingerprints) -> "MissingScores":
        if not self.error:
            self.error, self._at_failure = error, now
        self.reason_to_stop = "an evaluation failed"
        return self._scores

    def require_unaffected(self, fingerprints: Callable[[], Fingerprints]) -> None:
        """A step is not saved if a missing score may have had a part in its state."""
        if self.error and self._scores.is_used and changed_parts(self._at_failure, fingerprints()):
            raise self.error

    def raise_any_failure(self) -> None:
        """Call this once the step has ended."""
        error, self.error = self.error, None
        if error:
            step = self.session.progress.step
            raise Failure(error.cause, f"{error.remedy}\nStep {step} ended without scores.")

    def after_step(self, step: Step) -> bool:
        progress, has_evaluated, self.has_evaluated = (
            self.session.progress,
            self.has_evaluated,
            False,
        )
        self._asked |= step.asked.keys()
        if has_evaluated:
            self._last_step, self._next_step = progress.step, 2 * progress.step - self._last_step
        else:
            self._harmless |= {interval for interval, is_due in step.asked.items() if is_due}
        return self._next_step == progress.step + 1 or any(
            self.session.schedule.is_due_next(interval, progress.step, progress.samples)
            for interval in self._asked - self._harmless
        )


class MissingScores(Mapping[str, Any]):
    """What a failed evaluation returns, so that its step can end. Each counts as NaN."""

    is_used = False

    def __float__(self) -> float:
        self.is_used = True
        return math.nan

    def _compare(self, _other: object) -> bool:
        self.is_used = True
        return False

    def _compute(self, _other: object = None) -> "MissingScores":
        return self

    __lt__ = __le__ = __gt__ = __ge__ = _compare
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _compute
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __round__ = _compute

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
