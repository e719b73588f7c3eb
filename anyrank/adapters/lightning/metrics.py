"""torchmetrics: every rank's metrics hold the whole batch's state, so none syncs."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import anyrank
from anyrank.adapters.patching import require_on

# For each metric's path: its state after one batch alone, its count of updates and its last value.
Updates = dict[str, tuple[dict[str, Any], int, Any]]

_MERGES = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


def adapt(torchmetrics: Any) -> None:
    require_on("torchmetrics", torchmetrics.Metric, "sync")
    torchmetrics.Metric.sync = lambda *_, **__: None


class Metrics:
    """Those in a module. A batch updates them from their defaults, and all are merged later."""

    def __init__(self, module: nn.Module) -> None:
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        self.by_path: dict[str, Any] = {
            p: m for p, m in module.named_modules() if isinstance(m, kind)
        }
        for metric in self.by_path.values():
            require_on(
                "torchmetrics",
                metric,
                "_defaults _reductions _update_count _forward_cache _computed",
            )

    @contextmanager
    def taking(self) -> Iterator[Updates]:
        before, found = {path: dict(vars(m)) for path, m in self.by_path.items()}, Updates()
        for metric in self.by_path.values():
            for name, default in metric._defaults.items():
                is_rows = isinstance(default, list)
                vars(metric)[name] = [] if is_rows else default.to(metric.device, copy=True)
            vars(metric).update(_update_count=0, _forward_cache=None, _computed=None)
        try:
            yield found
        finally:
            for path, metric in self.by_path.items():
                state = {name: getattr(metric, name) for name in metric._defaults}
                # A collection updates only the first of those metrics that have the same state.
                if metric._update_count:
                    found[path] = state, metric._update_count, metric._forward_cache
                vars(metric).update(before[path])

    def add(self, everyones: Iterable[Updates]) -> None:
        values: dict[str, list[Any]] = {}
        for updates in everyones:
            for path, (state, count, value) in updates.items():
                metric = self.by_path[path]
                for name, more in state.items():
                    setattr(metric, name, _merged(metric, name, more))
                metric._update_count, metric._computed = metric._update_count + count, None
                values.setdefault(path, []).append(value)
        for path, own in values.items():
            are_alike = all(isinstance(v, Tensor) and v.shape == own[0].shape for v in own)
            self.by_path[path]._forward_cache = (
                torch.stack(own).float().mean(0) if are_alike else own[-1]
            )

    def can_merge(self) -> bool:
        return all(_merge_for(m, name) for m in self.by_path.values() for name in m._defaults)


def _merge_for(metric: Any, name: str) -> Any:
    if isinstance(metric._defaults[name], list):
        return lambda old, more: [*old, *more]
    return _MERGES.get(getattr(metric._reductions[name], "__name__", ""))


def _merged(metric: Any, name: str, more: Any) -> Any:
    if not (merge := _merge_for(metric, name)):
        raise anyrank.Failure(
            f"training_step updates a {type(metric).__name__}, whose {name} is no sum, extreme or "
            "list, and so cannot be put together from micro-batches.",
            "Update that metric in validation_step only.",
        )
    return merge(getattr(metric, name), more)
