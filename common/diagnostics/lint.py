"""What goes untrained or unsaved. Training warns of it once, and `anyrank verify` fails."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from common.data.streams.dataset import Stream
from common.diagnostics.untracked import Untracked
from common.engine.session import Session
from common.errors import Failure
from common.nn.averaging import is_half
from common.state.digests import digest_of
from common.state.model_checks import unsaved_state
from common.step.step import Step
from common.text import some_of

# Some parameters rightly wait a while for their first gradient.
_PATIENCE_STEPS = 100
_FEWEST_STEPS = 4
_SECONDS_BETWEEN_LOOKS = 60.0
_FAILED_PREVIEW = "A preview failed"

log = logging.getLogger("anyrank")


class TrainingLint:
    def __init__(self, session: Session, current_step: Callable[[], Step | None]) -> None:
        self.session = session
        self.state = state = session.state
        self.progress = progress = session.progress
        self.current_step = current_step
        self.first_step = progress.step
        self.found: list[str] = []
        self.updates = 0
        self._idle = {id(o): o for o in state.names.optimizers if isinstance(o, Optimizer)}
        streams = isinstance(session.trainer.data, Stream)
        self._untracked = Untracked(state, streams) if session.trainer.is_script else None
        self._last_look = float("-inf")
        self._skipped_before = progress.skipped_updates
        self._weights_before = self._optimized_weights() if self._untracked else {}
        self._hook = register_optimizer_step_pre_hook(self._before_update)
        if progress.without_gradient is None:
            progress.without_gradient = self._optimized()
        self.note(*session.warnings, *self._averages_in_half_precision())
        self.check_state(thoroughly=True)

    def note(self, *sentences: str) -> None:
        for sentence in sentences:
            if sentence not in self.found:
                self.found.append(sentence)
                log.warning("%s", sentence)

    def note_failed_preview(self, error: Exception) -> None:
        log.debug("The preview's error:", exc_info=error)
        if isinstance(error, OSError):
            log.warning("Could not write the preview of step %d: %s.", self.progress.step, error)
        elif not any(sentence.startswith(_FAILED_PREVIEW) for sentence in self.found):
            summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self.note(f"{_FAILED_PREVIEW}, and training goes on (see logs/): {summary}")

    def after_step(self, is_last: bool) -> None:
        step, waiting = self.progress.step, self.progress.without_gradient
        if step == self.first_step + 1 or is_last:
            self.check_state(thoroughly=True)
        sharded = self.session.sharded
        if sharded and sharded.guards.has_summed and self.session.engine.deterministic:
            self.note(
                "Something sums over sharded tensors, so its last bits depend on the number of "
                "processes. For the gradient's norm, use step.clip_grad_norm()."
            )
        nothing_moves = (
            step == 1 and not self.progress.skipped_updates and waiting == self._optimized()
        )
        if is_last or step == max(_PATIENCE_STEPS, self.first_step + 1) or nothing_moves:
            self.note(*self._untrained())
        if self._weights_before and (is_last or step == self.first_step + _PATIENCE_STEPS):
            self.note(*self._futile_updates())

    def check_state(self, thoroughly: bool = False) -> None:
        trainer = self.session.trainer
        self.state.follow(trainer.state())
        self.note(*sorted(unsaved_state(trainer, self.state)))
        if self._untracked and (
            thoroughly or time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS
        ):
            self._untracked.look()
            self._last_look = time.monotonic()
            advice = "changes in training but is not tracked, so a resume would lose it"
            self.note(
                *(
                    f"{name} {advice}. Give it to run.track()."
                    for name in self._untracked.found.values()
                )
            )
            for name in sorted(self._untracked.rebound):
                self.note(
                    f"{name} is now another tensor than the one that is tracked, so a resume would "
                    f"lose it. Change it in place, as with {name}.copy_()."
                )

    def close(self) -> None:
        self._hook.remove()

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._idle.pop(id(optimizer), None)
        self.updates += 1
        step, known = self.current_step(), self.state.names.parameters
        if (
            step
            and step.in_phase
            and any(p in known for g in optimizer.param_groups for p in g["params"])
        ):
            raise Failure(
                "optimizer.step() was called before the loop over step.micro_batches() had ended.",
                "Call it after that loop, and let the loop run to its end, without a break.",
            )

    def _optimized(self) -> list[str]:
        state_names = self.state.names
        named = (
            state_names.optimized_by(optimizer).items() for optimizer in state_names.optimizers
        )
        return sorted({name for items in named for name, p in items if p.requires_grad})

    def _untrained(self) -> Iterator[str]:
        patterns, state_names = self.session.engine.unused_parameters, self.state.names
        waiting = set(self.progress.without_gradient or ())

        def counts(name: str) -> bool:
            return not any(fnmatchcase(name, pattern) for pattern in patterns)

        if names := [name for name in self._optimized() if name in waiting and counts(name)]:
            yield (
                f"No gradient has ever reached {some_of(names)}. The loss does not use them, or "
                "detach(), no_grad or a reentrant checkpoint whose inputs need no gradient cuts "
                "them off. If that is meant, list them in the setting unused_parameters."
            )
        for key, optimizer in self._idle.items() if self.first_step == 0 else ():
            if any(
                counts(name) and name not in waiting for name in state_names.names_in(optimizer)
            ):
                yield f"{state_names.part_names[key]}.step() was never called, so it trains nothing."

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
