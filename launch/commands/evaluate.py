"""anyrank evaluate"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from common.distributed.environment import DeviceChoice
from common.errors import ExitStatus, ExplainedError, Failure, PeerLost, Refusal
from common.pictures.scores.settings import ExtractorName
from common.runs.lines import strict_json
from common.runs.scores import Evaluation
from common.settings import layers
from common.settings.run import RunSettings, without_clashing_names
from launch.console import logging_to_stderr
from launch.models import MODEL_HELP, Assignments, OwnTrainer, Which, open_model

if TYPE_CHECKING:
    from common.distributed.world import World

Job = tuple[RunSettings, Callable[["World"], Evaluation]]

# Ranks wait for rank 0 while it decodes the pictures.
_COLLECTIVE_TIMEOUT = 24 * 3600

log = logging.getLogger("anyrank")


def evaluate(
    run: Annotated[Path | None, Argument(help=MODEL_HELP)] = None,
    images: Annotated[Path | None, Option(help="Score these pictures instead of a run.")] = None,
    data: Annotated[
        Path | None, Option(help="Real pictures, their moments, or takes. Default: the run's.")
    ] = None,
    checkpoint: Which = "latest",
    extractor: ExtractorName | None = None,
    weights: Annotated[str | None, Option(help="The extractor's, for offline nodes.")] = None,
    count: Annotated[int | None, Option(help="Pictures to score. Default: scores.count.")] = None,
    seed: Annotated[int | None, Option(help="Of the samples.")] = None,
    resolution: Annotated[
        int | None, Option(help="With --images: of both sets. Default: the first image's.")
    ] = None,
    assignments: Assignments = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="The same bits on any number of processes.")
    ] = False,
    device: DeviceChoice = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one object.")] = False,
    module: OwnTrainer = None,
) -> None:
    """Score a run or a set of pictures. `torchrun -m launch evaluate` shares the work."""
    if (run is None) == (images is None) or (images and not data):
        raise Refusal("What is to be scored?", "Name a run, or give both --images and --data.")
    scores = {"extractor": extractor, "weights": weights, "count": count, "seed": seed}
    flags: layers.Layer = {f"scores.{key}": value for key, value in scores.items()}
    flags |= {"scores.reference": data and str(data), "data.resolution": resolution}
    flags |= {"deterministic": deterministic or None}
    if run:
        # The rules for stopping do not concern this evaluation, and must not restrict it.
        flags |= {"scores.every": 0, "scores.patience": 0, "scores.stop_on_divergence": False}
        job = _of_run(run, checkpoint, assignments, flags, module)
    else:
        job = _of_pictures(Path(str(images)), assignments, flags)
    if evaluation := _on_all_ranks(job, device):
        print(_as_json(evaluation) if as_json else _as_text(evaluation))


def _of_run(
    run: Path, which: str, assignments: list[str] | None, flags: layers.Layer, module: str | None
) -> Job:
    trainer, settings, model = open_model(run, which, assignments, flags, module)

    def score(world: "World") -> Evaluation:
        # In a live run, the ranks may each have found a different checkpoint the latest.
        agreed = world.on_main(lambda: model)
        return trainer.evaluate(settings, agreed, world).model_copy(update={"step": agreed.step})

    return settings, score


def _of_pictures(images: Path, assignments: list[str] | None, flags: layers.Layer) -> Job:
    from common.pictures.data.inventory import first_side
    from common.pictures.scores.scorer import score_picture_set
    from common.pictures.trainer import PictureRunSettings

    class AnyPictures(PictureRunSettings):
        takes_any_picture = True

    layer = {"data.labels": "none"} | layers.changes_from(AnyPictures, assignments, flags)
    layer["data.path"] = str(images.expanduser().absolute())
    if "data.resolution" not in layer:
        square = layers.validate(AnyPictures, layer | {"data.aspect": "1:1"}).data
        layer["data.resolution"] = first_side(square, height="data.aspect" in layer)
    settings = layers.validate(AnyPictures, layer)
    return settings, lambda world: score_picture_set(settings.scores, settings.data, world)


def _on_all_ranks(job: Job, device: DeviceChoice) -> Evaluation | None:
    """None on every rank but 0."""
    from common.distributed.bootstrap import bootstrap
    from common.nn.kernels import configure_kernels

    settings, score = job
    with (
        bootstrap(device, collective_timeout=_COLLECTIVE_TIMEOUT) as world,
        logging_to_stderr(world.is_main),
    ):
        configure_kernels(without_clashing_names(settings), world)
        try:
            evaluation = score(world)
        except PeerLost:
            raise Failure("Another rank has ended.", "Its own message says why.") from None
        except ExplainedError as error:
            # The launcher must not kill rank 0 for another rank's status before it has spoken.
            if error.known_to_all and not world.is_main:
                raise typer.Exit(ExitStatus.FINISHED) from None
            raise
        for warning in evaluation.warnings:
            log.warning("%s", warning)
    return evaluation if world.is_main else None


def _as_json(evaluation: Evaluation) -> str:
    return strict_json(evaluation.model_dump(exclude={"ranking", "health"}), indent=1)


def _as_text(evaluation: Evaluation) -> str:
    rows = {name: f"{value:.6g}" for name, value in evaluation.scores.items()}
    if evaluation.step is not None:
        rows["step"] = str(evaluation.step)
    rows |= {key: layers.show(value) for key, value in evaluation.method.items()}
    width = max(map(len, rows))
    return "\n".join(f"{name:{width}}  {text}" for name, text in rows.items())
