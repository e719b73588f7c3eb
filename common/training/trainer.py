"""A trainer declares its settings, its state and its step. The loop does everything else."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.data.dataset import Dataset
from common.distributed.world import World
from common.errors import Refusal
from common.runs.imported import Imported, ImportRequest
from common.runs.scores import Evaluation
from common.runs.stored import GENERATOR, PartReader, StoredModel
from common.settings.layers import Layer
from common.settings.presets import Presets
from common.settings.run import RunSettings
from common.step.compiling import Method, forward_methods
from common.step.state import Stateful, Tensors
from common.step.step import Step
from common.training.sample_request import SampleRequest

S = TypeVar("S", bound=RunSettings)
D = TypeVar("D", bound=Dataset)


class Trainer(ABC, Generic[S, D]):
    """Subclasses build networks and optimisers in `__init__`, on `device`.

    The default generators are seeded by then. Presets are read from `presets/` beside the file.
    """

    name: ClassVar[str]
    schema: ClassVar[type[RunSettings]]
    # Off where the networks themselves choose which layers use the `precision` setting.
    autocasts: ClassVar[bool] = True
    # Whether the presets of the classes that it derives from lie under its own.
    inherits_presets: ClassVar[bool] = False
    shows_kimg: ClassVar[bool] = False
    # How many samples `anyrank sample` makes without --count.
    usual_count: ClassVar[int] = 100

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

    def begin(self) -> None:
        """Called on every rank before the first step of a new run, and never on a resume."""
        return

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

    def methods_to_compile(self) -> list[Method]:
        """Methods of its modules, for the `compile` setting. They should not branch on values."""
        return forward_methods(self.state().values())

    def live_reader(self, generator: str) -> PartReader:
        """Reads the live modules as `StoredModel.reader` does the stored ones."""
        return lambda part: getattr(self, generator if part == GENERATOR else part).state_dict()

    def preview(self, stem: Path) -> Path | None:
        """Write something to look at, as `stem` plus a suffix. On one rank; changes nothing."""
        return None

    @classmethod
    def check_scoring(cls, settings: S) -> None:
        """On rank 0, before the data is prepared: refuse if scoring would fail later."""
        return

    def scorer(self, world: World) -> Callable[[], Evaluation]:
        """Called on every rank, and so is its result, which must change no state."""
        raise self._lacking("score", "scorer")

    @classmethod
    def evaluate(cls, settings: S, model: StoredModel, world: World) -> Evaluation:
        """Serve `anyrank evaluate`, on every rank."""
        raise cls._lacking("score", "evaluate")

    @classmethod
    def sample(cls, settings: S, model: StoredModel, request: SampleRequest) -> None:
        """Serve `anyrank sample`, without needing the training data."""
        raise cls._lacking("sample", "sample")

    @classmethod
    def can_sample(cls) -> bool:
        return any("sample" in vars(base) for base in cls.__mro__ if base is not Trainer)

    @classmethod
    def exported(
        cls, settings: S, model: StoredModel, device: torch.device
    ) -> dict[str, nn.Module]:
        """What sampling needs, by name and ready to run. The chief part is called `generator`."""
        raise cls._lacking("export", "exported")

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The settings that a --config file means, and notices about it."""
        return values, []

    @classmethod
    def complete_settings(cls, layer: Layer) -> Layer:
        """A new run's settings, with any that follow from other files, such as another run's."""
        return layer

    @classmethod
    def import_original(cls, request: ImportRequest) -> Imported | None:
        """Serve `anyrank import`. None if the files are not of this trainer's original."""
        return None

    @classmethod
    def original_weights(cls, path: Path) -> Tensors | None:
        """Serve --init-from. None if `path` is not of an original that this trainer reads."""
        return None

    def fit_weights(self, offered: Tensors) -> Tensors:
        """What --init-from found, rearranged where it comes from a related trainer."""
        return offered

    @classmethod
    def presets(cls) -> Presets:
        bases = [base for base in cls.__mro__ if getattr(base, "inherits_presets", False)]
        lineage = bases if cls.inherits_presets else [cls]
        own, *inherited = (Path(inspect.getfile(base)).parent / "presets" for base in lineage)
        return Presets(own, getattr(cls, "schema", RunSettings), tuple(reversed(inherited)))

    @classmethod
    def _lacking(cls, verb: str, method: str) -> Refusal:
        return Refusal(f"The trainer {cls.name} cannot {verb}.", f"Give it a {method}() method.")


AnyTrainer = Trainer[Any, Any]
