"""What a spot check adds to a step, under torchrun. Checked and unchecked steps take turns."""

import statistics
import time

import anyrank
from benchmarks.speed.live import cycle_of, live_run
from common.diagnostics.spot_check import SpotChecks
from common.settings.run import RunSettings

CASES = ("biggan", "stylegan2", "audio2motion")
PAIRS = 6


def main() -> None:
    every = RunSettings().spot_check_every
    with anyrank.bootstrap() as world:
        for trainer in CASES:
            # With one micro-batch for each rank, a check costs the most.
            changes = ["deterministic=true", "micro_batch=8", f"batch={8 * world.size}"]
            with live_run(trainer, "quickstart", changes, world) as live:
                seconds: list[list[float]] = [[], []]
                for turn in range(1 + 2 * PAIRS):
                    (checks,) = (h for h in live.loop.hooks if isinstance(h, SpotChecks))
                    checks.every, began = turn % 2, time.perf_counter()
                    for _ in range(cycle_of(live)):
                        live.advance()
                    seconds[turn % 2] += [time.perf_counter() - began] * (turn > 0)
            ratio = statistics.median(seconds[1]) / statistics.median(seconds[0])
            if world.is_main:
                share = (ratio - 1) / every
                print(f"{trainer:14} a step: {ratio:.2f} times; one in {every}: {share:.2%}")


if __name__ == "__main__":
    main()
