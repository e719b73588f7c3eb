"""From kill -9 of a worker to the next completed step, under plain torchrun on the smoke preset."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from common.runs.folder import RunFolder

KILLS = 10


def wait_for_step(folder: RunFolder, attempt: int, agent: "subprocess.Popen[bytes]") -> None:
    while agent.poll() is None:
        attempts, metrics = folder.attempts.read(), folder.metrics.read()
        if len(attempts) >= attempt and metrics and metrics[-1]["step"] > attempts[-1]["step"]:
            return
        time.sleep(0.05)
    sys.exit("torchrun ended before the run had restarted")


def seconds_to_import() -> float:
    """For comparison: two processes at once import torch and make an optimiser."""
    code = "import torch; torch.optim.Adam([torch.zeros(1)])"
    began = time.perf_counter()
    for process in [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]:
        process.wait()
    return time.perf_counter() - began


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
        training = [
            "--preset=smoke",
            "--steps=1000000",
            "--save-every=2",
            f"--run-dir={folder.path}",
        ]
        command = [*torchrun, f"--max-restarts={KILLS}", "-m", "trainers.biggan", *training]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as agent:
            try:
                wait_for_step(folder, 1, agent)
                for kill in range(KILLS):
                    time.sleep(1)
                    began = time.perf_counter()
                    psutil.Process(agent.pid).children()[kill % 2].kill()
                    wait_for_step(folder, kill + 2, agent)
                    seconds.append(time.perf_counter() - began)
            finally:
                agent.terminate()
    importing, median = (
        statistics.median(seconds_to_import() for _ in range(3)),
        statistics.median(seconds),
    )
    spread = f"{min(seconds):.1f} to {max(seconds):.1f}, {KILLS} kills"
    print(f"kill -9 to next step: {median:.1f} s ({spread})")
    print(f"importing torch alone: {importing:.1f} s; ratio {median / importing:.2f}")


if __name__ == "__main__":
    main()
