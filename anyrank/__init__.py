"""The public API: what your own script, trainer or tracker needs. See docs/api.md.

Each name is imported when it is first used, so that the `anyrank` command starts without torch.
"""

import importlib
from typing import TYPE_CHECKING

from anyrank.names import objection_to

if TYPE_CHECKING:
    from common.data.dataset import Dataset
    from common.data.torch_data import TorchData
    from common.distributed.activity import long_work
    from common.distributed.bootstrap import bootstrap
    from common.distributed.world import World
    from common.errors import Refusal
    from common.monitoring.trackers import TrackedRun, Tracker
    from common.nn.averaging import frozen_copy, update_average
    from common.pictures.sampling.output import save_images
    from common.runs.scores import Evaluation, Goal
    from common.runs.stored import StoredModel
    from common.settings.run import RunSettings
    from common.settings.schema import FIXED, Section, Span
    from common.step.effects import once_per_phase, report
    from common.step.phase import MicroBatch
    from common.step.step import Step
    from common.training.command import main
    from common.training.sample_request import SampleRequest
    from common.training.trainer import Trainer
    from trainers import load_generator

_HOMES = {
    "common.data.dataset": ("Dataset",),
    "common.data.torch_data": ("TorchData",),
    "common.distributed.activity": ("long_work",),
    "common.distributed.bootstrap": ("bootstrap",),
    "common.distributed.world": ("World",),
    "common.errors": ("Refusal",),
    "common.nn.averaging": ("frozen_copy", "update_average"),
    "common.runs.scores": ("Evaluation", "Goal"),
    "common.runs.stored": ("StoredModel",),
    "common.pictures.sampling.output": ("save_images",),
    "common.training.sample_request": ("SampleRequest",),
    "common.settings.run": ("RunSettings",),
    "common.settings.schema": ("FIXED", "Section", "Span"),
    "common.training.command": ("main",),
    "common.step.effects": ("once_per_phase", "report"),
    "common.step.phase": ("MicroBatch",),
    "common.step.step": ("Step",),
    "common.monitoring.trackers": ("TrackedRun", "Tracker"),
    "common.training.trainer": ("Trainer",),
    "trainers": ("load_generator",),
}

__all__ = [
    "FIXED", "Dataset", "Evaluation", "Goal", "MicroBatch", "Refusal", "RunSettings",
    "SampleRequest", "Section", "Span", "Step", "StoredModel", "TorchData", "TrackedRun", "Tracker",
    "Trainer", "World", "bootstrap", "frozen_copy", "load_generator", "long_work", "main",
    "once_per_phase", "report", "save_images", "update_average",
]  # fmt: skip


def _import(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            if objection := objection_to("common", home.partition(".")[0]):
                raise ImportError("\n".join(objection))
            return globals().setdefault(name, getattr(importlib.import_module(home), name))
    raise AttributeError(f"module 'anyrank' has no attribute '{name}'")


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:
    __getattr__ = _import
