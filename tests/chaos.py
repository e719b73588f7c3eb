"""`make chaos`: hit deterministic runs with faults, and require that none leaves a trace.

The seed decides the faults, their order and their delays; where exactly each lands is up to timing.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import runs
from tests.support.processes import Processes, wait_for

FLAGS = ["--preset=smoke", "--device=cpu", "--deterministic"]
FAULTS = [
    "kill_worker",
    "kill_agent",
    "freeze_worker",
    "term_worker",
    "term_agent",
    "kill_inside_save",
    "flip_bit",
    "resize",
]
FAULTS_PER_RUN = 13


class Victim:
    """One run under plain torchrun. It is launched again only if its agent has ended."""

    def __init__(self, processes, run, chance):
        self.processes = processes
        self.run = run
        self.chance = chance
        self.ranks = 2
        self.launch()

    def launch(self, steps=10**6):
        limits = ["--set=hang_timeout=5", "--set=rendezvous_timeout=30"]
        flags = [*FLAGS, *limits, "--save-every=2", f"--steps={steps}", f"--run-dir={self.run}"]
        self.job = self.processes.torchrun(
            self.ranks, "trainers.biggan", *flags, options=["--max-restarts=100"]
        )

    def suffer(self, fault):
        """Returns whether the fault came while the attempt was still starting."""
        if fault == "freeze_worker" and self.ranks == 1:
            self.resize()  # A lone rank has no peer to notice that it froze.
        early = fault not in ("kill_inside_save", "flip_bit") and self.chance.random() < 0.25
        delay, rank = self.chance.random(), self.chance.randrange(self.ranks)
        self.job.until(lambda: len(self.job.workers()) == self.ranks)
        if not early:
            self.job.until(self.is_training, seconds=180)
        time.sleep(delay * (6 if early else 1.5))
        early = not self.is_training()
        self.worker = self.job.workers()[rank]
        getattr(self, fault)()
        return early

    def is_training(self):
        """Whether the workers that are alive now, not earlier ones, have completed a step."""
        attempts, main = runs.lines_of(self.run, "attempts.jsonl"), self.job.workers().get(0)
        return attempts and main and attempts[-1]["pid"] == main.pid and runs.is_training(self.run)

    def kill_worker(self):
        self._until_replaced(self.worker.kill)

    def freeze_worker(self):
        self._until_replaced(self.worker.suspend)

    def term_worker(self):
        self._until_replaced(self.worker.terminate)

    def kill_agent(self):
        # The next launch races the orphans, as an impatient user's would.
        self.job.popen.kill()
        self.launch()

    def term_agent(self):
        self._stop()
        self.launch()

    def resize(self):
        self.ranks = self.chance.choice([n for n in (1, 2, 3, 4) if n != self.ranks])
        self.term_agent()

    def kill_inside_save(self):
        saver = self.job.workers()[0]

        def caught_saving():
            if list(self.run.glob("checkpoints/.partial-*/contents/*")):
                saver.suspend()
                time.sleep(0.02)
                if list(self.run.glob("checkpoints/.partial-*/contents")):
                    return True
                saver.resume()
            return False

        wait_for(lambda: _ignoring_races(caught_saving), pause=0.001)
        self._until_replaced(saver.kill)

    def flip_bit(self):
        self.job.until(lambda: len(runs.saved_steps(self.run)) >= 2)
        self._stop()
        newest = runs.checkpoint(self.run)
        file = self.chance.choice(sorted(newest.iterdir()))
        runs.flip_bit(
            file, int(self.chance.random() * file.stat().st_size), self.chance.randrange(8)
        )
        self.launch()
        self.job.until(self.is_training, seconds=180)
        assert f"{newest.name} is damaged" in self.job.output

    def finish(self):
        self.job.until(self.is_training, seconds=180)
        self._stop()
        self.launch(steps=runs.saved_steps(self.run)[-1] + 3)
        self.job.finish(0)
        assert runs.status_of(self.run)["state"] == "finished"
        assert not self.processes.alive(), [p.cmdline() for p in self.processes.alive()]
        assert not list(self.run.rglob(".partial-*"))
        runs.assert_each_step_logged_once(self.run)

    def _stop(self):
        self.job.popen.terminate()
        self.job.finish()

    def _until_replaced(self, strike):
        old = set(self.job.workers().values())
        strike()
        self.job.until(lambda: old.isdisjoint(self.job.workers().values()), seconds=180)


def _ignoring_races(look):
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        return look()


def chaos(folder, count, seed):
    """Returns how often each fault struck in training and during start-up."""
    chance, tally, victims = random.Random(seed), Counter(), []
    faults = [f for _ in range(0, count, len(FAULTS)) for f in chance.sample(FAULTS, len(FAULTS))]
    with Processes(folder) as processes:
        for start in range(0, len(faults), FAULTS_PER_RUN):
            victim = Victim(processes, folder / f"run-{len(victims)}", chance)
            for fault in faults[start : start + FAULTS_PER_RUN]:
                early = victim.suffer(fault)
                tally[fault, "start-up" if early else "training"] += 1
                print(f"{victim.run.name}: {fault}{' during start-up' * early}", flush=True)
            victim.finish()
            victims.append(victim.run)

        calm, steps = folder / "undisturbed", max(runs.saved_steps(run)[-1] for run in victims)
        keep_all = ["--save-every=1", f"--set=keep_checkpoints={steps}", f"--steps={steps}"]
        processes.torchrun(1, "trainers.biggan", *FLAGS, *keep_all, f"--run-dir={calm}").finish(0)
    for run in victims:
        step = runs.saved_steps(run)[-1]
        runs.assert_identical(run, calm, step)
        assert runs.losses_of(run) == runs.losses_of(calm)[:step]
        print(f"{run.name}: bit-identical to the undisturbed run at step {step}")
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="rounded up to a multiple of 8")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}, which is kept if anything fails.", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    tally = chaos(folder, options.faults, options.seed)
    print(f"{'':18}{'training':>10}{'start-up':>10}")
    for fault in FAULTS:
        print(f"{fault:18}{tally[fault, 'training']:10}{tally[fault, 'start-up']:10}")
    print(f"{tally.total()} faults; no difference, no stray process, no repeated metrics line.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
