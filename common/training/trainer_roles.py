"""What a trainer may do besides training. Each has a default, or refuses with a remedy."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from common.distributed.slices import full_state_dict
from common.distributed.world import World
from common.errors import Refusal
from common.runs.imported import Imported, ImportRequest
from common.runs.scores import Evaluation
from common.runs.stored import GENERATOR, MissingPart, PartReader, StoredModel
from common.settings.layers import Layer
from common.settings.presets import Presets
from common.settings.run import RunSettings
from common.settings.schema import Section
from common.state.state import Tensors
from common.training.requests import ProjectRequest, SampleRequest

S = TypeVar("S", bound=RunSettings)


class Configured:
    """Presets are read from `presets/` beside the trainer's file."""

    # Whether the presets of the classes that it derives from lie under its own.
    inherits_presets: ClassVar[bool] = False

    @classmethod
    def presets(cls) -> Presets:
        bases = [base for base in cls.__mro__ if getattr(base, "inherits_presets", False)]
        lineage = bases if cls.inherits_presets else [cls]
        own, *inherited = (Path(inspect.getfile(base)).parent / "presets" for base in lineage)
        return Presets(own, getattr(cls, "schema", RunSettings), tuple(reversed(inherited)))

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The settings that a --config file means, and notices about it."""
        return values, []

    @classmethod
    def complete_settings(cls, layer: Layer) -> Layer:
        """A new run's settings, with any that follow from other files, such as another run's."""
        return layer


class _Optional:
    name: ClassVar[str]

    @classmethod
    def _lacking(cls, verb: str, method: str) -> Refusal:
        return Refusal(f"The trainer {cls.name} cannot {verb}.", f"Give it a {method}() method.")


class Scored(_Optional, Generic[S]):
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


class Sampled(_Optional, Generic[S]):
    # How many samples `anyrank sample` makes without --count.
    usual_count: ClassVar[int] = 100
    # Each field is a flag of `anyrank sample`; `request.own(...)` gives their values.
    sample_flags: ClassVar[type[Section]] = Section

    @classmethod
    def sample(cls, settings: S, model: StoredModel, request: SampleRequest) -> None:
        """Serve `anyrank sample`, without needing the training data."""
        raise cls._lacking("sample", "sample")

    @classmethod
    def count_for(cls, flags: Mapping[str, Any]) -> int:
        """Without --count, where that follows from its `sample_flags` as they were typed."""
        return cls.usual_count

    @classmethod
    def project(cls, settings: S, model: StoredModel, request: ProjectRequest) -> None:
        """Serve `anyrank project`."""
        raise Refusal(
            f"The trainer {cls.name} cannot project.", "The StyleGAN2 family and StyleNeRF can."
        )

    @classmethod
    def can_sample(cls) -> bool:
        return any("sample" in vars(base) for base in cls.__mro__ if base is not Sampled)

    @classmethod
    def exported(
        cls, settings: S, model: StoredModel, device: torch.device
    ) -> dict[str, nn.Module]:
        """What sampling needs, by name and ready to run. The chief part is called `generator`."""
        raise cls._lacking("export", "exported")

    def live_reader(self, generator: str) -> PartReader:
        """Reads the live modules as `StoredModel.reader` does the stored ones."""

        def read(part: str) -> dict[str, Tensor]:
            name = generator if part == GENERATOR else part
            if not hasattr(self, name):
                modules = (key for key, value in vars(self).items() if isinstance(value, nn.Module))
                raise MissingPart.of(f"The trainer {self.name}", name, modules)
            held = getattr(self, name)
            return full_state_dict(held) if isinstance(held, nn.Module) else held.state_dict()

        return read


class Importing:
    """Weights that come from another project, or from a related trainer."""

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
