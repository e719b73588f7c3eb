"""What a training_step or validation_step logs and counts, held back and then done on all ranks."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from anyrank.adapters.lightning.metrics import Metrics
from anyrank.adapters.patching import replaced
from anyrank.adapters.tallies import Tallies

Record = dict[str, Any]

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")
_OF_PROCESSES = ("sync_dist", "sync_dist_group", "rank_zero_only", "enable_graph")

_logged: list[tuple[Any, ...]] | None = None


def is_recording() -> bool:
    return _logged is not None


def log(
    stock: Callable[..., None], module: Any, name: str, value: Any, *args: Any, **options: Any
) -> None:
    """In place of LightningModule.log."""
    if _logged is None:
        return stock(module, name, value, *args, **options)
    options = dict(zip(_OPTIONS, args, strict=False)) | options
    kept = {key: option for key, option in options.items() if key not in _OF_PROCESSES}
    return _logged.append((module._current_fx_name, name, value, kept))


class Recorder:
    def __init__(self, module: Any, size_of: Callable[[Any], int]) -> None:
        self.module, self._size_of = module, size_of
        self.tallies, self.metrics = Tallies(module), Metrics(module)

    @contextmanager
    def recording(self, batch: Any) -> Iterator[Record]:
        global _logged
        record: Record = {"size": 1}
        logged: list[tuple[Any, ...]] = []
        _logged = logged
        try:
            with (
                self.tallies.taking() as record["added"],
                self.metrics.taking() as record["updates"],
            ):
                yield record
        finally:
            _logged = None
        paths = {id(metric): path for path, metric in self.metrics.by_path.items()}
        # A metric travels as its path.
        record["logged"] = [
            (hook, name, paths[id(value)] if isinstance(value, nn.Module) else value, options)
            for hook, name, value, options in logged
        ]
        if logged:
            with warnings.catch_warnings(), suppress(Exception):
                warnings.simplefilter("ignore")
                record["size"] = self._size_of(batch)

    def replay(self, records: Sequence[Record], processes: int = 1) -> None:
        """As one batch, of which each nominal process has computed one record."""
        self.tallies.add((record["added"] for record in records), processes)
        self.metrics.add(record["updates"] for record in records)
        calls: dict[tuple[str, str], list[tuple[Any, dict[str, Any]]]] = {}
        for record in records:
            for hook, name, value, options in record["logged"]:
                size = options.get("batch_size") or record["size"]
                calls.setdefault((hook, name), []).append((value, options | {"batch_size": size}))
        for (hook, name), same in calls.items():
            values, sizes = [value for value, _ in same], [o["batch_size"] for _, o in same]
            options = same[0][1] | {"batch_size": sum(sizes)}
            with replaced(self.module, _current_fx_name=hook):
                self.module.log(
                    name, self._joined(values, sizes, options.get("reduce_fx")), **options
                )

    def _joined(self, values: list[Any], sizes: list[int], reduction: Any) -> Any:
        if isinstance(values[0], str):
            return self.metrics.by_path[values[0]]
        if len(values) == 1:
            return values[0]
        how = str(getattr(reduction, "__name__", reduction)).lower()
        if how in ("max", "min"):
            stacked = torch.stack([torch.as_tensor(value).reshape(()) for value in values])
            return stacked.max() if how == "max" else stacked.min()
        if how == "sum":
            return sum(values)
        return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)
