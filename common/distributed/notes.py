"""What ranks tell each other when collectives no longer work."""

from pydantic import BaseModel


class Incident(BaseModel, frozen=True):
    headline: str
    details: str = ""
    # Hangs, lost ranks and broken hardware may well not recur; an exception will.
    transient: bool = False
    is_refusal: bool = False


class Answer(BaseModel, frozen=True):
    """Where a rank has stopped to wait for a decision."""

    # The number of the round that it is in. None if what it was doing cannot be repeated.
    position: int | None = None
    last_votes: list[bool] = []
    # The step whose whole state it holds, if that is newer than the last save.
    whole_step: int | None = None
    error: Incident | None = None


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
    furthest: Answer = Answer()
    # Those that may still be alive, although they do not answer.
    silent: list[int] = []


class Note(BaseModel, frozen=True):
    step: int
    doing: str
    waiting: bool
    progressing: bool
    # In work that the others need not wait for, and that may take hours.
    dispensable: bool
    # For how long it had waited when it gave up on the others.
    gave_up_after: float = 0
    answer: Answer | None = None
    decision: Decision
