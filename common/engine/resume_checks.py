"""What an attempt checks against the run's records before it trains."""

import logging
from collections.abc import Iterator
from typing import Any

from common.distributed.world import Member
from common.engine.plan import NOT_INHERITED
from common.engine.session import Session
from common.errors import Refusal
from common.runs.folder import RunFolder, Status
from common.runs.outcome import Culprit
from common.settings.layers import as_layer, show
from common.settings.run import OF_THE_SAME_RUN

LEFT_THE_LOOP = "the script left its loop"
log = logging.getLogger("anyrank")


def was_left_here(session: Session, status: Status) -> bool:
    """Whether a break has finished the run at this step, with this length."""
    step, total = session.progress.step, session.schedule.total_steps(session.progress)
    return step > 0 and (status.reason, status.step, status.total_steps) == (
        LEFT_THE_LOOP,
        step,
        total,
    )


def require_same_data(session: Session, folder: RunFolder, status: Status) -> None:
    """A finished run never hands its weights to other data, such as that of the next fold."""
    is_finished = status.state == "finished" or session.schedule.is_finished(session.progress)
    if is_finished and session.has_other_data is None:
        log.warning("The data's items are random, so they may not be those of %s.", folder.name)
    if not session.has_other_data:
        return
    if is_finished:
        raise Refusal(
            f"{folder.name} has finished, and was trained on other data than this start has.",
            "Give each dataset a run_dir of its own, also in a script that skips the runs that are "
            "done; --init-from carries the weights over.",
        )
    step = session.progress.step
    if not (session.edits or session.settings.accept_difference == step):
        raise Refusal(
            f"The data's items are not those that {folder.name} had up to step {step}.",
            "Sort what you list, and seed any split that is made before anyrank.Run(). "
            + how_to_accept(step),
        )
    log.warning("The data's items are not those that the last attempt had. Training goes on.")


def how_to_accept(step: int) -> str:
    return (
        f"To go on as it is now, add --set accept_difference={step}, or give anyrank.Run() "
        "that keyword."
    )


def edits_since(attempt: dict[str, Any], session: Session) -> list[str]:
    """The settings and the code that differ from that attempt's, and may change its results."""
    program, then = session.program, attempt.get("code")
    harmless = (*OF_THE_SAME_RUN, "data.path", "overlap")
    edits = [
        key
        for key in session.changes
        if key in ("steps", "skip_steps") or not key.startswith(harmless)
    ]
    if attempt.get("arguments") != program.arguments:
        edits.append("the script's arguments")
    if then is None:
        return [*edits, "anyrank"]
    return edits + [
        name for name, digest in program.code.items() if then.get(name, digest) != digest
    ]


def has_nothing_to_do(session: Session, folder: RunFolder, status: Status) -> bool:
    """Whether it must leave the run's records alone. A refusal, if it would ignore its settings."""
    progress, rules = session.progress, session.settings.scores
    is_last = progress.step == max(folder.checkpoints.steps(), default=None)
    scores_now = progress.step > 0 and session.is_due(rules.every)
    rescores = scores_now and (
        not folder.scores.at(progress.step) or session.has_other_scoring_method
    )
    is_ruled_out = (
        is_last
        and (scores_now or not rules.every)
        and not rescores
        and folder.scores.reason_to_stop(rules.patience, rules.stop_on_divergence)
    )
    if not (
        session.schedule.is_finished(progress) or was_left_here(session, status) or is_ruled_out
    ):
        return False
    ignored = [
        f"  {key}: {show(old)} in the run, {show(new)} now"
        for key, (old, new) in session.changes.items()
        if not key.startswith((*OF_THE_SAME_RUN, "data.path"))
    ]
    *_, last_start = [{}, *folder.attempts.read()]
    then, now = last_start.get("arguments"), session.program.arguments
    if then and now and then != now:
        ignored.append("  the script's arguments, which are not those that it trained with")
    if ignored:
        cause = f"{folder.name} has finished at step {progress.step}, so no step would use:"
        onward = "relax the stop rule" if is_ruled_out else "raise --steps"
        raise Refusal(
            "\n".join([cause, *ignored]),
            f"Give this run its own --run-dir, as --sweep does; or {onward} to go on with them.",
        )
    # One that was killed after its last save has still to say that it has finished.
    has_said_so = (status.state, status.step) == ("finished", progress.step)
    return not rescores and (has_said_so or not is_last)


def dropped_changes(folder: RunFolder, session: Session) -> Iterator[str]:
    """Warnings of changed settings that are lost, because the checkpoint is older than they."""
    now, changed = as_layer(session.program.settings), dict[str, object]()
    for attempt in folder.attempts:
        # An attempt that began here or earlier has undone what came after.
        changed = changed if attempt["step"] > session.progress.step else {}
        if attempt["step"] >= session.progress.step:
            changed |= {key: both[1] for key, both in (attempt.get("changes") or {}).items()}
    for key, value in changed.items():
        is_given = key in (*session.changes, *NOT_INHERITED, "steps", "trackers")
        if key in now and not is_given and show(now[key]) != show(value):
            yield (
                f"{key} was changed to {show(value)} after this checkpoint, and is "
                f"{show(now[key])} again. To keep that change, give it again."
            )


class FaultyHardware(Refusal):
    """The launcher may start the run again without `culprits`."""

    culprits: list[Culprit]


def checkpoint_to_resume(which: str, status: Status, folder: RunFolder) -> str | None:
    """`which`, unless a faulty rank had a part in the latest steps. None begins again at step 0."""
    if which != "latest" or (step := _step_to_go_back_to(status)) is None:
        return which
    log.warning("Going back to step %d, since a faulty rank had a part in later ones.", step)
    earlier = [saved for saved in folder.checkpoints.steps() if saved <= step]
    if step and not earlier:
        raise Refusal(
            f"No checkpoint from step {step} or before is here, and later ones may be wrong.",
            "Restore one, or take one of the later ones with --checkpoint STEP.",
        )
    return str(earlier[-1]) if earlier else None


def culprit_of(member: Member) -> Culprit:
    return Culprit(host=member.process.host, gpu_uuid=member.gpu_uuid, device=member.device)


def require_sound(members: list[Member], status: Status, repaired: tuple[str, ...]) -> None:
    """Also takes what has been `repaired` off the status's list."""
    status.faulty = [c for c in status.faulty if not {c.host, c.gpu_uuid} & {*repaired}]
    names = {culprit.name for culprit in status.faulty}
    if not (found := [*{c: None for c in map(culprit_of, members) if c.name in names}]):
        return
    hosts = ",".join(dict.fromkeys(culprit.host for culprit in found))
    cards = "leave that card out of CUDA_VISIBLE_DEVICES, or " if found[0].gpu_uuid else ""
    step = _step_to_go_back_to(status)
    refusal = FaultyHardware(
        f"A spot check found {' and '.join(map(str, found))} faulty, and a rank is on it.",
        f"To go on{'' if step is None else f' from step {step}'}, {cards}run the same command on "
        f"other nodes, as with sbatch --exclude={hosts}. If it is mended, or if your code computed "
        f"something else on that rank, add --set repaired={','.join(c.name for c in found)}.",
    )
    refusal.culprits = found
    raise refusal


def _step_to_go_back_to(status: Status) -> int | None:
    return min((doubt.back_to for doubt in status.doubts if doubt.is_pending), default=None)
