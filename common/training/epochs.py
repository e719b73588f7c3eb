"""A run's steps, grouped for a script that has a loop over epochs."""

from collections.abc import Callable, Generator, Iterator

from common.errors import Failure
from common.step.step import Step
from common.training.loop_exit import LoopExit, loop_exit_kind

Steps = Generator[Step, None, None]


class Epoch(int):
    """Its number. What follows the loop over its `steps()` is part of the last of them."""

    _first: Step | None
    _rest: Steps
    _note_exception: Callable[[], None]
    _is_whole = False

    def steps(self) -> Iterator[Step]:
        """Those that are left of it."""
        step, self._first = self._first, None
        if step is None:
            raise Failure("epoch.steps() was called twice.", "Loop over it once in each epoch.")
        while step:
            try:
                yield step
            except GeneratorExit:
                if loop_exit_kind(own_frames=1) is LoopExit.EXCEPTION:
                    self._note_exception()
                raise
            step = None if step.every("1 epochs") else next(self._rest, None)
        self._is_whole = True


def epochs_of(
    steps: Steps, start: int, is_finished: Callable[[], bool], note_exception: Callable[[], None]
) -> Iterator[Epoch]:
    try:
        for first in steps:
            epoch = Epoch(first.epoch + start)
            epoch._first, epoch._rest, epoch._note_exception = first, steps, note_exception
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
