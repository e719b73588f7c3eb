"""Collectives that run beside the computation, in an order that all ranks keep."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache

import torch

from common.distributed.activity import keep_waits_apart, waiting_for_peers
from common.threads import in_a_thread

Transfer = Callable[[], object]

_LEAVING_SECONDS = 10.0


class Sender:
    """Runs each bucket's transfer in a thread, once it and those before it have been offered.

    On a GPU it has a stream of its own too, which waits for each bucket to be filled.
    """

    def __init__(self, order: Sequence[int], device: torch.device) -> None:
        self._offers: dict[int, Future[Transfer]] = {n: Future() for n in order}
        self._device = device
        self._is_given_up = False
        self._stream = _side_stream(device) if device.type == "cuda" else None
        self._done = in_a_thread("summing", self._run)

    def offer(self, bucket: int, transfer: Transfer) -> None:
        filled = self._stream and torch.cuda.current_stream(self._device).record_event()

        def run() -> None:
            if self._stream and filled:
                self._stream.wait_event(filled)
            transfer()

        self._offers[bucket].set_result(run)

    def finish(self) -> None:
        with self._rejoining():
            self._done.result()
        # Only now may the memory that the transfers read be used again.
        self._offers.clear()

    def give_up(self) -> None:
        """A transfer that has begun ends soon, unless a peer has stopped before it."""
        self._is_given_up = True
        for offer in self._offers.values():
            offer.cancel()
        with self._rejoining():
            wait([self._done], _LEAVING_SECONDS)

    @contextmanager
    def _rejoining(self) -> Iterator[None]:
        """Also after a failure, or what is still queued would write into memory in new use."""
        try:
            with waiting_for_peers():
                yield
        finally:
            if self._stream:
                torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _run(self) -> None:
        keep_waits_apart()
        if self._stream:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(self._stream)
        for offer in self._offers.values():
            transfer = offer.result()
            # By then the ranks may have regrouped.
            if not self._is_given_up:
                transfer()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all phases, since the allocator keeps memory apart for each stream."""
    return torch.cuda.Stream(device)
