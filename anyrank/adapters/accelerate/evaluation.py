"""A script's evaluation loop, whose batches the ranks share where that cannot change its result."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import anyrank
from anyrank.adapters.accelerate.state import marked
from anyrank.adapters.joining import joined


class SharedEvaluation:
    """In each pass a rank has one batch, and `gather` gives the rows of all, in their order."""

    def __init__(self, loader: Any, gradient_state: Any) -> None:
        self.run, self.loader, self.gradient_state = joined(), loader, gradient_state
        self._own: int | None = None
        self._done: set[int] | None = None

    def passes(self) -> Iterator[Any]:
        run, world = self.run, self.run.world
        with anyrank.seeded(run.device, run.settings.seed, "evaluation"):
            numbered = enumerate(marked(self.loader))
            group = list(itertools.islice(numbered, world.size))
        while group:
            number, item = group[world.rank % len(group)]
            self._own, self._done = number if world.rank < len(group) else None, None
            with (
                item.active(self.gradient_state),
                anyrank.seeded(run.device, run.settings.seed, "evaluation", number),
            ):
                yield item.batch
            # The batch of a rank that was lost is given out again.
            group = [pair for pair in group if self._done and pair[0] not in self._done]
            group += itertools.islice(numbered, max(0, world.size - len(group)))

    def gather(self, own: Any) -> Any:
        """`own` has lost the rows that pad the last batch."""
        found = self.run.gather({} if self._own is None else {self._own: own})
        if self._done not in (None, found.keys()) or not found:
            raise anyrank.Failure(
                "A rank was lost in an evaluation, between two gathers of one batch.",
                "The same command goes on from the last checkpoint.",
            )
        self._done = set(found)
        if all(isinstance(leaf, Tensor) for leaf in tree_leaves(own)):
            return tree_map(lambda *rows: torch.cat(torch.atleast_1d(rows)), *found.values())
        return [item for items in found.values() for item in items]
