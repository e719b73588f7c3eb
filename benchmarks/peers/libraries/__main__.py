"""Both jobs of a library stay alive on two processes each, and take turns at a few steps."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.speed.timing import Contestant, interleave, ratio, spread
from common.distributed.network import free_port

LIBRARIES = ("trainer", "accelerate", "lightning")
RANKS = (0, 1)


@contextmanager
def job(library: str, kind: str, steps: int) -> Iterator[Contestant]:
    def seconds() -> float:
        return max(float((folder / f"done-{rank}").read_text()) for rank in RANKS)

    def turn() -> float:
        for rank in RANKS:
            (folder / f"go-{rank}").write_text("")
        return seconds()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        shared |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        for rank in RANKS:
            for name in ("go", "done"):
                os.mkfifo(folder / f"{name}-{rank}")
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.job", library, kind, folder, str(steps)],
                env=os.environ | shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
                stdout=sys.stderr,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        seconds()  # Its start and its first steps.
        yield turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=LIBRARIES, action="append")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--steps", type=int, default=2, help="In each turn.")
    flags = parser.parse_args()
    # The jobs wait for their turn, and must not be left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for library in flags.library or LIBRARIES:
        with (
            job(library, "stock", flags.steps) as stock,
            job(library, "adapted", flags.steps) as ours,
        ):
            times = interleave({"stock": stock, "adapted": ours}, flags.rounds)
        gap, usual = ratio(times["adapted"], times["stock"]), spread(times["stock"])["median"]
        print(
            f"{library:11} a stock step takes {usual:.3f} s, and an adapted one "
            f"{gap['median']:.3f} times that ({gap['low']:.2f} to {gap['high']:.2f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
