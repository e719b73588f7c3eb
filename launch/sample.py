"""anyrank sample"""

import math
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.distributed.environment import DeviceChoice, Placement, choose_device
from common.errors import Refusal
from common.runs.checkpoints import find_checkpoint
from trainers import TRAINERS


def sample(
    run: Annotated[Path, Argument(help="A run folder, or one of its checkpoints.")],
    out: Annotated[Path | None, Option(help="Default: samples/RUN-STEP.")] = None,
    count: Annotated[int, Option(min=1, help="Spread evenly over the classes.")] = 100,
    seed: Annotated[int, Option(help="The same seed gives the same samples.")] = 0,
    checkpoint: Annotated[str, Option(metavar="latest|best|STEP")] = "latest",
    truncation: Annotated[float, Option(min=0, help="Below 1: cleaner, but less varied.")] = 1.0,
    classes: Annotated[
        list[str] | None, Option("--class", help="Only this class, by name or number. Repeatable.")
    ] = None,
    grid: Annotated[Path | None, Option(help="Also put the first 400 into one PNG.")] = None,
    device: DeviceChoice = "auto",
) -> None:
    """Generate samples from a run's averaged model."""
    if not math.isfinite(truncation):
        raise Refusal(f"--truncation is {truncation}.", "Use a number such as 0.5.")
    found = find_checkpoint(run, checkpoint)
    for warning in found.warnings:
        print(f"Warning: {warning} Using an earlier one.", file=sys.stderr)
    manifest = found.manifest
    # A checkpoint never chooses which code is imported.
    if manifest.trainer not in TRAINERS:
        raise Refusal(
            f"{run} was trained by '{manifest.trainer}', which this release does not have.",
            "Upgrade anyrank, or call that trainer's sample() from Python.",
        )

    import torch

    from common.training.plan import stored_settings
    from common.training.trainer import SampleRequest

    trainer = pkgutil.resolve_name(TRAINERS[manifest.trainer])
    out = out or Path("samples", f"{found.path.resolve().parents[1].name}-{manifest.step}")
    chosen = torch.device(choose_device(Placement(), device, torch.cuda.device_count()))
    request = SampleRequest(out, count, seed, chosen, truncation, tuple(classes or ()), grid)
    try:
        with torch.no_grad():
            trainer.sample(stored_settings(trainer.schema, found), found, request)
    except OSError as error:
        raise Refusal(f"Cannot write the samples: {error}.", "Choose another --out.") from None
    print(f"Wrote {count:,} samples of step {manifest.step} to {out}.")
