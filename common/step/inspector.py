"""Looking at single micro-batches of a phase, before they vanish in its sum."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.micro_batch import MicroBatch

# The index and the data of micro-batches that are computed only to be looked at.
Extras = Iterable[tuple[int, Any]]


class Inspector:
    """Of one try at a phase on one rank. All ranks must agree on its attributes below."""

    # Whether the gradient sum may begin while the last backward pass is running.
    allows_overlap = True
    # Whether `wants_repeat` is so likely that data which earlier phases have used is kept for it.
    may_repeat = False
    # If set, the attempt ends after `before_share`.
    halts = False

    def open(self, position: tuple[int | str, ...]) -> None:
        """Comes first. `position` seeds the phase."""

    def before_share(self) -> Extras:
        return ()

    def computing(self, micro: MicroBatch) -> AbstractContextManager[object]:
        """Goes round its code. Unlike the next three methods, also round that of a draft."""
        return nullcontext()

    def begin(self, micro: MicroBatch) -> None:
        """Its code is about to run."""

    def looks_at(self, index: int) -> bool:
        """Whether `see` needs that micro-batch's gradients apart from the others'."""
        return type(self).see is not Inspector.see

    def see(self, gradients: Gradients) -> None:
        """Whole gradients of the current micro-batch. A sharded model's come block by block."""

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        """All of its gradients have been seen."""

    def rewind(self, micro: MicroBatch) -> None:
        """Its code will run again."""

    def on_whole_batch(self, micro: MicroBatch) -> AbstractContextManager[object]:
        """Goes round the part of its code that sees the global batch."""
        return nullcontext()

    def after_share(self) -> Extras:
        return ()

    def review(self, marks: Mapping[str, Tensor], means: Mapping[str, float], norm: float) -> None:
        """Gets all ranks' rows under keys that begin with MARK, their means, and the sum's norm.

        It may use collectives. It must change nothing, since ranks may yet be lost.
        """

    def wants_repeat(self) -> bool:
        """Called once all ranks have reviewed the try, and must give the same on all."""
        return False

    def commit(self) -> None:
        """Called if the phase commits."""
