"""What `anyrank sample` and `anyrank project` ask of a trainer."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from common.errors import Refusal
from common.settings.schema import Section

if TYPE_CHECKING:
    import torch

Flags = TypeVar("Flags", bound=Section)
if TYPE_CHECKING:
    import torch


class OutputFile:
    """`Annotated[Path | None, OutputFile(".png")]` marks a flag that names a file to write."""

    def __init__(self, *endings: str) -> None:
        self.endings = endings


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    count: int
    seed: int
    device: "torch.device"
    truncation: float = 1.0
    classes: tuple[str, ...] = ()
    like: tuple[Path, ...] = ()
    grid: Path | None = None
    interpolation: Path | None = None
    frames: int = 16
    mixing: Path | None = None
    mixing_rows: tuple[int, ...] | None = None
    # The other flags that were given, as they were typed.
    flags: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def own(self, declared: type[Flags]) -> Flags:
        """The values of the trainer's `sample_flags`."""
        given = {name: getattr(self, name) for name in self._given()} | dict(self.flags)
        return parse_declared(declared, given)

    def allow_only(self, *options: str) -> None:
        """Refuse any other option that was given, rather than ignore it."""
        for name in self._given():
            if name not in options:
                raise meaningless("class" if name == "classes" else name)

    def _given(self) -> list[str]:
        return [f.name for f in fields(self) if f.default not in (MISSING, getattr(self, f.name))]


def parse_declared(declared: type[Flags], given: Mapping[str, Any]) -> Flags:
    try:
        return declared.model_validate({k: given[k] for k in given.keys() & declared.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        raise Refusal(f"{reason}.", "Correct the flags.")
    name = str(problem["loc"][0])
    cause = f"is {given[name]}: {reason[0].lower()}{reason[1:]}" if name in given else "is needed"
    raise Refusal(f"{flag_of(name)} {cause}.", declared.model_fields[name].description or "")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def meaningless(name: str) -> Refusal:
    return Refusal(f"{flag_of(name)} means nothing to this model.", "Leave it out.")


@dataclass(frozen=True)
class ProjectRequest:
    """`photos` gives each picture under the folder that its results go to."""

    photos: dict[Path, Path]
    steps: int
    seed: int
    device: "torch.device"
    classes: tuple[str, ...] = ()
    video: bool = True
