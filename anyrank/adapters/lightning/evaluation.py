"""Validation and testing: one rank computes each batch, and the stock loop sees all, in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

import anyrank
from anyrank.adapters.joining import joined
from anyrank.adapters.lightning.hooks import Lightning
from anyrank.adapters.lightning.records import Recorder
from anyrank.adapters.patching import replaced, wrapped

Stock = Callable[..., Any]

_DEPTH, _MOST_ITEMS = 3, 100


class Evaluation:
    """One run of an evaluation loop.

    Every rank computes the first batch. If that changes anything but the module's lists, counters
    and metrics, no rank could do without the others' batches, and so each computes them all.
    """

    def __init__(self, library: Lightning, loop: Any) -> None:
        self.library, self.loop, self.trainer, self.run = library, loop, loop.trainer, joined()
        stage = "test" if self.trainer.testing else "validation"
        self._hook, module = f"{stage}_step", self.trainer.lightning_module
        self._recorder = Recorder(module, library.batch_size_of)
        is_prepared = library.has_own_hook(self.trainer, f"on_{stage}_batch_start")
        self._may_share: bool | None = (
            None if self._recorder.metrics.can_merge() and not is_prepared else False
        )
        self._waiting: list[tuple[Any, int, int, bool]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._stock_step = self.loop._evaluation_step
        with wrapped(self.loop, _evaluation_step=self._step, _store_dataloader_outputs=self._store):
            yield

    def _step(self, stock: Stock, batch: Any, index: int, loader: int, iterator: Any) -> None:
        if self._may_share is False or iterator is not None:
            with self._seeded(index, loader):
                return stock(batch, index, loader, iterator)
        item = batch, index, loader, self.loop.batch_progress.is_last_batch
        if self._may_share is None:
            before = _glance_at(self._recorder.module)
            result = self._compute(item)
            has_changed = before != _glance_at(self._recorder.module)
            self._may_share = not any(self.run.gather({self.run.world.rank: has_changed}).values())
            return self._replay(item, result)
        self._waiting.append(item)
        return self._flush() if len(self._waiting) >= self.run.world.size else None

    def _store(self, stock: Stock) -> None:
        self._flush()
        stock()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for item, result in self.run.shared(waiting, self._compute):
            self._replay(item, result)

    def _compute(self, item: tuple[Any, int, int, bool]) -> Any:
        (batch, index, loader, _), loop = item, self.loop
        is_one_of_several = loop._is_sequential and loop.num_dataloaders > 1
        with self._seeded(index, loader):
            batch = self.library.transferred(self.trainer, batch, loader)
            named = loop._build_kwargs(batch, index, loader if is_one_of_several else None)
            given = loop._build_step_args_from_hook_kwargs(named, self._hook)
            with self._recorder.recording(batch) as record:
                output = self.library.call._call_strategy_hook(self.trainer, self._hook, *given)
        is_read = self.library.has_own_hook(self.trainer, f"on_{self._hook[:-5]}_batch_end")
        return record, output if is_read else None

    def _replay(self, item: tuple[Any, int, int, bool], result: Any) -> None:
        def step(*_: Any) -> Any:
            self._recorder.replay([result[0]])
            return result[1]

        batch, index, loader, self.loop.batch_progress.is_last_batch = item
        with replaced(self.trainer.strategy, **{self._hook: step}), self._seeded(index, loader):
            self._stock_step(batch, index, loader, None)

    def _seeded(self, index: int, loader: int) -> Any:
        return anyrank.seeded(self.run.device, self.run.settings.seed, "evaluation", loader, index)


def _glance_at(module: nn.Module) -> list[Any]:
    own = (
        {k: v for k, v in vars(m).items() if k not in ("_trainer", "_modules")}
        for m in module.modules()
    )
    return [_summary_of(attributes, _DEPTH) for attributes in own]


def _summary_of(held: Any, depth: int) -> Any:
    if isinstance(held, Tensor):
        return id(held), 0 if held.is_inference() else held._version
    if isinstance(held, bool | int | float | str):
        return repr(held)
    if isinstance(held, dict | list | set | tuple):
        items = list(held.values() if isinstance(held, dict) else held)[:_MOST_ITEMS]
        return len(held), [_summary_of(item, depth - 1) for item in items if depth > 0]
    if hasattr(held, "tobytes"):
        return hash(held.tobytes())
    inner = {} if isinstance(held, nn.Module | type) else getattr(held, "__dict__", {})
    return id(held), _summary_of(inner, depth - 1) if depth > 0 else None
