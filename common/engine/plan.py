"""From a command line to a run folder and its settings. Nothing here changes a run."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from common.credentials import without_credentials
from common.distributed.environment import read_placement
from common.engine.program import Definition
from common.errors import Refusal
from common.runs.checkpoints import Checkpoint, Checkpoints
from common.runs.folder import RunFolder
from common.runs.mounts import require_lasting
from common.runs.remote.folder import RemoteFolder, open_run
from common.settings import layers
from common.settings.documents import read_document
from common.settings.flags import Request
from common.settings.layers import Layer, show
from common.settings.run import RunSettings, clashing_names, steps_in, without_clashing_names
from common.settings.schema import settings_of
from common.state.hyperparameters import Changes
from common.urls import address_of

# These describe where the run is now, not what it is.
NOT_INHERITED = ("device", "data.stage_to", "cuda.share", "repaired")
# A checkpoint never chooses which code is imported.
_NAMES_CODE = "trackers"
_NEEDED_TO_MEET = (
    "device",
    "cuda.share",
    "rendezvous_timeout",
    "hang_timeout",
    "disk_patience",
    "repaired",
)


@dataclass(frozen=True)
class Resolved:
    """`given` is what the program gets, and a checkpoint keeps. The engine acts on `settings`."""

    given: RunSettings
    preset: str | None
    # Old and new value of each setting that differs from the checkpoint's.
    changes: Changes = field(default_factory=dict)

    @cached_property
    def settings(self) -> RunSettings:
        return without_clashing_names(self.given)


class Plan:
    def __init__(self, definition: Definition, request: Request) -> None:
        self.definition = definition
        self.request = request
        self.presets = definition.presets
        self.notices: list[str] = []
        self.overrides = self._overrides()
        path = self._run_dir()
        address = address_of(path)
        self.folder = RemoteFolder(address, to_train=True) if address else RunFolder(path)
        self.folder.require_run_or_new()
        if not address:
            require_lasting(path)
        # Provisional: the choice is made again, with checksums, once the folder is held.
        try:
            resolved = self.resolve(self._peek())
        except Refusal:
            if not self._may_be_elsewhere():
                raise
            early = {key: self.overrides[key] for key in _NEEDED_TO_MEET if key in self.overrides}
            resolved = Resolved(layers.validate(RunSettings, early), None)
        self.given, self.settings = resolved.given, resolved.settings

    def resolve(self, checkpoint: Checkpoint | None) -> Resolved:
        schema = self.definition.schema
        if checkpoint is None:
            return self._new(self.definition.complete_settings)
        manifest = checkpoint.manifest
        self._require_same_program(manifest.trainer)
        stored = layers.as_layer(layers.parse(schema, manifest.config, str(checkpoint.path)))
        # The run's own preset is already part of its settings, and may have been revised since.
        preset = self.request.preset or manifest.preset
        base = stored if preset == manifest.preset else self._switched_to(preset, stored)
        dropped = {*NOT_INHERITED} - {*clashing_names(schema)}
        inherited = {key: value for key, value in base.items() if key not in dropped}
        if _NAMES_CODE not in clashing_names(schema):
            usual = schema.model_fields[_NAMES_CODE].default
            known = preset if preset in self.presets.descriptions else None
            inherited[_NAMES_CODE] = self.presets.layer(known).get(_NAMES_CODE, usual)
        settings = layers.validate(schema, inherited | self.overrides)
        before, now = without_credentials((stored, layers.as_layer(settings)))
        changes = {key: (before[key], value) for key, value in now.items() if value != before[key]}
        self._refuse_fixed(changes)
        if "skip_steps" in changes and "skip_steps" not in clashing_names(schema):
            _require_untaken(settings.skip_steps, stored["skip_steps"], manifest.step)
        return Resolved(settings, preset, changes)

    def _require_same_program(self, name: str) -> None:
        if name != self.definition.name:
            raise Refusal(
                f"{self.folder.name} is a run of {name}, not of {self.definition.name}.",
                "Choose another --run-dir.",
            )

    def _new(self, complete: Callable[[Layer], Layer]) -> Resolved:
        preset = self.request.preset or self.presets.default
        layer = complete(self.presets.layer(preset) | self.overrides) | self.overrides
        return Resolved(layers.validate(self.definition.schema, layer), preset)

    def _overrides(self) -> Layer:
        schema, request = self.definition.schema, self.request
        overrides: Layer = {}
        if request.config:
            values, self.notices = self.definition.translate_config(read_document(request.config))
            overrides = layers.flatten(schema, values, str(request.config))
        changes = layers.changes_from(schema, request.assignments, request.flags)
        return layers.with_absolute_paths(schema, overrides) | changes

    def _switched_to(self, preset: str | None, stored: Layer) -> Layer:
        defaults = layers.as_layer(
            layers.validate(self.definition.schema, self.presets.layer(preset))
        )
        return defaults | {key: stored[key] for key in ("seed", "init_from", "data.path")}

    def _run_dir(self) -> Path:
        return self.request.run_dir or self._default_run_dir()

    def _default_run_dir(self) -> Path:
        preset = self.request.preset or self.presets.default
        return folder_for([self.definition.name, preset], self._identity())

    def _identity(self) -> Layer:
        """Only departures from the preset are hashed, so new settings do not rename old runs."""
        resolved = self._new(lambda layer: layer)
        plain = layers.validate(self.definition.schema, self.presets.layer(resolved.preset))
        usual, actual = layers.as_layer(plain), layers.as_layer(resolved.given)
        identity = {key: actual[key] for key in self._fixed_keys() if actual[key] != usual[key]}
        if data := resolved.settings.data.path:
            inside = Path(data).is_relative_to(Path.cwd())
            identity["data.path"] = os.path.relpath(data) if inside else data
        return identity

    @cached_property
    def saved(self) -> Checkpoints:
        """As far as is known before the folder is held. Only a dry run asks a bucket."""
        if isinstance(self.folder, RemoteFolder) and self._only_describes:
            return open_run(Path(self.folder.bucket.address)).checkpoints
        return self.folder.checkpoints

    @property
    def _only_describes(self) -> bool:
        return self.request.dry_run or self.request.list_settings

    def _may_be_elsewhere(self) -> bool:
        """Whether the run's checkpoints may be in a bucket or on another node, and not here."""
        placement = read_placement(os.environ)
        several_nodes = placement.local_world_size < placement.world_size
        is_remote = isinstance(self.folder, RemoteFolder)
        return not self._only_describes and (
            is_remote or (several_nodes and not self.saved.steps())
        )

    def _peek(self) -> Checkpoint | None:
        which, checkpoints = self.request.checkpoint, self.saved
        try:
            return checkpoints.choose(which, verify_files=False)
        except Refusal:
            # After a restart, the step that the command names may long have been pruned.
            if self.request.dry_run or not checkpoints.steps():
                raise
            return checkpoints.choose("latest", verify_files=False)

    def _fixed_keys(self) -> list[str]:
        return [setting.key for setting in settings_of(self.definition.schema) if setting.fixed]

    def _refuse_fixed(self, changes: Changes) -> None:
        conflicts = [
            f"  {key}: {show(changes[key][0])} in the checkpoint, {show(changes[key][1])} now"
            for key in self._fixed_keys()
            if key in changes
        ]
        if conflicts:
            raise Refusal(
                "\n".join([f"{self.folder.name} cannot resume with other values of:", *conflicts]),
                "Leave them out to resume, or choose another --run-dir; "
                "--init-from carries over the weights that fit.",
            )


def _require_untaken(skipped: Sequence[str], earlier: Sequence[str], taken: int) -> None:
    """A checkpoint cannot unlearn a step."""
    spans = sorted(map(steps_in, earlier), key=lambda span: span.start)
    for new in map(steps_in, skipped):
        first = new.start
        for span in spans:
            first = span.stop if first in span else first
        if first in new and first <= taken:
            raise Refusal(
                f"skip_steps names step {first}, but the checkpoint of step {taken} has had it.",
                f"Add --checkpoint with a saved step before {first}, or use another --run-dir.",
            )


def folder_for(names: list[str | None], identity: Layer) -> Path:
    def named_by(facts: Layer) -> Path:
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
        return Path("runs", "-".join(filter(None, [*names, digest[:8]])))

    # A stored run may be named by an address with its credentials.
    stored, folder = named_by(identity), named_by(without_credentials(identity))
    return stored if stored.exists() and not folder.exists() else folder
