"""After a failure: finding out who is left, and deciding what they do.

The lowest rank that answers leads. If it dies meanwhile, the next one does.
"""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from common.distributed.rounds import WaitPoint
from common.recovery import diagnosis
from common.recovery.peer_server import PeerServer, Silence
from common.recovery.rank_status import Decision, RankStatus

_MOST_TAKEOVERS = 8
_POLL_SECONDS = 0.02
# Plain torchrun kills the survivors after 30 s, so a long preview is not waited for.
_DISPENSABLE_SECONDS = 10.0
_CANDIDATES_AT_ONCE = 16


class RollCall:
    def __init__(
        self,
        peer_server: PeerServer,
        rank: int,
        hosts: Sequence[str],
        current: Decision,
        open_store: Callable[[], int],
    ) -> None:
        self.peer_server = peer_server
        self.rank = rank
        self.hosts = hosts
        self.current = current
        self.open_store = open_store
        self.heard: dict[int, RankStatus | Silence] = {}

    def hold(self, group_size: int = 1, patience: float = math.inf) -> Decision:
        """Ranks that have not come within `patience` seconds count as frozen."""
        began, leader = time.monotonic(), None
        while True:
            left = [r for r in self.current.ranks if not isinstance(self.heard.get(r), Silence)]
            if left[0] == self.rank:
                self._ask(left)
            else:
                self._ask([leader] if leader == left[0] else left[:_CANDIDATES_AT_ONCE])
            leader, notes = left[0], _notes_among(self.heard)
            newest = max(
                (note.decision for note in notes.values()),
                key=lambda d: d.number,
                default=self.current,
            )
            if newest.number > self.current.number:
                return newest
            waited = time.monotonic() - began
            is_overdue = waited > patience
            if leader == self.rank and (is_overdue or self._all_have_come(notes, waited)):
                if is_overdue:
                    absent = (r for r, note in notes.items() if not note.answer and r != leader)
                    self.heard |= dict.fromkeys(absent, Silence.MUTE)
                decision = decide(self.current, self.heard, self.hosts, group_size)
                port = self.open_store() if len(decision.ranks) > 1 else 0
                return decision.model_copy(update={"store": (self.rank, port)})
            time.sleep(_POLL_SECONDS)

    def _ask(self, ranks: list[int]) -> None:
        self.heard |= self.peer_server.ask([r for r in ranks if r != self.rank], self.current.name)
        self.heard[self.rank] = self.peer_server.note(None)
        for rank, note in _notes_among(self.heard).items():
            theirs = note.decision
            if theirs.number == self.current.number and theirs.name != self.current.name:
                self.heard[rank] = Silence.MUTE  # It went on with the other side of a partition.

    def _all_have_come(self, notes: Mapping[int, RankStatus], waited: float) -> bool:
        absent = [n for n in notes.values() if not n.answer or n.decision.name != self.current.name]
        if not any(note.step for note in notes.values()):
            return not absent or waited > 1  # Before training there is nothing to save.
        some_came = len(absent) < len(notes)
        may_go = some_came and waited > _DISPENSABLE_SECONDS
        return all(note.dispensable and may_go for note in absent)


def decide(
    current: Decision,
    heard: Mapping[int, RankStatus | Silence],
    hosts: Sequence[str],
    group_size: int = 1,
) -> Decision:
    """Under sharding only whole groups can go on."""
    notes = _notes_among(heard)
    answers = {rank: note.answer for rank, note in notes.items() if note.answer}
    healthy = {rank: answer for rank, answer in answers.items() if not answer.error}
    sizes = Counter(rank // group_size for rank in healthy)
    healthy = {r: answer for r, answer in healthy.items() if sizes[r // group_size] == group_size}
    errors = [answer.error for answer in answers.values() if answer.error]
    positions = {answer.position or 0 for answer in healthy.values()}
    # An error that would recur, or anything but a death in a takeover, ends the attempt.
    may_recur = (
        errors or len(answers) == len(heard)
        if current.number
        else not all(error.transient for error in errors)
    )
    goes_on = (
        bool(healthy)
        and all(answer.position for answer in healthy.values())
        and max(positions) - min(positions) <= 1
        and not may_recur
        and current.number < _MOST_TAKEOVERS
    )
    newest = max(answers or notes, key=lambda r: (answers.get(r, WaitPoint()).whole_step or 0, -r))
    return Decision(
        number=current.number + 1,
        name=secrets.token_hex(8),
        ranks=list(healthy) if goes_on else [newest],
        ends=not goes_on,
        incident=diagnosis.joined(current.incident, diagnosis.explain(heard, hosts)),
        furthest=max(healthy.values(), key=lambda a: a.position or 0, default=WaitPoint()),
        silent=[*current.silent, *(rank for rank in heard if heard[rank] is Silence.MUTE)],
    )


def _notes_among(heard: Mapping[int, RankStatus | Silence]) -> dict[int, RankStatus]:
    return {rank: note for rank in sorted(heard) if isinstance(note := heard[rank], RankStatus)}
