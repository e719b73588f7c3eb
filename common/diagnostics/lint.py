"""What goes untrained or unsaved. Training warns of it once, and `anyrank verify` fails."""

import logging
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common.data.streams.dataset import Stream
from common.diagnostics.untracked import Untracked
from common.engine.hooks import Hook
from common.engine.session import Session
from common.errors import Failure
from common.nn.averaging import is_half
from common.state.digests import digest_of
from common.state.model_checks import HasState, unsaved_state
from common.step.step import Step
from common.text import some_of

# Some parameters rightly wait a while for their first gradient.
_PATIENCE_STEPS = 100
_FEWEST_STEPS = 4

log = logging.getLogger("anyrank")


class TrainingLint(Hook):
    """Finds parameters that no gradient reaches, and optimisers whose weights stay as they are."""

    def __init__(self, session: Session) -> None:
        self.session, self.state, self.progress = session, session.state, session.progress
        self.first_step = session.first_step
        self._skipped_before = self.progress.skipped_updates
        self._weights_before = self._optimized_weights()
        self._keys = self._keys_of_weights()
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
        if self._weights_before and (is_last or step == self.first_step + _PATIENCE_STEPS):
            self._look_at_the_updates()

    def before_save(self) -> None:
        before, self._keys = self._keys, self._keys_of_weights()
        if new := sorted(self._keys - before):
            log.warning(
                "These have appeared in training: %s. A resume is refused unless the program makes "
                "them before its loop, as prune.identity() does for pruning.",
                some_of(new),
            )

    def _keys_of_weights(self) -> set[str]:
        parts = self.state.weights().items()
        return {f"{part}.{key}" for part, of in parts for key in of if not key.startswith("extra/")}

    def _unsaved(self) -> Iterator[str]:
        """A sentence for each thing that a resume would lose."""
        yield from ()

    def _optimized(self) -> list[str]:
        return sorted({name for names in self._by_optimizer().values() for name in names})

    def _by_optimizer(self) -> dict[str, list[str]]:
        names = self.state.names
        return {
            names.part_names[id(o)]: [
                n for n, p in names.optimized_by(o).items() if p.requires_grad
            ]
            for o in names.optimizers
        }

    def _is_meant(self, name: str) -> bool:
        return any(fnmatchcase(name, p) for p in self.session.settings.unused_parameters)

    def _untrained(self) -> Iterator[str]:
        waiting, groups = set(self.progress.without_gradient or ()), self._by_optimizer().values()
        # A whole optimiser may begin late, as a discriminator's does.
        begun = [names for names in groups if not waiting.issuperset(names)] or groups
        unreached = {n for names in begun for n in names if n in waiting and not self._is_meant(n)}
        if unreached:
            yield (
                f"No gradient has ever reached {some_of(sorted(unreached))}. The loss does not use "
                "them, or detach(), no_grad or a reentrant checkpoint whose inputs need no "
                "gradient cuts them off. If that is meant, list them in the setting "
                "unused_parameters."
            )

    def _optimized_weights(self) -> dict[str, dict[str, str]]:
        parameters = {name: p for p, name in self.state.names.parameters.items()}
        return {
            optimizer: {n: digest_of(parameters[n]) for n in names if not self._is_meant(n)}
            for optimizer, names in self._by_optimizer().items()
        }

    def _steps_with_gradients(self) -> int:
        skipped = self.progress.skipped_updates - self._skipped_before
        return self.progress.step - self.first_step - skipped

    def _look_at_the_updates(self) -> None:
        """By the weights, since an optimiser may be stepped through any kind of wrapper."""
        before, self._weights_before, world = self._weights_before, {}, self.session.world
        if (steps := self._steps_with_gradients()) < _FEWEST_STEPS:
            return
        now = {name: digests for name, digests in self._optimized_weights().items() if digests}
        # Under sharding, one rank's rows may rightly stay as they are.
        moved = [now[name] != before.get(name) for name in now]
        if world.group_size > 1:
            moved = world.retry_on_peer_loss(partial(world.any, moved))
        for name in (name for name, has_moved in zip(now, moved, strict=True) if not has_moved):
            fact = f"No weight of {name} has changed in these {steps} steps."
            if any(moved) or self.first_step:
                self.session.advice.append(f"{fact} That is right if it begins later.")
                log.info("%s", self.session.advice[-1])
            elif set(self.progress.without_gradient or ()) != set(self._optimized()):
                self.session.note_omissions(
                    f"{fact} Its step() may never be called, or come just after a zero_grad(). Or "
                    "its learning rate is 0, as under a scheduler that is never stepped."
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


class TrainerLint(TrainingLint):
    """Also finds a trainer's attributes that no checkpoint holds."""

    def __init__(self, session: Session, trainer: HasState) -> None:
        self.trainer = trainer
        super().__init__(session)

    def before_save(self) -> None:
        super().before_save()
        self.session.note_omissions(*self._unsaved())

    def _unsaved(self) -> Iterator[str]:
        self.state.follow(self.trainer.state())
        yield from sorted(unsaved_state(self.trainer, self.state))


class ScriptLint(TrainingLint):
    """Also finds what a script changes but has not tracked. A new run stops for that."""

    def __init__(self, session: Session, untracked: Untracked | None = None) -> None:
        keeps_a_stream = isinstance(session.program.data, Stream)
        self._untracked = untracked or Untracked(session.state, keeps_a_stream)
        self._updates = 0
        super().__init__(session)
        self._hook = register_optimizer_step_pre_hook(self._count_update)

    def before_step(self) -> None:
        if self.progress.step == 0:
            self._require_tracked()

    def after_step(self, step: Step) -> bool:
        if self.progress.step == 1:
            self._untracked.look()
            self._require_tracked()
        return False

    def before_save(self) -> None:
        super().before_save()
        self._untracked.follow_aliases()
        self.session.note_omissions(*(" ".join(_rebound(n)) for n in self._untracked.rebound))

    def close(self, has_failed: bool) -> None:
        self._hook.remove()

    def _require_tracked(self) -> None:
        """Later on a stop would cost steps, and no checkpoint would fit the mended script."""

        def gather() -> list[str]:
            return max(world.gather_objects(own)) if world.any([bool(own)])[0] else []

        world, own = self.session.world, sorted(self._untracked.certain)
        if found := world.retry_on_peer_loss(gather):
            self.can_salvage = False
            names = ", ".join(map(_keyword_for, found))
            raise Failure(
                f"{some_of(found)} changes in training but is not tracked, "
                "so a resume would lose it.",
                f"Add run.track({names}), and change it on every rank.",
            )
        if self._untracked.rebound:
            self.can_salvage = False
            raise Failure(*_rebound(min(self._untracked.rebound)))

    def _unsaved(self) -> Iterator[str]:
        self._untracked.look()
        if self.progress.step == 0 and self._untracked.certain:
            return
        for name in self._untracked.found.values():
            yield (
                f"{name} changes in training but is not tracked, so a resume would lose it. "
                "Give it to run.track()."
            )
        for name in sorted(self._untracked.rebound):
            yield " ".join(_rebound(name))

    def _count_update(self, *_: Any) -> None:
        self._updates += 1

    def _look_at_the_updates(self) -> None:
        steps = self._steps_with_gradients()
        if steps >= _FEWEST_STEPS and 0 < 2 * self._updates <= steps:
            self.session.note_omissions(
                "Many steps have no optimizer.step(), and the next step clears their gradient. "
                "To accumulate, raise `batch`, and call it in every step."
            )
        super()._look_at_the_updates()


def _rebound(name: str) -> tuple[str, str]:
    return (
        f"{name} is now another object than the one that is tracked, so a resume would lose it.",
        f"Change a tensor in place, as with {name}.copy_(). Make and track every optimiser and "
        "scheduler before the loop.",
    )


def _keyword_for(path: str) -> str:
    """Of `self.ema` or `schedulers.0`."""
    code = re.sub(r"\.(\d+)", r"[\1]", path)
    return f"{path.removeprefix('self.').replace('.', '_')}={code}"
