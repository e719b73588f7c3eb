"""Traces of chosen steps, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from common.distributed.activity import long_work
from common.distributed.world import World
from common.settings.run import ProfileSettings

log = logging.getLogger("anyrank")


@contextmanager
def traced_if_chosen(
    settings: ProfileSettings, step: int, world: World, folder: Path
) -> Iterator[None]:
    if step not in settings.steps or world.rank not in settings.ranks:
        yield
        return
    on_gpu = [ProfilerActivity.CUDA] if world.device.type == "cuda" else []
    activities = [ProfilerActivity.CPU, *on_gpu]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        yield
    path = folder / f"step-{step:08d}-rank-{world.rank}.json"
    try:
        with long_work("writing a trace"):
            folder.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        log.warning("Could not write the trace of step %d: %s.", step, error)
    else:
        log.info("Trace: %s", path)
