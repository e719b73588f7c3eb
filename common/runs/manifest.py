"""manifest.json: what a checkpoint holds, and the checksums that prove it whole."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from common.credentials import without_credentials
from common.errors import Refusal
from common.files import sha256_of
from common.state.progress import ATTRIBUTES, Progress

FORMAT_VERSION = 2
# Only checkpoints of sharded models have it.
SLICED_FORMAT_VERSION = 3
FILE_NAME = "manifest.json"


class Damaged(Exception):
    """A checkpoint's contents are not what was written."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    trainer: str
    preset: str | None
    step: int
    progress: Progress
    config: dict[str, Any]
    data: dict[str, Any]
    # Set where the tensors come from another project, and parts of the state may be missing.
    imported: bool = False
    # Saved only in case of a failure, and removed once there is a newer one.
    interim: bool = False
    checksums: dict[str, str] = {}

    def write(self, folder: Path, known: Mapping[str, str] | None = None) -> None:
        """Seal a folder whose other files are complete. Some checksums may be `known`."""
        fields = self.model_dump(mode="json")
        fields |= {name: without_credentials(fields[name]) for name in ("config", "data")}
        fields["checksums"] = {
            path.name: (known or {}).get(path.name) or sha256_of(path)
            for path in sorted(folder.iterdir())
        }
        sealed = {**fields, "manifest_checksum": _checksum(fields)}
        (folder / FILE_NAME).write_text(json.dumps(sealed, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path, *, verify_files: bool) -> "Manifest":
        try:
            manifest = cls._parse((folder / FILE_NAME).read_bytes(), folder)
            if verify_files:
                for name, checksum in manifest.checksums.items():
                    if sha256_of(folder / name) != checksum:
                        raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError as error:
            raise Damaged(f"{Path(error.filename).name} is missing") from None
        except OSError as error:
            # Not damage: falling back would give up steps over a permission or a flaky mount.
            raise Refusal(
                f"Cannot read {error.filename or folder}: {error.strerror}.",
                "Make it readable, or choose another with --checkpoint STEP.",
            ) from None
        return manifest

    @classmethod
    def _parse(cls, raw: bytes, folder: Path) -> "Manifest":
        try:
            fields = json.loads(raw)
            if fields["format_version"] > SLICED_FORMAT_VERSION:
                raise Refusal(
                    f"{folder} has format version {fields['format_version']}, but this release "
                    f"reads up to {SLICED_FORMAT_VERSION}.",
                    "Upgrade anyrank, or choose an older checkpoint with --checkpoint STEP.",
                )
            if fields.pop("manifest_checksum") != _checksum(fields):
                raise Damaged(f"{FILE_NAME} does not match its checksum")
            manifest = cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise Damaged(f"{FILE_NAME} cannot be parsed") from None
        if any(Path(name).name != name for name in manifest.checksums):
            raise Damaged(f"{FILE_NAME} names a file outside its folder")
        return manifest


def parts_in(files: Iterable[str]) -> tuple[str, ...]:
    own = (name for name in files if not re.match(rf"shard-\d+-|{ATTRIBUTES}\.", name))
    return tuple(name.removesuffix(".safetensors") for name in own if name.endswith(".safetensors"))


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
