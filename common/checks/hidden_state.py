"""A micro-batch must not depend on those before it, also through variables that nobody tracks.

Where the inner loop changes a variable, such as a counter, a list or an iterator, each rank now
and then computes its first micro-batch again. Most such variables only serve for printing.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from common.checks.inner_loop import MISSED
from common.checks.measure import Measure
from common.checks.variables import CONTAINERS, differing, digests_of, own_variables
from common.engine.hooks import Hook
from common.engine.session import Session
from common.errors import Failure
from common.state.generators import is_generator
from common.state.slots import refill
from common.step.batches import copy_of
from common.step.context import Share
from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.inspector import Inspector
from common.step.micro_batch import PROVISIONAL, MicroBatch
from common.step.step import Step
from common.text import some_of
from common.torch_internals import has_compiled

# By what share the result may differ: on a CPU, and on a GPU, whose kernels may add in any order.
_ON_CPU, _ON_GPU = 1e-5, 0.02


class HiddenState(Hook):
    """On one process there is no other rank to differ from, and the witness guards a resume."""

    def __init__(self, session: Session) -> None:
        self.session = session
        # For each phase, the variables that it changes.
        self.changing: dict[str, list[str]] = {}

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector | None:
        session, taken = self.session, step.index - self.session.first_step + 1
        settings, is_power_of_two = session.settings, taken & (taken - 1) == 0
        is_due = phase not in self.changing or (self.changing[phase] and is_power_of_two)
        varies = settings.sync_batch_norm or (settings.compile and not settings.deterministic)
        is_possible = session.world.size > 1 and not varies
        return _Again(self, phase, share) if is_due and is_possible and share else None


class _Again(Inspector):
    """It uses no collective of its own, and so may be on some ranks only."""

    def __init__(self, owner: HiddenState, phase: str, share: Share) -> None:
        self.owner, self.phase, self.index = owner, phase, min(share)
        self._data = copy_of(share[self.index])
        self._before = {} if phase in owner.changing else digests_of(_plain_variables())
        self._measure: Measure | None = None
        self._first: float | None = None
        self._is_provisional = self._is_repeated = False

    def begin(self, micro: MicroBatch) -> None:
        self._measure = Measure(micro) if micro.index == self.index else None

    def looks_at(self, index: int) -> bool:
        return index == self.index

    def see(self, gradients: Gradients) -> None:
        if self._measure:
            self._measure.see(gradients)

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        self._is_provisional |= any(key == PROVISIONAL for key, _, _ in reported)
        if self._measure and self._first is None:
            self._first = self._measure.value()

    def after_share(self) -> Iterator[tuple[int, Any]]:
        variables, first = _plain_variables(), self._first
        changed = differing(self._before, digests_of(variables))
        names = self.owner.changing.setdefault(self.phase, changed)
        if not names or first is None or self._is_provisional:
            return
        containers = [held for name in names if isinstance(held := variables.get(name), CONTAINERS)]
        kept = list(map(copy.copy, containers))
        yield self.index, self._data
        for container, items in zip(containers, kept, strict=True):
            refill(container, items)
        self._is_repeated = True

    def review(self, marks: Mapping[str, Tensor], means: Mapping[str, float], norm: float) -> None:
        # Not before, since a sharded model computes nonsense in a try that has lost a rank.
        first, names = self._first, self.owner.changing[self.phase]
        if first is None or not self._is_repeated or means.get(MISSED):
            return
        is_exact = self.owner.session.world.device.type == "cpu" and not has_compiled()
        tolerance = _ON_CPU if is_exact else _ON_GPU
        again = self._measure.value() if self._measure else None
        if (
            self._measure
            and again is not None
            and (not math.isclose(first, again, rel_tol=tolerance, abs_tol=tolerance / 10))
        ):
            raise Failure(
                f"A micro-batch's {self._measure.name} was {first:.6g}, and is {again:.6g} "
                "when it is computed again, so each rank would get its own result. "
                f"The inner loop changes these variables: {some_of(names)}.",
                "Count with step.index and step.micro.index, and give all data to run.steps(). "
                "Keep a pool or a queue in a buffer, and change it with anyrank.report().",
            )


def _plain_variables() -> dict[str, Any]:
    """Tensors are mostly the loop's own results, and generators are seeded for it."""
    variables = own_variables().items()
    return {name: v for name, v in variables if not (isinstance(v, Tensor) or is_generator(v))}
