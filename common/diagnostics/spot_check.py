"""Spot checks: each rank also computes a micro-batch of the one before it, and they compare."""

import hashlib
import logging
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.distributed.world import World
from common.engine.hooks import Hook
from common.engine.resume_checks import culprit_of
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.errors import PeerLost, TransientFailure
from common.runs.folder import FailedCheck
from common.state.digests import digest_of, summary_of
from common.step.batches import map_tensors, to_device
from common.step.context import Share
from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.inspector import Inspector
from common.step.micro_batch import MARK, PROVISIONAL, MicroBatch
from common.step.step import Step

# More than once, so that code which is random by itself seldom looks like a faulty card.
_TIMES_AGAIN = 2
_VERIFY = "run `anyrank verify` on it"

log = logging.getLogger("anyrank")


class Result(NamedTuple):
    micro_batch: int
    digest: str
    # The state in which it left the generators. Code changes that, and a card does not.
    draws: str


class Dispute(NamedTuple):
    micro_batch: int
    owner: int
    checker: int
    faulty: int | None = None


class SpotCheck(Inspector):
    """`conclude` is called on every rank, with None if all agree.

    The data is passed on as it is: reading it again may take a whole block of a shard.
    """

    allows_overlap = False

    def __init__(
        self,
        world: World,
        share: Mapping[int, Any],
        turn: int,
        conclude: Callable[[Dispute | None], None],
    ) -> None:
        self.world = world
        self.share = share
        self.conclude = conclude
        self._chosen = list(share)[turn % len(share)] if share else None
        self._parcel: bytes | None = None
        self._is_extra = self._is_wanted = False
        self._summaries: list[tuple[str, Tensor]] = []
        self._own: Result | None = None
        self._extras: list[Result] = []

    def before_share(self) -> Iterator[tuple[int, Any]]:
        if self._chosen is not None:
            self._parcel = _packed(self._chosen, self.share[self._chosen])
        if parcel := self.world.pass_on(self._parcel):
            yield from self._extra(parcel)

    def begin(self, micro: MicroBatch) -> None:
        self._is_wanted, self._summaries = self._is_extra or micro.index == self._chosen, []

    def see(self, gradients: Gradients) -> None:
        if self._is_wanted:
            self._summaries += [(name, summary_of(g)) for name, g in sorted(gradients.items())]

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        """What is only logged does not count: it may rightly be a time, or come from one rank."""
        if not self._is_wanted:
            return
        self.see(micro._losses)
        for key, rows, _ in reported:
            self.see({} if key.startswith(MARK) else {key: rows})
        names = [name for name, _ in self._summaries]
        parts = [summary.to(self.world.device) for _, summary in self._summaries]
        digest = _hashed(names, float(micro.weight), parts and digest_of(torch.cat(parts)))
        is_provisional = any(key == PROVISIONAL for key, _, _ in reported)
        result = Result(micro.index, "" if is_provisional else digest, _draws_on(self.world.device))
        if self._is_extra:
            self._extras.append(result)
        else:
            self._own = result

    def after_share(self) -> Iterator[tuple[int, Any]]:
        world = self.world
        owned, checked = zip(*world.gather_objects((self._own, self._extras)), strict=True)
        pairs = [
            (Dispute(result.micro_batch, owner, checker), owned[owner], result)
            for checker, owner in enumerate(np.roll(range(world.size), 1).tolist())
            for result in checked[checker]
            if result.digest and owned[owner].digest
        ]
        if not (differing := [pair for pair in pairs if pair[1].digest != pair[2].digest]):
            if pairs:
                self.conclude(None)
            return
        dispute, own, other = differing[0]
        suspects = set.intersection(*({d.owner, d.checker} for d, _, _ in differing))
        if world.size > 2 and suspects and own.draws == other.draws:
            parcel, self._extras = self._parcel if world.rank == dispute.owner else None, []
            parcel = world.from_rank(dispute.owner, parcel)
            for _ in range(_TIMES_AGAIN):
                yield from self._extra(parcel)
            digests = world.gather_objects({result.digest for result in self._extras})
            digests[dispute.owner].add(own.digest)
            digests[dispute.checker].add(other.digest)
            faulty = (r for r in suspects if len(set().union(*digests[:r], *digests[r + 1 :])) == 1)
            dispute = dispute._replace(faulty=next(faulty, None))
        self.conclude(dispute)

    def _extra(self, parcel: Any) -> Iterator[tuple[int, Any]]:
        index, data = pickle.loads(parcel)
        self._is_extra = True
        yield index, to_device(data, self.world.device)
        self._is_extra = False


