"""Noticing that somebody's own `common`, `launch` or `trainers` hides anyrank's.

This imports none of the three.
"""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# A file by which each is known, in any copy of anyrank.
_LANDMARKS = {"common": "training/command.py", "launch": "job.py", "trainers": "biggan/trainer.py"}
_REFUSED = 2


def objection_to(*packages: str, folder: Path | None = None) -> tuple[str, str] | None:
    """Cause and remedy. `folder` is where `python -m` will be started, and so look first."""
    for name in packages:
        found = PathFinder.find_spec(name, [str(folder)]) if folder else None
        found = found if found and found.origin else importlib.util.find_spec(name)
        origin = Path(found.origin) if found and found.origin else None
        if origin and not (origin.parent / _LANDMARKS[name]).is_file():
            theirs = origin.parent if origin.stem == "__init__" else origin
            return (
                f"{theirs} hides anyrank's own package `{name}`.",
                "Rename it, move it into a package of your own, or work from another folder.",
            )
    return None


def exit_if_hidden(*packages: str) -> None:
    if objection := objection_to(*packages):
        print("Refused: " + "\n".join(objection), file=sys.stderr)
        sys.exit(_REFUSED)
