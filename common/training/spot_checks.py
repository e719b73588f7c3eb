"""Which steps are spot-checked, and what follows when ranks disagree."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from common.distributed.world import World
from common.errors import PeerLost, Setback
from common.runs.folder import Doubt
from common.step.spot_check import Dispute, SpotCheck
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
        self.checked_step, self.doubts = world.on_main(
            lambda: (writer.status.checked_step, writer.status.doubts)
        )
        self.is_faulty = self._has_passed = False
        # A restart may well have got the same card again.
        self._is_on_probation = any(
            doubt.after == (self.checked_step or 0) and doubt.has_culprit for doubt in self.doubts
        )
        self._keep(self.checked_step, self.first_step)

    def for_phase(self, name: str, share: Mapping[int, Any]) -> SpotCheck | None:
        step = self.progress.step + 1
        if not self.every or self.world.generation:
            return None
        if step % self.every and not (self._is_on_probation and step == self.first_step + 1):
            return None
        return SpotCheck(self.world, share, step // self.every, partial(self._conclude, name))

    def after_step(self) -> None:
        if self._has_passed and not self.world.generation:
            self.checked_step = self.progress.step
            self._keep(self.checked_step)
            self.writer.update_status(checked_step=self.checked_step)
        self._has_passed = False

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
        doubt, self.is_faulty = self._doubt(cause, True), dispute.faulty == self.world.rank
        if not self.is_faulty:
            raise PeerLost(cause)
        raise Setback(
            cause,
            f"{doubt.consequence}\nLeave that card or node out. If instead your code does "
            f"something else on that rank, {_VERIFY}, or --set spot_check_every=0.",
        )

    def _doubt(self, cause: str, has_culprit: bool) -> Doubt:
        def newest_sound() -> int | None:
            steps = self.checkpoints.steps()
            return max((step for step in steps if step <= after), default=None)

        after = self.checked_step or 0
        doubt = Doubt(
            cause=cause,
            has_culprit=has_culprit,
            after=after,
            kept=self.world.on_main(newest_sound),
            began=next((d.began for d in self.doubts if d.after == after), self.first_step),
        )
        self.doubts = [*(earlier for earlier in self.doubts if earlier.after != after), doubt]
        self._keep()
        self.writer.update_status(doubts=self.doubts)
        return doubt

    def _keep(self, *steps: int | None) -> None:
        """The next check may show that any checkpoint since these is wrong."""
        doubted = {doubt.back_to for doubt in self.doubts}
        self.checkpoints.sound_steps = {*doubted, *filter(None, steps if self.every else ())}

    def _name(self, rank: int) -> str:
        member = self.world.members[rank]
        card = filter(None, [member.device, member.gpu_uuid and member.hardware, member.gpu_uuid])
        return f"{rank} on {member.process.host} ({', '.join(card)})"
