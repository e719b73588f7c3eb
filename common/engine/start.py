"""From the checkpoint to a Session. If one rank refuses, all do."""

import importlib.util
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from common.credentials import without_credentials
from common.data.agreement import compare_datasets
from common.data.dataset import Dataset
from common.data.probe import Probe, probe
from common.data.resuming import resume_order
from common.data.streams.dataset import Stream
from common.distributed.activity import long_work, watched_work
from common.distributed.slices import is_sharded
from common.distributed.world import World
from common.engine.plan import Plan, Resolved
from common.engine.program import Program
from common.engine.resume_checks import edits_since
from common.engine.session import Session
from common.errors import Refusal
from common.monitoring.trackers import tracker_classes
from common.runs.checkpoints import Checkpoint
from common.runs.manifest import SLICED_FORMAT_VERSION, parts_in
from common.runs.tensor_files import read_part, read_parts, read_records
from common.settings.batch_advice import require_usable_layout
from common.settings.layers import show
from common.settings.run import RunSettings
from common.state.model_checks import require_on_device, require_usable_layers
from common.state.progress import ATTRIBUTES, Progress
from common.state.state import State
from common.step.schedule import Schedule

log = logging.getLogger("anyrank")


@dataclass(frozen=True)
class Start:
    """The settings and the checkpoint with which this attempt begins."""

    plan: Plan
    world: World
    resolved: Resolved
    checkpoint: Checkpoint | None

    def restore(self, state: State, names: list[str]) -> list[str]:
        """Gives the parts of these names their saved contents. Returns all that it restored."""
        require_usable_layers(state.names.modules, self.resolved.settings, self.world)
        # Building a scheduler changes a restored optimiser, and restoring a scheduler may too.
        names = list(dict.fromkeys([*names, *state.deciding_rates()]))
        load_checkpoint(state, self.checkpoint, names)
        state.follow_new_schedules("steps" in self.resolved.changes)
        return names

    def require_usable(self, data: Dataset) -> None:
        if len(data) == 0 and not isinstance(data, Stream):
            raise Refusal("The data holds no samples.", "Check --data.")
        if self.checkpoint:
            _require_same_data(self.checkpoint, data)

    def session(self, program: Program, state: State, weights_from: Path | None) -> Session:
        """Call this on every rank, once the state is whole."""
        settings, data, world = self.resolved.settings, program.data, self.world
        world.together(lambda: self._require_whole(state, data))
        if state.settle():
            load_attributes(state, self.checkpoint)
        progress = self.checkpoint.manifest.progress if self.checkpoint else Progress()
        per_step = settings.batch * program.batches_per_step
        config = self.checkpoint.manifest.config if self.checkpoint else {}
        world.together(lambda: resume_order(data, progress, config, settings, per_step))
        order = data.sample_order
        schedule = Schedule(settings.steps, order.epoch_size(len(data)), per_step, order.evened)
        # What a helper keeps privately only follows from what the user changed.
        changes = self.resolved.changes | {
            key: (old, new)
            for key, (old, new) in without_credentials(state.changes).items()
            if not re.search(r"\._\w+[.\d]*$", key) and old != new
        }
        preset = self.resolved.preset
        session = Session(
            program, world, settings, preset, changes, state, progress, schedule, weights_from
        )
        writer: dict[str, Any] = {}
        if self.checkpoint and world.is_main:
            for attempt in self.plan.folder.attempts:
                writer = attempt if attempt["step"] < progress.step else writer
            session.edits = edits_since(writer, session)
        if isinstance(data, Stream):
            self._begin_stream(data, session)
            return session
        with watched_work("comparing the ranks' data"):
            size, may_fail = settings.micro_batch, bool(settings.skip_steps)
            if warning := compare_datasets(data, world, size, session.workers, may_fail):
                session.note_omissions(warning)
            if "fingerprint" not in data.facts:
                world.on_main(lambda: self._probe_data(session, writer))
        return session

    def _probe_data(self, session: Session, writer: dict[str, Any]) -> None:
        """`writer` is the record of the attempt that saved the checkpoint."""
        earlier = None
        with suppress(ValidationError):
            earlier = Probe.model_validate(writer.get("data"))
        read = partial(probe, session.program.data, session.settings.micro_batch, session.workers)
        session.probe = now = read(earlier)
        if earlier and earlier.platform == now.platform and earlier != now:
            # Items that are random in a way that cannot be seeded prove nothing.
            is_proven = earlier.arrays != now.arrays or read(earlier) == now
            session.has_other_data = True if is_proven else None
            if now.differs_by_rounding(earlier):
                session.edits.append("the data a little")

    def _begin_stream(self, stream: Stream, session: Session) -> None:
        def begin() -> None:
            for span in (settings.steps, settings.save_every, settings.preview_every):
                session.is_due(span)  # Refuses unknown epochs.
            stream.begin(session.progress.stream, settings, batches, session.workers)

        settings, batches = session.settings, session.program.batches_per_step
        self.world.together(begin)
        stream.require_same_on(self.world)

    def _require_whole(self, state: State, data: Dataset) -> None:
        self.require_usable(data)
        for optimizer in state.names.optimizers:
            require_on_device(state.names.optimized_by(optimizer), self.world.device)
        if self.checkpoint:
            state.require_all_of(parts_in(self.checkpoint.manifest.checksums))


