"""Everything between holding the folder and the first step. All ranks refuse together."""

import importlib.util
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common.credentials import without_credentials
from common.data.agreement import compare_datasets
from common.data.data_loaders import training_data
from common.data.dataset import Dataset
from common.data.probe import Probe, probe
from common.data.streams.dataset import Stream
from common.distributed.activity import long_work, watched_work
from common.distributed.slices import is_sharded
from common.distributed.world import World
from common.engine.plan import Plan, Resolved
from common.errors import Refusal
from common.extras import import_quickly
from common.monitoring.trackers import tracker_classes
from common.runs.checkpoints import Checkpoint
from common.runs.manifest import SLICED_FORMAT_VERSION, Manifest, parts_in
from common.runs.scores import Evaluation
from common.runs.tensor_files import read_part, read_parts, read_records
from common.settings.batch_advice import require_usable_layout
from common.settings.layers import show
from common.settings.run import DataSettings, RunSettings
from common.sharding.sharding import Sharding
from common.state.model_checks import require_usable_layers
from common.state.progress import Progress
from common.state.state import State
from common.step.kernels import configure_kernels
from common.step.schedule import Schedule
from common.step.seeds import reseed, seeded
from common.training.fine_tuning import Source, take_from, weights_to_start_from
from common.training.trainer import AnyTrainer

if TYPE_CHECKING:
    from common.sharding.models import ShardedModels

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
    warnings: tuple[str, ...] = ()
    sharded: "ShardedModels | None" = None
    # The checkpoint or file that `init_from` meant, if this attempt begins with it.
    weights_from: Path | None = None
    # On rank 0: what tells this data from other, and whether the last attempt had other data.
    probe: Probe | None = None
    has_other_data: bool = False

    @property
    def workers(self) -> int:
        """A DataLoader's own number counts unless the setting was changed."""
        asked, usual = self.settings.data.workers, self.trainer.data.usual_workers
        return usual if usual is not None and asked == DataSettings().workers else asked

    def manifest(self) -> Manifest:
        return Manifest(
            trainer=self.trainer.name,
            preset=self.preset,
            step=self.progress.step,
            progress=self.progress.model_copy(deep=True),
            config=self.settings.model_dump(mode="json"),
            data=self.trainer.data.facts,
        )


