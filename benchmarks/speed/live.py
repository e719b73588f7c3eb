"""A real run that is stepped from outside: its loader, metrics and status file all count."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from common.distributed.world import World
from common.settings.layers import as_layer
from common.training.console import Console
from common.training.flags import Request
from common.training.loop import Loop
from common.training.plan import Plan
from common.training.setup import set_up
from common.training.tenancy import Tenancy
from trainers import TRAINERS

_ENDLESS = ("steps=1000000000", "save_every=0", "save_minutes=100000", "preview_every=0")


@contextmanager
def live_run(trainer: str, preset: str, changes: Sequence[str], world: World) -> Iterator[Loop]:
    with TemporaryDirectory(prefix="anyrank-bench-") as scratch:
        folder = world.on_main(lambda: Path(scratch, "run"))
        assignments = [*_ENDLESS, "scores={every: 0, patience: 0, stop_on_divergence: false}"]
        request = Request(preset, assignments=[*assignments, *changes], run_dir=folder)
        plan = Plan(pkgutil.resolve_name(TRAINERS[trainer]), request)
        tenancy = Tenancy(plan.folder, world)
        tenancy.take(plan.settings.rendezvous_timeout)
        session = set_up(plan, world, "latest")
        world.on_main(lambda: tenancy.begin(session))
        loop = Loop(session, world, tenancy, Console(speaks=False))
        try:
            yield loop
        finally:
            loop.abandon()
            tenancy.release(tidy=True)


def cycle_of(loop: Loop) -> int:
    """The number of steps in which every lazy phase has had its share."""
    settings = as_layer(loop.settings)
    return math.lcm(*(value for key, value in settings.items() if key.endswith(".interval")))
