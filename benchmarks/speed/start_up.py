"""From the command to the end of its first step, against importing torch under that launcher."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.speed.timing import Contestant, interleave, spread
from common.runs.folder import RunFolder


def torchrun(ranks: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]


def measure_start_up(device: str, ranks: int, rounds: int) -> dict[str, Any]:
    def importing(then: str = "pass") -> float:
        with TemporaryDirectory() as scratch:
            mark = Path(scratch, "imported")
            code = f"import sys, torch; {then}; open(sys.argv[1], 'w').write('done')"
            return _until_written(
                mark, ["--no-python", sys.executable, "-c", code, str(mark)], ranks
            )

    def training() -> float:
        with TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch, "run"))
            flags = ["--steps=1", f"--device={device}", f"--run-dir={folder.path}"]
            return _until_written(folder.metrics.path, ["-m", "trainers.biggan", *flags], ranks)

    # Any of torch's optimisers imports its compiler, so no training script starts sooner.
    optimizing = partial(importing, "torch.optim.SGD([torch.zeros(1)])")
    contestants: dict[str, Contestant] = {
        "importing": importing,
        "optimizing": optimizing,
        "training": training,
    }
    floor, least, ours = interleave(contestants, rounds).values()
    return {
        "seconds_to_import_torch": spread(floor),
        "seconds_to_an_optimizer": spread(least),
        "seconds_to_first_step": spread(ours),
        "seconds_more": spread(b - a for a, b in zip(floor, ours, strict=True)),
    }


def _until_written(file: Path, words: list[str], ranks: int) -> float:
    began = time.perf_counter()
    with subprocess.Popen([*torchrun(ranks), *words], stdout=subprocess.DEVNULL) as launcher:
        while not (file.exists() and file.stat().st_size):
            if launcher.poll():
                sys.exit(f"{' '.join(words)} failed")
            time.sleep(0.01)
        return time.perf_counter() - began
