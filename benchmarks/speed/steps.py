"""One trainer's step, in turns with the matrix product that it is measured against."""

import resource
from collections import defaultdict
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.speed.cases import Case
from benchmarks.speed.live import LiveRun, cycle_of, live_run
from benchmarks.speed.timing import interleave, matrix_rate, spread, timed
from common.data.loader import Loader
from common.distributed.bootstrap import bootstrap
from common.distributed.environment import DeviceChoice
from common.distributed.world import World
from common.step.step import Step

_SHORTEST_TURN = 1.0
_LOADER_STEPS = 200


class Arithmetic(TorchDispatchMode):
    """Counts the products and convolutions. torch's own counter cannot follow autograd.grad."""

    flops = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if formula := flop_registry.get(operation.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def measure_step(case: Case, device: DeviceChoice, rounds: int) -> dict[str, Any]:
    """Call this in a process of its own, whose peak memory is then the case's."""
    world = bootstrap(device)
    with live_run(case.trainer, case.preset, case.changes, world) as live:
        cycle, settings = cycle_of(live), live.session.settings
        with Arithmetic() as counted, torch.compiler.set_stance("force_eager"):  # type: ignore[no-untyped-call]
            timed(live.advance, world.device, cycle)
        gigaflop, waits, peaks = counted.flops / cycle / 1e9, [], []

        def step() -> float:
            if world.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            before, steps, seconds = live.session.loader.seconds_waited, 0, 0.0
            while seconds < _SHORTEST_TURN:
                seconds += cycle * timed(live.advance, world.device, cycle)
                steps += cycle
            waits.append((live.session.loader.seconds_waited - before) / seconds)
            peaks.append(_peak_memory(world.device))
            return seconds / steps

        def rate() -> float:
            """On a GPU, in the arithmetic that the step's convolutions use."""
            if world.device.type == "cpu":
                return matrix_rate(world.device)
            if settings.precision != "fp32":
                return matrix_rate(world.device, torch.float16)
            matmul = torch.backends.cuda.matmul
            usual, matmul.allow_tf32 = matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            measured, matmul.allow_tf32 = matrix_rate(world.device), usual
            return measured

        seconds, rates = interleave({"step": step, "rate": rate}, rounds).values()
        possible = [step * rate for step, rate in zip(seconds, rates, strict=True)]
        phases = _time_phases(live, cycle * rounds)
        frames = getattr(settings.data, "window", None)
        items = live.session.schedule.samples_per_step * (frames or 1)
        return {
            "seconds_per_step": spread(seconds),
            **{f"seconds_per_phase_{name}": spread(times) for name, times in phases.items()},
            f"{'frames' if frames else 'pictures'}_per_second": spread(items / s for s in seconds),
            "peak_mib": max(peaks[1:]),
            "gflop_per_step": gigaflop,
            "matrix_gflop_per_second": spread(rates),
            "share_of_matrix_rate": spread(gigaflop / most for most in possible),
            "share_waiting_for_data": spread(waits[1:]),
            "loader_samples_per_second": _loader_rate(live, world),
        }


def _time_phases(live: LiveRun, steps: int) -> dict[str, list[float]]:
    """In steps of their own, since waiting for a GPU after each phase would slow a whole step."""
    seconds: dict[str, list[float]] = defaultdict(list)
    run, device = Step._run, live.session.world.device

    def timed_run(step: Step, name: str, *arguments: Any) -> bool:
        committed: list[bool] = []
        seconds[name].append(timed(lambda: committed.append(run(step, name, *arguments)), device))
        return committed[0]

    with mock.patch.object(Step, "_run", timed_run):
        timed(live.advance, device, steps)
    return seconds


def _loader_rate(live: LiveRun, world: World) -> float:
    loader = Loader(live.trainer.data, world, live.session.settings, 1, 0)
    seconds = timed(loader.next_step, world.device, _LOADER_STEPS)
    loader.close()
    return live.session.settings.batch / seconds


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
