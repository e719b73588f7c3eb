"""Says what its task was given. The first attempt fails, and the second blames the first node."""

import json
import os

from common.identity import RELAUNCH_VARIABLE
from common.runs.outcome import Culprit, Outcome

if __name__ == "__main__":
    env, attempt = os.environ, int(os.environ.get(RELAUNCH_VARIABLE, 0))
    gpus = len(env["CUDA_VISIBLE_DEVICES"].split(","))
    given = [attempt, env["SLURMD_NODENAME"], gpus, int(env["SLURM_CPUS_ON_NODE"])]
    with open("tasks.jsonl", "a") as file:
        file.write(json.dumps(given) + "\n")
    Outcome(
        state=("failed", "refused", "finished")[attempt],
        retry=attempt == 0,
        faulty=[Culprit(host="node1")] * (attempt == 1),
    ).publish()
