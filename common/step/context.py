"""What the phases of every step share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from common.compile.modules import Compiler
from common.compile.traced_phases import PhaseTracer
from common.distributed.world import World
from common.state.names import StateNames
from common.state.progress import Progress
from common.step.inspector import Inspector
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


@dataclass
class StepContext:
    world: World
    settings: StepSettings
    names: StateNames
    progress: Progress
    autocasts: bool = True
    compiler: Compiler | None = None
    schedule: Schedule | None = None
    # For a phase that is done again: from the shares that were used, and those wanted, to these.
    reread: Callable[[dict[int, Share], Sequence[int]], Sequence[Share]] | None = None
    tracer: PhaseTracer | None = None
    # By phase, and by how often it has run in the step.
    forecasts: dict[tuple[str, int], Forecast] = field(default_factory=dict)
    # From a phase's name, its global batch and this rank's share of that.
    inspector_for: Callable[[str, int, Mapping[int, Any]], Inspector | None] = lambda *_: None
    # Under sharding, what takes the place of Phase.
    make_phase: Callable[..., Any] | None = None
    # Spikes and skipped updates that have not been written down yet.
    events: list[dict[str, Any]] = field(default_factory=list)
    reports: ReportPool = field(init=False)
    stock_layers: StockLayers = field(init=False)

    def __post_init__(self) -> None:
        self.reports = ReportPool(self.world)
        self.stock_layers = StockLayers(self.names.modules.values())
        self.names.add("(stock layers)", self.stock_layers)

    def forecast_for(self, phase: str, repeat: int) -> Forecast | None:
        """None where the sum is not to overlap with the backward pass."""
        world, settings = self.world, self.settings
        # Batch norm's collectives would mix with the sum's, and a traced phase is one call.
        is_possible = not (settings.sync_batch_norm or self.tracer or world.takeovers)
        if world.size > 1 and not self.make_phase and settings.overlap and is_possible:
            return self.forecasts.setdefault((phase, repeat), Forecast())
        return None

    def autocast(self) -> AbstractContextManager[object]:
        return autocast_for(
            self.settings.precision if self.autocasts else "fp32", self.world.device
        )


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[object]:
    dtype = _AUTOCAST_TYPES.get(precision)
    return torch.autocast(device.type, dtype) if dtype else nullcontext()
