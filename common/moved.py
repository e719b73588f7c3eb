"""Import paths of earlier releases. Each gives the module that now holds its code."""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package takes its modules along, unless they have a line of their own.
MODULES = {
    "common.data.balance": "common.pictures.data.balance",
    "common.data.bundled_pictures": "common.pictures.data.bundled_pictures",
    "common.data.conversion": "common.pictures.data.conversion",
    "common.data.decoding": "common.pictures.data.decoding",
    "common.data.inventory": "common.pictures.data.inventory",
    "common.data.picture_settings": "common.pictures.data.settings",
    "common.data.pictures": "common.pictures.data.dataset",
    "common.data.sources": "common.pictures.data.sources",
    "common.data.survey": "common.pictures.data.survey",
    "common.data.takes": "trainers.audio2motion.data",
    "common.distributed.identity": "common.identity",
    "common.distributed.sums": "common.step.sums",
    "common.foreign.export": "common.runs.export",
    "common.foreign.imported": "common.runs.imported",
    "common.metrics": "common.pictures.scores",
    "common.metrics.motion": "trainers.audio2motion.metrics",
    "common.metrics.statistics": "common.distances",
    "common.metrics.weights": "common.foreign.pretrained",
    "common.nn.diffaugment": "common.pictures.diffaugment",
    "common.nn.linear_map": "trainers.stylegan2.linear_map",
    "common.runs.progress": "common.step.progress",
    "common.sampling": "common.pictures.sampling",
    "common.sampling.curves": "trainers.audio2motion.curves",
    "common.sampling.request": "common.training.sample_request",
    "common.training.compiling": "common.step.compiling",
    "common.training.console": "common.monitoring.console",
    "common.training.effects": "common.step.effects",
    "common.training.flags": "common.settings.flags",
    "common.training.importing": "common.extras",
    "common.training.judge": "common.training.scoring",
    "common.training.kernels": "common.step.kernels",
    "common.training.launch": "common.training.attempt",
    "common.training.layout": "common.settings.batch_advice",
    "common.training.opening": "common.training.banner",
    "common.training.phase": "common.step.phase",
    "common.training.picture_trainer": "common.pictures.trainer",
    "common.training.profiling": "common.monitoring.profiling",
    "common.training.replicas": "common.step.replicas",
    "common.training.reports": "common.step.report_pool",
    "common.training.saver": "common.runs.saver",
    "common.training.schedule": "common.step.schedule",
    "common.training.seeds": "common.step.seeds",
    "common.training.setup": "common.training.session",
    "common.training.state": "common.step.state",
    "common.training.step": "common.step.step",
    "common.training.stock_layers": "common.step.stock_layers",
    "common.training.tenancy": "common.training.run_writer",
    "common.training.tensorboard": "common.monitoring.tensorboard",
    "common.training.trackers": "common.monitoring.trackers",
    "common.training.vetting": "common.step.model_checks",
}
# What those modules held under another name, or no longer hold.
NAMES = {
    "common.sampling.output": {"save_array": "common.data.arrays:save_array"},
    "common.training.judge": {"Judge": "common.training.scoring:Scoring"},
    "common.training.reports": {"Census": "common.step.report_pool:Packing"},
    "common.training.tenancy": {"Tenancy": "common.training.run_writer:RunWriter"},
}


def new_path(old: str) -> str | None:
    package, _, name = old.rpartition(".")
    return MODULES.get(old) or (f"{MODULES[package]}.{name}" if package in MODULES else None)


class OldPaths:
    """A finder and loader for sys.meta_path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if new_path(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__
        module = importlib.import_module(str(new_path(old)))
        if hasattr(module, "__path__"):
            placeholder.__path__ = []  # It keeps its old name, by which its modules are asked for.
        else:
            sys.modules[old] = module
        for name, home in NAMES.get(old, {}).items():
            setattr(module, name, pkgutil.resolve_name(home))
