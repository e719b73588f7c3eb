"""anyrank data check, and anyrank data convert"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from common.credentials import without_credentials
from common.errors import Refusal, refusing_os_errors
from common.pictures.data.settings import Fit, PictureSettings
from common.settings import layers
from common.settings.schema import Section
from common.text import some_of
from launch.commands.takes import check_takes
from launch.console import logging_to_stderr
from launch.models import Assignments

if TYPE_CHECKING:
    from common.pictures.data.inventory import Inventory
    from common.pictures.data.sources.base import PictureSource

Data = Annotated[Path, Argument(help="Anything that --data takes.")]
Fitting = Annotated[Fit | None, Option(help="How pictures become square. Default: crop.")]
Skipping = Annotated[bool, Option("--skip-unreadable", help="Leave out what cannot be decoded.")]


class _DataOnly(Section):
    data: PictureSettings = PictureSettings()


def check(
    path: Data,
    resolution: Annotated[int | None, Option(help="In pixels. Default: 32.")] = None,
    fit: Fitting = None,
    skip_unreadable: Skipping = False,
    assignments: Assignments = None,
    as_json: Annotated[bool, Option("--json", help="Print one object.")] = False,
) -> None:
    """Try every picture or take, and say what would be converted, ignored or unreadable."""
    from common.pictures.data.inventory import take_inventory
    from trainers.audio2motion.data.layouts import holds_takes

    if holds_takes(path.expanduser()):
        if resolution or fit or skip_unreadable:
            raise Refusal(f"{path} holds sound and motion.", "Leave out the flags for pictures.")
        check_takes(path.expanduser(), assignments, as_json)
        return
    flags = {"resolution": resolution, "fit": fit, "skip_unreadable": skip_unreadable or None}
    source = _open(path, flags, [*(assignments or ()), "data.cache=false"])
    with logging_to_stderr():
        inventory, _ = take_inventory(source)
    if as_json:
        print(json.dumps(without_credentials(_as_object(inventory)), indent=1))
    else:
        _tell(inventory, f"{path}: {inventory.count:,} readable pictures")
    _require_readable(source, inventory)


def convert(
    path: Data,
    out: Annotated[Path, Argument(help="The zip file to write.")],
    resolution: Annotated[int, Option(help="Side of the square pictures, in pixels.")],
    fit: Fitting = None,
    skip_unreadable: Skipping = False,
    assignments: Assignments = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Write the pictures as training sees them, in StyleGAN's zip layout."""
    from common.pictures.data.conversion import write_zip

    if out.suffix.lower() != ".zip":
        raise Refusal(f"{out} is not the name of a zip file.", "End it in .zip.")
    if out.exists() and not overwrite:
        raise Refusal(f"{out} exists.", "Choose another name, or add --overwrite.")
    flags = {"resolution": resolution, "fit": fit, "skip_unreadable": skip_unreadable or None}
    source = _open(path, flags, assignments or [])
    with refusing_os_errors(f"write {out}", "Choose another place."):
        out.parent.mkdir(parents=True, exist_ok=True)
        with logging_to_stderr():
            inventory = write_zip(source, out, lambda found: _require_readable(source, found))
    _tell(inventory, f"Wrote {inventory.count:,} pictures at {resolution} px to {out}")


def _open(path: Path, flags: dict[str, Any], assignments: list[str]) -> "PictureSource":
    from common.pictures.data.sources.opening import open_source

    changes = layers.changes_from(
        _DataOnly, assignments, {f"data.{k}": v for k, v in flags.items()}
    )
    settings = layers.validate(_DataOnly, changes)
    return open_source(path.expanduser(), settings.data)


def _require_readable(source: "PictureSource", inventory: "Inventory") -> None:
    inventory.require_readable(source.path, source.settings.skip_unreadable, "--skip-unreadable")


def _tell(inventory: "Inventory", headline: str) -> None:
    print(f"{without_credentials(headline)}, {len(inventory.labels.names) or 'no'} classes.")
    for topic, line in inventory.describe().items():
        print(f"{topic:11} {line}")
    if inventory.unreadable:
        print(f"{'Unreadable':11} {some_of([name for name, _ in inventory.unreadable])}")
    for warning in inventory.warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def _as_object(inventory: "Inventory") -> dict[str, Any]:
    labels = inventory.labels
    return {
        "count": inventory.count,
        "channels": inventory.survey.channels,
        "classes": labels.names,
        "label_file": labels.file,
        "label_column": labels.column,
        "class_counts": dict(zip(labels.names, labels.counts.tolist(), strict=False)),
        "converted": inventory.survey.conversions,
        "ignored": inventory.ignored,
        "unreadable": [{"file": name, "reason": why} for name, why in inventory.unreadable],
        "warnings": inventory.warnings,
        "fingerprint": inventory.fingerprint,
    }
