"""What goes untrained or unsaved. Training warns of it once, and `anyrank verify` fails."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from common.data.streams.dataset import Stream
from common.diagnostics.untracked import Untracked
from common.engine.hooks import Hook
from common.engine.session import Session
from common.nn.averaging import is_half
from common.state.digests import digest_of
from common.state.model_checks import HasState, unsaved_state
from common.text import some_of

# Some parameters rightly wait a while for their first gradient.
_PATIENCE_STEPS = 100
_FEWEST_STEPS = 4


class TrainingLint(Hook):
    """Finds parameters that no gradient reaches, and optimisers that are never stepped."""

    def __init__(self, session: Session) -> None:
        self.session, self.state, self.progress = session, session.state, session.progress
        self.first_step = session.first_step
        self.updates = 0
        self._idle = {id(o): o for o in self.state.names.optimizers if isinstance(o, Optimizer)}
        self._hook = register_optimizer_step_pre_hook(self._before_update)
        if self.progress.without_gradient is None:
            self.progress.without_gradient = self._optimized()
        session.note_omissions(*self._averages_in_half_precision(), *self._unsaved())

    def before_report(self, is_last: bool) -> None:
        step, waiting = self.progress.step, self.progress.without_gradient
        if step == self.first_step + 1 or is_last:
            self.session.note_omissions(*self._unsaved())
        nothing_moves = (
            step == 1 and not self.progress.skipped_updates and waiting == self._optimized()
        )
        if is_last or step == max(_PATIENCE_STEPS, self.first_step + 1) or nothing_moves:
            self.session.note_omissions(*self._untrained())

    def close(self, has_failed: bool) -> None:
        self._hook.remove()

    def _unsaved(self) -> Iterator[str]:
        """A sentence for each thing that a resume would lose."""
        yield from ()

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._idle.pop(id(optimizer), None)
        self.updates += 1

    def _optimized(self) -> list[str]:
        state_names = self.state.names
        named = (
            state_names.optimized_by(optimizer).items() for optimizer in state_names.optimizers
        )
        return sorted({name for items in named for name, p in items if p.requires_grad})

    def _untrained(self) -> Iterator[str]:
        patterns, state_names = self.session.settings.unused_parameters, self.state.names
        waiting = set(self.progress.without_gradient or ())

        def counts(name: str) -> bool:
            return not any(fnmatchcase(name, pattern) for pattern in patterns)

        if names := [name for name in self._optimized() if name in waiting and counts(name)]:
            yield (
                f"No gradient has ever reached {some_of(names)}. The loss does not use them, or "
                "detach(), no_grad or a reentrant checkpoint whose inputs need no gradient cuts "
                "them off. If that is meant, list them in the setting unused_parameters."
            )
        if self.first_step == 0:
            for key, optimizer in self._idle.items():
                if any(
                    counts(name) and name not in waiting for name in state_names.names_in(optimizer)
                ):
                    name = state_names.part_names[key]
                    yield f"{name}.step() was never called, so it trains nothing."

    def _averages_in_half_precision(self) -> Iterator[str]:
        for name, part in self.state.parts.items():
            if re.search(r"(^|_)ema($|_)|average|Average|EMA", f"{name}_{type(part).__name__}"):
                tensors = (
                    part.parameters()
                    if isinstance(part, nn.Module)
                    else self.state.tensors()[name].values()
                )
                if any(map(is_half, tensors)):
                    yield (
                        f"{name} keeps an average in half precision, where small updates round to "
                        "nothing. Keep it in float32."
                    )


class TrainerLint(TrainingLint):
    """Also finds a trainer's attributes that no checkpoint holds."""

    def __init__(self, session: Session, trainer: HasState) -> None:
        self.trainer = trainer
        super().__init__(session)

    def before_save(self) -> None:
        self.session.note_omissions(*self._unsaved())

    def _unsaved(self) -> Iterator[str]:
        self.state.follow(self.trainer.state())
        yield from sorted(unsaved_state(self.trainer, self.state))


class ScriptLint(TrainingLint):
    """Also finds what a script changes but has not tracked, and updates that change nothing."""

    def __init__(self, session: Session) -> None:
        self._untracked = Untracked(session.state, isinstance(session.program.data, Stream))
        super().__init__(session)
        self._skipped_before = self.progress.skipped_updates
        self._weights_before = self._optimized_weights()

    def before_report(self, is_last: bool) -> None:
        super().before_report(is_last)
        has_waited = self.progress.step == self.first_step + _PATIENCE_STEPS
        if self._weights_before and (is_last or has_waited):
            self.session.note_omissions(*self._futile_updates())

    def _unsaved(self) -> Iterator[str]:
        self._untracked.look()
        for name in self._untracked.found.values():
            yield (
                f"{name} changes in training but is not tracked, so a resume would lose it. "
                "Give it to run.track()."
            )
        for name in sorted(self._untracked.rebound):
            yield (
                f"{name} is now another tensor than the one that is tracked, so a resume would "
                f"lose it. Change it in place, as with {name}.copy_()."
            )

    def _optimized_weights(self) -> dict[int, list[str]]:
        state_names = self.state.names
        return {
            id(o): [digest_of(p) for p in state_names.optimized_by(o).values() if p.requires_grad]
            for o in state_names.optimizers
        }

    def _futile_updates(self) -> Iterator[str]:
        before, self._weights_before = self._weights_before, {}
        skipped = self.progress.skipped_updates - self._skipped_before
        if (steps := self.progress.step - self.first_step - skipped) < _FEWEST_STEPS:
            return
        if 0 < 2 * self.updates <= steps:
            yield (
                "Many steps have no optimizer.step(), and the next step clears their gradient. "
                "To accumulate, raise `batch`, and call it in every step."
            )
        state_names, waiting = self.state.names, set(self.progress.without_gradient or ())
        for key, digests in self._optimized_weights().items():
            optimizer: Any = self.state.parts[name := state_names.part_names[key]]
            has_gradients = set(state_names.optimized_by(optimizer)) - waiting
            if digests and digests == before.get(key) and has_gradients and key not in self._idle:
                yield (
                    f"{name}.step() has changed no weight. Its learning rate may be 0, as under a "
                    "scheduler that is never stepped, or a zero_grad() comes just before it."
                )
