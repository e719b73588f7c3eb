"""pyxis starts in the image's own folder and then discards it, so a run's folders are mounted."""

import os
from collections.abc import Mapping
from pathlib import Path

from common.errors import Refusal, refusing_os_errors
from common.runs.mounts import MOUNTED_VARIABLE
from common.urls import address_of
from launch.flag_words import values_of, without


def with_lasting_folders(
    options: list[str], flags: list[str], env: Mapping[str, str]
) -> tuple[list[str], str]:
    """srun's `options` with the job's folder and the run's mounted, and a variable to export."""

    def given(name: str) -> list[str]:
        inherited = filter(None, [env.get(f"PYXIS_CONTAINER_{name.upper()}")])
        return values_of(options, f"--container-{name}") or list(inherited)

    if not (given("image") or given("name")):
        return options, ""
    mounts = [mount for listed in given("mounts") for mount in listed.split(",")]
    for folder in (Path.cwd(), *_parent_of_the_run(flags)):
        if not any(folder.is_relative_to(_target_of(mount)) for mount in mounts):
            mounts.append(_mount_for(folder))
    options = [*without(options, "--container-mounts"), f"--container-mounts={','.join(mounts)}"]
    if not given("workdir"):
        options.append(f"--container-workdir={Path.cwd()}")
    return options, f"{MOUNTED_VARIABLE}={os.pathsep.join(map(_target_of, mounts))}"


def _parent_of_the_run(flags: list[str]) -> list[Path]:
    named = [name for name in values_of(flags, "--run-dir")[-1:] if not address_of(name)]
    folders = (Path(os.path.abspath(os.path.expanduser(name))) for name in named)
    return [folder.parent if len(folder.parts) > 2 else folder for folder in folders]


def _target_of(mount: str) -> str:
    """A mount reads SOURCE[:TARGET[:FLAGS]]."""
    return mount.split(":")[:2][-1]


def _mount_for(folder: Path) -> str:
    if {",", ":"} & {*str(folder)}:
        raise Refusal(
            f"pyxis cannot mount {folder}, which has a comma or a colon in its name.",
            "Add a folder above it to --container-mounts, or use another.",
        )
    with refusing_os_errors(f"create {folder}", "Choose another --run-dir."):
        folder.mkdir(parents=True, exist_ok=True)
    return f"{folder}:{folder}"
