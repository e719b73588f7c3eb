"""Traces of chosen steps, for Perfetto or chrome://tracing."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from common.distributed.activity import long_work
from common.engine.hooks import Hook
from common.engine.session import Session
from common.step.step import Step

log = logging.getLogger("anyrank")


class Profiling(Hook):
    def __init__(self, session: Session, folder: Path) -> None:
        self.session = session
        self.folder = folder
        self._profiler: torch.profiler.profile | None = None

    def before_step(self) -> None:
        chosen, world = self.session.settings.profile, self.session.world
        if self.session.progress.step + 1 in chosen.steps and world.rank in chosen.ranks:
            on_gpu = [ProfilerActivity.CUDA] if world.device.type == "cuda" else []
            activities = [ProfilerActivity.CPU, *on_gpu]
            self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
            self._profiler.start()

    def after_step(self, step: Step) -> bool:
        profiler, self._profiler, number = self._profiler, None, step.index + 1
        if profiler:
            profiler.stop()
            path = self.folder / f"step-{number:08d}-rank-{self.session.world.rank}.json"
            try:
                with long_work("writing a trace"):
                    self.folder.mkdir(exist_ok=True)
                    profiler.export_chrome_trace(str(path))
                log.info("Trace: %s", path)
            except (OSError, RuntimeError) as error:
                log.warning("Could not write the trace of step %d: %s.", number, error)
        return False

    def close(self, has_failed: bool) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            with suppress(RuntimeError):  # A failure may end the run from another thread.
                profiler.stop()
