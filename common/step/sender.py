"""Collectives that run beside the computation, in an order that all ranks keep."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache

import torch

from common.distributed.activity import keep_waits_apart, waiting_for_peers

Transfer = Callable[[], object]

_LEAVING_SECONDS = 10.0


class Sender:
    """Runs each bucket's transfer in a thread, once it and those before it have been offered.

    On a GPU it has a stream of its own too, which waits for each bucket to be filled.
    """

    def __init__(self, order: Sequence[int], device: torch.device) -> None:
        self._offers: dict[int, Future[Transfer]] = {n: Future() for n in order}
        self._done: Future[None] = Future()
        self._device = device
        self._is_given_up = False
        self._stream = _side_stream(device) if device.type == "cuda" else None
        threading.Thread(target=self._run, name="summing", daemon=True).start()

    def offer(self, bucket: int, transfer: Transfer) -> None:
        filled = self._stream and torch.cuda.current_stream(self._device).record_event()

        def run() -> None:
            if self._stream and filled:
                self._stream.wait_event(filled)
            transfer()

        self._offers[bucket].set_result(run)

    def finish(self) -> None:
        with waiting_for_peers():
            self._done.result()
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        # Only now may the memory that the transfers read be used again.
        self._offers.clear()

    def give_up(self) -> None:
        """A transfer that has begun ends soon, unless a peer has stopped before it."""
        self._is_given_up = True
        for offer in self._offers.values():
            offer.cancel()
        with waiting_for_peers():
            wait([self._done], _LEAVING_SECONDS)

    def _run(self) -> None:
        keep_waits_apart()
        try:
            if self._stream:
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(self._stream)
            for offer in self._offers.values():
                transfer = offer.result()
                # By then the ranks may have regrouped.
                if not self._is_given_up:
                    transfer()
            self._done.set_result(None)
        except BaseException as error:
            self._done.set_exception(error)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all phases, since the allocator keeps memory apart for each stream."""
    return torch.cuda.Stream(device)
