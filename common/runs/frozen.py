"""frozen/: weights that never change, stored once for all checkpoints and named by checksum."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from common.files import sha256_of

FOLDER = "frozen"
STATE_FILE = "state.json"
SLICES_FILE = "slices.json"
# The key, in a part's record, of its file's checksum.
CHECKSUM = "frozen_sha256"


def is_frozen_file(name: str) -> bool:
    """Whether this name within a run folder is ours. A script may keep files there too."""
    return bool(re.fullmatch(rf"{FOLDER}/[0-9a-f]{{64}}\.safetensors", name))


def find_frozen(checkpoint: Path, checksum: str) -> Path | None:
    """None if it is missing or damaged. A checkpoint that was set aside lies one level deeper."""
    if re.fullmatch("[0-9a-f]+", checksum):
        for folder in checkpoint.resolve().parents[:3]:
            with suppress(OSError):
                if sha256_of(path := folder / FOLDER / f"{checksum}.safetensors") == checksum:
                    return path
    return None


def frozen_files_of(checkpoint: Path) -> list[str]:
    """Their names within the run folder."""
    with suppress(OSError, ValueError, AttributeError):
        return [f"{FOLDER}/{checksum}.safetensors" for checksum in sorted(_needed_by(checkpoint))]
    return []


def prune_frozen(run: Path, checkpoints: Iterable[Path]) -> list[Path]:
    """Reads `checkpoints` only until each file is accounted for. Returns those that kept any."""
    files = (f for f in (run / FOLDER).glob("*") if is_frozen_file(f"{FOLDER}/{f.name}"))
    unneeded, keepers = {file.stem: file for file in files}, list[Path]()
    for checkpoint in checkpoints if unneeded else ():
        try:
            needed = _needed_by(checkpoint)
        except FileNotFoundError:
            continue
        except ValueError:
            needed = set(unneeded)  # It may be restored from a backup, and need any of them.
        if needed & unneeded.keys():
            keepers.append(checkpoint)
        if not (unneeded := {name: f for name, f in unneeded.items() if name not in needed}):
            break
    for file in unneeded.values():
        file.unlink()
    return keepers


def _needed_by(checkpoint: Path) -> set[str]:
    records = json.loads((checkpoint / STATE_FILE).read_bytes()).values()
    checksums = {record.get(CHECKSUM) for record in records} - {None}
    if (index := checkpoint / SLICES_FILE).exists():
        entries = (
            e for of in json.loads(index.read_bytes())["tensors"].values() for e in of.values()
        )
        checksums |= {
            file for entry in entries if "digest" in entry for file, *_ in entry["pieces"]
        }
    return checksums
