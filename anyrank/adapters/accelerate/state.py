"""Accelerate's view of the processes: its true place among a nominal number, and no group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from anyrank.adapters.joining import OWN_LOOP, joined, refuse
from anyrank.adapters.patching import around, require_names

_PRIVATE = {
    "state:PartialState": "_shared_state _prepare_backend(cpu) _goes_first set_device",
    "state:GradientState": "_add_dataloader _remove_dataloader",
}
_ENGINES = {"DEEPSPEED": "DeepSpeed", "FSDP": "Accelerate's FSDP", "MEGATRON_LM": "Megatron-LM"}

# How many pieces of work are under way that only some ranks do, and that must use no collective.
_alone = 0


def adapt(accelerate: Any) -> None:
    require_names("accelerate", _PRIVATE)
    state = accelerate.state.PartialState
    around(state, "__init__", _init)
    state._prepare_backend = lambda *_, **__: (None, accelerate.DistributedType.NO)
    state.set_device = lambda self: setattr(self, "device", joined().device)
    state.wait_for_everyone = lambda self: None if _alone else joined().barrier()
    state.destroy_process_group = lambda *_, **__: None
    state.split_between_processes = _whole


def refuse_engine(name: str) -> None:
    refuse(
        f"{name} sums gradients and saves by itself, so anyrank cannot keep its promise with it.",
        f"Turn it off. For a model that no card can hold, {OWN_LOOP}, with run.shard().",
    )


@contextmanager
def alone() -> Iterator[None]:
    global _alone
    _alone += 1
    try:
        yield
    finally:
        _alone -= 1


def is_alone() -> bool:
    return bool(_alone)


@dataclass(eq=False)
class Marked:
    """A batch, with what Accelerate asks of the loader that is being read."""

    batch: Any = None
    end_of_dataloader: bool = False
    remainder: int = -1

    @contextmanager
    def active(self, gradient_state: Any) -> Iterator[None]:
        gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            gradient_state._remove_dataloader(self)


def marked(loader: Any) -> Iterator[Marked]:
    """For a reader that is ahead of the batch in use."""
    for batch in loader:
        yield Marked(
            batch, getattr(loader, "end_of_dataloader", False), getattr(loader, "remainder", -1)
        )


def _init(stock: Callable[..., None], self: Any, cpu: bool = False, **kwargs: Any) -> None:
    if self._shared_state:
        return stock(self, cpu, **kwargs)
    run = joined("cpu" if cpu else None)
    for variable, name in _ENGINES.items():
        if os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true":
            refuse_engine(name)
    stock(self, True)
    self._cpu, self.num_processes = cpu, run.nominal_processes
    self.process_index, self.local_process_index = run.world.rank, run.world.placement.local_rank
    return None


@contextmanager
def _whole(_self: Any, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
    """Gathering joins nothing, so every rank needs all of them."""
    yield inputs
