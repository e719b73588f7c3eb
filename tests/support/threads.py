"""Ranks as threads of this process, for checking sums and gathers on many rank counts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from common.distributed.environment import Placement
from common.distributed.world import World


class ThreadWorld(World):
    def __init__(self, rank, slots, meeting):
        super().__init__(Placement(rank=rank, world_size=len(slots), local_rank=rank))
        self.slots = slots
        self.meeting = meeting

    def gather_objects(self, value):
        self.slots[self.rank] = value
        self.meeting.wait()
        values = list(self.slots)
        self.meeting.wait()
        return values

    def collect(self, value):
        return self.gather_objects(value) * self.is_main

    def any(self, flags):
        return [any(votes) for votes in zip(*self.gather_objects(flags), strict=True)]

    def on_main(self, work):
        return self.gather_objects(self.together(work if self.is_main else lambda: None))[0]

    def gather(self, tensor):
        return torch.stack(self.gather_objects(tensor.clone()))

    def broadcast_(self, tensor, source=0):
        return tensor.copy_(self.gather(tensor)[source])

    def sum_(self, tensor):
        return tensor.copy_(self.gather(tensor).sum(0))

    def exchange(self, outgoing, incoming_rows):
        arrived = [sent[self.rank] for sent in self.gather_objects(outgoing.clone())]
        assert [len(rows) for rows in arrived] == list(incoming_rows)
        return torch.cat(arrived)


def on_ranks(count, work):
    slots, meeting = [None] * count, threading.Barrier(count, timeout=20)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, [ThreadWorld(rank, slots, meeting) for rank in range(count)]))
