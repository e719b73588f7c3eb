"""anyrank export"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from common.errors import Refusal, refusing_os_errors
from common.runs.stored import StoredModel
from common.settings.run import RunSettings
from launch.models import (
    Assignments,
    OwnTrainer,
    Which,
    chosen_model,
    require_unused,
    trainer_and_settings,
)
from launch.talking import talking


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
        _export_script(model, out)
        return
    trainer, settings = trainer_and_settings(model, assignments, module=module)

    import torch

    from common.runs.export import write_export

    parts = trainer.exported(settings, model, torch.device("cpu"))
    add = None if form == "safetensors" else _portable(trainer, settings, model, form, truncation)
    with refusing_os_errors(f"write {out}", "Choose another --out."), talking():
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


def _export_script(model: StoredModel, out: Path) -> None:
    from common.runs.export import write_script_export
    from common.training.script import ScriptSettings

    with refusing_os_errors(f"write {out}", "Choose another --out."):
        parts = write_script_export(model, model.settings(ScriptSettings), out.resolve())
    call = f"anyrank.find_model({str(out)!r}).load({parts[0]!r}, model)"
    print(f"Exported {', '.join(parts)} of step {model.step} to {out}. In Python: {call}")
