"""A trainer declares its settings, its state and its step. The loop does everything else."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.data.dataset import Dataset
from common.distributed.world import World
from common.errors import Refusal
from common.runs.checkpoints import Checkpoint
from common.settings.presets import Presets
from common.settings.run import RunSettings
from common.training.state import Stateful
from common.training.step import Step

S = TypeVar("S", bound=RunSettings)
D = TypeVar("D", bound=Dataset)


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    count: int
    seed: int
    device: torch.device
    truncation: float = 1.0
    classes: tuple[str, ...] = ()
    grid: Path | None = None


class Trainer(ABC, Generic[S, D]):
    """Subclasses build networks and optimisers in `__init__`, on `device`.

    The default generators are seeded by then. Presets are read from `presets/` beside the file.
    """

    name: ClassVar[str]
    schema: ClassVar[type[RunSettings]]

    def __init__(self, settings: S, data: D, device: torch.device) -> None:
        self.settings = settings
        self.data = data
        self.device = device

    @classmethod
    @abstractmethod
    def open_data(cls, settings: S, world: World) -> D:
        """Called on every rank. `world` lets a reader share or serialise its preparation."""

    @abstractmethod
    def step(self, step: Step) -> None:
        """One training step. Every rank must run the same phases in the same order."""

    @property
    def batches_per_step(self) -> int:
        """How many global batches of real data one step uses."""
        return 1

    def state(self) -> dict[str, Stateful]:
        """What is saved and compared: every attribute that is a module, optimiser or tensor."""
        return {
            name: part
            for name, part in vars(self).items()
            if isinstance(part, nn.Module | Optimizer | Tensor)
        }

    def preview(self, stem: Path) -> Path | None:
        """Write something to look at, as `stem` plus a suffix. On one rank; changes nothing."""
        return None

    @classmethod
    def sample(cls, settings: S, checkpoint: Checkpoint, request: SampleRequest) -> None:
        """Serve `anyrank sample`, without needing the training data."""
        raise Refusal(f"The trainer {cls.name} cannot sample.", "Give it a sample() method.")

    @classmethod
    def presets(cls) -> Presets:
        return Presets(Path(inspect.getfile(cls)).parent / "presets", cls.schema)


AnyTrainer = Trainer[Any, Any]
