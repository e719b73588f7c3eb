"""What the phases of every step share."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch

from common.distributed.world import World
from common.state.names import StateNames
from common.state.progress import Progress
from common.step.overlap import Forecast
from common.step.report_pool import ReportPool
from common.step.schedule import Schedule
from common.step.stock_layers import StockLayers

# A rank's micro-batches of one global batch, by index.
Share = Mapping[int, Any]

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepSettings(Protocol):
    """All that a step reads of a run's settings."""

    @property
    def seed(self) -> int: ...
    @property
    def micro_batch(self) -> int: ...
    @property
    def micro_batches(self) -> int: ...
    @property
    def precision(self) -> str: ...
    @property
    def deterministic(self) -> bool: ...
    @property
    def sync_batch_norm(self) -> bool: ...
    @property
    def overlap(self) -> bool: ...
    @property
    def max_skips(self) -> int: ...
    @property
    def skip_steps(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class StepContext:
    world: World
    settings: StepSettings
    names: StateNames
    progress: Progress
    schedule: Schedule | None = None
    autocasts: bool = True
    allows_overlap: bool = True
    # Spikes and skipped updates that have not been written down yet.
    events: list[dict[str, Any]] = field(default_factory=list)
    # The phases that take no short cuts with `.grad` or with weights, since one has failed.
    cautious: set[str] = field(default_factory=set)
    # By phase, and by how often it has run in the step.
    forecasts: dict[tuple[str, int], Forecast] = field(default_factory=dict)

    @cached_property
    def reports(self) -> ReportPool:
        return ReportPool(self.world)

    @cached_property
    def stock_layers(self) -> StockLayers:
        layers = StockLayers(self.names.modules.values())
        self.names.add("(stock layers)", layers)
        return layers

    @cached_property
    def own_scaler(self) -> torch.amp.GradScaler | None:
        """The program's own, if it tracks one."""
        scaler = next((s for s in self.names.scalers if s.is_enabled()), None)
        if scaler:
            # It sets itself up at its first loss, which an idle rank never has.
            scaler.scale(torch.zeros((), device=self.world.device))
        return scaler

    def forecast_for(self, phase: str, repeat: int) -> Forecast | None:
        """None where the sum is not to overlap with the backward pass."""
        world, settings = self.world, self.settings
        # Batch norm's collectives would mix with the sum's.
        is_possible = self.allows_overlap and not (settings.sync_batch_norm or world.takeovers)
        if world.size > 1 and settings.overlap and is_possible:
            return self.forecasts.setdefault((phase, repeat), Forecast())
        return None

    def autocast(self) -> AbstractContextManager[object]:
        return autocast_for(
            self.settings.precision if self.autocasts else "fp32", self.world.device
        )


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[object]:
    dtype = _AUTOCAST_TYPES.get(precision)
    return torch.autocast(device.type, dtype) if dtype else nullcontext()
