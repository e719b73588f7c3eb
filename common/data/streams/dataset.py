"""An iterable dataset as training data. Every rank reads all of it, and keeps its own share."""

import logging
import pickle
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from common.data.order import SampleOrder
from common.data.processes import ReadingProcesses
from common.data.shards.samples import collate_with_pictures
from common.data.streams.cursor import Cursor, has_state
from common.data.torch_data import ItemData
from common.distributed.activity import long_work
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Failure, Refusal
from common.pacing import Pace
from common.settings.run import RunSettings
from common.state.progress import StreamMark, StreamPlace
from common.walking import reachable

_MICRO_BATCHES_SKIPPED_AT_ONCE = 64
_SAME_ITEMS = (
    "Seed its shuffling, and do not split it between ranks. If its items are only augmented "
    "differently, pass anyrank.Stream(dataset, check=False)."
)

log = logging.getLogger("anyrank")


class _Positions(SampleOrder):
    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        return np.arange(positions.start, positions.stop)


class Stream(ItemData):
    """At its end it starts again. `transform` runs only on the rank that needs the item.

    `length` is the size of an epoch. With `check`, ranks and resumes must get the same items.
    """

    sample_order = _Positions()

    def __init__(
        self,
        dataset: Iterable[Any],
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] = collate_with_pictures,
        *,
        length: int | None = None,
        check: bool = True,
    ) -> None:
        super().__init__(collate, transform=transform)
        self.dataset = dataset
        self.transform = transform
        self.check = check
        self.length = length or (len(dataset) if hasattr(dataset, "__len__") else 0)  # type: ignore[arg-type]
        self._process: ReadingProcesses | None = None
        self._lock = threading.Lock()
        # The steps that have been read and may still be needed, by their first positions.
        self._steps: dict[int, tuple[StreamPlace, list[bytes]]] = {}
        self._has_warned = False
        self._attributes: dict[str, object] = {}

    def __len__(self) -> int:
        """0 if it is not known."""
        return self.length

    def begin(
        self, place: StreamPlace | None, settings: RunSettings, batches: int, workers: int
    ) -> None:
        """Go to the end of the step at `place`."""
        self._size, self._per_step = settings.micro_batch, settings.batch * batches
        self._cursor = Cursor(self.dataset, settings.seed, settings.micro_batch)
        self._process = ReadingProcesses(self._cursor, 1) if workers else None
        self._next = place.step.position + place.count if place else 0
        with long_work("finding the place in the stream"):
            if place:
                self._return_to(place)
            try:
                probes = self.check and not place
                digest = self._call("digest_of_a_copy", self._per_step) if probes else None
                first = self._step_at(self._next)[0]
            except Failure as failure:
                raise Refusal(failure.cause, failure.remedy) from None
        if digest not in (None, first.digest):
            raise Refusal(
                "The stream gives other items each time, so it cannot resume.", _SAME_ITEMS
            )

    def require_same_on(self, world: World) -> None:
        if rank := self._differing_rank(world, self._steps[min(self._steps)][0]):
            refusal = Refusal(f"The stream gives rank {rank} other items than rank 0.", _SAME_ITEMS)
            refusal.known_to_all = True
            raise refusal

    def warn_unless_same_on(self, world: World, place: StreamPlace) -> None:
        if not self._has_warned and (rank := self._differing_rank(world, place)):
            self._has_warned = True
            log.warning(
                "The stream now gives rank %d other items than rank 0. %s", rank, _SAME_ITEMS
            )

    def enter_step(self, position: int) -> StreamPlace:
        """Also on a rank that has no share, which may have to save or take over."""
        if position not in self._steps:
            self._step_at(position)
        self._steps.pop(position - self._per_step, None)
        self._attributes = _plain_attributes(self.dataset)
        return self._steps[position][0]

    def ends_a_pass(self, position: int) -> bool:
        """Whether the step there has the stream's last item. Only a later step can tell."""
        later = (self._step_at(position + steps * self._per_step)[0] for steps in (1, 2))
        return any(0 < place.pass_start.position - position <= self._per_step for place in later)

    def require_unchanged(self) -> None:
        """Since the step began. Items are read ahead, and a resume reads earlier ones again."""
        now = _plain_attributes(self.dataset)
        for name, old in self._attributes.items():
            if now.get(name) != old:
                raise Failure(
                    f"The script has changed the stream's {name}, which cannot be resumed.",
                    "Change it in the stream's set_epoch(), and leave calling that to anyrank. "
                    "Or begin a stage: another anyrank.Run that tracks the same objects.",
                )

    def for_worker(self, indices: np.ndarray) -> Any:
        place, parcels = self._step_at(int(indices[0]))
        return parcels[(indices[0] - place.step.position) // self._size]

    def stop_reading(self) -> None:
        (self._process or self._cursor).close()

    def _items(self, wanted: Any) -> list[Any]:
        items = pickle.loads(self.for_worker(wanted) if isinstance(wanted, np.ndarray) else wanted)
        return list(map(self.transform, items)) if self.transform else items

    def _step_at(self, position: int) -> tuple[StreamPlace, list[bytes]]:
        with self._lock:
            while self._next <= position:
                self._steps[self._next] = self._call("step", self._per_step)
                self._next += self._per_step
            return self._steps[position - (position - self._next) % self._per_step]

    def _return_to(self, place: StreamPlace) -> None:
        """From the latest mark that gives that step's items again: a state may lack a buffer."""
        marks = [(place.pass_start, place.pass_start), (StreamMark(), StreamMark())]
        if place.step.state is not None and not self._loses_a_buffer():
            marks.insert(0, (place.step, place.pass_start))
        for number, (mark, pass_start) in enumerate(marks):
            if (mark, pass_start) in marks[:number]:
                continue
            self._call("go_to", mark, pass_start)
            self._skip(mark.position, place.step.position)
            if self._call("step", place.count)[0].digest == place.digest or not self.check:
                return
            log.info("From item %s on, the stream does not repeat itself.", f"{mark.position:,}")
        raise Refusal(
            "The stream does not give the items that the run was trained on.",
            f"Give it the same files. {_SAME_ITEMS}",
        )

    def _skip(self, start: int, stop: int) -> None:
        if count := stop - start:
            log.info("Reading %s items of the stream again, to find the place.", f"{count:,}")
        pace, size = Pace("Reading again", count), _MICRO_BATCHES_SKIPPED_AT_ONCE * self._size
        for position in range(start - start % size, stop, size):
            stop_request.raise_if_requested()
            pace.reached(max(0, position - start))
            self._call("skip_to", min(position + size, stop))

    def _call(self, *call: object) -> Any:
        return (self._process or self._cursor).read(call, None)

    def _differing_rank(self, world: World, place: StreamPlace) -> int | None:
        digests = world.gather_objects(place.digest) if self.check else []
        return next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)

    def _loses_a_buffer(self) -> bool:
        """Hugging Face leaves the items that wait to be shuffled out of its state."""
        parts = reachable({"dataset": self.dataset}, 12)
        return any(type(part).__name__ == "BufferShuffledExamplesIterable" for _, part in parts)

    @property
    def facts(self) -> dict[str, Any]:
        return {"stream": True}

    @property
    def summary(self) -> str:
        size = f"{self.length:,} {self.unit}" if self.length else "unknown length"
        return f"a stream of {size}, all of which every rank reads"

    @property
    def details(self) -> dict[str, str]:
        if has_state(self.dataset) and not self._loses_a_buffer():
            return {"Resuming": "goes on from the stream's state_dict"}
        lack = "saves no shuffle buffer" if has_state(self.dataset) else "has no state_dict"
        return {"Resuming": f"reads the pass so far again, since the stream {lack}"}


def _plain_attributes(dataset: object) -> dict[str, object]:
    """A script's own set_epoch() only repeats what is done for it."""
    return {
        name: repr(value)
        for name, value in getattr(dataset, "__dict__", {}).items()
        if type(value) in (bool, int, float, str) and name[0] != "_" and "epoch" not in name
    }
