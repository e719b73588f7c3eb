"""A run's steps, grouped for a script that has a loop over epochs."""

from collections.abc import Callable, Generator, Iterator

from common.errors import Failure
from common.step.step import Step

Steps = Generator[Step, None, None]


class Epoch(int):
    """Its number. What follows the loop over its `steps()` is part of the last of them."""

    _first: Step | None
    _rest: Steps
    _is_whole = False

    def steps(self) -> Iterator[Step]:
        """Those that are left of it."""
        step, self._first = self._first, None
        if step is None:
            raise Failure("epoch.steps() was called twice.", "Loop over it once in each epoch.")
        while step:
            yield step
            step = None if step.every("1 epochs") else next(self._rest, None)
        self._is_whole = True


def epochs_of(steps: Steps, start: int, is_finished: Callable[[], bool]) -> Iterator[Epoch]:
    try:
        for first in steps:
            epoch = Epoch(first.epoch + start)
            epoch._first, epoch._rest = first, steps
            yield epoch
            if not (epoch._is_whole or is_finished()):
                steps.throw(
                    Failure(
                        f"The loop over the steps of epoch {epoch} did not run to its end.",
                        "To finish the run, break out of the loop over epochs too.",
                    )
                )
    finally:
        # Here and now, since `steps` looks at the script's frame to tell a break from an error.
        steps.close()
