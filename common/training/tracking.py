"""What a script has given to `run.track`, and restoring it."""

import logging
from collections.abc import Mapping

from common.engine.start import Start, load_attributes
from common.errors import Refusal
from common.sharding.sharding import Sharding
from common.state.fingerprint import Fingerprinter, Fingerprints, changed_parts
from common.state.parts import Stateful
from common.state.state import State
from common.text import some_of
from common.training.fine_tuning import source_for, take_from

log = logging.getLogger("anyrank")


class Tracking:
    def __init__(self, start: Start) -> None:
        settings = start.resolved.settings
        self.start = start
        self.source = source_for(start)
        self.sharding = Sharding(start.world, settings)
        digest = self.sharding.digest_of
        self.state = State(None, {}, start.world.device, settings.save_frozen, digest)
        self._as_restored: Fingerprints = {}
        self._is_adopted = False

    def track(self, objects: Mapping[str, Stateful]) -> None:
        # A compiled wrapper would put a prefix on every key.
        parts = {name: getattr(held, "_orig_mod", held) for name, held in objects.items()}
        for name in parts:
            if not name.isidentifier():
                raise Refusal(
                    f"'{name}' cannot be the name of a checkpoint's file.", "Use a Python name."
                )
            if name in self.state.parts:
                raise Refusal(
                    f"'{name}' is tracked already.", "Give each object a name of its own."
                )
            _require_unprepared(name, parts[name])
        self.state.add(parts)
        self.sharding.require_usable(self.state.names)
        self._restore(list(parts))
        if self.source and parts.keys() & self.state.weights().keys():
            take_from(self.state, self.source.tensors, self.source.origin, list(parts))

    def adopt(self, state: State, restores: bool) -> None:
        """Goes on with an earlier attempt's, which knows how its parts were constructed."""
        self.state, state.changes = state, {}
        self._is_adopted = not restores
        if restores:
            self._restore(list(state.parts))

    def restore_again(self, since: str) -> None:
        """The script's set-up runs on a resume too, and may load pretrained weights, say."""
        if not self.start.checkpoint or self._is_adopted:
            return
        own = self.changed_since_restored()
        if changed := sorted(set().union(*self.start.world.gather_objects(own))):
            log.info("Restored again: %s, which changed %s.", some_of(changed), since)
            self.start.world.together(lambda: self._restore(changed))
        load_attributes(self.state, self.start.checkpoint)

    def changed_since_restored(self) -> list[str]:
        return sorted(changed_parts(self._as_restored, self.fingerprints()))

    def fingerprints(self) -> Fingerprints:
        return Fingerprinter().of(self.state.parts)

    def _restore(self, names: list[str]) -> None:
        restored = self.start.restore(self.state, names)
        if self.start.checkpoint:
            parts = {name: self.state.parts[name] for name in restored}
            self._as_restored |= Fingerprinter().of(parts)


def _require_unprepared(name: str, held: object) -> None:
    """Accelerate need not be imported for its wrappers to be known."""
    if type(held).__module__ == "accelerate.scheduler":
        raise Refusal(
            f"{name} has been through Accelerate's prepare(), after which a scheduler steps once "
            "for each process.",
            "In a loop of your own, leave prepare() out. Or leave anyrank.Run() out, and start "
            "the Accelerate script as it is with `anyrank run`.",
        )
