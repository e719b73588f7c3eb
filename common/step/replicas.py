"""The check, before each save, that all ranks hold the same healthy state."""

import hashlib
import json

import torch

from common.distributed.slices import local
from common.distributed.world import World
from common.errors import Failure
from common.step.digests import digest_of
from common.step.state import Captured, State, Tensors
from common.text import some_of


def require_equal_replicas(
    state: State, world: World, captured: Captured | None = None, called: str = "Rank"
) -> None:
    if world.size == 1:
        return
    captured, own = captured or state.capture(), dict[str, str]()
    for part, record in captured.records.items():
        own |= {f"{part}.{key}": digest_of(t) for key, t in captured.tensors[part].items()}
        own |= {f"{part}.{key}": digest for key, digest in record.get("frozen", {}).items()}
        values = {key: tree for key, tree in record.items() if key not in ("frozen", "constructed")}
        own[part] = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    main = world.on_main(lambda: own)

    def compare() -> None:
        names = [name for name in {**main, **own} if own.get(name) != main.get(name)]
        if names:
            raise Failure(
                f"{called} {world.rank} differs from {called.lower()} 0 in {some_of(names)}.",
                "This state was not saved. Build models after anyrank.Run(), which seeds them, and "
                "seed nothing by rank. A forward pass must report() what it wants changed, code "
                "that only one rank runs must change nothing, and all need one kind of hardware.",
            )

    world.together(compare)


def not_finite_in(tensors: Tensors) -> set[str]:
    named = ((f"{part}.{key}", local(t)) for part, of in tensors.items() for key, t in of.items())
    return {
        name
        for name, tensor in named
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
        if not torch.stack(tensor.detach().aminmax()).isfinite().all()
    }


def require_finite(tensors: Tensors, exempt: set[str]) -> None:
    """Finite gradients can still give an update, a moment or a statistic that overflows."""
    if names := sorted(not_finite_in(tensors) - exempt):
        raise Failure(
            f"{some_of(names)} {'is' if len(names) == 1 else 'are'} no longer finite, so this "
            "step was not saved.",
            "Check the data or lower the learning rate, then resume.",
        )
