"""A trained model on disk: in a checkpoint, or in an export."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from common.errors import Refusal
from common.files import sha256_of
from common.runs.checkpoints import find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from common.nn.averaging import Network

EXPORT_VERSION = 1
EXPORT_FILE = "config.json"
GENERATOR = "generator"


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

    def read(self, part: str) -> dict[str, "Tensor"]:
        """Empty if there is no such part."""
        from common.runs.tensor_files import read_part

        return read_part(self.path, part) if part in self.parts else {}

    def load(self, part: str, module: "Network") -> "Network":
        """`module` with that part's weights, in eval mode. An export's chief part will do too."""
        if not (weights := self.read(part) or self.read(GENERATOR)):
            raise Refusal(f"{self.path} has no part '{part}'.", f"It has: {', '.join(self.parts)}.")
        module.load_state_dict(weights)
        return module.eval().requires_grad_(False)

    def reader(self, generator: str) -> "PartReader":
        """`generator` is a run's name for the part that an export calls GENERATOR."""

        def read(part: str) -> dict[str, "Tensor"]:
            is_in_run = part == GENERATOR and part not in self.parts
            return self.read(generator if is_in_run else part)

        return read


PartReader = Callable[[str], dict[str, "Tensor"]]


def find_model(path: Path, which: str = "latest") -> StoredModel:
    """From the path of a run, a checkpoint or an export; verified against its checksums."""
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
        _parts(manifest.checksums),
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
    name, parts = folder.resolve().name, _parts(about.checksums)
    return StoredModel(folder, name, about.trainer, about.step, about.config, about.data, parts)


def _parts(checksums: dict[str, str]) -> tuple[str, ...]:
    return tuple(name.removesuffix(".safetensors") for name in checksums)
