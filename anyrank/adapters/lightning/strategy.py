"""The strategy that takes the place of the script's: one device, among a nominal number."""

from functools import cache
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

import anyrank
from anyrank.adapters.joining import OWN_LOOP, joined
from anyrank.adapters.lightning.hooks import Lightning
from anyrank.adapters.lightning.records import is_recording


class _Joined:
    """All ranks have all values, so only what rank 0 alone knows has to travel."""

    global_rank: int

    def take_its_place(self) -> None:
        run = joined()
        self.global_rank, self.local_rank = run.world.rank, run.world.placement.local_rank
        self.node_rank = (
            len({member.process.host for member in run.world.members[: self.global_rank + 1]}) - 1
        )
        self.world_size = run.nominal_processes
        self._is_main = run.is_main

    @property
    def is_global_zero(self) -> bool:
        return self._is_main

    def barrier(self, *_: Any, **__: Any) -> None:
        if not is_recording():
            joined().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if is_recording():
            return obj
        world = joined().world
        return world.retry_on_peer_loss(lambda: world.from_rank(src, obj))

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if self.world_size == 1:
            return tensor
        if is_recording() and vars(self)["_lightning_module"].trainer.training:
            raise anyrank.Failure(
                "training_step gathers from all processes, but each micro-batch is computed alone.",
                f"For a loss over the whole batch, {OWN_LOOP}, with step.backward_whole().",
            )
        return tree_map_only(Tensor, lambda rows: rows[None], tensor)


def strategy_for(library: Lightning) -> Any:
    strategy = _kind_for(library)(joined().device)
    strategy.take_its_place()
    library.part("utilities").rank_zero_only.rank = strategy.global_rank
    return strategy


@cache
def _kind_for(library: Lightning) -> type:
    bases = (_Joined, library.part("strategies").SingleDeviceStrategy)
    return type("AnyrankStrategy", bases, {"__module__": __name__})
