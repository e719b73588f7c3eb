"""What a step of each published preset asks of a GPU. It is counted on a CPU, and is exact."""

from collections import Counter, defaultdict
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from typer import Argument, Option

from benchmarks.fused import counting_fused
from benchmarks.meter import Launches, Memory
from benchmarks.pretend_gpu import pretend_gpu
from benchmarks.scale import one_of
from benchmarks.speed.cases import PUBLISHED, Case
from benchmarks.speed.live import cycle_of, live_run
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.state.names import StateNames
from common.state.progress import Progress
from common.step.context import StepContext
from common.step.step import Step
from launch.refusing import refusing

STEP = "a step"
_COLUMNS = ("launches", "GB moved", "host waits", "picture-sized kernels", "peak GB")


def count(case: Case) -> dict[str, dict[str, float]]:
    """For one call of each phase, and for the mean step of a cycle of the lazy phases."""
    phases: dict[str, list[Counter[str]]] = defaultdict(list)
    run_phase, total = Step._run, Counter[str]()

    def counted(step: Step, name: str, *arguments: Any) -> bool:
        before, waits, meter.peak = total.copy(), len(gpu.waits), meter.held
        if not run_phase(step, name, *arguments):
            raise RuntimeError(f"Phase {name} was skipped, so these are not a whole step's counts")
        own = Counter({"host waits": len(gpu.waits) - waits, "peak": meter.peak})
        phases[name].append(total - before + own)
        return True

    with (
        Launches() as meter,
        pretend_gpu() as gpu,
        counting_fused(meter),
        live_run(*case, World(device=torch.device("cuda", 0))) as live,
    ):
        meter.counts = total
        # Each phase's first two runs carry checks that a long run does not pay for.
        for _ in range(1 + (steps := cycle_of(live))):
            live.advance()
        total.clear()
        gpu.waits.clear()
        with mock.patch.object(Step, "_run", counted):
            for _ in range(steps):
                live.advance()
        total["host waits"], meter.counts = len(gpu.waits), None
    total["peak"] = max(call["peak"] for calls in phases.values() for call in calls)
    return {STEP: _means([total], steps)} | {n: _means(c, len(c)) for n, c in phases.items()}


def _means(calls: list[Counter[str]], number: int) -> dict[str, float]:
    means = {name: sum(call[name] for call in calls) / number for name in (*_COLUMNS, "bytes")}
    peak = max(call["peak"] for call in calls)
    return means | {"GB moved": means["bytes"] / 1e9, "peak GB": peak / 1e9}


def copies_held(deterministic: bool, rank: int) -> float:
    """Of the parameters, by one of two ranks: at its peak, with Adam and 7 micro-batches."""
    settings = RunSettings(batch=14, micro_batch=1, deterministic=deterministic)
    with one_of(2, rank) as world, Memory() as meter:
        network = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(64)))
        adam = torch.optim.Adam(network.parameters(), fused=True)
        state_names = StateNames(None, {"network": network, "adam": adam})
        context = StepContext(world, settings, state_names, Progress())
        # From the third step on, the sum overlaps.
        for _ in range(4):
            step = Step(context, [dict.fromkeys(world.share(14), torch.ones(512))])
            step.optimize("main", lambda micro: network(micro.data).sum(), adam)
    return meter.peak / sum(parameter.nbytes for parameter in network.parameters())


def main(
    names: Annotated[list[str] | None, Argument(help="Default: all.")] = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    if unknown := set(names or ()) - PUBLISHED.keys():
        raise Refusal(f"There is no '{min(unknown)}'.", f"Choose from: {', '.join(PUBLISHED)}.")
    for name in names or PUBLISHED:
        print(f"{name:18}", *(f"{column:>10}" for column in _COLUMNS))
        case = PUBLISHED[name]._replace(changes=(*PUBLISHED[name].changes, *(changes or ())))
        for row, counts in count(case).items():
            cells = (
                f"{counts[c]:{max(len(c), 10)},.{0 if c == 'launches' else 1}f}" for c in _COLUMNS
            )
            print(f"  {row:16}", *cells, flush=True)
    for label, switch in () if names else (("", False), (", with --deterministic", True)):
        most = max(copies_held(switch, rank) for rank in range(2))
        print(f"Copies of the parameters on a rank{label}: {most:.2f}")


if __name__ == "__main__":
    typer.run(refusing(main))
