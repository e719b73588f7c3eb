"""One table against the peers: a step's time, peak memory, a save's pause, and what a kill loses.

All contestants of one model are alive at once, each under its own torchrun, and take turns.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from anyrank import Failure, Refusal
from benchmarks.peers.job import CALM, RANKS, SAVING, Report
from benchmarks.peers.loops import PEERS, Peer
from benchmarks.peers.models import MODELS
from benchmarks.speed.timing import Spread, interleave, ratio, spread
from launch.refusing import refusing

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Contestant:
    """A peer's processes, which stand still between their turns."""

    def __init__(self, peer: Peer, agent: "subprocess.Popen[str]", folder: Path) -> None:
        self.peer, self._agent, self._folder = peer, agent, folder
        # For each turn, every rank's report.
        self.turns: list[list[Report]] = []

    def listen(self) -> list[Report]:
        assert self._agent.stdout
        lines = [self._agent.stdout.readline() for _ in range(self.peer.ranks)]
        if not all(lines):
            log = self._folder.with_suffix(".log").read_text()
            raise Failure(f"{log}\n{self.peer.title} ended early.", "Its output is above.")
        return sorted(map(json.loads, lines), key=lambda report: report["rank"])

    def take_turn(self) -> float:
        """The seconds of a step that no save is near."""
        self._release()
        self.turns.append(self.listen())
        return statistics.median(self.turns[-1][0]["seconds"][CALM])

    def suffer_the_kill(self) -> tuple[int, int]:
        """The step in which rank 0 died, and that of the newest checkpoint once all have left."""
        self._release()
        self._agent.wait()
        return self.turns[-1][0]["done"] + 1, self.peer.saved_step(self._folder)

    def _release(self) -> None:
        assert self._agent.stdin
        os.write(self._agent.stdin.fileno(), b"." * self.peer.ranks)


@contextmanager
def launched(name: str, model: str, device: str, turns: int) -> Iterator[Contestant]:
    # Not in /tmp, which may be memory.
    Path("runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="peers-", dir="runs") as scratch:
        (folder := Path(scratch, name).absolute()).mkdir()
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command += [f"--nproc-per-node={PEERS[name].ranks}", "-m", "benchmarks.peers.loops"]
        command += [name, model, device, str(folder), str(turns)]
        pipe, env = subprocess.PIPE, os.environ | _ENVIRONMENT
        with (
            folder.with_suffix(".log").open("w") as log,
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=env, text=True
            ) as agent,
        ):
            try:
                yield Contestant(PEERS[name], agent, folder)
            finally:
                agent.terminate()


def compare(model: str, names: list[str], device: str, rounds: int) -> Iterator[dict[str, str]]:
    with ExitStack() as stack:
        field = {n: stack.enter_context(launched(n, model, device, rounds + 1)) for n in names}
        for contestant in field.values():
            contestant.listen()
        steps = interleave({name: each.take_turn for name, each in field.items()}, rounds)
        base = "ddp" if "ddp" in field else names[0]
        for name, contestant in field.items():
            require_same_training(contestant, field[base])
            pauses, costs = [], []
            for (main, *_), step in zip(contestant.turns[1:], steps[name], strict=True):
                extra = [1000 * (seconds - step) for seconds in main["seconds"][SAVING:]]
                pauses.append(extra[0])
                costs.append(sum(extra))
            ranks = contestant.turns[-1]
            killed_in, saved = contestant.suffer_the_kill()
            yield {
                "Model": model,
                "Trained by": contestant.peer.title,
                "Step, ms": f"{1000 * statistics.median(steps[name]):.0f}",
                f"Over {base}": _cell(ratio(steps[name], steps[base]), digits=2),
                "Peak MiB, by rank": ", ".join(f"{r['peak']:.0f}" for r in ranks),
                "Without imports": ", ".join(f"{r['peak'] - r['imports']:.0f}" for r in ranks),
                **({"On the card": f"{ranks[0]['card']:.0f}"} if device == "cuda" else {}),
                "Pause for a save, ms": _cell(spread(pauses)),
                "With the next 3 steps": _cell(spread(costs)),
                "Steps lost to a kill": f"{killed_in - saved} (in {killed_in}, saved {saved})",
            }


def require_same_training(one: Contestant, other: Contestant) -> None:
    """Another batch or rate, or ranks that never sum, would make the times meaningless."""
    ends = [contestant.turns[-1][0]["weights"] for contestant in (one, other)]
    apart = math.dist(*ends) / math.dist(other.turns[0][0]["weights"], ends[1])
    if not apart < 0.05:
        raise Failure(
            f"{one.peer.title} and {other.peer.title} end {apart:.0%} of their way apart.",
            "Make their loops in benchmarks/peers/loops.py train alike.",
        )


def _cell(values: Spread, digits: int = 0) -> str:
    return "{median:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(digits, **values)


def main(
    only: Annotated[list[str] | None, typer.Option(help=", ".join([*PEERS, *MODELS]))] = None,
    device: Literal["cpu", "cuda"] = "cpu",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Prints the table as Markdown. `--only` names a contestant or a model, and may be repeated."""
    chosen = set(only or ())
    if unknown := sorted(chosen - {*PEERS, *MODELS}):
        raise Refusal(f"--only names '{unknown[0]}'.", f"Use {', '.join([*PEERS, *MODELS])}.")
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        raise Refusal(f"--device cuda needs {RANKS} GPUs.", "Use --device cpu.")
    names = [name for name in PEERS if name in chosen] or list(PEERS)
    models = [model for model in MODELS if model in chosen] or list(MODELS)
    rows = (row for model in models for row in compare(model, names, device, rounds))
    for number, row in enumerate(rows):
        if number == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    typer.run(refusing(main))
