"""The runs that `verify` compares: real processes, from empty caches, saving every step."""

import itertools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from common.runs.folder import RunFolder, numbered
from common.runs.outcome import OUTCOME_VARIABLE, Outcome
from launch.flag_words import with_flags
from launch.sandbox.entering import forget_changes


@dataclass(frozen=True)
class Trial:
    run: RunFolder
    outcome: Outcome
    log: Path

    @property
    def runs(self) -> list[RunFolder]:
        """A script may make several, one after another."""
        paths = (numbered(self.run.path, number) for number in itertools.count(1))
        return list(map(RunFolder, itertools.takewhile(Path.exists, paths)))


@dataclass(frozen=True)
class Trials:
    trainer: str
    flags: list[str]
    folder: Path
    runner: str = "launch.worker"

    def flags_for(self, name: str, *more: str) -> list[str]:
        return with_flags(self.flags, "--run-dir", str(self.folder / name), *more)

    def on(self, ranks: int, name: str | None = None) -> Trial:
        forget_changes()
        return self._train(name or f"on-{ranks}", ranks, [])

    def restarted(self, earlier: Trial, step: int) -> Trial:
        """What becomes of `earlier` had it been killed after that step."""
        for number, run in enumerate(earlier.runs, 1):
            shutil.copytree(run.path, numbered(self.folder / "restarted", number))
        return self._train("restarted", 1, ["--checkpoint", str(step)])

    def _train(self, name: str, ranks: int, more: list[str]) -> Trial:
        outcome, log = self.folder / f"{name}.json", self.folder / f"{name}.log"
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={ranks}", "-m"] if ranks > 1 else []
        command = [sys.executable, "-m", *launcher, self.runner, *["--"] * (ranks > 1)]
        changes = {OUTCOME_VARIABLE: str(outcome), "ANYRANK_CACHE": f"{self.folder}/{name}-cache"}
        with log.open("w") as file:
            subprocess.run(
                [*command, self.trainer, *self.flags_for(name, *more)],
                env={"OMP_NUM_THREADS": "1", **os.environ, **changes},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        ended = Outcome.read(outcome) or Outcome(state="failed")
        return Trial(RunFolder(self.folder / name), ended, log)
