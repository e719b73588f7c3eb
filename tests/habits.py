"""`python -m tests.habits PAIRS SEED`: each habit alone, and pairs of them, through a restart.

Each script must equal its one-process, uninterrupted self, or be stopped by name before a wrong
state is saved.
"""

import itertools
import random
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.habits import HABITS, STEPS, script_with
from tests.support.processes import Processes
from tests.support.runs import assert_same_checkpoint, saved_steps

COUNTS = [(1, 2), (2, 1), (2, 3), (3, 2), (1, 3)]
# A module's attributes may be timers. Those that matter show in the weights.
_MAY_DIFFER = ("module-attributes", "state.module-attributes")


def outcome_of(names, folder, train, counts, is_killed=False, stop=3):
    """`train(script, ranks, env)` returns its output. A kill is played by going back to a save."""
    (script := folder / "train.py").write_text(script_with(*(HABITS[name] for name in names)))
    reference, moved = folder / "reference", folder / "moved"
    outputs = [train(script, 1, {"FOLDER": str(reference)})]
    env = {"FOLDER": str(moved), "STOP": str(stop * (not is_killed))}
    outputs.append(train(script, counts[0], env))
    if is_resumed := stop in saved_steps(moved):
        flags = {"STOP": "0", "ANYRANK_FLAGS": f"--checkpoint {stop}" * is_killed}
        outputs.append(train(script, counts[1], env | flags))
    for step in saved_steps(moved):
        assert step in saved_steps(reference), f"{names}: step {step} was saved\n{outputs}"
        assert_same_checkpoint(moved, reference, step, _MAY_DIFFER)
    if is_resumed and "Finished at" in outputs[-1]:
        assert saved_steps(moved)[-1] == STEPS
        return "equal"
    message = re.search(r"^(Failed|Refused): (?!Rank \d+ on)(.|\n)*", outputs[-1], re.M)
    named = [HABITS[name].named for name in names]
    assert message and any(n and n in message[0] for n in named), f"{names}\n{outputs[-1]}"
    if not saved_steps(moved):
        return "stopped in step 1"
    return "stopped at the resume" if is_resumed and saved_steps(moved)[-1] >= stop else "stopped"


def on_real_ranks(names, seed, folder):
    rng = random.Random(f"{names} {seed}")
    with Processes(folder) as processes:

        def train(script, ranks, env):
            return processes.ranks(ranks, script, env=env | {"OMP_NUM_THREADS": "1"})

        return outcome_of(names, folder, train, rng.choice(COUNTS), rng.random() < 0.5)


def pairs(count, seed):
    return random.Random(seed).sample(list(itertools.combinations(HABITS, 2)), count)


def main(count, seed):
    def outcome(names):
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = on_real_ranks(names, seed, Path(folder))
            except AssertionError as error:
                print(f"{' + '.join(names)}: {error}", flush=True)
                result = "WRONG"
        return len(names), result

    with ThreadPoolExecutor(2) as pool:
        tally = Counter(pool.map(outcome, [*((name,) for name in HABITS), *pairs(count, seed)]))
    for (size, result), scripts in sorted(tally.items()):
        print(f"{'Alone' if size == 1 else 'In pairs':9} {result:22} {scripts}")
    return any(result == "WRONG" for _, result in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
