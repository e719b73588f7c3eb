"""Saying what went wrong, given what each rank reports."""

import traceback
from collections.abc import Mapping, Sequence

from common.credentials import without_credentials
from common.distributed.rounds import Incident
from common.errors import ExplainedError, Refusal, is_transient
from common.recovery.peer_server import Silence
from common.recovery.rank_status import RankStatus

Heard = Mapping[int, RankStatus | Silence]


def explain_error(error: BaseException, who: str, where: str) -> Incident:
    transient = is_transient(error)
    if isinstance(error, ExplainedError):
        kind = {"transient": transient, "is_refusal": isinstance(error, Refusal)}
        return Incident(headline=error.cause, details=error.remedy, **kind)
    summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    frames = "".join(traceback.format_exception(error)).rstrip()
    frames = frames.rpartition("\n")[0] if frames.endswith(summary) else frames
    headline, frames = without_credentials((f"{who} failed at {where}: {summary}", frames))
    return Incident(headline=headline, details=frames, transient=transient)


def explain_stuck(who: str, seconds: float) -> Incident:
    return Incident(
        headline=f"{who} is stuck: no progress for {seconds:g} s.",
        details="Stack dumps are in logs/. If this work was healthy, raise hang_timeout.",
        transient=True,
        is_stuck=True,
    )


def explain_card(who: str, device: str) -> Incident:
    return Incident(
        headline=f"{who} is stuck: {device} does not finish its work.",
        details="The card hangs, or NCCL's abort has not freed it. Look for Xid lines in dmesg, "
        "and try `anyrank doctor --ranks`.",
        transient=True,
    )


def explain(heard: Heard, hosts: Sequence[str]) -> Incident:
    notes = [note for _, note in sorted(heard.items()) if isinstance(note, RankStatus)]
    errors = [note.answer.error for note in notes if note.answer and note.answer.error]
    error = min(errors, key=lambda error: error.transient, default=None)
    gone, mute = ([r for r in sorted(heard) if heard[r] is kind] for kind in Silence)
    waited = max(note.gave_up_after for note in notes)
    if gone:
        cause = f"{_names(gone, hosts)} died or became unreachable, without an error of its own."
        advice = (
            "The usual causes are the out-of-memory killer (see dmesg or sacct), kill -9 and a "
            "lost node."
        )
    elif mute:
        cause = f"{_names(mute, hosts)} is frozen or cut off"
        cause += f": no progress for {waited:g} s." if waited else "."
        advice = "If its node is up, suspect the network."
    elif error and not error.transient:
        return error
    elif error:
        cause, advice, error = error.headline, error.details, None
    elif waited:
        cause = f"Every rank is waiting for another: no progress for {waited:g} s."
        advice = "Stack dumps are in logs/. If they are alike, suspect the network."
    else:
        cause = "The connection between ranks broke, though all of them are alive."
        said = next((f"{note.lost.strip()}\n" for note in notes if note.lost), "")
        advice = f"{said}Check the network with `anyrank doctor --ranks`."
    details = f"{_table(heard, hosts)}\n{advice}" if len(hosts) > 1 else advice
    # A script's own collective fails when a rank dies, so such an error may only be a result.
    return joined(Incident(headline=cause, details=details, transient=True), error)


def joined(first: Incident | None, then: Incident | None) -> Incident:
    if not (first and then):
        return next(filter(None, (first, then)))
    more = f"Then: {then.headline}" + ("" if then.transient else f"\n{then.details}")
    return first.model_copy(update={"details": f"{first.details}\n{more}"})


def _names(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    more = f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"Rank {ranks[0]} on {hosts[ranks[0]]}{more}"


def _table(heard: Heard, hosts: Sequence[str]) -> str:
    """One line for each group of ranks that were doing the same on the same host."""
    groups: dict[tuple[str, str], list[str]] = {}
    for rank, note in sorted(heard.items()):
        state = "no answer"
        if isinstance(note, RankStatus):
            state = f"step {note.step}, {note.doing}"
            if note.waiting:
                state += ", waiting for other ranks"
        groups.setdefault((hosts[rank], state), []).append(str(rank))
    return "\n".join(
        f"  rank {', '.join(numbers)} on {host}: {state}"
        for (host, state), numbers in groups.items()
    )
