"""A trained model on disk: in a checkpoint, or in an export."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from common.errors import Refusal
from common.files import sha256_of
from common.runs.checkpoints import find_checkpoint
from common.runs.manifest import parts_in
from common.runs.remote.fetching import fetch_model
from common.settings.layers import parse
from common.settings.schema import Section

if TYPE_CHECKING:
    from torch import Tensor


EXPORT_VERSION = 1
EXPORT_FILE = "config.json"
GENERATOR = "generator"

S = TypeVar("S", bound=Section)
T = TypeVar("T")


class MissingPart(Refusal):
    @classmethod
    def of(cls, holder: str, part: str, known: Iterable[str]) -> "MissingPart":
        return cls(
            f"{holder} has no part '{part}'.",
            f"Correct the name in the trainer. It has: {', '.join(known)}.",
        )


class ExportDescription(BaseModel):
    export_version: int = EXPORT_VERSION
    trainer: str
    step: int
    config: dict[str, Any]
    data: dict[str, Any]
    checksums: dict[str, str]


@dataclass(frozen=True)
class StoredModel:
    """`facts` describes the training data. `name` suits a folder of samples."""

    path: Path
    name: str
    trainer: str
    step: int
    config: dict[str, Any]
    facts: dict[str, Any]
    parts: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    @property
    def is_of_script(self) -> bool:
        return self.trainer.endswith(".py")

    def settings(self, schema: type[S]) -> S:
        return parse(schema, self.config, str(self.path))

    def read(self, part: str) -> dict[str, "Tensor"]:
        """Empty if there is no such part."""
        from common.runs.tensor_files import read_part

        return read_part(self.path, part) if part in self.parts else {}

    def load(self, part: str, module: T) -> T:
        """`module` with that part's weights, in eval mode. An export's chief part will do too.

        It may also be a helper, such as an average. Frozen weights that the run did not save
        must be in it already.
        """
        from common.runs.tensor_files import load_into

        # An export does not know what its run called the generator.
        has_chief = self.is_export and part not in self.parts and GENERATOR in self.parts
        name = GENERATOR if has_chief else part
        try:
            return load_into(module, self.path, name, self._require(name))
        except RuntimeError as error:
            raise Refusal(
                f"'{name}' in {self.path} does not fit: {' '.join(str(error).split()):.300}",
                f"Check the module, and the part's name. There are: {', '.join(self.parts)}.",
            ) from None

    def reader(self, generator: str) -> "PartReader":
        """`generator` is a run's name for the part that an export calls GENERATOR.

        A run may have another part of that name, such as its live network.
        """
        chief = GENERATOR if self.is_export else generator
        return lambda part: self._require(chief if part == GENERATOR else part)

    @property
    def is_export(self) -> bool:
        return (self.path / EXPORT_FILE).is_file()

    def _require(self, part: str) -> dict[str, "Tensor"]:
        if part not in self.parts:
            raise MissingPart.of(str(self.path), part, self.parts)
        return self.read(part)


PartReader = Callable[[str], dict[str, "Tensor"]]


def find_model(path: str | os.PathLike[str], which: str = "latest") -> StoredModel:
    """From the path of a run, a checkpoint or an export; verified against its checksums."""
    path = fetch_model(Path(path).expanduser(), which)
    is_run = (path / "checkpoints").exists()
    if which != "latest" and path.exists() and not is_run:
        raise Refusal(
            f"{path} is no run, so has no checkpoints to choose from.", "Leave out --checkpoint."
        )
    if (path / EXPORT_FILE).is_file() and not is_run:
        return _exported(path)
    found = find_checkpoint(path, which)
    manifest, run = found.manifest, found.path.resolve().parent.parent.name
    return StoredModel(
        found.path,
        f"{run}-{manifest.step}",
        manifest.trainer,
        manifest.step,
        manifest.config,
        manifest.data,
        parts_in(manifest.checksums),
        found.warnings,
    )


def _exported(folder: Path) -> StoredModel:
    try:
        fields = json.loads((folder / EXPORT_FILE).read_bytes())
        if fields["export_version"] > EXPORT_VERSION:
            raise Refusal(
                f"{folder} has export version {fields['export_version']}, but this release reads "
                f"up to {EXPORT_VERSION}.",
                "Upgrade anyrank.",
            )
        about = ExportDescription.model_validate(fields)
        for name, checksum in about.checksums.items():
            if Path(name).name != name or sha256_of(folder / name) != checksum:
                raise ValueError(f"{name} does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"{folder} is no whole export ({type(error).__name__}: {error}).",
            "Copy it again, or make another with `anyrank export`.",
        ) from None
    name, parts = folder.resolve().name, parts_in(about.checksums)
    return StoredModel(folder, name, about.trainer, about.step, about.config, about.data, parts)