def _packed(index: int, data: Any) -> bytes | None:
    """None for data that cannot leave its process, which then goes unchecked."""
    try:
        return pickle.dumps((index, map_tensors(Tensor.cpu, data)))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None


def _draws_on(device: torch.device) -> str:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return _hashed(list(map(digest_of, states)), random.getstate(), np.random.get_state())


def _hashed(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


class SpotChecks(Hook):
    """Chooses the steps to check, and acts when ranks disagree."""

    def __init__(self, session: Session, writer: RunWriter) -> None:
        self.world = world = session.world
        self.writer = writer
        self.checkpoints = writer.folder.checkpoints
        self.progress = session.progress
        self.first_step = session.progress.step
        settings = session.settings
        self.every = settings.spot_check_every if settings.deterministic and world.size > 1 else 0
        self.checked_step, self.doubts, self.faulty = world.on_main(
            lambda: (writer.status.checked_step, writer.status.doubts, writer.status.faulty)
        )
        self._has_passed = False
        self._keep(self.checked_step, self.first_step)

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> SpotCheck | None:
        number = step.index + 1
        if not self.every or self.world.takeovers or number % self.every:
            return None
        return SpotCheck(self.world, share, number // self.every, partial(self._conclude, phase))

    def after_step(self, step: Step) -> bool:
        """Returns whether the step has passed a check, and so is one to go back to."""
        has_passed, self._has_passed = self._has_passed and not self.world.takeovers, False
        if has_passed:
            self.checked_step = self.progress.step
            self._keep(self.checked_step)
            self.writer.update_status(checked_step=self.checked_step)
        return has_passed

    def _conclude(self, phase: str, dispute: Dispute | None) -> None:
        self._has_passed = dispute is None
        if dispute is None:
            return
        step = self.progress.step + 1
        what = f"micro-batch {dispute.micro_batch}{phase and f' of phase {phase}'} at step {step}"
        if dispute.faulty is None:
            names = f"Ranks {self._name(dispute.owner)} and {self._name(dispute.checker)}"
            check = self._record_failure(f"{names} computed different results for {what}.", False)
            self.every = 0
            log.warning(
                "%s No one rank can be blamed. If the code may be the cause, %s; otherwise suspect "
                "these cards. %s Training goes on, without spot checks in this attempt.",
                *(check.cause, _VERIFY, check.consequence),
            )
            return
        cause = (
            f"Rank {self._name(dispute.faulty)} is faulty: it alone has another result for {what}."
        )
        self.faulty = [*self.faulty, culprit_of(self.world.members[dispute.faulty])]
        check, self.can_salvage = (
            self._record_failure(cause, True),
            dispute.faulty != self.world.rank,
        )
        if self.can_salvage:
            raise PeerLost(cause)
        raise TransientFailure(
            cause,
            f"{check.consequence}\nIf your code may do something else on that rank, {_VERIFY}.",
        )

    def _record_failure(self, cause: str, has_culprit: bool) -> FailedCheck:
        def newest_sound() -> int | None:
            steps = self.checkpoints.steps()
            return max((step for step in steps if step <= after), default=None)

        after = self.checked_step or 0
        check = FailedCheck(
            cause=cause,
            has_culprit=has_culprit,
            is_pending=has_culprit,
            after=after,
            kept=self.world.on_main(newest_sound),
            began=next((d.began for d in self.doubts if d.after == after), self.first_step),
        )
        self.doubts = [*(earlier for earlier in self.doubts if earlier.after != after), check]
        self._keep()
        self.writer.update_status_on_all(doubts=self.doubts, faulty=self.faulty)
        return check

    def _keep(self, *steps: int | None) -> None:
        """The next check may show that any checkpoint since these is wrong."""
        doubted = {check.back_to for check in self.doubts}
        self.checkpoints.sound_steps["spot checks"] = {
            *doubted,
            *filter(None, steps if self.every else ()),
        }

    def _name(self, rank: int) -> str:
        member = self.world.members[rank]
        card = filter(None, [member.device, member.gpu_uuid and member.hardware, member.gpu_uuid])
        return f"{rank} on {member.process.host} ({', '.join(card)})"
