"""A rank's side of the comparison: it builds, waits for its turn, times its steps, and dies."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any, TypedDict

import psutil
import torch
from torch import nn

from benchmarks.peers.models import MODELS

RANKS, MICRO_BATCH, MAX_NORM = 2, 4, 1.0
# A turn is as long as the interval between saves, and has a save in its middle.
TURN = 8
# Of a turn's steps, the first finds the caches cold, and the last three follow the save.
CALM, SAVING = slice(1, 4), 4
_FIRST_TURN = TURN - SAVING - 1


class Report(TypedDict):
    """One rank's, of one turn. Sizes are in MiB."""

    rank: int
    done: int
    seconds: list[float]
    imports: float
    peak: float
    card: float
    weights: list[float]


class Job:
    """Reports go to stdout, and nothing else does. Each turn waits for a byte on stdin."""

    def __init__(self, model: str, device: str, folder: Path, turns: int) -> None:
        self._reports = os.dup(1)
        os.dup2(2, 1)
        self.rank, self.folder, self.on_cpu = int(os.environ["RANK"]), folder, device == "cpu"
        self.device = torch.device("cpu" if self.on_cpu else f"cuda:{self.rank}")
        self._recipe = MODELS[model]()
        self._fatal = _FIRST_TURN + turns * TURN
        # No loop gets as far as the save at its end.
        self.steps = self._fatal + TURN
        self._seconds: list[float] = []
        self._began = time.perf_counter()

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer, Any]:
        """The model, its optimiser and the dataset. Call it once all is imported."""
        self._imports = psutil.Process().memory_info().rss / 2**20
        make_model, sample = self._recipe
        torch.manual_seed(0)
        self._model = make_model().to(self.device)
        optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)
        return self._model, optimizer, [sample() for _ in range(self.steps * RANKS * MICRO_BATCH)]

    def tick(self, done: int) -> None:
        """Call it as each step begins. A step's time thus has all that a library does after it."""
        if not self.on_cpu:
            torch.cuda.synchronize(self.device)
        self._seconds.append(time.perf_counter() - self._began)
        if done % TURN == _FIRST_TURN:
            _let_threads_finish()
            os.write(self._reports, f"{json.dumps(self._report(done))}\n".encode())
            self._seconds.clear()
            if not os.read(0, 1):
                sys.exit("The comparison has ended.")
        if done == self._fatal and self.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        self._began = time.perf_counter()

    def _report(self, done: int) -> Report:
        """It must stay under 4 KiB, or the ranks' lines could mix in their pipe."""
        return {
            "rank": self.rank,
            "done": done,
            "seconds": self._seconds,
            "imports": self._imports,
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
            "card": 0 if self.on_cpu else torch.cuda.max_memory_allocated(self.device) / 2**20,
            "weights": [
                round(p.detach().flatten()[-1].item(), 7) for p in self._model.parameters()
            ],
        }


def _let_threads_finish() -> None:
    """A save in the background must not run on into another contestant's turn."""
    while True:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.005:
            return
