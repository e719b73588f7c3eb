"""Time for a takeover under `anyrank run`. torchrun alone kills the survivors after 30 s."""

import inspect
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from common.runs.outcome import Outcome

# torch's own name for the time after a signal, which it reads from 2.12 on.
LIMIT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
SAVING_SECONDS = 600
# torchrun's own patience, which stays for workers that have no step to save.
_USUAL_SECONDS = 30
_POLL_SECONDS = 0.05


@contextmanager
def patient_torchrun(outcome_file: Path, limit: float) -> Iterator[None]:
    """Every way in which the agent ends its workers leads through PContext.close."""
    from torch.distributed.elastic.multiprocessing import api

    context: Any = getattr(api, "PContext", None)
    usual: Any = getattr(context, "close", None)
    parameters = (
        list(inspect.signature(usual).parameters) if hasattr(context, "pids") and usual else []
    )
    if parameters != ["self", "death_sig", "timeout"]:
        left = f"the survivors of a failure may have only {_USUAL_SECONDS} s to save their step"
        print(f"Warning: With this release of torch, {left}.", file=sys.stderr)
        yield
        return

    def close(self: Any, death_sig: int | None = None, timeout: float = _USUAL_SECONDS) -> None:
        workers = _children_among(self.pids().values())
        _signal(workers, death_sig or signal.SIGTERM)
        _wait_for(workers, outcome_file, min(timeout, limit), limit)
        usual(self, signal.SIGKILL, _USUAL_SECONDS)

    context.close = close
    try:
        yield
    finally:
        context.close = usual


def _wait_for(workers: list[psutil.Process], outcome_file: Path, least: float, most: float) -> None:
    """Beyond `least` seconds only while they train. A hung one is ended by its own watchdog."""
    began = last_training = time.monotonic()
    last_awake = dict.fromkeys(workers, began)
    while True:
        now, outcome = time.monotonic(), Outcome.read(outcome_file)
        if outcome and outcome.state == "running" and outcome.step is not None:
            last_training = now
        states = {worker: _state_of(worker) for worker in workers}
        workers = [worker for worker in workers if states[worker] != psutil.STATUS_ZOMBIE]
        if not workers or now - began > most or now - last_training > least:
            return
        last_awake |= {worker: now for worker in workers if states[worker] != psutil.STATUS_STOPPED}
        _signal((w for w in workers if now - last_awake[w] > _USUAL_SECONDS), signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _children_among(pids: Iterable[int]) -> list[psutil.Process]:
    """The id of a worker that has ended may be another process's by now."""
    wanted = set(pids)
    return [child for child in psutil.Process().children() if child.pid in wanted]


def _state_of(worker: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return worker.status()
    return psutil.STATUS_ZOMBIE


def _signal(workers: Iterable[psutil.Process], number: int) -> None:
    """Each leads a process group, with its loaders."""
    for worker in workers:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, number)
