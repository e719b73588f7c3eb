"""`make chaos`: hit deterministic runs with faults, and require that none leaves a trace.

The seed decides the faults, their order and their delays; where exactly each lands is up to timing.
"""

import argparse
import itertools
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import hosts
from tests.support import runs
from tests.support.processes import REPOSITORY, Processes, wait_for
from tests.support.watched import Ledger

# What comes before anyrank's flags, and what after.
SUBJECTS = {
    "own_loop": (
        ["anyrank.script", REPOSITORY / "tests/support/own_loop.py"],
        ["--", "--pause=.05"],
    ),
    "biggan": (["trainers.biggan", "--preset=smoke"], []),
    "diffusion_insgen": (["trainers.diffusion_insgen", "--preset=smoke"], []),
}
FLAGS = ["--device=cpu", "--deterministic", "--set=log_every=1", "--save-every=5"]
# How often each comes in one run.
FAULTS = {
    "kill_worker": 6,
    "kill_several": 4,
    "kill_in_takeover": 5,
    "kill_inside_save": 4,
    "freeze_worker": 1,
    "cut_node": 1,
    "kill_agent": 1,
    "term_worker": 1,
    "term_agent": 1,
    "flip_bit": 1,
    "resize": 3,
}
FEWEST_RANKS = {"kill_several": 3, "kill_in_takeover": 3, "freeze_worker": 2}
AT_ANY_TIME = ("kill_worker", "freeze_worker", "kill_agent", "term_worker", "term_agent", "resize")


class Victim:
    """One run under torchrun. It is launched again only if its agent has ended."""

    def __init__(self, processes, subject, chance):
        self.processes = processes
        self.subject = subject
        self.run = processes.folder / "run"
        self.ledger = Ledger(processes.folder / "ledger")
        self.chance = chance
        self.ranks = 3
        self.launch()

    def launch(self, steps=10**6):
        self.job = self._start(self.ranks, steps, options=["--max-restarts=1000"])
        self.agents = [self.job.popen.pid]

    def suffer(self, fault):
        """Returns whether the fault came while the attempt was still starting."""
        if self.ranks < FEWEST_RANKS.get(fault, 1):
            self.ranks = self.chance.choice([3, 4])
            self.term_agent()
        early = fault in AT_ANY_TIME and self.chance.random() < 0.15
        self.job.until(lambda: len(self.workers()) == self.ranks)
        if not early:
            self.job.until(self.is_training, seconds=180)
        time.sleep(self.chance.random() * 0.6)
        early = not self.is_training()
        self.chosen = self.chance.sample(list(self.workers().values()), self.ranks)
        getattr(self, fault)()
        return early

    def workers(self):
        starts = (line[1:] for line in self.ledger.read() if line[0] == "starts")
        pids = {rank: pid for rank, pid, agent in starts if agent in self.agents}
        return {rank: process for rank, pid in sorted(pids.items()) if (process := _live(pid))}

    def is_training(self):
        """Whether the workers that are alive now, not earlier ones, have all completed a step."""
        pids = {process.pid for process in self.workers().values()}
        finishers = {line[2] for line in self.ledger.read() if line[0] == "finished"}
        return bool(pids) and pids <= finishers

    def kill_worker(self):
        self._kill(self.chosen[:1])

    def kill_several(self):
        self._kill(self.chosen[: self.chance.randrange(2, self.ranks)])

    def kill_in_takeover(self):
        first, *others = self.chosen
        # Often the one that leads the survivors and is to save.
        leader = min(others, key=list(self.workers().values()).index)
        second, alarms = self.chance.choice([leader, others[0]]), self._alarms()
        first.kill()
        wait_for(lambda: self._alarms() > alarms, pause=0.002)
        time.sleep(self.chance.random() * 0.1)
        self._kill([second])

    def freeze_worker(self):
        self._until_replaced(self.chosen[0].suspend)

    def term_worker(self):
        self._until_replaced(self.chosen[0].terminate)

    def kill_agent(self):
        # The next launch races the orphans, as an impatient user's would.
        os.kill(self.job.popen.pid, 9)
        self.launch()

    def term_agent(self):
        self._stop()
        self.launch()

    def resize(self):
        self.ranks = self.chance.choice([n for n in (1, 2, 3, 4) if n != self.ranks])
        self.term_agent()

    def cut_node(self):
        self._stop()
        with hosts.two_hosts() as names:
            meeting = ["--nnodes=2", f"--master-addr={hosts.ADDRESSES[0]}", "--master-port=29400"]
            jobs = [
                self._start(count, options=[*meeting, f"--node-rank={node}"], host=names[node])
                for node, count in enumerate(self.chance.sample([1, 2], 2))
            ]
            self.agents = [job.popen.pid for job in jobs]
            jobs[0].until(lambda: len(self.workers()) == 3 and self.is_training())
            time.sleep(self.chance.random())
            hosts.ip("-n", self.chance.choice(names), "link", "set", "cable", "down")
            assert "cut off" in "".join(job.finish() for job in jobs)
        self.launch()

    def kill_inside_save(self):
        saver = self.workers()[0]

        def caught_saving():
            with suppress(FileNotFoundError):
                if list(self.run.glob("checkpoints/.partial-*/contents/*")):
                    saver.suspend()
                    time.sleep(0.02)
                    if list(self.run.glob("checkpoints/.partial-*/contents")):
                        return True
                    saver.resume()
            return False

        wait_for(caught_saving, pause=0.002)
        self._kill([saver])

    def flip_bit(self):
        self.job.until(lambda: len(runs.saved_steps(self.run)) >= 2)
        self._stop()
        newest = runs.checkpoint(self.run)
        file = self.chance.choice(
            sorted(newest.glob("*.safetensors")) + list(newest.glob("*.json"))
        )
        runs.flip_bit(
            file, self.chance.randrange(file.stat().st_size - 1), self.chance.randrange(8)
        )
        self.ledger.write("excused")
        self.launch()
        self.job.until(self.is_training, seconds=180)
        assert f"{newest.name} is damaged" in self.job.output

    def finish(self):
        self.job.until(self.is_training, seconds=180)
        self._stop()
        steps, calm = runs.saved_steps(self.run)[-1] + 3, self.run.with_name("undisturbed")
        self.launch(steps)
        self.job.finish(0)
        assert runs.status_of(self.run)["state"] == "finished"
        assert not [line for line in self.ledger.read() if line[0] == "starts" and _live(line[2])]
        assert not list(self.run.rglob(".partial-*"))
        assert self.ledger.steps_computed_again() == 0
        runs.assert_each_step_logged_once(self.run)
        before, _ = SUBJECTS[self.subject]
        flags = [*FLAGS, f"--steps={steps}", f"--run-dir={calm}"]
        self.processes.torchrun(1, *before, *flags).finish(0, seconds=900)
        runs.assert_identical(self.run, calm)
        assert runs.losses_of(self.run) == runs.losses_of(calm)
        return steps

    def _start(self, ranks, steps=10**6, **launching):
        before, after = SUBJECTS[self.subject]
        limits = ["--set=hang_timeout=5", "--set=rendezvous_timeout=30"]
        flags = [*before, *FLAGS, *limits, f"--steps={steps}", f"--run-dir={self.run}", *after]
        return self.processes.torchrun(ranks, "tests.support.watched", *flags, **launching)

    def _alarms(self):
        return sum(log.read_text().count("Stacks at") for log in self.run.glob("logs/rank-*"))

    def _kill(self, doomed):
        if self.ranks == 1:
            self.ledger.write("excused")  # Nobody survives.

        def strike():
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        self._until_replaced(strike)

    def _stop(self):
        os.kill(self.job.popen.pid, 15)
        self.job.finish()

    def _until_replaced(self, strike):
        strike()
        self.job.until(lambda: not any(_live(process.pid) for process in self.chosen), seconds=180)


