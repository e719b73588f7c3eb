"""A real run that is stepped from outside: its loader, metrics and status file all count."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from common.distributed.world import World
from common.engine.loop import Loop
from common.engine.plan import Plan
from common.engine.run_writer import RunWriter
from common.engine.session import set_up
from common.monitoring.console import Console
from common.settings.flags import Request
from common.settings.layers import as_layer
from trainers import TRAINERS

_ENDLESS = (
    "steps=1000000000",
    "save_every=0",
    "save_minutes=100000",
    "preview_every=0",
    "save_share=0",
)


@contextmanager
def live_run(
    trainer: str, preset: str | None, changes: Sequence[str], world: World
) -> Iterator[Loop]:
    with TemporaryDirectory(prefix="anyrank-bench-") as scratch:
        folder = world.on_main(lambda: Path(scratch, "run"))
        assignments = [*_ENDLESS, "scores={every: 0, patience: 0, stop_on_divergence: false}"]
        request = Request(preset, assignments=[*assignments, *changes], run_dir=folder)
        plan = Plan(pkgutil.resolve_name(TRAINERS.get(trainer, trainer)), request)
        writer = RunWriter(plan.folder, world)
        writer.take(plan.settings.rendezvous_timeout)
        session = set_up(plan, world, "latest")
        writer.begin(session)
        loop = Loop(session, world, writer, Console(speaks=False))
        try:
            yield loop
        finally:
            loop.abandon()
            writer.release()


def cycle_of(loop: Loop) -> int:
    """The number of steps in which every lazy phase has had its share."""
    settings = as_layer(loop.settings)
    return math.lcm(*(value for key, value in settings.items() if key.endswith(".interval")))
