"""Copying prepared data to a node's own disk."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from common.distributed.signals import stop_request
from common.errors import Refusal
from common.files import building, remove_partials

log = logging.getLogger("anyrank")


def staged_path(name: str, scratch: str) -> Path:
    """Variables expand on each node, where Slurm sets $TMPDIR and its like."""
    expanded = os.path.expanduser(os.path.expandvars(scratch))
    if "$" in expanded:
        raise Refusal(
            f"data.stage_to is {scratch}, but that variable is not set on this node.",
            "Set it, or name a folder.",
        )
    return Path(expanded) / f"anyrank-{os.getuid()}" / name


def stage(prepared: Path, target: Path) -> None:
    """Copy a folder that is named after its contents. A copy is whole or absent, so is reused."""
    if target.exists():
        return
    try:
        remove_partials(target.parent, only_abandoned=True)
        with suppress(FileExistsError), building(target) as folder:
            for file in prepared.iterdir():
                _copy(file, folder / file.name)
        log.info("Staged the data in %s.", target)
    except OSError as error:
        log.warning("Could not stage the data in %s (%s), so it is read in place.", target, error)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(1 << 24):
            stop_request.raise_if_requested()
            writer.write(block)
