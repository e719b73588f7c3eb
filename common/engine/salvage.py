"""Telling whether the state is still that of the last whole step, so that a failure can save it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from common.engine.session import Session
from common.errors import Failure
from common.state.fingerprint import Fingerprinter, Fingerprints, changed_parts
from common.step.step import Step


class ChangeGuard:
    """Where no rank `can_salvage` the state alone, it takes no fingerprint of each step."""

    def __init__(self, session: Session, can_salvage: bool) -> None:
        self.session = session
        self.can_salvage = can_salvage
        self.at_this_step: Fingerprints = {}
        self.at_last_step: Fingerprints = {}
        self.updates_in_step = 0
        self._step: Step | None = None
        self._logged_before = session.progress.logged
        self._fingerprinter = Fingerprinter()
        self._before_side_work: Fingerprints = {}
        self._hook = register_optimizer_step_pre_hook(self._before_update)

    def everything(self) -> Fingerprints:
        return self._fingerprinter.of(self.session.program.state())

    def weights(self) -> Fingerprints:
        parts = self.session.program.state().items()
        return self._fingerprinter.of({n: p for n, p in parts if isinstance(p, nn.Module | Tensor)})

    def begin_step(self, step: Step) -> None:
        self._step, self.updates_in_step = step, 0
        self._logged_before = dict(self.session.progress.logged)
        if self.can_salvage:
            self.at_last_step, self.at_this_step = self.at_this_step, self.everything()

    def end_step(self) -> None:
        self._step = None

    def holds_a_whole_step(self) -> bool:
        """After a failure: whether nothing has changed since the last step ended."""
        if self._step and (self._step.batches_summed or self.updates_in_step):
            return False
        if self._step and changed_parts(self.at_this_step, self.everything()):
            return False
        return self.has_same_weights()

    def undo_logging(self) -> None:
        """Forgets what an unfinished step has logged."""
        if self._step:
            self.session.progress.logged = self._logged_before

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Goes round work that may swap weights, and fail before it has swapped them back."""
        outer = self._before_side_work
        self._before_side_work = outer or self.weights()
        yield
        self._before_side_work = outer

    def has_same_weights(self) -> bool:
        before = self._before_side_work
        return not (before and changed_parts(before, self.weights()))

    def close(self) -> None:
        self._hook.remove()

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self.updates_in_step += 1
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if self._step and self._step.skipped and self.session.state.names.scalers:
            optimizer.zero_grad()  # It was not stepped through the GradScaler.
        known = self.session.state.names.parameters
        if self._step and self._step.in_phase and any(parameter in known for parameter in held):
            raise Failure(
                "optimizer.step() was called before the loop over step.micro_batches() had ended.",
                "Call it after that loop, and let the loop run to its end, without a break.",
            )
