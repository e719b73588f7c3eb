"""Looking at single micro-batches of a phase, before they vanish in its sum."""

from collections.abc import Iterable
from typing import Any

from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.micro_batch import MicroBatch

# The index and the data of micro-batches that are computed only to be looked at.
Extras = Iterable[tuple[int, Any]]


class Inspector:
    """Of one phase on one rank. Either every rank has one for the phase, or none has."""

    def before_share(self) -> Extras:
        return ()

    def begin(self, micro: MicroBatch) -> None:
        """Its code is about to run."""

    def see(self, gradients: Gradients) -> None:
        """Whole gradients of the current micro-batch. A sharded model's come block by block."""

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        """All of its gradients have been seen."""

    def after_share(self) -> Extras:
        return ()
