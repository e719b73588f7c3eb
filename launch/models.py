"""What the commands that use a trained model have in common."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from common.errors import Refusal
from common.pictures.scores.settings import resolve_extractor
from common.runs.stored import StoredModel, find_model
from common.settings import layers
from common.settings.run import RunSettings
from common.settings.schema import settings_of
from launch.lookup import trainer_class
from trainers import trainer_of

if TYPE_CHECKING:
    from common.training.trainer import AnyTrainer

MODEL_HELP = "A run folder, one of its checkpoints, or an export."
Which = Annotated[str, Option(metavar="latest|best|STEP")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")
]


OwnTrainer = Annotated[
    str | None, Option("--trainer", metavar="MODULE", help="Where the trainer is your own.")
]


def open_model(
    path: Path,
    which: str,
    assignments: Sequence[str] | None = None,
    flags: layers.Layer | None = None,
    module: str | None = None,
) -> tuple["type[AnyTrainer]", RunSettings, StoredModel]:
    model = chosen_model(path, which)
    return *trainer_and_settings(model, assignments, flags, module), model


def chosen_model(path: Path, which: str) -> StoredModel:
    model = find_model(path, which)
    for warning in model.warnings:
        print(f"Warning: {warning} Using an earlier one.", file=sys.stderr)
    return model


def trainer_and_settings(
    model: StoredModel,
    assignments: Sequence[str] | None = None,
    flags: layers.Layer | None = None,
    module: str | None = None,
) -> tuple["type[AnyTrainer]", RunSettings]:
    trainer = trainer_class(module, model.trainer) if module else trainer_of(model)
    if trainer.name != model.trainer:
        raise Refusal(
            f"{model.path} was trained by '{model.trainer}', but {module} holds '{trainer.name}'.",
            "Name the module that trained it.",
        )
    stored = layers.flatten(trainer.schema, model.config, str(model.path))
    changes = layers.changes_from(trainer.schema, assignments, flags)
    if fixed := [s.key for s in settings_of(trainer.schema) if s.fixed and s.key in changes]:
        raise Refusal(f"A trained model cannot change its {', '.join(fixed)}.", "Leave that out.")
    # Another extractor has other weights, sizes and measures.
    usual = resolve_extractor(stored.get("scores.extractor", ""), stored.get("scores.weights"))
    if changes.get("scores.extractor", usual) != usual:
        for key in ("weights", "size", "measures", "best_by"):
            stored.pop(f"scores.{key}", None)
    return trainer, layers.validate(trainer.schema, stored | changes)


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(
            f"{folder} exists, and is not an empty folder.", "Choose another place to write to."
        )


def require_apart(outputs: list[Path], inputs: list[Path]) -> None:
    for output, source in itertools.product(outputs, inputs):
        if output.resolve().is_relative_to(source.resolve()):
            raise Refusal(
                f"Writing {output} would change your pictures or takes in {source}.",
                "Choose another place.",
            )
