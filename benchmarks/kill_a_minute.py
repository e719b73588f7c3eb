"""The share of time spent training when a worker is killed every minute, under plain torchrun."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.restart_time import wait_for_step
from common.runs.folder import RunFolder

KILLS = 5
INTERVAL = 60.0


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    calm_steps, calm_seconds = 0, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")

        def now() -> tuple[int, float]:
            return folder.metrics.read()[-1]["step"], time.perf_counter()

        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
        training = ["--steps=1000000", "--set=log_every=1", f"--run-dir={folder.path}"]
        command = [*torchrun, f"--max-restarts={KILLS}", "-m", "trainers.biggan", *training]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as agent:
            try:
                wait_for_step(folder, 1, agent)
                first_step, began = last_step, ended = now()
                for kill in range(KILLS):
                    psutil.Process(agent.pid).children()[kill % 2].kill()
                    wait_for_step(folder, kill + 2, agent)
                    step, back = now()
                    time.sleep(began + (kill + 1) * INTERVAL - back)
                    last_step, ended = now()
                    calm_steps += last_step - step
                    calm_seconds += ended - back
            finally:
                agent.terminate()
    rate, calm_rate = (last_step - first_step) / (ended - began), calm_steps / calm_seconds
    print(f"{KILLS} kills, one a minute: {rate:.2f} steps/s, and {calm_rate:.2f} between kills")
    print(f"share of time spent training: {rate / calm_rate:.1%}")


if __name__ == "__main__":
    main()
