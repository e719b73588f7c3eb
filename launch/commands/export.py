"""anyrank export"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from common.runs.frozen import SLICES_FILE
from common.runs.stored import StoredModel
from common.settings.run import RunSettings
from launch.console import logging_to_stderr
from launch.models import (
    Assignments,
    OwnTrainer,
    Which,
    chosen_model,
    require_unused,
    trainer_and_settings,
)


def export(
    run: Annotated[Path, Argument(help="A run folder, or one of its checkpoints.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    checkpoint: Which = "latest",
    assignments: Assignments = None,
    module: OwnTrainer = None,
    form: Annotated[
        Literal["safetensors", "onnx", "pt2"],
        Option("--format", help="For pictures: also as a file that runs without anyrank."),
    ] = "safetensors",
    truncation: Annotated[float, Option(min=0, help="Built into such a file.")] = 1.0,
) -> None:
    """Write the averaged generator, or a script's models, as plain safetensors and JSON."""
    require_unused(out)
    if form == "safetensors" and truncation != 1:
        raise Refusal("Weights have no truncation.", "Leave it out, or add --format onnx or pt2.")
    if (model := chosen_model(run, checkpoint)).is_of_script and form == "safetensors":
        from common.training.script import ScriptSettings

        _export_parts(model, model.settings(ScriptSettings), out)
        return
    trainer, settings = trainer_and_settings(model, assignments, module=module)

    import torch

    from common.runs.export import write_export
    from common.training.trainer import Trainer

    lacks_own = trainer.exported.__func__ is Trainer.exported.__func__  # type: ignore[attr-defined]
    if lacks_own and form == "safetensors" and (model.path / SLICES_FILE).exists():
        _export_parts(model, settings, out)
        return

    parts = trainer.exported(settings, model, torch.device("cpu"))
    add = None if form == "safetensors" else _portable(trainer, settings, model, form, truncation)
    with refusing_os_errors(f"write {out}", "Choose another --out."), logging_to_stderr():
        write_export(model, settings, parts, out.resolve(), add)
    call = f"anyrank.load_generator({str(out)!r}{f', trainer={trainer.__name__}' * bool(module)})"
    print(f"Exported step {model.step} to {out}. In Python: {call}")


def _portable(
    trainer: Any, settings: RunSettings, model: StoredModel, form: str, truncation: float
) -> Callable[[Path], None]:
    import torch

    from common.pictures.sampling.portable import write_portable
    from common.pictures.trainer import PictureTrainer

    if not issubclass(trainer, PictureTrainer):
        raise Refusal(f"--format {form} is for generators of pictures.", "Leave it out.")
    sampler = trainer.stored_sampler(settings, model, torch.device("cpu"), truncation)
    return partial(write_portable, sampler, form)


def _export_parts(model: StoredModel, settings: RunSettings, out: Path) -> None:
    from common.runs.export import write_script_export

    with refusing_os_errors(f"write {out}", "Choose another --out."):
        parts = write_script_export(model, settings, out.resolve())
    call = f"anyrank.find_model({str(out)!r}).load({parts[0]!r}, model)"
    print(f"Exported {', '.join(parts)} of step {model.step} to {out}. In Python: {call}")
