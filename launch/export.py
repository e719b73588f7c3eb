"""anyrank export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import refusing_os_errors
from common.runs.stored import StoredModel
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
) -> None:
    """Write the averaged generator, or a script's models, as plain safetensors and JSON."""
    require_unused(out)
    if (model := chosen_model(run, checkpoint)).is_of_script:
        _export_script(model, out)
        return
    trainer, settings = trainer_and_settings(model, assignments, module=module)

    import torch

    from common.runs.export import write_export

    parts = trainer.exported(settings, model, torch.device("cpu"))
    with refusing_os_errors(f"write {out}", "Choose another --out."):
        write_export(model, settings, parts, out.resolve())
    call = f"anyrank.load_generator({str(out)!r}{f', trainer={trainer.__name__}' * bool(module)})"
    print(f"Exported step {model.step} to {out}. In Python: {call}")


def _export_script(model: StoredModel, out: Path) -> None:
    from common.runs.export import write_script_export
    from common.training.script import ScriptSettings

    with refusing_os_errors(f"write {out}", "Choose another --out."):
        parts = write_script_export(model, model.settings(ScriptSettings), out.resolve())
    call = f"anyrank.find_model({str(out)!r}).load({parts[0]!r}, model)"
    print(f"Exported {', '.join(parts)} of step {model.step} to {out}. In Python: {call}")
