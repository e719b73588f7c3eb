"""`python -m tests.resumes COUNT SEED`: resumes of what is bundled, of which none may be stopped.

Each has another number of processes or threads, and now and then another precision.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import REPOSITORY, Processes
from trainers import TRAINERS

EXAMPLES = REPOSITORY / "examples"
SMALL = ["--batch=4", "--micro-batch=1"]
# The words that start each, before and after our flags.
PROGRAMS = {
    **{name: (["-m", f"trainers.{name}", "--preset=smoke"], []) for name in TRAINERS},
    "diffusion": (["-m", "examples.diffusion", *SMALL], []),
    **{
        name: (["-m", "anyrank.script", EXAMPLES / f"{name.split()[0]}.py", *SMALL], own)
        for name, own in {
            "flow_matching": [],
            "flow_matching sharded": ["--", "--shard"],
            "diffusers_unet": [],
            "lora": [],
        }.items()
    },
}
_STOPPER = """
import runpy, sys
from common.distributed.signals import StopRequest
from common.engine.loop import Loop

def finish_step(loop, *arguments, finish=Loop.finish_step):
    StopRequest.reason = "SIGTERM" if loop.session.progress.step > loop.session.first_step else None
    finish(loop, *arguments)

Loop.finish_step, sys.argv = finish_step, sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def resume_often(name, count, seed, folder, is_deterministic=False):
    """Each attempt is stopped after two steps."""
    rng, tally, (before, after) = random.Random(f"{name} {seed}"), Counter(), PROGRAMS[name]
    (stopper := folder / "stopper.py").write_text(_STOPPER)
    flags = [f"--run-dir={folder / 'run'}", "--steps=999", "--set=data.workers=0"]
    flags += ["--deterministic"] * is_deterministic
    with Processes(folder) as processes:
        for attempt in range(count + 1):
            precision = [f"--set=precision={rng.choice(['fp32', 'bf16'])}"] * (rng.random() < 0.25)
            ranks = rng.choice([1, 1, 2, 2, 3])
            threads = {"OMP_NUM_THREADS": str(rng.choice([1, 2]) if ranks == 1 else 1)}
            output = processes.ranks(
                ranks, stopper, *before, *flags, *precision, *after, env=threads
            )
            if f"Stopped and saved at step {2 * attempt + 2} " not in output:
                print(f"{name}, attempt {attempt}:\n{output}", flush=True)
                return tally + Counter(["STOPPED"])
            if attempt:
                is_announced = "Training goes on, since you changed precision." in output
                is_checked = "The resume is checked" in output
                outcome = "checked" if is_checked else "announced" if is_announced else "unchecked"
                tally[outcome] += 1
                print(*re.findall(r"This resume is unchecked.*\n", output), sep="", end="")
    return tally


def main(count, seed):
    def of_one(name, is_deterministic):
        with tempfile.TemporaryDirectory() as folder:
            tally = resume_often(
                name, each, seed + is_deterministic, Path(folder), is_deterministic
            )
        print(f"{name}{', deterministic' * is_deterministic}: {dict(tally)}", flush=True)
        return tally

    runs = [(name, mode) for name in PROGRAMS for mode in (False, True)]
    each = -(-count // len(runs))
    with ThreadPoolExecutor(2) as pool:
        tally = sum(pool.map(of_one, *zip(*runs, strict=True)), Counter())
    print(dict(tally))
    return bool(tally["STOPPED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
