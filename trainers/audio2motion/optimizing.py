"""AdamW with a schedule that follows from the step, and gradient clipping."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from anyrank import Loss, MicroBatch, Section, Step


class OptimizerSettings(Section):
    lr: PositiveFloat = 1e-4
    """AdamW's learning rate."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """Decay of its mean squared gradient."""
    weight_decay: NonNegativeFloat = 0
    """Its decay of the weights."""
    warmup: NonNegativeInt = 0
    """Steps over which the rate rises from nothing."""
    milestones: tuple[PositiveInt, ...] = ()
    """Steps at which the rate is multiplied by `gamma`."""
    gamma: PositiveFloat = 0.1
    """The factor at each milestone."""
    anneal: PositiveInt | None = None
    """The rate falls evenly to 0 at this step, which `steps` cannot then exceed; null for never."""
    clip: PositiveFloat | None = None
    """Limit of the gradient's norm; null for none."""

    def rate_at(self, index: int) -> float:
        rising = min(1, (index + 1) / (self.warmup + 1))
        falling = max(0, 1 - index / self.anneal) if self.anneal else 1
        return self.lr * rising * falling * self.gamma ** sum(index >= m for m in self.milestones)


class ScheduledAdamW(torch.optim.AdamW):
    """`first_step` is the step of the run at which the schedule begins."""

    def __init__(
        self, network: nn.Module, settings: OptimizerSettings, first_step: int = 0
    ) -> None:
        betas, decay = (0.9, settings.beta2), settings.weight_decay
        super().__init__(network.parameters(), settings.lr, betas, weight_decay=decay, fused=True)
        self.settings = settings
        self.first_step = first_step

    def run(self, step: Step, name: str, loss: Callable[[MicroBatch], Loss]) -> None:
        self.param_groups[0]["lr"] = self.settings.rate_at(step.index - self.first_step)
        step.optimize(name, loss, self, before_update=self._clip)

    def _clip(self) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.settings.clip)
