"""A run under torchrun, and the faults that tests/chaos.py can make it suffer."""

import os
import time
from contextlib import suppress

import psutil

from benchmarks import hosts
from common.errors import Refusal
from common.files import write_atomically
from common.recovery.limits import Limits
from common.runs.folder import RunFolder
from tests import simulated_cuda
from tests.support import runs
from tests.support.processes import REPOSITORY, wait_for
from tests.support.sharding import SCRIPT as SHARDED, assert_same
from tests.support.watched import HANG, Ledger

SCORED = "--set=scores={every: 4, extractor: pixels, size: 2, count: 8, reference_count: 8}"
# What comes before anyrank's flags, and what after.
SUBJECTS = {
    "own_loop": (
        ["anyrank.script", REPOSITORY / "tests/support/own_loop.py"],
        ["--", "--drift=1", "--pause=.05"],
    ),
    "biggan": (["trainers.biggan", "--preset=smoke", SCORED], []),
    "diffusion_insgen": (["trainers.diffusion_insgen", "--preset=smoke", SCORED], []),
    "sharded": (["anyrank.script", SHARDED, "--set=shard_group=2"], ["--", "--shard"]),
}
ON_CARDS = simulated_cuda.is_on()
LIMITS = Limits(hang=5)
# Once a hang is noticed: the abort, the look at the card, and the survivors' step and save.
ENDING_SECONDS = LIMITS.abort + 2 + 10
FLAGS = [f"--device={'cuda' if ON_CARDS else 'cpu'}", "--set=log_every=1", "--save-every=5"]
FEWEST_RANKS = {"kill_several": 3, "kill_in_takeover": 3, "freeze_worker": 2, "hang_card": 2}
AT_ANY_TIME = ("kill_worker", "freeze_worker", "kill_agent", "term_worker", "term_agent", "resize")


