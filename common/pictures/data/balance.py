"""Drawing pictures so that their classes have chosen frequencies."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from common.settings.schema import Section

Frequencies = Literal["data", "balanced", "tempered"]


class ClassSettings(Section):
    real: Frequencies = "data"
    """How often each class is shown: as in the data, all equally, or tempered between the two."""
    fake: Frequencies = "balanced"
    """The same choice for the conditions of generated pictures in training."""
    temperature: PositiveFloat = 2.0
    """A tempered class has a frequency proportional to its count to the power 1/temperature."""


class Drawing:
    """Draws a class, then one of its members, with replacement."""

    def __init__(
        self,
        labels: np.ndarray,
        frequencies: Frequencies,
        temperature: float,
        among: np.ndarray | None = None,
    ) -> None:
        members = np.arange(len(labels)) if among is None else among
        self._members = members[np.argsort(labels[members], kind="stable")]
        self._counts = counts = np.bincount(labels[members])
        power = {"data": 1.0, "balanced": 0.0, "tempered": 1 / temperature}[frequencies]
        weights = np.where(counts > 0, (counts / counts.max()) ** power, 0.0)
        self.probabilities = weights / weights.sum()
        self._starts = counts.cumsum() - counts

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Indices of pictures."""
        classes = rng.choice(len(self._counts), count, p=self.probabilities)
        return self._members[self._starts[classes] + rng.integers(self._counts[classes])]
