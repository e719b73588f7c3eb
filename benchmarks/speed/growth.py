"""What a step costs late in a long run, over what it costs early.

    python -m benchmarks.speed.growth

A short and a long history are written directly, and a script of 40 parameters continues each, in
turns. Every step saves. Times are CPU time: the training thread's, plus the saver's.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from torch import nn

import anyrank
from benchmarks.speed.timing import interleave, ratio
from common.runs.folder import RunFolder
from common.runs.manifest import Manifest

# An attempt's first steps read the history, and check more.
_WARM_UP, _TIMED = 12, 12
_SHORT = 5


def steps_of(path: Path, count: int, keep: int, scored: bool) -> Iterator[float]:
    """Continues the run by `count` steps, and gives the seconds of each."""
    folder = RunFolder(path)
    last = max(folder.checkpoints.steps(), default=0) + count
    settings = {
        "batch": 2,
        "micro_batch": 2,
        "save_every": 1,
        "log_every": 1,
        "data": {"workers": 0},
    }
    with anyrank.Run(run_dir=path, steps=last, keep_checkpoints=keep, **settings) as run:
        data, model = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        before = 0.0
        for step in run.steps(data):
            assert run._loop
            now = (
                time.thread_time()
                + run._loop.checkpointer.writer._pool.submit(time.thread_time).result()
            )
            yield now - before
            before = now
            for x in step.micro_batches():
                step.backward(model(x).square().mean())
            optimizer.step()
            if scored:
                run.evaluate(data[:2], lambda x: {"loss": model(x).square()}, best="loss")


def write_history(path: Path, length: int, keep: int, scored: bool) -> None:
    """Trains two steps, and makes of them a run of `length`."""
    list(steps_of(path, 2, keep, scored))
    folder = RunFolder(path)
    checkpoints, model = folder.checkpoints, folder.checkpoints.path(2)
    for lines in (folder.metrics, folder.scores):
        for record in lines.last():
            with lines.path.open("a") as file:
                file.writelines(
                    json.dumps(record | {"step": step}) + "\n" for step in range(3, length + 1)
                )
    manifest = Manifest.read(model, verify_files=False)
    for step in range(max(3, length - keep + 1), length + 1):
        checkpoints.path(step).mkdir()
        for name in manifest.checksums:
            os.link(model / name, checkpoints.path(step) / name)
        progress = manifest.progress.model_copy(update={"step": step, "samples": 2 * step})
        moved = manifest.model_copy(update={"step": step, "progress": progress})
        moved.write(checkpoints.path(step), manifest.checksums)


def seconds_a_step(path: Path, keep: int, scored: bool) -> float:
    return statistics.median(list(steps_of(path, _WARM_UP + _TIMED, keep, scored))[_WARM_UP:])


def compare(scratch: Path, lengths: list[int], scored: bool, rounds: int) -> Iterator[str]:
    def early() -> float:
        shutil.rmtree(scratch / "short", ignore_errors=True)
        write_history(scratch / "short", _SHORT, _SHORT, scored)
        return seconds_a_step(scratch / "short", _SHORT, scored)

    contestants = {"early": early}
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        for length in lengths:
            path, keep = scratch / str(length), _SHORT if scored else length
            write_history(path, length, keep, scored)
            contestants[str(length)] = partial(seconds_a_step, path, keep, scored)
        seconds = interleave(contestants, rounds)
    for length in lengths:
        what = f"After {length:,} evaluations" if scored else f"With {length:,} checkpoints kept"
        found = ratio(seconds[str(length)], seconds["early"])
        yield (
            f"{what:30} {found['median']:.2f} ({found['low']:.2f} to {found['high']:.2f})"
            f" times {1e3 * statistics.median(seconds['early']):.1f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, nargs="*", default=[400, 4000])
    parser.add_argument("--checkpoints", type=int, nargs="*", default=[2000, 20000])
    parser.add_argument("--rounds", type=int, default=21)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    for lengths, scored in ((asked.evaluations, True), (asked.checkpoints, False)):
        with tempfile.TemporaryDirectory() as scratch:
            for line in compare(Path(scratch), lengths, scored, asked.rounds) if lengths else ():
                print(line, flush=True)


if __name__ == "__main__":
    main()
