"""Which steps are spot-checked, and what follows when ranks disagree."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from common.distributed.world import World
from common.errors import PeerLost, Setback
from common.runs.folder import Doubt
from common.step.spot_check import Dispute, SpotCheck
from common.training.faulty_hardware import culprit_of
from common.training.run_writer import RunWriter
from common.training.session import Session

_VERIFY = "run `anyrank verify` on it"

log = logging.getLogger("anyrank")


class SpotChecks:
    def __init__(self, session: Session, world: World, writer: RunWriter) -> None:
        self.world = world
        self.writer = writer
        self.checkpoints = writer.folder.checkpoints
        self.progress = session.progress
        self.first_step = session.progress.step
        settings = session.engine
        self.every = settings.spot_check_every if settings.deterministic and world.size > 1 else 0
        self.checked_step, self.doubts, self.faulty = world.on_main(
            lambda: (writer.status.checked_step, writer.status.doubts, writer.status.faulty)
        )
        self.is_faulty = self._has_passed = False
        self._keep(self.checked_step, self.first_step)

    @property
    def has_found_a_culprit(self) -> bool:
        return any(doubt.is_pending for doubt in self.doubts)

    def for_phase(self, name: str, share: Mapping[int, Any]) -> SpotCheck | None:
        step = self.progress.step + 1
        if not self.every or self.world.generation or step % self.every:
            return None
        return SpotCheck(self.world, share, step // self.every, partial(self._conclude, name))

    def after_step(self) -> bool:
        """Returns whether the step has passed a check, and so is one to go back to."""
        has_passed, self._has_passed = self._has_passed and not self.world.generation, False
        if has_passed:
            self.checked_step = self.progress.step
            self._keep(self.checked_step)
            self.writer.update_status(checked_step=self.checked_step)
        return has_passed

    def write_status(self) -> None:
        """A rank that has taken over may have read an older status from its own disk."""
        self.writer.update_status(doubts=self.doubts, faulty=self.faulty)

    def _conclude(self, phase: str, dispute: Dispute | None) -> None:
        self._has_passed = dispute is None
        if dispute is None:
            return
        step = self.progress.step + 1
        what = (
            f"micro-batch {dispute.micro_batch}{f' of phase {phase}' * bool(phase)} at step {step}"
        )
        if dispute.faulty is None:
            names = f"Ranks {self._name(dispute.owner)} and {self._name(dispute.checker)}"
            doubt = self._doubt(f"{names} computed different results for {what}.", False)
            self.every = 0
            log.warning(
                "%s No one rank can be blamed. If the code may be the cause, %s; otherwise suspect "
                "these cards. %s Training goes on, without spot checks in this attempt.",
                *(doubt.cause, _VERIFY, doubt.consequence),
            )
            return
        cause = (
            f"Rank {self._name(dispute.faulty)} is faulty: it alone has another result for {what}."
        )
        self.faulty = [*self.faulty, culprit_of(self.world.members[dispute.faulty])]
        doubt, self.is_faulty = self._doubt(cause, True), dispute.faulty == self.world.rank
        if not self.is_faulty:
            raise PeerLost(cause)
        raise Setback(
            cause,
            f"{doubt.consequence}\nIf your code may do something else on that rank, {_VERIFY}.",
        )

    def _doubt(self, cause: str, has_culprit: bool) -> Doubt:
        def newest_sound() -> int | None:
            steps = self.checkpoints.steps()
            return max((step for step in steps if step <= after), default=None)

        after = self.checked_step or 0
        doubt = Doubt(
            cause=cause,
            has_culprit=has_culprit,
            is_pending=has_culprit,
            after=after,
            kept=self.world.on_main(newest_sound),
            began=next((d.began for d in self.doubts if d.after == after), self.first_step),
        )
        self.doubts = [*(earlier for earlier in self.doubts if earlier.after != after), doubt]
        self._keep()
        self.write_status()
        return doubt

    def _keep(self, *steps: int | None) -> None:
        """The next check may show that any checkpoint since these is wrong."""
        doubted = {doubt.back_to for doubt in self.doubts}
        self.checkpoints.sound_steps = {*doubted, *filter(None, steps if self.every else ())}

    def _name(self, rank: int) -> str:
        member = self.world.members[rank]
        card = filter(None, [member.device, member.gpu_uuid and member.hardware, member.gpu_uuid])
        return f"{rank} on {member.process.host} ({', '.join(card)})"
