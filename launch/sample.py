"""anyrank sample"""

import itertools
import math
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.distributed.environment import DeviceChoice, Placement, choose_device
from common.errors import Refusal
from common.extras import import_extra
from launch.models import MODEL_HELP, Assignments, OwnTrainer, Which, open_model
from launch.talking import talking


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
    audio: Annotated[Path | None, Option(help="For motion: the speech, of any length.")] = None,
    guidance: Annotated[
        float | None,
        Option(min=0, help="For motion: above 1, it follows the speech more strongly."),
    ] = None,
    style: Annotated[
        str | None, Option(metavar="TAKE", help="For motion: the training take to move like.")
    ] = None,
    guide: Annotated[
        Path | None, Option(help="For a body model: the guide that proposes its keyframes.")
    ] = None,
    keyframes: Annotated[
        Path | None, Option(help="Or motion to take them from, as .npy or CSV.")
    ] = None,
    camera: Annotated[
        str | None,
        Option(metavar="YAW,PITCH[,FOV[,ROLL]]", help="For stylenerf: one view, in degrees."),
    ] = None,
    orbit: Annotated[
        Path | None, Option(help="Also fly round the first six, to such a file.")
    ] = None,
    sweep: Annotated[Path | None, Option(help="Also fly from side to side, likewise.")] = None,
    depth: Annotated[bool, Option("--depth", help="Also write maps of depth.")] = False,
    normals: Annotated[bool, Option("--normals", help="Also write maps of normals.")] = False,
    mesh: Annotated[Path | None, Option(help="Also the first one's surface: .ply or .obj.")] = None,
    module: OwnTrainer = None,
) -> None:
    """Generate samples from a run's averaged model."""
    for flag, number in (("--truncation", truncation), ("--guidance", guidance or 0)):
        if not math.isfinite(number):
            raise Refusal(f"{flag} is {number}.", "Use a finite number.")
    if more_like and not like:
        raise Refusal(
            f"{more_like[0]} follows no flag.", "Name one run, and put --like before photos."
        )
    _require_ending("--grid", grid, ".png")
    for flag, path in (("--interpolation", interpolation), ("--orbit", orbit), ("--sweep", sweep)):
        _require_ending(flag, path, ".png", ".gif", ".webp", ".mp4")
        if path and path.suffix.lower() == ".mp4":
            import_extra("av", "video", "MP4")
    _require_ending("--mesh", mesh, ".ply", ".obj")
    view = _angles(camera) if camera else ()
    _require_ending("--mixing", mixing, ".png")
    if mixing_rows and not mixing:
        raise Refusal("--mixing-rows has no grid to act on.", "Add --mixing FILE.png.")
    rows = _numbers("--mixing-rows", mixing_rows) if mixing_rows else None
    trainer, settings, model = open_model(run, checkpoint, assignments, module=module)

    count = count or trainer.usual_count
    out, photos = out or Path("samples", model.name), (*(like or ()), *(more_like or ()))
    inputs = [*photos, *([Path(settings.data.path)] if settings.data.path else [])]
    _require_apart(
        [path for path in (out, grid, interpolation, mixing, orbit, sweep, mesh) if path], inputs
    )
    if any(out.rglob("*seed*.png")):
        print(
            f"Warning: {out} holds samples already. Those of this seed are replaced.",
            file=sys.stderr,
        )

    import torch

    from common.step.seeds import seeded
    from common.training.sample_request import SampleRequest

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
        audio=audio,
        guidance=guidance,
        style=style,
        guide=guide,
        keyframes=keyframes,
        camera=view,
        orbit=orbit,
        sweep=sweep,
        depth=depth,
        normals=normals,
        mesh=mesh,
        flight_frames=frames or SampleRequest.flight_frames,
    )
    try:
        with torch.no_grad(), talking(), seeded(request.device, seed, "sample"):
            trainer.sample(settings, model, request)
    except OSError as error:
        raise Refusal(f"Cannot write the samples: {error}.", "Choose another --out.") from None
    print(f"Wrote {count:,} sample{'s' * (count > 1)} of step {model.step} to {request.out}.")


def _numbers(flag: str, text: str) -> tuple[int, ...]:
    numbers: list[int] = []
    for part in text.replace(" ", "").split(","):
        ends = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if not (found := ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise Refusal(f"{flag} is {text}.", "Give numbers and rising ranges, such as 0-3,6.")
        numbers += found
    return tuple(numbers)


def _angles(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        angles = tuple(map(float, text.split(",")))
        if (
            2 <= len(angles) <= 4
            and all(map(math.isfinite, angles))
            and all(0 < fov < 180 for fov in angles[2:3])
        ):
            return angles
    raise Refusal(
        f"--camera is {text}.",
        "Give yaw and pitch in degrees, as in --camera=-20,5; a field of view and roll may follow.",
    )


def _require_ending(flag: str, path: Path | None, *endings: str) -> None:
    if path and path.suffix.lower() not in endings:
        raise Refusal(f"{flag} is {path}.", f"End it in {' or '.join(endings)}.")


def _require_apart(outputs: list[Path], inputs: list[Path]) -> None:
    for output, source in itertools.product(outputs, inputs):
        if output.resolve().is_relative_to(source.resolve()):
            raise Refusal(
                f"Writing {output} would change your pictures or takes in {source}.",
                "Choose another place.",
            )