def load_checkpoint(state: State, checkpoint: Checkpoint | None, only: list[str] | None) -> None:
    if checkpoint:
        missing = state.tensors() if checkpoint.manifest.imported else {}
        is_sliced = checkpoint.manifest.format_version >= SLICED_FORMAT_VERSION
        lazily = is_sliced or any(map(is_sharded, state.names.parameters))
        stored = missing | read_parts(checkpoint, frozen=False, lazily=lazily)
        read_whole = partial(read_part, checkpoint.path, lazily=lazily)
        state.restore(stored, read_records(checkpoint.path), read_whole, only)


def load_attributes(state: State, checkpoint: Checkpoint | None, modes: bool = True) -> None:
    if (
        checkpoint
        and state.attributes
        and (record := read_records(checkpoint.path).get(ATTRIBUTES))
    ):
        with torch.no_grad():
            state.attributes.restore(read_part(checkpoint.path, ATTRIBUTES), record, modes)


def prepare(
    plan: Plan,
    world: World,
    which_checkpoint: str | None,
    fetch: Callable[[Checkpoint], Checkpoint],
) -> Start:
    """Without `which_checkpoint`, the run begins again at step 0."""
    with long_work("verifying the checkpoint"):
        choose = plan.folder.checkpoints.choose
        checkpoint = world.on_main(lambda: choose(which_checkpoint) if which_checkpoint else None)
        checkpoint = checkpoint and fetch(checkpoint)
    if checkpoint:
        for warning in checkpoint.warnings:
            log.warning("%s Falling back to an earlier one.", warning)
    resolved = world.together(lambda: _validated(plan, checkpoint, world))
    _require_same_on_all_ranks(plan, resolved.given, world)
    if resolved.settings.trackers:
        with long_work("importing the trackers"):
            world.on_main(lambda: len(tracker_classes(resolved.settings)))
    for notice in plan.notices:
        log.info("%s", notice)
    return Start(plan, world, resolved, checkpoint)


def _validated(plan: Plan, checkpoint: Checkpoint | None, world: World) -> Resolved:
    resolved = plan.resolve(checkpoint)
    require_usable_layout(resolved.settings, world.size)
    if resolved.settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise Refusal("TensorBoard is not installed.", "Run `pip install tensorboard`.")
    return resolved


def _require_same_on_all_ranks(plan: Plan, settings: RunSettings, world: World) -> None:
    # Paths may rightly differ between nodes; the data's contents are compared later.
    own = settings.model_dump(mode="json", exclude={"data": {"path", "stage_to"}})
    own["trainer"] = plan.definition.name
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
