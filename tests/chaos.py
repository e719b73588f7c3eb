"""`make chaos`: hit runs with faults, and check their checkpoints after each and their last bits.

The seed decides the faults, their order and their delays; where exactly each lands is up to timing.
On simulated cards, as with `make chaos CARDS=4`, cards hang too.
"""

import argparse
import itertools
import os
import random
import shutil
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks import hosts
from tests.support.processes import Processes
from tests.support.victim import ON_CARDS, SUBJECTS, Victim

IN_TURNS = ("own_loop", "sharded", "biggan") if ON_CARDS else tuple(SUBJECTS)
# How often each comes in one run.
FAULTS = {
    "kill_worker": 3,
    "kill_several": 2,
    "kill_in_takeover": 3,
    "kill_inside_save": 2,
    "kill_in_evaluation": 2,
    "kill_in_best_save": 2,
    "kill_in_last_save": 1,
    "kill_loader": 2,
    "kill_loader_in_save": 2,
    "fill_disk": 2,
    "freeze_worker": 1,
    "cut_node": 1,
    "kill_agent": 1,
    "term_worker": 1,
    "term_agent": 1,
    "flip_bit": 1,
    "resize": 2,
    **({"hang_card": 4} if ON_CARDS else {}),
}
# The bundled trainers read in threads, and the sharded loop has no reader and soon no new best.
OF_READERS = ("kill_loader", "kill_loader_in_save")
NOT_OF = {"own_loop": (), "sharded": (*OF_READERS, "kill_in_best_save", "cut_node")}


@contextmanager
def small_disk(folder):
    """Gives whether it could mount one, which needs root. What is on it stays afterwards."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", folder]
    is_mounted = subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            shutil.copytree(folder, folder.with_name("disk-at-the-end"))
            subprocess.run(["umount", "--lazy", folder], check=True)


def possible_for(subject, faults):
    return [fault for fault in faults if fault not in NOT_OF.get(subject, OF_READERS)]


def one_run(folder, subject, faults, seed, deterministic=True):
    """Returns how often each fault struck in training and during start-up."""
    chance, tally = random.Random(seed), Counter()
    folder.mkdir(exist_ok=True)
    with small_disk(folder / "disk") as can_fill, Processes(folder) as processes:
        can = {"cut_node": hosts.can_make_hosts(), "fill_disk": can_fill}
        faults = [fault for fault in possible_for(subject, faults) if can.get(fault, True)]
        victim = Victim(processes, subject, chance, deterministic)
        for fault in chance.sample(faults, len(faults)):
            victim.ledger.write(fault)
            tally[fault, "start-up" if victim.suffer(fault) else "training"] += 1
        steps = victim.finish()
    result = "bit-identical" if deterministic else "whole"
    hangs = f"; hung cards cost {sorted(map(round, victim.hangs))} s" if victim.hangs else ""
    print(f"{folder.name}: {len(faults)} faults, {result} at step {steps}{hangs}", flush=True)
    return tally


def subjects_for(count, deck):
    """In turns, until they have had that many faults."""
    for subject in itertools.cycle(IN_TURNS):
        if count <= 0:
            return
        count -= len(possible_for(subject, deck))
        yield subject


def main():
    deck = list(Counter(FAULTS).elements())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="with --deterministic")
    parser.add_argument("--more", type=int, default=100, help="faults without it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2, help="runs")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}, which is kept if anything fails.", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    counts = {True: options.faults, False: options.more}
    plan = [(name, exact) for exact, count in counts.items() for name in subjects_for(count, deck)]

    def run(number, name, exact):
        try:
            return one_run(
                folder / f"{number}-{name}", name, deck, f"{options.seed} {number}", exact
            )
        except Exception as error:
            print(f"Run {number} FAILED: {error!r:.300}", flush=True)
            raise

    with ThreadPoolExecutor(options.at_once) as threads:
        jobs = [
            (exact, threads.submit(run, n, name, exact)) for n, (name, exact) in enumerate(plan)
        ]
    exact, rest = (sum((j.result() for e, j in jobs if e is kind), Counter()) for kind in counts)
    print(f"{'':22}{'training':>10}{'start-up':>10}{'default mode':>14}")
    for fault in FAULTS:
        others = rest[fault, "training"] + rest[fault, "start-up"]
        print(f"{fault:22}{exact[fault, 'training']:10}{exact[fault, 'start-up']:10}{others:14}")
    print(f"{exact.total()} and {rest.total()} faults. No difference, stray process or lost step.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
