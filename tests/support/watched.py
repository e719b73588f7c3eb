"""`-m tests.support.watched MODULE ...`: a rank that keeps a ledger, and fails where it is told to.

SABOTAGE is JSON: for each of torchrun's attempts, a list of [rank, takeovers so far, collectives
since then]. FATE says what happens there if not a death, and with ON_CARDS only the collectives
of NCCL count. ABORT_SECONDS slows its abort. The signal HANG makes the rank's card hang.
With SMALL_BUCKETS, even a toy's sum overlaps with its backward pass, and only those
collectives count. SAVE_FAULT is JSON: a rank, the numbers of its tries at writing slices that go
wrong, and whether it "dies" in them or finds the disk "full". The rank THAWED has, when it
regroups, already found that no weight is frozen any more.
"""

import errno
import itertools
import json
import os
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from common.distributed.world import World
from common.engine.loop import Loop
from common.runs.manifest import Manifest
from common.runs.scores import ScoreHistory
from common.step import sums
from tests import simulated_cuda

HANG = signal.SIGVTALRM


class Ledger:
    def __init__(self, path):
        self.path = Path(path)

    def write(self, *words):
        with self.path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def read(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [(kind, *map(int, numbers)) for kind, *numbers in map(str.split, lines)]

    def steps_computed_again(self):
        """Leaving out what was lost after a line that says `excused`."""
        finished, is_excused, count = 0, False, 0
        for kind, *numbers in self.read():
            if kind == "begins":
                count += 0 if is_excused else max(0, finished - numbers[0])
                finished, is_excused = numbers[0], False
            is_excused |= kind == "excused"
            finished = max(finished, numbers[0]) if kind == "finished" else finished
        return count


def keep_ledger(ledger, rank):
    init, vote = Loop.__init__, World.vote
    loops = []

    def begin(loop, *arguments):
        init(loop, *arguments)
        loops.append(loop)
        if rank == 0:
            ledger.write("begins", loop.session.first_step, os.getpid())

    def at_the_end_of_a_step(world, flags):
        ledger.write("finished", loops[0].session.progress.step, os.getpid())
        return vote(world, flags)

    Loop.__init__, World.vote = begin, at_the_end_of_a_step
    ledger.write("starts", rank, os.getpid(), os.getppid())


def spring_traps(trap, rank, ledger):
    """A file called `trap` names a rank and a moment. That rank removes it then, and dies."""

    def die_if(moment, holds=lambda: True):
        with suppress(FileNotFoundError):
            if trap.read_text() == f"{rank} {moment}" and holds():
                trap.unlink()
                if os.environ.get("WORLD_SIZE") == "1":
                    ledger.write("excused")  # Nobody survives.
                # Training goes on meanwhile, as it does over a slow disk.
                time.sleep(random.Random().random() * 0.3 * (moment != "evaluation"))
                os.kill(os.getpid(), signal.SIGKILL)

    def sealing(manifest, folder, *rest):
        scores, config = ScoreHistory(folder.parents[2]).ranked(), manifest.config
        # A trainer saves before it scores.
        may_be_best = (every := config["scores"]["every"]) and manifest.step % every == 0
        die_if("best save", lambda: may_be_best or [e.step for e in scores[:1]] == [manifest.step])
        die_if("last save", lambda: manifest.step == config["steps"])
        seal(manifest, folder, *rest)

    def gathering(world, value):
        die_if("evaluation", is_evaluating)
        return gather(world, value)

    def is_evaluating():
        return any(f.name in ("evaluate", "_measure") for f in traceback.extract_stack())

    seal, gather = Manifest.write, World.gather_objects
    Manifest.write, World.gather_objects = sealing, gathering


def die_at(places):
    collective, counts = World._collective, Counter()

    def counted(world, tensor):
        counts_now = (
            "SMALL_BUCKETS" not in os.environ or threading.current_thread().name == "summing"
        )
        counts_now &= "ON_CARDS" not in os.environ or tensor.is_cuda
        if counts_now and getattr(world, "whole", world).rounds.recover:
            counts[world.takeovers] += 1
            if [world.takeovers, counts[world.takeovers]] in places:
                befall(os.environ.get("FATE", "dies"))
        return collective(world, tensor)

    World._collective = counted


def fail_in_a_save(tries, how):
    from common.sharding.slice_writer import SliceWriter

    write, count = SliceWriter._write, itertools.count(1)

    def failing(writer):
        receipt = write(writer)
        if next(count) not in tries:
            return receipt
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    SliceWriter._write = failing


def thaw_on_regrouping():
    from common.state.state import State

    init, shrink, states = State.__init__, World.shrink, []

    def begin(state, *arguments, **options):
        init(state, *arguments, **options)
        states.append(state)

    def shrinking(world, *arguments):
        for state in states:
            state.unchanged = {name: {} for name in state.unchanged}
        shrink(world, *arguments)

    State.__init__, World.shrink = begin, shrinking


def befall(fate):
    if fate == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fate == "freezes":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fate == "hangs":
        simulated_cuda.hang()
    elif fate.startswith("nccl"):
        sys.modules["tests.simulated_cuda.nccl"].next_error = fate
    else:
        simulated_cuda.fail(fate)


if __name__ == "__main__":
    own_rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    keep_ledger(ledger := Ledger(os.environ.get("LEDGER", "ledger")), own_rank)
    spring_traps(Path("trap").absolute(), own_rank, ledger)
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    for deaths in json.loads(os.environ.get("SABOTAGE", "[]"))[attempt : attempt + 1]:
        die_at([place for rank, *place in deaths if rank == own_rank])
    if (fault := json.loads(os.environ.get("SAVE_FAULT", "[-1]")))[0] == own_rank:
        fail_in_a_save(*fault[1:])
    if os.environ.get("THAWED") == str(own_rank):
        thaw_on_regrouping()
    if simulated_cuda.is_on():
        signal.signal(HANG, lambda *_: simulated_cuda.hang())
        slowness = float(os.environ.get("ABORT_SECONDS", 0))
        sys.modules["tests.simulated_cuda.nccl"].abort_seconds = slowness
    if "SMALL_BUCKETS" in os.environ:
        sums._SMALLEST_PIECE = 12
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