class Victim:
    """One run under torchrun. It is launched again only if its agent has ended."""

    def __init__(self, processes, subject, chance, deterministic):
        self.flags = [*FLAGS, *["--deterministic"] * deterministic]
        self.processes = processes
        self.subject = subject
        self.run = processes.folder / "disk" / "run"
        self.ledger = Ledger(processes.folder / "ledger")
        self.chance = chance
        self.ranks = 4 if subject == "sharded" else 3
        self.hangs = []
        self.launch()

    def launch(self, steps=10**6):
        self.job = self._start(self.ranks, steps, options=["--max-restarts=1000"])
        self.agents = [self.job.popen.pid]

    def suffer(self, fault):
        """Returns whether the fault came while the attempt was still starting."""
        is_sharded = self.subject == "sharded"
        if self.ranks < (4 if is_sharded else FEWEST_RANKS.get(fault, 1)):
            self.job.until(self.is_training, seconds=180)
            self.ranks = 4 if is_sharded else self.chance.choice([3, 4])
            self.term_agent()
        early = fault in AT_ANY_TIME and self.chance.random() < 0.15
        self.job.until(lambda: len(self.workers()) == self.ranks)
        if not early:
            self.job.until(self.is_training, seconds=180)
        time.sleep(self.chance.random() * 0.6)
        early = not self.is_training()
        self.chosen = self.chance.sample(list(self.workers().values()), self.ranks)
        getattr(self, fault)()
        self.check_checkpoints()
        return early

    def check_checkpoints(self):
        """The run may be live, so a checkpoint may rightly be pruned while it is looked at."""
        checkpoints = RunFolder(self.run).checkpoints
        for step in checkpoints.steps():
            try:
                checkpoints.choose(str(step))
            except Refusal:
                assert step not in checkpoints.steps(), f"step {step} is published, but not whole"
        while ranked := checkpoints.history.ranked():
            steps, best = checkpoints.steps(), ranked[0].step
            if best in steps or best > max(steps, default=0):
                return
            assert checkpoints.history.ranked()[0].step != best, (
                f"the best, {best}, is not in {steps}"
            )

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
        self._excuse_unless_some_go_on([first, second])
        first.kill()
        wait_for(lambda: self._alarms() > alarms, pause=0.002)
        time.sleep(self.chance.random() * 0.1)
        self._kill([second])

    def freeze_worker(self):
        self._until_replaced(self.chosen[0].suspend)

    def hang_card(self):
        victim = self.chosen[0]
        began, named = time.monotonic(), self.job.output.count("does not finish its work")
        steps = [line for line in self.ledger.read() if line[0::2] == ("finished", victim.pid)]
        # The manual's limits for an attempt's first step, and for long work.
        factor = 5.5 if len(steps) < 2 else 1.5
        self._until_replaced(lambda: victim.send_signal(HANG))
        self.hangs.append(time.monotonic() - began)
        assert self.job.output.count("does not finish its work") > named, self.job.output
        assert self.hangs[-1] < factor * LIMITS.hang + ENDING_SECONDS, self.hangs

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
                self._start(
                    count,
                    options=[*meeting, f"--node-rank={node}"],
                    host=names[node],
                    env={"CUDA_VISIBLE_DEVICES": f"{2 * node},{2 * node + 1}"},
                )
                for node, count in enumerate(self.chance.sample([1, 2], 2))
            ]
            self.agents = [job.popen.pid for job in jobs]
            jobs[0].until(lambda: len(self.workers()) == 3 and self.is_training())
            time.sleep(self.chance.random())
            hosts.ip("-n", self.chance.choice(names), "link", "set", "cable", "down")
            assert "cut off" in "".join(job.finish() for job in jobs)
        self.launch()

    def kill_in_evaluation(self):
        self._trap(self.chance.randrange(self.ranks), "evaluation")

    def kill_in_best_save(self):
        self._trap(0, "best save")

    def kill_in_last_save(self):
        self._stop()
        last = runs.saved_steps(self.run)[-1] + 3
        self._set_trap(0, "last save")
        self.launch(last)
        assert "Finished" in (output := self.job.finish(0)) or "Already finished" in output
        assert not self.trap.exists() and runs.saved_steps(self.run)[-1] == last
        self.check_checkpoints()
        self.launch()

    def kill_loader(self):
        # An idle rank has no reader.
        readers = [reader for worker in self.chosen for reader in worker.children()]
        self._until_replaced(readers[0].kill)

    def kill_loader_in_save(self):
        saver = self._suspended_in_a_save()
        saver.children()[0].kill()
        self._until_replaced(saver.resume)

    def fill_disk(self):
        """It also takes the room that the run makes."""
        filler, end = self.run.with_name("filler"), time.monotonic() + 1 + self.chance.random()
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < end:
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.002)
        filler.unlink()
        for _ in range(2):
            saved = runs.saved_steps(self.run)[-1:]
            self.job.until(lambda saved=saved: runs.saved_steps(self.run)[-1:] > saved)
        assert all(_live(process.pid) for process in self.chosen), self.job.output

    def kill_inside_save(self):
        self._kill([self._suspended_in_a_save()])

    @property
    def trap(self):
        return self.processes.folder / "trap"

    def _set_trap(self, rank, moment):
        write_atomically(self.trap, f"{rank} {moment}")

    def _trap(self, rank, moment):
        self._until_replaced(lambda: self._set_trap(rank, moment))
        assert not self.trap.exists(), self.job.output

    def _suspended_in_a_save(self):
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
        return saver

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
        # That may have been the best, which is then computed again.
        self.job.until(lambda: runs.saved_steps(self.run)[-1] > int(newest.name[5:]))

    def finish(self):
        self.job.until(self.is_training, seconds=180)
        self._stop()
        steps, calm = runs.saved_steps(self.run)[-1] + 3, self.processes.folder / "undisturbed"
        self.launch(steps)
        self.job.finish(0)
        assert runs.status_of(self.run)["state"] == "finished"
        assert not [line for line in self.ledger.read() if line[0] == "starts" and _live(line[2])]
        assert not list(self.run.rglob(".partial-*"))
        assert self.ledger.steps_computed_again() == 0
        runs.assert_each_step_logged_once(self.run)
        self.check_checkpoints()
        if "--deterministic" not in self.flags:
            return steps
        before, after = SUBJECTS[self.subject]
        flags = [*self.flags, f"--steps={steps}", f"--run-dir={calm}", *after[:2]]
        self.processes.torchrun(1, *before, *flags).finish(0, seconds=900)
        assert runs.losses_of(self.run) == runs.losses_of(calm)
        best = [RunFolder(run).checkpoints.choose("best").manifest.step for run in (self.run, calm)]
        assert best[0] == best[1]
        if self.subject == "sharded":
            assert_same(self.run, calm)  # Its files are others, so this compares the tensors.
        else:
            runs.assert_identical(self.run, calm)
            runs.assert_same_checkpoint(self.run, calm, best[0])
        return steps

    def _start(self, ranks, steps=10**6, **launching):
        before, after = SUBJECTS[self.subject]
        limits = [f"--set=hang_timeout={LIMITS.hang}", "--set=rendezvous_timeout=30"]
        flags = [*before, *self.flags, *limits, f"--steps={steps}", f"--run-dir={self.run}", *after]
        return self.processes.torchrun(ranks, "tests.support.watched", *flags, **launching)

    def _alarms(self):
        return sum(log.read_text().count("Stacks at") for log in self.run.glob("logs/rank-*"))

    def _excuse_unless_some_go_on(self, doomed):
        size = 2 if self.subject == "sharded" else 1
        hit = {rank // size for rank, worker in self.workers().items() if worker in doomed}
        if len(hit) * size >= self.ranks:
            self.ledger.write("excused")

    def _kill(self, doomed):
        self._excuse_unless_some_go_on(doomed)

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
