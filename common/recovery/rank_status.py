"""What ranks tell each other when collectives no longer work."""

from pydantic import BaseModel

from common.distributed.rounds import Incident, WaitPoint


class Decision(BaseModel, frozen=True):
    """Who goes on. Ranks keep the numbers with which the attempt began."""

    number: int = 0
    name: str = ""
    ranks: list[int]
    # Then `ranks` is the one that saves what it holds, and says what happened.
    ends: bool = False
    incident: Incident | None = None
    # The rank and port of the store at which the new group forms.
    store: tuple[int, int] = (0, 0)
    # Of the rank that was furthest.
    furthest: WaitPoint = WaitPoint()
    # Those that may still be alive, although they do not answer.
    silent: list[int] = []


class RankStatus(BaseModel, frozen=True):
    step: int
    doing: str
    waiting: bool
    progressing: bool
    # In work that the others need not wait for, and that may take hours.
    dispensable: bool
    # For how long it had waited when it gave up on the others.
    gave_up_after: float = 0
    # What its first collective that broke said.
    lost: str = ""
    answer: WaitPoint | None = None
    decision: Decision
