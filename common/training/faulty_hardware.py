"""After a spot check has named a card or node: going back, and keeping that hardware out."""

import logging

from common.distributed.world import Member
from common.errors import Refusal
from common.runs.folder import Status
from common.runs.outcome import Culprit

log = logging.getLogger("anyrank")


class FaultyHardware(Refusal):
    """The launcher may start the run again without `culprits`."""

    culprits: list[Culprit]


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
    step = step_to_go_back_to(status)
    refusal = FaultyHardware(
        f"A spot check found {' and '.join(map(str, found))} faulty, and a rank is on it.",
        f"To go on{'' if step is None else f' from step {step}'}, {cards}run the same command on "
        f"other nodes, as with sbatch --exclude={hosts}. If it is mended, or if your code computed "
        f"something else on that rank, add --set repaired={','.join(c.name for c in found)}.",
    )
    refusal.culprits = found
    raise refusal


def step_to_go_back_to(status: Status) -> int | None:
    return min((doubt.back_to for doubt in status.doubts if doubt.is_pending), default=None)