def _live(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        # The number may since have gone to another process.
        if process.status() != psutil.STATUS_ZOMBIE and "forkserver" in " ".join(process.cmdline()):
            return process
    return None


def one_run(folder, subject, faults, seed):
    """Returns how often each fault struck in training and during start-up."""
    chance, tally = random.Random(seed), Counter()
    folder.mkdir(exist_ok=True)
    faults = [fault for fault in faults if fault != "cut_node" or hosts.can_make_hosts()]
    with Processes(folder) as processes:
        victim = Victim(processes, subject, chance)
        for fault in chance.sample(faults, len(faults)):
            victim.ledger.write(fault)
            tally[fault, "start-up" if victim.suffer(fault) else "training"] += 1
        steps = victim.finish()
    print(f"{folder.name}: {len(faults)} faults, bit-identical at step {steps}", flush=True)
    return tally


def main():
    deck = list(Counter(FAULTS).elements())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help=f"in runs of {len(deck)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2, help="runs")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}, which is kept if anything fails.", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    numbers = range(-(-options.faults // len(deck)))
    with ThreadPoolExecutor(options.at_once) as threads:
        jobs = [
            threads.submit(one_run, folder / f"{n}-{name}", name, deck, f"{options.seed} {n}")
            for n, name in zip(numbers, itertools.cycle(SUBJECTS))
        ]
        for number, job in enumerate(jobs):
            if job.exception():
                print(f"Run {number} FAILED: {job.exception()!r:.300}", flush=True)
    tally = sum((job.result() for job in jobs), Counter())
    print(f"{'':18}{'training':>10}{'start-up':>10}")
    for fault in FAULTS:
        print(f"{fault:18}{tally[fault, 'training']:10}{tally[fault, 'start-up']:10}")
    print(f"{tally.total()} faults. No difference, no stray process, no step lost by a survivor.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
