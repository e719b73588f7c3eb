"""How a script's DataLoader becomes steps.

A *turn* is one batch as the script counts them, in which each nominal process has a micro-batch.
A step has as many turns as the script accumulates, or fewer at an epoch's end.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import anyrank
from anyrank.adapters.joining import joined, note_beginning, refuse

_PLAIN_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")


class Layout:
    """With `is_split`, the loader's batch is divided between the processes."""

    def __init__(self, loader: Any, accumulation: int, is_split: bool = False) -> None:
        _require_plain(loader)
        self.loader, self.accumulation = loader, accumulation
        self.processes = joined().nominal_processes
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._per_turn = 1 if is_split else self.processes
        # The number of turns in an epoch, if it is known.
        self.turns: int | None = None
        with suppress(TypeError, NotImplementedError):
            whole, rest = divmod(len(loader), self._per_turn)
            drops = getattr(loader.batch_sampler, "drop_last", False)
            self.turns = whole + bool(rest and not drops)

    @property
    def steps(self) -> int | None:
        return self.turns and -(-self.turns // self.accumulation)

    def turns_in(self, step_of_the_epoch: int) -> int:
        if self.turns is None:
            return self.accumulation
        return min(self.accumulation, self.turns - step_of_the_epoch * self.accumulation)

    def settle(self, steps: int | None, seed: int, precision: str) -> None:
        size, shares = self._batch_size(), self.processes // self._per_turn
        if self.turns == 0 or size % shares:
            refuse(
                f"The DataLoader's batches of {size} do not go round {self.processes} processes.",
                "Change the batch size, leave out drop_last, or lower nominal_processes.",
            )
        batch, micro_batch = size * self._per_turn * self.accumulation, size // shares
        joined().settle(
            batch=batch, micro_batch=micro_batch, steps=steps, seed=seed, precision=precision
        )

    def begin(
        self,
        library: str,
        is_kept: Callable[[object], bool],
        how_to_keep: str,
        pack: Callable[[Any], Any] | None = None,
    ) -> None:
        """`pack` gets each micro-batch where it is read, and so before it goes to a card."""
        run = joined()
        adapted = (
            f"{library}, as on {self.processes} process(es) that each accumulate "
            f"{self.accumulation} x {run.settings.micro_batch}: "
            f"a global batch of {run.settings.batch}"
        )
        note_beginning()
        run.begin(self._data(pack), adapted=adapted, is_kept=is_kept, how_to_keep=how_to_keep)

    def ends_the_epoch(self, step_of_the_epoch: int) -> bool:
        """For the step that has begun. A stream with a length is counted out."""
        is_counted = step_of_the_epoch + 1 == self.steps
        if self.is_stream and self.steps:
            return is_counted
        if (ends := joined().ends_an_epoch()) != is_counted and self.steps:
            raise anyrank.Failure(
                f"The library expects {self.steps} steps in an epoch and is at step "
                f"{step_of_the_epoch + 1}, but the sampler {'ends' if ends else 'goes on'} there.",
                "The sampler must give as many batches as its len() says, and no callback may end "
                "an epoch early.",
            )
        return ends

    def shrink_short_step(self, optimizer: Any, turns: int) -> None:
        """Accelerate and Lightning divide by the whole accumulation also in a shorter step."""
        held = (p for group in optimizer.param_groups for p in group["params"])
        if turns < self.accumulation and (found := [p.grad for p in held if p.grad is not None]):
            torch._foreach_mul_(found, turns / self.accumulation)

    def some_batch(self) -> Any:
        """For a pass whose result is dropped. Running the sampler might change it."""
        loader = self.loader
        with anyrank.seeded(torch.device("cpu"), "some batch"):
            if type(loader.batch_sampler) is BatchSampler and not self.is_stream:
                with suppress(LookupError, TypeError):
                    return loader.collate_fn([loader.dataset[0] for _ in range(loader.batch_size)])
            return next(iter(loader))

    def _batch_size(self) -> int:
        if (batches := self.loader.batch_sampler) is None:
            return 1
        if isinstance(size := getattr(batches, "batch_size", None), int):
            return size
        with anyrank.seeded(torch.device("cpu"), "batch size"):
            return len(next(iter(batches)))

    def _data(self, pack: Callable[[Any], Any] | None) -> DataLoader[Any]:
        loader, is_batched = self.loader, self.loader.batch_sampler is not None
        shared = {
            "collate_fn": partial(_collated, loader.collate_fn, is_batched, pack),
            "num_workers": loader.num_workers,
            "worker_init_fn": loader.worker_init_fn,
        }
        if self.is_stream:
            return DataLoader(loader.dataset, joined().settings.micro_batch, **shared)
        batches = loader.batch_sampler if is_batched else BatchSampler(loader.sampler, 1, False)
        most = self.turns and self.turns * self._per_turn
        # Messages name a sampler by its class.
        name = type(batches.sampler if type(batches) is BatchSampler else batches).__name__
        listed = type(name, (_Listed,), {})(batches, most)
        return DataLoader(loader.dataset, batch_sampler=listed, **shared)


class _Listed:
    """Being no sampler of torch's, it is listed: each epoch ends with its own short batch."""

    def __init__(self, batches: Any, most: int | None) -> None:
        self.batches, self.most = batches, most
        self.batch_size = getattr(batches, "batch_size", None)

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self.batches):
            if number == self.most:
                return
            yield batch

    def __len__(self) -> int:
        return min(len(self.batches), self.most or len(self.batches))


class StandIn:
    """What the library gets in place of the training loader. Its length is in turns."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layout"].loader if "layout" in vars(self) else None, name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.layout.turns is None:
            raise TypeError("the training data has no length")
        return self.layout.turns

    def __iter__(self) -> Iterator[Any]:
        """For a callback that looks at the data. A stream would lose its place."""
        yield from itertools.islice(self.layout.loader, 0 if self.layout.is_stream else None)


class OnHost:
    """Keeps a micro-batch from being moved to the card, for a script that does that itself."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


def unpacked(data: Any) -> Any:
    return data.batch if isinstance(data, OnHost) else data


def _collated(collate: Any, is_batched: bool, pack: Any, items: Any) -> Any:
    batch = collate(items if is_batched else items[0])
    return pack(batch) if pack and batch is not None else batch


def _require_plain(loader: object) -> None:
    owners = (kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))
    if not isinstance(loader, DataLoader) or not next(owners).__module__.startswith(_PLAIN_LOADERS):
        refuse(
            f"The training data, a {type(loader).__name__}, cannot be read from a position.",
            "Give one plain DataLoader. Code of your own can go into its dataset, its sampler or "
            "its collate_fn.",
        )
