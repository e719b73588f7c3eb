"""What the engine knows of the code that it trains, which is a Trainer or a user's script."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from common.data.dataset import Dataset
from common.settings.layers import Layer
from common.settings.presets import Presets
from common.settings.run import RunSettings
from common.state.parts import Stateful


@dataclass(frozen=True)
class Definition:
    """What is known of a program before it is built. It is enough to resolve the settings."""

    name: str
    schema: type[RunSettings]
    presets: Presets
    translate_config: Callable[[dict[str, Any]], tuple[Layer, list[str]]] = lambda same: (same, [])
    complete_settings: Callable[[Layer], Layer] = lambda same: same


@dataclass(frozen=True)
class Program:
    """A program that has been built. It takes the steps itself, as the loop hands them out."""

    name: str
    # As the program has them, and a checkpoint keeps them.
    settings: RunSettings
    data: Dataset
    state: Callable[[], Mapping[str, Stateful]]
    batches_per_step: int = 1
    autocasts: bool = True
    shows_kimg: bool = False
    preview: Callable[[Path], Path | None] | None = None
    # A digest of the command line, where the program reads that itself.
    arguments: str | None = None
    # Digests of its source files and libraries, by name.
    code: Mapping[str, str] = field(default_factory=dict)
    # Ends the attempt from within a step. None if it cannot.
    halt: Callable[[], NoReturn] | None = None
    # Whether it may load a checkpoint once the run has finished.
    restores_later: bool = False
    # What `anyrank sample` needs to find it. None if it cannot sample.
    flags_to_sample: str | None = None
    # Where the loop is a library's: how it was adapted, and what each checkpoint keeps for it.
    adapted: str | None = None
    notes: Callable[[], str | None] = lambda: None
