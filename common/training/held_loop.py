"""A loop whose iterator a variable holds, as in `steps = enumerate(run.steps(data))`.

Its break closes nothing, so the step is still open when the run ends. What can be saved then
follows from what has changed since.
"""

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from common.engine.salvage import ChangeGuard
from common.errors import Failure
from common.state.fingerprint import Fingerprints, changed_parts
from common.text import some_of
from common.training.loop_exit import Consumer

_REMEDY = "Call run.finish() where the last step ends, such as just before the break."


class HeldLoop:
    def __init__(self, guard: ChangeGuard, consumer: Consumer) -> None:
        self.guard = guard
        self.consumer = consumer
        self._after_update: Fingerprints = {}
        self._after_last_steps_update: Fingerprints = {}
        self._hook = register_optimizer_step_post_hook(self._note_update)

    def begin_step(self) -> None:
        self._after_last_steps_update, self._after_update = self._after_update, {}

    def close(self) -> None:
        self._hook.remove()

    def require_whole(self, step: int, has_phases: bool) -> bool:
        """Raises unless the state is a whole step's. Returns whether it was surely a break."""
        guard, now = self.guard, self.guard.everything()
        if self.consumer.has_raised():
            raise left_by_an_exception(step)
        changed = changed_parts(guard.at_this_step, now)
        if late := self._changed_late(now) if has_phases else changed:
            raise Failure(
                f"The loop was left in step {step}, and {some_of(sorted(late))} may have changed "
                "since, so that step was not saved.",
                _REMEDY,
            )
        if not self.consumer.may_have_caught():
            return True
        usual = changed_parts(guard.at_last_step, guard.at_this_step)
        if has_phases and not (guard.at_last_step and usual <= changed):
            raise left_by_an_exception(step)
        return False

    def _changed_late(self, now: Fingerprints) -> set[str]:
        """The weights that have changed after the last update, as they do not in every step."""
        late = changed_parts(self._after_update, now)
        if self._after_last_steps_update:
            return late - changed_parts(self._after_last_steps_update, self.guard.at_this_step)
        parts = self.guard.session.state.parts
        return {name for name in late if _has_gradients(parts[name])}

    def _note_update(self, *_: object) -> None:
        self._after_update = self.guard.weights()


def left_by_an_exception(step: int) -> Failure:
    return Failure(
        f"The loop over run.steps() was left in step {step}, and not by a break.",
        "An exception may have left it half done, so it was not saved. To end a run on purpose, "
        "call run.finish() after a whole step, and outside any `except` block.",
    )


def _has_gradients(part: object) -> bool:
    return isinstance(part, nn.Module) and any(p.grad is not None for p in part.parameters())
