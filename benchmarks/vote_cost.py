"""What the takeover's votes add to a step of BigGAN's quickstart. Start it with torchrun.

Steps with and without them alternate within one run, in pairs whose order alternates too.
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.speed.live import LiveRun
from common.engine.attempt import Attempt
from common.settings.flags import Request
from common.training.launching import BuiltTrainer, plan_for
from common.training.wiring import mirrors_for
from trainers.biggan.trainer import BigGAN

PAIRS = 200


def main(run: Path) -> None:
    rarely = ["save_share=0", "log_every=0", "preview_every=0"]
    request = Request(assignments=rarely, flags={"steps": 2 * PAIRS + 11}, run_dir=run)
    attempt = Attempt(mirrors_for)
    built = BuiltTrainer(BigGAN, attempt.start(lambda: plan_for(BigGAN, request)))
    live = LiveRun(built.trainer, attempt.begin(built.session, built.features))
    world, recover = attempt.world, attempt.world.rounds.recover

    def seconds_of_step(votes: bool) -> float:
        world.rounds.recover = recover if votes else None
        began = time.perf_counter()
        live.advance()
        return time.perf_counter() - began

    for _ in range(10):
        seconds_of_step(True)
    orders = [(True, False), (False, True)] * (PAIRS // 2)
    pairs = [{votes: seconds_of_step(votes) for votes in order} for order in orders]
    ratios = [pair[True] / pair[False] for pair in pairs]
    began = time.perf_counter()
    for _ in range(1000):
        world.barrier()
    vote_ms, step_ms = (
        time.perf_counter() - began,
        1000 * statistics.median(p[False] for p in pairs),
    )
    if world.is_main:
        low, middle, high = statistics.quantiles(ratios)
        print(f"a step: {step_ms:.0f} ms; one vote alone: {vote_ms:.2f} ms")
        print(f"with votes / without: {middle:.4f} (quartiles {low:.3f} and {high:.3f})")
    live.advance()
    attempt.leave_world(attempt.finish(live.loop.conclude()))


if __name__ == "__main__":
    folder = Path(tempfile.gettempdir(), f"anyrank-votes-{os.getppid()}")
    try:
        main(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
