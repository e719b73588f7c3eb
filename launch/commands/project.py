"""anyrank project"""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.distributed.environment import DeviceChoice, Placement, choose_device
from common.errors import Refusal, refusing_os_errors
from common.extras import import_extra
from common.text import some_of
from common.training.requests import ProjectRequest
from launch.console import logging_to_stderr
from launch.models import MODEL_HELP, Assignments, OwnTrainer, Which, open_model, require_apart


def project(
    run: Annotated[Path, Argument(help=MODEL_HELP)],
    photos: Annotated[list[Path], Argument(help="Pictures, or folders of them.")],
    out: Annotated[
        Path | None,
        Option(help="Several photos get subfolders. Default: projections/RUN-STEP/PHOTO."),
    ] = None,
    steps: Annotated[int, Option(min=1, help="Of the optimisation.")] = 1000,
    seed: int = 303,
    classes: Annotated[
        list[str] | None, Option("--class", help="Start from this class. Default: the likest.")
    ] = None,
    video: Annotated[bool, Option(help="Also write the optimisation as proj.mp4.")] = True,
    checkpoint: Which = "latest",
    assignments: Assignments = None,
    device: DeviceChoice = "auto",
    module: OwnTrainer = None,
) -> None:
    """Find the latents whose pictures look most like some photos."""
    trainer, settings, model = open_model(run, checkpoint, assignments, module=module)
    files = [file for path in photos for file in _pictures(path)]
    is_alone, out = bool(out) and len(files) == 1, out or Path("projections", model.name)
    require_apart([out], [*photos, *([Path(settings.data.path)] if settings.data.path else [])])
    if video:
        import_extra("av", "video", "Without --no-video, projecting")
    folders = [out] if is_alone else [out / name for name in _distinct_names(files)]
    if done := [str(folder) for folder in folders if (folder / "target.png").exists()]:
        raise Refusal(f"{some_of(done)} holds a projection already.", "Choose another --out.")

    import torch

    request = ProjectRequest(
        dict(zip(folders, files, strict=True)),
        steps,
        seed,
        torch.device(choose_device(Placement(), device, torch.cuda.device_count())),
        tuple(classes or ()),
        video,
    )
    with refusing_os_errors("write the projections", "Choose another --out."), logging_to_stderr():
        trainer.project(settings, model, request)
    words = ["sample", str(run), "--projected", str(out if folders[1:] else folders[0])]
    print(f"Next: `anyrank {shlex.join(words)}`.")


def _distinct_names(files: list[Path]) -> list[str]:
    """Also on a disk that ignores case."""
    counts = Counter(file.stem.casefold() for file in files)
    names = [
        f"{f.stem}-{n}" if counts[f.stem.casefold()] > 1 else f.stem for n, f in enumerate(files)
    ]
    is_distinct = len({name.casefold() for name in names}) == len(names)
    return names if is_distinct else [f"{file.stem}-{n}" for n, file in enumerate(files)]


def _pictures(path: Path) -> list[Path]:
    from common.pictures.data.settings import PictureSettings
    from common.pictures.data.sources.files import Folder

    found = (
        [path / name for name in Folder(path, PictureSettings()).names] if path.is_dir() else [path]
    )
    if not found:
        raise Refusal(f"{path} holds no pictures.", "Name pictures to project.")
    return found
