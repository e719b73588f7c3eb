"""Joint work that can be repeated by fewer ranks.

A round ends with a vote, which no rank passes before all have done the work. So ranks are never
more than one round apart, and if one of them is ahead, all the others hold the round's result.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import BaseModel

from common.errors import PeerLost


class Incident(BaseModel, frozen=True):
    headline: str
    details: str = ""
    # Hangs, lost ranks and broken hardware may well not recur; an exception will.
    transient: bool = False
    is_refusal: bool = False
    is_stuck: bool = False


class WaitPoint(BaseModel, frozen=True):
    """Where a rank has stopped to wait for a decision."""

    # The number of the round that it is in. None if what it was doing cannot be repeated.
    position: int | None = None
    last_votes: list[bool] = []
    # The step whose whole state it holds, if that is newer than the last save.
    whole_step: int | None = None
    error: Incident | None = None


class Rounds:
    def __init__(self, vote: Callable[[Sequence[bool]], list[bool]]) -> None:
        self.vote = vote
        # Regroups, and returns the answer of the rank that was furthest. None: nobody takes over.
        self.recover: Callable[[WaitPoint], WaitPoint] | None = None
        self.position = 0
        self.last_votes: list[bool] = []
        self.is_open = False

    def count_collective(self) -> None:
        """One outside any round cannot be repeated, so ranks on either side of it are far apart."""
        self.position += not self.is_open

    def round(self, flags: Sequence[bool] = ()) -> "Round":
        return Round(self, flags)


class Round:
    """Afterwards `votes` is None if the ranks that are left must do it again."""

    def __init__(self, rounds: Rounds, flags: Sequence[bool]) -> None:
        self.rounds = rounds
        self.flags = flags
        self.votes: list[bool] | None = None

    def __enter__(self) -> "Round":
        rounds = self.rounds
        # One inside another is only repeated as a part of that.
        self._recover = None if rounds.is_open else rounds.recover
        if self._recover:
            rounds.position, rounds.is_open = rounds.position + 1, True
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        rounds = self.rounds
        if not self._recover:
            self.votes = rounds.vote(self.flags) if self.flags and not error else []
            return False
        try:
            if error is None:
                with suppress(PeerLost):
                    self.votes = rounds.last_votes = rounds.vote(self.flags or [False])
                    return False
            elif not isinstance(error, PeerLost):
                return False
            furthest = self._recover(
                WaitPoint(position=rounds.position, last_votes=rounds.last_votes)
            )
            if furthest.position == rounds.position:
                rounds.position -= 1
            else:
                self.votes = rounds.last_votes = furthest.last_votes
            return True
        finally:
            rounds.is_open = False
