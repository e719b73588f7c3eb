"""How one micro-batch is run. The `compile` setting has other ways than this eager one."""

from collections.abc import Iterator

from common.step.micro_batch import MicroBatch
from common.step.phase import Phase, Work


class Runner:
    # Whether the gradient sum may begin while the last backward pass is running.
    allows_overlap = True

    def tries(self, phase: Phase, micro: MicroBatch) -> Iterator[None]:
        """Yields while the micro-batch's code runs, and again if that must run once more."""
        yield

    def run(self, phase: Phase, work: Work, micro: MicroBatch) -> None:
        """For code that is given as a function, and not as the body of a loop."""
        for _ in self.tries(phase, micro):
            phase.differentiate(work, micro)
