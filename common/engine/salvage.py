"""Telling whether the state is still that of the last whole step, so that a failure can save it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from common.engine.session import Session
from common.state.fingerprint import Fingerprinter, Fingerprints, changed_parts

log = logging.getLogger("anyrank")


class ChangeGuard:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._fingerprinter = Fingerprinter()
        self.at_this_step: Fingerprints = {}
        self.at_last_step: Fingerprints = {}
        self._before_side_work: Fingerprints = {}
        self._scored: Fingerprints | None = {}

    def everything(self) -> Fingerprints:
        return self._fingerprinter.of(self.session.trainer.state())

    def weights(self) -> Fingerprints:
        parts = self.session.trainer.state().items()
        return self._fingerprinter.of({n: p for n, p in parts if isinstance(p, nn.Module | Tensor)})

    def begin_step(self) -> None:
        # No rank can save a sharded state alone, so it is not worth the time.
        if not self.session.sharded:
            self.at_last_step, self.at_this_step = self.at_this_step, self.everything()

    def is_unchanged(self, in_step: bool) -> bool:
        if in_step and changed_parts(self.at_this_step, self.everything()):
            return False
        return self.has_same_weights()

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Goes round work that may swap weights, and fail before it has swapped them back."""
        outer = self._before_side_work
        self._before_side_work = outer or self.weights()
        yield
        self._before_side_work = outer

    def has_same_weights(self) -> bool:
        return not (
            self._before_side_work and changed_parts(self._before_side_work, self.weights())
        )

    def note_scored(self) -> None:
        if self._scored is not None:
            self._scored = self.weights()

    def warn_unless_as_scored(self) -> None:
        """Warns once. Swapping in an average for the evaluation is usual, but easily forgotten."""
        if self._scored and changed_parts(self._scored, self.weights()):
            self._scored = None
            log.warning(
                "The weights changed after run.evaluate(best=...), and checkpoints hold those of "
                "the step's end. After run.restore(), repeat any swap such as optimizer.eval()."
            )
