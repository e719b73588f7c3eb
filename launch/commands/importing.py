"""anyrank import"""

import pkgutil
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from launch.console import logging_to_stderr
from launch.models import Assignments, require_unused
from trainers import TRAINERS

if TYPE_CHECKING:
    from common.runs.imported import Imported


def import_checkpoint(
    path: Annotated[Path, Argument(help="A snapshot, a folder, or a generator's file in it.")],
    out: Annotated[Path, Option(help="The run folder to make.")],
    config: Annotated[
        Path | None, Option(help="The original's JSON config, in place of the stored one.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="What it was trained on: gives class names and a reference.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Make a run of an original project's checkpoint, without running code from it."""
    from common.runs.imported import ImportRequest

    require_unused(out)
    if not path.exists():
        raise Refusal(f"{path} does not exist.", "Check the path.")
    request = ImportRequest(path, config, data, assignments or ())
    # A variant's files may also suit its base, so it is asked first.
    for trainer in sorted(
        map(pkgutil.resolve_name, TRAINERS.values()), key=lambda t: -len(t.mro())
    ):
        with logging_to_stderr():
            imported = trainer.import_original(request)
        if imported:
            _write(trainer.name, imported, out)
            return
    raise Refusal(
        f"{path} is no checkpoint that anyrank knows.",
        "Name a network-snapshot .pkl file, or a folder that holds G.pth or G_ema.pth, perhaps "
        "with an ending such as _best0. "
        "anyrank's own runs and exports need no importing.",
    )


def _write(trainer: str, imported: "Imported", out: Path) -> None:
    with refusing_os_errors(f"write {out}", "Choose another --out."):
        imported.write_run(trainer, out.resolve())
    for notice in imported.notices:
        print(notice, file=sys.stderr)
    folder = shlex.quote(str(out))
    print(f"Imported step {imported.step} as a {trainer} run. Next: `anyrank sample {folder}`.")
