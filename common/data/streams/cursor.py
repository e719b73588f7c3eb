"""Going through an iterable dataset, pass after pass, from the start or from a stored place."""

import base64
import copy
import gc
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch

from common.data.agreement import digest_of_batch
from common.data.host import on_the_host
from common.data.processes import pickled
from common.errors import Failure
from common.state.progress import StreamMark, StreamPlace
from common.state.values import Encoder, decode
from common.step.seeds import seeded

_CPU = torch.device("cpu")


def has_state(dataset: object) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


class Cursor:
    """The default generators are seeded by the position, for each micro-batch and each pass."""

    def __init__(self, dataset: Any, seed: int, micro_batch: int) -> None:
        self.original = self.dataset = dataset
        self.seed = seed
        self.micro_batch = micro_batch
        self._first_epoch = (
            int(getattr(dataset, "epoch", 0)) if hasattr(dataset, "set_epoch") else 0
        )
        self._first_state = self._state()
        self._pass = StreamMark()
        self._position = 0
        self._items: Iterator[Any] | None = None

    def read(self, call: Any, rng: object) -> Any:
        """How another process calls its methods."""
        with on_the_host():
            return getattr(self, call[0])(*call[1:])

    def go_to(self, mark: StreamMark, pass_start: StreamMark) -> None:
        """On a copy if possible, since another mark may have to be tried."""
        with suppress(TypeError):
            self.dataset = copy.deepcopy(self.original)
        self._pass, self._position, self._items = pass_start, mark.position, None
        self._set_epoch()
        self._load(mark.state)

    def digest_of_a_copy(self, count: int) -> str | None:
        """Of its first items, which stay unread. None if it cannot be copied."""
        try:
            twin = Cursor(copy.deepcopy(self.original), self.seed, self.micro_batch)
        except TypeError:
            return None
        return twin.step(count)[0].digest

    def skip_to(self, position: int) -> None:
        while (left := position - self._position) > 0:
            self._take(min(left, self.micro_batch - self._position % self.micro_batch))

    def step(self, count: int) -> tuple[StreamPlace, list[bytes]]:
        """Each micro-batch's items, pickled at once: a dataset may reuse what it yields."""
        mark = StreamMark(position=self._position, passes=self._pass.passes, state=self._state())
        pass_start, parcels, digests = self._pass, [], list[str]()
        for start in range(0, count, self.micro_batch):
            items = self._take(min(self.micro_batch, count - start))
            parcels.append(pickled(items))
            digests += map(digest_of_batch, items)
        digest = digest_of_batch(digests)
        return StreamPlace(step=mark, pass_start=pass_start, count=count, digest=digest), parcels

    def close(self) -> None:
        """An iterator's threads, such as Arrow's, abort a process in which they outlive Python."""
        self._items = None
        gc.collect()

    def _take(self, count: int) -> list[Any]:
        taken: list[Any] = []
        was_rewound = False
        while len(taken) < count:
            with seeded(_CPU, self.seed, "stream", self._position):
                self._items = iter(self.dataset) if self._items is None else self._items
                new = list(map(copy.deepcopy, itertools.islice(self._items, count - len(taken))))
            taken, self._position = taken + new, self._position + len(new)
            if len(taken) == count:
                break
            if self._position > self._pass.position:
                self._begin_pass(self._pass.passes + 1)
            elif self._first_state is not None and self._position and not was_rewound:
                # It stays at its end until it is told otherwise.
                self._load(self._first_state)
                self._begin_pass(self._pass.passes)
                was_rewound = True
            else:
                raise _ended(self._position)
        return taken

    def _begin_pass(self, number: int) -> None:
        self._pass, self._items = StreamMark(position=self._position, passes=number), None
        self._set_epoch()
        # Until it is iterated again, a dataset that has an epoch may describe the last pass.
        if not hasattr(self.dataset, "set_epoch"):
            self._pass.state = self._state()

    def _set_epoch(self) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._first_epoch + self._pass.passes)

    def _state(self) -> Any:
        """As JSON."""
        if not has_state(self.dataset):
            return None
        encoder = Encoder("The stream's state", _CPU)
        tree = encoder.encode(self.dataset.state_dict())
        tensors = {key: tensor.contiguous().clone() for key, tensor in encoder.tensors.items()}
        return [tree, base64.b64encode(safetensors.torch.save(tensors)).decode()]

    def _load(self, state: Any) -> None:
        if state is not None and has_state(self.dataset):
            tensors = safetensors.torch.load(base64.b64decode(state[1]))
            self.dataset.load_state_dict(decode(state[0], tensors, _CPU))


def _ended(position: int) -> Failure:
    if not position:
        return Failure("The stream gives no items.", "Check its files and filters.")
    return Failure(
        f"The stream has ended after {position:,} items, and gives none the second time.",
        "Lower `steps`, or give an object whose __iter__ starts again.",
    )
