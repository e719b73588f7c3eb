"""anyrank sample"""

import math
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from common.distributed.environment import DeviceChoice, Placement, choose_device
from common.errors import Refusal, refusing_os_errors
from common.extras import import_extra
from common.training.requests import SampleRequest
from launch.commands.sample_flags import call_with_declared, output_files, require_declared
from launch.console import logging_to_stderr
from launch.models import MODEL_HELP, Assignments, OwnTrainer, Which, open_model, require_apart


def command(context: typer.Context) -> None:
    """Generate samples from a run's averaged model."""
    call_with_declared(sample, context.args)


def sample(
    run: Annotated[Path, Argument(help=MODEL_HELP)],
    # An option takes one value, so the rest of `--like a.jpg b.jpg` arrives here.
    more_like: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    out: Annotated[Path | None, Option(help="Default: samples/RUN-STEP.")] = None,
    count: Annotated[
        int | None,
        Option(min=1, help="Default: 100 pictures, spread evenly over the classes, or 1 motion."),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same samples.")] = 0,
    checkpoint: Which = "latest",
    truncation: Annotated[float, Option(min=0, help="Below 1: cleaner, but less varied.")] = 1.0,
    classes: Annotated[
        list[str] | None, Option("--class", help="Only this class, by name or number. Repeatable.")
    ] = None,
    like: Annotated[
        list[Path] | None,
        Option(
            metavar="PHOTO...", help="For icgan: pictures, a folder of them, or their features."
        ),
    ] = None,
    grid: Annotated[Path | None, Option(help="Also put the first 400 into one PNG.")] = None,
    interpolation: Annotated[
        Path | None,
        Option(help="Also blend the first ten into each other: .png, .gif, .webp, .mp4."),
    ] = None,
    frames: Annotated[
        int | None,
        Option(min=2, max=1000, help="Default: 16 from sample to sample, or 36 for a flight."),
    ] = None,
    assignments: Assignments = None,
    device: DeviceChoice = "auto",
    mixing: Annotated[
        Path | None, Option(help="Also mix the styles of the first ten, in one PNG.")
    ] = None,
    mixing_rows: Annotated[
        str | None,
        Option(metavar="0-3,6", help="The style rows to swap. Default: the coarse ones."),
    ] = None,
    module: OwnTrainer = None,
    **declared: Any,
) -> None:
    """Generate samples from a run's averaged model. --trainer adds its own flags here."""
    if not math.isfinite(truncation):
        raise Refusal(f"--truncation is {truncation}.", "Use a finite number.")
    if more_like and not like:
        raise Refusal(
            f"{more_like[0]} follows no flag.", "Name one run, and put --like before photos."
        )
    if mixing_rows and not mixing:
        raise Refusal("--mixing-rows has no grid to act on.", "Add --mixing FILE.png.")
    rows = _numbers("--mixing-rows", mixing_rows) if mixing_rows else None
    trainer, settings, model = open_model(run, checkpoint, assignments, module=module)

    require_declared(trainer.sample_flags, declared)
    count = count or trainer.count_for(declared)
    out, photos = out or Path("samples", model.name), (*(like or ()), *(more_like or ()))
    inputs = [*photos, *([Path(settings.data.path)] if settings.data.path else [])]
    files = [
        ("--grid", grid, [".png"]),
        ("--interpolation", interpolation, [".png", ".gif", ".webp", ".mp4"]),
        ("--mixing", mixing, [".png"]),
        *output_files(trainer.sample_flags, declared),
    ]
    for flag, path, endings in files:
        _require_ending(flag, path, *endings)
    require_apart([out, *(path for _, path, _ in files if path)], inputs)
    if any(out.rglob("*seed*.png")):
        print(
            f"Warning: {out} holds samples already. Those of this seed are replaced.",
            file=sys.stderr,
        )

    import torch

    from common.step.seeds import seeded

    request = SampleRequest(
        out,
        count,
        seed,
        torch.device(choose_device(Placement(), device, torch.cuda.device_count())),
        truncation=truncation,
        classes=tuple(classes or ()),
        like=photos,
        grid=grid,
        interpolation=interpolation,
        frames=frames or SampleRequest.frames,
        mixing=mixing,
        mixing_rows=rows,
        flags=declared | ({"frames": frames} if frames else {}),
    )
    with (
        refusing_os_errors("write the samples", "Choose another --out."),
        torch.no_grad(),
        logging_to_stderr(),
        seeded(request.device, seed, "sample"),
    ):
        trainer.sample(settings, model, request)
    print(f"Wrote {count:,} sample{'s' * (count > 1)} of step {model.step} to {request.out}.")


def _numbers(flag: str, text: str) -> tuple[int, ...]:
    numbers: list[int] = []
    for part in text.replace(" ", "").split(","):
        ends = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if not (found := ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise Refusal(f"{flag} is {text}.", "Give numbers and rising ranges, such as 0-3,6.")
        numbers += found
    return tuple(numbers)


def _require_ending(flag: str, path: Path | None, *endings: str) -> None:
    if path and endings and path.suffix.lower() not in endings:
        raise Refusal(f"{flag} is {path}.", f"End it in {' or '.join(endings)}.")
    if path and path.suffix.lower() == ".mp4":
        import_extra("av", "video", "MP4")
