"""anyrank export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.errors import refusing_os_errors
from launch.models import Assignments, OwnTrainer, Which, open_model, require_unused


def export(
    run: Annotated[Path, Argument(help="A run folder, or one of its checkpoints.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    checkpoint: Which = "latest",
    assignments: Assignments = None,
    module: OwnTrainer = None,
) -> None:
    """Write the averaged generator as plain safetensors and JSON."""
    require_unused(out)
    trainer, settings, model = open_model(run, checkpoint, assignments, module=module)

    import torch

    from common.runs.export import write_export

    parts = trainer.exported(settings, model, torch.device("cpu"))
    with refusing_os_errors(f"write {out}", "Choose another --out."):
        write_export(model, settings, parts, out.resolve())
    call = f"anyrank.load_generator({str(out)!r}{f', trainer={trainer.__name__}' * bool(module)})"
    print(f"Exported step {model.step} to {out}. In Python: {call}")
