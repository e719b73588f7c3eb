"""Runs the measurements one after another, prints them, and writes them as JSON."""

import json
import multiprocessing
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from typer import Option

from benchmarks.speed.cases import BENCH, PUBLISHED
from benchmarks.speed.start_up import measure_start_up, torchrun
from benchmarks.speed.steps import measure_step
from common.distributed.environment import DeviceChoice, Placement, choose_device
from common.errors import Refusal
from launch.refusing import refusing

Results = dict[str, Any]

# Turns of a single step are short and noisy, so there are more of them.
_MORE_TURNS = 4


def bench(
    device: DeviceChoice = "auto",
    rounds: Annotated[int, Option(min=1, help="Turns that each contestant gets.")] = 5,
    only: Annotated[
        list[str] | None, Option(help="A case, 'two ranks' or 'start-up'. Repeatable.")
    ] = None,
    published: Annotated[
        bool, Option("--published", help="Only steps, at the published sizes. For a GPU.")
    ] = False,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="For every case.")
    ] = None,
    out: Annotated[
        Path, Option(help="A folder, for a file for each result; or one .json file for all.")
    ] = Path("runs/bench.json"),
) -> None:
    """Time the trainers and the toolkit, on one thread a process."""
    os.environ["OMP_NUM_THREADS"] = "1"
    cards = torch.cuda.device_count()
    device = "cpu" if choose_device(Placement(), device, cards) == "cpu" else "cuda"
    ranks = 1 if device == "cuda" and cards == 1 else 2
    cases = PUBLISHED if published else BENCH
    known = [*cases, *([] if published else ["two ranks", "start-up"][2 - ranks :])]
    if unknown := set(only or ()) - set(known):
        raise Refusal(f"There is no '{min(unknown)}' to time.", f"Choose from: {'; '.join(known)}.")

    results: Results = {"machine": _machine(device)}
    for name in only or known:
        if name == "two ranks":
            results[name] = _on_two_ranks(device, _MORE_TURNS * rounds)
        elif name == "start-up":
            results[name] = measure_start_up(device, ranks, rounds)
        else:
            case = cases[name]._replace(changes=(*cases[name].changes, *(changes or ())))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(measure_step, case, device, rounds).result()
        print(name, *_lines(results[name]), sep="\n  ", flush=True)
        _write(out, results, name, changes or [])
    print(f"Medians, with the range of the rounds. Written to {out}.")


def _write(out: Path, results: Results, newest: str, changes: list[str]) -> None:
    """After each result, so that a benchmark that runs out of time keeps what it has."""
    if out.suffix != ".json":
        results = {"machine": results["machine"], "changes": changes, newest: results[newest]}
        out /= re.sub(r"\W+", "-", " ".join([newest, *changes])).strip("-") + ".json"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")


def _on_two_ranks(device: str, rounds: int) -> Results:
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "results.json")
        words = ["-m", "benchmarks.speed.two_ranks", device, str(rounds), str(file)]
        subprocess.run([*torchrun(2), *words], check=True)
        return json.loads(file.read_text())


def _machine(device: str) -> Results:
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "torch": torch.__version__,
    }


def _lines(figures: Results) -> Iterator[str]:
    for name, value in figures.items():
        is_spread = isinstance(value, dict)
        text = (
            "{median:.4g} ({low:.4g} to {high:.4g})".format(**value)
            if is_spread
            else f"{value:.5g}"
        )
        yield f"{name.replace('_', ' '):36} {text}"


if __name__ == "__main__":
    typer.run(refusing(bench))
