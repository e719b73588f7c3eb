"""Finding trainers and runs from the names that people type."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from anyrank.names import objection_to
from common.errors import Refusal
from common.runs.folder import RunFolder, Status
from common.runs.remote.folder import open_run
from common.settings.layers import suggestion
from common.training.discovery import trainer_in, trainers_in
from launch.scripts import RUNNER, script_called
from trainers import TRAINERS

if TYPE_CHECKING:
    from common.training.trainer import AnyTrainer

DEFAULT_TRAINER = "biggan"


def split_trainer(words: list[str]) -> tuple[str, list[str]]:
    """`[TRAINER] [FLAGS]` as a module to run and its flags. A script's path is the first flag."""
    if script := words and script_called(words[0]):
        require_unhidden("common")
        if objection := objection_to("common", folder=script.absolute().parent):
            raise Refusal(*objection)
        return RUNNER, [str(script), *words[1:]]
    if words and not words[0].startswith("-"):
        return trainer_module(words[0]), words[1:]
    return trainer_module(DEFAULT_TRAINER), words


def trainer_module(name: str) -> str:
    """A bundled trainer's short name, or any module that runs with `python -m`."""
    bundled = name.removeprefix("trainers.") in TRAINERS
    require_unhidden("common", *["trainers"] * bundled)
    if name in TRAINERS:
        return f"trainers.{name}"
    name = _without_ending(name)
    if not _is_importable(name):
        raise Refusal(
            f"There is no trainer '{name}'.{suggestion(name, TRAINERS)}",
            f"Choose from {', '.join(TRAINERS)}, or name a module of your own, "
            "or a script that uses anyrank.Run(), Trainer, Accelerate or Lightning.",
        )
    return name


def trainer_class(name: str, called: str | None = None) -> "type[AnyTrainer]":
    """A bundled trainer's name, a module of one's own, or module:Class. This imports torch."""
    return trainer_in(_target(name), called)


def trainer_classes(name: str) -> "list[type[AnyTrainer]]":
    return trainers_in(_target(name))


def _target(name: str) -> str:
    if bundled := TRAINERS.get(name.removeprefix("trainers.")):
        return bundled
    # This command has imported our `trainers`, so cannot look into another.
    require_unhidden("common", *["trainers"] * name.startswith("trainers."))
    return _without_ending(name)


def require_unhidden(*packages: str) -> None:
    """For the processes that are about to be started in the current folder."""
    if objection := objection_to(*packages, folder=Path.cwd()):
        raise Refusal(*objection)


def existing_run(path: Path, with_samples: bool = False) -> tuple[RunFolder, Status]:
    folder = open_run(path, with_samples)
    status = folder.read_status()
    if status is None:
        raise Refusal(
            f"{folder.name} is not a run that has begun to train: it has no readable status.json.",
            "`anyrank status` lists the runs under runs/.",
        )
    return folder, status


def _without_ending(name: str) -> str:
    """A shell completes a module's name to that of its file."""
    is_file = name.endswith(".py") and Path(name).is_file() and not Path(name).is_absolute()
    return ".".join(Path(name).with_suffix("").parts) if is_file else name.rstrip("/")


def _is_importable(name: str) -> bool:
    # `python -m` also looks in the current folder, which an installed command does not.
    local = Path(*name.split("."))
    if all(map(str.isidentifier, name.split("."))) and (
        local.with_suffix(".py").is_file() or (local / "__main__.py").is_file()
    ):
        return True
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None
