"""One training step as a trainer sees it: a sequence of phases over the global batch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from common.step.phase import Loss, MicroBatch, Phase, StepContext
from common.step.seeds import reseed


class Step:
    """Random numbers drawn between phases depend on the step alone, so every rank gets the same.

    `index` counts from 0, and `samples_seen` is the number of samples used before this step.
    """

    def __init__(self, context: StepContext, batches: Sequence[Mapping[int, Any]]) -> None:
        self.index = context.progress.step
        self.samples_seen = context.progress.samples
        self._context = context
        self._batches = batches
        self._phases: Counter[str] = Counter()
        reseed(context.world.device, context.settings.seed, self.index)

    def optimize(
        self,
        name: str,
        loss: Callable[[MicroBatch], Loss],
        *optimizers: Optimizer,
        batch: int = 0,
        weight: float = 1.0,
        before_update: Callable[[], object] | None = None,
    ) -> bool:
        """Average the gradient of `loss` over all micro-batches, then step the optimisers.

        `loss` returns the mean loss of one micro-batch, or named terms that are added up.
        `batch` says which of the step's global batches it sees. `weight` multiplies the gradient
        but not the logged value. `before_update` may adjust the averaged gradients.

        Returns False if something was not finite, in which case no state has changed.
        """
        if not optimizers:
            raise TypeError("optimize() needs an optimiser; gather() runs a phase without one")
        with record_function(f"phase {name}"):
            return self._phase(name, batch, optimizers).run(loss, weight, before_update)

    def gather(self, name: str, work: Callable[[MicroBatch], None], *, batch: int = 0) -> bool:
        """Run `work` on all micro-batches without gradients, and apply what it reports."""
        with record_function(f"phase {name}"):
            return self._phase(name, batch, ()).run(work)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a value that belongs to the whole step, such as a schedule's, to the metrics."""
        self._context.progress.log(name, float(value))

    def _phase(self, name: str, batch: int, optimizers: Sequence[Optimizer]) -> Phase:
        if not 0 <= batch < len(self._batches):
            raise IndexError(f"batch={batch}, but batches_per_step is {len(self._batches)}")
        self._phases[name] += 1
        return Phase(self._context, name, self._phases[name], self._batches[batch], optimizers)
