"""A run's steps, grouped for a script that has a loop over epochs."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from common.engine.session import Session
from common.errors import Failure
from common.step.seeds import reseed
from common.step.step import Step
from common.training.loop_exit import LoopExit, loop_exit_kind

Steps = Generator[Step, None, None]


@dataclass(frozen=True)
class EpochHost:
    """What epochs need of their Run."""

    session: Session
    is_finished: Callable[[], bool]
    note_exception: Callable[[], None]
    # Undoes what the code at the top of an epoch has done a second time.
    restore: Callable[[], None]

    def seed(self, *position: int | str) -> None:
        reseed(self.session.world.device, self.session.settings.seed, *position)


class Epoch(int):
    """Its number. What follows the loop over its `steps()` is part of the last of them."""

    _first: Step | None
    _rest: Steps
    _host: EpochHost
    _is_whole = False

    def steps(self) -> Iterator[Step]:
        """Those that are left of it."""
        step, self._first, host = self._first, None, self._host
        if step is None:
            raise Failure("epoch.steps() was called twice.", "Loop over it once in each epoch.")
        if step.index and not host.session.is_due("1 epochs"):
            host.restore()
        host.seed(step.index)
        while step:
            try:
                yield step
            except GeneratorExit:
                if loop_exit_kind(own_frames=1) is LoopExit.EXCEPTION:
                    host.note_exception()
                raise
            step = None if step.every("1 epochs") else next(self._rest, None)
        self._is_whole = True


def epochs_of(steps: Steps, start: int, host: EpochHost) -> Iterator[Epoch]:
    try:
        for first in steps:
            epoch = Epoch(first.epoch + start)
            epoch._first, epoch._rest, epoch._host = first, steps, host
            # A resume in mid-epoch then draws there what the epoch's first step did.
            host.seed("epoch", first.epoch)
            yield epoch
            if not (epoch._is_whole or host.is_finished()):
                steps.throw(
                    Failure(
                        f"The loop over the steps of epoch {epoch} did not run to its end.",
                        "To finish the run, break out of the loop over epochs too.",
                    )
                )
    finally:
        # Here and now, since `steps` looks at the script's frame to tell a break from an error.
        steps.close()
