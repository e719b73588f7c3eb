"""Saying what went wrong, given what each rank last reported."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from common.distributed.board import Note
from common.errors import ExplainedError


@dataclass(frozen=True)
class RankReport:
    rank: int
    host: str
    note: Note | None
    alive: bool | None

    @property
    def name(self) -> str:
        return f"Rank {self.rank} on {self.host}"

    @property
    def silent(self) -> bool:
        return self.note is None or not self.note.answered

    @property
    def state(self) -> str:
        if self.note is None:
            return "no answer"
        activity = f"step {self.note.step}, {self.note.doing}"
        if self.silent:
            return f"no answer; last seen at {activity}"
        return f"{activity}, waiting for other ranks" if self.note.waiting else activity


@dataclass(frozen=True)
class Incident:
    headline: str
    details: str = ""
    # Hangs and lost ranks may well not happen again; an exception will.
    transient: bool = False


def explain_error(error: BaseException, own: RankReport) -> Incident:
    if isinstance(error, ExplainedError):
        return Incident(error.cause, error.remedy)
    summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    frames = "".join(traceback.format_exception(error)).rstrip()
    return Incident(f"{own.name} failed at {own.state}: {summary}", frames.removesuffix(summary))


def explain_lost_peer(error: BaseException, ranks: Sequence[RankReport]) -> Incident:
    silent = [rank for rank in ranks if rank.silent]
    if not silent:
        headline = "The connection between ranks broke, though all of them are alive."
        return Incident(headline, f"{error}\nCheck the network with `anyrank doctor`.", True)
    return Incident(
        f"{_names(silent)} died or became unreachable, without an error of its own.",
        f"{_table(ranks)}\nThe usual causes are the out-of-memory killer (see dmesg or sacct), "
        "kill -9 and a lost node.",
        transient=True,
    )


def explain_hang(seconds: float, ranks: Sequence[RankReport]) -> Incident:
    silent = [rank for rank in ranks if rank.silent]
    stuck = [rank for rank in ranks if rank.note and not rank.note.waiting]
    if silent:
        cause = f"{_names(silent)} {'died' if silent[0].alive is False else 'is frozen'}"
    elif stuck:
        cause = f"{_names(stuck)} is stuck"
    else:
        cause = "Every rank is waiting for another, so suspect the network"
    return Incident(
        f"{cause}: no progress for {seconds:g} s.",
        f"{_table(ranks)}\nStack dumps are in logs/. If this work was healthy, raise hang_timeout.",
        transient=True,
    )


def _names(ranks: Sequence[RankReport]) -> str:
    return ranks[0].name + (f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else "")


def _table(ranks: Sequence[RankReport]) -> str:
    """One line for each group of ranks that were doing the same on the same host."""
    groups: dict[tuple[str, str], list[str]] = {}
    for rank in ranks:
        groups.setdefault((rank.host, rank.state), []).append(str(rank.rank))
    return "\n".join(
        f"  rank {', '.join(numbers)} on {host}: {state}"
        for (host, state), numbers in groups.items()
    )
