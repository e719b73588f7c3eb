"""A real run that is stepped from outside: its loader, metrics and status file all count."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from common.distributed.world import World
from common.engine.loop import Loop
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.engine.start import prepare
from common.monitoring.console import Console
from common.settings.flags import Request
from common.settings.layers import as_layer
from common.training.launching import BuiltTrainer, plan_for
from common.training.trainer import AnyTrainer
from common.training.wiring import mirrors_for
from trainers import TRAINERS

_ENDLESS = (
    "steps=1000000000",
    "save_every=0",
    "save_minutes=100000",
    "preview_every=0",
    "save_share=0",
)


@dataclass(frozen=True)
class LiveRun:
    trainer: AnyTrainer
    loop: Loop

    @property
    def session(self) -> Session:
        return self.loop.session

    def advance(self) -> None:
        step = self.loop.next_step()
        assert step
        self.trainer.step(step)
        self.loop.finish_step()


@contextmanager
def live_run(
    trainer: str, preset: str | None, changes: Sequence[str], world: World
) -> Iterator[LiveRun]:
    with TemporaryDirectory(prefix="anyrank-bench-") as scratch:
        folder = world.on_main(lambda: Path(scratch, "run"))
        assignments = [*_ENDLESS, "scores={every: 0, patience: 0, stop_on_divergence: false}"]
        request = Request(preset, assignments=[*assignments, *changes], run_dir=folder)
        plan = plan_for(kind := pkgutil.resolve_name(TRAINERS.get(trainer, trainer)), request)
        writer = RunWriter(plan.folder, world, mirrors_for(plan, world))
        writer.take()
        built = BuiltTrainer(kind, prepare(plan, world, "latest", writer.fetch))
        writer.begin(built.session)
        loop = Loop(built.session, writer, Console(speaks=False), built.features(writer))
        try:
            yield LiveRun(built.trainer, loop)
        finally:
            loop.close(has_failed=True)
            loop.checkpointer.abandon()
            writer.release()


def cycle_of(run: LiveRun) -> int:
    """The number of steps in which every lazy phase has had its share."""
    settings = as_layer(run.session.settings)
    return math.lcm(*(value for key, value in settings.items() if key.endswith(".interval")))
