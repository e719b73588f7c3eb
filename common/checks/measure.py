"""One number for what a micro-batch has computed."""

import math

from torch import Tensor

from common.state.norms import norms_of
from common.step.gradients import Gradients
from common.step.micro_batch import MicroBatch


class Measure:
    """Its loss or, where anyrank is not told of that, its gradient's norm."""

    def __init__(self, micro: MicroBatch) -> None:
        self.micro = micro
        self._norms: list[Tensor] = []

    @property
    def is_norm(self) -> bool:
        return not self.micro._losses

    @property
    def name(self) -> str:
        return "gradient's norm" if self.is_norm else "loss"

    def see(self, gradients: Gradients) -> None:
        if self.is_norm:
            self._norms += norms_of(list(gradients.values()))

    def value(self) -> float | None:
        """None if there is none, or it is not finite."""
        if self.is_norm:
            value = math.hypot(*sorted(map(float, self._norms))) if self._norms else math.nan
        else:
            value = sum(map(float, self.micro._losses.values()))
        return value if math.isfinite(value) else None
