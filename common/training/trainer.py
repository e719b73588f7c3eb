"""A trainer declares its settings, its state and its step. The loop does everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from common.compile.modules import Method, forward_methods
from common.data.dataset import Dataset
from common.distributed.world import World
from common.settings.run import RunSettings
from common.sharding.sharding import Blocks, shard_for_trainer
from common.state.nested import has_state_dict
from common.state.parts import Stateful
from common.step.step import Step
from common.training.trainer_roles import Configured, Importing, Sampled, Scored
from common.training.validation import Measure, means_over

M = TypeVar("M", bound=nn.Module)
S = TypeVar("S", bound=RunSettings)
D = TypeVar("D", bound=Dataset)


class Trainer(Configured, Scored[S], Sampled[S], Importing, ABC, Generic[S, D]):
    """Subclasses build networks and optimisers in `__init__`, on `device`.

    The default generators are seeded by then. What does not concern training is in the bases.
    """

    name: ClassVar[str]
    schema: ClassVar[type[RunSettings]]
    # Off where the networks themselves choose which layers use the `precision` setting.
    autocasts: ClassVar[bool] = True
    shows_kimg: ClassVar[bool] = False
    # Lets `compile` trace whole phases.
    traceable: ClassVar[bool] = False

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

    def shard(self, model: M | Callable[[], M], blocks: Blocks = ()) -> M:
        """In `__init__`, before the optimiser is made: as `Run.shard`."""
        return shard_for_trainer(model, blocks, self.device)

    def begin(self) -> None:
        """Called on every rank before the first step of a new run, and never on a resume."""
        return

    @property
    def batches_per_step(self) -> int:
        """How many global batches of real data one step uses."""
        return 1

    def state(self) -> dict[str, Stateful]:
        """What is saved and compared: every attribute that is a tensor or has a state_dict."""
        return {
            name: part
            for name, part in vars(self).items()
            if name != "data" and (isinstance(part, Tensor) or has_state_dict(part))
        }

    def means_over(self, data: object, measure: Measure, world: World) -> dict[str, float]:
        """For a scorer: the means of what `measure` gives for each batch, over every item once."""
        modules = (part for part in self.state().values() if isinstance(part, nn.Module))
        settings = (
            self.settings
            if self.autocasts
            else self.settings.model_copy(update={"precision": "fp32"})
        )
        return means_over(data, measure, world, settings, modules)

    def check_parts(self) -> None:
        """Called after `__init__`: refuse now if a part that is needed later is missing."""
        return

    def methods_to_compile(self) -> list[Method]:
        """Methods of its modules, for `compile` where it is not traceable."""
        return forward_methods(self.state().values())

    @classmethod
    def is_traceable(cls) -> bool:
        """A subclass may add Python that a trace would freeze, so it does not inherit this."""
        return bool(vars(cls).get("traceable"))

    def trace_variant(self) -> Hashable:
        """What decides the Python branches of its losses at this step. Each value gets a graph."""
        return None

    def preview(self, stem: Path) -> Path | None:
        """Write something to look at, as `stem` plus a suffix. On one rank; changes nothing."""
        return None


AnyTrainer = Trainer[Any, Any]
