"""What a library's run adds to the engine's loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from common.diagnostics.lint import ScriptLint
from common.diagnostics.untracked import Untracked
from common.engine.hooks import Hook
from common.engine.session import Session
from common.state.fingerprint import Fingerprinter, Fingerprints, changed_parts
from common.step.batches import Short
from common.step.context import Share
from common.step.effects import Row
from common.step.inspector import Extras, Inspector
from common.step.micro_batch import MicroBatch
from common.step.step import Step
from common.training.library.pooling import pooled

# Launchers kill 30 s after their signal, and a stop is seen only when the library's work is over.
_LONG_PAUSE_SECONDS = 5.0


class LibraryHook(Hook):
    """Pools what micro-batches collect, and guards the pauses in which the library works."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.wants_save = self.needs_a_pass = False
        self.pending: Any = None
        self.collected: dict[int, Any] = {}
        # Until one has been seen, a pause may be long or change the state.
        self.are_pauses_risky = True
        self._fingerprinter = Fingerprinter()
        self._before_the_pause: Fingerprints = {}
        self._pause_began: float | None = None
        # For the modules' attributes, which no fingerprint covers.
        self._undo_the_pause: Callable[[], None] | None = None

    @property
    def can_salvage(self) -> bool:  # type: ignore[override]
        """A resume does the pause's work again, so a checkpoint must hold none of it."""
        return not self.has_changed_in_the_pause()

    @property
    def is_in_a_pause(self) -> bool:
        return self._pause_began is not None

    def has_changed_in_the_pause(self) -> bool:
        before = self._before_the_pause
        return bool(before and changed_parts(before, self._fingerprints()))

    def begin_pause(self, is_saved: bool) -> None:
        self._before_the_pause, self._pause_began = self._fingerprints(), time.monotonic()
        attributes = None if is_saved else self.session.state.attributes
        self._undo_the_pause = attributes.way_back() if attributes else None

    def undo_step(self) -> None:
        if self._undo_the_pause:
            self._undo_the_pause()

    def before_step(self) -> None:
        if (began := self._pause_began) is not None:
            is_long, self._pause_began = time.monotonic() - began > _LONG_PAUSE_SECONDS, None
            self.are_pauses_risky = is_long or self.has_changed_in_the_pause()

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector:
        return _Collecting(self, share)

    def after_step(self, step: Step) -> bool:
        wants_save, self.wants_save, self._before_the_pause = self.wants_save, False, {}
        self._undo_the_pause = None
        return wants_save

    def _fingerprints(self) -> Fingerprints:
        return self._fingerprinter.of(self.session.state.parts)


class _Collecting(Inspector):
    def __init__(self, hook: LibraryHook, share: Share) -> None:
        self.hook, self.share = hook, share
        self._own: dict[int, Any] = {}

    def before_share(self) -> Extras:
        """The result is dropped. It lets an idle rank reach an update that lies in the loop."""
        is_idle = all(isinstance(data, Short) and not data.size for data in self.share.values())
        if self.hook.needs_a_pass and is_idle:
            return self.hook.session.loader.read_now(0, [0]).items()
        return ()

    def begin(self, micro: MicroBatch) -> None:
        self.hook.pending = None

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        if micro.index in self.share and self.hook.pending is not None:
            self._own[micro.index] = self.hook.pending

    def review(self, marks: Mapping[str, Tensor], means: Mapping[str, float], norm: float) -> None:
        self.hook.collected = pooled(self.hook.session.world, self._own)


class _NotKept(Untracked):
    is_kept: Callable[[object], bool]

    def _stateful(self) -> Iterator[tuple[object, Callable[[], object], Callable[[], object]]]:
        return (found for found in super()._stateful() if not self.is_kept(found[0]))


class LibraryLint(ScriptLint):
    """The script cannot call `run.track`, so the remedy is the adapter's to give."""

    def __init__(self, session: Session, is_kept: Callable[[object], bool], remedy: str) -> None:
        untracked, self._remedy = _NotKept(session.state, keeps_a_stream=True), remedy
        untracked.is_kept = is_kept
        super().__init__(session, untracked)

    def _require_tracked(self) -> None:
        """A warning must do, since the libraries make such objects for their own ends too."""

    def _unsaved(self) -> Iterator[str]:
        self._untracked.look()
        for name in self._untracked.found.values():
            yield f"{name} changes in training, and a resume would lose it. {self._remedy}"