@dataclass
class Start:
    """The settings, and the checkpoint or the weights with which this attempt begins."""

    plan: Plan
    world: World
    resolved: Resolved
    checkpoint: Checkpoint | None
    source: Source | None
    sharding: Sharding

    def state_of(self, trainer: AnyTrainer) -> State:
        save_frozen = self.resolved.engine.save_frozen
        return State(
            trainer, trainer.state(), self.world.device, save_frozen, self.sharding.digest_of
        )

    def build(self) -> Session:
        """Of a Trainer. A script does the same in its own code."""
        trainer_class, world, settings = self.plan.trainer, self.world, self.resolved.settings
        if settings.scores.every:
            # Before the data, whose preparation may take hours.
            with watched_work("looking for what scoring needs"):
                world.on_main(lambda: trainer_class.check_scoring(settings))
        # Seeded, so that a random split is the same on every rank and after every restart.
        with watched_work("preparing data"), seeded(world.device, settings.seed, "opening data"):
            data = world.together(
                lambda: training_data(trainer_class.open_data(settings, world), settings, world)
            )
        with watched_work("building and loading the networks"):
            session = self.session(*world.together(lambda: self._trainer_on(data)))
        if settings.scores.every:
            with watched_work("preparing to score"):
                session.score = world.together(lambda: session.trainer.scorer(world))
        return session

    def fill(self, state: State, names: list[str]) -> None:
        """Give the parts of these names, which are new in `state`, what they start from."""
        require_usable_layers(state.names.modules, self.resolved.settings, self.world)
        self.sharding.require_usable(state.names)
        # Building a scheduler changes a restored optimiser, and restoring a scheduler may too.
        again = [n for n, part in state.parts.items() if isinstance(part, Optimizer | LRScheduler)]
        self.load(state, self.checkpoint, list(dict.fromkeys([*names, *again])))
        if self.source and self.plan.trainer.is_script and any(n in state.weights() for n in names):
            take_from(state, self.source.tensors, self.source.origin, names)

    @staticmethod
    def load(state: State, checkpoint: Checkpoint | None, only: list[str] | None = None) -> None:
        if checkpoint:
            missing = state.tensors() if checkpoint.manifest.imported else {}
            is_sliced = checkpoint.manifest.format_version >= SLICED_FORMAT_VERSION
            lazily = is_sliced or any(map(is_sharded, state.names.parameters))
            stored = missing | read_parts(checkpoint, frozen=False, lazily=lazily)
            read_whole = partial(read_part, checkpoint.path, lazily=lazily)
            state.restore(stored, read_records(checkpoint.path), read_whole, only)

    def session(self, trainer: AnyTrainer, state: State) -> Session:
        """Call this on every rank, once the state is whole."""
        settings, data, checkpoint = self.resolved.settings, trainer.data, self.checkpoint
        self.world.together(lambda: self._require_whole(state, data))
        state.settle()
        progress = checkpoint.manifest.progress if checkpoint else Progress()
        epoch = data.sample_order.epoch_size(len(data))
        schedule = Schedule(settings.steps, epoch, settings.batch * trainer.batches_per_step)
        # What a helper keeps privately only follows from what the user changed.
        public = {
            key: (old, new)
            for key, (old, new) in without_credentials(state.changes).items()
            if not re.search(r"\._\w+[.\d]*$", key) and old != new
        }
        changes = self.resolved.changes | public
        engine, preset = self.resolved.engine, self.resolved.preset
        session = Session(trainer, settings, engine, preset, changes, state, progress, schedule)
        session.sharded = self.sharding.models
        session.weights_from = self.source.origin.absolute() if self.source else None
        if isinstance(data, Stream):
            self._begin_stream(data, session)
            return session
        with watched_work("comparing the ranks' data"):
            size, may_fail = settings.micro_batch, bool(engine.skip_steps)
            if warning := compare_datasets(data, self.world, size, session.workers, may_fail):
                session.warnings = (warning,)
            if "fingerprint" not in data.facts:
                self.world.on_main(lambda: self._probe_data(session))
        return session

    def _probe_data(self, session: Session) -> None:
        records = [a["data"] for a in self.plan.folder.attempts if self.checkpoint and "data" in a]
        earlier = None
        with suppress(IndexError, ValidationError):
            earlier = Probe.model_validate(records[-1])
        read = partial(probe, session.trainer.data, session.settings.micro_batch, session.workers)
        session.probe = now = read(earlier)
        if earlier and earlier.platform == now.platform and earlier != now:
            # Items that are random in a way that cannot be seeded prove nothing.
            session.has_other_data = read(earlier) == now

    def _begin_stream(self, stream: Stream, session: Session) -> None:
        def begin() -> None:
            for span in (settings.steps, settings.save_every, settings.preview_every):
                session.schedule.is_due(span, session.progress)  # Refuses unknown epochs.
            stream.begin(session.progress.stream, settings, batches, session.workers)

        settings, batches = session.settings, session.trainer.batches_per_step
        self.world.together(begin)
        stream.require_same_on(self.world)

    def _trainer_on(self, data: Dataset) -> tuple[AnyTrainer, State]:
        settings, device = self.resolved.settings, self.world.device
        self._require_usable(data)
        reseed(device, settings.seed, "initial state")
        with self.sharding.for_trainers():
            trainer = self.plan.trainer(settings, data, device)
        state = self.state_of(trainer)
        trainer.check_parts()
        self.fill(state, list(state.parts))
        if self.source:
            source = self.source if self.sharding.models else self.source.in_memory()
            take_from(state, trainer.fit_weights(source.offered_to(state)), source.origin)
        if not self.checkpoint:
            trainer.begin()
        return trainer, state

    def _require_usable(self, data: Dataset) -> None:
        if len(data) == 0 and not isinstance(data, Stream):
            raise Refusal("The data holds no samples.", "Check --data.")
        if self.checkpoint:
            _require_same_data(self.checkpoint, data)

    def _require_whole(self, state: State, data: Dataset) -> None:
        self._require_usable(data)
        if self.plan.trainer.is_script and not state.parts:
            raise Refusal("Nothing is tracked.", "Call run.track(model=..., optimizer=...) first.")
        if self.checkpoint:
            state.require_all_of(parts_in(self.checkpoint.manifest.checksums))


def set_up(plan: Plan, world: World, which_checkpoint: str) -> Session:
    return prepare(plan, world, which_checkpoint).build()


def prepare(
    plan: Plan,
    world: World,
    which_checkpoint: str | None,
    localise: Callable[[Checkpoint], Checkpoint] = lambda same: same,
) -> Start:
    """Without `which_checkpoint`, the run begins again at step 0."""
    with long_work("verifying the checkpoint"):
        choose = plan.folder.checkpoints.choose
        checkpoint = world.on_main(lambda: choose(which_checkpoint) if which_checkpoint else None)
        checkpoint = checkpoint and localise(checkpoint)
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
        # That would freeze a script's own objects too, and hide them from the garbage collector.
        if not plan.trainer.is_script:
            import_quickly("torch._dynamo")
        configure_kernels(engine, world)
    return Start(plan, world, resolved, checkpoint, source, Sharding(world, engine))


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
    own = without_credentials(own)
    main = world.on_main(lambda: own)

    def compare() -> None:
        if differing := [key for key in own if own[key] != main.get(key)]:
            raise Refusal(
                f"Rank {world.rank} and rank 0 were given different {', '.join(differing)}.",
                "Start every node with the same command and the same files.",
            )

    world.together(compare)


def _require_same_data(checkpoint: Checkpoint, data: Dataset) -> None:
    facts = without_credentials(json.loads(json.dumps(data.facts)))
    differences = [
        f"  {key}: {show(stored):.70} in the checkpoint, {show(facts.get(key)):.70} now"
        for key, stored in without_credentials(checkpoint.manifest.data).items()
        if facts.get(key) != stored
    ]
    if differences:
        raise Refusal(
            "\n".join(["This is not the data that the run was trained on:", *differences]),
            "Point --data at the same data (it may have moved), or start a new run "
            "with another --run-dir and --init-from.",
        )
