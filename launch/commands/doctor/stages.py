"""`anyrank doctor --ranks`: it starts ranks three times, to measure, to train and to kill one."""

import secrets
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from common.distributed.environment import DeviceChoice
from launch.commands.doctor import verdicts
from launch.commands.doctor.findings import NETWORK_REMEDY, Finding, by_topic, nearest_existing
from launch.commands.doctor.starting import Launcher, Ranks
from launch.commands.doctor.verdicts import Card
from launch.slurm import allocation

_OF_THE_CARD = "Look at that card with nvidia-smi, and for Xid errors in its node's dmesg."
# Each record that every rank sends in turn: its topic, what it does before, and the remedy.
_STAGES = {
    "started": ("launch", "starting", "See that every node has this Python, with anyrank."),
    "met": ("launch", "forming the groups", f"{NETWORK_REMEDY} NCCL_DEBUG=INFO tells more."),
    "looked": ("run folder", "looking at the disks", "Check that they are mounted, and answer."),
    "warmed": ("speed", "a first piece of work", _OF_THE_CARD),
    "timed": ("speed", "the timed work", _OF_THE_CARD),
    "computed": ("bits", "the work that is compared", _OF_THE_CARD),
    "summed": ("sums", "the sums", "Try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO tells more."),
}
_FATAL_STEP = 3
_MICRO_BATCH = 8
_MOST_NAMED = 8


class Examination:
    def __init__(self, run_dir: Path, device: DeviceChoice, timeout: float, nproc: int | None):
        self.run_dir = run_dir
        self.device = device
        self.timeout = timeout
        self.launcher = Launcher(nproc, device)
        self.cards: list[Card] = []

    def findings(self) -> Iterator[Finding]:
        """Each as soon as it is known."""
        yield Finding("versions", allocation.release() if self.launcher.nodes else "outside Slurm")
        flags = ["--run-dir", str(self.run_dir), self.device, str(self.timeout)]
        with self.launcher.running("measuring", flags) as ranks:
            obstacle = yield from self._measurements(ranks)
        if obstacle:
            yield Finding("takeover", f"not tried, since {obstacle}", is_skipped=True)
            return
        folder = nearest_existing(self.run_dir).absolute() / f".anyrank-{secrets.token_hex(8)}"
        try:
            yield self._takeover(folder)
        finally:
            self.launcher.remove(folder)

    def _measurements(self, ranks: Ranks) -> Generator[Finding, None, str | None]:
        """Returns why a takeover cannot be tried."""
        unfinished = "the ranks did not get that far"
        trouble = self._await(ranks, "started", "met", "looked")
        yield from by_topic(Finding(**record.facts) for record in ranks.of_kind("finding"))
        if trouble := trouble or self._await(ranks, "warmed", "timed"):
            yield trouble
            return unfinished
        yield from verdicts.of_speed(self.cards, ranks.of_kind("timed"))
        if trouble := self._await(ranks, "computed"):
            yield trouble
            return unfinished
        yield from (bits := list(verdicts.of_bits(self.cards, ranks.of_kind("computed"))))
        trouble = self._await(ranks, "summed")
        yield from verdicts.of_sums(self.cards, ranks.of_kind("sum"))
        if trouble:
            yield trouble
            return unfinished
        ranks.listen_until(lambda: ranks.has_ended, self.timeout)
        if any(finding.remedy for finding in bits) or len({c.hardware for c in self.cards}) > 1:
            return "the ranks need not give the same bits"
        return "there is only one rank" if len(self.cards) == 1 else None

    def _await(self, ranks: Ranks, *kinds: str) -> Finding | None:
        for kind in kinds:
            # Starting reads torch from a disk; and the ranks' own timeout says who did not come.
            seconds = self.timeout * (2 if kind in ("started", "met") else 1)
            if not ranks.listen_until(partial(_have_all_sent, ranks, kind), seconds):
                return self._unfinished(ranks, kind, seconds)
            if kind == "met":
                self.cards = [Card(record.rank, **record.facts) for record in ranks.of_kind(kind)]
        return None

    def _unfinished(self, ranks: Ranks, kind: str, seconds: float) -> Finding:
        (topic, work, remedy), missing = _STAGES[kind], _missing(ranks, kind)
        who = "the ranks"
        if missing and ranks.of_kind(kind):
            names = [str(self.cards[rank]) if self.cards else f"rank {rank}" for rank in missing]
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            who = ", ".join(names[:_MOST_NAMED]) + more
        how = (
            f"ended during {work}" if ranks.has_ended else f"did not finish {work} in {seconds:g} s"
        )
        return Finding(topic, _with_last_lines(f"{who} {how}", ranks), remedy)

    def _takeover(self, folder: Path) -> Finding:
        calm, ranks = self._train(folder / "calm", f"--steps={_FATAL_STEP}")
        if calm.get("step") != _FATAL_STEP:
            text = self._failure("a small run did not finish, although no rank was killed", ranks)
            return Finding("takeover", text, "Mend what it says, or report this output.")
        deadly = [f"--steps={2 * _FATAL_STEP}", f"--set=fatal_step={_FATAL_STEP}"]
        saved, ranks = self._train(folder / "killed", *deadly)
        killed = f"rank {len(self.cards) - 1} was killed in step {_FATAL_STEP}"
        if saved == calm and ranks.has_ended:
            return Finding(
                "takeover", f"{killed}; the others saved it, with an undisturbed run's bits"
            )
        if saved == calm:
            what = "saved it, but did not leave"
        else:
            what = "saved other bits" if saved.get("step") == _FATAL_STEP else "did not save it"
        remedy = (
            "Report this output. Until it is mended, a failure may cost the steps since a save."
        )
        if self.cards[0].uuid:
            remedy = f"Try again with NCCL_NVLS_ENABLE=0, and keep that if it helps. {remedy}"
        return Finding("takeover", self._failure(f"{killed}, and the others {what}", ranks), remedy)

    def _train(self, folder: Path, *more: str) -> tuple[dict[str, Any], Ranks]:
        """With the step and the digest of its last checkpoint."""
        flags = [f"--run-dir={folder}", f"--device={self.device}", "--deterministic", *more]
        flags += [f"--batch={2 * _MICRO_BATCH * len(self.cards)}", f"--micro-batch={_MICRO_BATCH}"]
        flags += ["--set=data.workers=0", "--set=save_share=0"]
        # So that a run names a rank that hangs, before the doctor gives up on it.
        flags += [f"--set={name}_timeout={self.timeout}" for name in ("hang", "rendezvous")]
        with self.launcher.running("small_run", flags) as ranks:
            ranks.listen_until(lambda: ranks.has_ended, 2 * self.timeout)
        return next((record.facts for record in ranks.of_kind("saved")), {}), ranks

    def _failure(self, text: str, ranks: Ranks) -> str:
        late = "" if ranks.has_ended else f" within {2 * self.timeout:g} s"
        return _with_last_lines(text + late, ranks)


def _missing(ranks: Ranks, kind: str) -> list[int] | None:
    """None until some rank has said how many there are."""
    size = next((r.facts["size"] for r in ranks.records if r.kind == "started"), None)
    return size and sorted({*range(size)} - {r.rank for r in ranks.records if r.kind == kind})


def _have_all_sent(ranks: Ranks, kind: str) -> bool:
    return _missing(ranks, kind) == []


def _with_last_lines(text: str, ranks: Ranks) -> str:
    return "\n".join([text, *(f"| {line}" for line in ranks.last_lines)])
