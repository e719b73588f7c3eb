"""Everything between holding the folder and the first step. All ranks refuse together."""

import importlib.util
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from common.data.dataset import Dataset
from common.data.torch_data import as_dataset
from common.distributed.activity import long_work
from common.distributed.world import World
from common.errors import Refusal
from common.extras import import_quickly
from common.monitoring.trackers import tracker_classes
from common.runs.checkpoints import Checkpoint
from common.runs.manifest import Manifest
from common.runs.scores import Evaluation
from common.runs.tensor_files import read_parts
from common.settings.batch_advice import require_usable_layout
from common.settings.layers import show
from common.settings.run import RunSettings
from common.step.kernels import configure_kernels
from common.step.model_checks import require_usable_layers
from common.step.progress import Progress
from common.step.seeds import reseed, seeded
from common.step.state import State
from common.training.fine_tuning import Source, take_from, weights_to_start_from
from common.training.plan import Plan, Resolved
from common.training.schedule import Schedule
from common.training.trainer import AnyTrainer

log = logging.getLogger("anyrank")


@dataclass
class Session:
    """A trainer that is ready for its next step."""

    trainer: AnyTrainer
    settings: RunSettings
    engine: RunSettings
    preset: str | None
    changes: dict[str, tuple[object, object]]
    state: State
    progress: Progress
    schedule: Schedule
    score: Callable[[], Evaluation] | None = None

    def manifest(self) -> Manifest:
        return Manifest(
            trainer=self.trainer.name,
            preset=self.preset,
            step=self.progress.step,
            progress=self.progress.model_copy(deep=True),
            config=self.settings.model_dump(mode="json"),
            data=self.trainer.data.facts,
        )


def set_up(plan: Plan, world: World, which_checkpoint: str) -> Session:
    with long_work("verifying the checkpoint"):
        checkpoint = world.on_main(lambda: plan.folder.checkpoints.choose(which_checkpoint))
    for warning in checkpoint.warnings if checkpoint else ():
        log.warning("%s Falling back to an earlier one.", warning)
    resolved = world.together(lambda: _validated(plan, checkpoint, world))
    settings, engine = resolved.settings, resolved.engine
    _require_same_on_all_ranks(plan, settings, world)
    source = None
    if settings.init_from and not checkpoint:
        with long_work("verifying the weights to start from"):
            path = Path(settings.init_from).expanduser()
            source = weights_to_start_from(plan.trainer, path, world)
    if engine.trackers:
        with long_work("importing the trackers"):
            world.on_main(lambda: len(tracker_classes(engine)))
    for notice in plan.notices:
        log.info("%s", notice)
    # Every optimiser imports torch's compiler, which takes a while on a busy file system.
    with long_work("choosing kernels"):
        import_quickly("torch._dynamo")
        configure_kernels(engine, world)
    if settings.scores.every:
        # Before the data, whose preparation may take hours.
        with long_work("looking for what scoring needs"):
            world.on_main(lambda: plan.trainer.check_scoring(settings))
    # Seeded, so that a random split is the same on every rank and after every restart.
    with long_work("preparing data"), seeded(world.device, settings.seed, "opening data"):
        data = world.together(lambda: as_dataset(plan.trainer.open_data(settings, world)))
    with long_work("building and loading the networks"):
        session = world.together(lambda: _build(plan, resolved, data, world, checkpoint, source))
    if settings.scores.every:
        with long_work("preparing to score"):
            session.score = world.together(lambda: session.trainer.scorer(world))
    return session


def _validated(plan: Plan, checkpoint: Checkpoint | None, world: World) -> Resolved:
    resolved = plan.resolve(checkpoint)
    require_usable_layout(resolved.settings, world.size)
    if resolved.settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise Refusal("TensorBoard is not installed.", "Run `pip install tensorboard`.")
    return resolved


def _require_same_on_all_ranks(plan: Plan, settings: RunSettings, world: World) -> None:
    # Paths may rightly differ between nodes; the data's contents are compared later.
    own = settings.model_dump(mode="json", exclude={"data": {"path", "stage_to"}})
    own["trainer"] = plan.trainer.name
    main = world.on_main(lambda: own)

    def compare() -> None:
        if differing := [key for key in own if own[key] != main.get(key)]:
            raise Refusal(
                f"Rank {world.rank} and rank 0 were given different {', '.join(differing)}.",
                "Start every node with the same command and the same files.",
            )

    world.together(compare)


def _build(
    plan: Plan,
    resolved: Resolved,
    data: Dataset,
    world: World,
    checkpoint: Checkpoint | None,
    source: Source | None,
) -> Session:
    settings = resolved.settings
    if len(data) == 0:
        raise Refusal("The data holds no samples.", "Check --data.")
    if checkpoint:
        _require_same_data(checkpoint, data)
    reseed(world.device, settings.seed, "initial state")
    trainer = plan.trainer(settings, data, world.device)
    state = State(trainer, trainer.state())
    trainer.check_parts()
    require_usable_layers(state.addresses.modules, settings, world)
    if checkpoint:
        missing = state.tensors() if checkpoint.manifest.imported else {}
        state.restore(missing | read_parts(checkpoint))
    elif source is not None:
        take_from(state, trainer.fit_weights(source.tensors), source.origin)
    if not checkpoint:
        trainer.begin()
    progress = checkpoint.manifest.progress if checkpoint else Progress()
    schedule = Schedule(settings.steps, len(data), settings.batch * trainer.batches_per_step)
    return Session(
        trainer,
        settings,
        resolved.engine,
        resolved.preset,
        resolved.changes,
        state,
        progress,
        schedule,
    )


def _require_same_data(checkpoint: Checkpoint, data: Dataset) -> None:
    facts = json.loads(json.dumps(data.facts))
    differences = [
        f"  {key}: {show(stored):.70} in the checkpoint, {show(facts.get(key)):.70} now"
        for key, stored in checkpoint.manifest.data.items()
        if facts.get(key) != stored
    ]
    if differences:
        raise Refusal(
            "\n".join(["This is not the data that the run was trained on:", *differences]),
            "Point --data at the same data (it may have moved), or start a new run "
            "with another --run-dir and --init-from.",
        )
