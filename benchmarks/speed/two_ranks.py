"""Under torchrun with two ranks: BigGAN's `bench` step in several ways, which take turns."""

import copy
import importlib.util
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from benchmarks.speed.baselines import accelerate_step, plain_step
from benchmarks.speed.live import live_run
from benchmarks.speed.timing import Contestant, interleave, ratio, spread, timed
from common.distributed.bootstrap import bootstrap
from common.distributed.environment import DeviceChoice
from common.distributed.world import World
from common.nn.kernels import configure_kernels
from common.settings.run import RunSettings
from trainers.biggan.trainer import BigGAN

_RATIOS = {
    "speed_up_from_one_process": ("one process", "ours"),
    "speed_up_without_talking": ("one process", "halves apart"),
    "deterministic_over_ours": ("deterministic", "ours"),
    "ours_over_ddp": ("ours", "ddp"),
    "ours_over_accelerate": ("ours", "accelerate"),
}


def compare(world: World, rounds: int) -> dict[str, Any]:
    def contestant(step: Callable[[], object], settings: RunSettings) -> Contestant:
        def turn() -> float:
            configure_kernels(settings, world)
            seconds = timed(step, world.device, 1 if world.device.type == "cpu" else 20)
            return max(world.gather_objects(seconds))

        return turn

    with ExitStack() as runs:
        exact, ours = (
            runs.enter_context(live_run("biggan", "bench", [f"deterministic={switch}"], world))
            for switch in ("true", "false")
        )
        # Two processes that never talk show what the machine allows at best.
        alone, half = (
            runs.enter_context(live_run("biggan", "bench", [batch], World(device=world.device)))
            for batch in ("batch=32", "batch=16")
        )
        model, usual = cast(BigGAN[Any], ours.trainer), ours.session.settings
        contestants = {
            "one process": contestant(alone.advance if world.is_main else lambda: None, usual),
            "halves apart": contestant(half.advance, usual),
            "deterministic": contestant(exact.advance, exact.session.settings),
            "ours": contestant(ours.advance, usual),
            "ddp": contestant(plain_step(copy.deepcopy(model), world), usual),
        }
        if importlib.util.find_spec("accelerate"):
            contestants["accelerate"] = contestant(
                accelerate_step(copy.deepcopy(model), world), usual
            )
        seconds = interleave(contestants, rounds)
    ratios = {
        name: ratio(seconds[above], seconds[below])
        for name, (above, below) in _RATIOS.items()
        if below in seconds
    }
    return {f"seconds, {name}": spread(values) for name, values in seconds.items()} | ratios


if __name__ == "__main__":
    device, rounds, out = sys.argv[1:]
    with bootstrap(cast(DeviceChoice, device)) as joined:
        results = compare(joined, int(rounds))
        if joined.is_main:
            Path(out).write_text(json.dumps(results))
